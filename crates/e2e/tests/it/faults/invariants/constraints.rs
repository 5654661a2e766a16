//! Hard constraints on where a pod goes.

use std::collections::{BTreeMap, BTreeSet};

use super::step::{Allocated, Check, Step, ensure};
use crate::faults::workload::{Domain, Layout, NodeRule, PodRule};

#[derive(Default)]
pub struct Constraints {
    /// How many pods that spread have ever started on each node.
    spread_starts: BTreeMap<usize, usize>,
}

impl Constraints {
    pub fn check(&mut self, step: &Step) -> Check {
        for pod in step.started().filter(|pod| step.group(pod).pod_rule == Some(PodRule::Spread)) {
            *self.spread_starts.entry(pod.node).or_default() += 1;
        }
        for pod in step.started() {
            let group = step.group(pod);
            ensure(step.workload.is_open_to(group, pod.node), || {
                format!("{} is on a node that a taint or {:?} rules out", pod.name, group.node_rule)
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
        }
    }

    /// Pods end at any moment, so the emptiest node is counted with all that it has ever had.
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
        let starts_on = |node| self.spread_starts.get(node).copied().unwrap_or(0);
        step.placed().filter(is_counted).count()
            <= selected.iter().map(starts_on).min().unwrap() + 1
    }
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
