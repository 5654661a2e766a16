//! Sorts nodes into profiles. A profile is the nodes that no constraint now in use can tell apart.
//!
//! Going by all labels instead would make each node a class by itself, through its hostname.

use std::collections::BTreeMap;
use std::sync::Arc;

use berth_model::HashMap;
use berth_model::constraints::{Constraints, Mismatch, Preference};
use berth_model::node::NodeSpec;

pub type Profile = u32;
pub type FilterResult = Result<Preference, Mismatch>;

/// Past this many constraints, the profiles are rebuilt from the constraints still in use.
const COLUMNS_MAX: usize = 256;
/// A constraint that accepts this few nodes of a large cluster gets a list, and splits no profile.
const LISTED_NODES_MAX: usize = 8;
const SMALL_CLUSTER: usize = 64;
const LISTS_KEPT: usize = 4096;

/// Which nodes a constraint accepts.
#[derive(Clone)]
pub enum EligibleNodes {
    /// The constraint's column, which has a result for each profile.
    Column(usize),
    Listed(Arc<Listed>),
}

pub struct Listed {
    /// Positions in the cluster.
    pub nodes: Vec<(usize, Preference)>,
    pub mismatches: BTreeMap<Mismatch, usize>,
}

/// A table with a row for each profile and a column for each constraint.
#[derive(Default)]
pub struct Profiles {
    of_node: Vec<Profile>,
    count: usize,
    /// A column for each constraint in use, with the constraint's result for each profile.
    columns: Vec<Vec<FilterResult>>,
    eligible_sets: HashMap<Arc<Constraints>, EligibleNodes>,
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

    pub fn has_too_many_columns(&self) -> bool {
        self.columns.len() >= COLUMNS_MAX
    }

    pub fn column(&self, column: usize) -> &[FilterResult] {
        &self.columns[column]
    }

    pub fn known(&self, constraints: &Constraints) -> Option<EligibleNodes> {
        self.eligible_sets.get(constraints).cloned()
    }

    pub fn preference(&self, eligible: &EligibleNodes, node: usize) -> Option<Preference> {
        match eligible {
            EligibleNodes::Column(column) => {
                self.columns[*column][self.of_node[node] as usize].as_ref().ok().copied()
            }
            EligibleNodes::Listed(listed) => listed
                .nodes
                .iter()
                .find(|(listed, _)| *listed == node)
                .map(|(_, preference)| *preference),
        }
    }

    /// Adds a new constraint, and splits the profiles whose nodes it treats differently.
    pub fn add<'a>(
        &mut self,
        constraints: &Arc<Constraints>,
        nodes: impl Iterator<Item = &'a NodeSpec>,
    ) -> EligibleNodes {
        let results: Vec<FilterResult> = nodes.map(|node| constraints.check(node)).collect();
        let mut first_of_profile: Vec<Option<&FilterResult>> = vec![None; self.count];
        let mut splits = false;
        for (result, &profile) in results.iter().zip(&self.of_node) {
            splits |= *first_of_profile[profile as usize].get_or_insert(result) != result;
        }
        let accepted = results.iter().filter(|result| result.is_ok()).count();
        let eligible = if splits && accepted <= LISTED_NODES_MAX && results.len() > SMALL_CLUSTER {
            if self.eligible_sets.len() >= LISTS_KEPT {
                self.eligible_sets
                    .retain(|_, eligible| matches!(eligible, EligibleNodes::Column(_)));
            }
            EligibleNodes::Listed(Arc::new(list_nodes(results)))
        } else {
            let column = first_of_profile.into_iter().flatten().cloned().collect();
            self.split(column, &results);
            EligibleNodes::Column(self.columns.len() - 1)
        };
        self.eligible_sets.insert(constraints.clone(), eligible.clone());
        eligible
    }

    fn split(&mut self, mut column: Vec<FilterResult>, results: &[FilterResult]) {
        let mut new_profiles: HashMap<(Profile, &FilterResult), Profile> = HashMap::default();
        for (result, profile) in results.iter().zip(&mut self.of_node) {
            let old = *profile as usize;
            if column[old] != *result {
                *profile = *new_profiles.entry((*profile, result)).or_insert_with(|| {
                    for other in &mut self.columns {
                        other.push(other[old].clone());
                    }
                    column.push(result.clone());
                    column.len() as Profile - 1
                });
            }
        }
        self.count = column.len();
        self.columns.push(column);
    }
}

fn list_nodes(results: Vec<FilterResult>) -> Listed {
    let mut listed = Listed { nodes: Vec::new(), mismatches: BTreeMap::new() };
    for (node, result) in results.into_iter().enumerate() {
        match result {
            Ok(preference) => listed.nodes.push((node, preference)),
            Err(mismatch) => *listed.mismatches.entry(mismatch).or_default() += 1,
        }
    }
    listed
}
