//! What the admission webhook makes of a pod. Asked again about the result, it changes nothing.

use berth_manifest::{Swap, is_gpu_resource, items, labels_in, text};
use berth_model::error::FieldError;
use berth_model::names;
use berth_rules::RuleSet;
use berth_settings::Routes;
use json_patch::jsonptr::PointerBuf;
use json_patch::{AddOperation, Patch, PatchOperation, RemoveOperation};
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

    fn remove_annotation(&mut self, key: &str) {
        let path = PointerBuf::from_tokens(["metadata", "annotations", key]);
        self.patch.0.push(PatchOperation::Remove(RemoveOperation { path }));
    }

    /// NVIDIA's runtime shows a container whichever cards this variable names, and CUDA's images set
    /// it to `all`. A container with cards must get it from its plugin, and any other gets `void`.
    fn hide_other_cards(&mut self, pod: &Value, swaps: &[Swap]) {
        let name = names::NVIDIA_VISIBLE_DEVICES;
        let void = json!({"name": name, "value": "void"});
        for list in ["initContainers", "containers"] {
            for (at, container) in items(&pod["spec"][list]).iter().enumerate() {
                let given = items(&container["env"]);
                let mut variables = given.to_vec();
                variables.retain(|variable| variable["name"] != name);
                let named = given.iter().filter(|variable| variable["name"] == name);
                if !has_cards(container, swaps) {
                    if named.clone().eq([&void]) {
                        continue;
                    }
                    variables.push(void.clone());
                }
                if named.count() > 0 {
                    let container = text(&container["name"]);
                    self.warnings.push(format!("container {container}: {name} is Berth's to set"));
                }
                if variables != given {
                    self.set(&["spec", list, &at.to_string(), "env"], variables.into());
                }
            }
        }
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

fn has_cards(container: &Value, swaps: &[Swap]) -> bool {
    if let Some(swap) = swaps.iter().find(|swap| container["name"] == *swap.container) {
        return swap.amount != "0";
    }
    let mut limits = container["resources"]["limits"].as_object().into_iter().flatten();
    limits.any(|(resource, amount)| {
        let is_of_cards = [names::GPU, names::GPU_SLOT].contains(&resource.as_str())
            || ["nvidia.com/mig-", "nvidia.com/gpu."].iter().any(|kind| resource.starts_with(kind));
        is_of_cards && amount != "0"
    })
}

/// For an update of a pod. It takes back any change to which cards the pod has.
pub fn keep_cards(pod: &Value, before: &Value) -> Admitted {
    let (mut admitted, mut restored) = (Admitted::default(), Map::new());
    for key in names::FIXED_ON_KUBERNETES {
        let [now, kept] = [pod, before].map(|pod| &pod["metadata"]["annotations"][key]);
        if now == kept {
            continue;
        }
        admitted.warnings.push(format!("metadata.annotations[{key}] cannot change"));
        if kept.is_null() {
            admitted.remove_annotation(key);
        } else {
            restored.insert(key.to_owned(), kept.clone());
        }
    }
    admitted.annotate(pod, restored);
    admitted
}

/// Fails only for a pod of Berth's that could never run.
pub fn admit(
    pod: &Value,
    namespace: &str,
    rules: &RuleSet,
    routes: &Routes,
) -> Result<Admitted, FieldError> {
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
        admitted.hide_other_cards(pod, &swaps);
        // It is copied with a running pod's manifest, and would name that pod's cards.
        if !metadata["annotations"][names::DEVICES].is_null() {
            admitted.remove_annotation(names::DEVICES);
        }
    }
    admitted.annotate(pod, annotations);
    Ok(admitted)
}
