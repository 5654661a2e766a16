//! A gang that a failure leaves with too few members, or whose leader has succeeded.

use std::collections::BTreeMap;

use berth_model::names;
use berth_model::pod::{Outcome, PodUid};
use berth_model::queue::BindingKey;

use super::overlay::Overlay;
use crate::pod::PodRow;

impl Overlay<'_> {
    pub fn end_gangs(&mut self, ended: &[PodUid]) {
        let state = self.state;
        let pods = ended.iter().filter_map(|uid| state.pod(*uid));
        let (leaders, failed): (Vec<_>, Vec<_>) =
            pods.partition(|pod| pod.outcome == Some(Outcome::Succeeded));
        for leader in leaders {
            let message = format!("pod {}, which leads its gang, has succeeded", leader.name);
            for member in leader.gang.iter().flat_map(|gang| state.gang_members(gang)) {
                if state.pod(member).is_some_and(|pod| pod.job.is_none() && !pod.is_mirrored) {
                    self.fail(member, names::LEADER_SUCCEEDED, &message);
                }
            }
        }
        self.fail_incomplete_gangs(&failed);
    }

    /// Fails the rest of each gang, unless its binding has a `replaceWithin`, which says that
    /// someone will replace the failed member.
    fn fail_incomplete_gangs(&mut self, failed: &[&PodRow]) {
        let state = self.state;
        let mut first_failed: BTreeMap<&BindingKey, &str> = BTreeMap::new();
        for pod in failed {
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
