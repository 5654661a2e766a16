//! When each container starts, starts again and is stopped, and what the pod's outcome is.

use std::future::pending;
use std::time::{Duration, Instant};

use berth_api::streams::Control;
use berth_model::cards::ContainerRole;
use berth_model::names;
use berth_model::pod::Outcome;
use berth_model::run::{ContainerState, ContainerStatus, Exit};
use rustix::process::Signal;
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};

use super::probes::Unhealthy;
use super::stopping::{signal_first_process, signal_handlers};
use super::{AWAITING_PRE_START, State, Supervisor, exit_of, start_error};
use crate::run_spec::RestartPolicy;
use crate::store::Stop;

const BACKOFF_MIN: Duration = Duration::from_secs(1);
const BACKOFF_MAX: Duration = Duration::from_secs(300);
const URGENT_GRACE_MAX: Duration = Duration::from_secs(5);
/// Sidecars are stopped last, and get this long even if the other containers have used up the grace period.
const SIDECAR_GRACE_MIN: Duration = Duration::from_secs(2);

fn has_succeeded(container: &ContainerStatus) -> bool {
    container.state == ContainerState::Ended && container.exit.as_ref().is_some_and(is_success)
}

/// A container that was stopped as unhealthy has failed, whatever its code.
fn is_success(exit: &Exit) -> bool {
    exit.code == 0 && exit.message.is_empty()
}

impl State {
    fn containers(&self) -> &[ContainerStatus] {
        &self.record.status.containers
    }

    fn may_start(&self, index: usize) -> bool {
        self.containers()[..index].iter().zip(&self.have_started).all(|(earlier, has_started)| {
            match earlier.role {
                ContainerRole::Init => has_succeeded(earlier),
                ContainerRole::Sidecar => *has_started,
                ContainerRole::Main => true,
            }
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
                let limit = Duration::from_secs(seconds);
                // A signal at the very start would come before any handler for it.
                let lead = self.spec.warning_signal.map_or(Duration::ZERO, |signal| {
                    if signal.lead < limit { signal.lead } else { limit / 2 }
                });
                sleep(limit - lead).await;
                self.state.send_modify(|state| {
                    state.is_near_deadline = self.spec.warning_signal.is_some()
                });
                sleep(lead).await;
                self.stop(Stop::Failed(
                    names::DEADLINE_EXCEEDED.into(),
                    format!("it ran past its time limit (activeDeadlineSeconds) of {seconds}s"),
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
                (_, restart) => !is_success(&exit) && restart != RestartPolicy::Never,
            };
            self.state.send_modify(|state| {
                state.record.main_processes.remove(&container.name);
                state.have_started[index] |= !container.checks.delay_start();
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
        let container = &self.spec.containers[index];
        let mut client = self.first_client(index).await;
        if container.console.needs_client && client.is_none() {
            return exit_of(128 + Signal::TERM.as_raw(), false);
        }
        self.set_ready(
            index,
            !container.checks.delay_start() && container.checks.readiness.is_none(),
        );
        let (sender, signals) = mpsc::unbounded_channel();
        let running = async {
            match &container.image {
                Some(image) => self.run_in_docker(index, image, signals, &mut client).await,
                None => self.run_as_process(index, signals, &mut client).await,
            }
        };
        let send = |signal| _ = sender.send(signal);
        let mut unhealthy = None;
        let signalling = async {
            let warning = async {
                self.wait_until(|state| state.is_near_deadline).await;
                self.send_warning(index, send);
            };
            tokio::join!(
                self.forward_interrupts(index, send),
                warning,
                self.stop_when_due(index, send, &mut unhealthy)
            )
        };
        let mut exit = tokio::select! {
            exit = running => exit.unwrap_or_else(|error| start_error(&error)),
            (never, ..) = signalling => match never {},
        };
        if let Some(Unhealthy { reason, message, .. }) = unhealthy {
            exit = Exit { reason: reason.to_owned(), message, ..exit };
        }
        if let Some(client) = client {
            self.dismiss(client, Control::Exit { code: exit.code });
        }
        exit
    }

    /// Gives how long the container has to answer the signal, if it was sent one.
    fn send_warning(&self, index: usize, send: impl Fn(Signal)) -> Option<Duration> {
        let container = &self.spec.containers[index];
        let warning =
            self.spec.warning_signal.filter(|_| container.role != ContainerRole::Sidecar)?;
        let signal = Signal::from_named_raw(warning.number)?;
        let main_process = self.state.borrow().record.main_processes.get(&container.name)?.clone();
        if warning.is_for_first_process {
            signal_first_process(&main_process, container.image.is_some(), signal, send);
        } else if !signal_handlers(&main_process, signal) {
            send(signal);
        }
        Some(warning.lead)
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

    /// Stops the container with its pod, or by itself once it is `unhealthy`.
    async fn stop_when_due(
        &self,
        index: usize,
        send: impl Fn(Signal),
        unhealthy: &mut Option<Unhealthy>,
    ) {
        let container = &self.spec.containers[index];
        tokio::select! {
            () = self.wait_until(|state| state.controls.stop.is_some() || state.should_end(index)) => {}
            found = self.until_unhealthy(index) => *unhealthy = Some(found),
        }
        let began = Instant::now();
        let grace = unhealthy.as_ref().and_then(|found| found.grace);
        let grace = grace.unwrap_or(Duration::from_secs(self.spec.grace_seconds));
        if unhealthy.is_none() {
            self.wait_until(|state| state.should_end(index)).await;
        }
        let grace_min = if container.role == ContainerRole::Sidecar {
            SIDECAR_GRACE_MIN.min(grace)
        } else {
            Duration::ZERO
        };
        let is_urgent = async {
            self.wait_until(|state| state.controls.stop.as_ref().is_some_and(Stop::is_urgent))
                .await;
            sleep(URGENT_GRACE_MAX).await;
        };
        let terminating = async {
            self.terminate(index, &send, grace).await;
            pending().await
        };
        tokio::select! {
            biased;
            () = terminating => {}
            _ = timeout(grace.saturating_sub(began.elapsed()).max(grace_min), is_urgent) => {}
        }
        send(Signal::KILL);
    }

    /// What comes before SIGKILL. The warning has at most half of the grace period, so that SIGTERM has the rest.
    async fn terminate(&self, index: usize, send: &impl Fn(Signal), grace: Duration) {
        let container = &self.spec.containers[index];
        let is_evicted = self.state.borrow().controls.is_evicted;
        if is_evicted && let Some(lead) = self.send_warning(index, send) {
            sleep(lead.min(grace / 2)).await;
        }
        if let Some(hook) = &container.checks.pre_stop
            && let Err(error) = self.perform(index, hook).await
        {
            self.print(
                index,
                true,
                format!("berth: its preStop hook failed: {error:#}\n").as_bytes(),
            )
            .await;
        }
        send(Signal::TERM);
        // A shell at a terminal ignores SIGTERM.
        if container.console.has_tty {
            send(Signal::HUP);
        }
    }

    /// Sets the pod's outcome from its containers' exits. Sidecars do not count.
    pub(super) fn set_outcome(&self) {
        self.state.send_modify(|State { record, controls, is_near_deadline, .. }| {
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
            // A first process that passes the signal on does not die of it.
            let was_warned =
                self.spec.warning_signal.is_some_and(|signal| !signal.is_for_first_process);
            if *is_near_deadline
                && was_warned
                && failure.is_some()
                && status.problem.is_none()
                && controls.stop.is_none()
            {
                let message = "it ended on the signal that its time was nearly up".to_owned();
                status.problem = Some((names::DEADLINE_EXCEEDED.to_owned(), message));
            }
            let has_failed = failure.is_some() || status.problem.is_some();
            status.outcome = Some(if has_failed { Outcome::Failed } else { Outcome::Succeeded });
            status.exit_code = Some(exit.map_or(failure.is_some().into(), |exit| exit.code));
            status.was_stopped = matches!(controls.stop, Some(Stop::Requested | Stop::Stale));
            record.scratch = None;
        });
    }
}
