//! An object's kind, namespace and name.

use std::collections::BTreeMap;

use berth_model::error::{FieldError, Refusal};
use berth_model::names;
use berth_model::object::{Kind, ObjectKey};
use serde_json::value::RawValue;
use serde_json::{Map, Value};

use super::queue::MOIRAI_API_VERSION;
use super::rule::KUBE_VALET_API_VERSION;
use crate::conventions::{is_foreign_queue, to_native_kind};
use crate::related::RelatedObjects;
use crate::syntax::{check_entry_name, check_name, check_short_name, quoted};
use crate::typed::{suggestion, typed};
use crate::workloads::WorkloadKinds;

/// The API versions accepted for a kind. Berth writes the first.
pub fn api_versions(kind: Kind) -> &'static [&'static str] {
    match kind {
        Kind::Node | Kind::Pod | Kind::Secret | Kind::ConfigMap => &["v1"],
        Kind::Job => &["batch/v1"],
        Kind::Reservation => &[names::API_VERSION],
        Kind::PriorityClass => &["scheduling.k8s.io/v1"],
        Kind::Queue | Kind::QueueBinding => &[names::API_VERSION, MOIRAI_API_VERSION],
        Kind::PodAssignmentRule | Kind::ClusterPodAssignmentRule => {
            &[names::API_VERSION, KUBE_VALET_API_VERSION]
        }
    }
}

/// The key of the `index`th document of a request. `None` for [`RelatedObjects`], which are not
/// stored.
pub fn identify(index: usize, manifest: &Value) -> Result<Option<ObjectKey>, Refusal> {
    if manifest["kind"].as_str().is_some_and(RelatedObjects::accepts_kind) {
        return Ok(None);
    }
    key_of(to_native_kind(manifest).as_ref().map_or(manifest, |(native, _)| native))
        .map(Some)
        .map_err(|error| {
            let kind = manifest["kind"]
                .as_str()
                .filter(|kind| kind.len() < 64 && kind.chars().all(char::is_alphanumeric));
            let name = manifest["metadata"]["name"]
                .as_str()
                .map_or_else(|| "with no name".to_owned(), quoted);
            error.in_object(index, format!("{} {name}", kind.unwrap_or("object")))
        })
}

/// As [`identify`], for a document that is still JSON. Its spec is skipped, since parsing that would
/// be most of the cost.
pub fn identify_json(
    index: usize,
    json: &[u8],
    default_namespace: Option<&str>,
) -> Result<Option<ObjectKey>, Refusal> {
    let refuse =
        |error: serde_json::Error| FieldError::new("", error.to_string()).in_unread_object(index);
    let fields: BTreeMap<String, &RawValue> = serde_json::from_slice(json).map_err(refuse)?;
    let mut header = Map::new();
    for (name, value) in fields.into_iter().filter(|(name, _)| name != "spec") {
        header.insert(name, serde_json::from_str(value.get()).map_err(refuse)?);
    }
    let mut header = header.into();
    fill_namespace(&mut header, default_namespace);
    identify(index, &header)
}

/// Gives an object that names no namespace the `default` one, if that is not Kubernetes' usual default.
pub fn fill_namespace(manifest: &mut Value, default: Option<&str>) {
    if let Some((Value::Object(metadata), default)) = manifest.get_mut("metadata").zip(default) {
        metadata.entry("namespace").or_insert_with(|| default.into());
    }
}

/// A missing field reads as empty, unless a sibling key looks like a misspelling of the field.
fn text<'a>(parent: &'a Value, path: &str, field: &str) -> Result<&'a str, FieldError> {
    let misspelt = || {
        let mut keys = parent.as_object()?.keys();
        keys.find(|key| {
            strsim::damerau_levenshtein(
                &key.chars().take(32).collect::<String>().to_lowercase(),
                &field.to_lowercase(),
            ) <= 1
        })
    };
    match parent.get(field) {
        Some(value) => Ok(typed::<Option<&str>>(value)
            .map_err(|error| error.under(&format!("{path}{field}")))?
            .0
            .unwrap_or("")),
        None => match misspelt().filter(|_| field != "namespace") {
            Some(key) => Err(FieldError::new(
                format!("{path}{}", key.escape_debug()),
                format!("unknown field; did you mean \"{field}\"?"),
            )),
            None => Ok(""),
        },
    }
}

fn key_of(manifest: &Value) -> Result<ObjectKey, FieldError> {
    if !manifest.is_object() {
        return Err(FieldError::new("", "must be a map with apiVersion, kind and metadata"));
    }
    if is_foreign_queue(manifest) {
        return Err(FieldError::new("kind", "is another scheduler's; `berth import` converts it"));
    }
    if WorkloadKinds::default().of(manifest).is_some_and(|kind| !kind.is_batch_job()) {
        let cause = "needs its controller, and so runs only on Kubernetes; `berth simulate` and `berth apply --dry-run` take it";
        return Err(FieldError::new("kind", cause));
    }
    let kind = kind_of(text(manifest, "", "kind")?)?;
    let version = text(manifest, "", "apiVersion")?;
    let known = api_versions(kind);
    if !known.contains(&version) {
        let problem = if version.is_empty() {
            "is required".to_owned()
        } else {
            format!("{} is not supported", quoted(version))
        };
        return Err(FieldError::new(
            "apiVersion",
            format!("{problem}; a {} has {}", kind.name(), known.join(" or ")),
        ));
    }
    let metadata = &manifest["metadata"];
    let name = text(metadata, "metadata.", "name")?;
    if name.is_empty() && metadata["generateName"].is_string() {
        return Err(FieldError::new(
            "metadata.name",
            "is required: with generateName, applying twice would make two",
        ));
    }
    match kind {
        Kind::Secret => check_entry_name("metadata.name", name)?,
        _ => check_name("metadata.name", name)?,
    }
    let namespace = match text(metadata, "metadata.", "namespace")? {
        _ if !kind.is_namespaced() => "",
        "" => names::DEFAULT_NAMESPACE,
        given => check_short_name("metadata.namespace", given).map(|()| given)?,
    };
    Ok(ObjectKey { kind, namespace: namespace.to_owned(), name: name.to_owned() })
}

fn kind_of(name: &str) -> Result<Kind, FieldError> {
    Kind::named(name).ok_or_else(|| {
        let known = Kind::ALL.map(Kind::name);
        let problem = if name.is_empty() {
            "is required".to_owned()
        } else {
            format!("{} is not supported", quoted(name))
        };
        FieldError::new(
            "kind",
            format!(
                "{problem}; Berth takes {}{}",
                known.join(", "),
                suggestion(name, known.into_iter())
            ),
        )
    })
}
