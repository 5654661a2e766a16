//! The cluster over time, and its GPUs by model.

use std::collections::BTreeMap;

use berth_model::cluster_view::Sample;
use berth_planner::GpuUse;
use maud::{Markup, html};

use crate::parts::{legend, model_name, number, percent, span, table};

/// Title, what is drawn, the least top of its scale, and how a value is written.
type Measure = (&'static str, fn(&Sample) -> f64, fn(&Sample) -> f64, fn(f64) -> String);

const MEASURES: [Measure; 3] = [
    ("GPUs allocated", |own| own.allocated, |own| own.gpus, number),
    ("Pods waiting", |own| own.waiting, |_| 1.0, number),
    ("Longest wait", |own| own.longest_wait, |_| 1.0, span),
];

/// Each series with its name. Negative times are before now.
pub fn over_time(series: &[(&str, &[Sample])]) -> Markup {
    let all = || series.iter().flat_map(|(_, samples)| *samples);
    let (from, until) = all()
        .fold((f64::MAX, f64::MIN), |(from, until), own| (from.min(own.at), until.max(own.at)));
    if until - from <= 0.0 {
        return html! { p.quiet { "No time has passed yet, so there is nothing to draw." } };
    }
    let moment = |at: f64| match at {
        _ if from >= 0.0 => span(at),
        ..-0.5 => format!("{} ago", span(-at)),
        _ => "now".to_owned(),
    };
    html! {
        div.charts {
            @for (title, value, least, write) in MEASURES {
                @let top = all().map(|own| value(own).max(least(own))).fold(f64::MIN_POSITIVE, f64::max);
                figure {
                    figcaption { (title) span.quiet { "0 to " (write(top)) } }
                    svg viewBox="0 0 1000 100" preserveAspectRatio="none" role="img"
                        aria-label={ (title) ": at most " (write(all().map(value).fold(0.0, f64::max))) } {
                        @for (at, (_, samples)) in series.iter().enumerate() {
                            @let x = |own: &Sample| 1000.0 * (own.at - from) / (until - from);
                            @let steps: String = samples.iter().map(|own| format!("H{:.0}V{:.1}", x(own), 99.0 - 97.0 * value(own) / top)).collect();
                            @let line = format!("M{:.0} 99{steps}", samples.first().map_or(0.0, x));
                            @if series.len() == 1 { path.area d={ (line) "V100Z" } {} }
                            path class={ "line s" (at) } d=(line) {}
                        }
                    }
                    div.axis { span { (moment(from)) } span { (moment(until)) } }
                }
            }
        }
        @if series.len() > 1 {
            ul.legend.lines { @for (at, (name, _)) in series.iter().enumerate() { li { svg aria-hidden="true" { path class={ "line s" (at) } d="M0 6H40" {} } (name) } } }
        }
    }
}

pub fn total_of(gpus: &BTreeMap<String, GpuUse>) -> GpuUse {
    gpus.values().fold(GpuUse::default(), |sum, own| GpuUse {
        total: sum.total + own.total,
        idle: sum.idle + own.idle,
        stranded: sum.stranded + own.stranded,
    })
}

pub fn by_model(gpus: &BTreeMap<String, GpuUse>) -> Markup {
    let rows = html! {
        @for (model, GpuUse { total, idle, stranded }) in gpus {
            tr {
                th scope="row" { (model_name(model)) }
                td.picture {
                    svg.bar aria-hidden="true" {
                        rect.free width="100%" height="100%" {}
                        rect.used width=(percent(total - idle, *total)) height="100%" {}
                        rect.hatched x=(percent(total - idle, *total)) width=(percent(*stranded, *total)) height="100%" {}
                    }
                }
                @for value in [*total, total - idle, *idle, *stranded] { td.n { (number(value)) } }
            }
        }
    };
    html! {
        (table(&["Model", "Use", "#GPUs", "#Allocated", "#Idle", "#Stranded"], rows))
        (legend(&[("used", "allocated"), ("hatched", "stranded: idle, but of no use to a typical pod here"), ("free", "idle")]))
    }
}
