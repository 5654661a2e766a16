//! What kube-bridge and the operator share: a client of the Kubernetes API, watches that miss no
//! deletion, and Berth's CRDs and webhook configuration.

mod api;
mod certificate;
pub mod crd;
pub mod resources;
pub mod sources;
mod watch;
mod webhook;
mod workload_kinds;

pub use api::{Api, ApiError, Call};
pub use certificate::Certificate;
pub use crd::crds;
pub use resources::Resource;
pub use watch::{WatchEvent, watch};
pub use webhook::{ROUTED_PATH, WEBHOOK_NAME, webhook_configuration, webhook_entries};
pub use workload_kinds::read_workload_kinds;
