//! Checks the documents of one request, in order.

use berth_model::error::{FieldError, Refusal, Warning};

use berth_model::object::{Object, ObjectKey, Spec};
use berth_model::{HashMap, limits};
use serde_json::Value;
use sha2::{Digest, Sha256};

use super::identity::fill_namespace;
use super::{Decoded, decode};
use crate::related::RelatedObjects;

#[derive(Default)]
pub struct Intake {
    pub warnings: Vec<Warning>,
    documents: usize,
    /// Objects, and the pods that Jobs start at once.
    object_count: usize,
    digests: HashMap<ObjectKey, [u8; 16]>,
    related: RelatedObjects,
    is_prescanned: bool,
    default_namespace: Option<String>,
    implied_bindings: std::collections::BTreeMap<ObjectKey, Object>,
}

impl Intake {
    pub fn documents(&self) -> usize {
        self.documents
    }

    pub fn set_default_queue(&mut self, queue: &str) {
        self.related.default_queue = Some(queue.to_owned());
    }

    pub fn set_default_namespace(&mut self, namespace: Option<&str>) {
        self.default_namespace = namespace.map(str::to_owned);
    }

    /// Records a related object ahead of time. Call this for every document before the first
    /// `admit`, so that namespaces and volumes may come after the pods that they affect.
    pub fn prescan(&mut self, json: &str) {
        #[derive(serde::Deserialize)]
        struct Head<'a> {
            kind: &'a str,
        }
        self.is_prescanned = true;
        if serde_json::from_str(json).is_ok_and(|Head { kind }| RelatedObjects::accepts_kind(kind))
        {
            self.related.insert(serde_json::from_str(json).unwrap_or_default());
        }
    }

    /// Decodes the next document. `None` for a related object, or an exact duplicate.
    pub fn admit(&mut self, json: &[u8]) -> Result<Option<Object>, Refusal> {
        let index = self.documents;
        self.documents += 1;
        let refuse = |cause: String| FieldError::new("", cause).in_unread_object(index);
        if self.documents > limits::OBJECTS {
            return Err(refuse(limits::too_many_objects()));
        }
        if json.len() > limits::OBJECT_BYTES {
            return Err(refuse(limits::object_too_large()));
        }
        let mut manifest: Value =
            serde_json::from_slice(json).map_err(|error| refuse(error.to_string()))?;
        if let Some(kind) =
            manifest["kind"].as_str().filter(|kind| RelatedObjects::accepts_kind(kind))
        {
            if self.is_prescanned {
                return Ok(None);
            }
            if self.related.count() >= limits::RELATED_OBJECTS {
                return Err(refuse(format!(
                    "one call takes at most {} namespaces and storage objects",
                    limits::RELATED_OBJECTS
                )));
            }
            let warning = FieldError::new(
                "",
                "is not stored, and applies only to the objects after it in this call",
            );
            if kind != "Namespace" {
                self.warn([warning.in_object(index, kind)]);
            }
            self.related.insert(manifest);
            return Ok(None);
        }

        fill_namespace(&mut manifest, self.default_namespace.as_deref());
        let Decoded { object, implied_binding, mut warnings } =
            decode(index, manifest, &self.related, |_| {})?;
        let is_new = self.register(&object).map_err(|error| error.in_object(index, &object.key))?;
        if !is_new {
            warnings = vec![FieldError::new("", "is given twice, and is applied once")];
        }
        self.warn(warnings.into_iter().map(|error| error.in_object(index, &object.key)));
        if let Some(binding) = implied_binding {
            self.implied_bindings.entry(binding.key.clone()).or_insert(binding);
        }
        Ok(is_new.then_some(object))
    }

    /// The bindings that pods declare and no document defines. Call after the last `admit`.
    pub fn implied_bindings(&mut self) -> Vec<Object> {
        let all = std::mem::take(&mut self.implied_bindings).into_values();
        all.filter(|binding| !self.digests.contains_key(&binding.key)).collect()
    }

    fn warn(&mut self, warnings: impl IntoIterator<Item = Warning>) {
        let remaining = limits::WARNINGS.saturating_sub(self.warnings.len());
        self.warnings.extend(warnings.into_iter().take(remaining));
    }

    fn register(&mut self, object: &Object) -> Result<bool, FieldError> {
        let digest = Sha256::digest(object.manifest.get())[..16].try_into().expect("16 bytes");
        match self.digests.insert(object.key.clone(), digest) {
            Some(earlier) if earlier == digest => return Ok(false),
            Some(_) => {
                return Err(FieldError::new(
                    "metadata.name",
                    "is given twice, with different contents",
                ));
            }
            None => {}
        }
        self.object_count += match &object.spec {
            Spec::Job(job) => job.max_active().max(1) as usize,
            _ => 1,
        };
        if self.object_count > limits::OBJECTS {
            Err(FieldError::new("", limits::too_many_objects()))
        } else {
            Ok(true)
        }
    }
}
