//! Manifests in and out.
//!
//! [`read`] turns a file of any format into JSON documents. An [`Intake`] checks each document and
//! gives an object of the model. [`render`] writes stored objects as Kubernetes would.

mod compare;
mod decode;
mod read;
pub mod render;
mod run_status;

pub use compare::first_spec_difference;
pub use decode::{
    Intake, api_versions, check_annotation_key, check_key, check_name, check_short_name,
    containers, identify, parse_amounts, parse_duration, shape_of_pod,
};
pub use read::{Document, Input, Origin, ReadError, ReadOptions, read};
