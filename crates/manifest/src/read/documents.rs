//! Operations on documents that have been read.

use berth_model::error::Refusal;

use super::{Document, ReadError};

/// Formats a refusal, with the object's file and line if the object came from a file.
pub fn locate(documents: &[Document], refusal: &Refusal) -> String {
    match documents.get(refusal.index).filter(|document| !document.origin.file.is_empty()) {
        Some(document) => format!("{}: {refusal}", document.origin),
        None => refusal.to_string(),
    }
}

/// Puts documents that name no namespace in `given`, or else in `default`. A document that names a
/// namespace other than `given` is refused.
pub fn set_namespace(
    documents: &mut [Document],
    given: Option<&str>,
    default: Option<&str>,
) -> Result<(), ReadError> {
    let Some(namespace) = given.or(default) else { return Ok(()) };
    for Document { origin, json } in documents {
        let refuse = |cause| ReadError { origin: origin.clone(), cause };
        let mut object: serde_json::Value =
            serde_json::from_str(json).map_err(|error| refuse(error.to_string()))?;
        let is_namespaced = object["kind"].as_str().is_some_and(crate::related::is_namespaced);
        let Some(metadata) =
            object.get_mut("metadata").filter(|metadata| is_namespaced && metadata.is_object())
        else {
            continue;
        };
        match metadata["namespace"].as_str().filter(|named| !named.is_empty()) {
            Some(named) if given.is_some() && named != namespace => {
                return Err(refuse(format!(
                    "metadata.namespace: is {named:?}, but -n says {namespace:?}"
                )));
            }
            Some(_) => {}
            None => metadata["namespace"] = namespace.into(),
        }
        *json = object.to_string();
    }
    Ok(())
}
