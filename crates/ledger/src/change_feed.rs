//! Follows the journal for requests that wait on one node or one pod.

use berth_model::node::NodeId;
use uuid::Uuid;

use crate::journal::{self, PodsWanted, Position};
use crate::{Ledger, Result};

/// Yields only the ids of the nodes and pods that have changed, to wake the requests that wait on
/// them. Unlike [`crate::ViewFeed`], it never reads the objects.
pub struct ChangeFeed {
    ledger: Ledger,
    position: Option<Position>,
}

pub struct ChangedObjects {
    pub everything: bool,
    pub nodes: Vec<NodeId>,
    pub pods: Vec<Uuid>,
}

impl Ledger {
    pub fn change_feed(&self) -> ChangeFeed {
        ChangeFeed { ledger: self.clone(), position: None }
    }
}

impl ChangeFeed {
    /// What changed since the last call. The first call sets `everything`.
    pub async fn next(&mut self, with_pods: bool) -> Result<ChangedObjects> {
        let wanted = if with_pods { PodsWanted::All } else { PodsWanted::None };
        let unseen =
            journal::unseen(&self.ledger.pool, self.position.as_ref(), &[], wanted).await?;
        self.position = Some(unseen.position);
        let nodes = unseen.touched.nodes.into_iter().chain(unseen.touched.evicting_nodes).collect();
        Ok(ChangedObjects { everything: unseen.touched.everything, nodes, pods: unseen.pods })
    }
}
