//! Creating pods and ending them.

use std::collections::BTreeSet;

use berth_model::allocation::AllocationMeta;
use berth_model::inter_pod::PodAttributes;
use berth_model::node::NodeId;
use berth_model::object::Kind;
use berth_model::pod::{Outcome, PodDraft};
use berth_model::queue::{BindingKey, queue_to_charge};
use berth_model::run::RunId;
use berth_model::{HashMap, limits};
use uuid::Uuid;

use crate::Result;
use crate::books::column;
use crate::claims::{self, ROWS_AT_ONCE};
use crate::error::{Step, from_json, to_json};
use crate::objects::read_catalog;
use crate::write::{Fact, Write};

pub struct NewPod<'a> {
    pub namespace: &'a str,
    pub name: String,
    /// Empty if its Job keeps it.
    pub manifest: &'a str,
    pub draft: &'a PodDraft,
    pub priority: i32,
    pub job: Option<JobPod>,
    pub submitted_by: Option<&'a str>,
    /// A traceparent, if the pod is followed.
    pub trace: Option<&'a str>,
    /// For a pod of Kubernetes, or one that already runs and that the ledger has lost.
    pub identity: Option<RunId>,
    pub mirror_digest: Option<Uuid>,
}

#[derive(Clone, Copy)]
pub struct JobPod {
    pub job: Uuid,
    pub index: u32,
    /// Of the earlier pods of this index, which keep their names.
    pub failures: u32,
}

/// Rules and Jobs make pods larger than what was sent, so statements are bounded by bytes as well as by rows.
const BYTES_AT_ONCE: usize = 8 << 20;

#[derive(Clone, Copy)]
pub enum End {
    Finish(Outcome),
    Delete,
}

/// The pods that had a claim, each with whether it had been evicted.
type Released = HashMap<Uuid, bool>;

impl Write<'_> {
    /// They arrive in the order given.
    pub async fn insert_pods(&mut self, pods: &[NewPod<'_>]) -> Result<()> {
        let largest = pods
            .iter()
            .map(|pod| pod.manifest.len() + pod.draft.assignment.bytes())
            .max()
            .unwrap_or(0)
            .max(1);
        for pods in pods.chunks((BYTES_AT_ONCE / largest).clamp(1, ROWS_AT_ONCE)) {
            let uids = column(pods, |pod| pod.identity.map_or_else(Uuid::now_v7, |id| id.pod.0));
            self.insert_rows(&uids, pods).await?;
            self.note_facts(&uids, pods).await?;
            let finished = pods.iter().filter(|pod| pod.draft.outcome.is_some()).count();
            let pending = pods
                .iter()
                .filter(|pod| pod.draft.outcome.is_none() && pod.draft.node.is_none())
                .count();
            self.entry.finished += finished as i64;
            self.entry.pending += pending as i64;
            self.entry.pods.extend(uids);
            self.entry.touched.pod_labels = true;
        }
        Ok(())
    }

    async fn insert_rows(&mut self, uids: &[Uuid], pods: &[NewPod<'_>]) -> Result<()> {
        sqlx::query(
            "INSERT INTO pods (uid, namespace, name, manifest, labels, patch, applied_rules, matching_rules, lane, queue,
                               binding, shape, priority, duration_ms, job, job_index, outcome, last_node,
                               submitted_by, trace, mirror_digest, finished_at)
             SELECT *, CASE WHEN outcome IS NOT NULL THEN now() END
             FROM unnest($1::uuid[], $2::text[], $3::text[], $4::text[], $5::text[], $6::text[], $7::text[], $8::text[],
                         $9::uuid[], $10::text[], $11::text[], $12::text[], $13::int[], $14::bigint[], $15::uuid[],
                         $16::int[], $17::text[], $18::text[], $19::text[], $20::text[], $21::uuid[])
               AS new (uid, namespace, name, manifest, labels, patch, applied_rules, matching_rules, lane, queue,
                       binding, shape, priority, duration_ms, job, job_index, outcome, last_node, submitted_by, trace, mirror_digest)",
        )
        .bind(uids)
        .bind(column(pods, |pod| pod.namespace))
        .bind(column(pods, |pod| pod.name.as_str()))
        .bind(column(pods, |pod| pod.manifest))
        .bind(column(pods, |pod| to_json(&pod.draft.labels)))
        .bind(column(pods, |pod| pod.draft.assignment.patch.as_ref().map(|patch| patch.get())))
        .bind(column(pods, |pod| pod.draft.assignment.applied.join(",")))
        .bind(column(pods, |pod| pod.draft.assignment.matching.join(",")))
        .bind(column(pods, |pod| pod.draft.lane(pod.namespace).id.0))
        .bind(column(pods, |pod| pod.draft.queue()))
        .bind(column(pods, |pod| pod.draft.binding()))
        .bind(column(pods, |pod| to_json(&pod.draft.shape)))
        .bind(column(pods, |pod| pod.priority))
        .bind(column(pods, |pod| duration_ms(pod.draft)))
        .bind(column(pods, |pod| pod.job.map(|pod| pod.job)))
        .bind(column(pods, |pod| pod.job.map(|pod| pod.index as i32)))
        .bind(column(pods, |pod| pod.draft.outcome.map(Outcome::phase)))
        .bind(column(pods, |pod| pod.draft.outcome.and(pod.draft.node.as_deref())))
        .bind(column(pods, |pod| pod.submitted_by))
        .bind(column(pods, |pod| pod.trace))
        .bind(column(pods, |pod| pod.mirror_digest))
        .execute(&mut *self.connection)
        .await
        .map(drop)
        .step("storing pods")
    }

    pub async fn note_facts(&mut self, uids: &[Uuid], pods: &[NewPod<'_>]) -> Result<()> {
        let facts = uids.iter().zip(pods).filter(|(_, pod)| pod.draft.outcome.is_none());
        let facts: Vec<_> =
            facts.filter_map(|(uid, pod)| Some((*uid, pod, pod.draft.node.clone()?))).collect();
        let bindings: Vec<_> = facts
            .iter()
            .filter_map(|(_, pod, _)| Some((pod.namespace, pod.draft.binding()?)))
            .collect();
        let bindings = self.existing(Kind::QueueBinding, &bindings).await?;
        let queues = if facts.is_empty() {
            Default::default()
        } else {
            read_catalog(self.connection).await?.queues
        };
        for (uid, NewPod { namespace, draft, priority, identity, mirror_digest, .. }, node) in facts
        {
            let bound_to =
                draft.binding().and_then(|name| bindings.get(namespace, name)?.queue.as_deref());
            self.facts.push(Fact {
                pod: uid,
                is_mirrored: mirror_digest.is_some(),
                attempt: identity.map_or(0, |id| id.attempt),
                node,
                queue: queue_to_charge(&queues, namespace, bound_to.unwrap_or(draft.queue()))
                    .to_owned(),
                shape: draft.shape.clone(),
                named_cards: draft.named_cards.clone(),
                duration_ms: duration_ms(draft),
                terms: AllocationMeta::of_prebound(&draft.lane(namespace), *priority),
            });
        }
        Ok(())
    }

    /// Frees their room. A pod that is already gone, or already finished, is left as it is.
    pub async fn end_pods(&mut self, mut uids: Vec<Uuid>, end: End) -> Result<()> {
        uids.sort_unstable();
        let mut bereaved = BTreeSet::new();
        for uids in uids.chunks(ROWS_AT_ONCE) {
            type Row = (Uuid, bool, Option<Uuid>, Option<i32>, String, Option<String>);
            let pods: Vec<Row> = sqlx::query_as(
                "SELECT uid, outcome IS NOT NULL, job, job_index, namespace, binding FROM pods
                 WHERE uid = ANY ($1) AND ($2 OR outcome IS NULL) ORDER BY uid FOR UPDATE",
            )
            .bind(uids)
            .bind(matches!(end, End::Delete))
            .fetch_all(&mut *self.connection)
            .await
            .step("locking pods")?;
            let uids = column(&pods, |(uid, ..)| *uid);
            let (outcome, placed) = match end {
                End::Finish(outcome) => (Some(outcome), self.finish_rows(&uids, outcome).await?),
                End::Delete => (None, self.delete_rows(&uids).await?),
            };
            for (uid, had_finished, job, index, namespace, binding) in pods {
                let is_lost =
                    placed.get(&uid) == Some(&false) && outcome != Some(Outcome::Succeeded);
                if is_lost && outcome.is_some() && binding.is_some() && job.is_none() {
                    self.failed_members.push(uid);
                }
                bereaved
                    .extend(binding.filter(|_| is_lost).map(|name| BindingKey { namespace, name }));
                self.entry.finished += i64::from(outcome.is_some()) - i64::from(had_finished);
                self.entry.pending -= i64::from(!had_finished && !placed.contains_key(&uid));
                if let Some((job, index)) = job.zip(index).filter(|_| !had_finished) {
                    self.jobs_to_advance.entry(job).or_default().push((index as u32, outcome));
                }
            }
            self.entry.pods.extend(uids);
        }
        self.note_losses(bereaved).await
    }

    async fn finish_rows(&mut self, uids: &[Uuid], outcome: Outcome) -> Result<Released> {
        sqlx::query(
            "UPDATE pods SET outcome = $2, finished_at = now(), (last_node, last_queue, last_grants, last_status) = (
                 SELECT n.name, c.queue, c.grants, c.status FROM claims c JOIN node_books n ON n.id = c.node
                 WHERE c.pod = pods.uid AND c.attempt = pods.attempt
             )
             WHERE uid = ANY ($1)",
        )
        .bind(uids)
        .bind(outcome.phase())
        .execute(&mut *self.connection)
        .await
        .step("finishing pods")?;
        self.release(uids).await
    }

    /// A pod that an agent runs is gone at once, but its room is freed only once it has stopped.
    async fn delete_rows(&mut self, uids: &[Uuid]) -> Result<Released> {
        let stopping = sqlx::query_as(
            "UPDATE claims c SET state = 'deleted', deleted_in = p.namespace, deleted_name = p.name, ends_at = NULL, leaves_at = coalesce(
                 leaves_at, now() + coalesce((lenient_jsonb(terms) #>> '{tenure,grace_seconds}')::bigint, $2) * interval '1 s'
             )
             FROM pods p WHERE c.pod = ANY ($1) AND has_agent AND p.uid = c.pod RETURNING pod, node, eviction IS NOT NULL",
        );
        let stopping = stopping.bind(uids).bind(i64::from(limits::DEFAULT_GRACE_SECONDS));
        let stopping: Vec<(Uuid, i64, bool)> =
            stopping.fetch_all(&mut *self.connection).await.step("stopping pods")?;
        self.entry.touched.evicting_nodes.extend(stopping.iter().map(|(_, node, _)| NodeId(*node)));
        self.entry.touched.claims |= !stopping.is_empty();
        let mut placed: Released =
            stopping.into_iter().map(|(pod, _, was_evicted)| (pod, was_evicted)).collect();
        let others: Vec<Uuid> =
            uids.iter().copied().filter(|uid| !placed.contains_key(uid)).collect();
        placed.extend(self.release(&others).await?);
        let delete = sqlx::query("DELETE FROM pods WHERE uid = ANY ($1)").bind(uids);
        delete.execute(&mut *self.connection).await.step("deleting pods")?;
        Ok(placed)
    }

    /// Tells the claims of these pods, which must be locked, what they now are to their neighbours.
    pub async fn restate_presence(&mut self, pods: &[(Uuid, &PodAttributes)]) -> Result<()> {
        let changed: Vec<(i64, String, String)> = sqlx::query_as(
            "UPDATE claims c SET terms = jsonb_set(lenient_jsonb(c.terms), '{attributes}', lenient_jsonb(new.presence))::text
             FROM unnest($1::uuid[], $2::text[]) AS new (pod, presence), LATERAL (SELECT terms FROM claims WHERE pod = new.pod LIMIT 1) AS old
             WHERE c.pod = new.pod AND lenient_jsonb(c.terms)->'presence' IS DISTINCT FROM lenient_jsonb(new.presence)
             RETURNING node, old.terms, c.terms",
        )
        .bind(column(pods, |(uid, _)| *uid))
        .bind(column(pods, |(_, attributes)| to_json(attributes)))
        .fetch_all(&mut *self.connection)
        .await
        .step("relabelling claims")?;
        let touched = &mut self.entry.touched;
        for (node, before, after) in changed {
            touched.claims = true;
            touched.nodes.insert(NodeId(node));
            touched.freed_nodes.insert(NodeId(node));
            for terms in [before, after] {
                touched.neighbours.add(&from_json::<AllocationMeta>(&terms)?.attributes);
            }
        }
        Ok(())
    }

    pub async fn release(&mut self, uids: &[Uuid]) -> Result<Released> {
        let claims = claims::retire(self.connection, uids).await?;
        let terms: BTreeSet<&str> = claims.iter().map(|claim| claim.terms.as_str()).collect();
        for terms in terms {
            self.entry.touched.neighbours.add(&from_json::<AllocationMeta>(terms)?.attributes);
        }
        for claim in &claims {
            self.released.push((claim.queue.clone(), claim.placement()?));
        }
        Ok(claims.into_iter().map(|claim| (claim.pod, claim.was_evicted)).collect())
    }
}

pub fn duration_ms(pod: &PodDraft) -> Option<i64> {
    pod.duration_millis.map(|millis| millis as i64)
}
