//! Brings the node's table of runs in line with the desired state, and gives each run a worker.

use std::collections::BTreeMap;
use std::sync::Arc;

use berth_model::run::{DesiredRun, DesiredState, RunId};
use berth_runtime::Process;

use crate::host::processes::no_process;
use crate::node::Node;
use crate::node::state::{Phase, Run};
use crate::pod_worker::{PodWorker, restore_devices};
use crate::run_spec::RunSpec;
use crate::store::{self, Checkpoint, RunDir, SupervisorRecord};
use crate::supervisor;

/// Takes over the runs that an earlier agent left. Only the disk and `/proc` are read, so that this
/// works while the gateway cannot be reached.
pub fn adopt_runs(node: &Arc<Node>) {
    let mut found: BTreeMap<RunId, (RunDir, Option<Process>)> =
        RunDir::all_in(&node.state_dir).map(|dir| (dir.id, (dir, None))).collect();
    for (dir, supervisor) in supervisor::find_all() {
        if dir.path == RunDir::of(&node.state_dir, dir.id).path {
            found.insert(dir.id, (dir, Some(supervisor)));
        }
    }
    for (dir, supervisor) in found.into_values() {
        let checkpoint: Option<Checkpoint> = store::read(&dir.path);
        match &checkpoint {
            Some(Checkpoint { desired, allocations }) => {
                restore_devices(node, desired, allocations.clone())
            }
            None => {
                tracing::warn!(run = %dir.id, "its checkpoint is damaged; nothing starts until the ledger's copy is here")
            }
        }
        let recorded =
            || store::read::<SupervisorRecord>(&dir.path).map(|record| record.supervisor);
        let supervisor = supervisor.or_else(recorded).unwrap_or_else(no_process);
        add_run(node, dir, checkpoint.map(|checkpoint| checkpoint.desired), Some(supervisor));
    }
}

/// Has no await, so every device that the ledger has allocated is recorded before a new pod can be
/// given one.
pub fn apply(node: &Arc<Node>, desired_state: DesiredState) {
    node.gpus.follow(&desired_state);
    for desired in &desired_state.runs {
        let known = node.state.borrow().runs.get(&desired.id).cloned();
        match known {
            Some(run) if run.desired.is_some() || run.phase == Phase::Finished => {
                update_shares(node, desired)
            }
            Some(run) => repair_checkpoint(node, &run.dir, desired),
            None => add_desired_run(node, desired),
        }
    }
    node.state.send_modify(|state| {
        node.devices.retain_pods(&state.runs.keys().copied().collect());
        for run in state.runs.values() {
            run.changed.notify_one();
        }
        state.desired = Some(Arc::new(desired_state));
    });
}

/// A resize changes a run's shares of its cards. Only a ledger that has been restored from a backup
/// can name other cards, and the run does not move to other cards.
fn update_shares(node: &Node, desired: &DesiredRun) {
    node.update_run(desired.id, |run| {
        let Some(current) = &mut run.desired else { return };
        let current_ids = current.cards.iter().map(|card| &card.id);
        if current_ids.eq(desired.cards.iter().map(|card| &card.id)) {
            Arc::make_mut(current).cards.clone_from(&desired.cards);
            node.caps.update(desired);
        }
    });
}

/// Replaces a damaged checkpoint with the ledger's copy.
fn repair_checkpoint(node: &Node, dir: &RunDir, desired: &DesiredRun) {
    restore_devices(node, desired, desired.recorded_devices.clone());
    let checkpoint =
        Checkpoint { desired: desired.clone(), allocations: desired.recorded_devices.clone() };
    let _ = store::write(&dir.path, &checkpoint);
    node.update_run(desired.id, |run| run.desired = Some(Arc::new(desired.clone())));
}

fn add_desired_run(node: &Arc<Node>, desired: &DesiredRun) {
    restore_devices(node, desired, desired.recorded_devices.clone());
    let dir = RunDir::of(&node.state_dir, desired.id);
    if !desired.has_started {
        return add_run(node, dir, Some(desired.clone()), None);
    }
    // An earlier agent may have started the run from another folder.
    let running = supervisor::find_all().into_iter().find(|(dir, _)| dir.id == desired.id);
    let (dir, supervisor) = running.unwrap_or_else(|| (dir, no_process()));
    add_run(node, dir, Some(desired.clone()), Some(supervisor));
}

/// With no `supervisor`, the worker admits and starts the run.
fn add_run(
    node: &Arc<Node>,
    dir: RunDir,
    desired: Option<DesiredRun>,
    supervisor: Option<Process>,
) {
    let spec = supervisor.as_ref().and_then(|_| store::read::<RunSpec>(&dir.path));
    let run = Run {
        phase: if supervisor.is_some() { Phase::Active } else { Phase::Pending },
        port: spec.and_then(|spec| spec.rendezvous_port),
        usage: supervisor.as_ref().and_then(|_| store::read(&dir.path)),
        dir,
        desired: desired.map(Arc::new),
        overrun: None,
        changed: Arc::default(),
        watch: None,
    };
    node.state.send_modify(|state| {
        state.runs.insert(run.dir.id, run.clone());
    });
    tokio::spawn(PodWorker::new(node.clone(), run).run(supervisor));
}
