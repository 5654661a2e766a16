//! Confines a plain process to its limits and its cards, and reports whatever could not be enforced.

use anyhow::{Context, anyhow};
use berth_model::resize::Limits;

use super::Supervisor;
use super::cgroup::Cgroup;
use crate::run_spec::env::{CUDA_VISIBLE_DEVICES, ROCR_VISIBLE_DEVICES};
use crate::run_spec::{ContainerSpec, visible_ordinals};

struct LimitAttempt {
    what: &'static str,
    /// Whether the pod set the limit. If so, a failure is printed in the pod's output too.
    was_requested: bool,
    result: anyhow::Result<()>,
}

impl Supervisor {
    /// Adds a message to the pod's condition `LimitsNotEnforced`, and gives the message.
    pub(super) fn record_unenforced(&self, what: &str, why: &str) -> String {
        let message = berth_model::text::sanitize(&format!("{what} is not enforced: {why}"));
        self.state.send_modify(|state| {
            state.record.status.unenforced.insert(message.clone());
        });
        message
    }

    /// Gives the container's spec, adjusted for its fence, and the cgroups that its process must join.
    pub(super) async fn confine(
        &self,
        index: usize,
        limits: Limits,
    ) -> anyhow::Result<(ContainerSpec, Cgroup)> {
        let mut container = self.spec.containers[index].clone();
        let mut cgroup = Cgroup::of(self.dir.id, &container.name);
        let memory_bytes = limits.memory_bytes.unwrap_or(container.default_limits.memory_bytes);
        let attempts = [
            LimitAttempt {
                what: "its CPU limit",
                was_requested: true,
                result: limits.cpu_milli.map_or(Ok(()), |milli| cgroup.limit_cpu(milli)),
            },
            LimitAttempt {
                what: "its memory limit",
                was_requested: limits.memory_bytes.is_some(),
                result: cgroup.limit_memory(memory_bytes),
            },
            LimitAttempt {
                what: "its limit on processes",
                was_requested: false,
                result: cgroup.limit_pids(container.default_limits.pids),
            },
        ];
        for LimitAttempt { what, was_requested, result } in attempts {
            let Err(error) = result else { continue };
            let message = self.record_unenforced(what, &format!("{error:#}"));
            if was_requested {
                self.print(index, true, format!("berth: {message}\n").as_bytes()).await;
            }
        }

        if container.has_gpus {
            cgroup.count_gpu_memory();
        }

        let Some(fence) = container.fence.take() else { return Ok((container, cgroup)) };
        let denied = fence.denied.clone().map_err(|why| anyhow!(why));
        match denied.and_then(|denied| cgroup.fence(&denied)) {
            Ok(()) => {
                if let Some(cards) = fence.visible_card_count {
                    container.env.insert(CUDA_VISIBLE_DEVICES.to_owned(), visible_ordinals(cards));
                }
                if let Some(devices) = fence.rocr_devices.clone() {
                    container.env.insert(ROCR_VISIBLE_DEVICES.to_owned(), devices);
                }
                container.fence = Some(fence);
            }
            Err(error) if fence.is_required => {
                return Err(error).context(
                    "this node cannot keep it from other pods' cards, and its agent's setting device_fence is on",
                );
            }
            Err(error) => {
                self.record_unenforced("the fence round its cards", &format!("{error:#}"));
            }
        }
        Ok((container, cgroup))
    }
}
