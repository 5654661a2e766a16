//! The write that places pods, evicts them and holds room.

use std::collections::BTreeMap;

use berth_model::batch::{Plan, PlannedGroup};
use berth_model::pod::{LaneId, PodUid};
use berth_model::reservation::Reservation;
use berth_model::{HashMap, HashSet};
use sqlx::PgConnection;
use uuid::Uuid;

use crate::books::Locked;
use crate::claims::{self, NewClaim};
use crate::error::{Step, within};
use crate::journal::Entry;
use crate::leadership::Post;
use crate::premises::Premises;
use crate::{Epoch, Ledger, Result, evictions, holds};

const COMMIT_WITHIN: std::time::Duration = std::time::Duration::from_secs(30);

/// A pod that a commit has placed.
pub struct Started {
    /// Its group's position in the batch, and its own in the group.
    pub position: (usize, usize),
    pub waited_seconds: f64,
    /// Its traceparent and `NAMESPACE/NAME`, if it is followed.
    pub trace: Option<(String, String)>,
}

#[derive(Default)]
pub struct Committed {
    pub started: Vec<Started>,
    /// For each group, whether all of it was done. If not, none of it was.
    pub placed: Vec<bool>,
    /// `None` if nothing was written.
    pub transaction: Option<i64>,
}

#[derive(sqlx::FromRow)]
struct WaitingPod {
    uid: Uuid,
    lane: Uuid,
    attempt: i32,
    duration_ms: Option<i64>,
    is_mirrored: bool,
    waited_seconds: f64,
    trace: Option<String>,
    traced_name: Option<String>,
}

impl Ledger {
    /// Checks each group again against the locked rows, and commits those that pass. After an
    /// error it is unknown whether they were committed.
    pub async fn commit(&self, epoch: Epoch, plan: &Plan) -> Result<Committed> {
        within(COMMIT_WITHIN, self.try_commit(epoch, plan)).await
    }

    async fn try_commit(&self, epoch: Epoch, plan: &Plan) -> Result<Committed> {
        let Plan { edition, groups, .. } = plan;
        let placed =
            || groups.iter().flat_map(|group| &group.members).map(|(member, at)| (member.uid, at));
        let held = groups.iter().flat_map(|group| &group.hold).flat_map(|hold| &hold.members);
        let (uids, nodes): (Vec<Uuid>, _) = placed()
            .chain(held.map(|(uid, at)| (*uid, at)))
            .map(|(uid, at)| (uid.0, at.node))
            .unzip();
        let victims: Vec<Uuid> =
            groups.iter().flat_map(|group| &group.evictions).map(|own| own.pod.0).collect();
        let queues = groups
            .iter()
            .filter(|group| !group.members.is_empty())
            .map(|group| &*group.queue)
            .collect();
        let only_places = groups.iter().all(PlannedGroup::only_places);

        let mut tx = self.pool.begin().await.step("beginning a commit")?;
        Post::Leader.hold(&mut tx, epoch).await?;
        let waiting = lock_waiting(&mut tx, &[&uids[..], &victims].concat()).await?;
        let mut locked = Locked::take(&mut tx, queues, nodes).await?;
        locked.sum_below_limits(&mut tx).await?;
        let evictable = if victims.is_empty() {
            HashSet::default()
        } else {
            evictions::evictable_among(&mut tx, &victims).await?
        };
        let is_current = holds::edition(&mut tx, !only_places).await? == *edition;
        let premises = Premises::read(&mut tx, plan).await?;

        let mut check =
            Check { plan, waiting, evictable, locked, claims: Vec::new(), started: Vec::new() };
        let mut done: Vec<bool> = Vec::with_capacity(groups.len());
        let mut any_failed = false;
        for (at, group) in groups.iter().enumerate() {
            // Victims and holds were chosen on the strength of all that came before them.
            let may_rest_on_failure =
                any_failed && (group.hold.is_some() || !group.evictions.is_empty());
            let stands = is_current && !may_rest_on_failure && premises.allow(group);
            done.push(stands && check.passes(at, group));
            any_failed |= !done[at];
        }
        let groups: Vec<&PlannedGroup> = groups
            .iter()
            .zip(&done)
            .filter(|(_, is_done)| **is_done)
            .map(|(group, _)| group)
            .collect();
        if groups.is_empty() {
            tx.rollback().await.step("rolling back")?;
            return Ok(Committed { placed: done, ..Committed::default() });
        }

        check.locked.store(&mut tx).await?;
        claims::insert(&mut tx, &check.claims).await?;
        let mut entry = entry_for(&check.claims);
        if !groups.iter().all(|group| group.only_places()) {
            evict_and_hold(&mut tx, &groups, &mut entry).await?;
        }
        let transaction = entry.write(&mut tx).await?;
        tx.commit().await.step("committing placements")?;
        Ok(Committed { placed: done, started: check.started, transaction: Some(transaction) })
    }
}

/// The locked rows, as the groups that have passed so far leave them.
struct Check<'p> {
    plan: &'p Plan,
    waiting: HashMap<Uuid, WaitingPod>,
    evictable: HashSet<Uuid>,
    locked: Locked,
    claims: Vec<NewClaim<'p>>,
    started: Vec<Started>,
}

impl<'p> Check<'p> {
    fn passes(&mut self, at: usize, group: &'p PlannedGroup) -> bool {
        let is_as_planned = |(uid, placement): &(PodUid, berth_model::placement::Placement)| {
            let book = self.locked.books.nodes.get(&placement.node);
            self.waiting.contains_key(&uid.0)
                && book.is_some_and(|book| book.generation == placement.generation)
        };
        if !group.hold.iter().flat_map(|hold| &hold.members).all(is_as_planned)
            || !group.evictions.iter().all(|eviction| self.evictable.remove(&eviction.pod.0))
        {
            return false;
        }
        // Taking each pod out as it is met also catches one that is listed twice.
        let pods = group.members.iter().map(|(member, _)| {
            self.waiting.remove(&member.uid.0).filter(|pod| LaneId(pod.lane) == member.lane)
        });
        let pods: Option<Vec<WaitingPod>> = pods.collect();
        let Some(pods) = pods.filter(|_| self.locked.books.try_allocate(group)) else { return false };
        for (nth, (pod, (member, placement))) in pods.into_iter().zip(&group.members).enumerate() {
            let WaitingPod { uid, attempt, duration_ms, waited_seconds, .. } = pod;
            let (queue, terms) = (&group.queue, group.meta_of(member));
            self.evictable.insert(uid);
            let has_agent = pod.is_mirrored || self.locked.books.nodes[&placement.node].has_agent();
            self.claims.push(NewClaim {
                pod: uid,
                attempt,
                duration_ms,
                queue,
                placement,
                terms,
                has_agent,
                plugin_parts: self.plan.plugin_parts.get(&member.uid),
            });
            self.started.push(Started {
                position: (at, nth),
                waited_seconds,
                trace: pod.trace.zip(pod.traced_name),
            });
        }
        true
    }
}

async fn evict_and_hold(
    connection: &mut PgConnection,
    groups: &[&PlannedGroup],
    entry: &mut Entry,
) -> Result<()> {
    let (mut holds, mut victims) = (BTreeMap::<PodUid, Option<&Reservation>>::new(), Vec::new());
    for group in groups {
        holds.extend(group.ended_reservations.iter().map(|id| (*id, None)));
        holds.extend(group.hold.as_deref().map(|hold| (hold.id(), Some(hold))));
        let taker = group.hold.as_ref().map(|hold| hold.id());
        victims.extend(group.evictions.iter().map(|eviction| (eviction, taker)));
    }
    if !victims.is_empty() {
        evictions::evict(connection, &victims, entry).await?;
    }
    let (ids, made): (Vec<PodUid>, Vec<&Reservation>) =
        (holds.keys().copied().collect(), holds.into_values().flatten().collect());
    let gone = holds::write(connection, &ids, &made).await?;
    holds::raise_edition(connection).await?;

    entry.pods.extend(gone.iter().chain(made).flat_map(|hold| &hold.members).map(|(uid, _)| uid.0));
    entry.touched.freed_nodes.extend(gone.iter().flat_map(Reservation::placements).map(|at| at.node));
    entry.touched.holds.extend(ids);
    Ok(())
}

/// Locks them all, and gives those that wait.
async fn lock_waiting(
    connection: &mut PgConnection,
    uids: &[Uuid],
) -> Result<HashMap<Uuid, WaitingPod>> {
    let pods: Vec<WaitingPod> = sqlx::query_as(
        "SELECT uid, lane, attempt, duration_ms, mirror_digest IS NOT NULL AS is_mirrored,
                date_part('epoch', now() - coalesce(requeued_at, created_at)) AS waited_seconds,
                trace, CASE WHEN trace IS NOT NULL THEN namespace || '/' || name END AS traced_name
         FROM pods WHERE uid = ANY ($1) AND outcome IS NULL ORDER BY uid FOR NO KEY UPDATE",
    )
    .bind(uids)
    .fetch_all(&mut *connection)
    .await
    .step("locking pods")?;
    let mut waiting: HashMap<_, _> = pods.into_iter().map(|pod| (pod.uid, pod)).collect();
    for placed in claims::placed_among(connection, uids).await? {
        waiting.remove(&placed);
    }
    Ok(waiting)
}

fn entry_for(claims: &[NewClaim]) -> Entry {
    let mut entry = Entry { pending: -(claims.len() as i64), ..Entry::default() };
    (entry.touched.churn.started, entry.touched.claims) = (claims.len() as u64, true);
    for claim in claims {
        entry.pods.push(claim.pod);
        entry.touched.nodes.insert(claim.placement.node);
        if !entry.touched.queues.contains(claim.queue) {
            entry.touched.queues.insert(claim.queue.to_owned());
        }
    }
    entry
}
