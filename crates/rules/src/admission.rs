//! The admission webhook's mutations of a pod. They are idempotent, since the API server may call
//! the webhook again with the result.

use berth_manifest::{ResourceRewrite, is_gpu_resource, items, labels_in, text};
use berth_model::error::FieldError;
use berth_model::names;
use json_patch::jsonptr::PointerBuf;
use json_patch::{AddOperation, Patch, PatchOperation, RemoveOperation};
use serde_json::{Map, Value, json};

use crate::RuleSet;

#[derive(Default)]
pub struct Mutation {
    pub patch: Patch,
    pub warnings: Vec<String>,
}

impl Mutation {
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

    /// NVIDIA's runtime exposes whichever cards `NVIDIA_VISIBLE_DEVICES` names, and CUDA's images
    /// set the variable to `all`. A container with cards must get the value from its device plugin,
    /// and any other container gets `void`.
    fn hide_other_cards(&mut self, pod: &Value, rewrites: &[ResourceRewrite]) {
        let name = names::NVIDIA_VISIBLE_DEVICES;
        let void = json!({"name": name, "value": "void"});
        for list in ["initContainers", "containers"] {
            for (at, container) in items(&pod["spec"][list]).iter().enumerate() {
                let given = items(&container["env"]);
                let mut variables = given.to_vec();
                variables.retain(|variable| variable["name"] != name);
                let named = given.iter().filter(|variable| variable["name"] == name);
                if !has_cards(container, rewrites) {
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

    /// A cluster adds this toleration by itself only to a pod that asks for whole cards.
    fn tolerate_gpu_nodes(&mut self, pod: &Value) {
        // A rule may have changed the tolerations.
        let mut pod = pod.clone();
        let _ = json_patch::patch(&mut pod, &self.patch);
        let mut tolerations = items(&pod["spec"]["tolerations"]).to_vec();
        let toleration = json!({"key": names::GPU, "operator": "Exists", "effect": "NoSchedule"});
        if !tolerations.contains(&toleration) {
            tolerations.push(toleration);
            self.set(&["spec", "tolerations"], tolerations.into());
        }
    }

    fn annotate(&mut self, pod: &Value, annotations: Map<String, Value>) {
        if pod["metadata"]["annotations"].is_object() {
            for (key, value) in annotations {
                self.set(&["metadata", "annotations", &key], value);
            }
        } else if !annotations.is_empty() {
            self.set(&["metadata", "annotations"], annotations.into());
        }
    }

    fn rewrite(
        &mut self,
        pod: &Value,
        ResourceRewrite { container, resource, amount, .. }: &ResourceRewrite,
    ) {
        for list in ["initContainers", "containers"] {
            let Some(at) = items(&pod["spec"][list])
                .iter()
                .position(|candidate| candidate["name"] == container.as_str())
            else {
                continue;
            };
            let mut resources = pod["spec"][list][at]["resources"].clone();
            for amounts in ["requests", "limits"] {
                resources[amounts][resource] = amount.as_str().into();
                if let Some(amounts) = resources[amounts].as_object_mut() {
                    amounts.retain(|name, _| name == resource || !is_gpu_resource(name));
                }
            }
            self.set(&["spec", list, &at.to_string(), "resources"], resources);
        }
    }
}

fn has_cards(container: &Value, rewrites: &[ResourceRewrite]) -> bool {
    if let Some(rewrite) = rewrites.iter().find(|rewrite| container["name"] == *rewrite.container) {
        return rewrite.amount != "0";
    }
    let mut limits = container["resources"]["limits"].as_object().into_iter().flatten();
    limits.any(|(resource, amount)| {
        let is_gpu = [names::GPU, names::GPU_SLOT].contains(&resource.as_str())
            || [names::MIG_PREFIX, "nvidia.com/gpu."].iter().any(|kind| resource.starts_with(kind));
        is_gpu && amount != "0"
    })
}

/// Mutates an update of a pod, undoing any change to the annotations that say which cards the pod
/// has.
pub fn revert_card_changes(pod: &Value, before: &Value) -> Mutation {
    let mut mutation = Mutation::default();
    let mut restored = Map::new();
    for key in names::FIXED_ON_KUBERNETES {
        let kept = &before["metadata"]["annotations"][key];
        if pod["metadata"]["annotations"][key] == *kept {
            continue;
        }
        mutation.warnings.push(format!("metadata.annotations[{key}] cannot change"));
        if kept.is_null() {
            mutation.remove_annotation(key);
        } else {
            restored.insert(key.to_owned(), kept.clone());
        }
    }
    mutation.annotate(pod, restored);
    mutation
}

/// Mutates a new pod, which `is_routed` gives to Berth whatever scheduler it names. Fails only for a pod that Berth schedules and that could never run.
pub fn admit(
    pod: &Value,
    namespace: &str,
    rules: &RuleSet,
    is_routed: bool,
) -> Result<Mutation, FieldError> {
    let mut mutation = Mutation::default();
    let mut annotations = Map::new();
    let metadata = &pod["metadata"];
    let scheduler = text(&pod["spec"]["schedulerName"]);
    // A DaemonSet ties each pod to its node by an affinity, which a rule would overwrite.
    let is_tied_to_node = pod["spec"]["nodeName"].as_str().is_some_and(|node| !node.is_empty())
        || items(&metadata["ownerReferences"]).iter().any(|owner| owner["kind"] == "DaemonSet");
    if !is_tied_to_node {
        let patched = rules.patch(namespace, &labels_in(&metadata["labels"]), pod);
        if !patched.patch.is_empty() {
            let earlier =
                text(&metadata["annotations"][names::APPLIED_RULES]).split(',').map(str::to_owned);
            let earlier: Vec<String> = earlier
                .filter(|rule| !rule.is_empty() && !patched.applied.contains(rule))
                .collect();
            annotations.insert(
                names::APPLIED_RULES.into(),
                [earlier, patched.applied].concat().join(",").into(),
            );
        }
        mutation.patch = patched.patch;
    }
    let is_routed = is_routed && !is_tied_to_node && scheduler != names::SCHEDULER;
    if is_routed {
        mutation.set(&["spec", "schedulerName"], names::SCHEDULER.into());
    }
    if is_routed || scheduler == names::SCHEDULER {
        let (rewrites, warnings) = berth_manifest::resource_rewrites(pod)?;
        let mut originals: Map<String, Value> =
            serde_json::from_str(text(&metadata["annotations"][names::GPU_SHARES]))
                .unwrap_or_default();
        for rewrite in &rewrites {
            mutation.rewrite(pod, rewrite);
            originals.insert(rewrite.container.clone(), json!(rewrite.original));
        }
        if !rewrites.is_empty() {
            annotations.insert(names::GPU_SHARES.into(), json!(originals).to_string().into());
        }
        if rewrites.iter().any(|rewrite| rewrite.amount != "0") {
            mutation.tolerate_gpu_nodes(pod);
        }
        mutation.warnings = warnings.iter().map(ToString::to_string).collect();
        mutation.hide_other_cards(pod, &rewrites);
        // The annotation comes along when a running pod's manifest is copied, and names that pod's
        // cards.
        if !metadata["annotations"][names::DEVICES].is_null() {
            mutation.remove_annotation(names::DEVICES);
        }
    }
    mutation.annotate(pod, annotations);
    Ok(mutation)
}
