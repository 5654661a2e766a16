//! The documents of one call, checked in order.

use berth_model::error::{FieldError, Refusal, Warning};
use berth_model::job::JobBinding;
use berth_model::object::{Kind, Object, ObjectKey, Spec};
use berth_model::{HashMap, limits};
use serde_json::Value;
use sha2::{Digest, Sha256};

use super::{Decoded, decode};
use crate::Surroundings;

#[derive(Default)]
pub struct Intake {
    pub warnings: Vec<Warning>,
    documents: usize,
    /// Objects, and the pods that Jobs start at once.
    made: usize,
    digests: HashMap<ObjectKey, [u8; 16]>,
    surroundings: Surroundings,
    has_foreseen: bool,
    implied: std::collections::BTreeMap<ObjectKey, Object>,
}

pub fn binding_object(index: usize, namespace: &str, binding: JobBinding) -> Object {
    let key =
        ObjectKey { kind: Kind::QueueBinding, namespace: namespace.to_owned(), name: binding.name };
    Object { index, key, manifest: binding.manifest, spec: Spec::Binding(binding.spec) }
}

impl Intake {
    pub fn documents(&self) -> usize {
        self.documents
    }

    pub fn set_default_queue(&mut self, queue: &str) {
        self.surroundings.default_queue = Some(queue.to_owned());
    }

    /// Shown every document first, it lets namespaces and volumes come after the pods that they bear on.
    pub fn foresee(&mut self, json: &str) {
        #[derive(serde::Deserialize)]
        struct Head<'a> {
            kind: &'a str,
        }
        self.has_foreseen = true;
        if serde_json::from_str(json).is_ok_and(|Head { kind }| Surroundings::takes(kind)) {
            self.surroundings.insert(serde_json::from_str(json).unwrap_or_default());
        }
    }

    /// The next document's object; `None` if it adds nothing.
    pub fn admit(&mut self, json: &[u8]) -> Result<Option<Object>, Refusal> {
        let index = self.documents;
        self.documents += 1;
        let unnamed =
            |cause: String| FieldError::new("", cause).of(index, format!("object {}", index + 1));
        if self.documents > limits::OBJECTS {
            return Err(unnamed(limits::too_many_objects()));
        }
        if json.len() > limits::OBJECT_BYTES {
            return Err(unnamed(limits::object_too_large()));
        }
        let manifest: Value =
            serde_json::from_slice(json).map_err(|error| unnamed(error.to_string()))?;
        if let Some(kind) = manifest["kind"].as_str().filter(|kind| Surroundings::takes(kind)) {
            if self.has_foreseen {
                return Ok(None);
            }
            if self.surroundings.count() >= limits::SURROUNDINGS {
                return Err(unnamed(format!(
                    "one call takes at most {} namespaces and storage objects",
                    limits::SURROUNDINGS
                )));
            }
            let note =
                FieldError::new("", "is not stored, and counts only for what follows it in this call");
            self.warn((kind != "Namespace").then(|| note.of(index, kind)));
            self.surroundings.insert(manifest);
            return Ok(None);
        }

        let Decoded { object, implied, mut notes } =
            decode(index, manifest, &self.surroundings, |_| {})?;
        let is_new = self.register(&object).map_err(|fault| fault.of(index, &object.key))?;
        if !is_new {
            notes = vec![FieldError::new("", "is given twice, and is applied once")];
        }
        self.warn(notes.into_iter().map(|fault| fault.of(index, &object.key)));
        if let Some(binding) = implied {
            self.implied.entry(binding.key.clone()).or_insert(binding);
        }
        Ok(is_new.then_some(object))
    }

    /// After the last document: the bindings that pods have described, and no document has given.
    pub fn implied(&mut self) -> Vec<Object> {
        let all = std::mem::take(&mut self.implied).into_values();
        all.filter(|binding| !self.digests.contains_key(&binding.key)).collect()
    }

    fn warn(&mut self, warnings: impl IntoIterator<Item = Warning>) {
        let room = limits::WARNINGS.saturating_sub(self.warnings.len());
        self.warnings.extend(warnings.into_iter().take(room));
    }

    fn register(&mut self, object: &Object) -> Result<bool, FieldError> {
        let digest = Sha256::digest(object.manifest.get())[..16].try_into().expect("16 bytes");
        match self.digests.insert(object.key.clone(), digest) {
            Some(earlier) if earlier == digest => return Ok(false),
            Some(_) => {
                return Err(FieldError::new("metadata.name", "is given twice, with different contents"));
            }
            None => {}
        }
        self.made += match &object.spec {
            Spec::Job(job) => job.width().max(1) as usize,
            _ => 1,
        };
        if self.made > limits::OBJECTS {
            Err(FieldError::new("", limits::too_many_objects()))
        } else {
            Ok(true)
        }
    }
}
