//! What queue-binding orders outright.

use berth_model::allocation::{Eviction, EvictionCause};
use berth_model::batch::{Directive, PlannedGroup};
use berth_model::time::format_span;

use super::claims::Running;
use super::view::View;

pub fn carry_out(view: &mut View, order: &Directive) -> PlannedGroup {
    let (mut claims, cause, message): (Vec<&Running>, _, _) = match order {
        Directive::EndHold(id) => {
            let ended_reservations = view.end_hold(*id).iter().map(|hold| hold.id()).collect();
            return PlannedGroup { ended_reservations, ..PlannedGroup::default() };
        }
        Directive::ReleaseGang(gang) => {
            let patience = view.bindings.get(gang).map_or(0, |binding| binding.spec.patience());
            let within = format_span(patience as f64 / 1000.0);
            let message =
                format!("gang {gang} lost a member, and no other could start within {within}");
            (view.claims.of_gang(gang).collect(), EvictionCause::GangReleased, message)
        }
        Directive::Drain(queue) => (
            view.claims.all().filter(|claim| claim.queue == *queue).collect(),
            EvictionCause::QueueDrained,
            format!("queue \"{queue}\" is draining"),
        ),
    };
    // A gang with a member that cannot be evicted is not broken up.
    let fixed = claims.iter().filter(|claim| claim.terms.preemption.non_preemptible);
    let spared: berth_model::HashSet<_> =
        fixed.filter_map(|claim| claim.terms.gang.clone()).collect();
    claims.retain(|claim| {
        let is_spared = claim.terms.gang.as_ref().is_some_and(|gang| spared.contains(gang));
        claim.leaves.is_none() && !claim.terms.preemption.non_preemptible && !is_spared
    });
    claims.sort_by_key(|claim| claim.pod);
    let eviction = |claim: &Running| Eviction {
        pod: claim.pod,
        grace: view.grace_of(claim),
        cause,
        message: message.clone(),
    };
    let evictions: Vec<Eviction> = claims.into_iter().map(eviction).collect();
    evictions.iter().for_each(|eviction| view.evict(eviction));
    PlannedGroup { evictions, ..PlannedGroup::default() }
}
