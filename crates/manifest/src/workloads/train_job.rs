//! A TrainJob has no pod templates. Its controller makes a JobSet from the runtime that it names.

use berth_model::error::FieldError;
use serde_json::{Value, json};

use crate::json::{items, text};
use crate::related::RelatedObjects;
use crate::syntax::quoted;

const STEP_LABEL: &str = "trainer.kubeflow.org/trainjob-ancestor-step";
/// The name of the trainers' container, and of their Job in the usual runtimes.
const NODE: &str = "node";

/// The parts of that JobSet which affect scheduling.
pub fn job_set(train_job: &Value, related: &RelatedObjects) -> Result<Value, FieldError> {
    let spec = &train_job["spec"];
    let kind = spec["runtimeRef"]["kind"].as_str().unwrap_or("ClusterTrainingRuntime");
    let name = text(&spec["runtimeRef"]["name"]);
    let namespace = if kind == "TrainingRuntime" { super::namespace_of(train_job) } else { "" };
    let runtime = related.get(kind, namespace, name).ok_or_else(|| {
        FieldError::new(
            "spec.runtimeRef",
            format!("{} {} was not found", kind.escape_debug(), quoted(name)),
        )
    })?;
    let mut job_set = runtime["spec"]["template"].clone();
    let jobs = job_set.pointer_mut("/spec/replicatedJobs").and_then(Value::as_array_mut);
    for job in jobs.into_iter().flatten() {
        if job["template"]["spec"]["template"]["spec"].is_object() {
            apply_trainer(job, &spec["trainer"], &runtime["spec"]["mlPolicy"]);
            apply_overrides(job, spec);
        }
    }
    Ok(job_set)
}

fn apply_trainer(job: &mut Value, trainer: &Value, policy: &Value) {
    let is_trainer_step = job["template"]["metadata"]["labels"][STEP_LABEL] == "trainer";
    let launcher_trains = policy["mpi"]["runLauncherAsNode"] == true;
    let is_nodes = job["name"] == NODE || (is_trainer_step && policy["mpi"].is_null());
    let spec = &mut job["template"]["spec"];
    if is_nodes && let Some(nodes) = trainer["numNodes"].as_u64().or(policy["numNodes"].as_u64()) {
        let pods = nodes.saturating_sub(launcher_trains.into()).max(1);
        spec["parallelism"] = pods.into();
        spec["completions"] = pods.into();
    }
    let trains = is_nodes || (is_trainer_step && launcher_trains);
    if trains && trainer["resourcesPerNode"].is_object() {
        let containers =
            spec["template"]["spec"].get_mut("containers").and_then(Value::as_array_mut);
        for container in
            containers.into_iter().flatten().filter(|container| container["name"] == NODE)
        {
            container["resources"] = trainer["resourcesPerNode"].clone();
        }
    }
}

/// Trainer has named its overrides of a pod template in three ways.
fn apply_overrides(job: &mut Value, spec: &Value) {
    let name = job["name"].clone();
    let is_target =
        |given: &&Value| items(&given["targetJobs"]).iter().any(|target| target["name"] == name);
    let of_specs = items(&spec["podSpecOverrides"]).iter().filter(is_target);
    let of_templates = items(&spec["podTemplateOverrides"]).iter().filter(is_target);
    let of_patches = items(&spec["runtimePatches"])
        .iter()
        .flat_map(|patch| {
            items(&patch["trainingRuntimeSpec"]["template"]["spec"]["replicatedJobs"])
        })
        .filter(|patch| patch["name"] == name);
    let templates = (of_specs.map(|given| json!({"spec": given})))
        .chain(of_templates.cloned())
        .chain(of_patches.map(|patch| patch["template"]["spec"]["template"].clone()));
    for given in templates {
        let mut patch = json!({"metadata": {}, "spec": {}});
        let fields = [
            ("metadata", "labels"),
            ("metadata", "annotations"),
            ("spec", "nodeSelector"),
            ("spec", "affinity"),
            ("spec", "tolerations"),
        ];
        for (part, field) in
            fields.into_iter().filter(|(part, field)| !given[part][field].is_null())
        {
            patch[part][field] = given[part][field].clone();
        }
        json_patch::merge(&mut job["template"]["spec"]["template"], &patch);
    }
}
