//! Kueue's, Volcano's and KAI's queues as Berth's.

mod drafts;
mod kai;
mod kueue;
mod kueue_quotas;
mod source;
mod volcano;

use std::collections::BTreeMap;

use berth_model::catalog::Catalog;
use berth_model::error::{FieldError, Refusal, Warning};
use berth_model::names;
use serde_json::{Value, json};

use self::drafts::{
    Draft, Drafts, close_parents, drop_redundant_zeros, rename_default_parent, topologies_of,
};
use self::source::Source;
use crate::conventions::{KAI, KUEUE, VOLCANO, api_group, is_foreign_queue, to_native_kind};
use crate::decode::decode;
use crate::json::{items, text};
use crate::related::RelatedObjects;
use crate::syntax::quoted;

const KAI_TOPOLOGY: &str = "kai.scheduler";

#[derive(Default)]
pub struct Imported {
    pub manifests: Vec<Value>,
    pub warnings: Vec<Warning>,
}

/// The object that a Queue is made from.
struct Origin {
    index: usize,
    label: String,
    group: String,
}

pub fn import(objects: Vec<Value>) -> Result<Imported, Refusal> {
    let mut drafts = Drafts::new();
    let mut imported = Imported::default();
    let mut origins = BTreeMap::<String, Origin>::new();
    let mut kueue = kueue::Kueue::new(&objects);
    let kai_topologies = topologies_of(KAI_TOPOLOGY, &objects);
    for (index, object) in objects.into_iter().enumerate() {
        let name = text(&object["metadata"]["name"]).to_owned();
        let kind = text(&object["kind"]).to_owned();
        let label = format!("{} {}", kind.escape_debug(), quoted(&name));
        let group = api_group(&object).to_owned();
        if is_foreign_queue(&object) && kind != "ResourceFlavor" {
            let queue = if kind == "Cohort" { kueue.cohort_queue(&name) } else { name.clone() };
            let origin = Origin { index, label: label.clone(), group: group.clone() };
            if let Some(other) = origins.insert(queue, origin) {
                let cause = format!(
                    "is also that of {} ({}), and two queues cannot share one; rename one or leave it out",
                    other.label, other.group
                );
                return Err(FieldError::new("metadata.name", cause).in_object(index, &label));
            }
        }
        let mut source = Source { name, object, warnings: Vec::new() };
        let converted = match (group.as_str(), kind.as_str()) {
            _ if source.name.is_empty() => Err(FieldError::new("metadata.name", "is required")),
            (KUEUE, "ClusterQueue") => kueue.cluster_queue(&mut source, &mut drafts),
            (KUEUE, "Cohort") => kueue.cohort(&mut source, &mut drafts),
            (KUEUE, "LocalQueue") => {
                kueue.local_queue(&mut source, &mut drafts);
                Ok(())
            }
            (KUEUE, "ResourceFlavor") => {
                kueue.flavor(&mut source);
                Ok(())
            }
            (KUEUE | KAI_TOPOLOGY, "Topology") => {
                if items(&source.take("/spec/levels"))
                    .iter()
                    .any(|level| level["alias"].is_string())
                {
                    source.warn(
                        "spec.levels",
                        "has aliases, which work only while this Topology is kept",
                    );
                }
                Ok(())
            }
            (KUEUE, "WorkloadPriorityClass") => {
                if let Some((mut class, _)) = to_native_kind(&source.object) {
                    class["metadata"] = json!({"name": source.name});
                    imported.manifests.push(class);
                }
                Ok(())
            }
            (VOLCANO, "Queue") => volcano::queue(&mut source, &mut drafts),
            (KAI, "Queue") => {
                // In KAI a workload names a Topology directly, so any queue may use any Topology.
                let draft = drafts.entry(source.name.clone()).or_default();
                draft.take_topology(&mut source, kai_topologies.values().collect());
                kai::queue(&mut source, &mut drafts)
            }
            _ => {
                source.object.take();
                source.warn("", "is not a queue of Kueue, Volcano or KAI, and is left out");
                Ok(())
            }
        };
        converted.map_err(|error| error.in_object(index, &label))?;
        source.warn_of_leftovers();
        imported
            .warnings
            .extend(source.warnings.into_iter().map(|error| error.in_object(index, &label)));
    }
    kueue.finish(&mut drafts);
    rename_default_parent(&mut drafts);
    close_parents(&mut drafts);
    if let Some(origin) = origins.get(names::DEFAULT_QUEUE)
        && drafts.get(names::DEFAULT_QUEUE).is_some_and(Draft::restricts_work)
    {
        let cause = "is Berth's own default queue, so what it restricts also binds every pod that names no queue";
        imported
            .warnings
            .push(FieldError::new("metadata.name", cause).in_object(origin.index, &origin.label));
    }
    drop_redundant_zeros(&mut drafts);
    let queues = Vec::from_iter(drafts.into_iter().map(|(name, draft)| draft.into_manifest(&name)));
    check(&queues).map_err(|refusal| {
        let name = text(&queues[refusal.index]["metadata"]["name"]);
        let error = FieldError::new(
            "",
            format!("cannot be converted, since Berth would refuse its Queue: {}", refusal.error),
        );
        match origins.get(name) {
            Some(origin) => error.in_object(origin.index, &origin.label),
            None => error.in_object(usize::MAX, format!("Queue {}", quoted(name))),
        }
    })?;
    imported.manifests.extend(queues);
    Ok(imported)
}

/// Makes the checks of an apply.
fn check(queues: &[Value]) -> Result<(), Refusal> {
    let mut objects = Vec::new();
    for (index, queue) in queues.iter().enumerate() {
        objects.push(decode(index, queue.clone(), &RelatedObjects::default(), |_| {})?.object);
    }
    Catalog::default().extend(&objects)
}
