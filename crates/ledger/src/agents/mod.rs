//! Nodes that have an agent: joining, reports, and what the agent's facts make of the node.

mod leases;
mod maintenance;
mod orders;
mod output;
mod runs;

use berth_model::allocation::EvictionCause;
use berth_model::amounts::Amounts;
use berth_model::node::{Inventory, NodeSpec};
use berth_model::node_info::{Health, Lease, NodeInfo};
use berth_model::object::Kind;
use berth_model::run::{Report, ReportResponse};
use berth_model::{HashMap, names};
pub use leases::Leases;
pub use maintenance::NodeAction;
pub use orders::{Stirred, Stirs};
pub use output::{OutputPiece, OutputTable};
use uuid::Uuid;

use crate::books::column;
use crate::changes::{self, Deed};
use crate::error::{Step, from_json, to_json};
use crate::objects::ObjectRow;
use crate::write::{References, Write};
use crate::{Error, Ledger, Result};

pub struct Agent {
    machine: String,
    process: Option<Uuid>,
    pub lease: Lease,
    facts: NodeInfo,
}

impl Agent {
    /// Whether pods may be placed on its node. A kubelet must have taken in its cards.
    pub fn serves(&self, node: &NodeSpec) -> bool {
        let is_registered =
            |offered: &Amounts| self.facts.cards().is_empty() || offered.get(names::GPU_SLOT) > 0;
        self.lease == Lease::Ready
            && self.facts.trouble.is_none()
            && self.facts.serves_kubelet == node.is_mirrored()
            && node.kubelet.as_ref().is_none_or(is_registered)
    }

    /// A kubelet knows best of all but the cards.
    pub fn inventory_of(&self, node: &NodeSpec) -> Inventory {
        match node.kubelet.clone() {
            Some(capacity) => {
                Inventory { capacity, model: node.gpu_model().to_owned(), ..self.facts.inventory() }
            }
            None => self.facts.inventory(),
        }
    }
}

impl Ledger {
    /// All of a report is taken in together, its facts first. `actor` is the name of its token.
    pub async fn take_report(
        &self,
        node: &str,
        actor: &str,
        report: Report,
    ) -> Result<ReportResponse> {
        let is_known = sqlx::query("SELECT FROM agents WHERE node = $1").bind(node);
        let is_first = report.machine.is_some()
            && is_known.fetch_optional(&self.pool).await.step("looking for an agent")?.is_none();
        let mut tx = self.pool.begin().await.step("beginning to take a report")?;
        // With no row to lock yet, only this keeps an apply of the node from overlooking the agent.
        let references = if is_first { References::Changes } else { References::Uses };
        let mut write = Write::begin(&mut tx, references).await?;

        let before = write.lock_agents(&[node]).await?.remove(node);
        let agent = agent_after(before.as_ref(), &report)?;
        let has_new_facts = before.as_ref().is_none_or(|before| before.facts != agent.facts);
        sqlx::query(
            "INSERT INTO agents (node, machine, process, state, heard_at, facts, usage) VALUES ($1, $2, $3, $4, now(), coalesce($5, ''), $6)
             ON CONFLICT (node) DO UPDATE SET machine = $2, process = $3, state = $4, heard_at = now(),
                 facts = coalesce($5, agents.facts), usage = coalesce($6, agents.usage)",
        )
        .bind(node)
        .bind(&agent.machine)
        .bind(agent.process)
        .bind(agent.lease.name())
        .bind(has_new_facts.then(|| to_json(&agent.facts)))
        .bind(report.usage.as_ref().map(to_json))
        .execute(&mut *write.connection)
        .await
        .step("storing an agent's report")?;

        let is_restated = has_new_facts
            || report.machine.is_some()
            || before.as_ref().is_some_and(|before| before.lease != agent.lease);
        if is_restated {
            let mut spec = write.spec_of_joining(node, actor).await?;
            let old_labels = before.iter().flat_map(|before| before.facts.labels(node).into_keys());
            if !spec.is_mirrored() {
                old_labels.for_each(|key| drop(spec.labels.remove(&key)));
            }
            write.restate_with_agent(spec, &agent).await?;
        }
        if has_new_facts {
            write.store_devices(node, &agent.facts).await?;
            write.evict_from_failed_cards(node, &agent.facts).await?;
        }
        let mut answer = ReportResponse::default();
        for (id, news) in &report.runs {
            answer.stands.push(write.take_run_news(node, *id, news).await?);
        }
        if is_restated || !report.runs.is_empty() {
            write.finish().await?;
        }
        if before.is_none() {
            // Now that its book is locked, no placement can come between.
            let adopt = sqlx::query(
                "UPDATE claims SET has_agent = true WHERE node = (SELECT id FROM node_books WHERE name = $1)",
            );
            adopt.bind(node).execute(&mut *tx).await.step("handing a node's pods to its agent")?;
        }
        tx.commit().await.step("committing a report")?;
        Ok(answer)
    }
}

/// Processes' ids rise with time. The ledger knows of an older one only after a backup is restored.
fn not_the_agent((known, machine): (Option<Uuid>, String), calling: Uuid) -> Error {
    match known > Some(calling) {
        true => Error::OtherAgent(format!(
            "another agent, on machine {machine}, has taken over as this node"
        )),
        false => Error::NotJoined,
    }
}

/// On one machine the newest agent wins. Another machine must wait for the node to fall silent.
fn agent_after(before: Option<&Agent>, report: &Report) -> Result<Agent> {
    let machine = match (before, &report.machine) {
        (None, None) => return Err(Error::NotJoined),
        (Some(before), Some(machine))
            if before.machine != *machine && before.lease == Lease::Ready =>
        {
            return Err(Error::OtherAgent(
                "an agent on another machine is running as this node".into(),
            ));
        }
        (_, Some(machine)) => machine,
        (Some(before), None) if before.process == Some(report.process) => &before.machine,
        (Some(before), None) => {
            return Err(not_the_agent((before.process, before.machine.clone()), report.process));
        }
    };
    Ok(Agent {
        machine: machine.clone(),
        process: (!report.is_leaving).then_some(report.process),
        lease: if report.is_leaving { Lease::Silent } else { Lease::Ready },
        facts: report
            .facts
            .as_ref()
            .or(before.map(|own| &own.facts))
            .ok_or(Error::NotJoined)?
            .clone(),
    })
}

impl Write<'_> {
    pub async fn lock_agents(&mut self, nodes: &[&str]) -> Result<HashMap<String, Agent>> {
        let rows = sqlx::query_as(
            "SELECT node, machine, process, state, facts FROM agents WHERE node = ANY ($1) ORDER BY node FOR UPDATE",
        );
        let rows: Vec<(String, String, Option<Uuid>, String, String)> =
            rows.bind(nodes).fetch_all(&mut *self.connection).await.step("locking agents")?;
        let agent = |(node, machine, process, state, facts): (_, _, _, String, String)| {
            Ok((
                node,
                Agent { machine, process, lease: Lease::named(&state), facts: from_json(&facts)? },
            ))
        };
        rows.into_iter().map(agent).collect()
    }

    async fn spec_of(&mut self, node: &str) -> Result<Option<NodeSpec>> {
        let stored = self.existing(Kind::Node, &[("", node)]).await?;
        stored.get("", node).map(|row| from_json(&row.spec)).transpose()
    }

    /// Creates the Node, if nobody has applied one.
    async fn spec_of_joining(&mut self, node: &str, actor: &str) -> Result<NodeSpec> {
        if let Some(spec) = self.spec_of(node).await? {
            return Ok(spec);
        }
        let manifest =
            serde_json::json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": node}});
        self.store_objects(
            Kind::Node,
            &[ObjectRow::new("", node, &manifest.to_string(), String::new())],
        )
        .await?;
        changes::record(self.connection, actor, &[Deed::new("joined", "Node", "", node)]).await?;
        Ok(NodeSpec { name: node.to_owned(), ..NodeSpec::default() })
    }

    /// The agent's inventory overrides that of the manifest, and off Kubernetes so do its labels.
    pub async fn restate_with_agent(&mut self, mut spec: NodeSpec, agent: &Agent) -> Result<()> {
        if !spec.is_mirrored() {
            spec.labels.extend(agent.facts.labels(&spec.name));
        }
        spec.accounts = agent.facts.accounts.clone();
        spec.is_silent = !agent.serves(&spec);
        let store = sqlx::query(
            "UPDATE objects SET spec = $2 WHERE kind = 'Node' AND namespace = '' AND name = $1",
        );
        store
            .bind(&spec.name)
            .bind(to_json(&spec))
            .execute(&mut *self.connection)
            .await
            .step("restating a node")?;
        self.inventories.push((spec.name.clone(), Some(agent.inventory_of(&spec))));
        Ok(())
    }

    async fn store_devices(&mut self, node: &str, facts: &NodeInfo) -> Result<()> {
        let devices = facts
            .devices
            .iter()
            .flat_map(|(resource, all)| all.iter().map(move |own| (resource, own)));
        let devices: Vec<_> = devices.collect();
        let clear = sqlx::query("DELETE FROM agent_devices WHERE node = $1").bind(node);
        clear.execute(&mut *self.connection).await.step("clearing a node's devices")?;
        sqlx::query("INSERT INTO agent_devices SELECT $1, * FROM unnest($2::text[], $3::text[], $4::text[])")
            .bind(node)
            .bind(column(&devices, |(resource, _)| resource.as_str()))
            .bind(column(&devices, |(_, device)| device.id.as_str()))
            .bind(column(&devices, |(_, device)| to_json(device)))
            .execute(&mut *self.connection)
            .await
            .map(drop)
            .step("storing a node's devices")
    }

    async fn evict_from_failed_cards(&mut self, node: &str, facts: &NodeInfo) -> Result<()> {
        for card in facts.cards() {
            let Health::Failed(why) = &card.health else { continue };
            let pods = sqlx::query_scalar(
                "SELECT pod FROM claims WHERE has_agent AND node = (SELECT id FROM node_books WHERE name = $1)
                 AND grants::jsonb @> jsonb_build_array(jsonb_build_object('resource', $2::text, 'id', $3::text))",
            );
            let pods = pods.bind(node).bind(names::GPU).bind(&card.id);
            let pods: Vec<Uuid> =
                pods.fetch_all(&mut *self.connection).await.step("finding a card's pods")?;
            let message = format!("card {} of node {node} has failed: {why}", card.id);
            self.evict_with_gangs(&pods, EvictionCause::DeviceFailed, &message).await?;
        }
        Ok(())
    }

    /// For nodes that are being deleted. An agent that still runs joins again.
    pub async fn forget_agents(&mut self, nodes: &[&str]) -> Result<()> {
        let stopping = sqlx::query_scalar(
            "WITH gone AS (DELETE FROM agents WHERE node = ANY ($1)), devices AS (DELETE FROM agent_devices WHERE node = ANY ($1))
             SELECT pod FROM claims JOIN node_books n ON n.id = node WHERE n.name = ANY ($1) AND has_agent AND state = 'deleted'",
        );
        let stopping: Vec<Uuid> = stopping
            .bind(nodes)
            .fetch_all(&mut *self.connection)
            .await
            .step("forgetting agents")?;
        self.requeue(&stopping).await
    }
}
