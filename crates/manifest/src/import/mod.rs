//! Kueue's, Volcano's and KAI's queues as Berth's.
//!
//! Each converter takes the fields that it honours out of the object. Whatever is left is reported.

mod kai;
mod kueue;
mod volcano;

use std::collections::BTreeMap;

use berth_model::{Amounts, Fault, Refusal, Warning, names};
use serde_json::{Value, json};

use crate::conventions::{adopt, group_of};
use crate::decode::{entry, parse_quantity, quoted};
use crate::text;

const KUEUE: &str = "kueue.x-k8s.io";
const VOLCANO: &str = "scheduling.volcano.sh";
const KAI: &str = "scheduling.run.ai";

pub(crate) fn is_foreign_queue(manifest: &Value) -> bool {
    let kind = text(&manifest["kind"]);
    matches!(kind, "Queue" | "ClusterQueue" | "Cohort" | "ResourceFlavor")
        && [KUEUE, VOLCANO, KAI].contains(&group_of(manifest))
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
    /// The other fields of its spec.
    spec: serde_json::Map<String, Value>,
}

type Drafts = BTreeMap<String, Draft>;

/// One object that is being converted.
struct Source {
    name: String,
    object: Value,
    notes: Vec<Fault>,
}

impl Source {
    fn take(&mut self, pointer: &str) -> Value {
        self.object.pointer_mut(pointer).map(Value::take).unwrap_or_default()
    }

    /// For a field whose value `usual` is what Berth does anyway.
    fn accept(&mut self, pointer: &str, usual: impl Into<Value>) {
        if self.object.pointer(pointer) == Some(&usual.into()) {
            self.take(pointer);
        }
    }

    fn note(&mut self, field: &str, cause: impl Into<String>) {
        self.notes.push(Fault::new(field, cause));
    }
}

fn amount(field: &str, resource: &str, value: &Value) -> Result<i128, Fault> {
    let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    Ok(Amounts::in_unit(resource, parse_quantity(field, resource, &text)?))
}

fn leftovers(path: String, value: &Value, notes: &mut Vec<Fault>) {
    match value {
        Value::Null => {}
        Value::Object(fields) => {
            fields.iter().for_each(|(key, own)| leftovers(entry(&path, key), own, notes))
        }
        Value::Array(items) => items
            .iter()
            .enumerate()
            .for_each(|(at, own)| leftovers(format!("{path}[{at}]"), own, notes)),
        scalar => notes.push(Fault::new(
            path,
            format!("is {:.80}, which Berth cannot honour", scalar.to_string()),
        )),
    }
}

pub fn import(objects: Vec<Value>) -> Result<Imported, Refusal> {
    let (mut drafts, mut imported) = (Drafts::new(), Imported::default());
    let mut kueue = kueue::Kueue::new(&objects);
    for (index, object) in objects.into_iter().enumerate() {
        let (name, kind) =
            (text(&object["metadata"]["name"]).to_owned(), text(&object["kind"]).to_owned());
        let (label, group) =
            (format!("{} {}", kind.escape_debug(), quoted(&name)), group_of(&object).to_owned());
        let mut source = Source { name, object, notes: Vec::new() };
        let converted = match (group.as_str(), kind.as_str()) {
            _ if source.name.is_empty() => Err(Fault::new("metadata.name", "is required")),
            (KUEUE, "ClusterQueue") => kueue.cluster_queue(&mut source, &mut drafts),
            (KUEUE, "Cohort") => kueue::cohort(&mut source, &mut drafts),
            (KUEUE, "LocalQueue") => kueue.local_queue(&mut source, &mut drafts),
            (KUEUE, "ResourceFlavor") => kueue::flavor(&mut source),
            (KUEUE, "WorkloadPriorityClass") => {
                let class = adopt(&source.object).map(|(class, _)| class);
                imported.manifests.extend(class.map(|mut class| {
                    class["metadata"] = json!({"name": source.name});
                    class
                }));
                Ok(())
            }
            (VOLCANO, "Queue") => volcano::queue(&mut source, &mut drafts),
            (KAI, "Queue") => kai::queue(&mut source, &mut drafts),
            _ => {
                source.take("/spec");
                source.note("", "is not a queue of Kueue, Volcano or KAI, and is left out");
                Ok(())
            }
        };
        converted.map_err(|fault| fault.of(index, &label))?;
        leftovers("spec".into(), &source.object["spec"], &mut source.notes);
        imported.warnings.extend(source.notes.into_iter().map(|fault| fault.of(index, &label)));
    }
    kueue.limit_cohorts(&mut drafts);
    for (name, Draft { guaranteed, limit, lending_limit, mut spec }) in drafts {
        let lists = [("guaranteed", guaranteed), ("limit", limit), ("lendingLimit", lending_limit)];
        let lists = lists.into_iter().filter(|(_, list)| !list.is_empty());
        spec.extend(lists.map(|(field, list)| (field.to_owned(), json!(list.to_quantities()))));
        spec.retain(|_, value| !value.is_null());
        imported.manifests.push(json!({"apiVersion": names::API_VERSION, "kind": "Queue", "metadata": {"name": name}, "spec": spec}));
    }
    Ok(imported)
}
