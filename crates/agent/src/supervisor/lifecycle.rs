//! When each container starts, starts again and is stopped, and what the pod's outcome is.

use std::future::pending;
use std::time::{Duration, Instant};

use berth_model::cards::ContainerRole;
use berth_model::pod::Outcome;
use berth_model::run::{ContainerState, ContainerStatus, Exit};
use rustix::process::Signal;
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};

use super::{AWAITING_PLUGINS, State, Supervisor, start_error};
use crate::plan::Restart;
use crate::store::Stop;

const BACKOFF_MIN: Duration = Duration::from_secs(1);
const BACKOFF_MAX: Duration = Duration::from_secs(300);
const STALE_GRACE_MAX: Duration = Duration::from_secs(5);
/// Sidecars are stopped last, and get this even if the others have used up the grace period.
const SIDECAR_GRACE_MIN: Duration = Duration::from_secs(2);

fn has_succeeded(container: &ContainerStatus) -> bool {
    container.state == ContainerState::Ended
        && container.exit.as_ref().is_some_and(|exit| exit.code == 0)
}

impl State {
    fn containers(&self) -> &[ContainerStatus] {
        &self.record.status.containers
    }

    fn may_start(&self, at: usize) -> bool {
        self.containers()[..at].iter().all(|earlier| match earlier.role {
            ContainerRole::Init => has_succeeded(earlier),
            ContainerRole::Sidecar => {
                matches!(earlier.state, ContainerState::Running(_)) || earlier.exit.is_some()
            }
            ContainerRole::Main => true,
        })
    }

    fn should_end(&self, at: usize) -> bool {
        let (mut all, has_ended) =
            (self.containers().iter(), |own: &ContainerStatus| own.state == ContainerState::Ended);
        match self.containers()[at].role {
            ContainerRole::Sidecar => all.all(|own| own.role == ContainerRole::Sidecar || has_ended(own)),
            _ => {
                self.controls.stop.is_some()
                    || all
                        .any(|own| own.role == ContainerRole::Init && has_ended(own) && !has_succeeded(own))
            }
        }
    }
}

impl Supervisor {
    pub(super) async fn until(&self, holds: impl FnMut(&State) -> bool) {
        let _ = self.state.subscribe().wait_for(holds).await;
    }

    /// False if the container should end instead.
    async fn wait_for_turn(&self, at: usize, is_turn: impl Fn(&State) -> bool) -> bool {
        self.until(|state| is_turn(state) || state.should_end(at)).await;
        !self.state.borrow().should_end(at)
    }

    pub(super) async fn run_containers(&self) {
        let deadline = async {
            if let Some(seconds) = self.plan.deadline_seconds {
                sleep(Duration::from_secs(seconds)).await;
                self.stop(Stop::Failed(
                    "DeadlineExceeded".into(),
                    format!("it ran past its activeDeadlineSeconds, {seconds}"),
                ));
            }
            pending().await
        };
        tokio::select! {
            _ = futures_util::future::join_all((0..self.plan.containers.len()).map(|at| self.keep_running(at))) => {}
            () = deadline => {}
        }
    }

    async fn keep_running(&self, at: usize) {
        let (container, mut backoff) = (&self.plan.containers[at], BACKOFF_MIN);
        for start in 0.. {
            if !self.wait_for_turn(at, |state| state.may_start(at)).await {
                break;
            }
            self.state.send_modify(|state| state.record.status.containers[at].restarts = start);
            if container.needs_clearance {
                self.set_state(at, ContainerState::Waiting(AWAITING_PLUGINS.into()));
                if !self
                    .wait_for_turn(at, |state| {
                        state.controls.cleared.get(&container.name) > Some(&start)
                    })
                    .await
                {
                    break;
                }
            }
            let (began, exit) = (Instant::now(), self.run_once(at).await);
            let goes_again = match (container.role, self.plan.restart) {
                (ContainerRole::Sidecar, _) | (ContainerRole::Main, Restart::Always) => true,
                (_, restart) => exit.code != 0 && restart != Restart::Never,
            };
            self.state.send_modify(|state| {
                state.record.roots.remove(&container.name);
                state.record.status.containers[at].exit = Some(exit);
            });
            if !goes_again || self.state.borrow().should_end(at) {
                break;
            }
            backoff = if began.elapsed() > 2 * BACKOFF_MAX { BACKOFF_MIN } else { backoff };
            self.set_state(at, ContainerState::Waiting("CrashLoopBackOff".into()));
            let _ = timeout(backoff, self.until(|state| state.should_end(at))).await;
            backoff = (2 * backoff).min(BACKOFF_MAX);
        }
        self.set_state(at, ContainerState::Ended);
    }

    async fn run_once(&self, at: usize) -> Exit {
        let (sender, signals) = mpsc::unbounded_channel();
        let running = async {
            match &self.plan.containers[at].image {
                Some(image) => self.run_in_docker(at, image, signals).await,
                None => self.run_as_process(at, signals).await,
            }
        };
        let send = |signal| _ = sender.send(signal);
        tokio::select! {
            exit = running => exit.unwrap_or_else(|error| start_error(&error)),
            (never, ()) = async { tokio::join!(self.pass_on_interrupts(at, send), self.stop_when_due(at, send)) } => match never {},
        }
    }

    /// One that came before a pod's first start counts too, or a quick Ctrl-C would be lost.
    async fn pass_on_interrupts(
        &self,
        at: usize,
        send: impl Fn(Signal),
    ) -> std::convert::Infallible {
        let own = self.state.borrow().containers()[at].clone();
        let mut passed =
            if own.restarts == 0 { 0 } else { self.state.borrow().controls.interrupts };
        loop {
            self.until(|state| state.controls.interrupts > passed && own.role != ContainerRole::Sidecar)
                .await;
            passed = self.state.borrow().controls.interrupts;
            send(Signal::INT);
        }
    }

    async fn stop_when_due(&self, at: usize, send: impl Fn(Signal)) {
        self.until(|state| state.controls.stop.is_some() || state.should_end(at)).await;
        let (began, grace) = (Instant::now(), Duration::from_secs(self.plan.grace_seconds));
        self.until(|state| state.should_end(at)).await;
        send(Signal::TERM);
        let least = if self.plan.containers[at].role == ContainerRole::Sidecar {
            SIDECAR_GRACE_MIN.min(grace)
        } else {
            Duration::ZERO
        };
        let is_stale = async {
            self.until(|state| state.controls.stop == Some(Stop::Stale)).await;
            sleep(STALE_GRACE_MAX).await;
        };
        let _ = timeout(grace.saturating_sub(began.elapsed()).max(least), is_stale).await;
        send(Signal::KILL);
    }

    /// Sidecars do not count.
    pub(super) fn conclude(&self) {
        self.state.send_modify(|State { record, controls, .. }| {
            let status = &mut record.status;
            let mut counted = status.containers.iter().filter(|own| own.role != ContainerRole::Sidecar);
            let failure = counted.find(|own| !has_succeeded(own)).map(|own| own.exit.clone());
            let exit = failure.clone().flatten();
            status.trouble = match &controls.stop {
                Some(Stop::Failed(reason, message)) => Some((reason.clone(), message.clone())),
                _ => exit
                    .clone()
                    .filter(|exit| !exit.message.is_empty())
                    .map(|exit| (exit.reason, exit.message)),
            };
            let has_failed = failure.is_some() || status.trouble.is_some();
            status.outcome = Some(if has_failed { Outcome::Failed } else { Outcome::Succeeded });
            status.exit_code = Some(exit.map_or(has_failed.into(), |exit| exit.code));
            status.was_stopped = matches!(controls.stop, Some(Stop::Asked | Stop::Stale));
            record.scratch = None;
        });
    }
}
