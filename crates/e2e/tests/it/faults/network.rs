//! What is in flight between the simulated processes, and what they all share.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use berth_model::batch::{Batch, GroupResult, Plan};
use berth_model::run::{RunEvent, RunId};
use berth_model::time::Timestamp;
use rand::RngExt;
use rand_chacha::ChaCha8Rng;

use super::ledger::{Ledger, Transaction};

#[derive(Clone)]
pub struct Request {
    pub leader: usize,
    pub id: u64,
    pub epoch: i64,
    pub batch: Batch,
}

#[derive(Clone)]
pub enum Response {
    /// With the batch's transaction, if that only placed pods.
    Results(Vec<GroupResult>, Option<Transaction>),
    Deposed,
    Failed,
}

#[derive(Clone)]
pub enum Message {
    /// Goes to any one allocator.
    Request(Request),
    Response {
        leader: usize,
        id: u64,
        response: Response,
    },
    /// The ledger has changed.
    Notification,
    Report {
        node: usize,
        run: RunId,
        event: RunEvent,
    },
    /// Goes through even if the allocator has given up waiting, or has died.
    Commit {
        id: u64,
        epoch: i64,
        plan: Plan,
        planned_at: Timestamp,
    },
}

pub struct Environment {
    /// The processes' time, which never jumps. The ledger's clock does.
    pub now: Timestamp,
    pub random: ChaCha8Rng,
    pub ledger: Ledger,
    pub ledger_down_until: Timestamp,
    /// The chance that any one message or step goes wrong.
    pub fault_rate: f64,
    /// By time of arrival.
    pub in_flight: BTreeMap<(Timestamp, u64), Message>,
    pub last_id: u64,
}

impl Environment {
    pub fn draw_fault(&mut self) -> bool {
        self.random.random_bool(self.fault_rate)
    }

    pub fn draw_millis(&mut self, range: Range<u64>) -> Duration {
        Duration::from_millis(self.random.random_range(range))
    }

    pub fn is_ledger_up(&self) -> bool {
        self.ledger_down_until <= self.now
    }

    pub fn new_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    /// When a process that does not wait takes its next step.
    pub fn soon(&mut self) -> Timestamp {
        self.now + self.draw_millis(1..30)
    }

    /// The message arrives exactly once, but may be late.
    pub fn send_once(&mut self, message: Message) {
        let delay = if self.draw_fault() { self.draw_millis(0..8000) } else { Duration::ZERO };
        let key = (self.soon() + delay, self.new_id());
        self.in_flight.insert(key, message);
    }

    /// The message may be late, lost or repeated.
    pub fn send(&mut self, message: Message) {
        if self.draw_fault() {
            self.send_once(message.clone());
        }
        self.send_at_most_once(message);
    }

    /// The message may be late or lost.
    pub fn send_at_most_once(&mut self, message: Message) {
        if !self.draw_fault() {
            self.send_once(message);
        }
    }
}
