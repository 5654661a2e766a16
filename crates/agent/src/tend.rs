//! The agent's task for one run: it passes orders to the supervisor, and output and status back.

use std::future::pending;
use std::sync::Arc;
use std::time::{Duration, Instant};

use backon::Retryable;
use berth_model::pod::Outcome;
use berth_model::run::{ContainerState, RunId, RunEvent, RunStatus, sanitize};
use berth_runtime::Process;
use inotify::WatchMask;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::link::{LinkError, pauses};
use crate::node::{Agent, Phase, Run, Work};
use crate::store::{self, Controls, Record, RunDir, Stop};
use crate::supervisor::{self, AWAITING_PLUGINS, WAKE};
use crate::{admit, output};

const LOOK_EVERY: Duration = Duration::from_secs(1);
/// Between two sendings of a pod's output, unless more is waiting than one takes.
const OUTPUT_PAUSE: Duration = Duration::from_millis(50);
/// Between those of all pods, which keeps the node well within the gateway's usual rate of calls.
const OUTPUT_TURN: Duration = Duration::from_millis(15);
/// A state that lasts less than this is not worth a write.
const STATUS_PAUSE: Duration = Duration::from_millis(50);
/// For news that the orders do not yet reflect. Shorter than the pause in placement after a restore.
const REPEAT_AFTER: Duration = Duration::from_secs(2);
const MANIFEST_BYTES_MAX: usize = 512 << 10;

impl Work {
    fn leaves_out(&self, id: RunId) -> bool {
        self.orders.as_ref().is_some_and(|orders| orders.of(id).is_none())
    }

    fn controls(&self, id: RunId) -> Option<&berth_model::run::RunControls> {
        Some(&self.orders.as_ref()?.of(id)?.controls)
    }
}

/// With no `supervisor`, the run has yet to be started.
pub async fn tend(agent: Arc<Agent>, run: Run, supervisor: Option<Process>) {
    let (id, mut work) = (run.dir.id, agent.work.subscribe());
    let called_off =
        |work: &Work| work.leaves_out(id) || work.controls(id).is_some_and(|own| own.should_stop);
    let started = match (supervisor, &run.order) {
        (None, Some(order)) => tokio::select! {
            biased;
            () = async { drop(work.wait_for(called_off).await) } => {
                Err(RunEvent::Status(RunStatus { outcome: Some(Outcome::Failed), was_stopped: true, ..RunStatus::default() }))
            }
            started = admit::start(&agent, &run.dir, order) => started,
        },
        (supervisor, _) => Ok(supervisor.unwrap_or(Process(String::new()))),
    };
    let last = match started {
        Ok(supervisor) => Tender::new(&agent, &run, supervisor).until_it_ends().await,
        Err(news) => news,
    };
    tracing::debug!(run = %id, "{last:?}");

    // In one step, so that the ledger hears of this end before it hears that another has its devices.
    agent.manager.release(id);
    agent.change_run(id, |run| run.phase = Phase::Over);
    agent.reporter.tell(id, last.clone()).await;
    run.dir.remove();
    // A restore may undo what the ledger has heard.
    while timeout(REPEAT_AFTER, work.wait_for(|work| work.leaves_out(id))).await.is_err() {
        agent.reporter.tell(id, last.clone()).await;
    }
    agent.work.send_modify(|work| drop(work.runs.remove(&id)));
}

struct Tender<'a> {
    agent: &'a Agent,
    run: &'a Run,
    dir: &'a RunDir,
    supervisor: Process,
    controls: watch::Sender<Controls>,
    /// Marked at every look, whether or not it has changed.
    status: watch::Sender<RunStatus>,
}

impl<'a> Tender<'a> {
    fn new(agent: &'a Agent, run: &'a Run, supervisor: Process) -> Self {
        let mut watches = agent.watches.get().cloned();
        let _ = store::create(&run.dir.path);
        let watch = watches
            .as_mut()
            .and_then(|own| own.add(&run.dir.path, WatchMask::MODIFY | WatchMask::MOVED_TO).ok());
        agent.change_run(run.dir.id, |run| run.watch = watch);
        let controls = watch::Sender::new(store::read(&run.dir.path).unwrap_or_default());
        Self { agent, run, dir: &run.dir, supervisor, controls, status: watch::Sender::default() }
    }

    async fn until_it_ends(&self) -> RunEvent {
        let has_ended = watch::Sender::new(false);
        let following = async {
            let chores = async {
                tokio::join!(
                    self.send_controls(),
                    self.send_status(),
                    self.clear_starts(),
                    self.stop_if_stale()
                )
            };
            let last = tokio::select! {
                last = self.follow() => last,
                _ = chores => pending().await,
            };
            has_ended.send_replace(true);
            last
        };
        tokio::join!(following, self.send_output(has_ended.subscribe())).0
    }

    async fn follow(&self) -> RunEvent {
        loop {
            // In this order, or a supervisor that ends in between would seem to have died.
            let (is_alive, record) =
                (self.supervisor.is_running(), store::read::<Record>(&self.dir.path));
            let has_begun = record.is_some();
            let mut status =
                record.map_or_else(|| self.status.borrow().clone(), |record| record.status);
            if status.outcome == Some(Outcome::Failed)
                && self.run.order.as_ref().is_some_and(|own| !own.cards.is_empty())
            {
                // If its card has failed, the ledger must hear of that first, and requeue it.
                self.agent.gpus.survey_now().await;
            }
            if status.outcome.is_some() {
                return RunEvent::Status(status);
            }
            if !is_alive {
                supervisor::clean_up(self.dir, &self.agent.settings.docker_socket).await;
                if !has_begun {
                    let error = anyhow::anyhow!("a pod's supervisor ended before it had begun");
                    self.agent.readiness.note_failure(&error);
                }
                self.agent.readiness.check(false);
                return RunEvent::Returned(
                    "its processes were lost, as when a machine restarts".into(),
                );
            }
            status.overrun =
                self.agent.work.borrow().runs.get(&self.dir.id).and_then(|run| run.overrun.clone());
            self.heed_orders(status.overrun.as_ref());
            self.status.send_replace(status);
            let _ = timeout(LOOK_EVERY, self.run.stir.notified()).await;
            // A pod that prints without pause must not keep the agent to itself.
            sleep(Duration::from_millis(1)).await;
        }
    }

    fn heed_orders(&self, overrun: Option<&String>) {
        let controls = self.agent.work.borrow().controls(self.dir.id).cloned();
        let (is_ordered, controls) = (controls.is_some(), controls.unwrap_or_default());
        let overrun = overrun.filter(|_| self.agent.settings.stop_overruns);
        let stop = controls
            .should_stop
            .then_some(Stop::Asked)
            .or(overrun.map(|why| Stop::Failed("GpuMemoryOverrun".into(), why.clone())));
        self.controls.send_if_modified(|controls| {
            let before = controls.clone();
            controls.stop = controls.stop.take().or(stop);
            controls.interrupts = controls.interrupts.max(controls.interrupts);
            if is_ordered {
                let was_confined =
                    self.run.order.as_ref().is_none_or(|own| !own.controls.cores.is_empty());
                let differs = was_confined || controls.cores.is_some() || !controls.cores.is_empty();
                (controls.cores, controls.resize) =
                    (differs.then_some(controls.cores), controls.resize);
            }
            *controls != before
        });
    }

    async fn send_controls(&self) {
        let mut changes = self.controls.subscribe();
        changes.mark_changed();
        while changes.changed().await.is_ok() {
            let controls = changes.borrow_and_update().clone();
            // On a full disk, a pod can still be stopped.
            let is_written =
                controls == Controls::default() || store::write(&self.dir.path, &controls).is_ok();
            let _ = self.supervisor.signal(if is_written || controls.stop.is_none() {
                WAKE
            } else {
                rustix::process::Signal::TERM
            });
        }
    }

    async fn send_status(&self) {
        let (mut looks, mut sent) = (self.status.subscribe(), RunStatus::default());
        while looks.wait_for(|status| *status != sent).await.is_ok() {
            sleep(STATUS_PAUSE).await;
            sent = looks.borrow().clone();
            self.agent.reporter.tell(self.dir.id, RunEvent::Status(sent.clone())).await;
        }
    }

    async fn clear_starts(&self) {
        let mut looks = self.status.subscribe();
        while looks.changed().await.is_ok() {
            let containers = looks.borrow_and_update().containers.clone();
            for own in containers
                .into_iter()
                .filter(|own| own.state == ContainerState::Waiting(AWAITING_PLUGINS.into()))
            {
                let is_known = self.agent.manager.holders().contains_key(&self.dir.id);
                if !is_known || self.controls.borrow().cleared.get(&own.name) > Some(&own.restarts)
                {
                    continue;
                }
                let cleared = self.agent.manager.pre_start(self.dir.id, &own.name).await;
                self.controls.send_modify(|controls| match cleared {
                    Ok(()) => drop(controls.cleared.insert(own.name, own.restarts + 1)),
                    Err(why) => {
                        _ = controls.stop.get_or_insert(Stop::Failed(
                            "PreStartContainerError".into(),
                            sanitize(&why),
                        ))
                    }
                });
            }
        }
    }

    /// The ledger decides: a run that it has never heard of is recorded, not stopped.
    async fn stop_if_stale(&self) {
        let (id, mut work) = (self.dir.id, self.agent.work.subscribe());
        loop {
            let order = work
                .wait_for(|work| work.leaves_out(id))
                .await
                .ok()
                .and_then(|work| work.runs.get(&id)?.order.clone());
            let pod = order
                .map(|order| order.pod.clone())
                .filter(|pod| pod.to_string().len() < MANIFEST_BYTES_MAX);
            if !self.agent.reporter.tell(id, RunEvent::Unlisted(pod)).await {
                tracing::info!(run = %id, "stopping a stale copy");
                return self.controls.send_modify(|controls| controls.stop = Some(Stop::Stale));
            }
            let booked = self
                .agent
                .manager
                .holders()
                .remove(&id)
                .map(|holder| holder.allocations)
                .unwrap_or_default();
            let status = self.status.borrow().clone();
            tokio::join!(
                self.agent.reporter.tell(id, RunEvent::Booked(booked)),
                self.agent.reporter.tell(id, RunEvent::Status(status))
            );
            sleep(REPEAT_AFTER).await;
        }
    }

    /// Returns once the run has ended and all of it is sent.
    async fn send_output(&self, mut has_ended: watch::Receiver<bool>) {
        const LARGE_BYTES: usize = 256 << 10;
        let (id, mut looks, mut offset) = (self.dir.id, self.status.subscribe(), 0);
        loop {
            let (is_last, began) = (*has_ended.borrow_and_update(), Instant::now());
            looks.mark_unchanged();
            let Some((start, lines)) = output::next_piece(&self.dir.path, offset) else {
                if is_last {
                    return;
                }
                tokio::select! {
                    _ = looks.changed() => continue,
                    _ = has_ended.changed() => continue,
                }
            };
            let lines = Arc::new(lines);
            let send = async || {
                let (link, lines) = (self.agent.link.clone(), lines.clone());
                let sent =
                    tokio::task::spawn_blocking(move || link.output(id, start, &lines)).await;
                sent.unwrap_or_else(|error| Err(LinkError::Unreachable(error.to_string())))
            };
            let sent =
                send.retry(pauses()).when(|error| !matches!(error, LinkError::Refused(_))).await;
            offset = sent.unwrap_or(start + lines.len() as u64);
            let pause = async {
                if lines.len() < LARGE_BYTES {
                    sleep(OUTPUT_PAUSE.saturating_sub(began.elapsed())).await;
                }
                let _turn = self.agent.output_turns.lock().await;
                sleep(OUTPUT_TURN).await;
            };
            // The end of a run is reported after its output, and its cards are idle until then.
            tokio::select! {
                () = pause => {}
                _ = has_ended.wait_for(|has_ended| *has_ended) => {}
            }
        }
    }
}
