//! Manifests in and out.
//!
//! [`read`] turns a file of any format into JSON documents. An [`Intake`] checks each document and
//! gives an object of the model. [`render`] writes stored objects as Kubernetes would.

mod compare;
mod conventions;
mod decode;
mod import;
pub mod plugin_answer;
mod read;
pub mod render;
mod run_status;
mod surroundings;

pub use compare::first_spec_difference;
pub use conventions::{KUEUE_QUEUE, Said, Swap, is_gpu_resource, labels_in};
pub use decode::{
    Decoded, Intake, api_versions, check_annotation_key, check_key, check_name, check_short_name,
    containers, decode, decode_owner, identify, limits_by_container, limits_of, parse_amounts,
    parse_duration, parse_settings, plugin_request, reshape, resized_resources, swaps_for,
};
pub use import::{Imported, import};
pub use read::{Document, Input, Origin, ReadError, ReadOptions, locate, read, set_namespace};
pub use surroundings::{Around, SELECTED_NODE, Surroundings, is_namespaced, items, text};
