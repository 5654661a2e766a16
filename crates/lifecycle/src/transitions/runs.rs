//! What an agent reports of each pod that it runs.

use std::sync::Arc;

use berth_manifest::Intake;
use berth_model::allocation::EvictionCause;
use berth_model::cards::WHOLE_MILLI;
use berth_model::placement::Grant;
use berth_model::pod::{PodDraft, PodUid};
use berth_model::run::{DeviceAllocation, RunEvent, RunId, RunStatus};
use berth_model::{HashSet, names};
use serde_json::Value;

use super::overlay::Overlay;
use crate::command::PodExit;
use crate::pod::{NameClash, PodTemplate};

impl Overlay<'_> {
    pub fn report_runs(&mut self, node: &str, events: &[(RunId, RunEvent)]) {
        for (run, event) in events {
            let should_continue = self.report_run(node, *run, event);
            self.delta.accepted.push(should_continue);
        }
    }

    /// Gives whether the run should go on. A run that has no allocation on this node changes
    /// nothing, so a late report of an exit cannot free the pod's next allocation.
    fn report_run(&mut self, node: &str, run: RunId, event: &RunEvent) -> bool {
        let is_allocated_here = self
            .allocation_of_run(run)
            .is_some_and(|row| self.state.node_ids.get(node) == Some(&row.placement.node));
        match event {
            RunEvent::Unlisted(pod) => is_allocated_here || self.recover(node, run, pod.as_ref()),
            _ if !is_allocated_here => false,
            RunEvent::DevicesAllocated(devices) => self.allocate_devices(node, run.pod, devices),
            RunEvent::Status(status) => self.report_status(run, status),
            RunEvent::Rejected(why) => {
                let message = format!("node {node} gave a pod back: {why}");
                self.evict_with_gangs(&[run.pod], EvictionCause::Returned, &message);
                self.requeue(run.pod);
                false
            }
        }
    }

    fn report_status(&mut self, run: RunId, status: &RunStatus) -> bool {
        if let Some(allocation) = self.allocation_mut(run.pod) {
            allocation.status = Some(Arc::new(status.clone()));
        }
        if let Some(result) = &status.resized {
            self.complete_resize(run.pod, result);
        }
        let Some(outcome) = status.outcome else { return true };
        self.exit(
            run,
            if status.was_stopped { PodExit::Stopped } else { PodExit::Finished(outcome) },
        );
        false
    }

    /// Gives the pod all of these devices, or none if another pod has one. Its cards were allocated
    /// when it was placed.
    fn allocate_devices(&mut self, node: &str, pod: PodUid, devices: &[DeviceAllocation]) -> bool {
        let mut grants = Vec::new();
        for of_resource in devices.iter().filter(|devices| devices.resource != names::GPU) {
            grants.extend(of_resource.ids.iter().map(|id| Grant {
                claim: None,
                container: of_resource.container.clone(),
                resource: of_resource.resource.clone(),
                id: id.clone(),
                milli: WHOLE_MILLI,
                memory_mib: 0,
            }));
        }
        let others = self.allocations_on(node).filter(|allocation| allocation.owner.pod != pod);
        let taken: HashSet<_> = others
            .flat_map(|allocation| allocation.plugin_devices())
            .map(|grant| (&grant.resource, &grant.id))
            .collect();
        if grants.iter().any(|grant| taken.contains(&(&grant.resource, &grant.id))) {
            return false;
        }
        let Some(allocation) = self.allocation_mut(pod) else { return false };
        allocation.placement.set_plugin_devices(grants);
        allocation.devices = Some(devices.to_vec());
        true
    }

    /// A run that the ledger knows to be over must stop. One that it has no record of, as after an
    /// old backup is restored, is recorded as a prebound pod.
    fn recover(&mut self, node: &str, run: RunId, manifest: Option<&Value>) -> bool {
        let stored = self.pod(run.pod);
        let is_over = self.state.last_ended_attempts.get(&run.pod) >= Some(&run.attempt)
            || self.state.allocation_of(run.pod).is_some()
            || self.delta.follow_ups.usage.prebound.iter().any(|pod| pod.uid == run.pod)
            || stored.is_some_and(|pod| pod.outcome.is_some() || pod.attempt > run.attempt);
        if is_over {
            return false;
        }
        let is_known = stored.is_some();
        let Some((name, template)) = manifest.and_then(|pod| recovered_pod(node, pod, is_known))
        else {
            return true;
        };
        if let Some(pod) = self.pod_mut(run.pod) {
            pod.attempt = run.attempt;
            pod.is_recovered = false;
            self.allocate_if_prebound(run.pod, &template);
        } else {
            let pod = self.create_pod(run.pod, name, &template);
            pod.row.attempt = run.attempt;
            pod.row.is_recovered = true;
            pod.if_name_is_taken = NameClash::Use(format!("recovered-{}", run.pod.0));
        }
        true
    }
}

/// The name and template of a pod from its node's copy, if that says that it runs on that node.
fn recovered_pod(node: &str, pod: &Value, is_known: bool) -> Option<(String, Arc<PodTemplate>)> {
    let object = Intake::default().admit(pod.to_string().as_bytes()).ok()??;
    let (draft, manifest) = object.pod()?;
    if draft.node.as_deref() != Some(node) || draft.outcome.is_some() {
        return None;
    }
    // A node's word alone does not make a pod a member of a gang.
    let binding = if is_known { draft.binding.clone() } else { None };
    let draft = PodDraft { binding, ..draft.clone() };
    let priority = draft.priority.unwrap_or(0);
    let template = PodTemplate::new(&object.key.namespace, &draft, priority, manifest.get());
    Some((object.key.name.clone(), Arc::new(template)))
}
