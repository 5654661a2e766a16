//! The owners of pods, which may name their queue and make them a gang. The kinds in the table of
//! workloads are watched; any other owner is read once, when its first pod appears.

use std::collections::BTreeSet;

use berth_kube::ApiError;
use berth_manifest::{WorkloadKinds, check_name, items};
use berth_model::{HashMap, HashSet};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use serde::Deserialize;
use serde_json::Value;
use uuid::Uuid;

use crate::slim;

/// Bounds a chain of owners, which may form a cycle. A LeaderWorkerSet's worker has four.
const DEPTH_MAX: usize = 6;

#[derive(Clone, Debug)]
pub struct OwnerRef {
    pub uid: Uuid,
    pub api_version: String,
    pub kind: String,
    pub name: String,
}

impl OwnerRef {
    /// The controller of `object`.
    pub fn of(object: &Value) -> Option<Self> {
        let references = items(&object["metadata"]["ownerReferences"]);
        let controller = references.iter().find(|owner| owner["controller"] == true)?;
        let OwnerReference { api_version, kind, name, uid, .. } =
            OwnerReference::deserialize(controller).ok()?;
        // These parts go into a URL's path.
        let is_valid =
            api_version.split('/').chain([name.as_str()]).all(|part| check_name("", part).is_ok());
        is_valid.then_some(Self { uid: uid.parse().ok()?, api_version, kind, name })
    }
}

pub struct FetchedOwner {
    pub namespace: String,
    pub owner: OwnerRef,
    /// `None` if the owner is gone.
    pub result: Result<Option<Value>, ApiError>,
}

#[derive(Default)]
pub struct Owner {
    /// `None` if the owner is gone, or may not be read.
    pub object: Option<Value>,
    pub controller: Option<OwnerRef>,
    pub version: String,
    /// The version when it was first seen, which orders the owners that were created in one second.
    pub first_version: String,
    generation: i64,
    is_watched: bool,
    has_ended: bool,
}

impl Owner {
    fn field(&self, name: &str) -> Option<&Value> {
        self.object.as_ref().map(|object| &object[name])
    }
}

pub struct Owners {
    kinds: &'static WorkloadKinds,
    known: HashMap<Uuid, Owner>,
    /// For each workload whose pod sets are in an object that it controls, that object.
    children: HashMap<Uuid, Uuid>,
    requested: HashSet<Uuid>,
    /// The owners to fetch, each with its namespace.
    pub to_fetch: Vec<(String, OwnerRef)>,
    /// The owners whose pods must be parsed again.
    pub changed: HashSet<Uuid>,
    /// The owners with a pod that has been parsed.
    in_use: HashSet<Uuid>,
    /// The watched owners that must be looked at as workloads.
    pub due: HashSet<Uuid>,
    /// The owners that could not be read, each with its namespace.
    failed: HashMap<Uuid, (String, OwnerRef)>,
}

impl Owners {
    pub fn new(kinds: &'static WorkloadKinds) -> Self {
        Self {
            kinds,
            known: HashMap::default(),
            children: HashMap::default(),
            requested: HashSet::default(),
            to_fetch: Vec::new(),
            changed: HashSet::default(),
            in_use: HashSet::default(),
            due: HashSet::default(),
            failed: HashMap::default(),
        }
    }

    /// The response to a patch can arrive after the watch has shown a later version, or the
    /// object's deletion.
    pub fn apply_patched(&mut self, uid: Uuid, object: Value) {
        let generation = object["metadata"]["generation"].as_i64();
        if self.live(uid).is_some_and(|known| generation > Some(known.generation)) {
            self.apply_watched(uid, Some(object));
        }
    }

    /// `object` is `None` for a deletion.
    pub fn apply_watched(&mut self, uid: Uuid, object: Option<Value>) {
        let known = self.known.get_mut(&uid);
        match (object, known) {
            // A watch event from before a patch can arrive after the patch's response.
            (Some(object), Some(known))
                if object["metadata"]["generation"]
                    .as_i64()
                    .is_some_and(|seen| seen < known.generation) => {}
            (Some(object), _) => self.store(uid, Some(object), true),
            (None, Some(known)) => {
                known.is_watched = false;
                self.due.insert(uid);
            }
            (None, None) => {}
        }
    }

    /// After a new list, which may be of a cluster that was restored.
    pub fn forget_generations(&mut self) {
        for owner in self.known.values_mut() {
            owner.generation = 0;
        }
    }

    pub fn apply_fetched(&mut self, FetchedOwner { namespace, owner, result }: FetchedOwner) {
        let uid = owner.uid;
        let has_recovered = result.is_ok() && self.failed.remove(&uid).is_some();
        if result.is_err() {
            self.failed.insert(uid, (namespace, owner));
        }
        if self.known.get(&uid).is_none_or(|known| has_recovered && !known.is_watched) {
            self.store(uid, result.ok().flatten(), false);
        }
    }

    pub fn notes(&self) -> impl Iterator<Item = String> {
        let kinds: BTreeSet<(&str, &str)> = self
            .failed
            .values()
            .map(|(_, owner)| (owner.kind.as_str(), owner.api_version.as_str()))
            .collect();
        kinds.into_iter().map(|(kind, api_version)| {
            format!(
                "pods' owners of kind {:.63} ({:.100}) cannot be read by Berth, so their labels are ignored",
                kind.escape_debug().to_string(),
                api_version.escape_debug().to_string()
            )
        })
    }

    fn store(&mut self, uid: Uuid, object: Option<Value>, is_watched: bool) {
        let metadata = object.as_ref().map_or(&Value::Null, |object| &object["metadata"]);
        let kind = object.as_ref().and_then(|object| self.kinds.of(object));
        let version = metadata["resourceVersion"].as_str().unwrap_or_default();
        let owner = Owner {
            controller: object.as_ref().and_then(OwnerRef::of),
            version: version.to_owned(),
            first_version: self
                .known
                .get(&uid)
                .map_or(version, |known| &known.first_version)
                .to_owned(),
            generation: metadata["generation"].as_i64().unwrap_or(0),
            has_ended: kind
                .zip(object.as_ref())
                .is_some_and(|(kind, object)| kind.has_ended(object)),
            object: object.map(|object| slim::owner(object, kind)),
            is_watched,
        };
        let parent = owner.controller.as_ref().filter(|controller| {
            let parent_kind = self.kinds.find(&controller.api_version, &controller.kind);
            kind.is_some_and(|kind| {
                parent_kind.is_some_and(|parent| parent.pod_sets_in.as_ref() == Some(&kind.kind))
            })
        });
        let parent = parent.map(|parent| parent.uid);
        self.children.extend(parent.map(|parent| (parent, uid)));

        let before = self.known.get(&uid);
        let differs_in =
            |field: &str| before.is_none_or(|before| before.field(field) != owner.field(field));
        let affects_pods = differs_in("metadata") || differs_in("spec");
        let is_due = affects_pods
            || differs_in("status")
            || before.is_some_and(|before| {
                (before.is_watched, before.has_ended) != (is_watched, owner.has_ended)
            });
        let was_requested = self.requested.remove(&uid);
        for uid in [uid].into_iter().chain(parent) {
            if affects_pods && (was_requested || self.in_use.contains(&uid)) {
                self.changed.insert(uid);
            }
            if is_due {
                self.due.insert(uid);
            }
        }
        self.known.insert(uid, owner);
    }

    /// The chain of owners, nearest first. The last may be one that has not been fetched.
    pub fn ancestry<'a>(
        &'a self,
        first: Option<&'a OwnerRef>,
    ) -> impl Iterator<Item = &'a OwnerRef> {
        std::iter::successors(first, |owner| self.known.get(&owner.uid)?.controller.as_ref())
            .take(DEPTH_MAX)
    }

    /// Whether the chain of owners has been read. If not, the missing one is requested. Unless
    /// `fetches_any`, only a kind in the table is worth the call.
    pub fn are_known(
        &mut self,
        namespace: &str,
        first: Option<&OwnerRef>,
        fetches_any: bool,
    ) -> bool {
        let ancestry: Vec<OwnerRef> = self.ancestry(first).cloned().collect();
        let is_missing = |owner: &&OwnerRef| {
            let kind = || self.kinds.find(&owner.api_version, &owner.kind);
            !self.known.contains_key(&owner.uid)
                && (fetches_any || kind().is_some_and(|kind| kind.watch != Some(false)))
        };
        if let Some(missing) = ancestry.iter().find(is_missing) {
            if self.requested.insert(missing.uid) {
                self.to_fetch.push((namespace.to_owned(), missing.clone()));
            }
            return false;
        }
        self.in_use.extend(ancestry.iter().map(|owner| owner.uid));
        true
    }

    pub fn object(&self, uid: Uuid) -> Option<&Value> {
        self.known.get(&uid)?.object.as_ref()
    }

    pub fn child_of(&self, uid: Uuid) -> Option<&Value> {
        self.object(*self.children.get(&uid)?)
    }

    /// A watched owner that has not finished.
    pub fn live(&self, uid: Uuid) -> Option<&Owner> {
        self.known.get(&uid).filter(|owner| owner.is_watched && !owner.has_ended)
    }

    pub fn make_all_due(&mut self) {
        let live = self.known.iter().filter(|(_, owner)| owner.is_watched && !owner.has_ended);
        self.due.extend(live.map(|(uid, _)| *uid));
    }

    /// Drops the owners that are neither watched nor above any of `pod_owners`, and retries failed
    /// fetches.
    pub fn retain_used_by<'a>(&mut self, pod_owners: impl Iterator<Item = &'a OwnerRef>) {
        let used: HashSet<Uuid> = pod_owners
            .flat_map(|first| self.ancestry(Some(first)).map(|owner| owner.uid).collect::<Vec<_>>())
            .collect();
        self.known.retain(|uid, owner| owner.is_watched || used.contains(uid));
        self.children.retain(|_, child| self.known.contains_key(child));
        self.in_use.retain(|uid| used.contains(uid));
        self.failed.retain(|uid, _| used.contains(uid));
        if self.to_fetch.is_empty() {
            self.to_fetch.extend(self.failed.values().cloned());
        }
    }
}
