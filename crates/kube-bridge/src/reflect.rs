//! Tells the ledger what has changed in Kubernetes.
//!
//! Whatever takes room is written before whatever offers it, so that no pod is placed on room that
//! only seems free.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use berth_bus::Topic;
use berth_ledger::{MirroredPod, Result};
use berth_model::object::{Kind, ObjectKey, Spec};
use berth_model::pod::Outcome;
use uuid::Uuid;

use crate::term::Term;

const PODS_AT_ONCE: usize = 2000;
const NODES_AT_ONCE: usize = 1000;
const REMOVALS_AT_ONCE: usize = 200;
const REMOVE_AGAIN_AFTER: Duration = Duration::from_secs(2);

fn node_key(name: &str) -> ObjectKey {
    ObjectKey { kind: Kind::Node, namespace: String::new(), name: name.to_owned() }
}

impl Term<'_> {
    pub fn doubt_everything(&mut self) {
        let (view, booked) = (&mut self.view, &self.booked);
        view.changed.pods.extend(view.pods.keys().chain(booked.digests.keys()));
        view.changed.has_writes.extend(view.pods.keys());
        view.changed.nodes.extend(view.nodes.keys().cloned());
        view.catalog.changed = view.catalog.keys().cloned().collect();
        for key in &booked.objects {
            match key.kind {
                Kind::Node => view.changed.nodes.insert(key.name.clone()),
                _ => view.catalog.changed.insert(key.clone()),
            };
        }
    }

    pub async fn reflect(&mut self) -> Result<()> {
        let (mut bound, mut gone, mut unbound) = (Vec::new(), Vec::new(), Vec::new());
        for uid in &self.view.changed.pods {
            match self.view.pods.get(uid) {
                Some(pod) if pod.node.is_some() => bound.push(*uid),
                Some(_) => unbound.push(*uid),
                None => gone.push(*uid),
            }
        }
        unbound.sort_unstable_by_key(|uid| {
            let pod = &self.view.pods[uid];
            (&pod.created, pod.version.len(), &pod.version)
        });
        unbound.truncate(PODS_AT_ONCE);

        // A fact's cards and their model are known only from its node, which is closed meanwhile.
        let homes = bound.iter().filter_map(|uid| self.view.pods[uid].node.clone());
        let homes: BTreeSet<String> = homes
            .filter(|name| {
                self.view.changed.nodes.contains(name)
                    && !self.booked.objects.contains(&node_key(name))
            })
            .collect();
        self.store_nodes(homes, true).await?;
        for uids in bound.chunks(PODS_AT_ONCE) {
            self.store_pods(uids).await?;
        }
        self.store_catalog().await?;
        let uncertain: BTreeSet<String> = self.booked.unread.values().cloned().collect();
        self.view.changed.nodes.extend(uncertain.iter().cloned());
        self.store_nodes(&uncertain - &self.booked.closed, true).await?;
        self.store_nodes(&self.view.changed.nodes - &uncertain, false).await?;
        (self.booked.closed, self.view.changed.nodes) = (uncertain.clone(), uncertain);
        for uids in gone.chunks(PODS_AT_ONCE).chain([&unbound[..]]) {
            self.store_pods(uids).await?;
        }
        self.remove_doomed().await
    }

    async fn announce(&mut self) {
        self.bridge.bus.announce(Topic::Objects).await;
        self.expect_news();
    }

    async fn store_nodes(&mut self, names: BTreeSet<String>, are_closed: bool) -> Result<()> {
        let mut nodes = Vec::new();
        for name in names {
            match self.view.read_node(&name) {
                Some(Ok(mut node)) => {
                    if let Spec::Node(draft) = &mut node.spec {
                        draft.spec.is_silent = are_closed;
                    }
                    self.booked.doomed.remove(&node.key);
                    nodes.push(node);
                }
                other => {
                    other
                        .into_iter()
                        .filter_map(Result::err)
                        .for_each(|refusal| tracing::warn!("{refusal}; it takes no pods"));
                    self.doom(node_key(&name));
                }
            }
        }
        for nodes in nodes.chunks(NODES_AT_ONCE) {
            self.booked.objects.extend(nodes.iter().map(|node| node.key.clone()));
            self.mirror.store_nodes(nodes).await?;
            self.announce().await;
        }
        Ok(())
    }

    fn doom(&mut self, key: ObjectKey) {
        if self.booked.objects.contains(&key) {
            self.booked.doomed.insert(key, Instant::now());
        }
    }

    async fn store_catalog(&mut self) -> Result<()> {
        let catalog = &mut self.view.catalog;
        if catalog.changed.is_empty() {
            return Ok(());
        }
        // What was wrong with one object may have been mended by another.
        if catalog.changed.iter().any(|key| matches!(key.kind, Kind::Queue | Kind::PriorityClass)) {
            let has_new_class = catalog.changed.iter().any(|key| key.kind == Kind::PriorityClass);
            let doubted = catalog.all_declared().filter(|(key, own)| {
                own.fault.is_some() || has_new_class && key.kind == Kind::QueueBinding
            });
            let doubted: Vec<ObjectKey> = doubted.map(|(key, _)| key.clone()).collect();
            catalog.changed.extend(doubted);
        }
        let objects: Vec<_> =
            catalog.changed.iter().filter_map(|key| catalog.object(key).cloned()).collect();
        let stored: Vec<ObjectKey> = objects.iter().map(|object| object.key.clone()).collect();
        self.booked.objects.extend(stored.iter().cloned());
        let mut faults: std::collections::BTreeMap<_, _> =
            self.mirror.store_catalog(objects).await?.into_iter().collect();
        stored.iter().for_each(|key| self.view.catalog.judge(key, faults.remove(key)));
        for key in std::mem::take(&mut self.view.catalog.changed) {
            match self.view.catalog.has(&key) {
                true => drop(self.booked.doomed.remove(&key)),
                false => self.doom(key),
            }
        }
        self.announce().await;
        Ok(())
    }

    /// Whether the ledger has yet to hear of it as it is.
    fn is_news(&self, pod: &MirroredPod) -> bool {
        let (known, draft) = (self.booked.digests.get(&pod.uid), &pod.draft);
        match draft.outcome {
            // A gang's members that have succeeded count toward its minimum.
            Some(outcome) if known.is_none() => {
                outcome == Outcome::Succeeded && draft.binding.is_some()
            }
            _ => known != Some(&pod.digest) || self.is_misbooked(pod.uid),
        }
    }

    /// Whether it runs, and not where or on the cards that the ledger has it.
    pub fn is_misbooked(&self, uid: Uuid) -> bool {
        let Some(pod) =
            self.view.pods.get(&uid).filter(|pod| pod.node.is_some() && pod.outcome.is_none())
        else {
            return false;
        };
        self.booked.claims.get(&uid).is_none_or(|claim| {
            pod.node.as_ref() != Some(&claim.node)
                || pod
                    .devices
                    .as_ref()
                    .is_some_and(|own| Some(own) != crate::binds::devices_of(claim).as_ref())
        })
    }

    async fn store_pods(&mut self, uids: &[Uuid]) -> Result<()> {
        let (mut pods, mut gone) = (Vec::new(), Vec::new());
        for &uid in uids {
            let read = self.view.read_pod(uid);
            self.booked.unread.remove(&uid);
            if !self.view.pods.contains_key(&uid) {
                gone.extend(self.booked.digests.contains_key(&uid).then_some(uid));
            } else if read.is_none() && self.is_misbooked(uid) {
                self.booked
                    .unread
                    .extend(self.view.pods[&uid].node.clone().map(|node| (uid, node)));
            } else if let Some((pod, warnings)) = read.filter(|(pod, _)| self.is_news(pod)) {
                let about = || self.view.pods[&uid].reference(uid);
                warnings.iter().for_each(|warning| {
                    self.scribe.warn(about(), "NotHonoured", warning.to_string())
                });
                pods.push(pod);
            }
        }
        if !(pods.is_empty() && gone.is_empty()) {
            // The bindings that they imply.
            self.store_catalog().await?;
            // If the answer is lost, they may be there all the same.
            pods.iter().for_each(|pod| _ = self.booked.digests.insert(pod.uid, Uuid::nil()));
            self.mirror.store_pods(&pods, &gone).await?;
            self.booked.digests.extend(pods.iter().map(|pod| (pod.uid, pod.digest)));
            for uid in &gone {
                self.booked.digests.remove(uid);
                self.booked.claims.remove(uid);
            }
            self.announce().await;
        }
        uids.iter().for_each(|uid| _ = self.view.changed.pods.remove(uid));
        Ok(())
    }

    async fn remove_doomed(&mut self) -> Result<()> {
        let now = Instant::now();
        let due =
            self.booked.doomed.iter().filter(|(_, at)| **at <= now).map(|(key, _)| key.clone());
        // A binding goes before its queue.
        for key in due.rev().take(REMOVALS_AT_ONCE).collect::<Vec<_>>() {
            if self.mirror.remove(&key).await? {
                self.booked.doomed.remove(&key);
                self.booked.objects.remove(&key);
            } else {
                self.booked.doomed.insert(key, now + REMOVE_AGAIN_AFTER);
            }
            self.announce().await;
        }
        Ok(())
    }
}
