//! Batches out, and verdicts in.

use berth_bus::pb::batch_answer::verdict::Outcome;
use berth_bus::pb::{self, place_batch};
use berth_bus::uuid_from;
use berth_ledger::Epoch;
use berth_model::{Batch, HashMap, LaneId, Member, PodUid, Reason, Verdict, WaitFor};

pub fn request(epoch: Epoch, batch: &Batch) -> pb::PlaceBatch {
    let mut request = pb::PlaceBatch { epoch: epoch.0, ..Default::default() };
    let mut positions: HashMap<LaneId, u32> = HashMap::default();
    for group in &batch.groups {
        let member = |member: &Member| {
            let lane = *positions.entry(member.lane).or_insert_with(|| {
                request.lanes.push(member.lane.0.into());
                request.lanes.len() as u32 - 1
            });
            place_batch::Member { uid: member.uid.0.into(), lane, first_try: member.first_try }
        };
        let members = group.members.iter().map(member).collect();
        request.groups.push(place_batch::Group {
            queue: group.queue.to_string(),
            need: group.need as u32,
            members,
            explain: group.explain,
        });
    }
    request
}

pub fn verdict(verdict: pb::batch_answer::Verdict) -> Verdict {
    match verdict.outcome {
        None => Verdict::Retry,
        Some(Outcome::Placed(placed)) => Verdict::Placed(
            placed.uids.iter().filter_map(|uid| uuid_from("uids", uid).ok()).map(PodUid).collect(),
        ),
        Some(Outcome::Refused(refused)) => Verdict::Refused {
            wait_for: WaitFor { room: refused.waits_for_room, quota: refused.waits_for_quota },
            reason: refused.cause.parse().ok().map(|cause| Reason::new(cause, refused.message)),
        },
    }
}
