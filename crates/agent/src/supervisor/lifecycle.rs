//! When each container starts, starts again and is stopped, and what the pod's outcome is.

use std::future::pending;
use std::time::{Duration, Instant};

use berth_model::cards::ContainerRole;
use berth_model::pod::Outcome;
use berth_model::run::{ContainerState, ContainerStatus, Exit};
use rustix::process::Signal;
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};

use super::{AWAITING_PRE_START, State, Supervisor, start_error};
use crate::run_spec::RestartPolicy;
use crate::store::Stop;

const BACKOFF_MIN: Duration = Duration::from_secs(1);
const BACKOFF_MAX: Duration = Duration::from_secs(300);
const URGENT_GRACE_MAX: Duration = Duration::from_secs(5);
/// Sidecars are stopped last, and get this long even if the other containers have used up the grace period.
const SIDECAR_GRACE_MIN: Duration = Duration::from_secs(2);

fn has_succeeded(container: &ContainerStatus) -> bool {
    container.state == ContainerState::Ended
        && container.exit.as_ref().is_some_and(|exit| exit.code == 0)
}

impl State {
    fn containers(&self) -> &[ContainerStatus] {
        &self.record.status.containers
    }

    fn may_start(&self, index: usize) -> bool {
        self.containers()[..index].iter().all(|earlier| match earlier.role {
            ContainerRole::Init => has_succeeded(earlier),
            ContainerRole::Sidecar => {
                matches!(earlier.state, ContainerState::Running(_)) || earlier.exit.is_some()
            }
            ContainerRole::Main => true,
        })
    }

    fn should_end(&self, index: usize) -> bool {
        let mut all = self.containers().iter();
        let has_ended = |container: &ContainerStatus| container.state == ContainerState::Ended;
        match self.containers()[index].role {
            ContainerRole::Sidecar => all
                .all(|container| container.role == ContainerRole::Sidecar || has_ended(container)),
            _ => {
                self.controls.stop.is_some()
                    || all.any(|container| {
                        container.role == ContainerRole::Init
                            && has_ended(container)
                            && !has_succeeded(container)
                    })
            }
        }
    }
}

impl Supervisor {
    pub(super) async fn wait_until(&self, condition: impl FnMut(&State) -> bool) {
        let _ = self.state.subscribe().wait_for(condition).await;
    }

    /// Waits for `is_ready`. False if the container should end instead.
    async fn wait_unless_ending(&self, index: usize, is_ready: impl Fn(&State) -> bool) -> bool {
        self.wait_until(|state| is_ready(state) || state.should_end(index)).await;
        !self.state.borrow().should_end(index)
    }

    pub(super) async fn run_containers(&self) {
        let deadline = async {
            if let Some(seconds) = self.spec.deadline_seconds {
                sleep(Duration::from_secs(seconds)).await;
                self.stop(Stop::Failed(
                    "DeadlineExceeded".into(),
                    format!("it ran past its activeDeadlineSeconds, {seconds}"),
                ));
            }
            pending().await
        };
        tokio::select! {
            _ = futures_util::future::join_all((0..self.spec.containers.len()).map(|index| self.keep_running(index))) => {}
            () = deadline => {}
        }
    }

    async fn keep_running(&self, index: usize) {
        let container = &self.spec.containers[index];
        let mut backoff = BACKOFF_MIN;
        for start in 0.. {
            if !self.wait_unless_ending(index, |state| state.may_start(index)).await {
                break;
            }
            self.state.send_modify(|state| state.record.status.containers[index].restarts = start);
            if container.needs_pre_start {
                self.set_state(index, ContainerState::Waiting(AWAITING_PRE_START.into()));
                if !self
                    .wait_unless_ending(index, |state| {
                        state.controls.pre_starts.get(&container.name) > Some(&start)
                    })
                    .await
                {
                    break;
                }
            }
            let began = Instant::now();
            let exit = self.run_once(index).await;
            let should_restart = match (container.role, self.spec.restart) {
                (ContainerRole::Sidecar, _) | (ContainerRole::Main, RestartPolicy::Always) => true,
                (_, restart) => exit.code != 0 && restart != RestartPolicy::Never,
            };
            self.state.send_modify(|state| {
                state.record.main_processes.remove(&container.name);
                state.record.status.containers[index].exit = Some(exit);
            });
            if !should_restart || self.state.borrow().should_end(index) {
                break;
            }
            backoff = if began.elapsed() > 2 * BACKOFF_MAX { BACKOFF_MIN } else { backoff };
            self.set_state(index, ContainerState::Waiting("CrashLoopBackOff".into()));
            let _ = timeout(backoff, self.wait_until(|state| state.should_end(index))).await;
            backoff = (2 * backoff).min(BACKOFF_MAX);
        }
        self.set_state(index, ContainerState::Ended);
    }

    async fn run_once(&self, index: usize) -> Exit {
        let (sender, signals) = mpsc::unbounded_channel();
        let running = async {
            match &self.spec.containers[index].image {
                Some(image) => self.run_in_docker(index, image, signals).await,
                None => self.run_as_process(index, signals).await,
            }
        };
        let send = |signal| _ = sender.send(signal);
        tokio::select! {
            exit = running => exit.unwrap_or_else(|error| start_error(&error)),
            (never, ()) = async { tokio::join!(self.forward_interrupts(index, send), self.stop_when_due(index, send)) } => match never {},
        }
    }

    /// An interrupt that came before a pod's first start counts too, or a quick Ctrl-C would be lost.
    async fn forward_interrupts(
        &self,
        index: usize,
        send: impl Fn(Signal),
    ) -> std::convert::Infallible {
        let container = self.state.borrow().containers()[index].clone();
        let mut forwarded =
            if container.restarts == 0 { 0 } else { self.state.borrow().controls.interrupts };
        loop {
            self.wait_until(|state| {
                state.controls.interrupts > forwarded && container.role != ContainerRole::Sidecar
            })
            .await;
            forwarded = self.state.borrow().controls.interrupts;
            send(Signal::INT);
        }
    }

    async fn stop_when_due(&self, index: usize, send: impl Fn(Signal)) {
        self.wait_until(|state| state.controls.stop.is_some() || state.should_end(index)).await;
        let began = Instant::now();
        let grace = Duration::from_secs(self.spec.grace_seconds);
        self.wait_until(|state| state.should_end(index)).await;
        send(Signal::TERM);
        let grace_min = if self.spec.containers[index].role == ContainerRole::Sidecar {
            SIDECAR_GRACE_MIN.min(grace)
        } else {
            Duration::ZERO
        };
        let is_urgent = async {
            self.wait_until(|state| state.controls.stop.as_ref().is_some_and(Stop::is_urgent))
                .await;
            sleep(URGENT_GRACE_MAX).await;
        };
        let _ = timeout(grace.saturating_sub(began.elapsed()).max(grace_min), is_urgent).await;
        send(Signal::KILL);
    }

    /// Sets the pod's outcome from its containers' exits. Sidecars do not count.
    pub(super) fn set_outcome(&self) {
        self.state.send_modify(|State { record, controls, .. }| {
            let status = &mut record.status;
            let mut counted = status
                .containers
                .iter()
                .filter(|container| container.role != ContainerRole::Sidecar);
            let failure = counted
                .find(|container| !has_succeeded(container))
                .map(|container| container.exit.clone());
            let exit = failure.clone().flatten();
            status.problem = match &controls.stop {
                Some(Stop::Failed(reason, message)) => Some((reason.clone(), message.clone())),
                _ => exit
                    .clone()
                    .filter(|exit| !exit.message.is_empty())
                    .map(|exit| (exit.reason, exit.message)),
            };
            let has_failed = failure.is_some() || status.problem.is_some();
            status.outcome = Some(if has_failed { Outcome::Failed } else { Outcome::Succeeded });
            status.exit_code = Some(exit.map_or(has_failed.into(), |exit| exit.code));
            status.was_stopped = matches!(controls.stop, Some(Stop::Requested | Stop::Stale));
            record.scratch = None;
        });
    }
}
