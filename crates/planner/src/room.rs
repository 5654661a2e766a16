//! What a node has free and what a pod needs, in a form that is quick to compare and to hash.

use std::sync::Arc;

use berth_model::card_fit::CardFit;
use berth_model::cards::{CardRequest, FreeCard, ContainerRole};
use berth_model::constraints::Constraints;
use berth_model::shape::Shape;
use berth_model::usage::NodeUsage;
use berth_model::names;
use smallvec::SmallVec;

/// Numbers the resources that nodes offer besides CPU, memory, pods and GPUs.
#[derive(Default)]
pub struct ResourceNames(berth_model::HashMap<String, u32>);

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

fn narrow(amount: i128) -> i64 {
    amount.clamp(0, i64::MAX.into()) as i64
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Room {
    /// False for a node that is over capacity, and so takes nothing.
    pub open: bool,
    pub cpu: i64,
    pub memory: i64,
    /// `None` if there is no cap.
    pub pods: Option<i64>,
    others: SmallVec<[(u32, i64); 2]>,
    pub cards: SmallVec<[FreeCard; 8]>,
}

impl Room {
    /// With the cards in slot order.
    pub fn of(book: &NodeUsage, resources: &mut ResourceNames) -> Self {
        if book.is_overbooked() {
            return Self::default();
        }
        let mut room = Self { open: true, cards: book.free_cards(), ..Self::default() };
        for (name, capacity) in book.capacity.iter() {
            let free = narrow(capacity - book.used.get(name));
            match name {
                names::CPU => room.cpu = free,
                names::MEMORY => room.memory = free,
                names::PODS => room.pods = Some(free),
                _ => room.others.push((resources.number(name), free)),
            }
        }
        room
    }

    /// Forgets which card is which, so that like rooms compare equal.
    pub fn canonical(mut self) -> Self {
        self.cards.sort_unstable();
        self
    }

    fn other(&self, resource: u32) -> i64 {
        self.others.iter().find(|(number, _)| *number == resource).map_or(0, |(_, free)| *free)
    }

    /// Whether everything but the cards is enough.
    pub fn covers(&self, need: &Need) -> bool {
        need.cpu <= self.cpu
            && need.memory <= self.memory
            && self.open
            && self.pods != Some(0)
            && need.others.iter().all(|&(resource, amount)| amount <= self.other(resource))
    }

    pub fn after(&self, need: &Need, fit: &CardFit) -> Self {
        let mut room = Self { cards: fit.left_on(&self.cards), ..self.clone() };
        room.cpu -= need.cpu;
        room.memory -= need.memory;
        room.pods = room.pods.map(|pods| pods - 1);
        for (number, free) in &mut room.others {
            *free -= need.others.iter().find(|(asked, _)| asked == number).map_or(0, |(_, n)| *n);
        }
        room
    }

    /// No more copies than this fit. Exact unless the pod spreads over cards in several ways.
    pub fn copies_at_most(&self, need: &Need) -> u64 {
        if !self.covers(need) {
            return 0;
        }
        let times = |free: i64, each: i64| free.checked_div(each).map_or(u64::MAX, |n| n as u64);
        let by_cards = need.cards.iter().map(|ask| {
            let on_each = self.cards.iter().map(|card| {
                let portion = ask.share.on(card.card_mib);
                let by_milli = times(card.free.milli.into(), portion.milli.into());
                by_milli.min(times(card.free.memory_mib.into(), portion.memory_mib.into()))
            });
            let (cards, shares) = on_each.fold((0, 0_u64), |(cards, shares), n| {
                (cards + u32::from(n > 0), shares.saturating_add(n))
            });
            if cards < ask.count { 0 } else { shares / u64::from(ask.count) }
        });
        let by_others =
            need.others.iter().map(|&(resource, each)| times(self.other(resource), each));
        let by_pods = self.pods.map(|pods| pods as u64);
        let by_basics = times(self.cpu, need.cpu).min(times(self.memory, need.memory));
        by_cards.chain(by_others).chain(by_pods).fold(by_basics, u64::min)
    }
}

/// A shape without its containers' names, which would only tell like pods apart.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Need {
    pub cpu: i64,
    pub memory: i64,
    pub others: SmallVec<[(u32, i64); 2]>,
    pub cards: SmallVec<[CardRequest; 1]>,
    pub constraints: Arc<Constraints>,
}

impl Need {
    pub fn of(shape: &Shape, resources: &ResourceNames) -> Self {
        let unnamed = |ask: &CardRequest| CardRequest { container: String::new(), ..*ask };
        let cards = shape.cards.iter().map(unnamed).collect();
        let constraints = shape.constraints.clone();
        let mut need = Self { cpu: 0, memory: 0, others: SmallVec::new(), cards, constraints };
        for (name, amount) in shape.resources.iter() {
            match name {
                names::CPU => need.cpu = narrow(amount),
                names::MEMORY => need.memory = narrow(amount),
                names::PODS => {}
                _ => {
                    need.others.push((resources.find(name).unwrap_or(NOT_OFFERED), narrow(amount)))
                }
            }
        }
        need
    }

    pub fn has_init_cards(&self) -> bool {
        self.cards.iter().any(|ask| ask.role == ContainerRole::Init)
    }
}
