//! Holds a container to its limits and its cards, and tells of whatever could not be set.

use anyhow::{Context, anyhow};
use berth_model::resize::Limits;

use super::Supervisor;
use super::cgroup::Cgroup;
use crate::plan::variables::CUDA;
use crate::plan::{ContainerPlan, ordinals};

impl Supervisor {
    /// It becomes the pod's condition `LimitsNotEnforced`.
    pub(super) fn note_unenforced(&self, what: &str, why: &str) -> String {
        let message = berth_model::run::sanitize(&format!("{what} is not enforced: {why}"));
        self.state.send_modify(|state| _ = state.record.status.unenforced.insert(message.clone()));
        message
    }

    /// For a plain process. Gives it as it is to run, and the cgroups that it must join.
    pub(super) async fn confine(
        &self,
        at: usize,
        limits: Limits,
    ) -> anyhow::Result<(ContainerPlan, Cgroup)> {
        let mut container = self.plan.containers[at].clone();
        let mut cgroup = Cgroup::of(self.dir.id, &container.name);
        let memory_bytes = limits.memory_bytes.unwrap_or(container.bounds.memory_bytes);
        let outcomes = [
            (
                "its CPU limit",
                true,
                limits.cpu_milli.map_or(Ok(()), |milli| cgroup.limit_cpu(milli)),
            ),
            ("its memory limit", limits.memory_bytes.is_some(), cgroup.limit_memory(memory_bytes)),
            ("its limit on processes", false, cgroup.limit_pids(container.bounds.pids)),
        ];
        for (what, was_asked_for, outcome) in outcomes {
            let Err(error) = outcome else { continue };
            let message = self.note_unenforced(what, &format!("{error:#}"));
            if was_asked_for {
                self.print(at, true, format!("berth: {message}\n").as_bytes()).await;
            }
        }

        let Some(fence) = container.fence.take() else { return Ok((container, cgroup)) };
        let denied = fence.denied.clone().map_err(|why| anyhow!(why));
        match denied.and_then(|denied| cgroup.fence(&denied)) {
            Ok(()) => {
                container
                    .variables
                    .extend(fence.cards.map(|cards| (CUDA.to_owned(), ordinals(cards))));
                container.fence = Some(fence);
            }
            Err(error) if fence.is_required => {
                return Err(error).context(
                    "this node cannot keep it from other pods' cards, and its agent's setting device_fence is on",
                );
            }
            Err(error) => {
                _ = self.note_unenforced("the fence round its cards", &format!("{error:#}"))
            }
        }
        Ok((container, cgroup))
    }
}
