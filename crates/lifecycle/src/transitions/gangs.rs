//! A gang that a failure leaves with too few members.

use std::collections::BTreeMap;

use berth_model::names;
use berth_model::pod::{Outcome, PodUid};
use berth_model::queue::BindingKey;

use super::overlay::Overlay;

impl Overlay<'_> {
    /// Fails the rest of each gang, unless its binding has a `replaceWithin`, which says that
    /// someone will replace the failed member.
    pub fn fail_incomplete_gangs(&mut self, failed: &[PodUid]) {
        let state = self.state;
        let mut first_failed: BTreeMap<&BindingKey, &str> = BTreeMap::new();
        for pod in failed.iter().filter_map(|uid| state.pod(*uid)) {
            if let Some(gang) = pod.gang.as_deref() {
                let name = first_failed.entry(gang).or_insert(&pod.name);
                *name = (*name).min(&pod.name);
            }
        }

        for (gang, failed_name) in first_failed {
            let Some(binding) = state.bindings.get(gang) else { continue };
            let members = state.gang_members(gang).filter_map(|uid| state.pod(uid));
            let left: Vec<_> = members
                .filter(|pod| pod.outcome != Some(Outcome::Failed) && pod.failure.is_none())
                .collect();
            let succeeded = state.other_members.get(gang).map_or(0, |others| others.succeeded);
            if binding.spec.replace_within.is_some()
                || left.len() + succeeded >= binding.spec.min_member as usize
            {
                continue;
            }
            let message = format!("pod {failed_name} of its gang failed, and nothing replaces it");
            for pod in left.into_iter().filter(|pod| pod.job.is_none() && !pod.is_mirrored) {
                self.fail(pod.uid, names::GANG_FAILED, &message);
            }
        }
    }
}
