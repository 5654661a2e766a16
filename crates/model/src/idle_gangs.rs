//! Judges the members of a gang together.

use std::collections::BTreeMap;

use crate::idle::IdlePolicy;
use crate::queue::BindingKey;
use crate::run::RunId;

/// A running pod, judged by itself.
pub struct Observation {
    pub run: RunId,
    /// Set only for a gang that needs several members.
    pub gang: Option<BindingKey>,
    pub has_devices: bool,
    /// The policy by which the pod's own cards are idle.
    pub idle_by: Option<IdlePolicy>,
}

/// The policy by which each run is idle, if any. `pods` must have all the running members of a
/// gang, since a gang is idle only whole, and then with its members that have no GPU.
pub fn judge(pods: &[Observation]) -> Vec<(RunId, Option<IdlePolicy>)> {
    let mut gangs: BTreeMap<&BindingKey, Option<IdlePolicy>> = BTreeMap::new();
    for pod in pods.iter().filter(|pod| pod.has_devices) {
        if let Some(gang) = &pod.gang {
            let of_gang = gangs.entry(gang).or_insert(pod.idle_by);
            *of_gang = of_gang.and(pod.idle_by);
        }
    }
    let verdict = |pod: &Observation| match &pod.gang {
        Some(gang) => (pod.run, gangs.get(gang).copied().flatten()),
        None => (pod.run, pod.idle_by),
    };
    pods.iter().map(verdict).collect()
}
