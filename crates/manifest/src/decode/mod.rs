//! JSON documents to checked objects of the model.

mod blockers;
mod constraints;
mod extras;
mod gang;
mod identity;
mod intake;
mod job;
mod inter_pod;
mod node;
mod nul;
mod pod;
mod queueing;
mod resize;
mod resources;
mod rule;
mod syntax;
mod typed;

use berth_model::error::{FieldError, Refusal};
use berth_model::job::JobBinding;
use berth_model::object::{Kind, Object, ObjectKey, Spec};
use berth_model::labels::Labels;
pub use constraints::terms_in;
pub use extras::plugin_request;
pub use identity::{api_versions, identify};
pub use intake::Intake;
use intake::binding_object;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
pub use inter_pod::selector_in;
pub use pod::{reshape, swaps_for};
pub use resize::{limits_by_container, limits_of, parse_settings, resized_resources};
pub use resources::{GPU_RESOURCES, ResourceList, containers, parse_amounts, parse_quantity};
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::Value;
use serde_json::value::RawValue;
pub use syntax::{
    check_annotation_key, check_key, check_name, check_short_name, parse_duration, quoted,
};
pub(crate) use typed::{entry, suggestion};

use crate::{Around, Said, Surroundings};

pub struct Decoded {
    pub object: Object,
    /// The binding that a pod describes itself.
    pub implied: Option<Object>,
    /// Warnings.
    pub notes: Vec<FieldError>,
}

/// One document that is not among the surroundings. `amend` adds to what they say of a pod.
pub fn decode(
    index: usize,
    mut manifest: Value,
    surroundings: &Surroundings,
    amend: impl FnOnce(&mut Around),
) -> Result<Decoded, Refusal> {
    let unstored = || FieldError::new("kind", "is not one that Berth stores").of(index, "object");
    let (key, mut notes) = (identify(index, &manifest)?.ok_or_else(unstored)?, Notes::default());
    // Kubernetes has accepted the object, which may hold room already, so there it is not refused.
    if let Some(field) = nul::replace(&mut manifest).filter(|_| !surroundings.is_on_kubernetes) {
        return Err(FieldError::new(field, nul::CAUSE).of(index, &key));
    }
    if let Some((native, lost)) = crate::conventions::adopt(&manifest) {
        (manifest, notes.0) = (native, lost.map_err(|fault| fault.of(index, &key))?);
    }
    let (spec, implied) = spec_of(&key, &mut manifest, (surroundings, amend), &mut notes)
        .map_err(|fault| notes.hint(fault).of(index, &key))?;
    let implied = implied.map(|binding| binding_object(index, &key.namespace, binding));
    Ok(Decoded {
        object: Object { index, manifest: raw(&manifest), key, spec },
        implied,
        notes: notes.0,
    })
}

/// What an owner says of its pods, and the binding that it makes for them, if any.
pub fn decode_owner(
    owner: &Value,
    surroundings: &Surroundings,
) -> Result<(Said, Option<Object>), FieldError> {
    let mut said = Said::of(owner)?;
    let binding = gang::of_owner(owner, &mut said, surroundings, &mut Vec::new())?;
    Ok((
        said,
        binding.map(|own| binding_object(0, crate::text(&owner["metadata"]["namespace"]), own)),
    ))
}

/// Also leaves `manifest` as it will be stored.
fn spec_of(
    key: &ObjectKey,
    manifest: &mut Value,
    (surroundings, amend): (&Surroundings, impl FnOnce(&mut Around)),
    notes: &mut Notes,
) -> Result<(Spec, Option<JobBinding>), FieldError> {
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
        Kind::Node => Spec::Node(node::decode(&key.name, manifest, surroundings, notes)?),
        Kind::Pod => {
            let mut around = surroundings.around(manifest);
            amend(&mut around);
            return pod::decode(manifest, &status, around, notes)
                .map(|(pod, implied)| (Spec::Pod(pod), implied));
        }
        Kind::Job => Spec::Job(Box::new(job::decode(key, manifest, &status, surroundings, notes)?)),
        Kind::Queue => Spec::Queue(queueing::queue(manifest)?),
        Kind::QueueBinding => {
            Spec::Binding(queueing::binding(manifest, surroundings.default_queue.as_deref())?)
        }
        Kind::PriorityClass => {
            Spec::PriorityClass(queueing::priority_class(&key.name, manifest, notes)?)
        }
        Kind::PodAssignmentRule | Kind::ClusterPodAssignmentRule => {
            Spec::Rule(rule::decode(key, manifest)?)
        }
    };
    manifest["apiVersion"] = identity::api_versions(key.kind)[0].into();
    Ok((spec, None))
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
fn check_metadata(metadata: ObjectMeta) -> Result<(Labels, Labels), FieldError> {
    let (labels, annotations) =
        (metadata.labels.unwrap_or_default(), metadata.annotations.unwrap_or_default());
    syntax::check_labels("metadata.labels", &labels)?;
    syntax::check_annotations(&annotations)?;
    Ok((labels, annotations))
}

/// The spec of one of Berth's own kinds, where an unknown field is an error.
fn own_spec<S: DeserializeOwned + Default>(manifest: &Value) -> Result<S, FieldError> {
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
struct Notes(Vec<FieldError>);

impl Notes {
    fn warn(&mut self, field: &str, cause: impl Into<String>) {
        self.0.push(FieldError::new(field, cause));
    }

    /// In Kubernetes' kinds an unknown field is only a warning: the cluster may be newer than Berth.
    fn lenient<T>(&mut self, read: Result<(T, Vec<FieldError>), FieldError>) -> Result<T, FieldError> {
        read.map(|(typed, unknown)| {
            self.0.extend(unknown);
            typed
        })
    }

    /// A field is often missing because it was misspelt.
    fn hint(&self, mut fault: FieldError) -> FieldError {
        if let Some(unknown) = self.0.iter().find(|note| note.cause.contains("did you mean")) {
            fault.cause += &format!(" (also {unknown})");
        }
        fault
    }
}
