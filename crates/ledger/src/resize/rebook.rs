//! The steps of a resize: booking the new size, and settling on the agent's answer.

use std::collections::BTreeMap;

use berth_model::amounts::{Amounts, format_amount};
use berth_model::cpu_pinning::PinnedCores;
use berth_model::error::FieldError;
use berth_model::pod::Lane;
use berth_model::resize::ResizeResult;
use berth_model::run::sanitize;
use berth_model::shape::Shape;
use berth_model::placement::{Grant, Placement};
use berth_model::names;
use serde_json::json;
use uuid::Uuid;

use super::running::Running;
use super::{Pending, ResizeTicket, ResizeWish, Resizing, Size, Undo};
use crate::books::Locked;
use crate::claims::unless_empty;
use crate::error::{Step, from_json, to_json};
use crate::write::Write;
use crate::{Error, Result, holds};

impl Write<'_> {
    pub(super) async fn resize(
        &mut self,
        running: &Running,
        wish: ResizeWish<'_>,
        refuse: impl Fn(FieldError) -> Error,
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
                        return Err(refuse(FieldError::new(
                            "",
                            "has a resize that its agent has yet to answer",
                        )));
                    }
                    None if running.has_agent && !running.is_heard => {
                        return Err(refuse(FieldError::new(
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
            resizing.failure = Some(ResizeResult { number: resizing.number, failure: Some(why) });
        }

        let pod = running.patched(&patch)?;
        let shape = berth_manifest::reshape(&pod, &from_json(&running.shape)?).map_err(&refuse)?;
        let sized = self.make_room(&running.claim.queue, &booked, (&shape, cores)).await?;
        let placement =
            sized.map_err(|why| refuse(FieldError::new("", format!("was not resized: {why}"))))?;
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
        (shape, cores): (&Shape, PinnedCores),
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
        answer: &ResizeResult,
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
                let failure = Some(format!("its agent could not apply it: {}", sanitize(why)));
                (resizing.failure, resizing.undo) = (Some(ResizeResult { number, failure }), None);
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
        sqlx::query(
            "WITH corrected AS (
                 INSERT INTO size_corrections (queue, namespace, model, gpu_micros, placed_at)
                 SELECT queue, $7, model, gpu_micros - $4, placed_at FROM claims WHERE pod = $1 AND gpu_micros <> $4
             )
             UPDATE claims SET resources = $2::jsonb, cards = $3::jsonb, gpu_micros = $4, grants = $5, cores = $6 WHERE pod = $1",
        )
            .bind(running.claim.pod)
            .bind(to_json(&placement.resources))
            .bind(to_json(&placement.cards))
            .bind(placement.gpu_micros as i64)
            .bind(to_json(&grants))
            .bind(unless_empty(&placement.cores))
            .bind(&running.namespace)
            .execute(&mut *self.connection)
            .await
            .step("resizing a claim")?;
        self.rebooked.push((running.claim.queue.clone(), booked, placement.clone()));
        Ok(())
    }

    pub(super) async fn store_resizing(&mut self, pod: Uuid, resizing: &Resizing) -> Result<()> {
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
