//! Errors and warnings about submitted objects.

use serde::{Deserialize, Serialize};

/// What is wrong with one field of an object.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{field}{}{cause}", if field.is_empty() { "" } else { ": " })]
pub struct FieldError {
    /// A path such as `spec.containers[0].name`; empty for the object as a whole.
    pub field: String,
    pub cause: String,
    /// The object is valid, but this caller may not write it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub forbidden: bool,
}

impl FieldError {
    pub fn new(field: impl Into<String>, cause: impl Into<String>) -> Self {
        Self { field: field.into(), cause: cause.into(), forbidden: false }
    }

    pub fn forbidden(field: impl Into<String>, cause: impl Into<String>) -> Self {
        Self { forbidden: true, ..Self::new(field, cause) }
    }

    /// The same error, with `parent` put before the field's path.
    pub fn under(self, parent: &str) -> Self {
        let dot = if self.field.is_empty() || self.field.starts_with('[') { "" } else { "." };
        Self { field: format!("{parent}{dot}{}", self.field), ..self }
    }

    /// Places the error in the `index`th object of a request.
    pub fn in_object(self, index: usize, object: impl ToString) -> Refusal {
        Refusal { index, object: object.to_string(), error: self }
    }

    /// For a document whose kind and name have not been read. It is named by its position, from 1.
    pub fn in_unread_object(self, index: usize) -> Refusal {
        self.in_object(index, format!("object {}", index + 1))
    }
}

/// An error in the `index`th object of a request. The client maps the index to a file and line.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{object}: {error}")]
pub struct Refusal {
    pub index: usize,
    pub object: String,
    #[serde(flatten)]
    pub error: FieldError,
}

/// The same form as a refusal, for an object that is accepted.
pub type Warning = Refusal;
