//! Kueue's, Volcano's and KAI's queues as Berth's.
//!
//! Each converter takes the fields that it honours out of the object. Whatever is left is reported.

mod kai;
mod kueue;
mod volcano;

use std::collections::{BTreeMap, BTreeSet};

use berth_model::amounts::Amounts;
use berth_model::error::{FieldError, Refusal, Warning};
use berth_model::{limits, names};
use serde_json::{Value, json};

use crate::conventions::{api_group, to_native_kind};
use crate::json::{items, text};
use crate::resources::parse_quantity;
use crate::syntax::quoted;
use crate::typed::entry;

const KUEUE: &str = "kueue.x-k8s.io";
const VOLCANO: &str = "scheduling.volcano.sh";
const KAI: &str = "scheduling.run.ai";
const KAI_TOPOLOGY: &str = "kai.scheduler";

pub(crate) fn is_foreign_queue(manifest: &Value) -> bool {
    let kind = text(&manifest["kind"]);
    matches!(kind, "Queue" | "ClusterQueue" | "Cohort" | "ResourceFlavor")
        && [KUEUE, VOLCANO, KAI].contains(&api_group(manifest))
}

#[derive(Default)]
pub struct Imported {
    pub manifests: Vec<Value>,
    pub warnings: Vec<Warning>,
}

#[derive(Default)]
struct Draft {
    guaranteed: Amounts,
    limit: Amounts,
    lending_limit: Amounts,
    /// The other fields of the Queue's spec.
    spec: serde_json::Map<String, Value>,
}

impl Draft {
    /// `topologies` are the lists of levels that the queue's work may refer to.
    fn take_topology(&mut self, source: &mut Source, topologies: BTreeSet<&Vec<String>>) {
        let Some(levels) = topologies.first() else { return };
        if topologies.len() > 1 {
            let cause =
                format!("has several topologies, and a queue has one: {}", levels.join(", "));
            source.warn("", cause);
        }
        self.spec.insert("topologyLevels".into(), json!(levels));
    }
}

/// The levels of each Topology of an API group, by the Topology's name.
fn topologies_of(group: &str, objects: &[Value]) -> BTreeMap<String, Vec<String>> {
    let topologies =
        objects.iter().filter(|object| object["kind"] == "Topology" && api_group(object) == group);
    let with_levels = |topology: &Value| {
        let levels = items(&topology["spec"]["levels"])
            .iter()
            .map(|level| text(&level["nodeLabel"]).to_owned());
        (text(&topology["metadata"]["name"]).to_owned(), levels.collect())
    };
    topologies.map(with_levels).collect()
}

/// A guarantee of zero marks a resource as borrowed while other resources are guaranteed. A zero is
/// dropped if the queue has no other guarantee, or if a descendant is guaranteed the resource.
fn drop_redundant_zeros(drafts: &mut Drafts) {
    let parent = |name: &str| drafts.get(name)?.spec.get("parent")?.as_str();
    let mut guaranteed_below = BTreeSet::new();
    for (name, draft) in drafts.iter() {
        for above in std::iter::successors(parent(name), |name| parent(name)).take(limits::NESTING)
        {
            let guaranteed = draft.guaranteed.iter().filter(|(_, amount)| *amount > 0);
            guaranteed_below
                .extend(guaranteed.map(|(resource, _)| (above.to_owned(), resource.to_owned())));
        }
    }
    for (name, draft) in drafts {
        let has_any = draft.guaranteed.iter().any(|(_, amount)| amount > 0);
        let is_kept = |(resource, amount): &(&str, i128)| {
            *amount > 0
                || (has_any && !guaranteed_below.contains(&(name.clone(), (*resource).to_owned())))
        };
        draft.guaranteed = draft.guaranteed.iter().filter(is_kept).collect();
    }
}

type Drafts = BTreeMap<String, Draft>;

/// One object that is being converted.
struct Source {
    name: String,
    object: Value,
    warnings: Vec<FieldError>,
}

impl Source {
    fn take(&mut self, pointer: &str) -> Value {
        self.object.pointer_mut(pointer).map(Value::take).unwrap_or_default()
    }

    /// Takes the field if its value is `usual`, which is what Berth does anyway.
    fn accept(&mut self, pointer: &str, usual: impl Into<Value>) {
        if self.object.pointer(pointer) == Some(&usual.into()) {
            self.take(pointer);
        }
    }

    fn warn(&mut self, field: &str, cause: impl Into<String>) {
        self.warnings.push(FieldError::new(field, cause));
    }
}

fn amount(field: &str, resource: &str, value: &Value) -> Result<i128, FieldError> {
    let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    Ok(Amounts::in_unit(resource, parse_quantity(field, resource, &text)?))
}

fn warn_of_leftovers(path: String, value: &Value, warnings: &mut Vec<FieldError>) {
    match value {
        Value::Null => {}
        Value::Object(fields) => {
            for (key, field) in fields {
                warn_of_leftovers(entry(&path, key), field, warnings);
            }
        }
        Value::Array(items) => {
            for (at, item) in items.iter().enumerate() {
                warn_of_leftovers(format!("{path}[{at}]"), item, warnings);
            }
        }
        scalar => warnings.push(FieldError::new(
            path,
            format!(
                "is {:.80}, but Berth does not support this field and ignores it",
                scalar.to_string()
            ),
        )),
    }
}

pub fn import(objects: Vec<Value>) -> Result<Imported, Refusal> {
    let mut drafts = Drafts::new();
    let mut imported = Imported::default();
    let mut kueue = kueue::Kueue::new(&objects);
    let kai_topologies = topologies_of(KAI_TOPOLOGY, &objects);
    for (index, object) in objects.into_iter().enumerate() {
        let name = text(&object["metadata"]["name"]).to_owned();
        let kind = text(&object["kind"]).to_owned();
        let label = format!("{} {}", kind.escape_debug(), quoted(&name));
        let group = api_group(&object).to_owned();
        let mut source = Source { name, object, warnings: Vec::new() };
        let converted = match (group.as_str(), kind.as_str()) {
            _ if source.name.is_empty() => Err(FieldError::new("metadata.name", "is required")),
            (KUEUE, "ClusterQueue") => kueue.cluster_queue(&mut source, &mut drafts),
            (KUEUE, "Cohort") => kueue::cohort(&mut source, &mut drafts),
            (KUEUE, "LocalQueue") => kueue.local_queue(&mut source, &mut drafts),
            (KUEUE, "ResourceFlavor") => {
                kueue.flavor(&mut source);
                Ok(())
            }
            (KUEUE | KAI_TOPOLOGY, "Topology") => {
                for at in 0..items(&source.object["spec"]["levels"]).len() {
                    source.take(&format!("/spec/levels/{at}/nodeLabel"));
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
                source.take("/spec");
                source.warn("", "is not a queue of Kueue, Volcano or KAI, and is left out");
                Ok(())
            }
        };
        converted.map_err(|error| error.in_object(index, &label))?;
        warn_of_leftovers("spec".into(), &source.object["spec"], &mut source.warnings);
        imported
            .warnings
            .extend(source.warnings.into_iter().map(|error| error.in_object(index, &label)));
    }
    kueue.limit_cohorts(&mut drafts);
    drop_redundant_zeros(&mut drafts);
    for (name, Draft { guaranteed, limit, lending_limit, mut spec }) in drafts {
        let lists = [("guaranteed", guaranteed), ("limit", limit), ("lendingLimit", lending_limit)];
        let lists = lists.into_iter().filter(|(_, list)| !list.is_empty());
        spec.extend(lists.map(|(field, list)| (field.to_owned(), json!(list.to_quantities()))));
        spec.retain(|_, value| !value.is_null());
        imported.manifests.push(json!({"apiVersion": names::API_VERSION, "kind": "Queue", "metadata": {"name": name}, "spec": spec}));
    }
    Ok(imported)
}
