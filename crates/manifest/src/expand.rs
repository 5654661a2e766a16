//! Stands in for the controllers in a simulation or a dry run: a workload becomes its QueueBindings
//! and pods, and an object with `generateName` gets a name.

use berth_model::error::FieldError;
use berth_model::{HashSet, limits, names};
use serde::Deserialize;
use serde_json::Value;

use crate::conventions::Metadata;
use crate::decode::decode;
use crate::json::{labels_in, take, text};
use crate::read::{Document, Input, ReadError};
use crate::related::RelatedObjects;
use crate::syntax::{check_name, quoted};
use crate::workloads::{Workload, WorkloadKind, WorkloadKinds, WorkloadSource};

/// Enough of a document to tell whether it is left as it is, as most are.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Head {
    api_version: String,
    kind: String,
    metadata: HeadMetadata,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct HeadMetadata {
    name: Option<String>,
    generate_name: Option<String>,
}

pub fn expand_workloads(
    documents: Vec<Document>,
    kinds: &WorkloadKinds,
) -> Result<Input, ReadError> {
    let parse =
        |document: &Document| serde_json::from_str::<Value>(&document.json).unwrap_or_default();
    let mut related = RelatedObjects::default();
    let mut workload_kinds = Vec::new();
    for document in &documents {
        let head: Head = serde_json::from_str(&document.json).unwrap_or_default();
        if RelatedObjects::accepts_kind(&head.kind) {
            related.insert(parse(document));
        }
        let kind = kinds.find(&head.api_version, &head.kind).filter(|kind| !kind.is_batch_job());
        workload_kinds
            .push((kind, head.metadata.generate_name.filter(|_| head.metadata.name.is_none())));
    }

    let mut expanded = Input::default();
    let mut generated = 0;
    for (document, (kind, prefix)) in documents.into_iter().zip(workload_kinds) {
        if kind.is_none() && prefix.is_none() {
            expanded.push(document.origin, document.json)?;
            continue;
        }
        let mut object = parse(&document);
        if let Some(prefix) = prefix.filter(|_| object["metadata"].is_object()) {
            generated += 1;
            object["metadata"]["name"] = format!("{prefix}{generated:05}").into();
            take(&mut object["metadata"], "generateName");
        }
        let Some(kind) = kind else {
            expanded.push(document.origin, object.to_string())?;
            continue;
        };
        let label = format!("{} {}", kind.kind, quoted(text(&object["metadata"]["name"])));
        let expander = Expander {
            document: &document,
            label: &label,
            related: &related,
            output: &mut expanded,
        };
        expander.expand(kind, &object)?;
    }
    Ok(expanded)
}

struct Expander<'a> {
    document: &'a Document,
    label: &'a str,
    related: &'a RelatedObjects,
    output: &'a mut Input,
}

impl Expander<'_> {
    fn refusal(&self, error: FieldError) -> ReadError {
        ReadError {
            origin: self.document.origin.clone(),
            cause: format!("{}: {error}", self.label),
        }
    }

    fn warn(&mut self, warning: FieldError) {
        self.output.warnings.push(self.refusal(warning).to_string());
    }

    fn expand(mut self, kind: &WorkloadKind, object: &Value) -> Result<(), ReadError> {
        let source = WorkloadSource::new(kind, object, None, self.related)
            .map_err(|error| self.refusal(error))?;
        let mut workload =
            source.read(&Metadata::default(), self.related).map_err(|error| self.refusal(error))?;
        let groups = check(&workload).map_err(|error| self.refusal(error))?;
        for warning in std::mem::take(&mut workload.warnings) {
            self.warn(warning);
        }
        if kind.is_suspended(object) && !workload.names_queue {
            self.warn(FieldError::new(
                "spec",
                "is suspended and names no queue, so it makes no pods",
            ));
            return Ok(());
        }
        let mut bindings = HashSet::default();
        for group in 0..groups {
            let group = kind.groups.is_some().then(|| group.to_string());
            for position in 0..workload.pod_sets.len() {
                let (inherited, binding) = workload.membership(Some(position), group.as_deref());
                if let Some(binding) =
                    binding.filter(|binding| bindings.insert(binding.name.clone()))
                {
                    self.output
                        .push(self.document.origin.clone(), binding.manifest.get().to_owned())?;
                }
                self.add_pods(&workload, position, group.as_deref(), &inherited)?;
            }
        }
        Ok(())
    }

    fn add_pods(
        &mut self,
        workload: &Workload,
        position: usize,
        group: Option<&str>,
        inherited: &Metadata,
    ) -> Result<(), ReadError> {
        let set = &workload.pod_sets[position];
        let role = (workload.pod_sets.len() > 1).then_some(set.role.as_str());
        let prefix =
            Vec::from_iter([workload.source.name()].into_iter().chain(group).chain(role)).join("-");
        let mut pod = workload.pod(position, &prefix).map_err(|error| self.refusal(error))?;
        let in_template = |error| self.refusal(workload.template_error(position, error));
        inherit(&mut pod, inherited).map_err(in_template)?;
        // These kinds run only on Kubernetes, so a live cluster must forecast them on its nodes.
        pod["spec"]["schedulerName"] = names::SCHEDULER.into();
        decode(0, pod.clone(), self.related, |_| {})
            .map_err(|refusal| in_template(refusal.error))?;
        for index in 0..set.count {
            pod["metadata"]["name"] = format!("{prefix}-{index}").into();
            self.output.push(self.document.origin.clone(), pod.to_string())?;
        }
        Ok(())
    }
}

/// Returns how many groups the workload has.
fn check(workload: &Workload) -> Result<u32, FieldError> {
    check_name("metadata.name", workload.source.name())?;
    if workload.pod_sets.is_empty() {
        return Err(FieldError::new("spec", "has no pod template"));
    }
    if let Some(field) = workload.metadata.unsupported.first() {
        return Err(FieldError::new(
            field,
            "is a hard constraint that Berth cannot honour, and will not ignore",
        ));
    }
    let groups = workload.group_count()?;
    let pods: u64 = workload.pod_sets.iter().map(|set| u64::from(set.count)).sum();
    if pods.max(1).saturating_mul(groups.into()) > limits::OBJECTS as u64 {
        return Err(FieldError::new("spec", limits::too_many_objects()));
    }
    Ok(groups)
}

/// Writes into the pod what it would inherit from its owner.
fn inherit(pod: &mut Value, owner: &Metadata) -> Result<(), FieldError> {
    let mut metadata = Metadata::of(pod)?;
    metadata.inherit(owner);
    metadata.apply_kai_classes(pod["spec"]["priorityClassName"].as_str());
    let mut labels = labels_in(&pod["metadata"]["labels"]);
    for key in Metadata::INHERITED_LABELS {
        // A queue that the template names may be a LocalQueue, which the owner's is resolved from.
        let source = if key == names::QUEUE_LABEL { owner } else { &metadata };
        labels.extend(source.labels.get(key).map(|value| (key.to_owned(), value.clone())));
    }
    for key in [names::SUBMIT_AT, names::RUNS_FOR, names::IDLE_AFTER] {
        if let Some(value) = owner.annotations.get(key) {
            metadata.annotations.entry(key.to_owned()).or_insert(value.clone());
        }
    }
    labels.extend(metadata.priority_labels());
    pod["metadata"]["labels"] = serde_json::json!(labels);
    pod["metadata"]["annotations"] = serde_json::json!(metadata.annotations);
    Ok(())
}
