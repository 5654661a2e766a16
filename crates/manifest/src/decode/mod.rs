//! JSON documents to checked objects of the model.

mod annotations;
mod batch;
mod blockers;
mod data;
mod identity;
mod intake;
mod job;
mod node;
mod nul;
mod pod;
mod queue;
mod queueing;
mod reservation;
mod resize;
mod rule;

use berth_model::error::{FieldError, Refusal};
use berth_model::job::ImpliedBinding;
use berth_model::labels::Labels;
use berth_model::object::{Kind, Object, ObjectKey, Spec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::Value;

pub use self::annotations::plugin_request;
pub use self::batch::{ArrayPlace, GATE_ANNOTATIONS, array_place, warning_signal};
pub use self::identity::{api_versions, identify, identify_json};
pub use self::intake::Intake;
pub use self::pod::{reshape, resource_rewrites};
pub use self::resize::{limits_by_container, limits_of, parse_amount_changes, resized_resources};
use crate::conventions::{kai_priority_of_group, to_native_kind};
use crate::json::{raw, take};
use crate::related::{PodContext, RelatedObjects};
use crate::{syntax, typed};

pub struct Decoded {
    pub object: Object,
    /// The binding that a pod's annotations declare.
    pub implied_binding: Option<Object>,

    pub warnings: Vec<FieldError>,
}

/// Decodes the `index`th document of a request, which must be of a kind that Berth stores. For a
/// pod, `amend` may add to the context that `related` gives.
pub fn decode(
    index: usize,
    manifest: Value,
    related: &RelatedObjects,
    amend: impl FnOnce(&mut PodContext),
) -> Result<Decoded, Refusal> {
    decode_boxed(index, manifest, related, Box::new(amend))
}

type Amend<'a> = Box<dyn FnOnce(&mut PodContext) + 'a>;

/// Not generic, so that callers do not compile the decoders again.
fn decode_boxed(
    index: usize,
    mut manifest: Value,
    related: &RelatedObjects,
    amend: Amend,
) -> Result<Decoded, Refusal> {
    let unstored =
        || FieldError::new("kind", "is not a kind that Berth stores").in_object(index, "object");
    let key = identify(index, &manifest)?.ok_or_else(unstored)?;
    let mut warnings = Warnings::default();
    // On Kubernetes the object is not refused: it has been accepted, and may already be running.
    if let Some(field) = nul::replace(&mut manifest).filter(|_| !related.is_on_kubernetes) {
        return Err(FieldError::new(field, nul::CAUSE).in_object(index, &key));
    }
    let built_in_priority = kai_priority_of_group(&manifest);
    if let Some((native, ignored)) = to_native_kind(&manifest) {
        warnings.0 = ignored.map_err(|error| error.in_object(index, &key))?;
        manifest = native;
    }
    let (mut spec, implied) = spec_of(&key, &mut manifest, related, amend, &mut warnings)
        .map_err(|error| warnings.hint(error).in_object(index, &key))?;
    if let Spec::Binding(binding) = &mut spec {
        binding.built_in_priority = built_in_priority;
    }
    let implied_binding = implied.map(|binding| binding_object(index, &key.namespace, binding));
    Ok(Decoded {
        object: Object { index, manifest: raw(&manifest), key, spec },
        implied_binding,
        warnings: warnings.0,
    })
}

/// Also normalises `manifest` to the form that is stored.
fn spec_of(
    key: &ObjectKey,
    manifest: &mut Value,
    related: &RelatedObjects,
    amend: Amend,
    warnings: &mut Warnings,
) -> Result<(Spec, Option<ImpliedBinding>), FieldError> {
    let metadata = &mut manifest["metadata"];
    drop_server_fields(metadata);
    if key.kind.is_namespaced() {
        metadata["namespace"] = key.namespace.as_str().into();
    } else {
        take(metadata, "namespace");
    }
    let status = match (key.kind, manifest.get_mut("status")) {
        (Kind::Node, Some(status)) => take(status, crate::render::NODE_ALLOCATED),
        _ => take(manifest, "status"),
    };
    let spec = match key.kind {
        Kind::Node => Spec::Node(node::decode(&key.name, manifest, related, warnings)?),
        Kind::Pod => {
            let mut context = related.pod_context(manifest, &status);
            amend(&mut context);
            return pod::decode(manifest, &status, context, warnings)
                .map(|(pod, implied)| (Spec::Pod(pod), implied));
        }
        Kind::Job => Spec::Job(Box::new(job::decode(key, manifest, &status, related, warnings)?)),
        Kind::Secret => Spec::Data(data::secret(manifest, warnings)?),
        Kind::ConfigMap => Spec::Data(data::config_map(manifest, warnings)?),
        Kind::Queue => Spec::Queue(queue::decode(manifest, related, warnings)?),
        Kind::Reservation => Spec::Reservation(reservation::decode(&key.name, manifest)?),
        Kind::QueueBinding => Spec::Binding(queueing::binding(manifest, related)?),
        Kind::PriorityClass => {
            Spec::PriorityClass(queueing::priority_class(&key.name, manifest, warnings)?)
        }
        Kind::PodAssignmentRule | Kind::ClusterPodAssignmentRule => {
            Spec::Rule(rule::decode(key, manifest)?)
        }
    };
    manifest["apiVersion"] = identity::api_versions(key.kind)[0].into();
    Ok((spec, None))
}

pub fn binding_object(index: usize, namespace: &str, binding: ImpliedBinding) -> Object {
    let key =
        ObjectKey { kind: Kind::QueueBinding, namespace: namespace.to_owned(), name: binding.name };
    Object { index, key, manifest: binding.manifest, spec: Spec::Binding(binding.spec) }
}

/// Removes the fields that an API server adds, which `kubectl get -o yaml` shows.
fn drop_server_fields(metadata: &mut Value) {
    for field in
        ["uid", "resourceVersion", "generation", "creationTimestamp", "managedFields", "selfLink"]
    {
        take(metadata, field);
    }
}

/// Returns the labels and the annotations.
fn check_metadata(metadata: ObjectMeta) -> Result<(Labels, Labels), FieldError> {
    let labels = metadata.labels.unwrap_or_default();
    let annotations = metadata.annotations.unwrap_or_default();
    syntax::check_labels("metadata.labels", &labels)?;
    syntax::check_annotations(&annotations)?;
    Ok((labels, annotations))
}

/// Reads the spec of one of Berth's kinds, where an unknown field is an error.
fn strict_spec<S: DeserializeOwned + Default>(manifest: &Value) -> Result<S, FieldError> {
    #[derive(Deserialize)]
    struct Envelope<S> {
        #[serde(rename = "apiVersion")]
        _api_version: IgnoredAny,
        #[serde(rename = "kind")]
        _kind: IgnoredAny,
        metadata: ObjectMeta,
        spec: Option<S>,
    }
    let (envelope, unknown): (Envelope<S>, _) = typed::typed(manifest)?;
    if let Some(first) = unknown.into_iter().next() {
        return Err(first);
    }
    check_metadata(envelope.metadata)?;
    Ok(envelope.spec.unwrap_or_default())
}

/// Warnings about one object.
#[derive(Default)]
struct Warnings(Vec<FieldError>);

impl Warnings {
    fn warn(&mut self, field: &str, cause: impl Into<String>) {
        self.0.push(FieldError::new(field, cause));
    }

    /// In Kubernetes' kinds an unknown field is only a warning: the cluster may be newer than Berth.
    fn lenient<T>(
        &mut self,
        read: Result<(T, Vec<FieldError>), FieldError>,
    ) -> Result<T, FieldError> {
        read.map(|(typed, unknown)| {
            self.0.extend(unknown);
            typed
        })
    }

    /// Adds any "did you mean" warning to an error: a missing field is often a misspelt field.
    fn hint(&self, mut error: FieldError) -> FieldError {
        if let Some(unknown) = self.0.iter().find(|warning| warning.cause.contains("did you mean"))
        {
            error.cause += &format!(" (also {unknown})");
        }
        error
    }
}
