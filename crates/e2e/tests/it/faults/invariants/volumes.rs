//! Attach limits, and volume claims that are bound when their first pod is placed.

use std::collections::BTreeSet;

use super::step::{Check, Step, ensure};
use crate::faults::nodes::ATTACH_LIMIT;
use crate::faults::workload::UnboundClaim;

pub fn check(step: &Step) -> Check {
    for pod in step.started() {
        let name = &pod.name;
        let on_node = step.allocated().filter(|other| other.node == pod.node);
        let groups = BTreeSet::from_iter(on_node.map(|other| other.group));
        let groups = Vec::from_iter(groups.into_iter().map(|number| &step.workload.groups[number]));

        let attached: u32 = groups.iter().map(|group| group.attached_volumes).sum();
        ensure(attached <= ATTACH_LIMIT, || format!("{name} passes its node's attach limit"))?;

        let local = groups.iter().filter(|group| group.unbound_claim == Some(UnboundClaim::Local));
        ensure(local.count() <= 1, || format!("{name} takes a local volume that is taken"))?;

        let mut members = step.allocated().filter(|other| other.group == pod.group);
        ensure(
            step.group(pod).unbound_claim.is_none() || members.all(|other| other.node == pod.node),
            || format!("{name} is away from the node on which its claim is bound"),
        )?;
    }
    Ok(())
}
