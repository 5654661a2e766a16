//! Wakes the requests that wait on one node or one pod. One reader of the journal serves them all.

use std::sync::Arc;
use std::time::Duration;

use berth_bus::NotificationListener;
use berth_ledger::Ledger;
use berth_model::HashMap;
use berth_model::node::NodeId;
use futures_util::{Stream, StreamExt};
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::watch;
use uuid::Uuid;

const POLL_EVERY: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Watched {
    Node(NodeId),
    Pod(Uuid),
}

#[derive(Default)]
pub struct Notifier(Mutex<HashMap<Watched, watch::Sender<()>>>);

impl Notifier {
    fn senders(&self) -> MutexGuard<'_, HashMap<Watched, watch::Sender<()>>> {
        self.0.lock()
    }

    /// Subscribe before reading the ledger, or a change between the two is missed.
    pub fn subscribe(&self, watched: Watched) -> watch::Receiver<()> {
        self.senders().entry(watched).or_default().subscribe()
    }

    pub fn wake(&self, woken: impl Iterator<Item = Watched>) {
        let senders = self.senders();
        for sender in woken.filter_map(|watched| senders.get(&watched)) {
            sender.send_replace(());
        }
    }

    fn subscribed(&self) -> Vec<Watched> {
        let mut senders = self.senders();
        senders.retain(|_, sender| !sender.is_closed());
        senders.keys().copied().collect()
    }

    pub async fn follow_journal(
        self: Arc<Self>,
        ledger: Ledger,
        mut notifications: NotificationListener,
    ) {
        let mut feed = ledger.change_feed();
        let is_pod = |watched: &Watched| matches!(watched, Watched::Pod(_));
        loop {
            notifications.wait(POLL_EVERY).await;
            let subscribed = self.subscribed();
            if subscribed.is_empty() {
                feed = ledger.change_feed();
                continue;
            }
            let with_pods = subscribed.iter().any(is_pod);
            match feed.next(with_pods).await {
                Ok(changed) if changed.everything => self.wake(self.subscribed().into_iter()),
                Ok(changed) => {
                    self.wake(changed.nodes.into_iter().map(Watched::Node));
                    self.wake(changed.pods.into_iter().map(Watched::Pod));
                    if !with_pods {
                        // A pod's subscriber that arrived during this read may have missed a
                        // change.
                        self.wake(self.subscribed().into_iter().filter(is_pod));
                    }
                }
                Err(error) => tracing::debug!("{}", berth_runtime::describe(&error)),
            }
        }
    }

    pub async fn follow_output(self: Arc<Self>, pods_with_output: impl Stream<Item = Uuid>) {
        let mut pods_with_output = std::pin::pin!(pods_with_output);
        while let Some(pod) = pods_with_output.next().await {
            self.wake([Watched::Pod(pod)].into_iter());
        }
    }
}
