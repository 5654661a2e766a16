//! What the admission webhook makes of a new pod. Asked again about the result, it changes nothing.

use berth_manifest::{Swap, is_gpu_resource, items, labels_in, text};
use berth_model::{Fault, names};
use berth_rules::RuleSet;
use berth_runtime::settings::Routes;
use json_patch::jsonptr::PointerBuf;
use json_patch::{AddOperation, Patch, PatchOperation};
use serde_json::{Map, Value, json};

#[derive(Default)]
pub struct Admitted {
    pub patch: Patch,
    pub warnings: Vec<String>,
}

impl Admitted {
    fn set(&mut self, path: &[&str], value: Value) {
        self.patch.0.push(PatchOperation::Add(AddOperation {
            path: PointerBuf::from_tokens(path.iter().copied()),
            value,
        }));
    }

    fn annotate(&mut self, pod: &Value, annotations: Map<String, Value>) {
        if pod["metadata"]["annotations"].is_object() {
            annotations
                .into_iter()
                .for_each(|(key, value)| self.set(&["metadata", "annotations", &key], value));
        } else if !annotations.is_empty() {
            self.set(&["metadata", "annotations"], annotations.into());
        }
    }

    fn swap(&mut self, pod: &Value, Swap { container, resource, amount, .. }: &Swap) {
        for list in ["initContainers", "containers"] {
            let Some(at) =
                items(&pod["spec"][list]).iter().position(|own| own["name"] == container.as_str())
            else {
                continue;
            };
            let mut resources = pod["spec"][list][at]["resources"].clone();
            for amounts in ["requests", "limits"] {
                resources[amounts][resource] = amount.as_str().into();
                let kept = resources[amounts].as_object_mut();
                kept.into_iter().for_each(|all| {
                    all.retain(|name, _| name == resource || !is_gpu_resource(name))
                });
            }
            self.set(&["spec", list, &at.to_string(), "resources"], resources);
        }
    }
}

/// Fails only for a pod of Berth's that could never run.
pub fn admit(
    pod: &Value,
    namespace: &str,
    rules: &RuleSet,
    routes: &Routes,
) -> Result<Admitted, Fault> {
    let (mut admitted, mut annotations) = (Admitted::default(), Map::new());
    let (metadata, scheduler) = (&pod["metadata"], text(&pod["spec"]["schedulerName"]));
    // A DaemonSet ties each pod to its node by an affinity, which a rule would overwrite.
    let has_home = pod["spec"]["nodeName"].as_str().is_some_and(|own| !own.is_empty())
        || items(&metadata["ownerReferences"]).iter().any(|owner| owner["kind"] == "DaemonSet");
    if !has_home {
        let patched = rules.patch(namespace, &labels_in(&metadata["labels"]), pod);
        if !patched.patch.is_empty() {
            let earlier =
                text(&metadata["annotations"][names::APPLIED_RULES]).split(',').map(str::to_owned);
            let earlier: Vec<String> =
                earlier.filter(|own| !own.is_empty() && !patched.applied.contains(own)).collect();
            annotations.insert(
                names::APPLIED_RULES.into(),
                [earlier, patched.applied].concat().join(",").into(),
            );
        }
        admitted.patch = patched.patch;
    }
    let is_routed =
        !has_home && scheduler != names::SCHEDULER && routes.lead_to_berth(namespace, scheduler);
    if is_routed {
        admitted.set(&["spec", "schedulerName"], names::SCHEDULER.into());
    }
    if is_routed || scheduler == names::SCHEDULER {
        let (swaps, warnings) = berth_manifest::swaps_for(pod)?;
        let mut originals: Map<String, Value> =
            serde_json::from_str(text(&metadata["annotations"][names::GPU_SHARES]))
                .unwrap_or_default();
        for swap in &swaps {
            admitted.swap(pod, swap);
            originals.insert(swap.container.clone(), json!(swap.original));
        }
        annotations.extend(
            (!swaps.is_empty())
                .then(|| (names::GPU_SHARES.into(), json!(originals).to_string().into())),
        );
        admitted.warnings = warnings.iter().map(ToString::to_string).collect();
    }
    admitted.annotate(pod, annotations);
    Ok(admitted)
}
