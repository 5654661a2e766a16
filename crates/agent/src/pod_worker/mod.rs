//! The agent's task for one run: it admits the run, syncs with the supervisor, and reports the end.

mod admission;
mod output;
mod sync;
mod transfers;

use std::sync::Arc;
use std::time::Duration;

pub use admission::restore_devices;
use berth_model::pod::Outcome;
use berth_model::run::{DesiredRun, RunEvent, RunStatus};
use berth_runtime::Process;
use tokio::time::timeout;

use self::sync::SupervisorSync;
use crate::host::processes::no_process;
use crate::node::Node;
use crate::node::state::{NodeState, Phase, Run};

/// How often an event is sent again while the desired state does not reflect the event. Shorter
/// than the pause in placement after a restore of the ledger.
const RESEND_INTERVAL: Duration = Duration::from_secs(2);

pub struct PodWorker {
    node: Arc<Node>,
    /// The run as it was when the worker began. The current one is in the node's state.
    run: Run,
}

impl PodWorker {
    pub fn new(node: Arc<Node>, run: Run) -> Self {
        Self { node, run }
    }

    /// With no `supervisor`, the run has yet to be started.
    pub async fn run(self, supervisor: Option<Process>) {
        let is_launched_here = supervisor.is_none() && self.run.desired.is_some();
        let started = match (supervisor, &self.run.desired) {
            (None, Some(desired)) => self.start_unless_cancelled(desired).await,
            (supervisor, _) => Ok(supervisor.unwrap_or_else(no_process)),
        };
        let last_event = match started {
            Ok(supervisor) => {
                SupervisorSync::new(&self.node, &self.run, supervisor, is_launched_here)
                    .until_exit()
                    .await
            }
            Err(event) => event,
        };
        self.finish(last_event).await;
    }

    async fn start_unless_cancelled(&self, desired: &DesiredRun) -> Result<Process, RunEvent> {
        let id = self.run.dir.id;
        let is_cancelled = |state: &NodeState| {
            state.is_unlisted(id) || state.controls(id).is_some_and(|controls| controls.should_stop)
        };
        let cancelled = async {
            let _ = self.node.state.subscribe().wait_for(is_cancelled).await;
        };
        tokio::select! {
            biased;
            () = cancelled => Err(RunEvent::Status(RunStatus {
                outcome: Some(Outcome::Failed),
                was_stopped: true,
                ..RunStatus::default()
            })),
            started = admission::start(&self.node, &self.run.dir, desired) => started,
        }
    }

    async fn finish(&self, last_event: RunEvent) {
        let node = &self.node;
        let id = self.run.dir.id;
        tracing::debug!(run = %id, "{last_event:?}");

        // No await comes between the release and the queueing of the event, so the ledger learns of
        // this run's end before it learns that another run has the devices.
        node.devices.release(id);
        node.caps.remove(id);
        node.update_run(id, |run| run.phase = Phase::Finished);
        node.reporter.send(id, last_event.clone()).await;
        self.run.dir.remove();
        // A restore of the ledger may lose the event.
        let mut state = node.state.subscribe();
        while timeout(RESEND_INTERVAL, state.wait_for(|state| state.is_unlisted(id))).await.is_err()
        {
            node.reporter.send(id, last_event.clone()).await;
        }
        node.state.send_modify(|state| {
            state.runs.remove(&id);
        });
    }
}
