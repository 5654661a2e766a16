//! Resizing a running pod. With an agent its claim has room for both sizes until the agent answers.

use std::collections::BTreeMap;

use berth_model::{
    Amounts, Fault, Grant, Lane, Limits, NodeId, Pins, Placement, PluginParts, ResizeAnswer,
    ResizeOrder, Shape, format_amount, names, tidy,
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use uuid::Uuid;

use crate::books::Locked;
use crate::calls::{self, Asker};
use crate::changes::{self, Deed};
use crate::claims::{ClaimRow, unless_empty};
use crate::error::{Step, from_json, to_json};
use crate::write::{References, Write};
use crate::{Error, Ledger, Result, holds};

/// Kept with the claim.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Resizing {
    number: u32,
    pub(crate) pending: Option<Pending>,
    failure: Option<ResizeAnswer>,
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
        cores: Pins,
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

#[derive(sqlx::FromRow)]
struct Running {
    #[sqlx(flatten)]
    claim: ClaimRow,
    attempt: i32,
    grants: String,
    plugins: Option<String>,
    resize: Option<String>,
    has_agent: bool,
    is_heard: bool,
    node_name: String,
    namespace: String,
    manifest: String,
    patch: Option<String>,
    shape: String,
    labelled_queue: String,
    binding: Option<String>,
}

impl Running {
    fn resizing(&self) -> Result<Resizing> {
        from_json(self.resize.as_deref().unwrap_or("{}"))
    }

    fn booked(&self) -> Result<Placement> {
        Ok(Placement { grants: from_json(&self.grants)?, ..self.claim.placement()? })
    }

    fn patch(&self) -> Result<Vec<Value>> {
        from_json(self.patch.as_deref().unwrap_or("[]"))
    }

    fn patched(&self, patch: &[Value]) -> Result<Value> {
        let (mut pod, patch): (Value, json_patch::Patch) =
            (from_json(&self.manifest)?, serde_json::from_value(json!(patch))?);
        json_patch::patch(&mut pod, &patch).expect("a pod's patch only adds fields to the spec");
        Ok(pod)
    }

    fn ticket(&self, number: u32, is_change: bool) -> ResizeTicket {
        ResizeTicket { pod: self.claim.pod, attempt: self.attempt, number, is_change }
    }
}

impl Resizing {
    /// What its agent is to apply, with the pod's cores by then.
    pub(crate) fn order(self) -> Option<(ResizeOrder, Pins)> {
        let Pending { size, limits, .. } = self.pending?;
        Some((ResizeOrder { number: self.number, limits }, size.placement.cores))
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
        let refuse = |fault: Fault| Error::from(fault.of(0, format!("Pod {}/{}", pod.0, pod.1)));
        let ticket = write.resize(&running, wish, refuse).await?;
        if ticket.is_change {
            changes::record(
                write.connection,
                asker.actor,
                &[Deed::new("resized", "Pod", pod.0, pod.1)],
            )
            .await?;
            write.finish().await?;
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
        write.entry.touched.eased_nodes.insert(running.claim.placement()?.node);
        changes::record(
            write.connection,
            asker.actor,
            &[Deed::new("resized", "Pod", pod.0, pod.1)],
        )
        .await?;
        write.finish().await?;
        calls::remember(&mut tx, asker.call, &was).await?;
        tx.commit().await.step("committing a resize")
    }
}

impl Write<'_> {
    async fn lock_running(&mut self, (namespace, name): (&str, &str)) -> Result<Running> {
        let lock = sqlx::query_as(
            "SELECT uid, mirror_digest IS NOT NULL FROM pods WHERE namespace = $1 AND name = $2 FOR UPDATE",
        );
        let uid = lock
            .bind(namespace)
            .bind(name)
            .fetch_optional(&mut *self.connection)
            .await
            .step("locking a pod")?;
        let (uid, is_mirrored): (Uuid, bool) = uid.ok_or_else(|| {
            Error::NotFound(format!("pod {name:?} was not found in namespace {namespace:?}"))
        })?;
        if is_mirrored {
            return Err(crate::mirror::belongs_to_kubernetes()
                .of(0, format!("Pod {namespace}/{name}"))
                .into());
        }
        let refusal = || {
            Fault::new("", "is not running, or is leaving").of(0, format!("Pod {namespace}/{name}"))
        };
        Ok(self.read_running(uid).await?.ok_or_else(refusal)?)
    }

    async fn read_running(&mut self, pod: Uuid) -> Result<Option<Running>> {
        let running = sqlx::query_as(concat!(
            "SELECT ", claim_columns!(), ", c.attempt, grants, plugins, resize, has_agent, a.state IS NOT DISTINCT FROM 'ready' AS is_heard,
                    n.name AS node_name, namespace, manifest, patch, shape, p.queue AS labelled_queue, binding
             FROM claims c JOIN pods p ON p.uid = c.pod JOIN node_books n ON n.id = c.node LEFT JOIN agents a ON a.node = n.name
             WHERE pod = $1 AND c.state = 'placed'",
        ));
        running.bind(pod).fetch_optional(&mut *self.connection).await.step("reading a running pod")
    }

    async fn resize(
        &mut self,
        running: &Running,
        wish: ResizeWish<'_>,
        refuse: impl Fn(Fault) -> Error,
    ) -> Result<ResizeTicket> {
        let (mut resizing, booked, present) =
            (running.resizing()?, running.booked()?, running.patch()?);
        let unchanged = running.ticket(resizing.number, false);
        let (patch, cores) = match (&wish, resizing.undo.take()) {
            (ResizeWish::Resources { container, changes }, _) => {
                let pod = running.patched(&present)?;
                let (path, value) =
                    berth_manifest::resized_resources(&pod, container, changes).map_err(&refuse)?;
                let mut patch = present.clone();
                patch.retain(|step| step["path"] != path);
                patch.push(json!({"op": "add", "path": path, "value": value}));
                let is_same = berth_manifest::resized_resources(&pod, container, &BTreeMap::new())
                    .is_ok_and(|now| now.1 == value);
                match &resizing.pending {
                    None if is_same => return Ok(unchanged),
                    Some(pending)
                        if pending.size.patch == patch
                            && changes.values().all(|own| !own.starts_with(['+', '-'])) =>
                    {
                        return Ok(ResizeTicket { is_change: true, ..unchanged });
                    }
                    Some(_) => {
                        return Err(refuse(Fault::new(
                            "",
                            "has a resize that its agent has yet to answer",
                        )));
                    }
                    None if running.has_agent && !running.is_heard => {
                        return Err(refuse(Fault::new(
                            "",
                            format!("is on node {}, whose agent is silent", running.node_name),
                        )));
                    }
                    None => {
                        resizing.undo =
                            Some(Undo::Size { patch: present, cores: booked.cores.clone() })
                    }
                }
                (patch, booked.cores.clone())
            }
            (ResizeWish::GiveUp(number), _)
                if resizing.pending.is_none() || *number != resizing.number =>
            {
                return Ok(unchanged);
            }
            (_, Some(Undo::Size { patch, cores })) => (patch, cores),
            _ => return Ok(unchanged),
        };
        if resizing.pending.is_some() {
            let why = "its agent had not answered, so it was rolled back".to_owned();
            resizing.failure = Some(ResizeAnswer { number: resizing.number, failure: Some(why) });
        }

        let pod = running.patched(&patch)?;
        let shape = berth_manifest::reshape(&pod, &from_json(&running.shape)?).map_err(&refuse)?;
        let sized = self.make_room(&running.claim.queue, &booked, (&shape, cores)).await?;
        let placement =
            sized.map_err(|why| refuse(Fault::new("", format!("was not resized: {why}"))))?;
        let size = Size { patch, shape, placement };
        resizing.number += 1;
        if running.has_agent {
            self.rebook(running, &booked.covering(&size.placement)).await?;
            let limits = berth_manifest::limits_by_container(&pod).map_err(&refuse)?;
            resizing.pending = Some(Pending { size, limits, fallback: booked });
        } else {
            self.take_size(running, size).await?;
        }
        self.store_resizing(running.claim.pod, &resizing).await?;
        Ok(running.ticket(resizing.number, true))
    }

    /// Locks the books, and gives the pod's new place, or why it may not have that. Shrinking always may.
    async fn make_room(
        &mut self,
        queue: &str,
        booked: &Placement,
        (shape, cores): (&Shape, Pins),
    ) -> Result<Result<Placement, String>> {
        let mut locked =
            Locked::take(self.connection, [queue].into(), [booked.node].into()).await?;
        locked.sum_below_limits(self.connection).await?;
        let mut book = locked.books.nodes.get(&booked.node).cloned().unwrap_or_default();
        let is_overbooked = book.is_overbooked();
        book.remove(booked);
        let placement = match (Placement { cores, ..booked.clone() }).resized(&book, shape) {
            Ok(placement) => placement,
            refused => return Ok(refused),
        };
        let both = booked.covering(&placement);
        if both == *booked {
            return Ok(Ok(placement));
        }
        let mut more = both.charge();
        more.add_all(&booked.charge(), -1);
        let is_held = holds::read(self.connection, None)
            .await?
            .iter()
            .any(|hold| hold.placements().any(|at| at.node == booked.node));
        let obstacle = over_limit(&locked, queue, &more)
            .or_else(|| booked.obstacle_to(&both, &book))
            .or_else(|| is_overbooked.then(|| "its node is over capacity".to_owned()))
            .or_else(|| is_held.then(|| "room on its node is held for a waiting group".to_owned()));
        Ok(obstacle.map_or(Ok(placement), Err))
    }

    /// The pod must be locked.
    pub(crate) async fn take_resize_answer(
        &mut self,
        pod: Uuid,
        answer: &ResizeAnswer,
    ) -> Result<()> {
        let Some(running) = self.read_running(pod).await? else { return Ok(()) };
        let mut resizing = running.resizing()?;
        let number = resizing.number;
        let Some(pending) = resizing.pending.take().filter(|_| number == answer.number) else {
            return Ok(());
        };
        match &answer.failure {
            None => self.take_size(&running, pending.size).await?,
            Some(why) => {
                let failure = Some(format!("its agent could not apply it: {}", tidy(why)));
                (resizing.failure, resizing.undo) = (Some(ResizeAnswer { number, failure }), None);
                self.rebook(&running, &pending.fallback).await?;
            }
        }
        self.store_resizing(pod, &resizing).await
    }

    /// The pod keeps its size if it is evicted.
    async fn take_size(
        &mut self,
        running: &Running,
        Size { patch, shape, placement }: Size,
    ) -> Result<()> {
        let lane = Lane::new(
            &running.namespace,
            &running.labelled_queue,
            running.binding.as_deref(),
            shape.into(),
        );
        let store = sqlx::query("UPDATE pods SET patch = $2, shape = $3, lane = $4 WHERE uid = $1")
            .bind(running.claim.pod);
        let store = store
            .bind((!patch.is_empty()).then(|| to_json(&patch)))
            .bind(to_json(&lane.shape))
            .bind(lane.id.0);
        store.execute(&mut *self.connection).await.step("storing a pod's size")?;
        self.rebook(running, &placement).await
    }

    async fn rebook(&mut self, running: &Running, placement: &Placement) -> Result<()> {
        let (booked, is_card) = (running.booked()?, |grant: &&Grant| grant.resource == names::GPU);
        let devices = booked.grants.iter().filter(|grant| !is_card(grant));
        let grants: Vec<&Grant> = placement.grants.iter().filter(is_card).chain(devices).collect();
        sqlx::query("UPDATE claims SET resources = $2::jsonb, cards = $3::jsonb, gpu_micros = $4, grants = $5, cores = $6 WHERE pod = $1")
            .bind(running.claim.pod)
            .bind(to_json(&placement.resources))
            .bind(to_json(&placement.cards))
            .bind(placement.gpu_micros as i64)
            .bind(to_json(&grants))
            .bind(unless_empty(&placement.cores))
            .execute(&mut *self.connection)
            .await
            .step("resizing a claim")?;
        self.rebooked.push((running.claim.queue.clone(), booked, placement.clone()));
        Ok(())
    }

    async fn store_resizing(&mut self, pod: Uuid, resizing: &Resizing) -> Result<()> {
        self.entry.pods.push(pod);
        let store = sqlx::query("UPDATE claims SET resize = $2 WHERE pod = $1")
            .bind(pod)
            .bind(to_json(resizing));
        store.execute(&mut *self.connection).await.map(drop).step("recording a resize")
    }
}

fn over_limit(locked: &Locked, queue: &str, more: &Amounts) -> Option<String> {
    locked.books.lineage(queue).find_map(|(name, book)| {
        let (resource, left) = locked.books.passed(name, more)?;
        let [limit, left, more] = [book?.limit.get(resource), left.max(0), more.get(resource)].map(|own| format_amount(resource, own));
        Some(format!("queue \"{name}\" is limited to {limit} {resource}: {left} is left, and it needs {more} more"))
    })
}
