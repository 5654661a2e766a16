//! The cluster over time, and its GPUs by model.

use std::collections::BTreeMap;

use berth_model::cluster_view::Sample;
use berth_planner::GpuUsage;
use maud::{Markup, html};

use crate::parts::{legend, model_name, number, percent, span, table};

/// One chart.
struct Measure {
    title: &'static str,
    value: fn(&Sample) -> f64,
    /// The top of the scale is at least this.
    min_top: fn(&Sample) -> f64,
    format: fn(f64) -> String,
}

const MEASURES: [Measure; 3] = [
    Measure {
        title: "GPUs allocated",
        value: |sample| sample.allocated,
        min_top: |sample| sample.gpus,
        format: number,
    },
    Measure {
        title: "Pods waiting",
        value: |sample| sample.waiting,
        min_top: |_| 1.0,
        format: number,
    },
    Measure {
        title: "Longest wait",
        value: |sample| sample.longest_wait,
        min_top: |_| 1.0,
        format: span,
    },
];

/// Draws each named series on the same charts. A negative time is before now.
pub fn over_time(series: &[(&str, &[Sample])]) -> Markup {
    let all = || series.iter().flat_map(|(_, samples)| *samples);
    let (from, until) = all().fold((f64::MAX, f64::MIN), |(from, until), sample| {
        (from.min(sample.at), until.max(sample.at))
    });
    if until - from <= 0.0 {
        return html! { p.quiet { "No time has passed yet, so there is nothing to draw." } };
    }
    let time_label = |at: f64| match at {
        _ if from >= 0.0 => span(at),
        ..-0.5 => format!("{} ago", span(-at)),
        _ => "now".to_owned(),
    };
    html! {
        div.charts {
            @for Measure { title, value, min_top, format } in MEASURES {
                @let top = all().map(|sample| value(sample).max(min_top(sample))).fold(f64::MIN_POSITIVE, f64::max);
                figure {
                    figcaption { (title) span.quiet { "0 to " (format(top)) } }
                    svg viewBox="0 0 1000 100" preserveAspectRatio="none" role="img"
                        aria-label={ (title) ": at most " (format(all().map(value).fold(0.0, f64::max))) } {
                        @for (index, (_, samples)) in series.iter().enumerate() {
                            @let x = |sample: &Sample| 1000.0 * (sample.at - from) / (until - from);
                            @let steps: String = samples.iter().map(|sample| format!("H{:.0}V{:.1}", x(sample), 99.0 - 97.0 * value(sample) / top)).collect();
                            @let line = format!("M{:.0} 99{steps}", samples.first().map_or(0.0, x));
                            @if series.len() == 1 { path.area d={ (line) "V100Z" } {} }
                            path class={ "line s" (index) } d=(line) {}
                        }
                    }
                    div.axis { span { (time_label(from)) } span { (time_label(until)) } }
                }
            }
        }
        @if series.len() > 1 {
            ul.legend.lines { @for (index, (name, _)) in series.iter().enumerate() { li { svg aria-hidden="true" { path class={ "line s" (index) } d="M0 6H40" {} } (name) } } }
        }
    }
}

pub fn total_of(gpus: &BTreeMap<String, GpuUsage>) -> GpuUsage {
    gpus.values().fold(GpuUsage::default(), |sum, usage| GpuUsage {
        total: sum.total + usage.total,
        idle: sum.idle + usage.idle,
        stranded: sum.stranded + usage.stranded,
    })
}

pub fn by_model(gpus: &BTreeMap<String, GpuUsage>) -> Markup {
    let rows = html! {
        @for (model, GpuUsage { total, idle, stranded }) in gpus {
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
