//! Resizing a running pod. With an agent its claim has room for both sizes until the agent answers.

mod rebook;
mod running;

use std::collections::BTreeMap;

use berth_model::cpu_pinning::PinnedCores;
use berth_model::error::FieldError;
use berth_model::node::NodeId;
use berth_model::plugins::PluginParts;
use berth_model::resize::{Limits, ResizeResult, ResizeRequest};
use berth_model::shape::Shape;
use berth_model::placement::Placement;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use uuid::Uuid;

use crate::calls::{self, Asker};
use crate::changes::{self, Deed};
use crate::error::{Step, from_json, to_json};
use crate::write::{References, Write};
use crate::{Error, Ledger, Result};

/// Kept with the claim.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Resizing {
    number: u32,
    pub(crate) pending: Option<Pending>,
    failure: Option<ResizeResult>,
    undo: Option<Undo>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Pending {
    size: Size,
    limits: BTreeMap<String, Limits>,
    /// What is booked if the agent fails.
    fallback: Placement,
}

#[derive(Serialize, Deserialize)]
struct Size {
    /// From the submitted manifest to the effective one.
    patch: Vec<Value>,
    shape: Shape,
    placement: Placement,
}

/// How to take back the last resize.
#[derive(Clone, Serialize, Deserialize)]
pub enum Undo {
    Size {
        patch: Vec<Value>,
        cores: PinnedCores,
    },
    /// The parts as they were, and by plugin what was added to its usage.
    Plugins {
        parts: PluginParts,
        deltas: BTreeMap<String, Value>,
    },
}

pub enum ResizeWish<'a> {
    Resources {
        container: &'a str,
        changes: &'a BTreeMap<String, String>,
    },
    RollBack,
    /// Rolls back the resize of this number, if its agent has still not answered.
    GiveUp(u32),
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct ResizeTicket {
    pub pod: Uuid,
    attempt: i32,
    pub number: u32,
    pub is_change: bool,
}

pub enum ResizeOutcome {
    Pending,
    Applied,
    Failed(String),
}

/// What a resource plugin needs to know to resize a pod.
pub struct RunningPod {
    pub ticket: ResizeTicket,
    pub node: (NodeId, String),
    pub parts: PluginParts,
    pub undo: Option<Undo>,
}

impl Resizing {
    /// What its agent is to apply, with the pod's cores by then.
    pub(crate) fn order(self) -> Option<(ResizeRequest, PinnedCores)> {
        let Pending { size, limits, .. } = self.pending?;
        Some((ResizeRequest { number: self.number, limits }, size.placement.cores))
    }
}

impl Write<'_> {
    async fn finish_resize(self, actor: &str, (namespace, name): (&str, &str)) -> Result<()> {
        let deed = Deed::new("resized", "Pod", namespace, name);
        changes::record(self.connection, actor, &[deed]).await?;
        self.finish().await
    }
}

impl Ledger {
    /// Either books the new size, or changes nothing.
    pub async fn resize(
        &self,
        asker: Asker<'_>,
        pod: (&str, &str),
        wish: ResizeWish<'_>,
    ) -> Result<ResizeTicket> {
        let mut tx = self.pool.begin().await.step("beginning a resize")?;
        if let Some(ticket) = calls::recall(&mut tx, asker.call).await? {
            return Ok(ticket);
        }
        let mut write = Write::begin(&mut tx, References::Uses).await?;
        let running = write.lock_running(pod).await?;
        let refuse = |fault: FieldError| Error::from(fault.of(0, format!("Pod {}/{}", pod.0, pod.1)));
        let ticket = write.resize(&running, wish, refuse).await?;
        if ticket.is_change {
            write.finish_resize(asker.actor, pod).await?;
        }
        calls::remember(&mut tx, asker.call, &ticket).await?;
        tx.commit().await.map(|()| ticket).step("committing a resize")
    }

    pub async fn resize_outcome(&self, ticket: ResizeTicket) -> Result<ResizeOutcome> {
        let found = sqlx::query_scalar(
            "SELECT coalesce(resize, '{}') FROM claims WHERE pod = $1 AND attempt = $2",
        );
        let found = found.bind(ticket.pod).bind(ticket.attempt).fetch_optional(&self.pool).await;
        let Some::<String>(text) = found.step("looking at a resize")? else {
            return Ok(ResizeOutcome::Failed("the pod no longer runs".to_owned()));
        };
        let Resizing { number, pending, failure, .. } = from_json(&text)?;
        Ok(
            match failure
                .filter(|own| own.number == ticket.number && ticket.is_change)
                .and_then(|own| own.failure)
            {
                Some(why) => ResizeOutcome::Failed(why),
                None if pending.is_some() && number == ticket.number => ResizeOutcome::Pending,
                None => ResizeOutcome::Applied,
            },
        )
    }

    pub async fn running_pod(&self, pod: (&str, &str)) -> Result<RunningPod> {
        let mut tx = self.pool.begin().await.step("beginning to read a pod")?;
        let running = Write::begin(&mut tx, References::Uses).await?.lock_running(pod).await?;
        tx.commit().await.step("ending a read")?;
        let resizing = running.resizing()?;
        Ok(RunningPod {
            ticket: running.ticket(resizing.number, true),
            node: (running.claim.placement()?.node, running.node_name),
            parts: from_json(running.plugins.as_deref().unwrap_or("{}"))?,
            undo: resizing.undo,
        })
    }

    /// Records the parts that plugins have given to a pod, which must still be as `was` read.
    pub async fn reallocate(
        &self,
        asker: Asker<'_>,
        pod: (&str, &str),
        was: ResizeTicket,
        (parts, undo): (&PluginParts, Option<Undo>),
    ) -> Result<()> {
        let mut tx = self.pool.begin().await.step("beginning a resize")?;
        let mut write = Write::begin(&mut tx, References::Uses).await?;
        let running = write.lock_running(pod).await?;
        let resizing = running.resizing()?;
        if (running.claim.pod, running.attempt, resizing.number)
            != (was.pod, was.attempt, was.number)
            || resizing.pending.is_some()
        {
            return Err(Error::Raced);
        }
        let store = sqlx::query("UPDATE claims SET plugins = $2 WHERE pod = $1")
            .bind(was.pod)
            .bind(to_json(parts));
        store.execute(&mut *write.connection).await.step("storing a pod's parts")?;
        write.store_resizing(was.pod, &Resizing { undo, ..resizing }).await?;
        write.entry.touched.freed_nodes.insert(running.claim.placement()?.node);
        write.finish_resize(asker.actor, pod).await?;
        calls::remember(&mut tx, asker.call, &was).await?;
        tx.commit().await.step("committing a resize")
    }
}
