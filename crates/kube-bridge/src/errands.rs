//! The pods for which the ledger has decided something that Kubernetes has yet to do. Each has at
//! most one call under way.

use std::sync::Arc;
use std::time::{Duration, Instant};

use berth_bus::Topic;
use berth_kube::ApiError;
use berth_ledger::{MirroredClaim, Result};
use berth_model::{HashMap, HashSet};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use uuid::Uuid;

use crate::term::Term;
use crate::view::Pod;

/// A backlog drains about a third faster than with 32.
const CALLS_AT_ONCE: usize = 128;
const RETRY_AFTER: Duration = Duration::from_secs(1);

pub struct Errand {
    attempt: i32,
    pub since: Instant,
    retry_at: Instant,
    /// Why Kubernetes last refused.
    pub refusal: Option<String>,
    pub refused_since: Option<Instant>,
}

pub enum Done {
    Bound {
        node: String,
        devices: Option<String>,
    },
    /// No bind that was sent for this attempt can succeed any more.
    Fenced(i32),
    Evicted,
    /// The preemption is off. True for the pod that Kubernetes would not evict.
    Spared(bool),
    /// Look again in a while.
    Later,
    Failed(ApiError),
}

pub struct Errands {
    all: HashMap<Uuid, Errand>,
    /// Those with no call under way.
    open: HashSet<Uuid>,
    busy: HashSet<Uuid>,
    /// Those of `busy` whose call is about their volumes.
    pub supplying: HashSet<Uuid>,
    calls: JoinSet<Vec<(Uuid, Done)>>,
    turns: Arc<Semaphore>,
    answers: Vec<(Uuid, Done)>,
    /// What the ledger is to be told.
    pub given_back: Vec<(Uuid, String)>,
    fenced: Vec<(Uuid, i32)>,
    pub spared: Vec<Uuid>,
}

impl Default for Errands {
    fn default() -> Self {
        let (all, open, busy, calls, answers, given_back, fenced, spared) = Default::default();
        Self {
            all,
            open,
            busy,
            supplying: HashSet::default(),
            calls,
            turns: Arc::new(Semaphore::new(CALLS_AT_ONCE)),
            answers,
            given_back,
            fenced,
            spared,
        }
    }
}

impl Errands {
    pub fn is_busy(&self) -> bool {
        self.calls.len() > CALLS_AT_ONCE
    }

    pub async fn wait(&mut self) {
        match self.calls.join_next().await {
            Some(answers) => self.answers.extend(answers.unwrap_or_default()),
            None => std::future::pending().await,
        }
    }

    pub fn get(&self, uid: Uuid) -> &Errand {
        &self.all[&uid]
    }

    /// `calls` must give an answer for each of `pods`.
    pub fn start(
        &mut self,
        pods: &[Uuid],
        calls: impl Future<Output = Vec<(Uuid, Done)>> + Send + 'static,
    ) {
        pods.iter().for_each(|uid| _ = self.open.remove(uid));
        self.busy.extend(pods);
        let turns = self.turns.clone();
        self.calls.spawn(async move {
            let _turn = turns.acquire().await;
            Box::pin(calls).await
        });
    }

    pub fn start_one(
        &mut self,
        uid: Uuid,
        call: impl Future<Output = Result<Done, ApiError>> + Send + 'static,
    ) {
        self.start(&[uid], async move { vec![(uid, call.await.unwrap_or_else(Done::Failed))] });
    }

    pub fn put_off(&mut self, uid: Uuid) {
        self.all
            .get_mut(&uid)
            .into_iter()
            .for_each(|errand| errand.retry_at = Instant::now() + RETRY_AFTER);
    }
}

fn has_work(pod: &Pod, claim: &MirroredClaim) -> bool {
    pod.outcome.is_none() && !pod.is_terminating && (pod.node.is_none() || claim.cause.is_some())
}

impl Term<'_> {
    pub fn settle_errands(&mut self) {
        while let Some(answers) = self.errands.calls.try_join_next() {
            self.errands.answers.extend(answers.unwrap_or_default());
        }
        for (uid, done) in std::mem::take(&mut self.errands.answers) {
            self.errands.busy.remove(&uid);
            self.errands.supplying.remove(&uid);
            self.errands.open.insert(uid);
            self.errands.put_off(uid);
            let Some(pod) = self.view.pods.get_mut(&uid) else { continue };
            match done {
                Done::Bound { node, devices } => {
                    self.scribe.tell(
                        pod.reference(uid),
                        "Scheduled",
                        format!("Successfully assigned {}/{} to {node}", pod.namespace, pod.name),
                    );
                    self.view.note_bound(uid, node, devices);
                    self.view.changed.has_writes.insert(uid);
                }
                Done::Fenced(attempt) => self.errands.fenced.push((uid, attempt)),
                Done::Evicted => self.tell_of_eviction(uid),
                Done::Spared(was_refused) => {
                    pod.refused_at = pod.refused_at.or(was_refused.then(Instant::now));
                    self.view.changed.pods.insert(uid);
                    self.errands.spared.push(uid);
                }
                Done::Later => {}
                Done::Failed(error) => {
                    let Some(errand) = self.errands.all.get_mut(&uid) else { continue };
                    // A conflict or a missing pod is mended by the watch, and an outage counts against nobody.
                    if error.is_transient() {
                        (errand.since, errand.refused_since, errand.refusal) =
                            (Instant::now(), None, None);
                    } else if [404, 409].contains(&error.code) {
                        errand.refusal = None;
                    } else if errand.refusal.replace(error.message.clone()).is_none() {
                        errand.refused_since.get_or_insert_with(Instant::now);
                        let reason =
                            if pod.node.is_some() { "FailedEviction" } else { "FailedBinding" };
                        self.scribe.warn(pod.reference(uid), reason, error.message);
                    }
                }
            }
        }
    }

    pub async fn run_errands(&mut self) -> Result<()> {
        self.tell_ledger().await?;
        let now = Instant::now();
        for uid in std::mem::take(&mut self.view.changed.has_writes) {
            if self.booked.digests.contains_key(&uid)
                && !self.booked.claims.contains_key(&uid)
                && self.is_misbooked(uid)
            {
                self.view.changed.pods.insert(uid);
            }
            if !self.errands.busy.contains(&uid) {
                self.errands.open.insert(uid);
                self.errands.all.get_mut(&uid).into_iter().for_each(|errand| errand.retry_at = now);
            }
        }
        let (mut binds, mut evictions, Errands { all, open, .. }) =
            (Vec::new(), Vec::new(), &mut self.errands);
        open.retain(|&uid| {
            let work = self
                .view
                .pods
                .get(&uid)
                .zip(self.booked.claims.get(&uid))
                .filter(|(pod, claim)| has_work(pod, claim));
            let Some((_, claim)) = work else {
                all.remove(&uid);
                return false;
            };
            if all.get(&uid).is_none_or(|errand| errand.attempt != claim.attempt) {
                all.insert(
                    uid,
                    Errand {
                        attempt: claim.attempt,
                        since: now,
                        retry_at: now,
                        refusal: None,
                        refused_since: None,
                    },
                );
            }
            let is_due = all[&uid].retry_at <= now;
            if claim.is_leaving {
                evictions.extend(is_due.then_some(uid))
            } else {
                binds.push((uid, is_due))
            }
            true
        });
        self.evict(evictions);
        self.bind(binds);
        self.tell_ledger().await
    }

    async fn tell_ledger(&mut self) -> Result<()> {
        let Errands { given_back, fenced, spared, .. } = &mut self.errands;
        if given_back.is_empty() && fenced.is_empty() && spared.is_empty() {
            return Ok(());
        }
        while let Some((uid, why)) = given_back.last() {
            self.mirror.give_back(&[*uid], why).await?;
            given_back.pop();
        }
        if !fenced.is_empty() {
            self.mirror.requeue(fenced).await?;
            fenced.clear();
        }
        if !spared.is_empty() {
            self.mirror.spare(spared).await?;
            spared.clear();
        }
        self.bridge.bus.announce(Topic::Objects).await;
        self.read_ledger().await
    }
}
