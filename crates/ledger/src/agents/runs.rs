//! What an agent reports of each pod that it runs.

use berth_manifest::Intake;
use berth_model::allocation::EvictionCause;
use berth_model::cards::WHOLE_MILLI;
use berth_model::pod::{Outcome, PodDraft};
use berth_model::run::{DeviceAllocation, RunId, RunEvent, RunStatus};
use berth_model::placement::Grant;
use berth_model::names;
use serde_json::Value;

use crate::Result;
use crate::books::column;
use crate::error::{Step, from_json, to_json};
use crate::pods::{End, NewPod};
use crate::write::Write;

#[derive(sqlx::FromRow)]
struct Claimed {
    node: i64,
    state: String,
    grants: String,
}

impl Write<'_> {
    /// Whether the run should go on. News of a run that has no claim here changes nothing, so a
    /// late "ended" cannot free the pod's next placement.
    pub(super) async fn take_run_news(
        &mut self,
        node: &str,
        id: RunId,
        news: &RunEvent,
    ) -> Result<bool> {
        let pod = [id.pod.0];
        // A failure may take the gang with it, and its members often fail together. Each report
        // would otherwise hold one of them, and wait for the others.
        let has_failed =
            matches!(news, RunEvent::Status(status) if status.outcome == Some(Outcome::Failed));
        let touched = if has_failed { self.with_gangs(&pod).await? } else { pod.to_vec() };
        self.lock_pods(&touched).await?;
        let claim = sqlx::query_as(
            "SELECT node, state, grants FROM claims JOIN node_books n ON n.id = node WHERE pod = $1 AND attempt = $2 AND name = $3",
        );
        let claim = claim.bind(id.pod.0).bind(id.attempt).bind(node);
        let claim: Option<Claimed> =
            claim.fetch_optional(&mut *self.connection).await.step("reading a claim")?;
        match (news, claim) {
            (RunEvent::Unlisted(pod), None) => self.recover(node, id, pod.as_ref()).await,
            (_, None) => Ok(false),
            (RunEvent::Unlisted(_), Some(_)) => Ok(true),
            (RunEvent::Booked(allocations), Some(claim)) => {
                self.book_devices(id, &claim, allocations).await
            }
            (RunEvent::Status(status), Some(claim)) => self.take_status(id, &claim, status).await,
            (RunEvent::Returned(why), Some(_)) => {
                let message = format!("node {node} gave a pod back: {why}");
                self.evict_with_gangs(&pod, EvictionCause::Returned, &message).await?;
                self.requeue(&pod).await.map(|()| false)
            }
        }
    }

    async fn take_status(
        &mut self,
        id: RunId,
        claim: &Claimed,
        status: &RunStatus,
    ) -> Result<bool> {
        let store = sqlx::query("UPDATE claims SET status = $2 WHERE pod = $1")
            .bind(id.pod.0)
            .bind(to_json(status));
        store.execute(&mut *self.connection).await.step("storing a pod's status")?;
        self.entry.pods.push(id.pod.0);
        if let Some(answer) = &status.resized {
            self.take_resize_answer(id.pod.0, answer).await?;
        }
        let Some(outcome) = status.outcome else { return Ok(true) };
        // An evicted pod that fails meanwhile has likely lost its card or its gang.
        let was_done = outcome == Outcome::Succeeded && !status.was_stopped;
        match claim.state.as_str() {
            "deleted" => self.requeue(&[id.pod.0]).await?,
            _ if was_done => self.end_pods(vec![id.pod.0], End::Finish(outcome)).await?,
            "placed" if !status.was_stopped => {
                self.end_pods(vec![id.pod.0], End::Finish(outcome)).await?
            }
            _ => self.requeue(&[id.pod.0]).await?,
        }
        Ok(false)
    }

    /// All of them, or none if another pod has any. Cards were booked when the pod was placed.
    async fn book_devices(
        &mut self,
        id: RunId,
        claim: &Claimed,
        allocations: &[DeviceAllocation],
    ) -> Result<bool> {
        let grant = |own: &DeviceAllocation, device: &String| Grant {
            container: own.container.clone(),
            resource: own.resource.clone(),
            id: device.clone(),
            milli: WHOLE_MILLI,
            memory_mib: 0,
        };
        let others = allocations.iter().filter(|own| own.resource != names::GPU);
        let devices: Vec<Grant> =
            others.flat_map(|own| own.ids.iter().map(move |id| grant(own, id))).collect();
        let mut grants: Vec<Grant> = from_json(&claim.grants)?;
        grants.retain(|grant| grant.resource == names::GPU);
        grants.extend(devices.iter().cloned());
        // The agent's row is locked, so no other report can book between the look and the write.
        let stored = sqlx::query(
            "WITH wanted AS (
                 SELECT DISTINCT * FROM unnest($3::text[], $4::text[]) AS wanted (resource, id)
             ), free AS (
                 SELECT WHERE NOT EXISTS (SELECT FROM device_bookings JOIN wanted USING (resource, id) WHERE node = $1 AND pod <> $2)
             ), replaced AS (
                 DELETE FROM device_bookings USING free WHERE pod = $2 AND (resource, id) NOT IN (SELECT * FROM wanted)
             ), booked AS (
                 INSERT INTO device_bookings SELECT $1, resource, id, $2 FROM wanted, free ON CONFLICT DO NOTHING
             )
             UPDATE claims SET checkpoint = $5, grants = $6 FROM free WHERE pod = $2",
        )
        .bind(claim.node)
        .bind(id.pod.0)
        .bind(column(&devices, |device| device.resource.as_str()))
        .bind(column(&devices, |device| device.id.as_str()))
        .bind(to_json(&allocations))
        .bind(to_json(&grants))
        .execute(&mut *self.connection)
        .await
        .step("booking devices")?;
        self.entry.pods.push(id.pod.0);
        Ok(stored.rows_affected() > 0)
    }

    /// A run that the ledger knows to be over is stale. One that it never heard of, as after an old
    /// backup is restored, is recorded as a fact.
    async fn recover(&mut self, node: &str, id: RunId, pod: Option<&Value>) -> Result<bool> {
        let (is_stale, is_waiting): (bool, bool) = sqlx::query_as(
            "SELECT EXISTS (SELECT FROM claim_history WHERE pod = $1 AND attempt >= $2)
                    OR EXISTS (SELECT FROM claims WHERE pod = $1)
                    OR EXISTS (SELECT FROM pods WHERE uid = $1 AND (outcome IS NOT NULL OR attempt > $2)),
                    EXISTS (SELECT FROM pods WHERE uid = $1)",
        )
        .bind(id.pod.0)
        .bind(id.attempt)
        .fetch_one(&mut *self.connection)
        .await
        .step("looking for a pod's past")?;
        let admitted =
            pod.and_then(|pod| Intake::default().admit(to_json(&pod).as_bytes()).ok().flatten());
        let Some((object, (draft, manifest))) =
            admitted.as_ref().and_then(|own| Some((own, own.pod()?)))
        else {
            return Ok(!is_stale);
        };
        if is_stale || draft.node.as_deref() != Some(node) || draft.outcome.is_some() {
            return Ok(!is_stale);
        }
        // On a node's word alone, it may not join a gang.
        let draft =
            &PodDraft { binding: draft.binding.clone().filter(|_| is_waiting), ..draft.clone() };
        let is_taken = sqlx::query("SELECT FROM pods WHERE namespace = $1 AND name = $2");
        let is_taken = is_taken.bind(&object.key.namespace).bind(&object.key.name);
        let is_taken = is_taken
            .fetch_optional(&mut *self.connection)
            .await
            .step("looking for a name")?
            .is_some();
        let recovered = [NewPod {
            namespace: &object.key.namespace,
            name: if is_taken {
                format!("recovered-{}", id.pod.0)
            } else {
                object.key.name.clone()
            },
            manifest: manifest.get(),
            draft,
            priority: draft.priority.unwrap_or(0),
            job: None,
            submitted_by: None,
            trace: None,
            identity: Some(id),
            mirror_digest: None,
        }];
        if is_waiting {
            self.note_facts(&[id.pod.0], &recovered).await?;
            self.entry.pending -= 1;
            self.entry.pods.push(id.pod.0);
        } else {
            self.insert_pods(&recovered).await?;
        }
        let attempt = sqlx::query("UPDATE pods SET attempt = $2, is_recovered = $3 WHERE uid = $1")
            .bind(id.pod.0)
            .bind(id.attempt)
            .bind(!is_waiting);
        attempt.execute(&mut *self.connection).await.step("recording a running pod")?;
        Ok(true)
    }
}
