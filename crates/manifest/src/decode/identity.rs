//! An object's kind, namespace and name.

use berth_model::error::{FieldError, Refusal};
use berth_model::object::{Kind, ObjectKey};
use berth_model::names;
use serde_json::Value;

use super::queueing::MOIRAI_API_VERSION;
use super::rule::KUBE_VALET_API_VERSION;
use super::syntax::{check_name, check_short_name, quoted};
use super::typed::{suggestion, typed};
use crate::Surroundings;
use crate::conventions::adopt;
use crate::import::is_foreign_queue;

/// The first is the one that Berth writes.
pub fn api_versions(kind: Kind) -> &'static [&'static str] {
    match kind {
        Kind::Node | Kind::Pod => &["v1"],
        Kind::Job => &["batch/v1"],
        Kind::PriorityClass => &["scheduling.k8s.io/v1"],
        Kind::Queue | Kind::QueueBinding => &[names::API_VERSION, MOIRAI_API_VERSION],
        Kind::PodAssignmentRule | Kind::ClusterPodAssignmentRule => {
            &[names::API_VERSION, KUBE_VALET_API_VERSION]
        }
    }
}

/// The key of the `index`th document of a call; `None` for one of the [`Surroundings`], which are not stored.
pub fn identify(index: usize, manifest: &Value) -> Result<Option<ObjectKey>, Refusal> {
    if manifest["kind"].as_str().is_some_and(Surroundings::takes) {
        return Ok(None);
    }
    key_of(adopt(manifest).as_ref().map_or(manifest, |(native, _)| native)).map(Some).map_err(
        |fault| {
            let kind = manifest["kind"]
                .as_str()
                .filter(|kind| kind.len() < 64 && kind.chars().all(char::is_alphanumeric));
            let name = manifest["metadata"]["name"]
                .as_str()
                .map_or_else(|| "with no name".to_owned(), quoted);
            fault.of(index, format!("{} {name}", kind.unwrap_or("object")))
        },
    )
}

/// A missing field is empty. If its neighbour is a misspelling of it, that is the fault.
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
    match (parent.get(field), misspelt) {
        (Some(value), _) => Ok(typed::<Option<&str>>(value)
            .map_err(|fault| fault.under(&format!("{path}{field}")))?
            .0
            .unwrap_or("")),
        (None, misspelt) => match misspelt().filter(|_| field != "namespace") {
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
    let kind = kind_of(text(manifest, "", "kind")?)?;
    let (version, known) = (text(manifest, "", "apiVersion")?, api_versions(kind));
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
    check_name("metadata.name", name)?;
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
