//! Kubernetes' rules for names, labels and durations.

use std::time::Duration;

use berth_model::error::FieldError;
use berth_model::labels::Labels;
use berth_model::limits;
use serde::de::DeserializeOwned;

use crate::typed::{entry, typed};

const ANNOTATION_BYTES_MAX: usize = 256 << 10;

fn is_made_of(text: &str, longest: usize, end: fn(&u8) -> bool, inside: &[u8]) -> bool {
    let bytes = text.as_bytes();
    bytes.len() <= longest
        && bytes.first().is_some_and(end)
        && bytes.last().is_some_and(end)
        && bytes.iter().all(|byte| end(byte) || inside.contains(byte))
}

fn is_lower_alphanumeric(byte: &u8) -> bool {
    byte.is_ascii_lowercase() || byte.is_ascii_digit()
}

fn is_subdomain(text: &str) -> bool {
    text.len() <= 253
        && text.split('.').all(|part| is_made_of(part, 253, is_lower_alphanumeric, b"-"))
}

fn is_label_text(text: &str) -> bool {
    is_made_of(text, 63, u8::is_ascii_alphanumeric, b"-_.")
}

fn require(
    is_valid: bool,
    field: impl FnOnce() -> String,
    text: &str,
    rule: &str,
) -> Result<(), FieldError> {
    match (is_valid, text) {
        (true, _) => Ok(()),
        (false, "") => Err(FieldError::new(field(), "is required")),
        (false, _) => {
            Err(FieldError::new(field(), format!("{} is not valid: use {rule}", quoted(text))))
        }
    }
}

/// Users' text, shortened and with control characters escaped.
pub fn quoted(text: &str) -> String {
    const SHOWN: usize = 80;
    let shown: String = text.chars().take(SHOWN).collect();
    format!("{shown:?}{}", if shown.len() < text.len() { "..." } else { "" })
}

/// The name of most objects.
pub fn check_name(field: &str, name: &str) -> Result<(), FieldError> {
    let rule =
        "up to 253 lower-case letters, digits, '-' and '.', with a letter or digit at each end";
    require(is_subdomain(name), || field.into(), name, rule)
}

/// The key of an entry in a Secret or a ConfigMap, which may become a file's name. It is also the rule
/// for a Secret's name, so that a Secret can be named after its variable.
pub fn check_entry_name(field: &str, name: &str) -> Result<(), FieldError> {
    let is_allowed = |byte: &u8| byte.is_ascii_alphanumeric() || b"-_.".contains(byte);
    let is_valid = is_made_of(name, 253, is_allowed, b"") && name != "." && !name.starts_with("..");
    require(is_valid, || field.into(), name, "up to 253 letters, digits, '-', '_' and '.'")
}

/// The name of a namespace or a container.
pub fn check_short_name(field: &str, name: &str) -> Result<(), FieldError> {
    let rule = "up to 63 lower-case letters, digits and '-', with a letter or digit at each end";
    require(is_made_of(name, 63, is_lower_alphanumeric, b"-"), || field.into(), name, rule)
}

/// The key of a label, annotation or taint, or the name of a resource.
pub fn check_key(field: &str, key: &str) -> Result<(), FieldError> {
    let is_valid = match key.split_once('/') {
        Some((domain, name)) => is_subdomain(domain) && is_label_text(name),
        None => is_label_text(key),
    };
    let rule = "an optional DNS name and '/', then up to 63 letters, digits, '-', '_' and '.'";
    require(is_valid, || field.into(), key, rule)
}

pub fn check_annotation_key(key: &str) -> Result<(), FieldError> {
    check_key("metadata.annotations", &key.to_lowercase())
}

pub fn check_label_value(field: impl FnOnce() -> String, value: &str) -> Result<(), FieldError> {
    let rule = "up to 63 letters, digits, '-', '_' and '.', with a letter or digit at each end";
    require(value.is_empty() || is_label_text(value), field, value, rule)
}

pub fn check_labels(field: &str, labels: &Labels) -> Result<(), FieldError> {
    for (key, value) in labels {
        check_key(field, key)?;
        check_label_value(|| entry(field, key), value)?;
    }
    Ok(())
}

pub fn check_annotations(annotations: &Labels) -> Result<(), FieldError> {
    for key in annotations.keys() {
        check_annotation_key(key)?;
    }
    match annotations.iter().map(|(key, value)| key.len() + value.len()).sum() {
        ..=ANNOTATION_BYTES_MAX => Ok(()),
        bytes => Err(FieldError::new(
            "metadata.annotations",
            format!("hold {bytes} bytes; the limit is {ANNOTATION_BYTES_MAX}"),
        )),
    }
}

/// A word that must be one of an enum's variants.
pub fn one_of<T: DeserializeOwned>(field: &str, word: &str) -> Result<T, FieldError> {
    typed(&word.into()).map(|(variant, _)| variant).map_err(|error| error.under(field))
}

/// Rounds up to whole milliseconds.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let unreadable = |_| {
        format!(
            "{} is not a duration; write it with a unit, such as 90s, 1500ms or 1h30m",
            quoted(text)
        )
    };
    let millis =
        humantime::parse_duration(text).map_err(unreadable)?.as_nanos().div_ceil(1_000_000);
    let within_limit = u64::try_from(millis)
        .ok()
        .map(Duration::from_millis)
        .filter(|span| *span <= limits::DURATION);
    within_limit.ok_or_else(|| format!("{} is longer than 100 years", quoted(text)))
}

pub fn duration_annotation(
    annotations: &Labels,
    key: &str,
) -> Result<Option<Duration>, FieldError> {
    let parsed = annotations.get(key).map(|text| parse_duration(text)).transpose();
    parsed.map_err(|cause| FieldError::new(entry("metadata.annotations", key), cause))
}
