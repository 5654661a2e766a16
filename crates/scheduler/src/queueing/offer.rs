//! Makes the next batch from the heads of the lines.

use std::sync::Arc;

use berth_fairness::{Line, Rank};
use berth_model::amounts::Amounts;
use berth_model::batch::{Batch, Group, MayReserve, Member, Directive};
use berth_model::pod::Lane;
use berth_model::shape::Shape;
use berth_model::time::Timestamp;

use super::Core;
use super::backlog::{Gang, Turn, Waiting};

/// Members offered beyond a gang's need, for the allocator to choose from if the oldest do not fit.
const SPARE_MEMBERS_MAX: usize = 1000;
const ORDERS_MAX: usize = 1024;

pub enum Sent {
    Orders(Vec<Directive>),
    Offers(Vec<Offer>),
}

pub struct Offer {
    pub turn: Turn,
    pub rank: Rank,
    pub group: Group,
    /// When its first pod began to wait.
    pub since: Millis,
    /// More members wait, which can go as soon as these have.
    has_followers: bool,
}

impl Offer {
    /// The least that its queue could be charged.
    pub fn ask(&self) -> Amounts {
        let mut members = self.group.members.iter().take(self.group.need);
        let charge = |member: &Member| member.shape.charge_on("", Shape::VAST_CARD_MIB);
        let mut ask = members.next().map(charge).unwrap_or_default();
        members.for_each(|member| ask.add_all(&charge(member), 1));
        ask
    }
}

type Offers<'a> = Box<dyn Iterator<Item = (Rank, Offer)> + 'a>;

impl Core {
    pub(super) fn next_batch(&mut self) -> Option<Batch> {
        // A replacement that can be offered has its chance before its gang is released.
        let due = self
            .deadlines
            .iter()
            .filter(|(_, at)| **at <= self.now && self.lines.urgent.is_empty());
        let orders = self
            .orders
            .iter()
            .cloned()
            .chain(due.map(|(gang, _)| Directive::ReleaseGang(gang.clone())));
        let orders: Vec<Directive> = orders.take(ORDERS_MAX).collect();
        if !orders.is_empty() {
            self.sent = Some(Sent::Orders(orders.clone()));
            return Some(Batch { orders, groups: Vec::new() });
        }

        self.wake_first_hopeful();
        let mut offers = self.next_offers();
        if offers.is_empty() {
            self.parking
                .wake_reclaimers(&self.queues, self.now)
                .iter()
                .for_each(|turn| self.line_up(turn));
            offers = self.next_offers();
        }
        let groups = offers.iter().map(|offer| {
            let mut group =
                Group { explain: !self.parking.is_explained(&offer.turn), ..offer.group.clone() };
            for member in &mut group.members {
                member.first_try = self.backlog.mark_offered(member.uid);
            }
            group
        });
        let batch = Batch { orders, groups: groups.collect() };
        self.sent = (!offers.is_empty()).then_some(Sent::Offers(offers));
        self.sent.is_some().then_some(batch)
    }

    fn next_offers(&mut self) -> Vec<Offer> {
        let (mut offers, mut members) = (Vec::new(), 0);
        let batch_size = self.batch_size;
        let mut take = |offer: Offer| {
            members += offer.group.members.len();
            // Its followers rank ahead of whatever would come next.
            let is_last = offer.has_followers || members >= batch_size;
            offers.push(offer);
            !is_last
        };
        if !self.lines.urgent.is_empty() {
            self.in_order(&self.lines.urgent).all(|(_, offer)| take(offer));
        } else if self.lines.by_queue.len() <= 1 {
            self.lines
                .by_queue
                .values()
                .flat_map(|line| self.in_order(line))
                .all(|(_, offer)| take(offer));
        } else {
            let seated = |queue: &Arc<str>| self.queues.tree.seat_of_claim(queue);
            let seats: Vec<_> = self.lines.by_queue.keys().map(seated).collect();
            let mut tree = std::mem::take(&mut self.queues.tree);
            let lines = seats.into_iter().zip(self.lines.by_queue.values()).map(|(seat, line)| {
                (seat, self.in_order(line).map(|(rank, offer)| (rank, offer.ask(), offer)))
            });
            tree.interleave(lines.collect(), take);
            self.queues.tree = tree;
        }
        for offer in offers.iter_mut().filter(|offer| offer.group.may_reserve == MayReserve::No) {
            offer.group.may_reserve = self.may_reserve(offer);
        }
        offers
    }

    fn in_order<'a>(&'a self, line: &'a Line<Turn>) -> impl Iterator<Item = (Rank, Offer)> {
        line.in_order(|turn| self.offers_of(turn).unwrap_or_else(|| Box::new(std::iter::empty())))
    }

    /// Its first pod's lane and key there.
    pub(super) fn head_of(&self, turn: &Turn) -> Option<(&Arc<Lane>, Rank)> {
        let head = |id| {
            let waiting = self.backlog.lanes.get(id)?;
            Some((&waiting.lane, *waiting.pods.keys().next()?))
        };
        match turn {
            Turn::Lane(id) => head(id),
            Turn::Gang(key) => {
                let lanes = self.free_lanes(self.backlog.gangs.get(key)?);
                lanes.filter_map(|waiting| head(&waiting.lane.id)).min_by_key(|(_, rank)| *rank)
            }
            Turn::Held(id) => self.backlog.waiting(*id).map(|(pod, rank)| (&pod.lane, rank)),
            Turn::Backfill(id) => Some((head(id)?.0, *self.short_enough(*id)?.next()?.0)),
        }
    }

    pub(super) fn rank_in(&self, gang: Option<&Gang>, key: Rank) -> Rank {
        gang.map_or(key, |gang| key.with_priority(self.backlog.priority_of(gang)))
    }

    fn short_enough(
        &self,
        lane: berth_model::pod::LaneId,
    ) -> Option<impl Iterator<Item = (&Rank, &Waiting)>> {
        let longest = self.parking.backfill_until(lane)?.checked_sub(self.now)?;
        let pods = self.backlog.lanes.get(&lane)?.pods.iter();
        Some(pods.filter(move |(_, pod)| pod.duration.is_some_and(|duration| duration <= longest)))
    }

    /// Whether it is to replace lost members, and has no hold for that yet.
    pub(super) fn is_urgent(&self, turn: &Turn, gang: Option<&Gang>) -> bool {
        gang.is_some_and(|gang| {
            gang.broken_at().is_some()
                && (matches!(turn, Turn::Held(_))
                    || self.free_lanes(gang).all(|lane| lane.held == 0))
        })
    }

    fn offers_of<'a>(&'a self, turn: &'a Turn) -> Option<Offers<'a>> {
        let (lane, _) = self.head_of(turn)?;
        let gang = self.backlog.gang_of(lane);
        let is_urgent = self.is_urgent(turn, gang);
        let waiting =
            gang.map_or(1, |gang| self.free_lanes(gang).map(|own| own.pods.len() + own.held).sum());
        let common = Group {
            queue: self.backlog.queue_of(lane).into(),
            need: 1,
            gang: lane.gang(),
            waiting,
            may_reserve: if is_urgent { MayReserve::Always } else { MayReserve::No },
            ..Group::default()
        };
        let offer = move |need: usize, pods: Vec<(Rank, &Lane, Waiting)>| {
            let rank = self.rank_in(gang, pods[0].0);
            let member = |(_, lane, pod): &(Rank, &Lane, Waiting)| Member {
                uid: pod.uid,
                lane: lane.id,
                shape: lane.shape.clone(),
                duration: pod.duration,
                evictions: pod.evictions,
                first_try: false,
            };
            let members = pods.iter().map(member).collect();
            let since = pods[0].2.since;
            let group = Group {
                need,
                members,
                priority: rank.priority(),
                since: Some(since),
                ..common.clone()
            };
            let has_followers = need > 1 && waiting > need;
            (rank, Offer { turn: turn.clone(), rank, group, since, has_followers })
        };
        let (need, pods) = match turn {
            Turn::Lane(id) | Turn::Backfill(id) => {
                let pods: Box<dyn Iterator<Item = _>> = match turn {
                    Turn::Backfill(_) => Box::new(self.short_enough(*id)?),
                    _ => Box::new(self.backlog.lanes[id].pods.iter()),
                };
                let pods = pods.take(if is_urgent { 1 } else { usize::MAX });
                return Some(Box::new(
                    pods.map(move |(rank, pod)| offer(1, vec![(*rank, lane, *pod)])),
                ));
            }
            Turn::Gang(_) => (gang?.need(), self.oldest_members(gang?)),
            Turn::Held(id) => {
                let members = self.backlog.holds.get(id)?.members.iter().map(|(uid, _)| {
                    let (pod, rank) = self.backlog.waiting(*uid)?;
                    Some((rank, &*pod.lane, Waiting::of(pod)))
                });
                let members: Vec<_> = members.collect::<Option<_>>()?;
                (members.len(), members)
            }
        };
        Some(Box::new(std::iter::once(offer(need, pods))))
    }

    fn oldest_members<'a>(&'a self, gang: &'a Gang) -> Vec<(Rank, &'a Lane, Waiting)> {
        let candidates = self.free_lanes(gang).flat_map(|waiting| {
            waiting.pods.iter().take(gang.need()).map(|(rank, pod)| (*rank, &*waiting.lane, *pod))
        });
        let mut candidates: Vec<_> = candidates.collect();
        candidates.sort_by_key(|(rank, ..)| *rank);
        candidates.truncate(gang.need() + SPARE_MEMBERS_MAX);
        candidates
    }
}
