//! Makes the next batch from the head of the line.

use std::sync::Arc;

use berth_fairness::Rank;
use berth_model::{Batch, Group, LaneId, Member, PodUid, WaitFor};

use super::Core;
use super::backlog::{Gang, Turn, WaitingLane};
use super::parking::Parked;

/// Members offered beyond a gang's need, for the allocator to choose from if the oldest do not fit.
const SPARE_MEMBERS_MAX: usize = 1000;

/// A group that has been sent.
pub struct Offer {
    pub turn: Turn,
    queue: Arc<str>,
    need: usize,
    pub members: Vec<Member>,
    /// More members wait, which can go as soon as these have.
    has_followers: bool,
}

impl Offer {
    pub fn parked(self, wait_for: WaitFor) -> Parked {
        let by_lane: std::collections::BTreeMap<LaneId, _> =
            self.members.into_iter().map(|m| (m.lane, m.shape)).collect();
        Parked { wait_for, queue: self.queue, shapes: by_lane.into_values().collect() }
    }
}

fn member(waiting: &WaitingLane, uid: PodUid) -> Member {
    Member { uid, lane: waiting.lane.id, shape: waiting.lane.shape.clone(), first_try: false }
}

fn queue_of(gang: &Gang) -> Option<&str> {
    gang.binding.as_ref().map(|binding| binding.spec.queue.as_str())
}

impl Core {
    pub(super) fn next_batch(&mut self) -> Option<Batch> {
        let (mut offers, mut members) = (Vec::new(), 0);
        for offer in self.line.in_order(|turn| self.offers_of(turn)) {
            members += offer.members.len();
            // Its followers rank ahead of whatever would come next.
            let is_last = offer.has_followers || members >= self.batch_size;
            offers.push(offer);
            if is_last {
                break;
            }
        }
        if offers.is_empty() {
            return None;
        }
        let groups = offers.iter().map(|offer| {
            let members = offer
                .members
                .iter()
                .map(|m| Member { first_try: self.backlog.mark_offered(m.uid), ..m.clone() });
            let explain = !self.parking.is_explained(&offer.turn);
            Group {
                queue: offer.queue.clone(),
                need: offer.need,
                members: members.collect(),
                explain,
            }
        });
        let batch = Batch { groups: groups.collect() };
        self.offers = Some(offers);
        Some(batch)
    }

    pub(super) fn rank_of(&self, turn: &Turn) -> Option<Rank> {
        let (oldest, gang) = match turn {
            Turn::Lane(id) => {
                let waiting = self.backlog.lanes.get(id)?;
                (waiting.pods.keys().next()?, self.backlog.gang_of(&waiting.lane))
            }
            Turn::Gang(key) => {
                let gang = self.backlog.gangs.get(key)?;
                (
                    self.free_lanes(gang).filter_map(|waiting| waiting.pods.keys().next()).min()?,
                    Some(gang),
                )
            }
        };
        Some(gang.map_or(*oldest, |gang| oldest.with_priority(self.backlog.priority_of(gang))))
    }

    fn offers_of<'a>(&'a self, turn: &'a Turn) -> Box<dyn Iterator<Item = (Rank, Offer)> + 'a> {
        let id = match turn {
            Turn::Gang(key) => {
                return Box::new(
                    self.rank_of(turn)
                        .zip(self.gang_offer(turn, &self.backlog.gangs[key]))
                        .into_iter(),
                );
            }
            Turn::Lane(id) => id,
        };
        let waiting = &self.backlog.lanes[id];
        let gang = self.backlog.gang_of(&waiting.lane);
        let queue: Arc<str> = gang.and_then(queue_of).unwrap_or(&waiting.lane.queue).into();
        let priority = gang.map(|gang| self.backlog.priority_of(gang));
        Box::new(waiting.pods.iter().map(move |(rank, uid)| {
            let members = vec![member(waiting, *uid)];
            let offer = Offer {
                turn: turn.clone(),
                queue: queue.clone(),
                need: 1,
                members,
                has_followers: false,
            };
            (priority.map_or(*rank, |priority| rank.with_priority(priority)), offer)
        }))
    }

    fn gang_offer(&self, turn: &Turn, gang: &Gang) -> Option<Offer> {
        let need = gang.need();
        let candidates = self.free_lanes(gang).flat_map(|waiting| {
            waiting.pods.iter().take(need).map(move |(rank, uid)| (*rank, member(waiting, *uid)))
        });
        let mut candidates: Vec<(Rank, Member)> = candidates.collect();
        candidates.sort_by_key(|(rank, _)| *rank);
        let members = candidates
            .into_iter()
            .take(need + SPARE_MEMBERS_MAX)
            .map(|(_, member)| member)
            .collect();
        let has_followers =
            self.free_lanes(gang).map(|waiting| waiting.pods.len()).sum::<usize>() > need;
        Some(Offer {
            turn: turn.clone(),
            queue: queue_of(gang)?.into(),
            need,
            members,
            has_followers,
        })
    }
}
