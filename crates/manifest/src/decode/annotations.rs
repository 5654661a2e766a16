//! What annotations ask for beyond Kubernetes' resources: pinned CPUs, plugins and strategies.

use berth_model::amounts::Amounts;
use berth_model::error::FieldError;
use berth_model::labels::Labels;
use berth_model::plugins::PluginRequests;
use berth_model::strategy::{Strategy, StrategyKind};
use berth_model::{limits, names};
use serde_json::Value;

use crate::syntax::{one_of, quoted};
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

/// Each value is paired with the path of its field, for errors. `counts` are `perNode` and `nodes`.
pub fn strategy(
    kind: (&str, Option<&str>),
    counts: [(&str, Option<String>); 2],
) -> Result<Option<Strategy>, FieldError> {
    let Some(name) = kind.1 else {
        let given = counts.iter().find(|(_, text)| text.is_some());
        return given.map_or(Ok(None), |(field, _)| {
            Err(FieldError::new(*field, format!("needs {}", kind.0)))
        });
    };
    let kind: StrategyKind = one_of(kind.0, name)?;
    let by_node = matches!(kind, StrategyKind::Each | StrategyKind::Fill);
    let count = |(field, text): &(&str, Option<String>), is_taken: bool| {
        let Some(text) = text else { return Ok(None) };
        let most = limits::JOB_PARALLELISM;
        match text.trim().parse().ok().filter(|count| (1..=most).contains(count)) {
            _ if !is_taken => Err(FieldError::new(*field, format!("has no meaning for {kind}"))),
            None => Err(FieldError::new(
                *field,
                format!("{} is not a whole number from 1 to {most}", quoted(text)),
            )),
            count => Ok(count),
        }
    };
    let per_node = count(&counts[0], by_node || kind == StrategyKind::Auto)?;
    Ok(Some(Strategy { kind, per_node, nodes: count(&counts[1], by_node)? }))
}

pub fn strategy_of_job(annotations: &Labels) -> Result<Option<Strategy>, FieldError> {
    let keys = [names::STRATEGY, names::STRATEGY_PER_NODE, names::STRATEGY_NODES];
    let fields = keys.map(field);
    let text = |at: usize| annotations.get(keys[at]);
    let counts = [1, 2].map(|at| (fields[at].as_str(), text(at).cloned()));
    strategy((&fields[0], text(0).map(String::as_str)), counts)
}
