//! The owners of Berth's pods, which may name their queue and make them a gang. Jobs are watched;
//! any other owner is read once, when its first pod appears.

use std::collections::BTreeSet;
use std::time::Duration;

use backon::{ExponentialBuilder, Retryable};
use berth_kube::resources::resource;
use berth_kube::{Api, ApiError};
use berth_manifest::{check_name, items, text};
use berth_model::{HashMap, HashSet};
use serde_json::Value;
use uuid::Uuid;

use crate::slim;

/// A JobSet's Job's pod has two, and owners may form a cycle.
const GENERATIONS_MAX: usize = 4;

#[derive(Clone, Debug)]
pub struct OwnerRef {
    pub uid: Uuid,
    api_version: String,
    pub kind: String,
    name: String,
}

impl OwnerRef {
    /// Its controller.
    pub fn of(object: &Value) -> Option<Self> {
        let own = items(&object["metadata"]["ownerReferences"])
            .iter()
            .find(|own| own["controller"] == true)?;
        let [api_version, kind, name] =
            ["apiVersion", "kind", "name"].map(|key| text(&own[key]).to_owned());
        let is_sound =
            api_version.split('/').chain([name.as_str()]).all(|part| check_name("", part).is_ok());
        Some(Self {
            uid: text(&own["uid"]).parse().ok().filter(|_| is_sound)?,
            api_version,
            kind,
            name,
        })
    }
}

/// With its namespace.
pub type Fetched = (String, OwnerRef, Result<Option<Value>, ApiError>);

#[derive(Default)]
struct Owner {
    /// `None` if it is gone, or may not be read.
    object: Option<Value>,
    above: Option<OwnerRef>,
    is_watched: bool,
}

#[derive(Default)]
pub struct Owners {
    known: HashMap<Uuid, Owner>,
    asked: HashSet<Uuid>,
    /// To be fetched, each from its namespace.
    pub wanted: Vec<(String, OwnerRef)>,
    pub changed: HashSet<Uuid>,
    /// Those with a pod of Berth's.
    pub in_use: HashSet<Uuid>,
    /// Jobs that may need a QueueBinding, or resuming.
    pub due_jobs: HashSet<Uuid>,
    /// Those that could not be read, each with its namespace.
    failed: HashMap<Uuid, (String, OwnerRef)>,
}

impl Owners {
    pub fn take_job(&mut self, uid: Uuid, job: Option<Value>) {
        match job {
            Some(job) => self.store(uid, Some(job), true),
            None => self.known.get_mut(&uid).into_iter().for_each(|own| own.is_watched = false),
        }
    }

    pub fn take_fetched(&mut self, (namespace, owner, fetched): Fetched) {
        let uid = owner.uid;
        let is_mended = fetched.is_ok() && self.failed.remove(&uid).is_some();
        if fetched.is_err() {
            self.failed.insert(uid, (namespace, owner));
        }
        if self.known.get(&uid).is_none_or(|known| is_mended && !known.is_watched) {
            self.store(uid, fetched.ok().flatten(), false);
        }
    }

    pub fn notes(&self) -> impl Iterator<Item = String> {
        let kinds: BTreeSet<&str> =
            self.failed.values().map(|(_, own)| own.kind.as_str()).collect();
        kinds.into_iter().map(|kind| {
            format!(
                "pods' owners of kind {:.63} may not be read, so their labels count for nothing",
                kind.escape_debug().to_string()
            )
        })
    }

    fn store(&mut self, uid: Uuid, object: Option<Value>, is_watched: bool) {
        let owner = Owner {
            above: object.as_ref().and_then(OwnerRef::of),
            object: object.map(slim::owner),
            is_watched,
        };
        let was_asked = self.asked.remove(&uid);
        if self.known.get(&uid).is_none_or(|known| known.object != owner.object) {
            self.changed.extend((was_asked || self.in_use.contains(&uid)).then_some(uid));
            self.due_jobs.extend(is_watched.then_some(uid));
        }
        self.known.insert(uid, owner);
    }

    /// Nearest first, as far as they are known, and one further.
    pub fn lineage<'a>(
        &'a self,
        first: Option<&'a OwnerRef>,
    ) -> impl Iterator<Item = &'a OwnerRef> {
        std::iter::successors(first, |own| self.known.get(&own.uid)?.above.as_ref())
            .take(GENERATIONS_MAX)
    }

    /// Nearest first. `None` until all have been fetched.
    pub fn objects(&mut self, namespace: &str, first: Option<&OwnerRef>) -> Option<Vec<&Value>> {
        let lineage: Vec<OwnerRef> = self.lineage(first).cloned().collect();
        if let Some(missing) = lineage.iter().find(|own| !self.known.contains_key(&own.uid)) {
            self.wanted.extend(
                self.asked.insert(missing.uid).then(|| (namespace.to_owned(), missing.clone())),
            );
            return None;
        }
        self.due_jobs
            .extend(lineage.iter().map(|own| own.uid).filter(|uid| self.in_use.insert(*uid)));
        Some(lineage.iter().filter_map(|own| self.known[&own.uid].object.as_ref()).collect())
    }

    /// One that is watched, and is not over.
    pub fn live_job(&self, uid: Uuid) -> Option<&Value> {
        self.known
            .get(&uid)
            .filter(|own| own.is_watched)?
            .object
            .as_ref()
            .filter(|job| job["status"]["isOver"] == false)
    }

    pub fn keep_those_of<'a>(&mut self, firsts: impl Iterator<Item = &'a OwnerRef>) {
        let used: HashSet<Uuid> = firsts
            .flat_map(|first| self.lineage(Some(first)).map(|own| own.uid).collect::<Vec<_>>())
            .collect();
        self.known.retain(|uid, own| own.is_watched || used.contains(uid));
        self.in_use.retain(|uid| used.contains(uid));
        self.failed.retain(|uid, _| used.contains(uid));
        if self.wanted.is_empty() {
            self.wanted.extend(self.failed.values().cloned());
        }
        // One may have lost its QueueBinding.
        self.due_jobs
            .extend(self.known.iter().filter(|(_, own)| own.is_watched).map(|(uid, _)| *uid));
    }
}

/// It gives up in the end, so that one API that is away cannot keep the others from being read.
pub async fn fetch_owner(
    api: &Api,
    namespace: &str,
    owner: &OwnerRef,
) -> Result<Option<Value>, ApiError> {
    let fetch = || async {
        let Some(served) = api.find(resource(&owner.api_version, "", "").path("", "")).await?
        else {
            return Ok(None);
        };
        let is_of_kind =
            |own: &&Value| own["kind"] == owner.kind.as_str() && !text(&own["name"]).contains('/');
        let Some(found) = items(&served["resources"]).iter().find(is_of_kind) else {
            return Ok(None);
        };
        let namespace = if found["namespaced"] == true { namespace } else { "" };
        let object = api
            .find(
                resource(&owner.api_version, &owner.kind, text(&found["name"]))
                    .path(namespace, &owner.name),
            )
            .await?;
        Ok(object.filter(|own| text(&own["metadata"]["uid"]).parse() == Ok(owner.uid)))
    };
    let pauses = ExponentialBuilder::new()
        .with_min_delay(Duration::from_millis(200))
        .with_max_delay(Duration::from_secs(5));
    fetch.retry(pauses.with_max_times(6)).when(ApiError::is_transient).await
}
