//! Makes the next batch from the best-ranked ready items.

use std::collections::BTreeMap;
use std::sync::Arc;

use berth_fairness::{PendingQueue, Rank};
use berth_model::HashMap;
use berth_model::amounts::Amounts;
use berth_model::batch::{Batch, Directive, Group, MayReserve, Member};
use berth_model::dra::PodClaims;
use berth_model::pod::{Lane, LaneId};
use berth_model::shape::Shape;
use berth_model::time::Timestamp;

use super::Core;
use super::backlog::{Gang, QueueItem, WaitingPod};
use super::ready::ByPerson;
use super::turns::{cost_of, take_turns};

/// Members offered beyond a gang's minimum, for the allocator to choose from if the oldest do not fit.
const SPARE_MEMBERS_MAX: usize = 1000;
const DIRECTIVES_MAX: usize = 1024;

/// The batch that an allocator has yet to answer.
pub enum InFlight {
    Directives(Vec<Directive>),
    Offers(Vec<Offer>),
}

/// One group of a batch, with the item that the group came from.
pub struct Offer {
    pub item: QueueItem,
    pub rank: Rank,
    pub lane: Arc<Lane>,
    pub group: Group,
    /// When the group's first pod began to wait.
    pub queued_at: Timestamp,
    /// The gang has more waiting members, which can start as soon as the offered ones have.
    has_more_members: bool,
}

impl Offer {
    /// The least that the group's queue could be charged.
    pub fn min_charge(&self) -> Amounts {
        let members = self.group.members.iter().take(self.group.min_members);
        let mut charges = members.map(|member| member.shape.charge_on("", Shape::VAST_CARD_MIB));
        let mut total = charges.next().unwrap_or_default();
        for charge in charges {
            total.add_all(&charge, 1);
        }
        total
    }

    /// What the offer weighs in the order between queues. A shared claim may yet cost it nothing.
    fn expected_charge(&self) -> Amounts {
        let members = self.group.members.iter().take(self.group.min_members);
        let claims = members.filter_map(|member| member.shape.claims.as_deref());
        let shared: BTreeMap<_, _> = claims.flat_map(PodClaims::unallocated_shared).collect();
        let mut total = self.min_charge();
        for spec in shared.into_values() {
            total.add_all(&spec.least_charge(), 1);
        }
        total
    }
}

struct RankedPod<'a> {
    /// The pod's key in its lane.
    rank: Rank,
    lane: &'a Lane,
    pod: WaitingPod,
}

impl RankedPod<'_> {
    fn member(&self) -> Member {
        Member {
            uid: self.pod.uid,
            lane: self.lane.id,
            shape: self.lane.shape.clone(),
            duration: self.pod.duration,
            evictions: self.pod.evictions,
            first_try: false,
        }
    }
}

type Offers<'a> = Box<dyn Iterator<Item = (Rank, Offer)> + 'a>;

impl Core {
    pub(super) fn next_batch(&mut self) -> Option<Batch> {
        // A replacement that can be offered has its chance before its gang is evicted.
        let evictions = self
            .replacement_deadlines
            .iter()
            .filter(|(_, deadline)| **deadline <= self.now && self.ready.replacements.is_empty())
            .map(|(gang, _)| Directive::EvictBrokenGang(gang.clone()));
        let directives: Vec<Directive> =
            self.directives.iter().cloned().chain(evictions).take(DIRECTIVES_MAX).collect();
        if !directives.is_empty() {
            self.in_flight = Some(InFlight::Directives(directives.clone()));
            return Some(Batch { directives, groups: Vec::new() });
        }

        self.wake_next_to_reserve();
        let mut offers = self.next_offers();
        if offers.is_empty() {
            for item in self.parking.wake_reclaimers(&self.queues, self.now) {
                self.enqueue(&item);
            }
            offers = self.next_offers();
        }
        if offers.is_empty() {
            self.explain_strict_order();
            return None;
        }
        let mut groups = Vec::with_capacity(offers.len());
        for offer in &offers {
            let mut group =
                Group { explain: !self.parking.is_explained(&offer.item), ..offer.group.clone() };
            for member in &mut group.members {
                member.first_try = self.backlog.mark_offered(member.uid);
            }
            groups.push(group);
        }
        self.in_flight = Some(InFlight::Offers(offers));
        Some(Batch { directives, groups })
    }

    fn next_offers(&mut self) -> Vec<Offer> {
        let mut offers = Vec::new();
        let mut members = 0;
        let batch_size = self.batch_size;
        // Returns whether the batch can take another offer.
        let mut add = |offer: Offer| {
            members += offer.group.members.len();
            // A gang's remaining members rank ahead of whatever would come next.
            let is_last = offer.has_more_members || members >= batch_size;
            offers.push(offer);
            !is_last
        };
        if !self.ready.replacements.is_empty() || self.ready.by_queue.len() <= 1 {
            let in_order = match self.ready.by_queue.first_key_value() {
                Some((queue, people)) if self.ready.replacements.is_empty() => {
                    self.offers_in(queue, people)
                }
                _ => self.in_order(&self.ready.replacements),
            };
            for (_, offer) in in_order {
                if !add(offer) {
                    break;
                }
            }
        } else {
            let mut tree = std::mem::take(&mut self.queues.tree);
            let by_leaf = self.ready.by_queue.iter().map(|(queue, people)| {
                let offers = self
                    .offers_in(queue, people)
                    .map(|(rank, offer)| (rank, offer.expected_charge(), offer));
                (tree.leaf_or_unknown(queue), offers)
            });
            let by_leaf = by_leaf.collect();
            tree.interleave(by_leaf, add);
            self.queues.tree = tree;
        }
        self.rank_against_reservations(&mut offers);
        offers
    }

    fn in_order<'a>(&'a self, pending: &'a PendingQueue<QueueItem>) -> Offers<'a> {
        let offers = |item| self.offers_of(item).unwrap_or_else(|| Box::new(std::iter::empty()));
        Box::new(pending.in_order(offers))
    }

    fn offers_in<'a>(&'a self, queue: &str, people: &'a ByPerson) -> Offers<'a> {
        let Some(pending) = people.values().next().filter(|_| people.len() == 1) else {
            let people = people
                .iter()
                .map(|(person, pending)| (self.turns.of(queue, person), self.in_order(pending)));
            return Box::new(take_turns(Vec::from_iter(people), |offer| cost_of(&offer.group)));
        };
        if !self.queues.is_strict(queue) {
            return self.in_order(pending);
        }
        let items = self.next_in_strict_order(queue, pending).into_iter();
        Box::new(items.filter_map(|item| self.offers_of(item)?.next()))
    }

    /// The lane of an item's first pod, and the pod's key in that lane.
    pub(super) fn head_of(&self, item: &QueueItem) -> Option<(&Arc<Lane>, Rank)> {
        let head = |id| {
            let waiting = self.backlog.lanes.get(id)?;
            Some((&waiting.lane, *waiting.pods.keys().next()?))
        };
        match item {
            QueueItem::Lane(id) => head(id),
            QueueItem::Gang(key) => {
                let lanes = self.backlog.unblocked_lanes(self.backlog.gangs.get(key)?);
                lanes.filter_map(|waiting| head(&waiting.lane.id)).min_by_key(|(_, rank)| *rank)
            }
            QueueItem::Reserved(id) => {
                let first_pod = self.backlog.reservations.get(id)?.first_pod();
                self.backlog.waiting(first_pod).map(|(pod, rank)| (&pod.lane, rank))
            }
            QueueItem::Backfill(id) => Some((head(id)?.0, *self.backfill_pods(*id)?.next()?.0)),
        }
    }

    /// A pod's rank in its queue, given its `key` in its lane.
    pub(super) fn rank_in(&self, gang: Option<&Gang>, key: Rank) -> Rank {
        gang.map_or(key, |gang| key.with_priority(self.backlog.priority_of(gang)))
    }

    /// The pods of a parked lane that would end before the reserved capacity is needed.
    fn backfill_pods(&self, lane: LaneId) -> Option<impl Iterator<Item = (&Rank, &WaitingPod)>> {
        let until = self.parking.backfill_until(lane).filter(|until| *until >= self.now)?;
        let longest = until.since(self.now);
        let pods = self.backlog.lanes.get(&lane)?.pods.iter();
        Some(pods.filter(move |(_, pod)| pod.duration.is_some_and(|duration| duration <= longest)))
    }

    /// Whether `item` replaces a gang's lost members. Once the gang has a reservation, only the
    /// reserved group does.
    pub(super) fn is_replacement(&self, item: &QueueItem, gang: Option<&Gang>) -> bool {
        gang.is_some_and(|gang| {
            gang.broken_at().is_some()
                && (matches!(item, QueueItem::Reserved(_)) || !self.backlog.has_reservation(gang))
        })
    }

    fn offers_of<'a>(&'a self, item: &'a QueueItem) -> Option<Offers<'a>> {
        let (lane, _) = self.head_of(item)?;
        let gang = self.backlog.gang_of(lane);
        let is_replacement = self.is_replacement(item, gang);
        let waiting = gang.map_or(1, |gang| self.backlog.unblocked_members(gang));
        let common = Group {
            queue: self.backlog.queue_of(lane).into(),
            gang: lane.gang(),
            waiting,
            may_reserve: if is_replacement { MayReserve::Always } else { MayReserve::No },
            ..Group::default()
        };
        let offer = move |min_members: usize, pods: &[RankedPod]| {
            let rank = self.rank_in(gang, pods[0].rank);
            let queued_at = pods[0].pod.queued_at;
            let group = Group {
                min_members,
                members: pods.iter().map(RankedPod::member).collect(),
                priority: rank.priority(),
                queued_at: Some(queued_at),
                ..common.clone()
            };
            let has_more_members = min_members > 1 && waiting > min_members;
            (
                rank,
                Offer {
                    item: item.clone(),
                    rank,
                    lane: lane.clone(),
                    group,
                    queued_at,
                    has_more_members,
                },
            )
        };
        let pods: Box<dyn Iterator<Item = _>> = match item {
            QueueItem::Lane(id) => Box::new(self.backlog.lanes[id].pods.iter()),
            QueueItem::Backfill(id) => Box::new(self.backfill_pods(*id)?),
            QueueItem::Gang(_) => {
                let whole = offer(gang?.missing_members(), &self.oldest_members(gang?));
                return Some(Box::new(std::iter::once(whole)));
            }
            QueueItem::Reserved(id) => {
                let members = self.backlog.reservations.get(id)?.members.iter().map(|(uid, _)| {
                    let (pod, rank) = self.backlog.waiting(*uid)?;
                    Some(RankedPod { rank, lane: &pod.lane, pod: WaitingPod::of(pod) })
                });
                let members: Vec<_> = members.collect::<Option<_>>()?;
                return Some(Box::new(std::iter::once(offer(members.len(), &members))));
            }
        };
        let pods = pods.take(if is_replacement { 1 } else { usize::MAX });
        Some(Box::new(pods.map(move |(&rank, &pod)| offer(1, &[RankedPod { rank, lane, pod }]))))
    }

    fn oldest_members<'a>(&'a self, gang: &'a Gang) -> Vec<RankedPod<'a>> {
        let missing = gang.missing_members();
        let mut candidates = Vec::new();
        for waiting in self.backlog.unblocked_lanes(gang) {
            let oldest = waiting.pods.iter().take(missing);
            candidates.extend(oldest.map(|(&rank, &pod)| RankedPod {
                rank,
                lane: &waiting.lane,
                pod,
            }));
        }
        candidates.sort_by_key(|candidate| candidate.rank);
        if gang.missing_roles().next().is_some() {
            return filling_roles(gang, candidates);
        }
        candidates.truncate(missing + SPARE_MEMBERS_MAX);
        candidates
    }
}

/// The oldest of each role that the gang lacks, and the oldest others up to the gang's minimum.
/// There are no spare members, since an allocator knows no roles and might take one for any other.
fn filling_roles<'a>(gang: &Gang, mut candidates: Vec<RankedPod<'a>>) -> Vec<RankedPod<'a>> {
    let mut missing: HashMap<&str, usize> = gang.missing_roles().collect();
    let mut of_any_role = gang.missing_members() - missing.values().sum::<usize>();
    candidates.retain(|candidate| {
        let role = candidate.lane.shape.attributes.role.as_deref();
        let of_role = role.and_then(|role| missing.get_mut(role)).filter(|left| **left > 0);
        let left = of_role.unwrap_or(&mut of_any_role);
        let is_needed = *left > 0;
        *left -= usize::from(is_needed);
        is_needed
    });
    candidates
}
