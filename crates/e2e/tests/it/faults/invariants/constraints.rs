//! Hard constraints on where a pod goes.

use std::collections::BTreeSet;

use berth_model::time::Timestamp;

use super::step::{Allocated, Check, Step, ensure};
use crate::faults::agent::Agent;
use crate::faults::nodes::KUBERNETES_NODE;
use crate::faults::workload::{Domain, Group, Layout, NodeRule, PodRule};

#[derive(Default)]
pub struct Constraints {
    ended: Vec<Ended>,
}

struct Ended {
    at: Timestamp,
    group: usize,
    node: usize,
}

impl Constraints {
    pub fn check(&mut self, step: &Step, agents: &[Agent]) -> Check {
        let ended =
            |pod: &Allocated| Ended { at: step.times.now, group: pod.group, node: pod.node };
        self.ended.extend(step.ended().map(ended));
        for pod in step.started() {
            let group = step.group(pod);
            ensure(group.is_on_kubernetes == (pod.node == KUBERNETES_NODE), || {
                format!("{} is on a node of the other platform", pod.name)
            })?;
            let missing = &agents[pod.node].accounts.missing;
            ensure(group.account.is_none_or(|account| !missing.contains(account)), || {
                format!("{} is on a node that has said that it lacks the account", pod.name)
            })?;
            ensure(step.workload.is_open_to(group, pod.node), || {
                format!("{} is on node {}, which is not open to it", pod.name, pod.node)
            })?;
            ensure(keeps_groups_apart(step, pod), || {
                format!("{} shares a zone against an anti-affinity", pod.name)
            })?;
            if let Some(rule) = group.pod_rule {
                ensure(self.keeps_rule(step, pod, rule), || {
                    format!("{} breaks its {rule:?}", pod.name)
                })?;
            }
            if let Some(layout) = group.layout() {
                ensure(keeps_layout(step, pod, layout), || {
                    format!("{} breaks its {layout:?}", pod.name)
                })?;
            }
        }
        Ok(())
    }

    fn keeps_rule(&self, step: &Step, pod: &Allocated, rule: PodRule) -> bool {
        let mut rivals = step
            .allocated()
            .filter(|other| other.row.id != pod.row.id && step.group(other).pod_rule == Some(rule));
        match rule {
            PodRule::HostPort | PodRule::AntiAffinity | PodRule::Disk => {
                rivals.all(|other| other.node != pod.node)
            }
            PodRule::ExclusiveVolume => rivals.next().is_none(),
            PodRule::Affinity => shares_domain_with_group(step, pod, Domain::Zone),
            PodRule::Spread => self.keeps_spread(step, pod),
            PodRule::Beside(target) => {
                self.seen_on(step, pod.node, |group| group.number == target) > 0
            }
            // `keeps_groups_apart` checks it, for the pods of both groups.
            PodRule::AwayFrom(_) => true,
        }
    }

    /// How many such pods the step's plan may have counted on: pods end while a commit is late.
    fn seen_on(&self, step: &Step, node: usize, is_wanted: impl Fn(&Group) -> bool) -> usize {
        let ended = self.ended.iter().filter(|pod| pod.at >= step.times.planned_at);
        let ended = ended.map(|pod| (pod.group, pod.node));
        let seen = step.allocated().map(|pod| (pod.group, pod.node)).chain(ended);
        seen.filter(|(group, on)| *on == node && is_wanted(&step.workload.groups[*group])).count()
    }

    fn keeps_spread(&self, step: &Step, pod: &Allocated) -> bool {
        // A pod spreads only over the nodes that it selects.
        let selects = |pod: &Allocated, node: usize| match step.group(pod).node_rule {
            Some(NodeRule::Selector(selected)) => node == selected,
            Some(NodeRule::NotOn(refused)) => node != refused,
            _ => true,
        };
        let selected = Vec::from_iter((0..step.workload.nodes).filter(|node| selects(pod, *node)));
        // One that selects other nodes may have joined `pod` later in the same commit.
        let is_counted = |other: &&Allocated| {
            other.node == pod.node
                && step.group(other).pod_rule == Some(PodRule::Spread)
                && (!step.is_new(other) || selected.iter().all(|node| selects(other, *node)))
        };
        let seen_on = |node: &usize| {
            self.seen_on(step, *node, |group| group.pod_rule == Some(PodRule::Spread))
        };
        step.placed().filter(is_counted).count() <= selected.iter().map(seen_on).min().unwrap() + 1
    }
}

fn keeps_groups_apart(step: &Step, pod: &Allocated) -> bool {
    let avoids = |pod: &Allocated, other: &Allocated| {
        step.group(pod).pod_rule == Some(PodRule::AwayFrom(other.group))
    };
    let mut in_zone =
        step.allocated().filter(|other| Domain::Zone.of(other.node) == Domain::Zone.of(pod.node));
    in_zone.all(|other| !avoids(pod, other) && !avoids(other, pod))
}

fn shares_domain_with_group(step: &Step, pod: &Allocated, domain: Domain) -> bool {
    let mut members = step.placed().filter(|other| other.group == pod.group);
    !pod.row.is_placed() || members.all(|other| domain.of(other.node) == domain.of(pod.node))
}

fn keeps_layout(step: &Step, pod: &Allocated, layout: Layout) -> bool {
    match layout {
        Layout::Within(domain) => shares_domain_with_group(step, pod, domain),
        Layout::Strategy { kind, per_node } => {
            let size = step.group(pod).size;
            let members = Vec::from_iter(step.placed().filter(|other| other.group == pod.group));
            let on_node = members.iter().filter(|other| other.node == pod.node).count();
            // A member that is placed by itself may take a further node, if its gang's are full or silent.
            let starts_whole = step.group(pod).min_member() == size
                && members.iter().filter(|other| step.is_new(other)).count() == size;
            let nodes = BTreeSet::from_iter(members.iter().map(|other| other.node)).len();
            on_node <= per_node
                && (kind == "AUTO" || !starts_whole || nodes <= size.div_ceil(per_node))
        }
    }
}
