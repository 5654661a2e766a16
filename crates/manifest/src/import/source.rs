//! One object that is being converted. A converter takes the fields that it honours out of it, and
//! whatever is left is reported.

use berth_model::amounts::Amounts;
use berth_model::error::FieldError;
use berth_model::names;
use serde_json::Value;

use crate::conventions::is_gpu_resource;
use crate::resources::{check_resource_name, parse_quantity};
use crate::typed::entry;

/// What follows from ignoring a field, by the start of its path.
const CONSEQUENCES: [(&str, &str); 11] = [
    ("spec.admissionChecks", "work starts without these checks"),
    ("spec.admissionScope", "work goes by priority and age, whichever LocalQueue it is in"),
    ("spec.affinity", "the queue's pods may run on those nodes, and prefer none"),
    ("spec.extendClusters", "work runs only in this cluster"),
    ("spec.fairSharing", "its work competes with the rest of its ClusterQueue by priority and age"),
    (
        "spec.flavorFungibility",
        "a pod goes to whichever flavor packs best, and borrows before it evicts",
    ),
    ("spec.nodeTaints", "a pod must tolerate only the taints that the nodes really have"),
    ("spec.preemption.borrowWithinCohort", "any lower priority may be evicted for a fair share"),
    ("spec.priority", "the queue's turn depends only on its guarantee and its weight"),
    (
        "spec.reclaimable",
        "what the queue borrows can be taken back; label its pods berth.dev/preemptible=false",
    ),
    ("spec.resources", "the queue's weight for GPUs counts for every resource"),
];
const PEER_DOMAINS: [&str; 3] = ["volcano.sh/", "kai.scheduler/", "kueue.x-k8s.io/"];

pub struct Source {
    pub name: String,
    pub object: Value,
    pub warnings: Vec<FieldError>,
}

impl Source {
    pub fn take(&mut self, pointer: &str) -> Value {
        self.object.pointer_mut(pointer).map(Value::take).unwrap_or_default()
    }

    /// Takes the field if its value is `usual`, which is what Berth does anyway.
    pub fn accept(&mut self, pointer: &str, usual: impl Into<Value>) {
        if self.object.pointer(pointer) == Some(&usual.into()) {
            self.take(pointer);
        }
    }

    pub fn warn(&mut self, field: &str, cause: impl Into<String>) {
        let warning = FieldError::new(field, cause);
        if !self.warnings.contains(&warning) {
            self.warnings.push(warning);
        }
    }

    /// The name under which Berth charges pods for a quota's resource, if it does.
    pub fn charged_name(&mut self, field: &str, resource: &str) -> Option<String> {
        let field = entry(field, resource);
        match resource {
            names::GPU | "volcano.sh/gpu-number" => return Some(names::GPU.to_owned()),
            "volcano.sh/vgpu-number" => {
                self.warn(
                    &field,
                    format!(
                        "becomes as many {}, so more pods can run if their shares are small",
                        names::GPU
                    ),
                );
                return Some(names::GPU.to_owned());
            }
            _ if check_resource_name("", resource).is_ok() && !is_gpu_resource(resource) => {
                return Some(resource.to_owned());
            }
            _ => {}
        }
        self.warn(&field, format!("is not charged to pods in Berth, so it limits nothing; cards and shares count as {}", names::GPU));
        None
    }

    pub fn warn_of_leftovers(&mut self) {
        let spec = self.take("/spec");
        self.warn_of("spec".into(), &spec);
        for part in ["labels", "annotations"] {
            let given = self.take(&format!("/metadata/{part}"));
            for (key, value) in given.as_object().into_iter().flatten() {
                if PEER_DOMAINS.iter().any(|domain| key.contains(domain)) {
                    self.warn_of(entry(&format!("metadata.{part}"), key), value);
                }
            }
        }
    }

    fn warn_of(&mut self, path: String, value: &Value) {
        let consequence = CONSEQUENCES.iter().find(|(start, _)| path.starts_with(start));
        match value {
            Value::Null => {}
            Value::Object(fields) => {
                for (key, field) in fields {
                    self.warn_of(entry(&path, key), field);
                }
            }
            Value::Array(items) if items.is_empty() => {}
            _ => {
                let consequence =
                    consequence.map_or("the queue works as if it were not set", |(_, text)| text);
                let cause = format!(
                    "is {:.80}, but Berth does not support this field: {consequence}",
                    value.to_string()
                );
                self.warn(&path, cause);
            }
        }
    }
}

pub fn amount(field: &str, resource: &str, value: &Value) -> Result<i128, FieldError> {
    let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    Ok(Amounts::in_unit(resource, parse_quantity(field, resource, &text)?))
}
