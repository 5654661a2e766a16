//! Kubernetes objects in; bindings, evictions and status out.
//!
//! The replica that acts keeps a [`view::View`] of Kubernetes and a copy of the ledger's claims, and
//! works on whatever differs between them. So it can start anew at any moment.

mod binds;
mod errands;
mod evictions;
mod reflect;
mod reports;
mod scribe;
mod service;
mod slim;
mod survey;
mod term;
mod upkeep;
mod view;
mod webhook;

pub use service::start;
pub use survey::{Survey, survey};
