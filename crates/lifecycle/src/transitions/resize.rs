//! Resizing a running pod. With an agent, its allocation covers both sizes until the agent answers,
//! so that neither a failure nor a crash can leave the pod with less than it uses.

use std::collections::BTreeMap;
use std::sync::Arc;

use berth_model::amounts::{Amounts, format_amount};
use berth_model::cpu_pinning::PinnedCores;
use berth_model::error::FieldError;
use berth_model::node_info::Lease;
use berth_model::placement::Placement;
use berth_model::plugins::PluginAllocations;
use berth_model::pod::{Lane, PodUid};
use berth_model::resize::ResizeResult;
use berth_model::run::RunId;
use berth_model::shape::Shape;
use berth_model::text::sanitize;
use berth_model::usage::ClusterUsage;
use serde_json::{Value, json};

use super::overlay::Overlay;
use crate::allocation::{AllocationRow, Executor};
use crate::pod::PodTemplate;
use crate::rejection::Rejection;
use crate::resize::{PendingResize, PodSize, ResizeAction, ResizeState, ResizeTicket, Undo};

/// What a resize request comes to.
enum Target {
    /// The pod has that size already, or there is nothing to roll back.
    Unchanged,
    /// The same resize is waiting for the agent.
    AlreadyPending,
    Size {
        patch: Vec<Value>,
        cores: PinnedCores,
        undo: Option<Undo>,
    },
}

impl Overlay<'_> {
    /// Accepted if the pod's size changes, or is changing, as asked.
    pub fn resize(&mut self, uid: PodUid, action: ResizeAction) -> Result<(), Rejection> {
        let state = self.state;
        let allocation = state.running_allocation(uid)?;
        let is_change = self.start_resize(allocation, &state.templates[&uid], action);
        let is_change = is_change.map_err(|error| state.refusal_of_pod(uid, error))?;
        self.delta.accepted.push(is_change);
        Ok(())
    }

    fn start_resize(
        &mut self,
        allocation: &AllocationRow,
        template: &PodTemplate,
        action: ResizeAction,
    ) -> Result<bool, FieldError> {
        let uid = allocation.owner.pod;
        let mut resize = allocation.resize.as_deref().cloned().unwrap_or_default();
        let target = match action {
            ResizeAction::Resources { container, changes } => {
                self.target_for(allocation, template, container, changes)?
            }
            ResizeAction::GiveUp(number) if !resize.is_pending() || number != resize.number => {
                Target::Unchanged
            }
            ResizeAction::GiveUp(_) | ResizeAction::RollBack => match resize.undo.clone() {
                Some(Undo::Size { patch, cores }) => Target::Size { patch, cores, undo: None },
                Some(Undo::Plugins { .. }) | None => Target::Unchanged,
            },
        };
        let (patch, cores, undo) = match target {
            Target::Unchanged => return Ok(false),
            Target::AlreadyPending => return Ok(true),
            Target::Size { patch, cores, undo } => (patch, cores, undo),
        };
        if resize.is_pending() {
            let why = "its agent had not answered, so it was rolled back".to_owned();
            resize.failure = Some(ResizeResult { number: resize.number, failure: Some(why) });
        }
        resize.undo = undo;
        resize.number += 1;

        let manifest = patched(template, &patch);
        let shape = berth_manifest::reshape(&manifest, &template.lane.shape)?;
        let placement = self
            .resized_placement(allocation, &shape, cores)
            .map_err(|why| FieldError::new("", format!("was not resized: {why}")))?;
        let size = PodSize { patch, shape, placement };
        if allocation.executor == Executor::None {
            self.set_size(uid, size);
        } else {
            self.set_placement(uid, allocation.placement.covering(&size.placement));
            let limits = berth_manifest::limits_by_container(&manifest)?;
            let fallback = allocation.placement.clone();
            resize.pending = Some(PendingResize { size, limits, fallback });
        }
        self.set_resize_state(uid, resize);
        Ok(true)
    }

    fn target_for(
        &self,
        allocation: &AllocationRow,
        template: &PodTemplate,
        container: &str,
        changes: &BTreeMap<String, String>,
    ) -> Result<Target, FieldError> {
        let present = patch_of(template);
        let manifest = patched(template, &present);
        let (path, resources) = berth_manifest::resized_resources(&manifest, container, changes)?;
        let mut patch = present.clone();
        patch.retain(|step| step["path"] != path);
        patch.push(json!({"op": "add", "path": path, "value": resources}));

        if let Some(pending) = allocation.resize.as_ref().and_then(|resize| resize.pending.as_ref())
        {
            let is_relative = changes.values().any(|change| change.starts_with(['+', '-']));
            if pending.size.patch == patch && !is_relative {
                return Ok(Target::AlreadyPending);
            }
            return Err(FieldError::new("", "has a resize that its agent has yet to answer"));
        }
        let unchanged = berth_manifest::resized_resources(&manifest, container, &BTreeMap::new());
        if unchanged.is_ok_and(|(_, unchanged)| unchanged == resources) {
            return Ok(Target::Unchanged);
        }
        let node = self.state.node_name(allocation.placement.node);
        let lease = self.state.agents.get(node).map(|agent| agent.lease);
        if allocation.executor != Executor::None && lease != Some(Lease::Ready) {
            return Err(FieldError::new("", format!("is on node {node}, whose agent is silent")));
        }
        let cores = allocation.placement.cores.clone();
        let undo = Some(Undo::Size { patch: present, cores: cores.clone() });
        Ok(Target::Size { patch, cores, undo })
    }

    /// The pod's placement at its new size, or why it may not have that. It may always shrink.
    fn resized_placement(
        &self,
        allocation: &AllocationRow,
        shape: &Shape,
        cores: PinnedCores,
    ) -> Result<Placement, String> {
        let present = &allocation.placement;
        let mut node = self.state.usage.nodes.get(&present.node).cloned().unwrap_or_default();
        let is_overbooked = node.is_overbooked();
        node.remove(present);
        let resized = Placement { cores, ..present.clone() }.resized(&node, shape)?;
        let both = present.covering(&resized);
        if both == *present {
            return Ok(resized);
        }

        let mut growth = both.charge();
        growth.add_all(&present.charge(), -1);
        check_limits(&self.state.usage, &allocation.queue, &growth)?;
        if let Some(obstacle) = present.obstacle_to(&both, &node) {
            return Err(obstacle);
        }
        if is_overbooked {
            return Err("its node is over capacity".to_owned());
        }
        let reservations = self.state.reservations.values();
        let mut reserved = reservations.flat_map(|reservation| reservation.placements());
        if reserved.any(|placement| placement.node == present.node) {
            return Err("room on its node is held for a waiting group".to_owned());
        }
        Ok(resized)
    }

    /// Applies the agent's answer, if that is for the resize that is pending.
    pub fn complete_resize(&mut self, uid: PodUid, result: &ResizeResult) {
        let allocation = self.allocation(uid).filter(|allocation| allocation.is_placed());
        let Some(mut resize) = allocation.and_then(|row| row.resize.as_deref().cloned()) else {
            return;
        };
        let number = resize.number;
        let Some(pending) = resize.pending.take_if(|_| number == result.number) else { return };
        if let Some(why) = &result.failure {
            let failure = Some(format!("its agent could not apply it: {}", sanitize(why)));
            resize.failure = Some(ResizeResult { number, failure });
            resize.undo = None;
            self.set_placement(uid, pending.fallback);
        } else {
            self.set_size(uid, pending.size);
        }
        self.set_resize_state(uid, resize);
    }

    pub fn set_plugin_allocations(
        &mut self,
        ticket: ResizeTicket,
        allocations: &PluginAllocations,
        undo: Option<Undo>,
    ) -> Result<(), Rejection> {
        let run = RunId { pod: PodUid(ticket.pod), attempt: ticket.attempt };
        let allocation = self.state.running_allocation(run.pod)?;
        let resize = allocation.resize.as_deref().cloned().unwrap_or_default();
        if allocation.owner != run || resize.number != ticket.number || resize.is_pending() {
            return Err(Rejection::Raced);
        }
        self.set_resize_state(run.pod, ResizeState { undo, ..resize });
        if let Some(allocation) = self.allocation_mut(run.pod) {
            allocation.plugin_allocations = Some(allocations.clone());
        }
        Ok(())
    }

    /// The size goes into the template too, so that the pod keeps it if it is evicted.
    fn set_size(&mut self, uid: PodUid, PodSize { patch, shape, placement }: PodSize) {
        let mut template = PodTemplate::clone(&self.state.templates[&uid]);
        let Lane { namespace, queue, binding, .. } = &*template.lane;
        // The pod may have been relabelled while its agent was applying the size.
        let shape = Shape { attributes: template.lane.shape.attributes.clone(), ..shape };
        template.lane = Arc::new(Lane::new(namespace, queue, binding.as_deref(), Arc::new(shape)));
        template.source.assignment.patch = if patch.is_empty() {
            None
        } else {
            Some(serde_json::value::to_raw_value(&patch).expect("a patch is JSON"))
        };
        self.set_template(uid, Arc::new(template));
        self.set_placement(uid, placement);
    }

    /// The pod keeps the devices that plugins gave it.
    fn set_placement(&mut self, uid: PodUid, mut placement: Placement) {
        let Some(allocation) = self.allocation_mut(uid) else { return };
        placement.set_plugin_devices(allocation.plugin_devices().cloned());
        allocation.placement = placement;
    }

    fn set_resize_state(&mut self, uid: PodUid, resize: ResizeState) {
        if let Some(allocation) = self.allocation_mut(uid) {
            allocation.resize = Some(Arc::new(resize));
        }
    }
}

fn patch_of(template: &PodTemplate) -> Vec<Value> {
    let patch = template.source.assignment.patch.as_ref().map_or("[]", |patch| patch.get());
    serde_json::from_str(patch).expect("a JSON patch is an array")
}

fn patched(template: &PodTemplate, patch: &[Value]) -> Value {
    let manifest = serde_json::from_str(&template.source.manifest);
    let mut manifest = manifest.expect("a stored manifest is JSON");
    let patch: json_patch::Patch =
        serde_json::from_value(json!(patch)).expect("Berth wrote the patch");
    json_patch::patch(&mut manifest, &patch).expect("a pod's patch only adds fields to the spec");
    manifest
}

fn check_limits(usage: &ClusterUsage, queue: &str, growth: &Amounts) -> Result<(), String> {
    for (name, queue) in usage.ancestry(queue) {
        if let Some((queue, (resource, left))) = queue.zip(usage.exceeded_limit(name, growth)) {
            let limit = format_amount(resource, queue.limit.get(resource));
            let left = format_amount(resource, left.max(0));
            let more = format_amount(resource, growth.get(resource));
            return Err(format!(
                "queue \"{name}\" is limited to {limit} {resource}: {left} is left, and it needs {more} more"
            ));
        }
    }
    Ok(())
}
