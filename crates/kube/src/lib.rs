//! What kube-bridge and the operator share: a client of the Kubernetes API whose objects are plain
//! JSON, watches that miss no deletion, and the objects that install Berth's own API.

mod api;
mod certificate;
pub mod resources;
pub mod sources;
mod watch;
mod webhook;

pub use api::{Api, ApiError, Call};
pub use certificate::Certificate;
pub use resources::Resource;
pub use watch::{Sighting, watch};
pub use webhook::{WEBHOOK_NAME, webhook_configuration, webhook_entries};

pub const CRDS: &str = include_str!("../../../deploy/helm/berth/crds/berth.yaml");
