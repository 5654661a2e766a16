//! Checks what users and Kubernetes submit, and writes it to the ledger: an apply or a delete
//! whole or not at all, and a mirrored object as it is.

mod advance_reservations;
mod cordon_and_pause;
mod job_control;
mod mirror;
mod publish;

pub use cordon_and_pause::{set_cordoned, set_queue_mode};
pub use job_control::{JobAction, control_jobs, throttle_array};
pub use mirror::{Mirror, MirroredPod, Predecessor};
pub use publish::{DirectRequest, DirectResponse, publish};

fn to_json(value: &impl serde::Serialize) -> String {
    serde_json::to_string(value).expect("the model has only string keys")
}
