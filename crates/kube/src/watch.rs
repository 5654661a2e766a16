//! Follows one resource. After a lost watch it lists again, and tells of what went meanwhile.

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
const ASK_AGAIN_AFTER: Duration = Duration::from_secs(10);
/// A watch is renewed this often, so that one which is cut off without a word is noticed.
const WATCH_SECONDS: u32 = 60;

#[derive(Debug)]
pub enum Sighting {
    /// With its kind, and without `managedFields`.
    Seen(Value),
    Gone {
        namespace: String,
        name: String,
        uid: String,
    },
    /// All that there is has been told, and the watch works.
    Current,
    /// With 404, all its objects have been told as gone.
    Trouble(ApiError),
}

#[derive(Clone, Debug)]
struct Raw {
    metadata: ObjectMeta,
    object: Value,
}

impl<'de> Deserialize<'de> for Raw {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut object = Value::deserialize(deserializer)?;
        object
            .get_mut("metadata")
            .and_then(Value::as_object_mut)
            .map(|own| own.remove("managedFields"));
        let resource_version = object["metadata"]["resourceVersion"].as_str().map(str::to_owned);
        Ok(Self { metadata: ObjectMeta { resource_version, ..ObjectMeta::default() }, object })
    }
}

impl kube::Resource for Raw {
    type DynamicType = ApiResource;
    type Scope = DynamicResourceScope;

    fn kind(of: &ApiResource) -> Cow<'_, str> {
        (&of.kind).into()
    }

    fn group(of: &ApiResource) -> Cow<'_, str> {
        (&of.group).into()
    }

    fn version(of: &ApiResource) -> Cow<'_, str> {
        (&of.version).into()
    }

    fn plural(of: &ApiResource) -> Cow<'_, str> {
        (&of.plural).into()
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}

/// Each object's UID, by namespace and name, and the listing in which it was last seen.
#[derive(Default)]
struct Known {
    objects: HashMap<(String, String), (String, u64)>,
    listing: u64,
}

impl Known {
    fn take(&mut self, resource: Resource, event: Event<Raw>) -> Vec<Sighting> {
        let key = |object: &Value| {
            (
                text(&object["metadata"]["namespace"]).to_owned(),
                text(&object["metadata"]["name"]).to_owned(),
            )
        };
        let gone = |((namespace, name), (uid, _))| Sighting::Gone { namespace, name, uid };
        match event {
            Event::Init => {
                self.listing += 1;
                Vec::new()
            }
            Event::InitDone => {
                self.objects.extract_if(|_, own| own.1 != self.listing).map(gone).collect()
            }
            Event::Delete(raw) => {
                self.objects.remove_entry(&key(&raw.object)).map(gone).into_iter().collect()
            }
            Event::Apply(Raw { mut object, .. }) | Event::InitApply(Raw { mut object, .. }) => {
                let uid = text(&object["metadata"]["uid"]).to_owned();
                let replaced = self
                    .objects
                    .insert(key(&object), (uid.clone(), self.listing))
                    .filter(|old| old.0 != uid);
                (object["apiVersion"], object["kind"]) =
                    (resource.api_version.into(), resource.kind.into());
                replaced
                    .map(|old| gone((key(&object), old)))
                    .into_iter()
                    .chain([Sighting::Seen(object)])
                    .collect()
            }
        }
    }
}

fn cause(error: watcher::Error) -> ApiError {
    use watcher::Error::*;
    match error {
        InitialListFailed(error) | WatchStartFailed(error) | WatchFailed(error) => error.into(),
        WatchError(status) => kube::Error::Api(status).into(),
        NoResourceVersion => ApiError { code: 500, message: error.to_string() },
    }
}

/// Until nobody listens.
pub async fn watch<T: Copy>(
    api: Api,
    resource: Resource<'static>,
    tag: T,
    sightings: mpsc::Sender<(T, Sighting)>,
) {
    let version = resource.api_version.rsplit('/').next().unwrap_or_default();
    let kind = ApiResource::from_gvk_with_plural(
        &GroupVersionKind::gvk(resource.group(), version, resource.kind),
        resource.plural,
    );
    let config = watcher::Config::default().timeout(WATCH_SECONDS);
    let start = || {
        watcher::watcher(kube::Api::<Raw>::all_with(api.patient.clone(), &kind), config.clone())
            .boxed()
    };
    let pauses = ExponentialBuilder::new()
        .with_min_delay(Duration::from_millis(100))
        .with_max_delay(Duration::from_secs(2));
    let pauses = pauses.with_jitter().without_max_times();
    let (mut known, mut events, mut backoff) = (Known::default(), start(), pauses.build());
    while let Some(event) = events.next().await {
        let (mut told, mut pause) = (Vec::new(), None);
        match event.map_err(cause) {
            Ok(event) => {
                let is_whole = matches!(event, Event::InitDone);
                told = known.take(resource, event);
                told.extend(is_whole.then_some(Sighting::Current));
                // Each start says `Init` before it has asked the server anything.
                if is_whole {
                    backoff = pauses.build();
                }
            }
            // The watcher lists again by itself.
            Err(ApiError { code: 410, .. }) => {}
            Err(error) => {
                if error.code == 404 {
                    told = [Event::Init, Event::InitDone]
                        .into_iter()
                        .flat_map(|event| known.take(resource, event))
                        .collect();
                }
                // The API server may have been restored from a backup, and a resumed watch would not say so.
                events = start();
                pause = if [403, 404].contains(&error.code) {
                    Some(ASK_AGAIN_AFTER)
                } else {
                    backoff.next()
                };
                told.push(Sighting::Trouble(error));
            }
        }
        for sighting in told {
            if sightings.send((tag, sighting)).await.is_err() {
                return;
            }
        }
        if let Some(pause) = pause {
            sleep(pause).await;
        }
    }
}
