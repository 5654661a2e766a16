//! The queues, QueueBindings, classes and rules that Kubernetes' objects declare or imply.

use std::collections::{BTreeMap, BTreeSet};

use berth_manifest::{RelatedObjects, text};
use berth_model::HashSet;
use berth_model::error::FieldError;
use berth_model::object::{Object, ObjectKey};
use serde_json::Value;

use crate::slim;

pub struct Declared {
    pub source: usize,
    pub uid: String,
    pub manifest: Value,
    pub status: Value,
    /// `None` if the manifest cannot be parsed.
    object: Option<Object>,
    pub error: Option<FieldError>,
}

#[derive(Default)]
pub struct Catalog {
    /// The inner map is by source.
    declared: BTreeMap<ObjectKey, BTreeMap<usize, Declared>>,
    implied: BTreeMap<ObjectKey, Object>,
    pub changed: BTreeSet<ObjectKey>,
    /// The objects whose error has yet to be reported in an Event.
    pub unreported_errors: BTreeSet<ObjectKey>,
    pub has_new_status: bool,
}

impl Catalog {
    /// `object` is `None` for a deletion.
    pub fn apply(&mut self, source: usize, key: ObjectKey, object: Option<Value>) {
        let sources = self.declared.entry(key.clone()).or_default();
        self.has_new_status = true;
        if let Some(mut object) = object {
            let uid = text(&object["metadata"]["uid"]).to_owned();
            let status = object["status"].take();
            let manifest = slim::declared(object);
            if let Some(known) = sources.get_mut(&source).filter(|known| known.manifest == manifest)
            {
                known.status = status;
                return;
            }
            let decoded =
                berth_manifest::decode(0, manifest.clone(), &RelatedObjects::default(), |_| {});
            let error = decoded.as_ref().err().map(|refusal| refusal.error.clone());
            if error.is_some() {
                self.unreported_errors.insert(key.clone());
            }
            sources.insert(
                source,
                Declared {
                    source,
                    uid,
                    manifest,
                    status,
                    object: decoded.ok().map(|decoded| decoded.object),
                    error,
                },
            );
        } else if sources.keys().all(|other| *other == source) {
            self.declared.remove(&key);
        } else {
            sources.remove(&source);
        }
        self.changed.insert(key);
    }

    /// Adds a QueueBinding that a pod or its owner implies, with no object in Kubernetes.
    pub fn imply(&mut self, queue_binding: &Object) {
        if self
            .implied
            .get(&queue_binding.key)
            .is_none_or(|known| known.manifest.get() != queue_binding.manifest.get())
        {
            self.changed.insert(queue_binding.key.clone());
            self.implied.insert(queue_binding.key.clone(), queue_binding.clone());
        }
    }

    /// Drops the implied QueueBindings that are not in `gangs`, given as namespace and name.
    pub fn retain_implied(&mut self, gangs: &HashSet<(&str, &str)>) {
        let unused = self
            .implied
            .extract_if(.., |key, _| !gangs.contains(&(key.namespace.as_str(), key.name.as_str())));
        self.changed.extend(unused.map(|(key, _)| key));
    }

    pub fn keys(&self) -> impl Iterator<Item = &ObjectKey> {
        self.declared.keys().chain(self.implied.keys())
    }

    pub fn has(&self, key: &ObjectKey) -> bool {
        self.declared.contains_key(key) || self.implied.contains_key(key)
    }

    pub fn declared(&self, key: &ObjectKey) -> Option<&Declared> {
        self.declared.get(key)?.values().next()
    }

    pub fn all_declared(&self) -> impl Iterator<Item = (&ObjectKey, &Declared)> {
        self.declared.iter().filter_map(|(key, sources)| Some((key, sources.values().next()?)))
    }

    /// Also `None` for an object that cannot be parsed, whose earlier version stays in the ledger.
    pub fn object(&self, key: &ObjectKey) -> Option<&Object> {
        self.declared(key)
            .map_or_else(|| self.implied.get(key), |declared| declared.object.as_ref())
    }

    /// Records whether the ledger rejected an object that could be parsed.
    pub fn set_error(&mut self, key: &ObjectKey, error: Option<FieldError>) {
        let Some(declared) =
            self.declared.get_mut(key).and_then(|sources| sources.values_mut().next())
        else {
            return;
        };
        if std::mem::replace(&mut declared.error, error) != declared.error {
            self.has_new_status = true;
            self.unreported_errors.insert(key.clone());
        }
    }
}
