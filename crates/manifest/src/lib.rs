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
    containers, identify, limits_by_container, limits_of, parse_amounts, parse_duration,
    parse_settings, plugin_request, resized_resources, shape_of_pod,
};
pub use read::{Document, Input, Origin, ReadError, ReadOptions, read};
