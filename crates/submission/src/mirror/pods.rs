//! Kubernetes' pods, and what the ledger decided that Kubernetes would not do.

use std::sync::Arc;

use berth_ledger::{CatalogLock, Result};
use berth_lifecycle::pod::PodTemplate;
use berth_lifecycle::{Command, command};
use berth_model::allocation::EvictionCause;
use berth_model::catalog::Catalog;
use berth_model::pod::{PodDraft, PodUid};
use berth_model::run::RunId;
use uuid::Uuid;

use super::Mirror;

pub struct MirroredPod {
    pub uid: Uuid,
    pub namespace: String,
    pub name: String,
    pub manifest: String,
    pub draft: PodDraft,
    pub is_terminating: bool,
    /// A digest of all the rest but the pod's node, so that a new bridge can tell what has changed.
    pub digest: Uuid,
    /// The pod in the ledger that this one replaces.
    pub predecessor: Option<Predecessor>,
}

#[derive(Clone, Copy)]
pub struct Predecessor {
    pub uid: Uuid,
    /// See [`command::Replacement::takes_allocation`].
    pub hands_over_allocation: bool,
}

impl MirroredPod {
    fn for_lifecycle(&self, catalog: &Catalog) -> command::MirroredPod {
        let draft = &self.draft;
        let priority = draft.priority.unwrap_or_else(|| catalog.pod_priority(draft).unwrap_or(0));
        let mut template = PodTemplate::new(&self.namespace, draft, priority, &self.manifest);
        template.source.mirror_digest = Some(self.digest);
        command::MirroredPod {
            uid: PodUid(self.uid),
            name: self.name.clone(),
            template: Arc::new(template),
            is_terminating: self.is_terminating,
        }
    }
}

fn pod_uids(uids: &[Uuid]) -> Vec<PodUid> {
    uids.iter().copied().map(PodUid).collect()
}

impl Mirror {
    /// Makes the ledger agree with Kubernetes about `pods`, and about those that are `gone`.
    pub async fn store_pods(&self, pods: &[MirroredPod], gone: &[Uuid]) -> Result<()> {
        let mut tx = self.begin(CatalogLock::Shared).await?;
        let catalog = tx.catalog().await?;
        let names =
            Vec::from_iter(pods.iter().map(|pod| (pod.namespace.as_str(), pod.name.as_str())));
        let namesakes = tx.pods_named(&names).await?;
        let mut gone = pod_uids(gone);
        for pod in pods {
            // Kubernetes gives a name to one pod at a time.
            if let Some(other) = namesakes.get(&pod.namespace, &pod.name)
                && other.is_mirrored
                && other.uid != pod.uid
            {
                gone.push(PodUid(other.uid));
            }
        }
        let mut replacements = Vec::new();
        let mut others = Vec::new();
        for pod in pods {
            let new = pod.for_lifecycle(&catalog);
            match pod.predecessor {
                Some(Predecessor { uid, hands_over_allocation }) => {
                    replacements.push(command::Replacement {
                        old: PodUid(uid),
                        new,
                        takes_allocation: hands_over_allocation,
                    })
                }
                None => others.push(new),
            }
        }
        let present = others.iter().map(|pod| (pod.uid, pod.template.outcome)).collect();
        tx.run(Command::RemoveMirrored { gone, present }).await?;
        tx.run(Command::Mirror(others)).await?;
        // Last, since it may lock usage, which comes after every pod.
        if !replacements.is_empty() {
            tx.run(Command::Replace(&replacements)).await?;
        }
        tx.commit().await
    }

    /// Evicts pods that could not be bound, with the rest of their gangs.
    pub async fn abandon_placements(&self, pods: &[Uuid], why: &str) -> Result<()> {
        self.run(Command::Evict {
            pods: pod_uids(pods),
            cause: EvictionCause::Returned,
            message: why,
        })
        .await
    }

    /// Evicts the pods, and the rest of their gangs.
    pub async fn evict_from_failed_card(&self, pods: &[Uuid], message: &str) -> Result<()> {
        self.run(Command::Evict {
            pods: pod_uids(pods),
            cause: EvictionCause::DeviceFailed,
            message,
        })
        .await
    }

    /// For evicted pods, each with its attempt, that are known never to be bound.
    pub async fn requeue(&self, pods: &[(Uuid, i32)]) -> Result<()> {
        let runs = pods.iter().map(|&(uid, attempt)| RunId { pod: PodUid(uid), attempt });
        self.run(Command::RequeueEvicted(runs.collect())).await
    }

    /// Takes back these evictions, and ends the reservations that counted on them.
    pub async fn cancel_evictions(&self, victims: &[Uuid]) -> Result<()> {
        self.run(Command::CancelEvictions(pod_uids(victims))).await
    }

    async fn run(&self, command: Command<'_>) -> Result<()> {
        let mut tx = self.begin(CatalogLock::Shared).await?;
        tx.run(command).await?;
        tx.commit().await
    }
}
