//! While a run has a supervisor: controls go to the supervisor, and status comes back to the ledger.

use std::future::pending;
use std::time::{Duration, Instant};

use berth_model::pod::Outcome;
use berth_model::run::{ContainerState, RunEvent, RunStatus, StreamTicket};
use berth_model::text::sanitize;
use berth_runtime::Process;
use inotify::WatchMask;
use rustix::process::Signal;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::{RESEND_INTERVAL, output, transfers};
use crate::gpus::is_nvidia;
use crate::node::Node;
use crate::node::state::Run;
use crate::store::{self, Controls, RunDir, Stop, StreamInvitation, SupervisorRecord};
use crate::supervisor::{self, AWAITING_PRE_START, RELOAD_SIGNAL};
use crate::usage_history::UsageHistory;

const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// A status that lasts less than this is not worth a write to the ledger.
const STATUS_DEBOUNCE: Duration = Duration::from_millis(50);
/// How long a program may take to end after its card has failed it.
const CONTAINED_ERROR_WINDOW: Duration = Duration::from_secs(120);
const MANIFEST_BYTES_MAX: usize = 512 << 10;

pub struct SupervisorSync<'a> {
    node: &'a Node,
    run: &'a Run,
    dir: &'a RunDir,
    supervisor: Process,
    /// Otherwise the run was adopted, or only the ledger knows of it, as after a restore.
    is_launched_here: bool,
    began: Instant,
    controls: watch::Sender<Controls>,
    /// Sent at every poll of the supervisor's record, whether or not the status has changed.
    status: watch::Sender<RunStatus>,
}

impl<'a> SupervisorSync<'a> {
    pub fn new(node: &'a Node, run: &'a Run, supervisor: Process, is_launched_here: bool) -> Self {
        let dir = &run.dir;
        let _ = store::create_dir(&dir.path);
        let watch = node.watches.get().and_then(|watches| {
            watches.clone().add(&dir.path, WatchMask::MODIFY | WatchMask::MOVED_TO).ok()
        });
        node.update_run(dir.id, |run| run.watch = watch);
        let controls = watch::Sender::new(store::read(&dir.path).unwrap_or_default());
        Self {
            node,
            run,
            dir,
            supervisor,
            is_launched_here,
            began: Instant::now(),
            controls,
            status: watch::Sender::default(),
        }
    }

    /// Returns the run's last event, once the run has ended and all its output is uploaded.
    pub async fn until_exit(&self) -> RunEvent {
        let has_ended = watch::Sender::new(false);
        let syncing = async {
            let background = async {
                tokio::join!(
                    self.send_controls(),
                    self.send_status(),
                    self.run_pre_starts(),
                    self.stop_if_stale()
                )
            };
            let last_event = tokio::select! {
                last_event = self.poll_record() => last_event,
                _ = background => pending().await,
            };
            has_ended.send_replace(true);
            last_event
        };
        let uploading =
            output::upload(self.node, self.dir, self.status.subscribe(), has_ended.subscribe());
        match tokio::join!(syncing, uploading).0 {
            RunEvent::Status(status) => RunEvent::Status(self.completed(status).await),
            other => other,
        }
    }

    /// Adds what the agent has measured to the supervisor's last status, and delivers the run's result.
    async fn completed(&self, mut status: RunStatus) -> RunStatus {
        let history =
            self.node.state.borrow().runs.get(&self.dir.id).and_then(|run| run.usage.clone());
        if let Some(mut usage) = history.as_ref().map(UsageHistory::usage) {
            // The kernel's figures cover what came and went between two measurements.
            let of_kernel = status.usage.unwrap_or_default();
            usage.peak_memory_mib = usage.peak_memory_mib.max(of_kernel.peak_memory_mib);
            usage.cpu_millis = usage.cpu_millis.max(of_kernel.cpu_millis);
            status.usage = Some(usage);
        }
        if !status.was_stopped
            && let Err(error) = transfers::send_result(self.node, self.dir).await
        {
            status.outcome = Some(Outcome::Failed);
            status.problem =
                Some((supervisor::RESULT_LOST.to_owned(), sanitize(&error.to_string())));
        }
        status
    }

    fn stream_invitations(&self) -> Vec<StreamInvitation> {
        let state = self.node.state.borrow();
        let tickets = state.desired.iter().flat_map(|desired| &desired.streams);
        let invitation = |ticket: &StreamTicket| StreamInvitation {
            server: self.node.server.clone(),
            trust: self.node.settings.trust_for_others(),
            secret: ticket.secret.clone(),
        };
        tickets.filter(|ticket| ticket.run == self.dir.id).map(invitation).collect()
    }

    /// Returns once the run has an outcome, or its supervisor has died.
    async fn poll_record(&self) -> RunEvent {
        loop {
            // Checked before the record is read, or a supervisor that ends between the two would
            // seem to have died.
            let is_alive = self.supervisor.is_running();
            let record = store::read::<SupervisorRecord>(&self.dir.path);
            let has_record = record.is_some();
            let mut status =
                record.map_or_else(|| self.status.borrow().clone(), |record| record.status);
            if status.outcome == Some(Outcome::Failed)
                && let Some(cause) = self.fault_of_card(&status).await
            {
                return RunEvent::Rejected(cause);
            }
            if status.outcome.is_some() {
                return RunEvent::Status(status);
            }
            if !is_alive {
                supervisor::clean_up(self.dir, &self.node.settings.docker_socket).await;
                if self.is_launched_here && !has_record {
                    let error = anyhow::anyhow!("a pod's supervisor ended before it had begun");
                    self.node.readiness.record_failure(&error);
                }
                self.node.readiness.check(false);
                return RunEvent::Rejected(
                    "its processes were lost, as when a machine restarts".into(),
                );
            }
            status.gpu_memory_excess =
                self.node.state.borrow().runs.get(&self.dir.id).and_then(|run| run.overrun.clone());
            self.apply_desired_controls(status.gpu_memory_excess.as_ref());
            self.status.send_replace(status);
            let _ = timeout(POLL_INTERVAL, self.run.changed.notified()).await;
            // A pod that prints without pause must not starve the agent's other tasks.
            sleep(Duration::from_millis(1)).await;
        }
    }

    /// For a run that has failed, the error of a sound card that ended it. If instead a card has
    /// failed, the sample makes sure that the ledger learns of the card first, and requeues the pod.
    async fn fault_of_card(&self, status: &RunStatus) -> Option<String> {
        let allocations = self.node.devices.pods().remove(&self.dir.id)?.allocations;
        let of_nvidia = allocations.into_iter().filter(|devices| is_nvidia(&devices.resource));
        let ids: Vec<String> = of_nvidia.flat_map(|devices| devices.ids).collect();
        if ids.is_empty() {
            return None;
        }
        self.node.gpus.sample_now().await;
        let sample = self.node.gpus.latest();
        let is_recent = |at: &Instant| *at > self.began && at.elapsed() < CONTAINED_ERROR_WINDOW;
        let card = ids.iter().find(|id| sample.contained_errors.get(*id).is_some_and(is_recent))?;
        let has_ended_by_itself = !status.was_stopped && status.problem.is_none();
        has_ended_by_itself
            .then(|| format!("card {card} ended it for a contained ECC error (Xid 94)"))
    }

    fn apply_desired_controls(&self, overrun: Option<&String>) {
        let desired = self.node.state.borrow().controls(self.dir.id).cloned();
        let is_listed = desired.is_some();
        let desired = desired.unwrap_or_default();
        let stop = if desired.should_stop {
            Some(Stop::Requested)
        } else {
            let overrun = overrun.filter(|_| self.node.settings.stop_overruns);
            overrun.map(|why| Stop::Failed(Stop::GPU_MEMORY_OVERRUN.into(), why.clone()))
        };
        self.controls.send_if_modified(|controls| {
            let before = controls.clone();
            controls.stop = controls.stop.take().or(stop);
            controls.interrupts = controls.interrupts.max(desired.interrupts);
            controls.is_evicted |= desired.is_evicted;
            controls.streams = self.stream_invitations();
            if is_listed {
                let had_cpuset_at_start =
                    self.run.desired.as_ref().is_none_or(|first| !first.controls.cores.is_empty());
                let overrides_cores =
                    had_cpuset_at_start || controls.cores.is_some() || !desired.cores.is_empty();
                controls.cores = overrides_cores.then_some(desired.cores);
                controls.resize = desired.resize;
            }
            *controls != before
        });
    }

    async fn send_controls(&self) {
        let mut changes = self.controls.subscribe();
        changes.mark_changed();
        while changes.changed().await.is_ok() {
            let controls = changes.borrow_and_update().clone();
            let is_written =
                controls == Controls::default() || store::write(&self.dir.path, &controls).is_ok();
            // On a full disk, SIGTERM can still stop a pod.
            let signal =
                if is_written || controls.stop.is_none() { RELOAD_SIGNAL } else { Signal::TERM };
            let _ = self.supervisor.signal(signal);
            if !is_written {
                sleep(POLL_INTERVAL).await;
                changes.mark_changed();
            }
        }
    }

    async fn send_status(&self) {
        let mut statuses = self.status.subscribe();
        let mut last_sent = RunStatus::default();
        while statuses.wait_for(|status| *status != last_sent).await.is_ok() {
            sleep(STATUS_DEBOUNCE).await;
            last_sent = statuses.borrow().clone();
            self.node.reporter.send(self.dir.id, RunEvent::Status(last_sent.clone())).await;
        }
    }

    /// Calls the device plugins' `PreStartContainer` for each container that waits for the call.
    async fn run_pre_starts(&self) {
        let mut statuses = self.status.subscribe();
        while statuses.changed().await.is_ok() {
            let containers = statuses.borrow_and_update().containers.clone();
            for container in containers {
                if container.state != ContainerState::Waiting(AWAITING_PRE_START.into()) {
                    continue;
                }
                let are_devices_known = self.node.devices.pods().contains_key(&self.dir.id);
                let is_done = self.controls.borrow().pre_starts.get(&container.name)
                    > Some(&container.restarts);
                if !are_devices_known || is_done {
                    continue;
                }
                let result = self.node.devices.pre_start(self.dir.id, &container.name).await;
                self.controls.send_modify(|controls| match result {
                    Ok(()) => {
                        controls.pre_starts.insert(container.name, container.restarts + 1);
                    }
                    Err(why) => {
                        let stop = Stop::Failed("PreStartContainerError".into(), sanitize(&why));
                        controls.stop.get_or_insert(stop);
                    }
                });
            }
        }
    }

    /// Asks the ledger about a run that the desired state omits. The ledger records a run that it
    /// has never seen, and has any other stopped.
    async fn stop_if_stale(&self) {
        let id = self.dir.id;
        let reporter = &self.node.reporter;
        let mut states = self.node.state.subscribe();
        loop {
            let desired = states
                .wait_for(|state| state.is_unlisted(id))
                .await
                .ok()
                .and_then(|state| state.runs.get(&id)?.desired.clone());
            let pod = desired
                .map(|desired| desired.pod.clone())
                .filter(|pod| pod.to_string().len() < MANIFEST_BYTES_MAX);
            if !reporter.send(id, RunEvent::Unlisted(pod)).await {
                tracing::info!(run = %id, "stopping a stale copy");
                return self.controls.send_modify(|controls| controls.stop = Some(Stop::Stale));
            }
            let allocations =
                self.node.devices.pods().remove(&id).map(|pod| pod.allocations).unwrap_or_default();
            let status = self.status.borrow().clone();
            tokio::join!(
                reporter.send(id, RunEvent::DevicesAllocated(allocations)),
                reporter.send(id, RunEvent::Status(status))
            );
            sleep(RESEND_INTERVAL).await;
        }
    }
}
