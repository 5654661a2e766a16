//! Packing policies. Each puts a value on a node's state, and a cost on changing it.

mod fgd;
mod room;

use std::ops::ControlFlow;

use berth_model::card_fit::{CardFit, each_fit};
use berth_model::cards::FreeCard;

use crate::cluster::Cluster;
use crate::mix::{Mix, PodKind};
use crate::profiles::{Judgement, Profile};
use crate::room::{Need, Room};

/// A pod with several containers or shares can fit a node in very many ways; these are scored.
const FITS_SCORED: usize = 32;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Policy {
    /// Where the pod destroys the least value for the pods that have been arriving.
    #[default]
    Room,
    /// The node with the least left.
    BestFit,
    /// The node with the most left.
    Spread,
    /// Fragmentation gradient descent (Weng et al., USENIX ATC 2023).
    Fgd,
}

impl Policy {
    pub const ALL: [Self; 4] = [Self::Room, Self::BestFit, Self::Spread, Self::Fgd];

    pub fn name(self) -> &'static str {
        match self {
            Self::Room => "room",
            Self::BestFit => "best-fit",
            Self::Spread => "spread",
            Self::Fgd => "fgd",
        }
    }
}

impl std::str::FromStr for Policy {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        Self::ALL.into_iter().find(|policy| policy.name() == name).ok_or_else(|| {
            format!(
                "\"{name}\" is not a policy; choose from {}",
                Self::ALL.map(Self::name).join(", ")
            )
        })
    }
}

/// A kind of pod, how often it arrives, and which profiles it accepts.
pub struct Arrivals<'a> {
    pub kind: &'a PodKind,
    pub count: f64,
    pub column: &'a [Judgement],
}

/// The part of a node's room that policies weigh.
#[derive(Clone, Copy)]
struct Free<'a> {
    profile: Profile,
    cpu: i64,
    memory: i64,
    cards: &'a [FreeCard],
}

/// A policy, tuned to the cluster and the mix as they were at one moment.
pub enum Scorer {
    Room(room::Tables),
    Fgd(fgd::Workload),
    BestFit(Largest),
    Spread(Largest),
}

/// The most that any node offers.
pub struct Largest {
    cpu: f32,
    gpu_milli: f32,
}

impl Largest {
    fn of(cluster: &Cluster) -> Self {
        let books = || cluster.nodes.iter().map(|node| &node.book);
        let cpu = books().map(|book| book.capacity.get(berth_model::names::CPU)).fold(1, i128::max);
        let cards = books().map(|book| book.cards.len()).fold(1, usize::max);
        Self { cpu: cpu as f32, gpu_milli: cards as f32 * 1000.0 }
    }

    fn share_left(&self, free: Free) -> f32 {
        let gpu_milli: u32 = free.cards.iter().map(|card| card.usable_milli()).sum();
        free.cpu as f32 / self.cpu + gpu_milli as f32 / self.gpu_milli
    }
}

impl Scorer {
    pub fn tune(policy: Policy, cluster: &Cluster, mix: &[Arrivals], seen: &Mix) -> Self {
        match policy {
            Policy::Room => Self::Room(room::Tables::new(cluster, mix, seen)),
            Policy::Fgd => Self::Fgd(fgd::Workload::new(cluster.profiles.count(), mix)),
            Policy::BestFit => Self::BestFit(Largest::of(cluster)),
            Policy::Spread => Self::Spread(Largest::of(cluster)),
        }
    }

    pub fn value_of(&self, profile: Profile, room: &Room) -> f32 {
        self.value(Free { profile, cpu: room.cpu, memory: room.memory, cards: &room.cards })
    }

    fn value(&self, free: Free) -> f32 {
        match self {
            Self::Room(tables) => tables.value(free),
            Self::Fgd(workload) => workload.fragmentation(free),
            Self::BestFit(largest) | Self::Spread(largest) => largest.share_left(free),
        }
    }

    fn cost(&self, before: f32, after: f32) -> i64 {
        match self {
            Self::Room(_) => ((before - after) * 100.0).round() as i64,
            Self::Fgd(_) => -fgd::score(before - after),
            Self::BestFit(_) => (after * 1e5) as i64,
            Self::Spread(_) => -(after * 1e5) as i64,
        }
    }

    /// Among one node's fits of equal cost, the lowest wins. They are visited tightest first.
    fn tie(&self, fit: &CardFit, visited: usize) -> i64 {
        match self {
            Self::Room(_) | Self::BestFit(_) => visited as i64,
            Self::Spread(_) => -(visited as i64),
            Self::Fgd(_) => fit.picks.first().map_or(0, |&(_, slot)| slot.into()),
        }
    }

    /// The least cost of putting `need` in a room of `value`, passing `keep` each better fit found.
    pub fn least_cost(
        &self,
        need: &Need,
        (profile, room, value): (Profile, &Room, f32),
        gpu_budget: Option<i128>,
        mut keep: impl FnMut(&CardFit),
    ) -> Option<i64> {
        if !room.covers(need) {
            return None;
        }
        let (cpu, memory) = (room.cpu - need.cpu, room.memory - need.memory);
        let takes_one_card = matches!(&need.cards[..], [ask] if ask.count == 1);
        let has_init_cards = need.has_init_cards();
        let (mut best, mut visited) = (None, 0);
        each_fit(&need.cards, &room.cards, &mut |fit| {
            let quota = || fit.quota_micros(&need.cards, |slot| room.cards[slot].card_mib);
            if gpu_budget.is_some_and(|budget| quota() > budget) {
                return ControlFlow::Continue(());
            }
            let after = self.value(Free { profile, cpu, memory, cards: &fit.left_on(&room.cards) });
            // Init containers reuse their pod's cards, whatever the policy would like.
            let booked = if has_init_cards { quota() } else { 0 };
            let rank = (booked, self.cost(value, after), self.tie(fit, visited));
            if best.is_none_or(|best| rank < best) {
                best = Some(rank);
                keep(fit);
            }
            visited += 1;
            if visited < FITS_SCORED || takes_one_card {
                ControlFlow::Continue(())
            } else {
                ControlFlow::Break(())
            }
        });
        best.map(|(_, cost, _)| cost)
    }
}
