//! What a node has free and what a pod needs, in a form that is quick to compare and to hash.

use std::sync::Arc;

use berth_model::card_fit::CardFit;
use berth_model::cards::{Card, CardRequest, ContainerRole, FreeCard};
use berth_model::constraints::Constraints;
use berth_model::shape::Shape;
use berth_model::usage::NodeUsage;
use berth_model::{HashMap, names};
use smallvec::SmallVec;

/// Numbers the resources that nodes offer besides CPU, memory, pods and GPUs.
#[derive(Default)]
pub struct ResourceNames(HashMap<String, u32>);

const NOT_OFFERED: u32 = u32::MAX;

impl ResourceNames {
    fn number(&mut self, name: &str) -> u32 {
        self.find(name).unwrap_or_else(|| {
            let number = self.0.len() as u32;
            self.0.insert(name.to_owned(), number);
            number
        })
    }

    fn find(&self, name: &str) -> Option<u32> {
        self.0.get(name).copied()
    }
}

fn clamp_to_i64(amount: i128) -> i64 {
    amount.clamp(0, i64::MAX.into()) as i64
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct FreeCapacity {
    /// False for a node that is over capacity, and so takes nothing.
    pub is_schedulable: bool,
    pub cpu: i64,
    pub memory: i64,
    /// `None` if there is no cap.
    pub pods: Option<i64>,
    others: SmallVec<[(u32, i64); 2]>,
    pub cards: SmallVec<[FreeCard; 8]>,
    /// See [`NodeUsage::cards_need_claims`].
    pub cards_need_claims: bool,
    /// How many cards have only movable pods on them.
    pub movable_cards: u32,
}

impl FreeCapacity {
    /// With the cards in slot order.
    pub fn of(usage: &NodeUsage, resources: &mut ResourceNames) -> Self {
        if usage.is_overbooked() {
            return Self::default();
        }
        let mut free = Self {
            is_schedulable: true,
            cards: usage.cards.iter().map(Card::free).collect(),
            cards_need_claims: usage.cards_need_claims(),
            ..Self::default()
        };
        for (name, capacity) in usage.capacity.iter() {
            let left = clamp_to_i64(capacity - usage.used.get(name));
            match name {
                names::CPU => free.cpu = left,
                names::MEMORY => free.memory = left,
                names::PODS => free.pods = Some(left),
                _ => free.others.push((resources.number(name), left)),
            }
        }
        free
    }

    /// Forgets which card is which, so that nodes with the same free cards compare equal.
    pub fn canonical(mut self) -> Self {
        self.cards.sort_unstable();
        self
    }

    fn other(&self, resource: u32) -> i64 {
        self.others.iter().find(|(number, _)| *number == resource).map_or(0, |(_, free)| *free)
    }

    /// Whether everything but the cards is enough.
    pub fn covers(&self, demand: &Demand) -> bool {
        demand.cpu <= self.cpu
            && demand.memory <= self.memory
            && self.is_schedulable
            && self.pods != Some(0)
            && (!self.cards_need_claims || demand.has_claims || demand.cards.is_empty())
            && demand.others.iter().all(|&(resource, amount)| amount <= self.other(resource))
    }

    pub fn after(&self, demand: &Demand, fit: &CardFit) -> Self {
        let mut free = Self { cards: fit.left_on(&self.cards), ..self.clone() };
        free.cpu -= demand.cpu;
        free.memory -= demand.memory;
        free.pods = free.pods.map(|pods| pods - 1);
        for (number, left) in &mut free.others {
            *left -= demand
                .others
                .iter()
                .find(|(requested, _)| requested == number)
                .map_or(0, |(_, n)| *n);
        }
        free
    }

    /// No more copies than this fit. Exact unless the pod spreads over cards in several ways.
    pub fn copies_at_most(&self, demand: &Demand) -> u64 {
        if !self.covers(demand) {
            return 0;
        }
        let times = |free: i64, each: i64| free.checked_div(each).map_or(u64::MAX, |n| n as u64);
        let by_cards = demand.cards.iter().map(|request| {
            let on_each = self.cards.iter().map(|card| {
                let portion = request.share.on(card.card_mib);
                let by_milli = times(card.free.milli.into(), portion.milli.into());
                by_milli.min(times(card.free.memory_mib.into(), portion.memory_mib.into()))
            });
            let (cards, shares) = on_each.fold((0, 0_u64), |(cards, shares), n| {
                (cards + u32::from(n > 0), shares.saturating_add(n))
            });
            if cards < request.count { 0 } else { shares / u64::from(request.count) }
        });
        let by_others =
            demand.others.iter().map(|&(resource, each)| times(self.other(resource), each));
        let by_pods = self.pods.map(|pods| pods as u64);
        let by_basics = times(self.cpu, demand.cpu).min(times(self.memory, demand.memory));
        by_cards.chain(by_others).chain(by_pods).fold(by_basics, u64::min)
    }
}

/// What a pod requests, without the container names that would only set equal pods apart. Of
/// claims it has only the whole cards that they are sure to take, so such a pod may yet not fit.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Demand {
    pub cpu: i64,
    pub memory: i64,
    pub others: SmallVec<[(u32, i64); 2]>,
    pub cards: SmallVec<[CardRequest; 1]>,
    pub constraints: Arc<Constraints>,
    pub has_claims: bool,
    pub is_movable: bool,
}

impl Demand {
    pub fn of(shape: &Shape, resources: &ResourceNames) -> Self {
        let unnamed = |request: &CardRequest| CardRequest { container: String::new(), ..*request };
        let count = shape.claims.as_ref().map_or(0, |claims| claims.least_whole_cards());
        let claimed = (count > 0).then(|| CardRequest {
            container: String::new(),
            role: ContainerRole::Main,
            count,
            share: Default::default(),
        });
        let cards = shape.cards.iter().map(unnamed).chain(claimed).collect();
        let has_claims = shape.claims.is_some();
        let constraints = shape.constraints.clone();
        let mut demand = Self {
            cpu: 0,
            memory: 0,
            others: SmallVec::new(),
            cards,
            constraints,
            has_claims,
            is_movable: shape.preemption.is_movable,
        };
        for (name, amount) in shape.resources.iter() {
            match name {
                names::CPU => demand.cpu = clamp_to_i64(amount),
                names::MEMORY => demand.memory = clamp_to_i64(amount),
                names::PODS => {}
                _ if shape.claims.as_ref().is_some_and(|claims| claims.serves(name)) => {}
                _ => demand
                    .others
                    .push((resources.find(name).unwrap_or(NOT_OFFERED), clamp_to_i64(amount))),
            }
        }
        demand
    }

    pub fn has_init_cards(&self) -> bool {
        self.cards.iter().any(|request| request.role == ContainerRole::Init)
    }
}
