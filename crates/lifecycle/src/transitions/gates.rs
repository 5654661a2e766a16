//! Opening and shutting gates: dependencies, holds, throttles and times.
//!
//! The scheduler knows nothing of gates. A pod whose gates are shut is in a lane with a blocker.

use std::sync::Arc;

use berth_model::gates::Gates;
use berth_model::names;
use berth_model::pod::{PodPhase, PodUid};

use super::overlay::Overlay;
use crate::command::EndedDependency;
use crate::pod::{PodTemplate, WorkloadId};

/// `template`, in the lane that `gates` call for.
pub fn behind(template: &Arc<PodTemplate>, gates: &Gates) -> Arc<PodTemplate> {
    match template.lane.behind(gates) {
        Some(lane) => {
            Arc::new(PodTemplate { lane: Arc::new(lane), ..PodTemplate::clone(template) })
        }
        None => template.clone(),
    }
}

impl Overlay<'_> {
    /// `None` unless the pod is unfinished. Its lane is changed by a follow-up.
    pub fn gates_mut(&mut self, uid: PodUid) -> Option<&mut Gates> {
        self.pod(uid).filter(|pod| pod.outcome.is_none())?;
        self.delta.follow_ups.gated_pods.push(uid);
        Some(&mut self.pod_mut(uid)?.gates)
    }

    pub fn apply_gates(&mut self, pods: &[PodUid]) {
        for uid in pods {
            let Some((pod, template)) = self.pod(*uid).zip(self.state.templates.get(uid)) else {
                continue;
            };
            if pod.outcome.is_none() && template.lane.behind(&pod.gates).is_some() {
                self.set_template(*uid, template.clone());
            }
        }
    }

    /// Changes Jobs that have not ended, and pods that wait. Accepted for each that it changes.
    pub fn hold(&mut self, workloads: &[WorkloadId], is_held: bool) {
        for workload in workloads {
            let is_accepted = match *workload {
                WorkloadId::Pod(uid) => self.hold_pod(uid, is_held),
                WorkloadId::Job(uid) => {
                    let mut has_changed = false;
                    for pod in self.state.pods_of_job(uid) {
                        has_changed |= self.hold_pod(pod, is_held);
                    }
                    self.edit_unfinished_job(uid, |progress| {
                        has_changed |= progress.gates.set_held(is_held);
                    });
                    has_changed
                }
            };
            self.delta.accepted.push(is_accepted);
        }
    }

    fn hold_pod(&mut self, uid: PodUid, is_held: bool) -> bool {
        self.phase(uid) == Some(PodPhase::Waiting)
            && self.gates_mut(uid).is_some_and(|gates| gates.set_held(is_held))
    }

    pub fn throttle(&mut self, pods: &[(PodUid, bool)]) {
        for &(uid, is_throttled) in pods {
            let changes = self.pod(uid).is_some_and(|pod| pod.gates.is_throttled != is_throttled);
            if changes
                && self.phase(uid) == Some(PodPhase::Waiting)
                && let Some(gates) = self.gates_mut(uid)
            {
                gates.is_throttled = is_throttled;
            }
        }
    }

    pub fn end_dependencies(&mut self, ended: &[EndedDependency]) {
        for EndedDependency { dependent, name, outcome } in ended {
            match *dependent {
                WorkloadId::Pod(uid) => {
                    let result =
                        self.gates_mut(uid).map(|gates| gates.end_dependency(name, *outcome));
                    if let Some(Err(message)) = result {
                        self.fail(uid, names::DEPENDENCY_FAILED, &message);
                    }
                }
                WorkloadId::Job(uid) => {
                    self.edit_unfinished_job(uid, |progress| {
                        if let Err(message) = progress.gates.end_dependency(name, *outcome) {
                            progress.failure = Some((names::DEPENDENCY_FAILED.to_owned(), message));
                        }
                    });
                }
            }
        }
    }

    pub fn end_back_offs(&mut self, pods: &[PodUid]) {
        let now = self.now;
        for uid in pods {
            if let Some(gates) = self.gates_mut(*uid) {
                gates.retry_at.take_if(|at| *at <= now);
                gates.begin_at.take_if(|at| *at <= now);
            }
        }
    }
}
