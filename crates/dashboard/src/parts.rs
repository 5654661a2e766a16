//! The URLs, formats and widgets that many pages share.

use berth_model::shell::shell_command;
use maud::{Markup, html};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

const UNSAFE: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');

fn escaped(text: &str) -> impl std::fmt::Display {
    utf8_percent_encode(text, UNSAFE)
}

pub fn node_url(name: &str) -> String {
    format!("/nodes/{}", escaped(name))
}

pub fn card_url(node: &str, card: &str) -> String {
    format!("{}/cards/{}", node_url(node), escaped(card))
}

pub fn queue_url(name: &str) -> String {
    format!("/queues/{}", escaped(name))
}

pub fn pod_url(namespace: &str, name: &str) -> String {
    format!("/pods/{}/{}", escaped(namespace), escaped(name))
}

/// `name` may be a number.
pub fn job_url(namespace: &str, name: &str) -> String {
    format!("/jobs/{}/{}", escaped(namespace), escaped(name))
}

/// `time` is in RFC 3339.
pub fn utc(time: &str) -> Markup {
    html! { time datetime=(time) { (time.replace('T', " ").replace('Z', " UTC")) } }
}

/// Cut to a length that a page can bear.
pub fn command_line(words: &[String]) -> String {
    const CHARACTERS_MAX: usize = 2000;
    shell_command(words).chars().take(CHARACTERS_MAX).collect()
}

/// Adds a query string to `path`, leaving out empty values.
pub fn url(path: &str, query: &[(&str, &str)]) -> String {
    let given: Vec<String> = query
        .iter()
        .filter(|(_, value)| !value.is_empty())
        .map(|(key, value)| format!("{key}={}", escaped(value)))
        .collect();
    if given.is_empty() { path.to_owned() } else { format!("{path}?{}", given.join("&")) }
}

/// A link to the pod `NAMESPACE/NAME`. `None` stands for a pod that the viewer may not see.
pub fn pod_link(pod: Option<&str>) -> Markup {
    match pod.and_then(|pod| Some((pod, pod.split_once('/')?))) {
        Some((pod, (namespace, name))) => html! { a href=(pod_url(namespace, name)) { (pod) } },
        None => html! { span.quiet { "another team's" } },
    }
}

pub fn queue_link(name: &str) -> Markup {
    html! { a href=(queue_url(name)) { (name) } }
}

pub fn node_link(name: &str) -> Markup {
    html! { a href=(node_url(name)) { (name) } }
}

/// Formats a number with up to two decimals, and with none from a hundred up.
pub fn number(value: f64) -> String {
    let scale = if value.abs() < 100.0 { 100.0 } else { 1.0 };
    ((value * scale).round() / scale + 0.0).to_string()
}

pub fn time_until(in_seconds: Option<f64>) -> String {
    match in_seconds {
        Some(..0.5) => "at once".to_owned(),
        Some(seconds) => format!("in about {}", span(seconds)),
        None => "unknown".to_owned(),
    }
}

pub fn span(seconds: f64) -> String {
    berth_model::time::format_span(seconds.round())
}

/// Formats a ratio as a percentage, which is also a valid SVG length.
pub fn percent(part: f64, whole: f64) -> String {
    format!(
        "{}%",
        (if whole > 0.0 { (part / whole).clamp(0.0, 1.0) * 1000.0 } else { 0.0 }).round() / 10.0
            + 0.0
    )
}

pub fn model_name(model: &str) -> &str {
    if model.is_empty() { "no model" } else { model }
}

/// A heading that begins with `#` marks a column of numbers.
pub fn table(headings: &[&str], rows: Markup) -> Markup {
    html! {
        div.scroll tabindex="0" {
            table {
                thead { tr { @for heading in headings { th.n[heading.starts_with('#')] scope="col" { (heading.trim_start_matches('#')) } } } }
                tbody { (rows) }
            }
        }
    }
}

pub fn tile(label: &str, value: impl maud::Render, detail: impl maud::Render) -> Markup {
    html! { div.tile { span { (label) } strong { (value) } small { (detail) } } }
}

#[derive(Clone, Copy)]
pub enum Tone {
    Good,
    Waiting,
    Bad,
    Plain,
}

pub fn badge(tone: Tone, text: &str) -> Markup {
    let (class, sign) = match tone {
        Tone::Good => ("good", "●"),
        Tone::Waiting => ("wait", "◔"),
        Tone::Bad => ("bad", "✕"),
        Tone::Plain => ("over", "✓"),
    };
    html! { span.badge.(class) { span aria-hidden="true" { (sign) " " } (text) } }
}

/// Defines the hatching that pages refer to.
pub fn patterns() -> Markup {
    html! {
        svg.defs aria-hidden="true" {
            pattern #hatch width="6" height="6" patternUnits="userSpaceOnUse" patternTransform="rotate(45)" { rect.stripe width="2" height="6" {} }
        }
    }
}

/// Each entry is a CSS class for the fill, and a label.
pub fn legend(entries: &[(&str, &str)]) -> Markup {
    html! { ul.legend { @for (class, text) in entries { li { svg aria-hidden="true" { rect class=(class) width="100%" height="100%" {} } (text) } } } }
}

/// Links to one page with different values of `key`.
pub fn choices(path: &str, key: &str, chosen: &str, values: &[&str]) -> Markup {
    html! { nav.choices aria-label="Period" { @for value in values { a href=(url(path, &[(key, value)])) aria-current=[(*value == chosen).then_some("true")] { (value) } } } }
}
