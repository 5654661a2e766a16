//! Reads, checks and writes manifests.
//!
//! [`read`] turns a file of any format into JSON documents. An [`Intake`] checks each document and
//! gives an object of the model. [`render`] writes stored objects as Kubernetes would.

mod compare;
mod constraints;
mod conventions;
mod decode;
pub mod dra;
mod expand;
mod gang;
mod import;
mod inter_pod;
mod json;
pub mod plugin_answer;
mod queue_defaults;
mod read;
mod references;
mod related;
pub mod render;
mod resources;
mod run_status;
mod slurm_import;
mod syntax;
mod typed;
mod workloads;

pub use compare::first_spec_difference;
pub use conventions::{KUEUE_QUEUE, Metadata, ResourceRewrite, is_gpu_resource};
pub use decode::{
    ArrayPlace, Decoded, GATE_ANNOTATIONS, Intake, api_versions, array_place, binding_object,
    decode, identify, identify_json, limits_by_container, limits_of, parse_amount_changes,
    plugin_request, reshape, resized_resources, resource_rewrites, warning_signal,
};
pub use expand::expand_workloads;
pub use gang::owned_by;
pub use import::{Imported, import};
pub use json::{command_of, containers_of, items, labels_in, text};
pub use queue_defaults::apply_queue_defaults;
pub use read::{Document, Input, Origin, ReadError, ReadOptions, locate, read, set_namespace};
pub use references::DataReferences;
pub use related::{PodContext, RelatedObjects, SELECTED_NODE, is_namespaced};
pub use resources::{containers, parse_amounts};
pub use slurm_import::import_slurm;
pub use syntax::{
    check_annotation_key, check_entry_name, check_key, check_name, check_short_name, parse_duration,
};
pub use workloads::{PodSet, Workload, WorkloadKind, WorkloadKinds, WorkloadSource};
