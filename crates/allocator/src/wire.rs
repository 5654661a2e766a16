//! Decodes batches, and encodes their results.

use std::sync::Arc;
use std::time::Duration;

use berth_bus::pb::batch_answer::{self, verdict::Outcome};
use berth_bus::{Failure, pb, uuid_from};
use berth_ledger::Ledger;
use berth_model::batch::{
    Batch, Directive, Group, GroupResult, MayReserve, Member, ReservationNeed,
};
use berth_model::pod::{LaneId, PodUid};
use berth_model::queue::BindingKey;
use berth_model::reservation::ReservationId;
use berth_model::shape::Shape;
use berth_model::time::Timestamp;
use berth_model::{HashMap, limits};

/// A lane's shape never changes, so the cache needs no invalidation, only a bound.
const SHAPES_KEPT: usize = 20_000;

/// The shapes of the lanes that batches have named.
#[derive(Default)]
pub struct ShapeCache(HashMap<LaneId, Arc<Shape>>);

impl ShapeCache {
    /// A member whose pod has been deleted is left out.
    pub async fn decode_batch(
        &mut self,
        ledger: &Ledger,
        batch: pb::PlaceBatch,
    ) -> Result<Batch, Failure> {
        if self.0.len() > SHAPES_KEPT {
            self.0.clear();
        }
        let lanes = batch
            .lanes
            .iter()
            .map(|lane| uuid_from("lanes", lane).map(LaneId))
            .collect::<Result<Vec<_>, _>>()?;
        let identify = |member: &pb::place_batch::Member| {
            let lane = lanes
                .get(member.lane as usize)
                .ok_or_else(|| Failure::invalid("lane: is not an index into lanes"))?;
            Ok::<_, Failure>((*lane, PodUid(uuid_from("uid", &member.uid)?)))
        };

        let mut unknown: HashMap<LaneId, PodUid> = HashMap::default();
        for member in batch.groups.iter().flat_map(|group| &group.members) {
            let (lane, uid) = identify(member)?;
            if !self.0.contains_key(&lane) {
                unknown.entry(lane).or_insert(uid);
            }
        }
        if !unknown.is_empty() {
            self.0.extend(ledger.shapes_of(&unknown.into_values().collect::<Vec<_>>()).await?);
        }

        let group = |group: &pb::place_batch::Group| {
            let members = group.members.iter().filter_map(|member| {
                let (lane, uid) = identify(member).ok()?;
                Some(Member {
                    uid,
                    lane,
                    shape: self.0.get(&lane)?.clone(),
                    duration: member
                        .duration_millis
                        .map(|millis| Duration::from_millis(millis).min(limits::DURATION)),
                    evictions: member.evictions,
                    first_try: member.first_try,
                })
            });
            Group {
                queue: group.queue.as_str().into(),
                min_members: group.need as usize,
                members: members.collect(),
                priority: group.priority,
                gang: group.gang.clone().map(gang),
                waiting: group.waiting as usize,
                may_reserve: match group.may_hold() {
                    pb::place_batch::MayHold::No => MayReserve::No,
                    pb::place_batch::MayHold::WithinBound => MayReserve::WithinReservationPercent,
                    pb::place_batch::MayHold::Always => MayReserve::Always,
                },
                queued_at: group.waiting_since.map(Timestamp::from_millis),
                explain: group.explain,
                ahead_of: group
                    .ahead_of
                    .iter()
                    .filter_map(|id| uuid_from("ahead_of", id).ok())
                    .map(ReservationId)
                    .collect(),
            }
        };
        let directives = batch.orders.iter().map(directive).collect::<Result<_, _>>()?;
        Ok(Batch { directives, groups: batch.groups.iter().map(group).collect() })
    }
}

fn gang(pb::place_batch::Gang { namespace, name }: pb::place_batch::Gang) -> Arc<BindingKey> {
    Arc::new(BindingKey { namespace, name })
}

fn directive(message: &pb::place_batch::Order) -> Result<Directive, Failure> {
    use pb::place_batch::order::Kind;
    Ok(match message.kind.clone().ok_or_else(|| Failure::invalid("orders: one is empty"))? {
        Kind::EndHold(id) => Directive::EndReservation(ReservationId(uuid_from("end_hold", &id)?)),
        Kind::ReleaseGang(key) => Directive::EvictBrokenGang(gang(key)),
        Kind::ClearForMaintenance(_) => Directive::ClearForMaintenance,
        Kind::Drain(queue) => Directive::Drain(queue.into()),
    })
}

/// Reasons make up most of an answer, which must fit in one message.
const REASON_BYTES_MAX: usize = 300_000;

pub fn encode_results(results: Vec<GroupResult>) -> Vec<batch_answer::Verdict> {
    let mut reason_bytes = 0;
    let encode = |result| {
        let outcome = match result {
            GroupResult::Retry => None,
            GroupResult::Done => Some(Outcome::Done(batch_answer::Nothing {})),
            GroupResult::Deferred => Some(Outcome::Deferred(batch_answer::Nothing {})),
            GroupResult::Placed(uids) => Some(Outcome::Placed(batch_answer::Placed {
                uids: uids.into_iter().map(|uid: PodUid| uid.0.into()).collect(),
            })),
            GroupResult::Unschedulable { wait_for, reason } => {
                let (cause, message) = reason
                    .map(|reason| (reason.cause.to_string(), reason.message))
                    .unwrap_or_default();
                reason_bytes += message.len();
                let refused = batch_answer::Refused {
                    waits_for_room: wait_for.capacity,
                    waits_for_quota: wait_for.quota,
                    waits_for_victims: wait_for.victims,
                    waits_for_moves: wait_for.moves,
                    outranks_some: wait_for.has_lower_priority_pods,
                    waits_for_neighbours: wait_for.other_pods,
                    wants_hold: wait_for.reservation == ReservationNeed::Wanted,
                    waits_for_held_nodes: wait_for.reservation == ReservationNeed::Contended,
                    waits_until: wait_for.time.map(Timestamp::as_millis),
                    backfill_until: wait_for.backfill_until.map(Timestamp::as_millis),
                    cause,
                    message,
                };
                (reason_bytes <= REASON_BYTES_MAX).then_some(Outcome::Refused(refused))
            }
        };
        batch_answer::Verdict { outcome }
    };
    results.into_iter().map(encode).collect()
}
