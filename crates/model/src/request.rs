//! One `apply` or `delete` request, which happens whole or not at all.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::access::Caller;
use crate::error::Warning;
use crate::object::ObjectKey;
use crate::pod::{Assignment, PodDraft};
use crate::shape::Shape;

/// A request whose parts are all staged.
#[derive(Clone, Debug)]
pub struct Publication {
    pub caller: Caller,
    /// The same for every retry of the request.
    pub request_id: Uuid,
    /// The key under which the request's parts are staged in the ledger.
    pub staging_id: Uuid,
    pub parts: u32,
    pub documents: usize,
    /// Check the request and answer, but change nothing.
    pub is_dry_run: bool,
}

/// What became of one document.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[repr(u8)]
pub enum Change {
    Created = b'c',
    Configured = b'm',
    Unchanged = b'u',
    Deleted = b'd',
    NotFound = b'n',
}

impl Change {
    pub fn of_letter(letter: u8) -> Option<Self> {
        let all = [Self::Created, Self::Configured, Self::Unchanged, Self::Deleted, Self::NotFound];
        all.into_iter().find(|change| *change as u8 == letter)
    }

    pub fn word(self) -> &'static str {
        match self {
            Self::Created => "created",
            Self::Configured => "configured",
            Self::Unchanged => "unchanged",
            Self::Deleted => "deleted",
            Self::NotFound => "not found",
        }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct PublishResponse {
    /// A [`Change`]'s letter for each document, so that the largest response fits one message.
    pub results: String,
    pub warnings: Vec<Warning>,
}

/// An object to delete.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Removal {
    pub index: usize,
    pub key: ObjectKey,
    /// For a node: fail its pods rather than refuse.
    pub force: bool,
}

/// What the rules make of one pod.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RuleOutcome {
    pub assignment: Assignment,
    /// Set if the rules changed the shape.
    pub shape: Option<Arc<Shape>>,
}

impl RuleOutcome {
    pub fn apply_to(self, pod: &mut PodDraft) {
        pod.assignment = self.assignment;
        if let Some(shape) = self.shape {
            pod.shape = shape;
        }
    }
}
