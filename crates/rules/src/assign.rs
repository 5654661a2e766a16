//! Applies the rules to one submitted object.

use std::sync::Arc;

use berth_model::error::{FieldError, Refusal};
use berth_model::limits;
use berth_model::object::Object;
use berth_model::pod::Assignment;
use berth_model::request::RuleOutcome;
use serde_json::Value;

use crate::RuleSet;

/// `None` if the object has no pod, or no rule matches. A prebound pod is matched but never
/// changed.
pub fn assign(rules: &RuleSet, object: &Object) -> Result<Option<RuleOutcome>, Refusal> {
    let Some((pod, manifest)) = object.pod() else { return Ok(None) };
    let matching = rules.matching_references(&object.key.namespace, &pod.labels);
    if matching.is_empty() {
        return Ok(None);
    }
    let mut outcome =
        RuleOutcome { assignment: Assignment { matching, ..Assignment::default() }, shape: None };
    if pod.node.is_some() {
        return Ok(Some(outcome));
    }

    let refuse = |cause: String| object.pod_error(FieldError::new("spec", cause));
    let mut manifest: Value =
        serde_json::from_str(manifest.get()).map_err(|error| refuse(error.to_string()))?;
    let patched = rules.patch(&object.key.namespace, &pod.labels, &manifest);
    if !patched.patch.is_empty() {
        let patch = serde_json::value::to_raw_value(&patched.patch)
            .map_err(|error| refuse(error.to_string()))?;
        if patch.get().len() > limits::OBJECT_BYTES {
            return Err(refuse(format!(
                "after the rules {}, {}",
                patched.applied.join(", "),
                limits::object_too_large()
            )));
        }
        json_patch::patch(&mut manifest, &patched.patch)
            .map_err(|error| refuse(error.to_string()))?;
        outcome.shape = Some(Arc::new(
            berth_manifest::reshape(&manifest, &pod.shape)
                .map_err(|error| object.pod_error(error))?,
        ));
        outcome.assignment.patch = Some(patch);
    }
    outcome.assignment.applied = patched.applied;
    Ok(Some(outcome))
}
