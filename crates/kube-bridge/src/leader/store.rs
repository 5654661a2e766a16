//! Writes Kubernetes' changes to the ledger.
//!
//! Whatever uses capacity is written before whatever offers capacity, so that no pod is placed on a
//! node that only seems free.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use berth_bus::Topic;
use berth_ledger::Result;
use berth_model::dra::ClaimAllocation;
use berth_model::object::{Kind, ObjectKey, Spec};
use berth_model::pod::Outcome;
use berth_model::{HashMap, HashSet};
use berth_submission::MirroredPod;
use uuid::Uuid;

use super::Leader;
use super::cache::devices_annotation;

const PODS_PER_WRITE: usize = 2000;
/// In one pass. A new selector runs on every device, and one tenant's must not hold up the others.
const PARSE_TIME_PER_NAMESPACE: Duration = Duration::from_millis(500);
const NODES_PER_WRITE: usize = 1000;
const REMOVALS_PER_PASS: usize = 200;
const RETRY_REMOVAL_AFTER: Duration = Duration::from_secs(2);

/// Whether a stored node takes new pods.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Schedulability {
    Schedulable,
    Unschedulable,
}

fn node_key(name: &str) -> ObjectKey {
    ObjectKey { kind: Kind::Node, namespace: String::new(), name: name.to_owned() }
}

impl Leader<'_> {
    /// Marks everything in Kubernetes or in the ledger as changed.
    pub(super) fn invalidate_all(&mut self) {
        let view = &mut self.view;
        view.changed.pods.extend(view.pods.keys().chain(self.cache.digests.keys()));
        view.owners.make_all_due();
        view.changed.pods_to_check.extend(view.pods.keys());
        view.changed.nodes.extend(view.nodes.keys().cloned());
        view.catalog.changed = view.catalog.keys().cloned().collect();
        for key in &self.cache.objects {
            if key.kind == Kind::Node {
                view.changed.nodes.insert(key.name.clone());
            } else {
                view.catalog.changed.insert(key.clone());
            }
        }
    }

    pub(super) async fn store_to_ledger(&mut self) -> Result<()> {
        let orphaned =
            self.view.workloads.predecessors.extract_if(|new, _| !self.view.pods.contains_key(new));
        self.view.changed.pods.extend(orphaned.map(|(_, old)| old));
        let mut bound = Vec::new();
        let mut unbound = Vec::new();
        let mut deleted = Vec::new();
        for uid in &self.view.changed.pods {
            match self.view.pods.get(uid) {
                Some(pod) if pod.node.is_some() => bound.push(*uid),
                Some(_) => unbound.push(*uid),
                None => deleted.push(*uid),
            }
        }
        unbound.sort_unstable_by_key(|uid| {
            let pod = &self.view.pods[uid];
            (&pod.created, pod.version.len(), &pod.version)
        });

        let needed_first = bound.iter().filter_map(|uid| self.node_to_store_before(*uid)).collect();
        self.store_nodes(needed_first, Schedulability::Unschedulable).await?;
        for uids in bound.chunks(PODS_PER_WRITE) {
            self.store_pods(uids).await?;
        }
        self.store_catalog().await?;
        // A node with an unparsed pod has unknown free capacity. It stays marked as changed, so that
        // a later pass makes it schedulable again.
        let unschedulable: BTreeSet<String> = self.cache.unparsed_pods.values().cloned().collect();
        self.view.changed.nodes.extend(unschedulable.iter().cloned());
        self.store_nodes(
            &unschedulable - &self.cache.unschedulable_nodes,
            Schedulability::Unschedulable,
        )
        .await?;
        self.store_nodes(&self.view.changed.nodes - &unschedulable, Schedulability::Schedulable)
            .await?;
        self.cache.unschedulable_nodes = unschedulable.clone();
        self.view.changed.nodes = unschedulable;
        for uids in deleted.chunks(PODS_PER_WRITE).chain([&unbound[..]]) {
            self.store_pods(uids).await?;
        }
        self.remove_deleted_objects().await
    }

    /// A prebound pod's cards, its devices and their models are known only from its node. So a node
    /// that is new, or has new devices, is stored first, and is unschedulable until its pods are stored.
    fn node_to_store_before(&self, uid: Uuid) -> Option<String> {
        let pod = &self.view.pods[&uid];
        let name = pod.node.as_ref().filter(|name| self.view.changed.nodes.contains(*name))?;
        let lacks_devices = || {
            let digest = self.view.related.devices.devices_of(name).map(|devices| &devices.digest);
            !pod.claims.is_empty()
                && digest != self.cache.device_digests.get(name)
                && self.differs_from_allocation(uid)
        };
        (!self.cache.objects.contains(&node_key(name)) || lacks_devices()).then(|| name.clone())
    }

    /// Notifies the other services of a write, and makes the next pass read the ledger.
    async fn notify(&mut self) {
        self.bridge.bus.notify(Topic::Objects).await;
        self.read_interval.make_due();
    }

    async fn store_nodes(
        &mut self,
        names: BTreeSet<String>,
        schedulability: Schedulability,
    ) -> Result<()> {
        let mut nodes = Vec::new();
        for name in names {
            match self.view.parse_node(&name) {
                Some(Ok(mut node)) => {
                    if let Spec::Node(draft) = &mut node.spec {
                        draft.spec.is_not_ready = schedulability == Schedulability::Unschedulable;
                    }
                    self.cache.pending_removals.remove(&node.key);
                    nodes.push(node);
                }
                Some(Err(refusal)) => {
                    tracing::warn!("{refusal}; it takes no pods");
                    self.schedule_removal(node_key(&name));
                }
                None => self.schedule_removal(node_key(&name)),
            }
        }
        if nodes.iter().any(|node| !self.cache.objects.contains(&node.key)) {
            self.view.catalog.retry_refused(Kind::Reservation);
        }
        for nodes in nodes.chunks(NODES_PER_WRITE) {
            self.cache.objects.extend(nodes.iter().map(|node| node.key.clone()));
            self.mirror.store_nodes(nodes).await?;
            for ObjectKey { name, .. } in nodes.iter().map(|node| &node.key) {
                match self.view.related.devices.devices_of(name) {
                    Some(devices) => self.cache.device_digests.insert(name.clone(), devices.digest),
                    None => self.cache.device_digests.remove(name),
                };
            }
            self.notify().await;
        }
        Ok(())
    }

    fn schedule_removal(&mut self, key: ObjectKey) {
        if self.cache.objects.contains(&key) {
            self.cache.pending_removals.insert(key, Instant::now());
        }
    }

    async fn store_catalog(&mut self) -> Result<()> {
        let catalog = &mut self.view.catalog;
        if catalog.changed.is_empty() {
            return Ok(());
        }
        // A changed queue or class may fix the error of another object.
        if catalog.changed.iter().any(|key| matches!(key.kind, Kind::Queue | Kind::PriorityClass)) {
            let has_new_class = catalog.changed.iter().any(|key| key.kind == Kind::PriorityClass);
            let affected: Vec<ObjectKey> = catalog
                .all_declared()
                .filter(|(key, declared)| {
                    declared.error.is_some() || has_new_class && key.kind == Kind::QueueBinding
                })
                .map(|(key, _)| key.clone())
                .collect();
            catalog.changed.extend(affected);
        }
        let objects: Vec<_> =
            catalog.changed.iter().filter_map(|key| catalog.object(key).cloned()).collect();
        let stored: Vec<ObjectKey> = objects.iter().map(|object| object.key.clone()).collect();
        self.cache.objects.extend(stored.iter().cloned());
        let mut errors: BTreeMap<_, _> =
            self.mirror.store_catalog(objects).await?.into_iter().collect();
        for key in &stored {
            self.view.catalog.set_error(key, errors.remove(key));
        }
        for key in std::mem::take(&mut self.view.catalog.changed) {
            if self.view.catalog.has(&key) {
                self.cache.pending_removals.remove(&key);
            } else {
                self.schedule_removal(key);
            }
        }
        self.notify().await;
        Ok(())
    }

    fn needs_storing(&self, pod: &MirroredPod) -> bool {
        let stored_digest = self.cache.digests.get(&pod.uid);
        match pod.draft.outcome {
            // A gang's members that have succeeded count toward its minimum.
            Some(outcome) if stored_digest.is_none() => {
                outcome == Outcome::Succeeded && pod.draft.binding.is_some()
            }
            _ => stored_digest != Some(&pod.digest) || self.differs_from_allocation(pod.uid),
        }
    }

    /// Whether the pod runs, and has no allocation or one with another node or other devices.
    pub(super) fn differs_from_allocation(&self, uid: Uuid) -> bool {
        let Some(pod) = self.view.pods.get(&uid).filter(|pod| pod.outcome.is_none()) else {
            return false;
        };
        let Some(node) = &pod.node else { return false };
        self.cache.allocations.get(&uid).is_none_or(|allocation| {
            *node != allocation.node
                || pod.devices.is_some() && pod.devices != devices_annotation(allocation)
                || !ClaimAllocation::are_among(
                    &self.view.related.devices.allocated(&pod.claims, node),
                    &allocation.claims,
                )
        })
    }

    /// Stores up to [`PODS_PER_WRITE`] of the pods. The rest stay marked as changed.
    async fn store_pods(&mut self, uids: &[Uuid]) -> Result<()> {
        let mut pods = Vec::new();
        let mut deleted = Vec::new();
        // A predecessor leaves the ledger in the write that stores its successor.
        let replaced: HashSet<Uuid> = self.view.workloads.predecessors.values().copied().collect();
        let mut parse_times = HashMap::<String, Duration>::default();
        let mut handled = Vec::new();
        for &uid in uids {
            if handled.len() == PODS_PER_WRITE {
                break;
            }
            let unbound = self.view.pods.get(&uid).filter(|pod| pod.node.is_none());
            let parse_time =
                unbound.map(|pod| parse_times.entry(pod.namespace.clone()).or_default());
            if parse_time.as_deref().is_some_and(|time| *time > PARSE_TIME_PER_NAMESPACE) {
                continue;
            }
            handled.push(uid);
            if replaced.contains(&uid) {
                continue;
            }
            let started_at = Instant::now();
            let parsed = self.view.parse_pod(uid);
            if let Some(time) = parse_time {
                *time += started_at.elapsed();
            }
            self.cache.unparsed_pods.remove(&uid);
            let Some(seen) = self.view.pods.get(&uid).filter(|_| !self.view.is_withdrawn(uid))
            else {
                if self.cache.digests.contains_key(&uid) {
                    deleted.push(uid);
                }
                continue;
            };
            match (parsed, &seen.node) {
                (None, Some(node)) if self.differs_from_allocation(uid) => {
                    self.cache.unparsed_pods.insert(uid, node.clone());
                }
                (Some((pod, warnings)), _) if self.needs_storing(&pod) => {
                    for warning in warnings {
                        self.writer.record_warning(
                            seen.reference(uid),
                            "NotHonoured",
                            warning.to_string(),
                        );
                    }
                    pods.push(pod);
                }
                _ => {}
            }
        }
        if !(pods.is_empty() && deleted.is_empty()) {
            self.find_predecessors(&mut pods);
            // The QueueBindings that the pods imply must be stored first.
            self.store_catalog().await?;
            // If the write's response is lost, the pods may have been stored all the same.
            self.cache.digests.extend(pods.iter().map(|pod| (pod.uid, Uuid::nil())));
            self.mirror.store_pods(&pods, &deleted).await?;
            self.cache.digests.extend(pods.iter().map(|pod| (pod.uid, pod.digest)));
            let predecessors =
                pods.iter().filter_map(|pod| self.view.workloads.predecessors.remove(&pod.uid));
            deleted.extend(predecessors);
            for uid in &deleted {
                self.cache.digests.remove(uid);
                self.cache.allocations.remove(uid);
                // A placeholder may have been made anew while the write was being retried.
                if self.view.pods.contains_key(uid) {
                    self.view.changed.pods.insert(*uid);
                } else {
                    self.view.changed.pods.remove(uid);
                }
            }
            self.notify().await;
        }
        for uid in &handled {
            self.view.changed.pods.remove(uid);
        }
        Ok(())
    }

    async fn remove_deleted_objects(&mut self) -> Result<()> {
        let now = Instant::now();
        let due = self
            .cache
            .pending_removals
            .iter()
            .filter(|(_, at)| **at <= now)
            .map(|(key, _)| key.clone());
        // In reverse order of kind, so that a QueueBinding is removed before its queue.
        for key in due.rev().take(REMOVALS_PER_PASS).collect::<Vec<_>>() {
            if self.mirror.remove(&key).await? {
                self.cache.pending_removals.remove(&key);
                self.cache.objects.remove(&key);
                if key.kind == Kind::Node {
                    self.cache.device_digests.remove(&key.name);
                }
            } else {
                self.cache.pending_removals.insert(key.clone(), now + RETRY_REMOVAL_AFTER);
            }
            // Another may have been refused the guarantee, the names or the room that this one had.
            if matches!(key.kind, Kind::Queue | Kind::Reservation) {
                self.view.catalog.retry_refused(key.kind);
            }
            self.notify().await;
        }
        Ok(())
    }
}
