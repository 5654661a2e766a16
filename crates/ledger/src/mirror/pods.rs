//! Kubernetes' pods.

use std::collections::BTreeSet;

use berth_model::node::NodeId;
use berth_model::pod::{Outcome, PodDraft, PodUid};
use berth_model::run::RunId;
use berth_model::placement::{Grant, Placement};
use berth_model::{HashMap, limits};
use uuid::Uuid;

use super::{Mirror, commit};
use crate::Result;
use crate::books::column;
use crate::claims::ClaimRow;
use crate::error::{Step, from_json, to_json};
use crate::objects::read_catalog;
use crate::pods::{End, NewPod, duration_ms};
use crate::write::{References, Write};

pub struct MirroredPod {
    pub uid: Uuid,
    pub namespace: String,
    pub name: String,
    pub manifest: String,
    pub draft: PodDraft,
    pub is_terminating: bool,
    /// Of all the rest but its node, so that a new bridge can tell what has changed.
    pub digest: Uuid,
}

#[derive(sqlx::FromRow)]
struct Placed {
    #[sqlx(flatten)]
    claim: ClaimRow,
    node_name: String,
    grants: String,
}

impl Placed {
    /// False if Kubernetes has the pod elsewhere, or on other cards.
    fn is_true_of(&self, pod: &PodDraft) -> Result<bool> {
        let grants: Vec<Grant> = from_json(&self.grants)?;
        let booked: BTreeSet<_> = grants.iter().map(|own| (&own.container, &own.id)).collect();
        let named: BTreeSet<_> =
            pod.named_cards.iter().map(|own| (&own.container, &own.id)).collect();
        Ok(pod
            .node
            .as_ref()
            .is_none_or(|node| *node == self.node_name && (named.is_empty() || named == booked)))
    }
}

impl Mirror {
    /// Makes the ledger agree with Kubernetes about `pods`, and about those that are `gone`.
    pub async fn store_pods(&self, pods: &[MirroredPod], gone: &[Uuid]) -> Result<()> {
        let mut tx = self.begin().await?;
        let mut write = Write::begin(&mut tx, References::Uses).await?;
        let catalog = read_catalog(write.connection).await?;
        let known = write.clear_the_way(pods, gone).await?;
        let names = write.free_names(pods).await?;
        let (mut new, mut old) = (Vec::new(), Vec::new());
        for (pod, name) in pods.iter().zip(names) {
            let priority =
                pod.draft.priority.unwrap_or_else(|| catalog.pod_priority(&pod.draft).unwrap_or(0));
            let attempt = known.get(&pod.uid).copied();
            let row = NewPod {
                namespace: &pod.namespace,
                name,
                manifest: &pod.manifest,
                draft: &pod.draft,
                priority,
                job: None,
                submitted_by: None,
                trace: None,
                identity: Some(RunId { pod: PodUid(pod.uid), attempt: attempt.unwrap_or(0) }),
                mirror_digest: Some(pod.digest),
            };
            if attempt.is_some() { old.push((pod.uid, row)) } else { new.push(row) }
        }
        write.insert_pods(&new).await?;
        if !old.is_empty() {
            write.restate_pods(old).await?;
        }
        let leaving: Vec<&MirroredPod> = pods.iter().filter(|pod| pod.is_terminating).collect();
        if !leaving.is_empty() {
            let nodes = sqlx::query_scalar("SELECT node FROM claims WHERE pod = ANY ($1)")
                .bind(column(&leaving, |pod| pod.uid));
            let nodes: Vec<i64> =
                nodes.fetch_all(&mut *write.connection).await.step("finding terminating pods")?;
            write.entry.touched.evicting_nodes.extend(nodes.into_iter().map(NodeId));
            write.entry.touched.claims = true;
        }
        write.finish().await?;
        // Only now do the facts among them have claims.
        mark_leaving(&mut tx, &leaving).await?;
        commit(tx).await
    }
}

async fn mark_leaving(connection: &mut sqlx::PgConnection, pods: &[&MirroredPod]) -> Result<()> {
    if pods.is_empty() {
        return Ok(());
    }
    let grace = |pod: &&MirroredPod| {
        i64::from(pod.draft.shape.preemption.grace_seconds.unwrap_or(limits::DEFAULT_GRACE_SECONDS))
    };
    sqlx::query(
        "UPDATE claims c SET state = 'releasing', leaves_at = now() + grace * interval '1 s'
         FROM unnest($1::uuid[], $2::bigint[]) AS leaving (pod, grace) WHERE c.pod = leaving.pod AND state = 'placed'",
    )
    .bind(column(pods, |pod| pod.uid))
    .bind(column(pods, grace))
    .execute(connection)
    .await
    .map(drop)
    .step("marking terminating pods")
}

impl Write<'_> {
    /// Deletes the pods that are gone, and gives the attempts of those of `pods` that are stored.
    async fn clear_the_way(
        &mut self,
        pods: &[MirroredPod],
        gone: &[Uuid],
    ) -> Result<HashMap<Uuid, i32>> {
        let uids: Vec<Uuid> = pods.iter().map(|pod| pod.uid).chain(gone.iter().copied()).collect();
        let stored = sqlx::query_as(
            "SELECT uid, attempt, outcome IS NOT NULL FROM pods WHERE uid = ANY ($1) ORDER BY uid FOR UPDATE",
        );
        let stored: Vec<(Uuid, i32, bool)> =
            stored.bind(uids).fetch_all(&mut *self.connection).await.step("locking pods")?;
        let mut stored: HashMap<_, _> = stored
            .into_iter()
            .map(|(uid, attempt, has_ended)| (uid, (attempt, has_ended)))
            .collect();
        let is_alive_after_all = |pod: &&MirroredPod| {
            pod.draft.outcome.is_none()
                && stored.get(&pod.uid).is_some_and(|(_, has_ended)| *has_ended)
        };
        let void: Vec<Uuid> = pods
            .iter()
            .filter(is_alive_after_all)
            .map(|pod| pod.uid)
            .chain(gone.iter().copied())
            .collect();
        void.iter().for_each(|uid| _ = stored.remove(uid));
        self.delete_mirrored(void).await?;
        Ok(stored.into_iter().map(|(uid, (attempt, _))| (uid, attempt)).collect())
    }

    async fn delete_mirrored(&mut self, uids: Vec<Uuid>) -> Result<()> {
        if uids.is_empty() {
            return Ok(());
        }
        self.end_pods(uids.clone(), End::Delete).await?;
        self.release(&uids).await.map(drop)
    }

    /// A mirrored pod that had the name is gone. One that runs off Kubernetes keeps it.
    async fn free_names(&mut self, pods: &[MirroredPod]) -> Result<Vec<String>> {
        let clashes: Vec<(i64, Uuid, bool)> = sqlx::query_as(
            "SELECT position, p.* FROM unnest($1::text[], $2::text[], $3::uuid[]) WITH ORDINALITY AS new (namespace, name, uid, position), LATERAL (
                 SELECT uid, mirror_digest IS NOT NULL FROM pods WHERE namespace = new.namespace AND name = new.name LIMIT 1
             ) AS p WHERE p.uid <> new.uid",
        )
        .bind(column(pods, |pod| pod.namespace.as_str()))
        .bind(column(pods, |pod| pod.name.as_str()))
        .bind(column(pods, |pod| pod.uid))
        .fetch_all(&mut *self.connection)
        .await
        .step("looking for pods of the same name")?;
        let (mut names, mut replaced) = (column(pods, |pod| pod.name.clone()), Vec::new());
        for (position, other, is_mirrored) in clashes {
            let at = position as usize - 1;
            if is_mirrored {
                replaced.push(other)
            } else {
                names[at] += &format!(".{}", pods[at].uid)
            }
        }
        self.delete_mirrored(replaced).await.map(|()| names)
    }

    async fn restate_pods(&mut self, pods: Vec<(Uuid, NewPod<'_>)>) -> Result<()> {
        let uids = column(&pods, |(uid, _)| *uid);
        self.update_rows(&pods).await?;
        self.restate_presence(&column(&pods, |(uid, pod)| (*uid, &*pod.draft.shape.attributes)))
            .await?;
        let placed = sqlx::query_as(concat!(
            "SELECT ",
            claim_columns!(),
            ", n.name AS node_name, grants FROM claims c JOIN node_books n ON n.id = c.node WHERE pod = ANY ($1)"
        ));
        let placed: Vec<Placed> =
            placed.bind(&uids).fetch_all(&mut *self.connection).await.step("reading claims")?;
        let placed: HashMap<Uuid, Placed> =
            placed.into_iter().map(|own| (own.claim.pod, own)).collect();

        for outcome in [Outcome::Succeeded, Outcome::Failed] {
            let ended = pods.iter().filter(|(_, pod)| pod.draft.outcome == Some(outcome));
            self.end_pods(ended.map(|(uid, _)| *uid).collect(), End::Finish(outcome)).await?;
        }
        let (mut fact_uids, mut facts) = (Vec::new(), Vec::new());
        for (uid, mut pod) in pods
            .into_iter()
            .filter(|(_, pod)| pod.draft.outcome.is_none() && pod.draft.node.is_some())
        {
            match placed.get(&uid) {
                Some(placed) if placed.is_true_of(pod.draft)? => {
                    self.follow_resize(&placed.claim, pod.draft).await?;
                    continue;
                }
                Some(_) => {
                    self.requeue(&[uid]).await?;
                    pod.identity.iter_mut().for_each(|id| id.attempt += 1);
                }
                None => {}
            }
            self.entry.pending -= 1;
            fact_uids.push(uid);
            facts.push(pod);
        }
        self.entry.pods.extend(uids);
        self.entry.touched.pod_labels = true;
        self.note_facts(&fact_uids, &facts).await
    }

    async fn update_rows(&mut self, pods: &[(Uuid, NewPod<'_>)]) -> Result<()> {
        sqlx::query(
            "UPDATE pods SET (manifest, labels, lane, queue, binding, shape, priority, duration_ms, mirror_digest) =
                 (new.manifest, new.labels, new.lane, new.queue, new.binding, new.shape, new.priority, new.duration_ms, new.digest)
             FROM unnest($1::uuid[], $2::text[], $3::text[], $4::uuid[], $5::text[], $6::text[], $7::text[], $8::int[], $9::bigint[], $10::uuid[])
               AS new (uid, manifest, labels, lane, queue, binding, shape, priority, duration_ms, digest)
             WHERE pods.uid = new.uid",
        )
        .bind(column(pods, |(uid, _)| *uid))
        .bind(column(pods, |(_, pod)| pod.manifest))
        .bind(column(pods, |(_, pod)| to_json(&pod.draft.labels)))
        .bind(column(pods, |(_, pod)| pod.draft.lane(pod.namespace).id.0))
        .bind(column(pods, |(_, pod)| pod.draft.queue()))
        .bind(column(pods, |(_, pod)| pod.draft.binding()))
        .bind(column(pods, |(_, pod)| to_json(&pod.draft.shape)))
        .bind(column(pods, |(_, pod)| pod.priority))
        .bind(column(pods, |(_, pod)| duration_ms(pod.draft)))
        .bind(column(pods, |(_, pod)| pod.mirror_digest))
        .execute(&mut *self.connection)
        .await
        .map(drop)
        .step("restating pods")
    }

    /// The kubelet has decided it, so it is booked whether or not it fits.
    async fn follow_resize(&mut self, claim: &ClaimRow, pod: &PodDraft) -> Result<()> {
        let before = claim.placement()?;
        if before.resources == pod.shape.resources {
            return Ok(());
        }
        let resize = sqlx::query("UPDATE claims SET resources = $2::jsonb WHERE pod = $1")
            .bind(claim.pod)
            .bind(to_json(&pod.shape.resources));
        resize.execute(&mut *self.connection).await.step("resizing a claim")?;
        let after = Placement { resources: pod.shape.resources.clone(), ..before.clone() };
        self.rebooked.push((claim.queue.clone(), before, after));
        Ok(())
    }
}
