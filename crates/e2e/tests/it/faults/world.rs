//! Takes one step of one process at a time, strikes with faults for a while, and checks.

use std::collections::BTreeMap;

use berth_model::time::Timestamp;
use rand::seq::{IndexedRandom, IteratorRandom};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::agent::Agent;
use super::allocator::Allocator;
use super::invariants::{Checker, Verdict, ensure, running_pods_have_their_room, work_left};
use super::leader::Leader;
use super::ledger::Ledger;
use super::network::{Message, Surroundings};
use super::workload::{LAST_ARRIVAL, Workload, queues};

const FAULTS_END: Millis = LAST_ARRIVAL + 20_000;
/// Twice what the work would take if its groups ran one after another.
const GIVE_UP: Millis = FAULTS_END + 500_000;
const CLOCK_AT_START: Millis = 1_800_000_000_000;
const LEADERS: usize = 2;
const ALLOCATORS: usize = 3;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Actor {
    Leader(usize),
    Allocator(usize),
    Agent(usize),
    /// Who submits that group.
    User(usize),
    Housekeeper,
    Saboteur,
}

#[derive(Default)]
struct Schedule {
    due: Millis,
    paused_until: Millis,
}

pub struct World {
    around: Surroundings,
    workload: Workload,
    leaders: [Leader; LEADERS],
    allocators: [Allocator; ALLOCATORS],
    agents: Vec<Agent>,
    schedules: BTreeMap<Actor, Schedule>,
    /// The ledger's clock, less the processes' time.
    skew: Millis,
}

impl World {
    pub fn new(seed: u64, mut ledger: Ledger) -> Self {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        let workload = Workload::new(&mut random);
        (0..workload.nodes).for_each(|node| ledger.join(node));
        ledger.apply(&queues());
        let servers = (0..LEADERS).map(Actor::Leader).chain((0..ALLOCATORS).map(Actor::Allocator));
        let actors = servers.chain((0..workload.nodes).map(Actor::Agent));
        let from_the_start =
            actors.chain([Actor::Housekeeper, Actor::Saboteur]).map(|actor| (actor, 0));
        let users =
            workload.groups.iter().enumerate().map(|(at, own)| (Actor::User(at), own.arrives));
        let schedule = |(actor, due)| (actor, Schedule { due, paused_until: 0 });
        Self {
            around: Surroundings {
                now: 0,
                ill_luck: *[0.02, 0.1, 0.2].choose(&mut random).unwrap(),
                random,
                ledger,
                ledger_is_back: 0,
                in_flight: BTreeMap::new(),
                last_id: 0,
            },
            schedules: from_the_start.chain(users).map(schedule).collect(),
            agents: (0..workload.nodes).map(|_| Agent::default()).collect(),
            workload,
            leaders: Default::default(),
            allocators: Default::default(),
            skew: CLOCK_AT_START,
        }
    }

    /// Gives the ledger's history, or the first thing that was wrong.
    pub fn run(mut self) -> Result<Vec<String>, String> {
        let mut checker = Checker::default();
        loop {
            let written = self.around.ledger.model.journal.len();
            self.step()?;
            let (model, now) = (&self.around.ledger.model, self.around.now);
            checker.check(&self.workload, model)?;
            running_pods_have_their_room(model, &self.agents, now)?;
            if model.journal.len() > written {
                self.around.send(Message::News);
            } else if !self.schedules.contains_key(&Actor::Saboteur) && model.claims.is_empty() {
                let left = work_left(&self.workload, model);
                if left.is_empty() && self.around.in_flight.is_empty() {
                    self.around.ledger.assert_audit_is_clean();
                    return Ok(self.around.ledger.history);
                }
            }
            let left = || work_left(&self.workload, &self.around.ledger.model);
            ensure(now < GIVE_UP, || format!("work is left for ever: {:?}", left()))?;
        }
    }

    fn step(&mut self) -> Verdict {
        let times =
            self.schedules.iter().map(|(actor, own)| (own.due.max(own.paused_until), *actor));
        let (due, actor) = times.min().unwrap();
        let message = self.around.in_flight.first_entry().filter(|first| first.key().0 <= due);
        let message = message.map(|first| first.remove_entry());
        self.around.now = message.as_ref().map_or(due, |((at, _), _)| *at);
        self.around.ledger.model.clock = self.around.now + self.skew;
        if let Some((_, message)) = message {
            return self.take(message);
        }
        match self.act(actor) {
            Some(due) => self.schedules.get_mut(&actor).unwrap().due = due,
            None => drop(self.schedules.remove(&actor)),
        }
        Ok(())
    }

    /// Gives the time of its next step, if it has one.
    fn act(&mut self, actor: Actor) -> Option<Millis> {
        let around = &mut self.around;
        match actor {
            Actor::Saboteur => self.strike(),
            _ if !around.ledger_is_up() => {
                Some(around.ledger_is_back + around.random.random_range(0..300))
            }
            Actor::Leader(number) => Some(self.leaders[number].step(number, around)),
            Actor::Allocator(number) => Some(self.allocators[number].step(around)),
            Actor::Agent(node) => Some(self.agents[node].step(node, &self.workload, around)),
            Actor::User(group) => {
                around.ledger.apply(&self.workload.groups[group].objects);
                None
            }
            Actor::Housekeeper => {
                let model = &around.ledger.model;
                let is_due = |at: Millis| at <= model.clock;
                if model.claims.values().any(|row| row.claim.frees().is_some_and(is_due)) {
                    around.ledger.complete_due_pods();
                }
                Some(around.now + 1000)
            }
        }
    }

    fn wake(&mut self, actor: Actor) {
        let schedule = self.schedules.get_mut(&actor).unwrap();
        schedule.due = schedule.due.min(self.around.now);
    }

    fn take(&mut self, message: Message) -> Verdict {
        match message {
            Message::Request(request) => {
                let number = self.around.random.random_range(0..ALLOCATORS);
                self.allocators[number].inbox.push_back(request);
                self.wake(Actor::Allocator(number));
            }
            Message::Answer { leader, id, answer } => {
                self.leaders[leader].hear_answer(id, answer);
                self.wake(Actor::Leader(leader));
            }
            Message::News => (0..LEADERS).for_each(|number| {
                self.leaders[number].hear_news();
                self.wake(Actor::Leader(number));
            }),
            _ if !self.around.ledger_is_up() => {}
            Message::RunEnded { node, run, ending } => {
                self.around.ledger.end_run(node, run, ending)
            }
            Message::Commit { id, epoch, plan } => {
                let outcome = self.around.ledger.commit(epoch, &plan);
                let has_written = outcome.as_ref().is_some_and(|own| own.transaction.is_some());
                ensure(!has_written || epoch == self.around.ledger.model.epoch, || {
                    format!("an order of term {epoch} was carried out in a later one")
                })?;
                let is_heard = !self.around.is_unlucky();
                let hears = |own: &mut Allocator| is_heard && own.hear_of_commit(id, &outcome);
                let sender = self.allocators.iter_mut().position(hears);
                sender.into_iter().for_each(|number| self.wake(Actor::Allocator(number)));
            }
        }
        Ok(())
    }

    /// Gives the time of the next fault, until they end.
    fn strike(&mut self) -> Option<Millis> {
        let (now, around) = (self.around.now, &mut self.around);
        if now >= FAULTS_END {
            around.ill_luck = 0.0;
            return None;
        }
        let is_server = |actor: &Actor| *actor < Actor::User(0);
        let victim = self.schedules.keys().copied().filter(is_server).choose(&mut around.random)?;
        let lasts = around.random.random_range(0..6000);
        match around.random.random_range(0..20) {
            0..6 => self.schedules.get_mut(&victim)?.paused_until = now + lasts,
            _ if !around.ledger_is_up() => {}
            6..14 => match victim {
                Actor::Leader(number) => self.leaders[number] = Leader::default(),
                Actor::Allocator(number) => self.allocators[number] = Allocator::default(),
                Actor::Agent(node) => around.ledger.join(node),
                _ => unreachable!("only servers are struck"),
            },
            14 => {
                around.ledger_is_back = now + lasts / 2;
                around.ledger.restarts += 1;
            }
            15 => self.skew += 2 * lasts,
            16 => self.skew -= lasts,
            _ => {
                let pod = around.ledger.model.pods.keys().copied().choose(&mut around.random);
                pod.into_iter().for_each(|pod| around.ledger.delete(pod));
            }
        }
        Some(now + around.random.random_range(0..2000))
    }
}
