//! Batches out, and verdicts in.

use berth_bus::pb::batch_answer::verdict::Outcome;
use berth_bus::pb::{self, place_batch};
use berth_bus::uuid_from;
use berth_ledger::Epoch;
use berth_model::batch::{Batch, ReservationNeed, MayReserve, Member, Directive, GroupResult, WaitFor};
use berth_model::pod::{LaneId, PodUid};
use berth_model::queue::BindingKey;
use berth_model::reason::Reason;
use berth_model::HashMap;

pub fn request(epoch: Epoch, batch: &Batch) -> pb::PlaceBatch {
    let mut request = pb::PlaceBatch { epoch: epoch.0, ..Default::default() };
    let mut positions: HashMap<LaneId, u32> = HashMap::default();
    for group in &batch.groups {
        let member = |member: &Member| {
            let lane = *positions.entry(member.lane).or_insert_with(|| {
                request.lanes.push(member.lane.0.into());
                request.lanes.len() as u32 - 1
            });
            place_batch::Member {
                uid: member.uid.0.into(),
                lane,
                first_try: member.first_try,
                duration_millis: member.duration,
                evictions: member.evictions,
            }
        };
        let members = group.members.iter().map(member).collect();
        request.groups.push(place_batch::Group {
            queue: group.queue.to_string(),
            need: group.need as u32,
            members,
            explain: group.explain,
            priority: group.priority,
            gang: group.gang.as_deref().map(gang),
            waiting_since: group.since,
            waiting: group.waiting as u32,
            may_reserve: match group.may_reserve {
                MayReserve::No => place_batch::MayReserve::No,
                MayReserve::WithinBound => place_batch::MayReserve::WithinBound,
                MayReserve::Always => place_batch::MayReserve::Always,
            }
            .into(),
        });
    }
    request.orders = batch.orders.iter().map(order).collect();
    request
}

fn gang(key: &BindingKey) -> place_batch::Gang {
    place_batch::Gang { namespace: key.namespace.clone(), name: key.name.clone() }
}

fn order(order: &Directive) -> place_batch::Directive {
    use place_batch::order::Kind;
    let kind = match order {
        Directive::EndHold(id) => Kind::EndHold(id.0.into()),
        Directive::ReleaseGang(key) => Kind::ReleaseGang(gang(key)),
        Directive::Drain(queue) => Kind::Drain(queue.to_string()),
    };
    place_batch::Directive { kind: Some(kind) }
}

pub fn verdict(verdict: pb::batch_answer::GroupResult) -> GroupResult {
    match verdict.outcome {
        None => GroupResult::Retry,
        Some(Outcome::Done(_)) => GroupResult::Done,
        Some(Outcome::Deferred(_)) => GroupResult::Deferred,
        Some(Outcome::Placed(placed)) => GroupResult::Placed(
            placed.uids.iter().filter_map(|uid| uuid_from("uids", uid).ok()).map(PodUid).collect(),
        ),
        Some(Outcome::Refused(refused)) => GroupResult::Refused {
            wait_for: WaitFor {
                room: refused.waits_for_room,
                quota: refused.waits_for_quota,
                victims: refused.waits_for_victims,
                has_lower_priority_pods: refused.has_lower_priority_pods,
                neighbours: refused.waits_for_neighbours,
                hold: match (refused.wants_hold, refused.waits_for_held_nodes) {
                    (true, _) => ReservationNeed::Wanted,
                    (_, true) => ReservationNeed::Crowded,
                    _ => ReservationNeed::Needless,
                },
                time: refused.waits_until,
                backfill_until: refused.backfill_until,
            },
            reason: refused.cause.parse().ok().map(|cause| Reason::new(cause, refused.message)),
        },
    }
}
