//! Encodes batches, and decodes their results.

use berth_bus::pb::batch_answer::verdict::Outcome;
use berth_bus::pb::{self, place_batch};
use berth_bus::uuid_from;
use berth_ledger::Epoch;
use berth_model::HashMap;
use berth_model::batch::{
    Batch, Directive, GroupResult, MayReserve, Member, ReservationNeed, WaitFor,
};
use berth_model::pod::{LaneId, PodUid};
use berth_model::queue::BindingKey;
use berth_model::reason::Reason;
use berth_model::time::{Timestamp, millis};

pub fn encode_batch(epoch: Epoch, batch: &Batch) -> pb::PlaceBatch {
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
                duration_millis: member.duration.map(millis),
                evictions: member.evictions,
            }
        };
        let members = group.members.iter().map(member).collect();
        request.groups.push(place_batch::Group {
            queue: group.queue.to_string(),
            need: group.min_members as u32,
            members,
            explain: group.explain,
            priority: group.priority,
            gang: group.gang.as_deref().map(gang),
            waiting_since: group.queued_at.map(Timestamp::as_millis),
            waiting: group.waiting as u32,
            ahead_of: group.ahead_of.iter().map(|id| id.0.into()).collect(),
            may_hold: match group.may_reserve {
                MayReserve::No => place_batch::MayHold::No,
                MayReserve::WithinReservationPercent => place_batch::MayHold::WithinBound,
                MayReserve::Always => place_batch::MayHold::Always,
            }
            .into(),
        });
    }
    request.orders = batch.directives.iter().map(directive).collect();
    request
}

fn gang(key: &BindingKey) -> place_batch::Gang {
    place_batch::Gang { namespace: key.namespace.clone(), name: key.name.clone() }
}

fn directive(directive: &Directive) -> place_batch::Order {
    use place_batch::order::Kind;
    let kind = match directive {
        Directive::EndReservation(id) => Kind::EndHold(id.0.into()),
        Directive::EvictBrokenGang(key) => Kind::ReleaseGang(gang(key)),
        Directive::ClearForMaintenance => Kind::ClearForMaintenance(true),
        Directive::Drain(queue) => Kind::Drain(queue.to_string()),
    };
    place_batch::Order { kind: Some(kind) }
}

pub fn decode_result(message: pb::batch_answer::Verdict) -> GroupResult {
    match message.outcome {
        None => GroupResult::Retry,
        Some(Outcome::Done(_)) => GroupResult::Done,
        Some(Outcome::Deferred(_)) => GroupResult::Deferred,
        Some(Outcome::Placed(placed)) => GroupResult::Placed(
            placed.uids.iter().filter_map(|uid| uuid_from("uids", uid).ok()).map(PodUid).collect(),
        ),
        Some(Outcome::Refused(refused)) => GroupResult::Unschedulable {
            wait_for: WaitFor {
                capacity: refused.waits_for_room,
                quota: refused.waits_for_quota,
                victims: refused.waits_for_victims,
                moves: refused.waits_for_moves,
                has_lower_priority_pods: refused.outranks_some,
                other_pods: refused.waits_for_neighbours,
                reservation: if refused.wants_hold {
                    ReservationNeed::Wanted
                } else if refused.waits_for_held_nodes {
                    ReservationNeed::Contended
                } else {
                    ReservationNeed::NotNeeded
                },
                time: refused.waits_until.map(Timestamp::from_millis),
                backfill_until: refused.backfill_until.map(Timestamp::from_millis),
            },
            reason: refused.cause.parse().ok().map(|cause| Reason::new(cause, refused.message)),
        },
    }
}
