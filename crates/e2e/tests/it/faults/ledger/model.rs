//! The ledger's tables in memory, and every write but a commit.

use std::collections::BTreeMap;
use std::sync::Arc;

use berth_manifest::Intake;
use berth_model::allocation::{Allocation, Eviction, EvictionCause};
use berth_model::catalog::Catalog;
use berth_model::node::{NodeId, NodeSpec};
use berth_model::node_info::NodeInfo;
use berth_model::object::Spec;
use berth_model::pod::{Outcome, PodUid, QueuedPod, PodPhase};
use berth_model::queue::{Binding, BindingKey};
use berth_model::reservation::Reservation;
use berth_model::run::RunId;
use berth_model::time::Timestamp;
use berth_model::usage::{ClusterUsage, QueueUsage};
use berth_model::names;
use serde_json::Value;

use super::journal::Entry;

pub struct PodRow {
    pub name: String,
    pub queued: QueuedPod,
    pub attempt: i32,
    pub outcome: Option<Outcome>,
}

pub struct ClaimRow {
    pub claim: Arc<Allocation>,
    /// Of its pod, which may have been deleted.
    pub name: String,
    pub attempt: i32,
    pub evicted_for: Option<EvictionCause>,
}

impl ClaimRow {
    pub fn stays(&self) -> bool {
        self.claim.leaves.is_none()
    }
}

/// How a run ended, as its agent tells it.
#[derive(Clone, Copy, Debug)]
pub enum Ending {
    Exited(Outcome),
    Stopped,
    Returned,
}

#[derive(Default)]
pub struct Model {
    pub clock: Millis,
    pub epoch: i64,
    pub lease_until: Millis,
    pub edition: i64,
    pub books: ClusterUsage,
    pub nodes: BTreeMap<NodeId, Arc<NodeSpec>>,
    pub catalog: Catalog,
    pub bindings: BTreeMap<BindingKey, Binding>,
    pub pods: BTreeMap<PodUid, PodRow>,
    pub claims: BTreeMap<PodUid, ClaimRow>,
    pub holds: BTreeMap<PodUid, Arc<Reservation>>,
    pub journal: Vec<Entry>,
    pub refusals_for_room: usize,
    arrivals: usize,
}

pub fn node_id(node: usize) -> NodeId {
    NodeId(node as i64 + 1)
}

impl Model {
    pub fn new() -> Self {
        let mut model = Self::default();
        model.catalog.queues.entry(names::DEFAULT_QUEUE.into()).or_default();
        model.books.queues.insert(names::DEFAULT_QUEUE.into(), QueueUsage::default());
        model
    }

    pub fn join(&mut self, id: NodeId, name: &str, facts: &NodeInfo) {
        let spec =
            NodeSpec { name: name.into(), labels: facts.labels(name), ..NodeSpec::default() };
        self.nodes.insert(id, Arc::new(spec));
        self.books.nodes.entry(id).or_default().restate(&facts.inventory());
        let (nodes, freed_nodes) = ([id].into(), [id].into());
        self.journal.push(Entry { nodes, freed_nodes, inventory: true, ..Entry::default() });
    }

    pub fn apply(&mut self, manifests: &[Value], uid_of: impl Fn(&str) -> Option<PodUid>) {
        let mut intake = Intake::default();
        let admit = |json: &Value| intake.admit(json.to_string().as_bytes()).unwrap().unwrap();
        let (objects, mut entry): (Vec<_>, _) =
            (manifests.iter().map(admit).collect(), Entry::default());
        self.catalog.extend(&objects).unwrap();
        for mut object in objects {
            self.catalog.settle(&mut object);
            let (namespace, name) = (&object.key.namespace, object.key.name.clone());
            match &object.spec {
                Spec::Queue(spec) => {
                    let (parent, limit) = (spec.parent.clone(), spec.limit.clone());
                    self.books.below.extend(parent.clone().map(|name| (name, Default::default())));
                    self.books
                        .queues
                        .insert(name.clone(), QueueUsage { parent, limit, ..Default::default() });
                    entry.queues.insert(name.clone());
                    entry.freed_queues.insert(name);
                }
                Spec::Binding(spec) => {
                    let key = BindingKey::new(namespace, &name);
                    self.bindings
                        .insert(key.clone(), Binding::new(key.clone(), spec.clone(), None));
                    entry.bindings.insert(key);
                }
                _ => {
                    let draft = object.pod().unwrap().0;
                    self.arrivals += 1;
                    let queued = QueuedPod {
                        uid: uid_of(&name).unwrap_or(PodUid::numbered(self.arrivals)),
                        lane: Arc::new(draft.lane(namespace)),
                        priority: self.catalog.pod_priority(draft).unwrap(),
                        arrival: self.arrivals as i64,
                        since: self.clock,
                        duration: draft.duration_millis,
                        evictions: 0,
                        stage: PodPhase::Waiting,
                    };
                    entry.pods.insert(queued.uid);
                    self.pods
                        .insert(queued.uid, PodRow { name, queued, attempt: 0, outcome: None });
                }
            }
        }
        self.journal.push(entry);
    }

    /// Its row goes at once, and its claim stays until its agent has stopped it.
    pub fn delete(&mut self, uid: PodUid) {
        let mut entry = Entry { pods: [uid].into(), ..Entry::default() };
        if let Some(row) = self.claims.get_mut(&uid) {
            let (stayed, claim) = (row.stays(), Arc::make_mut(&mut row.claim));
            (claim.ends, claim.leaves) =
                (None, claim.leaves.or(Some(self.clock + grace_of(claim))));
            entry.claims = true;
            if stayed {
                self.note_loss(uid, &mut entry);
            }
        }
        self.pods.remove(&uid);
        self.journal.push(entry);
    }

    /// Whether it was news of the pod's present claim.
    pub fn end_run(&mut self, node: NodeId, RunId { pod, attempt }: RunId, ending: Ending) -> bool {
        let is_meant = |row: &&ClaimRow| row.attempt == attempt && row.claim.placement.node == node;
        let Some(stays) = self.claims.get(&pod).filter(is_meant).map(ClaimRow::stays) else {
            self.journal.push(Entry::default());
            return false;
        };
        let mut entry = Entry::default();
        let outcome = match ending {
            Ending::Exited(outcome) if stays || outcome == Outcome::Succeeded => Some(outcome),
            Ending::Returned if stays => {
                self.evict_with_gang(pod, &mut entry);
                None
            }
            _ => None,
        };
        if outcome == Some(Outcome::Failed) {
            self.note_loss(pod, &mut entry);
        }
        self.release(pod, outcome, &mut entry);
        self.journal.push(entry);
        true
    }

    /// With no outcome, the pod waits again.
    pub fn release(&mut self, uid: PodUid, outcome: Option<Outcome>, entry: &mut Entry) {
        let claim = self.claims.remove(&uid).unwrap().claim;
        self.books.release(&claim.queue, &claim.placement);
        entry.note(&claim);
        entry.freed_nodes.insert(claim.placement.node);
        entry.freed_queues.insert(claim.queue.to_string());
        entry.churn.ended += 1;
        entry.neighbours.add(&claim.terms.attributes);
        match self.pods.get_mut(&uid) {
            Some(pod) if outcome.is_some() => pod.outcome = outcome,
            Some(pod) => (pod.attempt, pod.queued.since) = (pod.attempt + 1, self.clock),
            None => {}
        }
    }

    pub fn evict(&mut self, eviction: &Eviction, entry: &mut Entry) {
        let (row, leaves) =
            (self.claims.get_mut(&eviction.pod).unwrap(), self.clock + eviction.grace);
        let claim = Arc::make_mut(&mut row.claim);
        (claim.ends, claim.leaves) = (claim.ends.filter(|ends| *ends <= leaves), Some(leaves));
        row.evicted_for = Some(eviction.cause);
        if let Some(pod) = self.pods.get_mut(&eviction.pod) {
            pod.queued.evictions += 1;
        }
        entry.pods.insert(eviction.pod);
        entry.claims = true;
    }

    fn evict_with_gang(&mut self, uid: PodUid, entry: &mut Entry) {
        let gang = self.claims[&uid].claim.terms.gang.clone();
        let gang = gang.filter(|key| self.bindings[key].spec.min_member > 1);
        let goes = |row: &&ClaimRow| {
            row.stays()
                && (row.claim.pod == uid || (gang.is_some() && row.claim.terms.gang == gang))
        };
        let eviction = |row: &ClaimRow| Eviction {
            pod: row.claim.pod,
            grace: grace_of(&row.claim),
            cause: EvictionCause::Returned,
            message: String::new(),
        };
        let evictions: Vec<Eviction> = self.claims.values().filter(goes).map(eviction).collect();
        evictions.iter().for_each(|eviction| self.evict(eviction, entry));
    }

    fn note_loss(&mut self, uid: PodUid, entry: &mut Entry) {
        let Some(key) = self.pods[&uid].queued.lane.gang() else { return };
        self.bindings.get_mut(&key).unwrap().lost_at = Some(self.clock);
        entry.bindings.insert(BindingKey::clone(&key));
    }

    /// A grace period that ends frees nothing, since every node here has an agent to say so.
    pub fn complete_due_pods(&mut self) {
        self.journal.push(Entry::default());
    }
}

fn grace_of(claim: &Allocation) -> Millis {
    Millis::from(claim.terms.preemption.grace_seconds.unwrap()) * 1000
}
