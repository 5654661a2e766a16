//! What annotations ask for beyond Kubernetes' resources: pinned CPUs and plugins.

use berth_model::amounts::Amounts;
use berth_model::error::FieldError;
use berth_model::labels::Labels;
use berth_model::plugins::PluginRequests;
use berth_model::{limits, names};
use serde_json::Value;

use crate::syntax::quoted;
use crate::typed::entry;

fn field(annotation: &str) -> String {
    entry("metadata.annotations", annotation)
}

pub fn pins_cpu(annotations: &Labels, charge: &Amounts) -> Result<bool, FieldError> {
    let cause = match annotations.get(names::CPU_BIND).map(String::as_str) {
        None | Some("false") => return Ok(false),
        Some("true") if charge.get(names::CPU) > 0 => return Ok(true),
        Some("true") => "needs a cpu request, which says how many cores to pin".to_owned(),
        Some(other) => format!("is {}, not \"true\" or \"false\"", quoted(other)),
    };
    Err(FieldError::new(field(names::CPU_BIND), cause))
}

/// Checks a request to a plugin, and returns the text to store.
pub fn plugin_request(field: &str, request: &Value) -> Result<String, FieldError> {
    if !request.is_object() {
        return Err(FieldError::new(field, "must be a JSON object, such as {\"seats\": 1}"));
    }
    let text = request.to_string();
    if text.len() > limits::PLUGIN_VALUE_BYTES {
        let cause = format!("is larger than the limit of {} KiB", limits::PLUGIN_VALUE_BYTES >> 10);
        return Err(FieldError::new(field, cause));
    }
    Ok(text)
}

pub fn plugin_requests(annotations: &Labels) -> Result<PluginRequests, FieldError> {
    let mut requests = PluginRequests::new();
    for (key, text) in annotations {
        let Some(plugin) = key.strip_prefix(names::PLUGIN_PREFIX) else { continue };
        let request = serde_json::from_str(text)
            .map_err(|error| FieldError::new(field(key), format!("is not JSON: {error}")))?;
        requests.insert(plugin.to_owned(), plugin_request(&field(key), &request)?);
        if requests.len() > limits::PLUGINS_PER_POD {
            let cause = format!("makes more than {} resource plugins", limits::PLUGINS_PER_POD);
            return Err(FieldError::new(field(key), cause));
        }
    }
    Ok(requests)
}
