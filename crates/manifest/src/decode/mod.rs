//! JSON documents to checked objects of the model.

mod blockers;
mod constraints;
mod extras;
mod identity;
mod job;
mod node;
mod pod;
mod queueing;
mod resize;
mod resources;
mod rule;
mod syntax;
mod typed;

use berth_model::{
    Fault, HashMap, Kind, Labels, Object, ObjectKey, Refusal, Spec, Warning, limits,
};
pub use extras::plugin_request;
pub use identity::{api_versions, identify};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
pub use pod::shape_of_pod;
pub use resize::{limits_by_container, limits_of, parse_settings, resized_resources};
pub use resources::{containers, parse_amounts};
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::Value;
use serde_json::value::RawValue;
use sha2::{Digest, Sha256};
pub use syntax::{check_annotation_key, check_key, check_name, check_short_name, parse_duration};
pub(crate) use typed::suggestion;

/// Checks the documents of one call, in order.
#[derive(Default)]
pub struct Intake {
    pub warnings: Vec<Warning>,
    documents: usize,
    /// Objects, and the pods that Jobs start at once.
    made: usize,
    digests: HashMap<ObjectKey, [u8; 16]>,
}

impl Intake {
    pub fn documents(&self) -> usize {
        self.documents
    }

    /// The next document's object; `None` if it adds nothing.
    pub fn admit(&mut self, json: &[u8]) -> Result<Option<Object>, Refusal> {
        let index = self.documents;
        self.documents += 1;
        let unnamed =
            |cause: String| Fault::new("", cause).of(index, format!("object {}", index + 1));
        if self.documents > limits::OBJECTS {
            return Err(unnamed(limits::too_many_objects()));
        }
        if json.len() > limits::OBJECT_BYTES {
            return Err(unnamed(limits::object_too_large()));
        }
        let mut manifest: Value =
            serde_json::from_slice(json).map_err(|error| unnamed(error.to_string()))?;
        let Some(key) = identify(index, &manifest)? else { return Ok(None) };

        let mut notes = Notes::default();
        let spec = decode(&key, &mut manifest, &mut notes)
            .map_err(|fault| notes.hint(fault).of(index, &key))?;
        let object = Object { index, manifest: raw(&manifest), key, spec };
        let is_new = self.register(&object).map_err(|fault| fault.of(index, &object.key))?;
        if !is_new {
            notes.0 = vec![Fault::new("", "is given twice, and is applied once")];
        }
        let room = limits::WARNINGS.saturating_sub(self.warnings.len());
        self.warnings
            .extend(notes.0.into_iter().take(room).map(|fault| fault.of(index, &object.key)));
        Ok(is_new.then_some(object))
    }

    fn register(&mut self, object: &Object) -> Result<bool, Fault> {
        let digest = Sha256::digest(object.manifest.get())[..16].try_into().expect("16 bytes");
        match self.digests.insert(object.key.clone(), digest) {
            Some(earlier) if earlier == digest => return Ok(false),
            Some(_) => {
                return Err(Fault::new("metadata.name", "is given twice, with different contents"));
            }
            None => {}
        }
        self.made += match &object.spec {
            Spec::Job(job) => job.width().max(1) as usize,
            _ => 1,
        };
        if self.made > limits::OBJECTS {
            Err(Fault::new("", limits::too_many_objects()))
        } else {
            Ok(true)
        }
    }
}

/// Also leaves `manifest` as it will be stored.
fn decode(key: &ObjectKey, manifest: &mut Value, notes: &mut Notes) -> Result<Spec, Fault> {
    let metadata = &mut manifest["metadata"];
    drop_server_fields(metadata);
    match key.kind.is_namespaced() {
        true => metadata["namespace"] = key.namespace.as_str().into(),
        false => drop(take(metadata, "namespace")),
    }
    let status = match (key.kind, manifest.get_mut("status")) {
        (Kind::Node, Some(status)) => take(status, crate::render::NODE_ALLOCATED),
        _ => take(manifest, "status"),
    };
    let spec = match key.kind {
        Kind::Node => Spec::Node(node::decode(&key.name, manifest, notes)?),
        Kind::Pod => Spec::Pod(pod::decode(manifest, &status, notes)?),
        Kind::Job => Spec::Job(Box::new(job::decode(key, manifest, &status, notes)?)),
        Kind::Queue => Spec::Queue(queueing::queue(manifest)?),
        Kind::QueueBinding => Spec::Binding(queueing::binding(manifest)?),
        Kind::PriorityClass => {
            Spec::PriorityClass(queueing::priority_class(&key.name, manifest, notes)?)
        }
        Kind::PodAssignmentRule | Kind::ClusterPodAssignmentRule => {
            Spec::Rule(rule::decode(key, manifest)?)
        }
    };
    manifest["apiVersion"] = identity::api_versions(key.kind)[0].into();
    Ok(spec)
}

fn take(parent: &mut Value, field: &str) -> Value {
    parent.as_object_mut().and_then(|fields| fields.remove(field)).unwrap_or_default()
}

/// What `kubectl get -o yaml` shows of the server that an object came from.
fn drop_server_fields(metadata: &mut Value) {
    for field in
        ["uid", "resourceVersion", "generation", "creationTimestamp", "managedFields", "selfLink"]
    {
        take(metadata, field);
    }
}

fn raw(value: &Value) -> Box<RawValue> {
    serde_json::value::to_raw_value(value).expect("a JSON value can be written")
}

/// Gives the labels and the annotations.
fn check_metadata(metadata: ObjectMeta) -> Result<(Labels, Labels), Fault> {
    let (labels, annotations) =
        (metadata.labels.unwrap_or_default(), metadata.annotations.unwrap_or_default());
    syntax::check_labels("metadata.labels", &labels)?;
    syntax::check_annotations(&annotations)?;
    Ok((labels, annotations))
}

/// The spec of one of Berth's own kinds, where an unknown field is an error.
fn own_spec<S: DeserializeOwned + Default>(manifest: &Value) -> Result<S, Fault> {
    #[derive(Deserialize)]
    struct Own<S> {
        #[serde(rename = "apiVersion")]
        _api_version: IgnoredAny,
        #[serde(rename = "kind")]
        _kind: IgnoredAny,
        metadata: ObjectMeta,
        spec: Option<S>,
    }
    let (own, unknown): (Own<S>, _) = typed::typed(manifest)?;
    unknown.into_iter().next().map_or(Ok(()), Err)?;
    check_metadata(own.metadata)?;
    Ok(own.spec.unwrap_or_default())
}

/// Warnings about one object.
#[derive(Default)]
struct Notes(Vec<Fault>);

impl Notes {
    fn warn(&mut self, field: &str, cause: impl Into<String>) {
        self.0.push(Fault::new(field, cause));
    }

    /// In Kubernetes' kinds an unknown field is only a warning: the cluster may be newer than Berth.
    fn lenient<T>(&mut self, read: Result<(T, Vec<Fault>), Fault>) -> Result<T, Fault> {
        read.map(|(typed, unknown)| {
            self.0.extend(unknown);
            typed
        })
    }

    /// A field is often missing because it was misspelt.
    fn hint(&self, mut fault: Fault) -> Fault {
        if let Some(unknown) = self.0.iter().find(|note| note.cause.contains("did you mean")) {
            fault.cause += &format!(" (also {unknown})");
        }
        fault
    }
}
