//! Volcano's Queue.

use berth_model::amounts::Amounts;
use berth_model::error::FieldError;
use serde_json::{Value, json};

use super::drafts::Drafts;
use super::source::{Source, amount};
use crate::json::items;

const NODE_GROUP_LABEL: &str = "volcano.sh/nodegroup-name";

fn list(source: &mut Source, field: &str) -> Result<Amounts, FieldError> {
    let given = source.take(&format!("/{}", field.replace('.', "/")));
    let mut amounts = Amounts::default();
    for (resource, value) in given.as_object().into_iter().flatten() {
        if let Some(name) = source.charged_name(field, resource) {
            amounts.set(&name, amounts.get(&name) + amount(field, &name, value)?);
        }
    }
    Ok(amounts)
}

/// Reads annotations such as `root/eng/prod` and `1/2/8`, in which the last step is the queue. A
/// step above it becomes a queue that is named by its path.
fn take_hierarchy(source: &mut Source, drafts: &mut Drafts) -> Result<(), FieldError> {
    let path = source.take("/metadata/annotations/volcano.sh~1hierarchy");
    let weights = source.take("/metadata/annotations/volcano.sh~1hierarchy-weights");
    let Some(path) = path.as_str() else { return Ok(()) };
    let steps: Vec<&str> = path.split('/').skip(1).collect();
    let weights = weights.as_str().unwrap_or_default().split('/').skip(1);
    let weights: Vec<f64> = weights.filter_map(|weight| weight.trim().parse().ok()).collect();
    if weights.len() != steps.len() {
        let field = "metadata.annotations[volcano.sh/hierarchy-weights]";
        return Err(FieldError::new(
            field,
            "needs one number for each step of volcano.sh/hierarchy",
        ));
    }
    let mut parent = Value::Null;
    for (depth, weight) in (1..).zip(weights) {
        let name =
            if depth == steps.len() { source.name.clone() } else { steps[..depth].join("-") };
        let draft = drafts.entry(name.clone()).or_default();
        if !parent.is_null() {
            draft.set("parent", parent);
        }
        draft.set("weight", weight);
        parent = name.into();
    }
    Ok(())
}

pub fn queue(source: &mut Source, drafts: &mut Drafts) -> Result<(), FieldError> {
    source.accept("/spec/reclaimable", true);
    source.accept("/spec/parent", "root");
    source.accept("/spec/parent", "");
    source.accept("/spec/priority", 0);
    source.accept("/spec/dequeueStrategy", "traverse");
    if source.name == "root" {
        // Volcano fills in the root's quotas itself, from the cluster's size.
        source.object.take();
        return Ok(());
    }
    let draft = drafts.entry(source.name.clone()).or_default();
    draft.limit = list(source, "spec.capability")?;
    draft.guaranteed = list(source, "spec.deserved")?;
    // Volcano lends and reclaims a queue's `deserved` amount, and never lends its `guarantee`.
    let kept = list(source, "spec.guarantee.resource")?;
    draft.guaranteed.raise_to(&kept);
    draft.lending_limit =
        kept.iter().map(|(name, kept)| (name, draft.guaranteed.get(name) - kept)).collect();
    draft.set("parent", source.take("/spec/parent"));
    draft.set("weight", source.take("/spec/weight"));
    if source.object["spec"]["dequeueStrategy"] == "fifo" {
        source.take("/spec/dequeueStrategy");
        draft.set("order", "Strict");
    }
    let groups = source
        .take("/spec/affinity/nodeGroupAffinity/requiredDuringSchedulingIgnoredDuringExecution");
    if !items(&groups).is_empty() {
        let flavor = |group| json!({"name": group, "nodeLabels": {NODE_GROUP_LABEL: group}});
        draft.set("flavors", Vec::from_iter(items(&groups).iter().map(flavor)));
    }
    if source.object["status"]["state"] == "Closed" || source.object["status"]["state"] == "Closing"
    {
        draft.set("closed", true);
    }
    take_hierarchy(source, drafts)
}
