//! What the node should run, and what it does run.

use std::collections::BTreeMap;
use std::sync::Arc;

use berth_model::run::{DesiredRun, DesiredState, RunControls, RunId};
use inotify::WatchDescriptor;
use tokio::sync::Notify;

use crate::store::RunDir;
use crate::usage_history::UsageHistory;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    /// The run waits to be admitted.
    Pending,
    /// The run has devices, and perhaps processes.
    Active,
    /// The run is kept until the desired state omits it, so that it is not started again.
    Finished,
}

#[derive(Clone)]
pub struct Run {
    pub phase: Phase,
    pub dir: RunDir,
    /// `None` while the run's checkpoint is damaged.
    pub desired: Option<Arc<DesiredRun>>,
    /// A message, while the run uses more GPU memory than its share.
    pub overrun: Option<String>,
    /// The rendezvous port of a run that has cards and no gang.
    pub port: Option<u16>,
    /// `None` until the run has been measured.
    pub usage: Option<UsageHistory>,
    /// Wakes the run's worker.
    pub changed: Arc<Notify>,
    /// The inotify watch on `dir`.
    pub watch: Option<WatchDescriptor>,
}

#[derive(Default)]
pub struct NodeState {
    /// `None` until the gateway has answered once.
    pub desired: Option<Arc<DesiredState>>,
    pub runs: BTreeMap<RunId, Run>,
}

impl NodeState {
    /// Whether the desired state is known, and omits the run.
    pub fn is_unlisted(&self, id: RunId) -> bool {
        self.desired.as_ref().is_some_and(|desired| desired.of(id).is_none())
    }

    pub fn controls(&self, id: RunId) -> Option<&RunControls> {
        Some(&self.desired.as_ref()?.of(id)?.controls)
    }

    pub fn active_runs(&self) -> impl Iterator<Item = &Run> {
        self.runs.values().filter(|run| run.phase == Phase::Active)
    }

    /// False while a run that is unlisted, or whose devices are unknown, is active: such a run may
    /// be using the new pod's cards.
    pub fn may_start_pods(&self) -> bool {
        let Some(desired) = &self.desired else { return false };
        self.active_runs().all(|run| run.desired.is_some() && desired.of(run.dir.id).is_some())
    }
}
