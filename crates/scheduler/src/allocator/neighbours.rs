//! A group's company, as it will be once some pods have gone.

use berth_model::node::NodeSpec;
use berth_model::reservation::Reservation;
use berth_model::shape::Shape;
use berth_planner::Company;

use super::asking::Asking;
use super::claims::Running;
use super::held_room::{has_entered, nodes_of};
use super::view::View;

impl View {
    /// Adds a claim's pod to `company`, or with a `sign` of -1 takes it out.
    pub fn count_in(&self, company: &mut Company, claim: &Running, sign: i64) {
        if let Some(node) = self.planner.node(claim.placement.node) {
            company.count(&claim.terms.attributes, &node.spec, sign, claim.is_leaving);
        }
    }

    pub fn company_after_evictions(&self, asking: &Asking) -> Option<Company> {
        let mut company = asking.company.clone()?;
        let leaving = self.claims.all().filter(|claim| claim.is_leaving);
        leaving.for_each(|claim| self.count_in(&mut company, claim, -1));
        Some(company)
    }

    /// Whether the group may start in `hold`, once what that waits for has gone.
    pub fn will_suit(&self, asking: &Asking, hold: &Reservation) -> bool {
        let Some(mut company) = self.company_after_evictions(asking) else { return true };
        for claim in nodes_of(hold).into_iter().flat_map(|node| self.claims.on(node)) {
            if !claim.is_leaving && (hold.awaits.contains(&claim.pod) || has_entered(claim, hold)) {
                self.count_in(&mut company, claim, -1);
            }
        }
        let members = &asking.group.members;
        let places = hold.members.iter().filter_map(|(uid, at)| {
            Some((&*members.iter().find(|member| member.uid == *uid)?.shape, at))
        });
        self.planner.suits(company, places)
    }
}

/// Those of `claims`, which are on `node` and cheapest first, that must go before `member` may
/// come. `None` if even all of them are not enough. `company` is left as it was.
pub fn in_conflict<'c>(
    company: &mut Company,
    (member, node): (&Shape, &NodeSpec),
    claims: &[&'c Running],
) -> Option<Vec<&'c Running>> {
    let count = |company: &mut Company, claim: &Running, sign| {
        company.count(&claim.terms.attributes, node, sign, claim.is_leaving);
    };
    if company.admits(member, node) {
        return Some(Vec::new());
    }
    claims.iter().for_each(|claim| count(company, claim, -1));
    let (is_enough, mut gone) = (company.admits(member, node), Vec::new());
    for claim in claims.iter().rev() {
        count(company, claim, 1);
        if is_enough && !company.admits(member, node) {
            count(company, claim, -1);
            gone.push(*claim);
        }
    }
    gone.iter().for_each(|claim| count(company, claim, 1));
    is_enough.then_some(gone)
}
