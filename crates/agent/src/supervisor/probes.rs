//! A container's probes and hooks.

use std::future::pending;
use std::time::Duration;

use anyhow::{anyhow, ensure};
use berth_model::run::ContainerState;
use berth_model::text::sanitize;
use futures_util::StreamExt;
use hyper_util::rt::TokioIo;
use rustix::process::Signal;
use tokio::time::{MissedTickBehavior, interval, sleep, timeout};

use super::Supervisor;
use super::exec::{Execution, signal_group};
use crate::run_spec::{Action, Probe};

/// Why a container must be stopped.
pub struct Unhealthy {
    pub reason: &'static str,
    pub message: String,
    /// In place of the pod's grace period.
    pub grace: Option<Duration>,
}

/// A command whose time is up must not go on.
struct KillOnDrop(Option<berth_runtime::Process>);

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        signal_group(&self.0, Signal::KILL);
    }
}

impl Supervisor {
    pub(super) async fn perform(&self, index: usize, action: &Action) -> anyhow::Result<()> {
        match action {
            Action::Sleep(span) => sleep(*span).await,
            Action::Connect(port) => drop(self.connect(index, *port).await?),
            Action::HttpGet { port, path, headers } => {
                self.http_get(index, *port, path, headers).await?
            }
            Action::Exec(command) => {
                let Execution { mut stdio, exit_code, process } =
                    self.exec(index, command.clone(), None).await?;
                let _process = KillOnDrop(process);
                stdio.input.close().await;
                let (code, _) = tokio::join!(exit_code, stdio.output.count());
                ensure!(code == 0, "its command exited with code {code}");
            }
        }
        Ok(())
    }

    async fn http_get(
        &self,
        index: usize,
        port: u16,
        path: &str,
        headers: &[(String, String)],
    ) -> anyhow::Result<()> {
        let mut request = http::Request::get(path);
        for (name, value) in headers {
            request = request.header(name, value);
        }
        let mut request = request.body(String::new())?;
        request
            .headers_mut()
            .entry(http::header::HOST)
            .or_insert(format!("localhost:{port}").try_into()?);
        let socket = TokioIo::new(self.connect(index, port).await?);
        let (mut sender, connection) = hyper::client::conn::http1::handshake(socket).await?;
        let status = tokio::select! {
            response = sender.send_request(request) => response?.status(),
            never = async { let _ = connection.await; pending().await } => never,
        };
        ensure!(status.is_success() || status.is_redirection(), "it answered {status}");
        Ok(())
    }

    /// Probes until `on_verdict` gives something. A verdict is as many like results in a row as the
    /// probe's threshold.
    async fn run_probe<T>(
        &self,
        index: usize,
        probe: &Probe,
        mut on_verdict: impl FnMut(anyhow::Result<()>) -> Option<T>,
    ) -> T {
        sleep(probe.initial_delay).await;
        let mut ticks = interval(probe.period);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (mut has_passed, mut in_a_row) = (false, 0);
        loop {
            ticks.tick().await;
            let result = timeout(probe.timeout, self.perform(index, &probe.action)).await;
            let result = result.unwrap_or_else(|_| Err(anyhow!("it took too long")));
            in_a_row = if result.is_ok() == has_passed { in_a_row + 1 } else { 1 };
            has_passed = result.is_ok();
            let threshold =
                if has_passed { probe.success_threshold } else { probe.failure_threshold };
            if in_a_row >= threshold
                && let Some(done) = on_verdict(result)
            {
                return done;
            }
        }
    }

    pub(super) fn set_ready(&self, index: usize, is_ready: bool) {
        self.state.send_if_modified(|state| {
            std::mem::replace(&mut state.record.status.containers[index].is_unready, !is_ready)
                == is_ready
        });
    }

    /// Returns only if the container, in this one start of it, must be stopped.
    pub(super) async fn until_unhealthy(&self, index: usize) -> Unhealthy {
        let checks = &self.spec.containers[index].checks;
        let unhealthy = |reason, what: &str, error: anyhow::Error, grace| Unhealthy {
            reason,
            message: sanitize(&format!("its {what} failed: {error:#}")),
            grace,
        };
        self.wait_until(|state| {
            matches!(state.record.status.containers[index].state, ContainerState::Running(_))
        })
        .await;
        if let Some(hook) = &checks.post_start
            && let Err(error) = self.perform(index, hook).await
        {
            return unhealthy("PostStartHookError", "postStart hook", error, None);
        }
        if let Some(probe) = &checks.startup
            && let Err(error) = self.run_probe(index, probe, Some).await
        {
            return unhealthy("Unhealthy", "startup probe", error, probe.grace);
        }
        self.state.send_modify(|state| state.have_started[index] = true);

        let readiness = async {
            match &checks.readiness {
                Some(probe) => {
                    self.run_probe(index, probe, |verdict| {
                        self.set_ready(index, verdict.is_ok());
                        None
                    })
                    .await
                }
                None => {
                    self.set_ready(index, true);
                    pending().await
                }
            }
        };
        let liveness = async {
            let Some(probe) = &checks.liveness else { return pending().await };
            unhealthy(
                "Unhealthy",
                "liveness probe",
                self.run_probe(index, probe, Result::err).await,
                probe.grace,
            )
        };
        tokio::select! {
            unhealthy = readiness => unhealthy,
            unhealthy = liveness => unhealthy,
        }
    }
}
