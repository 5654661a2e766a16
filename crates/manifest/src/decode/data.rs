//! Secrets and ConfigMaps. No message here quotes a value.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use berth_model::error::FieldError;
use berth_model::inputs::{Data, Entries};
use berth_model::{limits, names};
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use serde_json::Value;

use super::{Warnings, check_metadata};
use crate::json::take;
use crate::syntax::check_entry_name;
use crate::typed::{entry, typed};

/// kubectl writes the whole object there, values included.
const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";

/// The fields that hold plain text and base64. A key that is in both gets the plain text.
fn entries(text: (&str, &Value), encoded: (&str, &Value)) -> Result<Entries, FieldError> {
    let mut entries = Entries::new();
    let mut size = 0;
    for ((field, map), is_encoded) in [(encoded, true), (text, false)] {
        if !(map.is_null() || map.is_object()) {
            return Err(FieldError::new(field, "must be a map"));
        }
        for (key, value) in map.as_object().into_iter().flatten() {
            check_entry_name(field, key)?;
            let refuse = |cause| FieldError::new(entry(field, key), cause);
            let value =
                value.as_str().ok_or_else(|| refuse("must be a string; put it in quotes"))?;
            let bytes = if is_encoded {
                // `base64` wraps its output.
                let decoded = BASE64_STANDARD.decode(value.replace(['\r', '\n'], ""));
                decoded.map_err(|_| refuse("is not base64"))?
            } else {
                value.into()
            };
            size += bytes.len();
            if size > limits::DATA_BYTES {
                let cause = format!("is larger than the limit of {} MiB", limits::DATA_BYTES >> 20);
                return Err(FieldError::new(field, cause));
            }
            entries.insert(key.clone(), BASE64_STANDARD.encode(bytes));
        }
    }
    Ok(entries)
}

/// Takes the values out of `manifest`, which is stored in the clear.
pub fn secret(manifest: &mut Value, warnings: &mut Warnings) -> Result<Data, FieldError> {
    let (text, encoded) = (take(manifest, "stringData"), take(manifest, "data"));
    let entries = entries(("stringData", &text), ("data", &encoded))?;
    let (secret, unknown): (Secret, _) = typed(manifest)?;
    // A misspelt `stringData` would stay in the manifest.
    if let Some(first) = unknown.into_iter().next() {
        return Err(first);
    }
    let (_, annotations) = check_metadata(secret.metadata)?;
    if entries.is_empty() && annotations.get(names::KEYS).is_some_and(|keys| !keys.is_empty()) {
        return Err(FieldError::new("data", "is missing, since `berth get` prints no values"));
    }
    warn_if_immutable(secret.immutable, warnings);
    let annotations = &mut manifest["metadata"]["annotations"];
    take(annotations, LAST_APPLIED);
    annotations[names::KEYS] = Vec::from_iter(entries.keys().cloned()).join(",").into();
    Ok(Data::Plain(entries))
}

pub fn config_map(manifest: &Value, warnings: &mut Warnings) -> Result<Data, FieldError> {
    let entries = entries(("data", &manifest["data"]), ("binaryData", &manifest["binaryData"]))?;
    let config_map: ConfigMap = warnings.lenient(typed(manifest))?;
    check_metadata(config_map.metadata)?;
    warn_if_immutable(config_map.immutable, warnings);
    Ok(Data::Plain(entries))
}

fn warn_if_immutable(immutable: Option<bool>, warnings: &mut Warnings) {
    if immutable == Some(true) {
        warnings.warn("immutable", "is ignored, so a later apply can change the values");
    }
}
