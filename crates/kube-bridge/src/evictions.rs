//! Evicting through the Eviction API, which keeps to disruption budgets.

use std::collections::BTreeMap;
use std::time::Duration;

use berth_kube::{Api, ApiError, Call};
use serde_json::json;
use uuid::Uuid;

use crate::errands::Done;
use crate::reports::unscheduled;
use crate::term::Term;

/// A pod that Kubernetes would not evict is no victim for this long.
const SPARED_FOR: Duration = Duration::from_secs(60);

#[derive(Clone)]
struct Victim {
    uid: Uuid,
    name: String,
    path: String,
}

impl Victim {
    async fn evict(&self, api: &Api, is_dry_run: bool) -> Result<(), ApiError> {
        let dry_run = &["All"][..is_dry_run.into()];
        let eviction = json!({
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": self.name},
            "deleteOptions": {"preconditions": {"uid": self.uid}, "dryRun": dry_run},
        });
        match api.send_once(&Call::create(self.path.clone(), eviction)).await {
            Ok(_) | Err(ApiError { code: 404, .. }) => Ok(()),
            Err(error) => Err(error),
        }
    }
}

/// Nobody is evicted unless each could be, and a refusal stops the rest.
async fn preempt(api: Api, victims: Vec<Victim>) -> Vec<(Uuid, Done)> {
    let mut done = Vec::new();
    for step in 0..2 * victims.len() {
        let (is_dry_run, victim) = (step < victims.len(), &victims[step % victims.len()]);
        let Err(error) = victim.evict(&api, is_dry_run).await else {
            done.extend((!is_dry_run).then_some((victim.uid, Done::Evicted)));
            continue;
        };
        let is_refusal = !error.is_transient() && error.code != 409;
        if is_refusal {
            tracing::info!(pod = victim.name, "a preemption is called off: {error}");
        }
        let end = |own: &Victim| {
            (own.uid, if is_refusal { Done::Spared(own.uid == victim.uid) } else { Done::Later })
        };
        done.extend(victims[done.len()..].iter().map(end).collect::<Vec<_>>());
        break;
    }
    done
}

impl Term<'_> {
    pub fn evict(&mut self, pods: Vec<Uuid>) {
        let mut by_taker = BTreeMap::<String, Vec<Victim>>::new();
        for uid in pods {
            let (pod, claim, api) =
                (&self.view.pods[&uid], &self.booked.claims[&uid], self.bridge.api.clone());
            let victim = Victim { uid, name: pod.name.clone(), path: pod.path("eviction") };
            if !pod.is_ours {
                self.errands.spared.push(uid);
            } else if pod.node.is_none() {
                let (attempt, why) = (claim.attempt, claim.message.clone().unwrap_or_default());
                let message = format!(
                    "its placement {} on node {} was taken back: {why}",
                    attempt + 1,
                    claim.node
                );
                let fence = unscheduled(uid, pod, "Returned", &message);
                self.scribe.warn(pod.reference(uid), "FailedScheduling", message);
                self.errands.start_one(uid, async move {
                    api.send(&fence).await.map(|_| Done::Fenced(attempt))
                });
            } else if let Some(taker) = &claim.taker {
                by_taker.entry(taker.clone()).or_default().push(victim);
            } else {
                self.errands.start_one(uid, async move {
                    victim.evict(&api, false).await.map(|()| Done::Evicted)
                });
            }
        }
        for victims in by_taker.into_values() {
            let uids: Vec<Uuid> = victims.iter().map(|own| own.uid).collect();
            self.errands.start(&uids, preempt(self.bridge.api.clone(), victims));
        }
    }

    pub fn tell_of_eviction(&mut self, uid: Uuid) {
        let Some((pod, claim)) = self.view.pods.get(&uid).zip(self.booked.claims.get(&uid)) else {
            return;
        };
        let taker =
            claim.taker.as_ref().map(|taker| format!(" for pod {taker}")).unwrap_or_default();
        let message = format!("evicted{taker}: {}", claim.message.as_deref().unwrap_or_default());
        self.scribe.warn(pod.reference(uid), claim.cause.as_deref().unwrap_or("Evicted"), message);
    }

    pub fn forgive_refusals(&mut self) {
        for (uid, pod) in &mut self.view.pods {
            self.view
                .changed
                .pods
                .extend(pod.refused_at.take_if(|at| at.elapsed() > SPARED_FOR).map(|_| *uid));
        }
    }
}
