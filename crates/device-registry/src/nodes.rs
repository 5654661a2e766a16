//! The transactions on nodes: agents' reports, leases, cordoning and draining.

use berth_ledger::{AuditEvent, CatalogLock, Error, Ledger, Result};
use berth_lifecycle::Command;
use berth_lifecycle::agent::{LeaseStatus, LeaseTimeouts};
use berth_model::HashSet;
use berth_model::request::Change;
use berth_model::run::{Report, ReportResponse};
use uuid::Uuid;

/// Bounds the pods that one transaction locks. The rest follow with the next heartbeats.
const LEASES_AT_ONCE: usize = 200;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum NodeAction {
    Cordon,
    Uncordon,
    /// With `force`, even of pods that are not preemptible.
    Drain {
        force: bool,
    },
}

/// Applies all of a report in one transaction. `actor` is the name of the agent's token.
pub async fn report(
    ledger: &Ledger,
    node: &str,
    actor: &str,
    report: &Report,
) -> Result<ReportResponse> {
    // With no agent's row to lock yet, only this keeps an apply of the node from overlooking the agent.
    let is_first = report.machine.is_some() && !ledger.has_agent(node).await?;
    let mut tx =
        ledger.begin(if is_first { CatalogLock::Exclusive } else { CatalogLock::Shared }).await?;
    if !tx.run(Command::ReportNode { node, report }).await?.new_nodes.is_empty() {
        tx.log_changes(actor, &[AuditEvent::new("joined", "Node", "", node)]).await?;
    }
    let mut response = ReportResponse::default();
    if !report.runs.is_empty() {
        let delta = tx.run(Command::ReportRuns { node, events: &report.runs }).await?;
        response.should_continue = delta.accepted;
    }
    tx.commit().await?;
    Ok(response)
}

/// Each heartbeat is a node with its agent's instance id. Leases are checked only when a batch comes,
/// even an empty one, since that shows that heartbeats can get through. Gives whether any changed.
pub async fn renew_leases(
    ledger: &Ledger,
    heartbeats: &[(String, Uuid)],
    timeouts: LeaseTimeouts,
) -> Result<bool> {
    let Some(before) = ledger.record_heartbeats(heartbeats).await? else { return Ok(false) };
    let window = before.window.extended(before.now, before.counts, timeouts);
    ledger.store_heartbeat_window(before.window, window).await?;

    let batch: HashSet<(&str, Option<Uuid>)> =
        heartbeats.iter().map(|(node, instance_id)| (node.as_str(), Some(*instance_id))).collect();
    let mut due = Vec::new();
    for agent in ledger.leases_to_check(timeouts.silent_after).await? {
        let status = LeaseStatus {
            lease: agent.lease,
            last_heartbeat: agent.last_heartbeat,
            is_in_batch: batch.contains(&(agent.node.as_str(), agent.instance_id)),
            has_pods: agent.has_pods,
        };
        if window.next_lease(status, timeouts).is_some() {
            due.push(agent.node);
        }
    }
    due.truncate(LEASES_AT_ONCE);
    if due.is_empty() {
        return Ok(false);
    }

    let mut tx = ledger.begin(CatalogLock::Shared).await?;
    let delta = tx.run(Command::CheckLeases { nodes: &due, heartbeats, timeouts }).await?;
    tx.commit().await?;
    for (node, agent) in delta.agents {
        if let Some(agent) = agent {
            tracing::info!(node, "the node is {}", agent.lease.name());
        }
    }
    Ok(true)
}

/// Gives how many pods are still on the node.
pub async fn maintain(
    ledger: &Ledger,
    node: &str,
    action: NodeAction,
    reason: &str,
    actor: &str,
) -> Result<usize> {
    let mut tx = ledger.begin(CatalogLock::Exclusive).await?;
    let cordoned = action != NodeAction::Uncordon;
    if berth_submission::set_cordoned(&mut tx, node, cordoned, reason, actor).await?
        == Change::NotFound
    {
        return Err(Error::no_node(node));
    }
    if let NodeAction::Drain { force } = action
        && tx.run(Command::Drain { node, force }).await?.accepted == [true]
    {
        tx.log_changes(actor, &[AuditEvent::new("drained", "Node", "", node)]).await?;
    }
    let pods = tx.count_pods_on(node).await?;
    tx.commit().await?;
    Ok(pods)
}
