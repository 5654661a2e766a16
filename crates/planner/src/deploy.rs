//! Counts the copies of a pod that each node takes, and places a group by a deploy strategy.

use berth_model::copies::Fit;
use berth_model::node::NodeId;
use berth_model::reason::{Cause, Reason, counted};
use berth_model::shape::Shape;
use berth_model::strategy::{Shortfall, NodeReplicas, Strategy, StrategyKind};
use berth_model::placement::Placement;
use berth_model::usage::QueueUsage;
use berth_model::HashMap;

use crate::Planner;
use crate::gang::by_shape;
use crate::group::{Places, Request};

#[derive(Clone, Copy)]
pub struct Replicas<'a> {
    pub strategy: Strategy,
    /// The node of each member that has a place already.
    pub anchors: &'a [NodeId],
}

pub struct NodeCopies<'s> {
    /// Its position in [`Planner::nodes`].
    pub node: usize,
    pub prospect: Fit,
    /// What runs out first.
    pub limit: &'s str,
}

impl Planner {
    /// For each node that the pod accepts, by name.
    pub fn copies<'s>(&mut self, shape: &'s Shape) -> Vec<NodeCopies<'s>> {
        self.cluster.settle();
        let (cluster, mut known) = (&self.cluster, HashMap::default());
        let accepted = cluster.by_name.iter().map(|at| (*at, &cluster.nodes[*at]));
        let accepted = accepted.filter(|(_, node)| shape.constraints.judge(&node.spec).is_ok());
        let count = |(node, state): (usize, &'_ berth_model::changes::NodeState)| {
            let book = &state.book;
            // A class does not know which cores are taken, or where they are.
            let cores = shape.pins_cpu.then(|| book.core_layout());
            let key = (cluster.class_of(node), cores);
            let (copies, limit) = *known.entry(key).or_insert_with(|| book.copies(shape));
            NodeCopies { node, prospect: book.prospect(shape, copies), limit }
        };
        accepted.map(count).collect()
    }

    /// A position in [`Self::nodes`] for each of `need` pods.
    fn deploy(
        &mut self,
        shape: &Shape,
        need: u64,
        replicas: Replicas,
    ) -> Result<Vec<usize>, Shortfall> {
        let (Strategy { kind, per_node, nodes }, mut counts) =
            (replicas.strategy, HashMap::default());
        replicas.anchors.iter().for_each(|node| *counts.entry(*node).or_insert(0_u64) += 1);
        let copies = self.copies(shape);
        let site = |own: NodeCopies| {
            let count = counts.get(&self.nodes()[own.node].id).copied().unwrap_or(0);
            (own.node, NodeReplicas { prospect: own.prospect, count })
        };
        let mut sites: Vec<(usize, NodeReplicas)> = copies.into_iter().map(site).collect();
        sites.retain(|(_, site)| site.prospect.copies > 0 || site.count > 0);

        let (each, nodes) = (u64::from(per_node.unwrap_or(1)), u64::from(nodes.unwrap_or(0)));
        if kind == StrategyKind::Each {
            // Members may come one by one, so those that run are taken as part of this deployment.
            if (1..=counts.len() as u64).contains(&nodes) {
                sites.retain(|(_, site)| site.count > 0);
            }
            sites.iter_mut().for_each(|(_, site)| site.prospect.copies += site.count);
        }
        let (positions, sites): (Vec<usize>, Vec<NodeReplicas>) = sites.into_iter().unzip();
        let plan = match kind {
            StrategyKind::Each | StrategyKind::Fill => kind.deploy(&sites, each, nodes)?,
            _ => kind.deploy(&sites, need, per_node.unwrap_or(0).into())?,
        };
        let places = plan.into_iter().flat_map(|(at, new)| {
            let running = if kind == StrategyKind::Each { sites[at].count } else { 0 };
            std::iter::repeat_n(positions[at], new.saturating_sub(running) as usize)
        });
        let places: Vec<usize> = places.take(need as usize).collect();
        match places.len() as u64 {
            found if found == need => Ok(places),
            _ => Err(Shortfall::AlreadyFilled),
        }
    }

    /// `Err(None)` if the quota stops it. The oldest members go.
    pub(crate) fn place_replicas(
        &mut self,
        request: Request,
        replicas: Replicas,
    ) -> Result<Places, Option<Shortfall>> {
        let (mut placed, mut anchors) = (Places::new(), replicas.anchors.to_vec());
        let mut quota: QueueUsage = request.quota.clone();
        let result = by_shape(&request.members[..request.need]).into_iter().try_for_each(|alike| {
            let replicas = Replicas { anchors: &anchors, ..replicas };
            let nodes =
                self.deploy(alike.shape, alike.members.len() as u64, replicas).map_err(Some)?;
            for (member, at) in alike.members.into_iter().zip(nodes) {
                let node = &self.nodes()[at];
                let placement = Placement::on(node.id, &node.book, alike.shape);
                let placement = placement.filter(|own| quota.exceeded(&own.charge()).is_none());
                let placement = placement.ok_or(None)?;
                self.book(&placement);
                quota.add(&placement);
                anchors.push(placement.node);
                placed.push((member, placement));
            }
            Ok(())
        });
        if result.is_err() {
            placed.iter().rev().for_each(|(_, placement)| self.release(placement));
        }
        result.map(|()| placed)
    }

    pub(crate) fn explain_replicas(&mut self, request: Request, replicas: Replicas) -> Reason {
        let (unlimited, Strategy { kind, per_node, nodes }) =
            (QueueUsage::default(), replicas.strategy);
        let freely = Request { replicas: None, quota: &unlimited, ..request };
        if self.try_out(freely).is_none() {
            return self.explain(freely);
        }
        let tried = self.place_replicas(freely, replicas);
        tried.iter().flatten().for_each(|(_, placement)| self.release(placement));
        let (each, need) = (counted(per_node.unwrap_or(1), "pod"), request.need);
        let why = match (kind, tried.err().flatten()) {
            (
                StrategyKind::Each | StrategyKind::Fill,
                Some(Shortfall::Resource { found, needed }),
            ) => {
                format!(
                    "puts {each} on each of {}, and {found} can take that",
                    counted(needed, "node")
                )
            }
            (_, Some(Shortfall::Resource { found, needed })) => {
                format!("puts at most {each} on a node, which leaves room for {found} of {needed}")
            }
            (_, Some(Shortfall::Capacity)) => {
                format!("puts {each} on each node, and 0 can take that")
            }
            (_, Some(Shortfall::AlreadyFilled)) => {
                let nodes = nodes
                    .map_or("node".to_owned(), |nodes| format!("of {}", counted(nodes, "node")));
                let running = replicas.anchors.len();
                format!(
                    "puts {each} on each {nodes}, which with {running} running leaves no place for {need} more"
                )
            }
            (_, None) if request.company.is_some() => {
                "chose nodes that its ports, pod affinity, spread or volumes do not allow"
                    .to_owned()
            }
            (_, None) => "chose cards that its queue's limits do not allow".to_owned(),
        };
        Reason::new(Cause::StrategyUnmet, format!("strategy {kind} {why}"))
    }
}
