//! Loads nodes, agents, queues, bindings, usage and reservations.

use std::collections::BTreeSet;

use berth_lifecycle::agent::{AgentRow, HeartbeatWindow};
use berth_model::changes::Changes;
use berth_model::node::NodeId;
use berth_model::node_info::Lease;
use berth_model::queue::BindingKey;
use uuid::Uuid;

use super::Loader;
use crate::error::Step;
use crate::json::from_json;
use crate::objects::read_catalog;
use crate::sql::timestamp;
use crate::usage::LockedUsage;
use crate::{Result, reservations, scheduler_rows};

struct StoredAgent {
    node: String,
    machine: String,
    /// The agent's instance id.
    process: Option<Uuid>,
    state: String,
    last_heartbeat: i64,
    info: String,
}

impl Loader<'_> {
    pub async fn lock_agents(&mut self, nodes: &[String]) -> Result<()> {
        let agents = sqlx::query_as!(
            StoredAgent,
            r#"SELECT node, machine, process, state, epoch_millis(heard_at) AS "last_heartbeat!", facts AS info
               FROM agents WHERE node = ANY ($1) ORDER BY node FOR UPDATE"#,
            nodes,
        );
        for agent in agents.fetch_all(&mut *self.connection).await.step("locking agents")? {
            self.add_agent(agent)?;
        }
        Ok(())
    }

    /// The agent is not locked, since its lock would have to come before the pod's.
    pub async fn read_node_and_agent(&mut self, id: NodeId) -> Result<()> {
        let name = sqlx::query_scalar!("SELECT name FROM node_books WHERE id = $1", id.0);
        let name = name.fetch_one(&mut *self.connection).await.step("finding a node")?;
        let agent = sqlx::query_as!(
            StoredAgent,
            r#"SELECT node, machine, process, state, epoch_millis(heard_at) AS "last_heartbeat!", facts AS info
               FROM agents WHERE node = $1"#,
            name,
        );
        if let Some(agent) =
            agent.fetch_optional(&mut *self.connection).await.step("reading an agent")?
        {
            self.add_agent(agent)?;
        }
        self.loaded.state.node_ids.insert(name, id);
        Ok(())
    }

    fn add_agent(&mut self, stored: StoredAgent) -> Result<()> {
        let agent = AgentRow {
            machine: stored.machine,
            instance_id: stored.process,
            lease: Lease::named(&stored.state),
            last_heartbeat: timestamp(stored.last_heartbeat),
            info: from_json(&stored.info)?,
        };
        self.loaded.state.agents.insert(stored.node, agent);
        Ok(())
    }

    pub async fn read_heartbeat_window(&mut self) -> Result<()> {
        let row = sqlx::query!(
            r#"SELECT epoch_millis(since) AS "opened_at!", epoch_millis(at) AS "last_batch_at!" FROM listening"#
        );
        let row =
            row.fetch_one(&mut *self.connection).await.step("reading the heartbeat window")?;
        self.loaded.state.heartbeat_window = HeartbeatWindow {
            opened_at: timestamp(row.opened_at),
            last_batch_at: timestamp(row.last_batch_at),
        };
        Ok(())
    }

    pub async fn read_node_ids(&mut self, nodes: &[String]) -> Result<()> {
        if nodes.is_empty() {
            return Ok(());
        }
        let rows = sqlx::query!("SELECT name, id FROM node_books WHERE name = ANY ($1)", nodes);
        let rows = rows.fetch_all(&mut *self.connection).await.step("finding nodes")?;
        self.loaded.state.node_ids.extend(rows.into_iter().map(|row| (row.name, NodeId(row.id))));
        Ok(())
    }

    pub async fn read_node_specs(&mut self, nodes: &[String]) -> Result<()> {
        let rows = sqlx::query!(
            "SELECT name, spec FROM objects WHERE kind = 'Node' AND namespace = '' AND name = ANY ($1)",
            nodes,
        );
        for row in rows.fetch_all(&mut *self.connection).await.step("reading nodes")? {
            self.loaded.state.node_specs.insert(row.name, from_json(&row.spec)?);
        }
        Ok(())
    }

    pub async fn read_queue_specs(&mut self) -> Result<()> {
        self.loaded.state.queues = read_catalog(self.connection).await?.queues;
        Ok(())
    }

    pub async fn read_bindings(&mut self, keys: BTreeSet<BindingKey>) -> Result<()> {
        let mut read = Changes::default();
        scheduler_rows::read_bindings(self.connection, Some(keys), &mut read).await?;
        let bindings = read.bindings.into_iter().map(|binding| (binding.key.clone(), binding));
        self.loaded.state.bindings.extend(bindings);
        Ok(())
    }

    /// With no `ids`, all of them.
    pub async fn read_reservations(&mut self, ids: Option<&[Uuid]>) -> Result<()> {
        for reservation in reservations::read(self.connection, ids).await? {
            self.loaded.state.reservations.insert(reservation.id(), reservation);
        }
        Ok(())
    }

    /// A usage row may exist before its object does, if a prebound pod names that.
    pub async fn create_usage_rows(&mut self, queues: &[String], nodes: &[String]) -> Result<()> {
        if !queues.is_empty() {
            let create = sqlx::query!(
                "INSERT INTO queue_books (name) SELECT unnest($1::text[]) ON CONFLICT DO NOTHING",
                queues,
            );
            create.execute(&mut *self.connection).await.step("creating queues' usage")?;
        }
        if !nodes.is_empty() {
            let create = sqlx::query!(
                "INSERT INTO node_books (name) SELECT unnest($1::text[]) ON CONFLICT DO NOTHING",
                nodes,
            );
            create.execute(&mut *self.connection).await.step("creating nodes' usage")?;
        }
        Ok(())
    }

    /// Locks usage, with all that is needed to check the queues' limits.
    pub async fn lock_usage_with_limits(
        &mut self,
        queues: BTreeSet<&str>,
        nodes: BTreeSet<NodeId>,
    ) -> Result<()> {
        let mut locked = LockedUsage::lock(self.connection, queues, nodes).await?;
        locked.sum_below_limits(self.connection).await?;
        self.set_usage(locked);
        Ok(())
    }

    /// Moves the usage into the state. The lock gets the changed rows back when the delta is stored.
    pub fn set_usage(&mut self, mut locked: LockedUsage) {
        self.loaded.state.usage = std::mem::take(&mut locked.usage);
        self.loaded.locked_usage = Some(locked);
    }
}
