//! What is on its way between the simulated processes, and what they all share.

use std::collections::BTreeMap;

use berth_model::batch::{Batch, Plan, GroupResult};
use berth_model::run::RunId;
use berth_model::time::Timestamp;
use rand::RngExt;
use rand_chacha::ChaCha8Rng;

use super::ledger::{Ending, Ledger, Transaction};

#[derive(Clone)]
pub struct Request {
    pub leader: usize,
    pub id: u64,
    pub epoch: i64,
    pub batch: Batch,
}

#[derive(Clone)]
pub enum Answer {
    /// With its transaction, if that only placed pods.
    Verdicts(Vec<GroupResult>, Option<Transaction>),
    Deposed,
    Failed,
}

#[derive(Clone)]
pub enum Message {
    /// To whichever allocator takes it.
    Request(Request),
    Answer {
        leader: usize,
        id: u64,
        answer: Answer,
    },
    News,
    RunEnded {
        node: usize,
        run: RunId,
        ending: Ending,
    },
    /// It goes through even if its sender has given up on it, or has died.
    Commit {
        id: u64,
        epoch: i64,
        plan: Plan,
    },
}

pub struct Surroundings {
    /// The processes' own time, which never jumps. The ledger's clock does.
    pub now: Millis,
    pub random: ChaCha8Rng,
    pub ledger: Ledger,
    pub ledger_is_back: Millis,
    /// How likely each thing is to go wrong.
    pub ill_luck: f64,
    /// By time of arrival.
    pub in_flight: BTreeMap<(Millis, u64), Message>,
    pub last_id: u64,
}

impl Surroundings {
    pub fn is_unlucky(&mut self) -> bool {
        self.random.random_bool(self.ill_luck)
    }

    pub fn ledger_is_up(&self) -> bool {
        self.ledger_is_back <= self.now
    }

    pub fn new_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    /// When a process that goes straight on takes its next step.
    pub fn shortly(&mut self) -> Millis {
        self.now + self.random.random_range(1..30)
    }

    /// It arrives once, though it may be late.
    pub fn deliver(&mut self, message: Message) {
        let lateness = if self.is_unlucky() { self.random.random_range(0..8000) } else { 0 };
        let key = (self.shortly() + lateness, self.new_id());
        self.in_flight.insert(key, message);
    }

    /// It may also be lost, or repeated.
    pub fn send(&mut self, message: Message) {
        if self.is_unlucky() {
            self.deliver(message.clone());
        }
        if !self.is_unlucky() {
            self.deliver(message);
        }
    }
}
