//! A claim that pods share is charged to one of them, for as long as any of them has it.

use std::collections::BTreeSet;

use berth_model::node::NodeId;
use uuid::Uuid;

use super::overlay::Overlay;
use crate::allocation::AllocationRow;

impl Overlay<'_> {
    pub fn charge_shared_claims(&mut self, claims: &[(NodeId, Uuid)]) {
        for (node, uid) in BTreeSet::from_iter(claims) {
            let state = self.state;
            let pods = state.pods_on(*node).filter_map(|pod| state.allocation_of(pod));
            let mut allocations: Vec<&AllocationRow> = pods.collect();
            allocations.sort_by_key(|row| (row.started_at, row.owner.pod));
            let claims = allocations.iter().flat_map(|row| &row.placement.claims);
            let mut charged: BTreeSet<_> = claims
                .filter(|claim| claim.is_charged)
                .map(|claim| (claim.shared, &claim.results))
                .collect();
            for row in allocations {
                for (position, claim) in row.placement.claims.iter().enumerate() {
                    if claim.shared == Some(*uid)
                        && charged.insert((claim.shared, &claim.results))
                        && let Some(row) = self.allocation_mut(row.owner.pod)
                    {
                        row.placement.take_over_charge(position);
                    }
                }
            }
        }
    }
}
