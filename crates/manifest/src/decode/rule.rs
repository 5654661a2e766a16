//! Pod assignment rules.

use berth_model::error::FieldError;
use berth_model::labels::Labels;
use berth_model::object::ObjectKey;
use berth_model::rule::{MergeStrategy, Rule, Scheduling};
use k8s_openapi::api::core::v1::{Affinity, Toleration};
use serde::Deserialize;
use serde_json::Value;

use super::strict_spec;
use crate::constraints::constraints;
use crate::syntax::check_labels;

pub const KUBE_VALET_API_VERSION: &str = "assignments.kube-valet.io/v1alpha1";

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct RuleFields {
    order: Option<i32>,
    target_labels: Option<Labels>,
    scheduling: Option<SchedulingFields>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct SchedulingFields {
    merge_strategy: Option<MergeStrategy>,
    node_selector: Option<Labels>,
    affinity: Option<Affinity>,
    tolerations: Option<Vec<Toleration>>,
}

pub fn decode(key: &ObjectKey, manifest: &Value) -> Result<Rule, FieldError> {
    let fields: RuleFields = strict_spec(manifest)?;
    let target_labels = fields.target_labels.unwrap_or_default();
    check_labels("spec.targetLabels", &target_labels)?;
    let given = fields.scheduling.unwrap_or_default();
    constraints(&given.node_selector, &given.affinity, &given.tolerations)
        .map_err(|error| error.under("spec.scheduling"))?;

    let written = &manifest["spec"]["scheduling"];
    let scheduling = Scheduling {
        merge_strategy: given.merge_strategy.unwrap_or_default(),
        node_selector: given.node_selector.unwrap_or_default(),
        affinity: written["affinity"].as_object().cloned(),
        tolerations: written["tolerations"].as_array().cloned().unwrap_or_default(),
    };
    let namespace = key.kind.is_namespaced().then(|| key.namespace.clone());
    Ok(Rule {
        namespace,
        name: key.name.clone(),
        order: fields.order.unwrap_or(0),
        target_labels,
        scheduling,
    })
}
