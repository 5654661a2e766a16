//! Folds rules into one JSON patch.

use berth_model::HashSet;
use berth_model::rule::{MergeStrategy, Rule};
use json_patch::jsonptr::PointerBuf;
use json_patch::{AddOperation, Patch, PatchOperation};
use serde_json::{Map, Value};

const FIELDS: [&str; 3] = ["nodeSelector", "affinity", "tolerations"];

#[derive(Clone, Debug, Default)]
pub struct Patched {
    /// One `add` for each field that ends up different, so patching twice equals patching once.
    /// Fields are set whole: no path holds a user's key, and none needs its parent to exist.
    pub patch: Patch,
    /// The rules that changed something, in order.
    pub applied: Vec<String>,
}

pub fn apply_all<'a>(rules: impl Iterator<Item = &'a Rule>, spec: &'a Value) -> Patched {
    let submitted = FIELDS.map(|field| &spec[field]);
    let mut selector = spec["nodeSelector"].clone();
    let mut affinity = spec["affinity"].clone();
    let mut tolerations = Tolerations::of(spec["tolerations"].as_array().into_iter().flatten());
    let mut applied = Vec::new();
    for rule in rules {
        let scheduling = &rule.scheduling;
        let merges = scheduling.merge_strategy == MergeStrategy::Merge;
        let mut has_changed = false;
        if !scheduling.node_selector.is_empty() {
            let keys =
                scheduling.node_selector.iter().map(|(key, value)| (key, value.as_str().into()));
            has_changed |= set_entries(&mut selector, keys, merges);
        }
        if let Some(given) =
            scheduling.affinity.as_ref().filter(|given| !(merges && given.is_empty()))
        {
            let kinds = given.iter().filter(|(_, kind)| !kind.is_null());
            has_changed |=
                set_entries(&mut affinity, kinds.map(|(key, kind)| (key, kind.clone())), merges);
        }
        if !scheduling.tolerations.is_empty() {
            has_changed |= tolerations.set(&scheduling.tolerations, merges);
        }
        if has_changed {
            applied.push(rule.reference());
        }
    }
    let tolerations = if tolerations.listed.is_empty() {
        spec["tolerations"].clone()
    } else {
        tolerations.listed.into_iter().cloned().collect()
    };
    let fields = FIELDS.into_iter().zip([selector, affinity, tolerations]);
    let changed = fields.zip(submitted).filter(|((_, new), old)| new != *old);
    let add = |((field, value), _)| {
        PatchOperation::Add(AddOperation { path: PointerBuf::from_tokens(["spec", field]), value })
    };
    Patched { patch: Patch(changed.map(add).collect()), applied }
}

/// Returns whether the map changed. The cost grows with `given`, and not with the map.
fn set_entries<'a>(
    map: &mut Value,
    given: impl Iterator<Item = (&'a String, Value)>,
    merges: bool,
) -> bool {
    let Some(entries) = map.as_object_mut().filter(|_| merges) else {
        let new = Value::Object(Map::from_iter(given.map(|(key, value)| (key.clone(), value))));
        return std::mem::replace(map, new) != *map;
    };
    let mut has_changed = false;
    for (key, value) in given {
        has_changed |= entries.get(key) != Some(&value);
        entries.insert(key.clone(), value);
    }
    has_changed
}

#[derive(Default)]
struct Tolerations<'a> {
    listed: Vec<&'a Value>,
    distinct: HashSet<&'a Value>,
}

impl<'a> Tolerations<'a> {
    fn of(submitted: impl Iterator<Item = &'a Value>) -> Self {
        let listed: Vec<&Value> = submitted.collect();
        Self { distinct: listed.iter().copied().collect(), listed }
    }

    /// Returns whether the list of tolerations changed.
    fn set(&mut self, given: &'a [Value], merges: bool) -> bool {
        let replaced = (!merges).then(|| std::mem::take(self).listed);
        let count = self.listed.len();
        for toleration in given {
            if self.distinct.insert(toleration) {
                self.listed.push(toleration);
            }
        }
        replaced.map_or(self.listed.len() > count, |replaced| replaced != self.listed)
    }
}
