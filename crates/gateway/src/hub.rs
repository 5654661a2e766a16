//! Wakes the calls that wait on one node or one pod. One reader of the journal serves them all.

use std::sync::Arc;
use std::time::Duration;

use berth_bus::NewsListener;
use berth_ledger::Ledger;
use berth_model::node::NodeId;
use berth_model::HashMap;
use futures_util::{Stream, StreamExt};
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::watch;
use uuid::Uuid;

const LOOK_EVERY: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Subject {
    Node(NodeId),
    Pod(Uuid),
}

#[derive(Default)]
pub struct Hub(Mutex<HashMap<Subject, watch::Sender<()>>>);

impl Hub {
    fn subjects(&self) -> MutexGuard<'_, HashMap<Subject, watch::Sender<()>>> {
        self.0.lock()
    }

    /// Call it before reading the ledger, not after.
    pub fn listen(&self, subject: Subject) -> watch::Receiver<()> {
        self.subjects().entry(subject).or_default().subscribe()
    }

    fn wake(&self, woken: impl Iterator<Item = Subject>) {
        let subjects = self.subjects();
        woken
            .filter_map(|subject| subjects.get(&subject))
            .for_each(|waiting| waiting.send_replace(()));
    }

    fn wanted(&self) -> Vec<Subject> {
        let mut subjects = self.subjects();
        subjects.retain(|_, waiting| !waiting.is_closed());
        subjects.keys().copied().collect()
    }

    pub async fn follow_journal(self: Arc<Self>, ledger: Ledger, mut news: NewsListener) {
        let (mut stirs, is_pod) =
            (ledger.stirs(), |subject: &Subject| matches!(subject, Subject::Pod(_)));
        loop {
            news.wait(LOOK_EVERY).await;
            let wanted = self.wanted();
            if wanted.is_empty() {
                stirs = ledger.stirs();
                continue;
            }
            let with_pods = wanted.iter().any(is_pod);
            match stirs.next(with_pods).await {
                Ok(has_writes) if has_writes.everything => self.wake(self.wanted().into_iter()),
                Ok(has_writes) => {
                    self.wake(has_writes.nodes.into_iter().map(Subject::Node));
                    self.wake(has_writes.pods.into_iter().map(Subject::Pod));
                    if !with_pods {
                        // Those that came meanwhile may have missed something.
                        self.wake(self.wanted().into_iter().filter(is_pod));
                    }
                }
                Err(error) => tracing::debug!("{}", berth_runtime::describe(&error)),
            }
        }
    }

    pub async fn follow_output(self: Arc<Self>, printers: impl Stream<Item = Uuid>) {
        printers.for_each(async |pod| self.wake([Subject::Pod(pod)].into_iter())).await;
    }
}
