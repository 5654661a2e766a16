//! Takes one step of one process at a time, injects faults for a while, and checks.

use std::collections::BTreeMap;
use std::time::Duration;

use berth_model::run::RunEvent;
use berth_model::time::Timestamp;
use rand::seq::{IndexedRandom, IteratorRandom};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::agent::Agent;
use super::allocator::Allocator;
use super::invariants::{Check, Checker, StepTimes, check_reservation, ensure};
use super::leader::Leader;
use super::ledger::Ledger;
use super::manifests;
use super::network::{Environment, Message};
use super::workload::{LAST_ARRIVAL_MILLIS, Workload};

const FAULTS_END: Timestamp = Timestamp::from_millis(LAST_ARRIVAL_MILLIS + 20_000);
/// The last partition has healed, and what it left has been stopped.
const RECOVERED: Timestamp = Timestamp::from_millis(FAULTS_END.as_millis() + 35_000);
/// Far longer than the work would take if its groups ran one after another.
const GIVE_UP: Timestamp = Timestamp::from_millis(1_000_000);
const CLOCK_AT_START: Duration = Duration::from_secs(1_800_000_000);
const HEARTBEAT_BATCH_INTERVAL: Duration = Duration::from_millis(500);
const TIMER_INTERVAL: Duration = Duration::from_secs(1);
const LEADERS: usize = 2;
const ALLOCATORS: usize = 3;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Actor {
    Leader(usize),
    Allocator(usize),
    Agent(usize),
    /// Records the agents' heartbeats in batches, which is when leases are checked.
    Gateway,
    /// Submits the group of that number.
    User(usize),
    /// Expires pods and advances Jobs.
    Timer,
    FaultInjector,
}

struct Schedule {
    due: Timestamp,
    paused_until: Timestamp,
}

pub struct World {
    env: Environment,
    workload: Workload,
    checker: Checker,
    leaders: [Leader; LEADERS],
    allocators: [Allocator; ALLOCATORS],
    agents: Vec<Agent>,
    schedules: BTreeMap<Actor, Schedule>,
    /// How far the ledger's clock is ahead of the processes' time.
    clock_offset: Duration,
    /// When the plan was made, if this step has committed a batch.
    planned_at: Option<Timestamp>,
}

impl World {
    pub fn new(seed: u64, mut ledger: Ledger) -> Self {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        let workload = Workload::new(&mut random);
        if std::env::var_os("TRACE").is_some() {
            println!("{workload:?}");
        }
        ledger.set_clock(Timestamp::ZERO + CLOCK_AT_START);
        let agents = Vec::from_iter((0..workload.nodes).map(|node| Agent::new(node, &workload)));
        for (node, agent) in agents.iter().enumerate() {
            ledger.apply(&manifests::of_node(&workload, node));
            ledger.join(node, agent.accounts.clone());
        }
        if workload.has_kubernetes_node {
            ledger.apply(&manifests::of_kubernetes_node());
        }
        ledger.apply(&manifests::of_queues());
        if let Some(reservation) = workload.reservation {
            ledger.apply(&manifests::of_reservation(&workload, reservation, ledger.clock()));
        }

        let from_the_start = (0..LEADERS)
            .map(Actor::Leader)
            .chain((0..ALLOCATORS).map(Actor::Allocator))
            .chain((0..workload.nodes).map(Actor::Agent))
            .chain([Actor::Gateway, Actor::Timer, Actor::FaultInjector])
            .map(|actor| (actor, Duration::ZERO));
        let users =
            workload.groups.iter().map(|group| (Actor::User(group.number), group.arrives_after));
        let schedule = |(actor, delay)| {
            (actor, Schedule { due: Timestamp::ZERO + delay, paused_until: Timestamp::ZERO })
        };
        Self {
            env: Environment {
                now: Timestamp::ZERO,
                fault_rate: *[0.02, 0.1, 0.2].choose(&mut random).unwrap(),
                random,
                ledger,
                ledger_down_until: Timestamp::ZERO,
                in_flight: BTreeMap::new(),
                last_id: 0,
            },
            schedules: from_the_start.chain(users).map(schedule).collect(),
            agents,
            workload,
            checker: Checker::default(),
            leaders: Default::default(),
            allocators: Default::default(),
            clock_offset: CLOCK_AT_START,
            planned_at: None,
        }
    }

    /// Gives the ledger's history, or the first thing that was wrong.
    pub fn run(mut self) -> Result<Vec<String>, String> {
        loop {
            let writes_before = self.env.ledger.writes();
            self.step()?;
            let has_written = self.env.ledger.writes() > writes_before;
            let ledger = &self.env.ledger;
            if has_written {
                let times = StepTimes {
                    planned_at: self.planned_at.unwrap_or(self.env.now),
                    now: self.env.now,
                };
                self.checker.check_write(&self.workload, ledger, &self.agents, times)?;
            }
            self.checker.check_live_runs(ledger.state(), &self.agents, self.env.now)?;
            let work_left = || self.checker.work_left(&self.workload, ledger.state());
            if self.is_idle() && !has_written && work_left().is_empty() {
                ledger.assert_audit_is_clean();
                return Ok(self.env.ledger.history);
            }
            ensure(self.env.now < GIVE_UP, || format!("work is left for ever: {:?}", work_left()))?;
            if has_written {
                self.env.send(Message::Notification);
            }
        }
    }

    fn is_idle(&self) -> bool {
        !self.schedules.contains_key(&Actor::FaultInjector)
            && self.env.in_flight.is_empty()
            && self.agents.iter().all(|agent| agent.runs.is_empty())
    }

    fn step(&mut self) -> Check {
        self.planned_at = None;
        let times = self.schedules.iter();
        let times =
            times.map(|(actor, schedule)| (schedule.due.max(schedule.paused_until), *actor));
        let (due, actor) = times.min().unwrap();
        let message = self.env.in_flight.first_entry().filter(|first| first.key().0 <= due);
        let message = message.map(|first| first.remove_entry());
        self.env.now = message.as_ref().map_or(due, |((at, _), _)| *at);
        self.env.ledger.set_clock(self.env.now + self.clock_offset);
        if let Some((_, message)) = message {
            return self.deliver(message);
        }
        if let Some(due) = self.act(actor)? {
            self.schedules.get_mut(&actor).unwrap().due = due;
        } else {
            self.schedules.remove(&actor);
        }
        Ok(())
    }

    /// Gives the time of the actor's next step, if it has one.
    fn act(&mut self, actor: Actor) -> Result<Option<Timestamp>, String> {
        let env = &mut self.env;
        Ok(match actor {
            Actor::FaultInjector => self.inject_fault(),
            _ if !env.is_ledger_up() => Some(env.ledger_down_until + env.draw_millis(0..300)),
            Actor::Leader(number) => Some(self.leaders[number].step(number, env)),
            Actor::Allocator(number) => Some(self.allocators[number].step(env)),
            Actor::Agent(node) => Some(self.agents[node].step(node, &self.workload, env)),
            Actor::Gateway => {
                let mut nodes = Vec::new();
                for (node, agent) in self.agents.iter_mut().enumerate() {
                    if let Some(sent_at) = agent.unrecorded_heartbeat.take() {
                        agent.last_heartbeat = sent_at;
                        nodes.push(node);
                    }
                }
                env.ledger.renew_leases(&nodes);
                Some(env.now + HEARTBEAT_BATCH_INTERVAL)
            }
            Actor::User(group) => {
                env.ledger
                    .apply(&manifests::of_group(&self.workload, &self.workload.groups[group]));
                None
            }
            Actor::Timer => {
                env.ledger.expire_pods();
                env.ledger.advance_due_jobs();
                self.checker.check_deadlines(&self.workload, &env.ledger)?;
                if env.now >= RECOVERED {
                    let clock = env.ledger.clock().since(Timestamp::ZERO + CLOCK_AT_START);
                    check_reservation(&self.workload, env.ledger.state(), clock)?;
                }
                Some(env.now + TIMER_INTERVAL)
            }
        })
    }

    fn wake(&mut self, actor: Actor) {
        let schedule = self.schedules.get_mut(&actor).unwrap();
        schedule.due = schedule.due.min(self.env.now);
    }

    fn deliver(&mut self, message: Message) -> Check {
        match message {
            Message::Request(request) => {
                let number = self.env.random.random_range(0..ALLOCATORS);
                self.allocators[number].inbox.push_back(request);
                self.wake(Actor::Allocator(number));
            }
            Message::Response { leader, id, response } => {
                self.leaders[leader].receive_response(id, response);
                self.wake(Actor::Leader(leader));
            }
            Message::Notification => {
                for number in 0..LEADERS {
                    self.leaders[number].receive_notification();
                    self.wake(Actor::Leader(number));
                }
            }
            Message::Report { .. } | Message::Commit { .. } if !self.env.is_ledger_up() => {}
            Message::Report { node, run, event } => {
                let is_unlisted = matches!(event, RunEvent::Unlisted(_));
                let should_continue = self.env.ledger.report_run(node, run, event);
                ensure(!should_continue, || format!("run {run} is over, and is told to go on"))?;
                if is_unlisted && !self.env.draw_fault() {
                    self.agents[node].stop(run, &mut self.env);
                }
            }
            Message::Commit { id, epoch, plan, planned_at } => {
                self.planned_at = Some(planned_at);
                let writes_before = self.env.ledger.writes();
                let result = self.env.ledger.commit(epoch, &plan);
                let ledger = &self.env.ledger;
                ensure(ledger.writes() == writes_before || epoch == ledger.epoch(), || {
                    format!("a plan of epoch {epoch} was carried out in a later one")
                })?;
                let receives =
                    |allocator: &mut Allocator| allocator.receive_commit_result(id, &result);
                if !self.env.draw_fault()
                    && let Some(sender) = self.allocators.iter_mut().position(receives)
                {
                    self.wake(Actor::Allocator(sender));
                }
            }
        }
        Ok(())
    }

    fn pause(&mut self, actor: Actor, span: Duration) {
        let schedule = self.schedules.get_mut(&actor).unwrap();
        schedule.paused_until = schedule.paused_until.max(self.env.now + span);
    }

    /// Gives the time of the next fault, until they end.
    fn inject_fault(&mut self) -> Option<Timestamp> {
        let env = &mut self.env;
        if env.now >= FAULTS_END {
            env.fault_rate = 0.0;
            return None;
        }
        let is_process = |actor: &Actor| *actor <= Actor::Gateway;
        let victim = self.schedules.keys().copied().filter(is_process).choose(&mut env.random)?;
        let span = env.draw_millis(0..6000);
        match env.random.random_range(0..21) {
            0..6 => self.pause(victim, span),
            // A partition, which is often long enough for the node to be lost.
            6 => {
                let node = env.random.random_range(0..self.agents.len());
                self.pause(Actor::Agent(node), Duration::from_secs(5) + span * 3);
            }
            _ if !env.is_ledger_up() => {}
            7..15 => self.restart(victim),
            15 => {
                env.ledger_down_until = env.now + span / 2;
                env.ledger.restart();
            }
            16 => self.clock_offset += span * 2,
            17 => self.clock_offset -= span,
            _ => {
                let mut pods = Vec::from_iter(env.ledger.state().pods().map(|pod| pod.uid));
                pods.sort_unstable();
                if let Some(pod) = pods.choose(&mut env.random) {
                    env.ledger.delete(*pod);
                }
            }
        }
        Some(self.env.now + self.env.draw_millis(0..2000))
    }

    fn restart(&mut self, process: Actor) {
        match process {
            Actor::Leader(number) => self.leaders[number] = Leader::default(),
            Actor::Allocator(number) => self.allocators[number] = Allocator::default(),
            Actor::Agent(_) if self.schedules[&process].paused_until > self.env.now => {}
            Actor::Agent(node) => self.env.ledger.join(node, self.agents[node].accounts.clone()),
            Actor::Gateway => {
                for agent in &mut self.agents {
                    agent.unrecorded_heartbeat = None;
                }
            }
            Actor::User(_) | Actor::Timer | Actor::FaultInjector => {
                unreachable!("only Berth's processes are restarted")
            }
        }
    }
}
