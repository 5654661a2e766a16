//! The queues, QueueBindings, classes and rules that Kubernetes' objects declare or imply.

use std::collections::{BTreeMap, BTreeSet};

use berth_kube::Resource;
use berth_manifest::RelatedObjects;
use berth_model::HashSet;
use berth_model::error::FieldError;
use berth_model::object::{Kind, Object, ObjectKey, Spec};
use berth_model::queue::BindingSpec;
use serde_json::Value;

use crate::slim;

pub struct Declared {
    pub resource: Resource<'static>,
    /// The fields that the API server keeps, such as `uid` and `generation`.
    pub metadata: Value,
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
    /// The QueueBindings whose pods may have another queue now.
    pub changed_gangs: HashSet<ObjectKey>,
}

pub fn gang_key(namespace: &str, name: &str) -> ObjectKey {
    ObjectKey { kind: Kind::QueueBinding, namespace: namespace.to_owned(), name: name.to_owned() }
}

impl Declared {
    fn decode(&mut self, related: &RelatedObjects) {
        let decoded = berth_manifest::decode(0, self.manifest.clone(), related, |_| {});
        self.error = decoded.as_ref().err().map(|refusal| refusal.error.clone());
        self.object = decoded.ok().map(|decoded| decoded.object);
    }

    pub fn is_berth_crd(&self) -> bool {
        self.resource.api_version == berth_model::names::API_VERSION
    }

    /// A Queue that waits for its finalizer is, to the ledger, one that has been deleted.
    fn is_terminating(&self) -> bool {
        self.resource.kind == "Queue" && self.metadata["deletionTimestamp"].is_string()
    }
}

impl Catalog {
    /// `object` is `None` for a deletion.
    pub fn apply(
        &mut self,
        (source, resource): (usize, Resource<'static>),
        key: ObjectKey,
        object: Option<Value>,
        related: &RelatedObjects,
    ) {
        let sources = self.declared.entry(key.clone()).or_default();
        self.has_new_status = true;
        if let Some(mut object) = object {
            let kept = [
                "name",
                "uid",
                "generation",
                "resourceVersion",
                "creationTimestamp",
                "deletionTimestamp",
                "finalizers",
            ];
            let metadata: Value =
                kept.into_iter().map(|field| (field, object["metadata"][field].clone())).collect();
            let status = object["status"].take();
            let manifest = slim::declared(object);
            let is_same = |known: &&mut Declared| {
                known.manifest == manifest
                    && known.metadata["deletionTimestamp"] == metadata["deletionTimestamp"]
            };
            if let Some(known) = sources.get_mut(&source).filter(is_same) {
                known.metadata = metadata;
                known.status = status;
                return;
            }
            let mut declared =
                Declared { resource, metadata, manifest, status, object: None, error: None };
            declared.decode(related);
            if declared.error.is_some() {
                self.unreported_errors.insert(key.clone());
            }
            sources.insert(source, declared);
        } else if sources.keys().all(|other| *other == source) {
            self.declared.remove(&key);
        } else {
            sources.remove(&source);
        }
        if key.kind == Kind::QueueBinding {
            self.changed_gangs.insert(key.clone());
        }
        self.changed.insert(key);
    }

    /// For the objects whose spec has `field`, which related objects give its meaning.
    pub fn decode_again(&mut self, field: &str, related: &RelatedObjects) {
        for (key, sources) in &mut self.declared {
            for declared in
                sources.values_mut().filter(|declared| !declared.manifest["spec"][field].is_null())
            {
                declared.decode(related);
                self.changed.insert(key.clone());
            }
        }
    }

    pub fn gang(&self, key: &ObjectKey) -> Option<&BindingSpec> {
        match &self.object(key)?.spec {
            Spec::Binding(binding) => Some(binding),
            _ => None,
        }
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
        self.declared(key).is_some_and(|declared| !declared.is_terminating())
            || self.implied.contains_key(key)
    }

    pub fn declared(&self, key: &ObjectKey) -> Option<&Declared> {
        self.declared.get(key)?.values().next()
    }

    pub fn all_declared(&self) -> impl Iterator<Item = (&ObjectKey, &Declared)> {
        self.declared.iter().filter_map(|(key, sources)| Some((key, sources.values().next()?)))
    }

    /// Also `None` for an object that cannot be parsed, whose earlier version stays in the ledger.
    pub fn object(&self, key: &ObjectKey) -> Option<&Object> {
        match self.declared(key) {
            Some(declared) => declared.object.as_ref().filter(|_| !declared.is_terminating()),
            None => self.implied.get(key),
        }
    }

    pub fn retry_refused(&mut self, kind: Kind) {
        let refused = self
            .all_declared()
            .filter(|(key, declared)| key.kind == kind && declared.error.is_some());
        let refused: Vec<ObjectKey> = refused.map(|(key, _)| key.clone()).collect();
        self.changed.extend(refused);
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
