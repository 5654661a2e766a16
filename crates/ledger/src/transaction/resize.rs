//! The transactions and look-ups of a resize.

use berth_lifecycle::Command;
use berth_lifecycle::resize::{ResizeAction, ResizeOutcome, ResizeState, ResizeTicket, Undo};
use berth_model::node::NodeId;
use berth_model::plugins::PluginAllocations;
use berth_model::pod::PodUid;

use super::load::Loader;
use super::{CatalogLock, Transaction};
use crate::audit_log::AuditEvent;
use crate::error::Step;
use crate::json::or_default;
use crate::requests::RequestId;
use crate::{Error, Ledger, Result};

/// What a resource plugin needs to know to resize a pod.
pub struct RunningPod {
    pub ticket: ResizeTicket,
    pub node: (NodeId, String),
    pub plugin_allocations: PluginAllocations,
    pub undo: Option<Undo>,
}

impl Transaction {
    async fn find_pod(&mut self, (namespace, name): (&str, &str)) -> Result<PodUid> {
        let uid = sqlx::query_scalar!(
            "SELECT uid FROM pods WHERE namespace = $1 AND name = $2 FOR NO KEY UPDATE",
            namespace,
            name,
        );
        let uid = uid.fetch_optional(self.connection()).await.step("locking a pod")?;
        uid.map(PodUid).ok_or_else(|| {
            Error::NotFound(format!("pod {name:?} was not found in namespace {namespace:?}"))
        })
    }

    async fn audit_resize(&mut self, actor: &str, (namespace, name): (&str, &str)) -> Result<()> {
        self.log_changes(actor, &[AuditEvent::new("resized", "Pod", namespace, name)]).await
    }
}

/// Each `pod` is a namespace and a name.
impl Ledger {
    /// Either allocates the new size, or changes nothing.
    pub async fn resize(
        &self,
        request: RequestId<'_>,
        pod: (&str, &str),
        action: ResizeAction<'_>,
    ) -> Result<ResizeTicket> {
        let mut tx = self.begin_unlocked().await?;
        if let Some(ticket) = tx.earlier_response(request.id).await? {
            return Ok(ticket);
        }
        tx.lock_catalog(CatalogLock::Shared).await?;
        let uid = tx.find_pod(pod).await?;
        let (loaded, delta) = tx.run_on_rows(Command::Resize { pod: uid, action }).await?;
        let before = loaded.state.running_allocation(uid)?;
        let after = delta.allocations.get(&before.id).map_or(before, Box::as_ref);
        let ticket = after.resize_ticket(delta.accepted == [true]);
        if ticket.is_change {
            tx.audit_resize(request.actor, pod).await?;
        }
        tx.store_response(request.id, &ticket).await?;
        tx.commit().await?;
        Ok(ticket)
    }

    pub async fn resize_outcome(&self, ticket: ResizeTicket) -> Result<ResizeOutcome> {
        let stored = sqlx::query_scalar!(
            "SELECT resize FROM claims WHERE pod = $1 AND attempt = $2",
            ticket.pod,
            ticket.attempt,
        );
        match stored.fetch_optional(&self.pool).await.step("looking at a resize")? {
            Some(json) => Ok(or_default::<ResizeState>(json.as_deref())?.outcome(ticket)),
            None => Ok(ResizeOutcome::Failed("the pod no longer runs".to_owned())),
        }
    }

    pub async fn running_pod(&self, pod: (&str, &str)) -> Result<RunningPod> {
        let mut tx = self.begin(CatalogLock::Shared).await?;
        let uid = tx.find_pod(pod).await?;
        let mut loader = Loader::new(tx.connection());
        loader.lock_pods(vec![uid]).await?;
        let allocation = loader.loaded.state.running_allocation(uid)?.clone();
        let node = allocation.placement.node;
        loader.read_node_and_agent(node).await?;
        let name = loader.loaded.state.node_name(node).to_owned();
        tx.rollback().await?;
        Ok(RunningPod {
            ticket: allocation.resize_ticket(true),
            node: (node, name),
            plugin_allocations: allocation.plugin_allocations.unwrap_or_default(),
            undo: allocation.resize.and_then(|resize| resize.undo.clone()),
        })
    }

    /// Records the allocations that plugins have given to a pod, which must still be as `ticket` found it.
    pub async fn reallocate(
        &self,
        request: RequestId<'_>,
        pod: (&str, &str),
        ticket: ResizeTicket,
        (allocations, undo): (&PluginAllocations, Option<Undo>),
    ) -> Result<()> {
        let mut tx = self.begin(CatalogLock::Shared).await?;
        if tx.find_pod(pod).await? != PodUid(ticket.pod) {
            return Err(Error::Raced);
        }
        tx.run(Command::SetPluginAllocations { ticket, allocations, undo }).await?;
        tx.audit_resize(request.actor, pod).await?;
        tx.store_response(request.id, &ticket).await?;
        tx.commit().await
    }
}
