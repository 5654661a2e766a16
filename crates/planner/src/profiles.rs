//! Sorts nodes into profiles: nodes that every constraint now in use judges alike.
//!
//! Going by all labels instead would make each node its own class, through its hostname.

use std::collections::BTreeMap;
use std::sync::Arc;

use berth_model::constraints::{Constraints, Mismatch, Preference};
use berth_model::node::NodeSpec;
use berth_model::HashMap;

pub type Profile = u32;
pub type Judgement = Result<Preference, Mismatch>;

/// Past this many constraints, the profiles are worked out again from those still asked for.
const COLUMNS_MAX: usize = 256;
/// A constraint that singles out this few nodes of a large cluster lists them instead.
const PINNED_NODES_MAX: usize = 8;
const SMALL_CLUSTER: usize = 64;
const PINNED_KEPT: usize = 4096;

/// Which nodes a constraint accepts.
#[derive(Clone)]
pub enum Reach {
    /// Look the node's profile up in this column.
    Column(usize),
    Pinned(Arc<Pinned>),
}

pub struct Pinned {
    /// By position in the cluster.
    pub nodes: Vec<(usize, Preference)>,
    pub mismatches: BTreeMap<Mismatch, usize>,
}

#[derive(Default)]
pub struct Profiles {
    of_node: Vec<Profile>,
    count: usize,
    /// For each constraint in use, its judgement of each profile.
    columns: Vec<Vec<Judgement>>,
    reaches: HashMap<Arc<Constraints>, Reach>,
}

impl Profiles {
    /// Starts from the GPU model, the label that is most often selected on.
    pub fn new<'a>(nodes: impl Iterator<Item = &'a NodeSpec>) -> Self {
        let mut by_model: HashMap<&str, Profile> = HashMap::default();
        let of_node = nodes.map(|node| {
            let next = by_model.len() as Profile;
            *by_model.entry(node.gpu_model()).or_insert(next)
        });
        Self { of_node: of_node.collect(), count: by_model.len(), ..Self::default() }
    }

    pub fn count(&self) -> usize {
        self.count
    }

    pub fn of_node(&self, node: usize) -> Profile {
        self.of_node[node]
    }

    pub fn is_crowded(&self) -> bool {
        self.columns.len() >= COLUMNS_MAX
    }

    pub fn column(&self, column: usize) -> &[Judgement] {
        &self.columns[column]
    }

    pub fn known(&self, constraints: &Constraints) -> Option<Reach> {
        self.reaches.get(constraints).cloned()
    }

    pub fn preference(&self, reach: &Reach, node: usize) -> Option<Preference> {
        match reach {
            Reach::Column(column) => {
                self.columns[*column][self.of_node[node] as usize].as_ref().ok().copied()
            }
            Reach::Pinned(pinned) => {
                pinned.nodes.iter().find(|(at, _)| *at == node).map(|(_, p)| *p)
            }
        }
    }

    /// Takes a new constraint into use, splitting the profiles that it tells apart.
    pub fn add<'a>(
        &mut self,
        constraints: &Arc<Constraints>,
        nodes: impl Iterator<Item = &'a NodeSpec>,
    ) -> Reach {
        let judgements: Vec<Judgement> = nodes.map(|node| constraints.judge(node)).collect();
        let mut first_of_profile: Vec<Option<&Judgement>> = vec![None; self.count];
        let mut splits = false;
        for (judgement, &profile) in judgements.iter().zip(&self.of_node) {
            splits |= *first_of_profile[profile as usize].get_or_insert(judgement) != judgement;
        }
        let accepted = judgements.iter().filter(|judgement| judgement.is_ok()).count();
        let reach = if splits && accepted <= PINNED_NODES_MAX && judgements.len() > SMALL_CLUSTER {
            if self.reaches.len() >= PINNED_KEPT {
                self.reaches.retain(|_, reach| matches!(reach, Reach::Column(_)));
            }
            Reach::Pinned(Arc::new(pin(judgements)))
        } else {
            let column = first_of_profile.into_iter().flatten().cloned().collect();
            self.split(column, &judgements);
            Reach::Column(self.columns.len() - 1)
        };
        self.reaches.insert(constraints.clone(), reach.clone());
        reach
    }

    fn split(&mut self, mut column: Vec<Judgement>, judgements: &[Judgement]) {
        let mut offshoots: HashMap<(Profile, &Judgement), Profile> = HashMap::default();
        for (judgement, profile) in judgements.iter().zip(&mut self.of_node) {
            let old = *profile as usize;
            if column[old] != *judgement {
                *profile = *offshoots.entry((*profile, judgement)).or_insert_with(|| {
                    self.columns.iter_mut().for_each(|other| other.push(other[old].clone()));
                    column.push(judgement.clone());
                    column.len() as Profile - 1
                });
            }
        }
        self.count = column.len();
        self.columns.push(column);
    }
}

fn pin(judgements: Vec<Judgement>) -> Pinned {
    let mut pinned = Pinned { nodes: Vec::new(), mismatches: BTreeMap::new() };
    for (node, judgement) in judgements.into_iter().enumerate() {
        match judgement {
            Ok(preference) => pinned.nodes.push((node, preference)),
            Err(mismatch) => *pinned.mismatches.entry(mismatch).or_default() += 1,
        }
    }
    pinned
}
