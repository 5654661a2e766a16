//! Keeps a kubelet's containers within their shares of GPU memory, and measures the cards.

use std::sync::Arc;
use std::time::{Duration, Instant};

use berth_manifest::{items, text};
use berth_model::HashSet;
use berth_model::node_info::NodeMetrics;
use berth_model::run::{DesiredRun, RunEvent, RunId, RunStatus};
use rustix::process::{Pid, Signal, kill_process};

use super::KubeletAgent;
use crate::activity::Activity;
use crate::host::processes;
use crate::shares::{Backstop, DriverLimits, GpuUse};

const POLL_INTERVAL: Duration = Duration::from_secs(1);
const REPORT_INTERVAL: Duration = Duration::from_secs(15);

/// A pod's cgroup has its UID: with dashes under the cgroupfs driver, and underscores under systemd.
fn owner_of(pid: u32, runs: &[&DesiredRun]) -> Option<RunId> {
    let paths: String =
        processes::cgroups(pid).into_iter().map(|(path, _)| path.replace('_', "-")).collect();
    runs.iter().map(|run| run.id).find(|id| paths.contains(&format!("pod{}", id.pod.0)))
}

impl KubeletAgent {
    pub(super) async fn enforce_shares(self: &Arc<Self>) {
        let mut backstop = Backstop::new(&self.settings);
        let mut driver_limits = DriverLimits::default();
        let mut activity = Activity::load(&self.settings, &self.state_dir);
        let mut overrunning = HashSet::<RunId>::default();
        let mut next_report = Instant::now();
        loop {
            let sample = self.gpus.latest();
            // A pod that has no card from this agent may be the node's monitor, or an older plugin's.
            let served = self.served.lock().await.uids();
            let desired = self.desired.borrow().clone();
            let runs: Vec<&DesiredRun> = desired
                .runs
                .iter()
                .filter(|run| served.contains(&run.id.pod.0.to_string()))
                .collect();
            backstop.update(&sample, &runs, &self.caps, |pid| owner_of(pid, &runs));
            driver_limits.retain(&Vec::from_iter(runs.iter().map(|run| run.id)));
            let overrunning_before = std::mem::take(&mut overrunning);
            for run in &runs {
                let Some(gpu_use) = backstop.by_run.get(&run.id) else { continue };
                if gpu_use.overrun.is_some() && overrunning.insert(run.id) {
                    self.stop_overrun(run, gpu_use, !overrunning_before.contains(&run.id));
                }
                if sample.has_memory_limits {
                    self.limit_in_driver(run, gpu_use, &mut driver_limits).await;
                }
            }
            let has_stirred = activity.update(&sample, &runs, &backstop.by_run);
            if has_stirred || Instant::now() >= next_report {
                next_report = Instant::now() + REPORT_INTERVAL;
                self.reporter.send_metrics(NodeMetrics {
                    cards: sample.metrics.clone(),
                    pods: Vec::new(),
                    activity: activity.report(&runs),
                });
                self.remove_unused_caps().await;
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }

    /// As the kernel does for a pod's own memory, kills the processes that have it. The kubelet then
    /// applies the pod's restart policy.
    fn stop_overrun(&self, run: &DesiredRun, gpu_use: &GpuUse, is_new: bool) {
        let Some((card, message)) = &gpu_use.overrun else { return };
        if is_new {
            tracing::warn!(run = %run.id, "{message}");
            let status =
                RunStatus { gpu_memory_excess: Some(message.clone()), ..RunStatus::default() };
            drop(self.reporter.send(run.id, RunEvent::Status(status)));
        }
        let on_card = gpu_use.processes.iter().filter(|process| process.card == *card);
        for process in on_card.filter(|_| self.settings.stop_overruns) {
            // The sample may be old enough for the pid to be another process's.
            if let Some(pid) = owner_of(process.pid, &[run]).and(Pid::from_raw(process.pid as i32))
            {
                let _ = kill_process(pid, Signal::KILL);
            }
        }
    }

    async fn limit_in_driver(&self, run: &DesiredRun, gpu_use: &GpuUse, limits: &mut DriverLimits) {
        for cap in self.caps.of(run) {
            let pid = gpu_use
                .processes
                .iter()
                .map(|process| process.pid)
                .find(|pid| cap.is_mounted_for(*pid));
            let Some(pid) = pid else { continue };
            if let Some(cgroup) = DriverLimits::cgroup_of(&self.settings.host_root, pid) {
                limits.set(&self.gpus, run.id, &cap, pid, &cgroup).await;
            }
        }
    }

    /// A container that restarts mounts its cap again, so the files stay while the kubelet has the pod.
    async fn remove_unused_caps(self: &Arc<Self>) {
        let mut unlisted = self.caps.runs();
        unlisted.retain(|run| self.desired.borrow().of(*run).is_none());
        if unlisted.is_empty() {
            return;
        }
        let Ok(pods) = self.kubelets_pods().await else { return };
        for run in unlisted {
            let uid = run.pod.0.to_string();
            if !items(&pods["items"]).iter().any(|pod| text(&pod["metadata"]["uid"]) == uid) {
                self.caps.remove(run);
            }
        }
    }
}
