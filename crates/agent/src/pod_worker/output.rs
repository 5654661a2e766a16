//! Uploads a run's output, from the supervisor's files to the gateway.

use std::sync::Arc;
use std::time::{Duration, Instant};

use berth_model::run::RunStatus;
use tokio::sync::watch;
use tokio::time::sleep;

use super::transfers;
use crate::node::Node;
use crate::store::{RunDir, output};

/// Between two uploads of one pod, unless the pod has a backlog.
const POD_INTERVAL: Duration = Duration::from_millis(50);
/// Between two uploads of any pods, which keeps the node well within the gateway's default rate limit.
const NODE_INTERVAL: Duration = Duration::from_millis(15);
/// A chunk of this size means that the pod has a backlog.
const BACKLOG_BYTES: usize = 256 << 10;

/// Looks for new output whenever `statuses` is marked. Returns once the run has ended and all its
/// output is uploaded.
pub async fn upload(
    node: &Node,
    dir: &RunDir,
    mut statuses: watch::Receiver<RunStatus>,
    mut has_ended: watch::Receiver<bool>,
) {
    let id = dir.id;
    let mut offset = 0;
    loop {
        let is_last = *has_ended.borrow_and_update();
        let began = Instant::now();
        statuses.mark_unchanged();
        let Some((start, lines)) = output::next_chunk(&dir.path, offset) else {
            if is_last {
                return;
            }
            tokio::select! {
                _ = statuses.changed() => continue,
                _ = has_ended.changed() => continue,
            }
        };
        let lines = Arc::new(lines);
        let sending = lines.clone();
        let sent =
            transfers::call(node, move |client| client.send_output(id, start, &sending)).await;
        offset = sent.unwrap_or(start + lines.len() as u64);
        let throttle = async {
            if lines.len() < BACKLOG_BYTES {
                sleep(POD_INTERVAL.saturating_sub(began.elapsed())).await;
            }
            let _throttle = node.upload_throttle.lock().await;
            sleep(NODE_INTERVAL).await;
        };
        // An ended run is not throttled: its end is reported after its output, and its cards are
        // idle until then.
        tokio::select! {
            () = throttle => {}
            _ = has_ended.wait_for(|has_ended| *has_ended) => {}
        }
    }
}
