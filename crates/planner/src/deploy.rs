//! Counts the copies of a pod that each node takes, and places a group by a deploy strategy.

use berth_model::HashMap;
use berth_model::changes::NodeState;
use berth_model::copies::Fit;
use berth_model::placement::Placement;
use berth_model::reason::{Cause, Reason, counted};
use berth_model::shape::Shape;
use berth_model::strategy::{NodeReplicas, Shortfall, Strategy, StrategyKind};
use berth_model::usage::QueueUsage;

use crate::planner::Planner;
use crate::request::{Placements, Replicas, Request, group_by_shape};

pub struct NodeCopies<'s> {
    /// The node's position in [`Planner::nodes`].
    pub node: usize,
    pub fit: Fit,
    /// The resource that runs out first.
    pub limit: &'s str,
}

impl Planner {
    /// Counts copies on each eligible node, in order of name.
    pub fn copies<'s>(&mut self, shape: &'s Shape) -> Vec<NodeCopies<'s>> {
        self.cluster.refresh();
        let cluster = &self.cluster;
        let mut known = HashMap::default();
        let accepted =
            cluster.by_name.iter().map(|position| (*position, &cluster.nodes[*position]));
        let booked = self.nodes_of_shared_claims(shape);
        let accepted = accepted.filter(|(_, node)| {
            shape.constraints.check(&node.spec).is_ok() && booked.iter().all(|id| *id == node.id)
        });
        let count = |(node, state): (usize, &'_ NodeState)| {
            let usage = &state.usage;
            // A class records neither which cores are pinned nor their NUMA nodes, nor devices.
            let cores = shape.pins_cpu.then(|| usage.core_layout());
            let key = (cluster.class_of(node), cores);
            let (copies, limit) = match shape.claims {
                Some(_) => usage.copies(shape),
                None => *known.entry(key).or_insert_with(|| usage.copies(shape)),
            };
            NodeCopies { node, fit: usage.fit(shape, copies), limit }
        };
        accepted.map(count).collect()
    }

    /// Returns a position in [`Self::nodes`] for each of `pods` pods.
    fn deploy(
        &mut self,
        shape: &Shape,
        pods: u64,
        replicas: Replicas,
    ) -> Result<Vec<usize>, Shortfall> {
        let Strategy { kind, per_node, nodes } = replicas.strategy;
        let mut counts = HashMap::default();
        for node in replicas.placed_nodes {
            *counts.entry(*node).or_insert(0_u64) += 1;
        }
        let copies = self.copies(shape);
        let with_count = |NodeCopies { node, fit, .. }| {
            let count = counts.get(&self.nodes()[node].id).copied().unwrap_or(0);
            (node, NodeReplicas { fit, count })
        };
        let mut candidates: Vec<(usize, NodeReplicas)> =
            copies.into_iter().map(with_count).collect();
        candidates.retain(|(_, candidate)| candidate.fit.copies > 0 || candidate.count > 0);

        let each = u64::from(per_node.unwrap_or(1));
        let nodes = u64::from(nodes.unwrap_or(0));
        if kind == StrategyKind::Each {
            // Members may come one by one, so running members count as part of this deployment.
            if (1..=counts.len() as u64).contains(&nodes) {
                candidates.retain(|(_, candidate)| candidate.count > 0);
            }
            for (_, candidate) in &mut candidates {
                candidate.fit.copies += candidate.count;
            }
        }
        let (positions, candidates): (Vec<usize>, Vec<NodeReplicas>) =
            candidates.into_iter().unzip();
        let plan = match kind {
            StrategyKind::Each | StrategyKind::Fill => kind.deploy(&candidates, each, nodes)?,
            _ => kind.deploy(&candidates, pods, per_node.unwrap_or(0).into())?,
        };
        let chosen = plan.into_iter().flat_map(|(position, new)| {
            let running = if kind == StrategyKind::Each { candidates[position].count } else { 0 };
            std::iter::repeat_n(positions[position], new.saturating_sub(running) as usize)
        });
        let chosen: Vec<usize> = chosen.take(pods as usize).collect();
        if chosen.len() as u64 == pods { Ok(chosen) } else { Err(Shortfall::AlreadyFilled) }
    }

    /// Places the oldest members. `Err(None)` means that the quota stops them.
    pub(crate) fn place_replicas(
        &mut self,
        request: Request,
        replicas: Replicas,
    ) -> Result<Placements, Option<Shortfall>> {
        let mut placed = Placements::new();
        let result = self.allocate_replicas(request, replicas, &mut placed);
        if result.is_err() {
            self.release_all(&placed);
        }
        result.map(|()| placed)
    }

    /// On failure, the members in `placed` are still allocated.
    fn allocate_replicas(
        &mut self,
        request: Request,
        replicas: Replicas,
        placed: &mut Placements,
    ) -> Result<(), Option<Shortfall>> {
        let mut placed_nodes = replicas.placed_nodes.to_vec();
        let mut quota = request.quota.clone();
        for group in group_by_shape(&request.members[..request.min_members]) {
            let replicas = Replicas { placed_nodes: &placed_nodes, ..replicas };
            let nodes =
                self.deploy(group.shape, group.members.len() as u64, replicas).map_err(Some)?;
            for (member, position) in group.members.into_iter().zip(nodes) {
                let node = &self.nodes()[position];
                let placement = Placement::on(node.id, &node.usage, group.shape);
                let placement =
                    placement.filter(|placement| quota.exceeded(&placement.charge()).is_none());
                let placement = placement.ok_or(None)?;
                self.allocate(&placement);
                quota.add(&placement);
                placed_nodes.push(placement.node);
                placed.push((member, placement));
            }
        }
        Ok(())
    }

    pub(crate) fn explain_replicas(&mut self, request: Request, replicas: Replicas) -> Reason {
        let unlimited = QueueUsage::default();
        let Strategy { kind, per_node, nodes } = replicas.strategy;
        let unconstrained = Request { replicas: None, quota: &unlimited, ..request };
        if self.dry_run(unconstrained).is_none() {
            return self.explain(unconstrained);
        }
        let tried = self.place_replicas(unconstrained, replicas);
        for (_, placement) in tried.iter().flatten() {
            self.release(placement);
        }
        let each = counted(per_node.unwrap_or(1), "pod");
        let min_members = request.min_members;
        let why = match (kind, tried.err().flatten()) {
            (
                StrategyKind::Each | StrategyKind::Fill,
                Some(Shortfall::TooFewFit { found, needed }),
            ) => {
                format!(
                    "puts {each} on each of {}, and {found} can take that",
                    counted(needed, "node")
                )
            }
            (_, Some(Shortfall::TooFewFit { found, needed })) => {
                format!("puts at most {each} on a node, which leaves room for {found} of {needed}")
            }
            (_, Some(Shortfall::NoNodeFits)) => {
                format!("puts {each} on each node, and 0 can take that")
            }
            (_, Some(Shortfall::AlreadyFilled)) => {
                let nodes = nodes
                    .map_or("node".to_owned(), |nodes| format!("of {}", counted(nodes, "node")));
                let running = replicas.placed_nodes.len();
                format!(
                    "puts {each} on each {nodes}, which with {running} running leaves no place for {min_members} more"
                )
            }
            (_, None) if request.inter_pod.is_some() => {
                "chose nodes that its ports, pod affinity, spread or volumes do not allow"
                    .to_owned()
            }
            (_, None) => "chose cards that its queue's limits do not allow".to_owned(),
        };
        Reason::new(Cause::StrategyUnmet, format!("strategy {kind} {why}"))
    }
}
