//! Checks the documents of one request, in order.

use berth_model::error::{FieldError, Refusal, Warning};

use berth_model::object::{Object, ObjectKey, Spec};
use berth_model::pod::Outcome;
use berth_model::{HashMap, HashSet, limits};
use serde_json::Value;
use sha2::{Digest, Sha256};

use super::identity::fill_namespace;
use super::{Decoded, decode};
use crate::dra::{self, ClaimKey, ClaimReferences};
use crate::json::text;
use crate::related::RelatedObjects;
use crate::syntax::quoted;

#[derive(Default)]
pub struct Intake {
    pub warnings: Vec<Warning>,
    documents: usize,
    /// Objects, and the pods that Jobs start at once.
    object_count: usize,
    digests: HashMap<ObjectKey, [u8; 16]>,
    related: RelatedObjects,
    related_count: usize,
    /// By claim, the nodes of the prebound pods that a prescan found with it.
    nodes_of_claims: HashMap<ClaimKey, HashSet<String>>,
    has_new_claims: bool,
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
        let Ok(Head { kind }) = serde_json::from_str(json) else { return };
        let parsed = || serde_json::from_str::<Value>(json).unwrap_or_default();
        if RelatedObjects::accepts_kind(kind) {
            self.insert_related(parsed());
        } else if kind == "Pod" && json.contains("esourceClaim") {
            let pod = parsed();
            let has_ended = Outcome::of_phase(text(&pod["status"]["phase"])).is_some();
            if let Some(node) = pod["spec"]["nodeName"].as_str().filter(|_| !has_ended) {
                for key in ClaimReferences::of(&pod, &pod["status"]).keys() {
                    self.nodes_of_claims.entry(key.clone()).or_default().insert(node.to_owned());
                }
            }
        }
    }

    fn insert_related(&mut self, mut object: Value) {
        fill_namespace(&mut object, self.default_namespace.as_deref());
        self.has_new_claims |= object["kind"] == dra::RESOURCE_CLAIM;
        self.related.insert(object);
    }

    /// An allocated claim that no running pod uses keeps its devices from everybody else.
    fn refresh_devices(&mut self) {
        let devices = &mut self.related.devices;
        if std::mem::take(&mut self.has_new_claims) {
            devices.refresh();
            for key in Vec::from_iter(devices.allocated_claims().cloned()) {
                let mut nodes = self.nodes_of_claims.get(&key).into_iter().flatten();
                let is_held = nodes.all(|node| devices.is_on_another_node(&key, node));
                devices.set_held(&key, is_held);
            }
        }
        devices.refresh();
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
            if dra::KINDS.contains(&kind) {
                let label = format!("{kind} {}", quoted(text(&manifest["metadata"]["name"])));
                let warnings = dra::check(&manifest).map_err(|it| it.in_object(index, &label))?;
                self.warn(warnings.into_iter().map(|warning| warning.in_object(index, &label)));
            }
            if self.is_prescanned {
                return Ok(None);
            }
            self.related_count += 1;
            if self.related_count > limits::RELATED_OBJECTS {
                return Err(refuse(format!(
                    "one call takes at most {} namespaces, storage objects and device objects",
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
            self.insert_related(manifest);
            return Ok(None);
        }

        fill_namespace(&mut manifest, self.default_namespace.as_deref());
        self.refresh_devices();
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
