//! The queues, bindings, classes and rules that Kubernetes' objects declare or imply.

use std::collections::{BTreeMap, BTreeSet};

use berth_manifest::{Surroundings, text};
use berth_model::error::FieldError;
use berth_model::object::{Object, ObjectKey};
use berth_model::HashSet;
use serde_json::Value;

use crate::slim;

pub struct Declared {
    pub source: usize,
    pub uid: String,
    pub manifest: Value,
    pub status: Value,
    /// `None` if it cannot be read.
    object: Option<Object>,
    pub fault: Option<FieldError>,
}

#[derive(Default)]
pub struct Catalog {
    /// By source.
    declared: BTreeMap<ObjectKey, BTreeMap<usize, Declared>>,
    implied: BTreeMap<ObjectKey, Object>,
    pub changed: BTreeSet<ObjectKey>,
    /// Those with a fault that has yet to be told.
    pub faulty: BTreeSet<ObjectKey>,
    pub has_new_status: bool,
}

impl Catalog {
    pub fn take(&mut self, source: usize, key: ObjectKey, object: Option<Value>) {
        let sources = self.declared.entry(key.clone()).or_default();
        self.has_new_status = true;
        if let Some(mut object) = object {
            let (uid, status) =
                (text(&object["metadata"]["uid"]).to_owned(), object["status"].take());
            let manifest = slim::declared(object);
            if let Some(known) = sources.get_mut(&source).filter(|known| known.manifest == manifest)
            {
                known.status = status;
                return;
            }
            let read =
                berth_manifest::decode(0, manifest.clone(), &Surroundings::default(), |_| {});
            let fault = read.as_ref().err().map(|refusal| refusal.fault.clone());
            self.faulty.extend(fault.is_some().then(|| key.clone()));
            sources.insert(
                source,
                Declared {
                    source,
                    uid,
                    manifest,
                    status,
                    object: read.ok().map(|own| own.object),
                    fault,
                },
            );
        } else if sources.keys().all(|own| *own == source) {
            self.declared.remove(&key);
        } else {
            sources.remove(&source);
        }
        self.changed.insert(key);
    }

    /// For a binding that no object need spell out.
    pub fn imply(&mut self, binding: &Object) {
        if self
            .implied
            .get(&binding.key)
            .is_none_or(|known| known.manifest.get() != binding.manifest.get())
        {
            self.changed.insert(binding.key.clone());
            self.implied.insert(binding.key.clone(), binding.clone());
        }
    }

    pub fn keep_implied(&mut self, gangs: &HashSet<(&str, &str)>) {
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

    /// `None` too for one that cannot be read, which stays in the ledger as it was.
    pub fn object(&self, key: &ObjectKey) -> Option<&Object> {
        self.declared(key).map_or_else(|| self.implied.get(key), |own| own.object.as_ref())
    }

    /// What the ledger said of one that could be read.
    pub fn judge(&mut self, key: &ObjectKey, fault: Option<FieldError>) {
        let Some(declared) =
            self.declared.get_mut(key).and_then(|sources| sources.values_mut().next())
        else {
            return;
        };
        if std::mem::replace(&mut declared.fault, fault) != declared.fault {
            self.has_new_status = true;
            self.faulty.insert(key.clone());
        }
    }
}
