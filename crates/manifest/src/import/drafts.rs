//! The Queues that an import is making.

use std::collections::{BTreeMap, BTreeSet};

use berth_model::amounts::Amounts;
use berth_model::{limits, names};
use serde_json::{Value, json};

use super::source::Source;
use crate::conventions::api_group;
use crate::json::{items, text};

pub type Drafts = BTreeMap<String, Draft>;

#[derive(Default)]
pub struct Draft {
    pub guaranteed: Amounts,
    pub limit: Amounts,
    pub lending_limit: Amounts,
    /// The other fields of the Queue's spec.
    pub spec: serde_json::Map<String, Value>,
}

impl Draft {
    pub fn set(&mut self, field: &str, value: impl Into<Value>) {
        self.spec.insert(field.to_owned(), value.into());
    }

    /// `topologies` are the lists of levels that the queue's work may refer to.
    pub fn take_topology(&mut self, source: &mut Source, topologies: BTreeSet<&Vec<String>>) {
        let Some(levels) = topologies.first() else { return };
        if topologies.len() > 1 {
            let cause = format!(
                "has several topologies, and only these levels are nested: {}",
                levels.join(", ")
            );
            source.warn("", cause);
        }
        self.set("topologyLevels", json!(levels));
    }

    pub fn restricts_work(&self) -> bool {
        let fields = ["closed", "flavors", "mode", "namespaces", "namespaceSelector"];
        !self.limit.is_empty() || fields.iter().any(|field| self.spec.contains_key(*field))
    }

    pub fn into_manifest(self, name: &str) -> Value {
        let Self { guaranteed, limit, lending_limit, mut spec } = self;
        let lists = [("guaranteed", guaranteed), ("limit", limit), ("lendingLimit", lending_limit)];
        let lists = lists.into_iter().filter(|(_, list)| !list.is_empty());
        spec.extend(lists.map(|(field, list)| (field.to_owned(), json!(list.to_quantities()))));
        spec.retain(|_, value| !value.is_null());
        json!({"apiVersion": names::API_VERSION, "kind": "Queue", "metadata": {"name": name}, "spec": spec})
    }
}

/// The queues above `name`, nearest first.
pub fn ancestors<'a>(drafts: &'a Drafts, name: &str) -> impl Iterator<Item = &'a str> + use<'a> {
    let parent = |name: &str| drafts.get(name)?.spec.get("parent")?.as_str();
    std::iter::successors(parent(name), move |name| parent(name)).take(limits::NESTING)
}

/// A parent takes no work, and Berth's default queue must, so a parent of that name gets another.
pub fn rename_default_parent(drafts: &mut Drafts) {
    let mut name = format!("{}-parent", names::DEFAULT_QUEUE);
    while drafts.contains_key(&name) {
        name += "-parent";
    }
    let is_child = |draft: &Draft| {
        draft.spec.get("parent").is_some_and(|parent| parent == names::DEFAULT_QUEUE)
    };
    if drafts.values().any(is_child)
        && let Some(parent) = drafts.remove(names::DEFAULT_QUEUE)
    {
        for child in drafts.values_mut().filter(|draft| is_child(draft)) {
            child.set("parent", name.as_str());
        }
        drafts.insert(name, parent);
    }
}

/// In all three schedulers, only a queue with none below it takes work.
pub fn close_parents(drafts: &mut Drafts) {
    let parents = drafts.keys().filter_map(|name| ancestors(drafts, name).next());
    for parent in parents.map(str::to_owned).collect::<BTreeSet<_>>() {
        if let Some(draft) = drafts.get_mut(&parent) {
            draft.set("closed", true);
        }
    }
}

/// The levels of each Topology of an API group, by the Topology's name.
pub fn topologies_of(group: &str, objects: &[Value]) -> BTreeMap<String, Vec<String>> {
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
pub fn drop_redundant_zeros(drafts: &mut Drafts) {
    let mut guaranteed_below = BTreeSet::new();
    for (name, draft) in drafts.iter() {
        for above in ancestors(drafts, name) {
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
        let lent = draft.lending_limit.iter();
        draft.lending_limit =
            lent.filter(|(name, _)| draft.guaranteed.named(name).is_some()).collect();
    }
}
