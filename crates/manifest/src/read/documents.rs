//! What is done with documents once they have been read.

use berth_model::error::Refusal;

use super::{Document, ReadError};

/// With the file and line of the object, if it came from one.
pub fn locate(documents: &[Document], refusal: &Refusal) -> String {
    match documents.get(refusal.index).filter(|document| !document.origin.file.is_empty()) {
        Some(document) => format!("{}: {refusal}", document.origin),
        None => refusal.to_string(),
    }
}

/// Puts the documents that name no namespace in the one `given`, or else in the `usual` one. A
/// document that names another than the one given is refused.
pub fn set_namespace(
    documents: &mut [Document],
    given: Option<&str>,
    usual: Option<&str>,
) -> Result<(), ReadError> {
    let Some(namespace) = given.or(usual) else { return Ok(()) };
    for Document { origin, json } in documents {
        let refuse = |cause| ReadError { origin: origin.clone(), cause };
        let mut object: serde_json::Value =
            serde_json::from_str(json).map_err(|error| refuse(error.to_string()))?;
        let is_namespaced = object["kind"].as_str().is_some_and(crate::is_namespaced);
        let Some(metadata) =
            object.get_mut("metadata").filter(|metadata| is_namespaced && metadata.is_object())
        else {
            continue;
        };
        match metadata["namespace"].as_str().filter(|own| !own.is_empty()) {
            Some(own) if given.is_some() && own != namespace => {
                return Err(refuse(format!(
                    "metadata.namespace: is {own:?}, but -n says {namespace:?}"
                )));
            }
            Some(_) => {}
            None => metadata["namespace"] = namespace.into(),
        }
        *json = object.to_string();
    }
    Ok(())
}
