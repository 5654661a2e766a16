//! The owners of Berth's pods, which may name their queue and make them a gang. Jobs are watched;
//! any other owner is read once, when its first pod appears.

use std::collections::BTreeSet;
use std::time::Duration;

use backon::{ExponentialBuilder, Retryable};
use berth_kube::resources::resource;
use berth_kube::{Api, ApiError};
use berth_manifest::{check_name, items, text};
use berth_model::{HashMap, HashSet};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{
    APIResource, APIResourceList, OwnerReference,
};
use serde::Deserialize;
use serde_json::Value;
use uuid::Uuid;

use crate::slim;

/// Bounds a chain of owners, which may form a cycle. A JobSet's pod has two.
const DEPTH_MAX: usize = 4;

#[derive(Clone, Debug)]
pub struct OwnerRef {
    pub uid: Uuid,
    api_version: String,
    pub kind: String,
    name: String,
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
    namespace: String,
    owner: OwnerRef,
    /// `None` if the owner is gone.
    result: Result<Option<Value>, ApiError>,
}

#[derive(Default)]
struct Owner {
    /// `None` if the owner is gone, or may not be read.
    object: Option<Value>,
    controller: Option<OwnerRef>,
    is_watched: bool,
}

#[derive(Default)]
pub struct Owners {
    known: HashMap<Uuid, Owner>,
    requested: HashSet<Uuid>,
    /// The owners to fetch, each with its namespace.
    pub to_fetch: Vec<(String, OwnerRef)>,
    pub changed: HashSet<Uuid>,
    /// The owners with a pod of Berth's.
    pub in_use: HashSet<Uuid>,
    /// Jobs that may need a QueueBinding, or resuming.
    pub due_jobs: HashSet<Uuid>,
    /// The owners that could not be read, each with its namespace.
    failed: HashMap<Uuid, (String, OwnerRef)>,
}

impl Owners {
    pub fn apply_job(&mut self, uid: Uuid, job: Option<Value>) {
        match job {
            Some(job) => self.store(uid, Some(job), true),
            None => {
                if let Some(owner) = self.known.get_mut(&uid) {
                    owner.is_watched = false;
                }
            }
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
        let owner = Owner {
            controller: object.as_ref().and_then(OwnerRef::of),
            object: object.map(slim::owner),
            is_watched,
        };
        let was_requested = self.requested.remove(&uid);
        if self.known.get(&uid).is_none_or(|known| known.object != owner.object) {
            if was_requested || self.in_use.contains(&uid) {
                self.changed.insert(uid);
            }
            if is_watched {
                self.due_jobs.insert(uid);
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

    /// The owners' objects, nearest first. `None` until every owner has been fetched.
    pub fn objects(&mut self, namespace: &str, first: Option<&OwnerRef>) -> Option<Vec<&Value>> {
        let ancestry: Vec<OwnerRef> = self.ancestry(first).cloned().collect();
        if let Some(missing) = ancestry.iter().find(|owner| !self.known.contains_key(&owner.uid)) {
            if self.requested.insert(missing.uid) {
                self.to_fetch.push((namespace.to_owned(), missing.clone()));
            }
            return None;
        }
        for owner in &ancestry {
            if self.in_use.insert(owner.uid) {
                self.due_jobs.insert(owner.uid);
            }
        }
        Some(ancestry.iter().filter_map(|owner| self.known[&owner.uid].object.as_ref()).collect())
    }

    /// A watched Job that has not finished.
    pub fn live_job(&self, uid: Uuid) -> Option<&Value> {
        self.known
            .get(&uid)
            .filter(|owner| owner.is_watched)?
            .object
            .as_ref()
            .filter(|job| job["status"]["isOver"] == false)
    }

    /// Drops the owners that are neither watched nor above any of `pod_owners`, and retries failed
    /// fetches.
    pub fn retain_used_by<'a>(&mut self, pod_owners: impl Iterator<Item = &'a OwnerRef>) {
        let used: HashSet<Uuid> = pod_owners
            .flat_map(|first| self.ancestry(Some(first)).map(|owner| owner.uid).collect::<Vec<_>>())
            .collect();
        self.known.retain(|uid, owner| owner.is_watched || used.contains(uid));
        self.in_use.retain(|uid| used.contains(uid));
        self.failed.retain(|uid, _| used.contains(uid));
        if self.to_fetch.is_empty() {
            self.to_fetch.extend(self.failed.values().cloned());
        }
        // A Job may have lost its QueueBinding.
        self.due_jobs
            .extend(self.known.iter().filter(|(_, owner)| owner.is_watched).map(|(uid, _)| *uid));
    }
}

/// Gives up after a few retries, so that one unavailable API cannot keep other owners from being read.
pub async fn fetch_owner(api: Api, namespace: String, owner: OwnerRef) -> FetchedOwner {
    let backoff = ExponentialBuilder::new()
        .with_min_delay(Duration::from_millis(200))
        .with_max_delay(Duration::from_secs(5))
        .with_max_times(6);
    let fetch = || get_owner(&api, &namespace, &owner);
    let result = fetch.retry(backoff).when(ApiError::is_transient).await;
    FetchedOwner { namespace, owner, result }
}

/// Finds the owner's resource by discovery, since a reference names only the kind.
async fn get_owner(
    api: &Api,
    namespace: &str,
    owner: &OwnerRef,
) -> Result<Option<Value>, ApiError> {
    let Some(discovery) = api.find(resource(&owner.api_version, "", "").path("", "")).await? else {
        return Ok(None);
    };
    let served = APIResourceList::deserialize(&discovery).unwrap_or_default().resources;
    let is_of_kind =
        |served: &&APIResource| served.kind == owner.kind && !served.name.contains('/');
    let Some(found) = served.iter().find(is_of_kind) else { return Ok(None) };
    let namespace = if found.namespaced { namespace } else { "" };
    let path = resource(&owner.api_version, &owner.kind, &found.name).path(namespace, &owner.name);
    let object = api.find(path).await?;
    Ok(object.filter(|object| text(&object["metadata"]["uid"]).parse() == Ok(owner.uid)))
}
