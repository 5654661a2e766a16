//! What the planner is asked to place.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use berth_model::names;
use berth_model::node::NodeId;
use berth_model::placement::Placement;
use berth_model::queue::Topology;
use berth_model::shape::{FitKeyRef, Shape};
use berth_model::strategy::Strategy;
use berth_model::usage::QueueUsage;

use crate::inter_pod::InterPodState;

/// `min_members` of `members` are placed together, or none is.
#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub quota: &'a QueueUsage,
    /// Oldest first.
    pub members: &'a [&'a Shape],
    pub min_members: usize,
    pub locality: Option<Locality<'a>>,
    pub replicas: Option<Replicas<'a>>,
    /// Set if some member depends on other pods.
    pub inter_pod: Option<&'a InterPodState>,
    /// Whether to search for another arrangement if the policy's choices do not fit.
    pub may_search: bool,
}

impl<'a> Request<'a> {
    pub fn new(quota: &'a QueueUsage, members: &'a [&'a Shape], min_members: usize) -> Self {
        Self {
            quota,
            members,
            min_members,
            locality: None,
            replicas: None,
            inter_pod: None,
            may_search: true,
        }
    }

    /// Whether the quota charge depends on where the group goes, or on which members go.
    pub fn charge_varies(&self) -> bool {
        let card_requests = || self.members.iter().flat_map(|shape| &shape.cards);
        card_requests().any(|card_request| card_request.share.memory_mib.is_some())
            || card_requests().count() > self.members.len()
            || self.members.iter().any(|shape| shape.claims.is_some())
            || self.members.len() > self.min_members
            || self.quota.limit.iter().any(|(resource, _)| names::is_model(resource))
    }
}

/// The topology domain that a gang must, or should, stay within.
#[derive(Clone, Copy)]
pub struct Locality<'a> {
    pub topology: &'a Topology,
    /// Label keys, widest first, each of which names a domain only within the one before.
    pub topology_levels: &'a [String],
    /// The nodes of the members that are placed already.
    pub placed_nodes: &'a [NodeId],
    /// How many members would like to start.
    pub desired_members: usize,
    /// Nodes that have neither devices to claim nor the required label count as in every domain, so
    /// that a launcher can run outside its workers' NVLink domain.
    pub includes_plain_nodes: bool,
}

/// The deploy strategy that decides how many members go to each node.
#[derive(Clone, Copy)]
pub struct Replicas<'a> {
    pub strategy: Strategy,
    /// The node of each member that is placed already.
    pub placed_nodes: &'a [NodeId],
}

/// Each chosen member's index and placement.
pub type Placements = Vec<(usize, Placement)>;

/// The members of a gang that need the same capacity.
pub struct ShapeGroup<'a> {
    /// The oldest member's shape. The other members may differ in their attributes.
    pub shape: &'a Shape,
    /// The members' indexes, oldest first.
    pub members: Vec<usize>,
}

/// The largest shape comes first, in an order that does not depend on the order of submission.
pub fn group_by_shape<'a>(members: &[&'a Shape]) -> Vec<ShapeGroup<'a>> {
    let mut by_key: BTreeMap<FitKeyRef, ShapeGroup> = BTreeMap::new();
    for (index, &shape) in members.iter().enumerate() {
        let group = by_key
            .entry(shape.fit_key_ref())
            .or_insert_with(|| ShapeGroup { shape, members: Vec::new() });
        group.members.push(index);
    }
    let mut groups: Vec<ShapeGroup> = by_key.into_values().collect();
    groups.sort_by_key(|ShapeGroup { shape, .. }| {
        Reverse((
            shape.gpu_milli(),
            shape.resources.get(names::CPU),
            shape.resources.get(names::MEMORY),
        ))
    });
    groups
}

/// The sum of the `count` smallest of `amounts`.
pub fn least_total(amounts: impl Iterator<Item = i128>, count: usize) -> i128 {
    let mut amounts: Vec<i128> = amounts.collect();
    amounts.sort_unstable();
    amounts.into_iter().take(count).sum()
}
