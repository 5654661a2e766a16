//! What keeps a pod waiting regardless of free capacity: a scheduling gate, or a hard constraint
//! that Berth cannot honour and must not ignore.

use berth_model::reason::{Cause, Reason, counted};
use k8s_openapi::api::core::v1::PodSpec;

use crate::syntax::quoted;

pub fn blocker(spec: &PodSpec, unsupported: Vec<String>) -> Option<Reason> {
    if let Some(gates @ [first, ..]) = spec.scheduling_gates.as_deref() {
        let message = format!(
            "it has {} (spec.schedulingGates), such as {}",
            counted(gates.len(), "scheduling gate"),
            quoted(&first.name)
        );
        return Some(Reason::new(Cause::SchedulingGated, message));
    }
    let message = || {
        let count = counted(unsupported.len(), "hard constraint");
        let all = unsupported.join(", ");
        format!("it has {count} that Berth does not support and will not ignore: {all}")
    };
    (!unsupported.is_empty()).then(|| Reason::new(Cause::UnsupportedConstraint, message()))
}
