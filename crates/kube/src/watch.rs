//! Watches one resource. A lost watch is followed by a new list, which reveals missed deletions.

use std::borrow::Cow;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use berth_manifest::text;
use berth_model::HashMap;
use futures_util::StreamExt;
use kube::core::{ApiResource, DynamicResourceScope, GroupVersionKind, ObjectMeta};
use kube::runtime::watcher::{self, Event};
use serde::{Deserialize, Deserializer};
use serde_json::Value;
use tokio::sync::mpsc;
use tokio::time::sleep;

use crate::{Api, ApiError, Resource};

/// How soon a CRD that has been installed, or a right that has been granted, is noticed.
const MISSING_RETRY_INTERVAL: Duration = Duration::from_secs(10);
/// A watch is renewed this often, so that a silently dropped connection is noticed.
const WATCH_SECONDS: u32 = 60;

#[derive(Debug)]
pub enum WatchEvent {
    /// An object that was created or changed, with its `kind` and without `managedFields`.
    Applied(Value),
    Deleted {
        namespace: String,
        name: String,
        uid: String,
    },
    /// Every existing object has been sent, and the watch is running.
    Synced,
    /// On a 404, every object of the resource has already been sent as deleted.
    Failed(ApiError),
}

/// An object as JSON. The watcher reads only the `resourceVersion` of `metadata`.
#[derive(Clone, Debug)]
struct Raw {
    metadata: ObjectMeta,
    object: Value,
}

impl<'de> Deserialize<'de> for Raw {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut object = Value::deserialize(deserializer)?;
        if let Some(metadata) = object.get_mut("metadata").and_then(Value::as_object_mut) {
            metadata.remove("managedFields");
        }
        let resource_version = object["metadata"]["resourceVersion"].as_str().map(str::to_owned);
        Ok(Self { metadata: ObjectMeta { resource_version, ..ObjectMeta::default() }, object })
    }
}

impl kube::Resource for Raw {
    type DynamicType = ApiResource;
    type Scope = DynamicResourceScope;

    fn kind(resource: &ApiResource) -> Cow<'_, str> {
        (&resource.kind).into()
    }

    fn group(resource: &ApiResource) -> Cow<'_, str> {
        (&resource.group).into()
    }

    fn version(resource: &ApiResource) -> Cow<'_, str> {
        (&resource.version).into()
    }

    fn plural(resource: &ApiResource) -> Cow<'_, str> {
        (&resource.plural).into()
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}

struct Tracked {
    uid: String,
    /// The number of the last list that included the object.
    list: u64,
}

/// The objects that have been sent, so that a new list reveals the deletions that were missed.
#[derive(Default)]
struct Tracker {
    /// By namespace and name.
    objects: HashMap<(String, String), Tracked>,
    list: u64,
}

fn key_of(object: &Value) -> (String, String) {
    let metadata = &object["metadata"];
    (text(&metadata["namespace"]).to_owned(), text(&metadata["name"]).to_owned())
}

fn deleted(((namespace, name), tracked): ((String, String), Tracked)) -> WatchEvent {
    WatchEvent::Deleted { namespace, name, uid: tracked.uid }
}

impl Tracker {
    fn apply(&mut self, resource: Resource, event: Event<Raw>) -> Vec<WatchEvent> {
        match event {
            Event::Init => {
                self.list += 1;
                Vec::new()
            }
            Event::InitDone => {
                let missing = self.objects.extract_if(|_, tracked| tracked.list != self.list);
                missing.map(deleted).chain([WatchEvent::Synced]).collect()
            }
            Event::Delete(raw) => {
                self.objects.remove_entry(&key_of(&raw.object)).map(deleted).into_iter().collect()
            }
            Event::Apply(Raw { mut object, .. }) | Event::InitApply(Raw { mut object, .. }) => {
                let uid = text(&object["metadata"]["uid"]).to_owned();
                let tracked = Tracked { uid: uid.clone(), list: self.list };
                let replaced = self.objects.insert(key_of(&object), tracked);
                let replaced = replaced.filter(|old| old.uid != uid);
                let deletion = replaced.map(|old| deleted((key_of(&object), old)));
                object["apiVersion"] = resource.api_version.into();
                object["kind"] = resource.kind.into();
                deletion.into_iter().chain([WatchEvent::Applied(object)]).collect()
            }
        }
    }

    fn delete_all(&mut self) -> Vec<WatchEvent> {
        self.objects.drain().map(deleted).collect()
    }
}

fn to_api_error(error: watcher::Error) -> ApiError {
    use watcher::Error::*;
    match error {
        InitialListFailed(error) | WatchStartFailed(error) | WatchFailed(error) => error.into(),
        WatchError(status) => kube::Error::Api(status).into(),
        NoResourceVersion => ApiError { code: 500, message: error.to_string() },
    }
}

/// Sends each event with `tag`, until the receiver is dropped.
pub async fn watch<T: Copy>(
    api: Api,
    resource: Resource<'static>,
    tag: T,
    sender: mpsc::Sender<(T, WatchEvent)>,
) {
    let version = resource.api_version.rsplit('/').next().unwrap_or_default();
    let kind = ApiResource::from_gvk_with_plural(
        &GroupVersionKind::gvk(resource.group(), version, resource.kind),
        resource.plural,
    );
    let config = watcher::Config::default().timeout(WATCH_SECONDS);
    let start = || {
        watcher::watcher(kube::Api::<Raw>::all_with(api.retrying.clone(), &kind), config.clone())
            .boxed()
    };
    let pauses = ExponentialBuilder::new()
        .with_min_delay(Duration::from_millis(100))
        .with_max_delay(Duration::from_secs(2));
    let pauses = pauses.with_jitter().without_max_times();
    let mut tracker = Tracker::default();
    let mut stream = start();
    let mut backoff = pauses.build();
    while let Some(item) = stream.next().await {
        let mut events = Vec::new();
        let mut pause = None;
        match item.map_err(to_api_error) {
            Ok(event) => {
                // Each start yields `Init` before any call to the server, so only `InitDone` is a success.
                if matches!(event, Event::InitDone) {
                    backoff = pauses.build();
                }
                events = tracker.apply(resource, event);
            }
            // The watcher lists again by itself.
            Err(ApiError { code: 410, .. }) => {}
            Err(error) => {
                if error.code == 404 {
                    events = tracker.delete_all();
                }
                // The API server may have been restored from a backup, and a resumed watch would not say so.
                stream = start();
                pause = if [403, 404].contains(&error.code) {
                    Some(MISSING_RETRY_INTERVAL)
                } else {
                    backoff.next()
                };
                events.push(WatchEvent::Failed(error));
            }
        }
        for event in events {
            if sender.send((tag, event)).await.is_err() {
                return;
            }
        }
        if let Some(pause) = pause {
            sleep(pause).await;
        }
    }
}
