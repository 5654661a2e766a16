//! Gathers slices into pools, and pools into each node's devices.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use berth_model::dra::{Counter, DeviceSelector, NodeDevices, Unusable};
use berth_model::{HashMap, HashSet};
use sha2::{Digest, Sha256};
use uuid::Uuid;

use super::slices::{CounterKey, PoolKey, Slice, TaintRule};

#[derive(Default)]
pub struct Pools {
    /// By pool, and then by the slice's name.
    slices: BTreeMap<PoolKey, BTreeMap<String, Slice>>,
    pool_of_slice: HashMap<String, PoolKey>,
    taint_rules: BTreeMap<String, TaintRule>,
    /// Each DeviceClass's selectors.
    classes: BTreeMap<String, Vec<DeviceSelector>>,
    /// May list a pool that the node no longer has, until the next refresh.
    pools_of_node: HashMap<String, BTreeSet<PoolKey>>,
    local: BTreeMap<String, Arc<NodeDevices>>,
    remote: NodeDevices,
    stale_nodes: BTreeSet<String>,
    is_remote_stale: bool,
}

pub fn digest_of(value: &impl serde::Serialize) -> Uuid {
    let json = serde_json::to_vec(value).expect("its keys are strings");
    Uuid::from_slice(&Sha256::digest(json)[..16]).expect("16 bytes")
}

impl Pools {
    pub fn set_slice(&mut self, name: &str, slice: Option<Slice>) {
        if let Some(pool) = self.pool_of_slice.remove(name) {
            self.mark_stale(&pool);
            let slices = self.slices.entry(pool.clone()).or_default();
            slices.remove(name);
            if slices.is_empty() {
                self.slices.remove(&pool);
            }
        }
        let Some(slice) = slice else { return };
        let pool = slice.pool.clone();
        for node in slice.nodes() {
            self.pools_of_node.entry(node.clone()).or_default().insert(pool.clone());
        }
        self.pool_of_slice.insert(name.to_owned(), pool.clone());
        self.slices.entry(pool.clone()).or_default().insert(name.to_owned(), slice);
        self.mark_stale(&pool);
    }

    pub fn set_taint_rule(&mut self, name: &str, rule: Option<TaintRule>) {
        if self.taint_rules.get(name) == rule.as_ref() {
            return;
        }
        match rule {
            Some(rule) => self.taint_rules.insert(name.to_owned(), rule),
            None => self.taint_rules.remove(name),
        };
        self.stale_nodes.extend(self.pools_of_node.keys().cloned());
    }

    pub fn set_class(&mut self, name: &str, selectors: Option<Vec<DeviceSelector>>) {
        if self.classes.get(name) == selectors.as_ref() {
            return;
        }
        match selectors {
            Some(selectors) => self.classes.insert(name.to_owned(), selectors),
            None => self.classes.remove(name),
        };
        self.stale_nodes.extend(self.pools_of_node.keys().cloned());
    }

    fn slices_of(&self, pool: &PoolKey) -> impl Iterator<Item = &Slice> + use<'_> {
        self.slices.get(pool).into_iter().flat_map(BTreeMap::values)
    }

    fn mark_stale(&mut self, pool: &PoolKey) {
        self.stale_nodes.extend(self.nodes_of(pool));
        let has_remote = self.slices_of(pool).any(|slice| slice.node.is_none());
        self.is_remote_stale |= has_remote;
    }

    pub fn nodes_of(&self, pool: &PoolKey) -> BTreeSet<String> {
        let nodes: BTreeSet<&String> = self.slices_of(pool).flat_map(Slice::nodes).collect();
        nodes.into_iter().cloned().collect()
    }

    pub fn of_node(&self, node: &str) -> impl Iterator<Item = &PoolKey> {
        self.pools_of_node.get(node).into_iter().flatten()
    }

    pub fn devices_of(&self, node: &str) -> Option<&Arc<NodeDevices>> {
        self.local.get(node)
    }

    pub fn all_local(&self) -> impl Iterator<Item = &NodeDevices> {
        self.local.values().map(Arc::as_ref)
    }

    pub fn remote(&self) -> &NodeDevices {
        &self.remote
    }

    /// Returns the nodes whose devices may have changed, and whether any device may have.
    pub fn refresh(&mut self) -> (BTreeSet<String>, bool) {
        let nodes = std::mem::take(&mut self.stale_nodes);
        for node in &nodes {
            let mut pools = self.pools_of_node.remove(node).unwrap_or_default();
            pools.retain(|pool| self.slices_of(pool).flat_map(Slice::nodes).any(|it| it == node));
            if pools.is_empty() {
                self.local.remove(node);
            } else {
                self.local.insert(node.clone(), Arc::new(self.gather(&pools, Some(node))));
                self.pools_of_node.insert(node.clone(), pools);
            }
        }
        let has_changed = self.is_remote_stale || !nodes.is_empty();
        if std::mem::take(&mut self.is_remote_stale) {
            self.remote = self.gather(self.slices.keys(), None);
        }
        (nodes, has_changed)
    }

    /// The devices of `pools` that belong to `node`, or else to no one node.
    fn gather<'a>(
        &self,
        pools: impl IntoIterator<Item = &'a PoolKey>,
        node: Option<&String>,
    ) -> NodeDevices {
        let mut gathered = NodeDevices::default();
        for pool in pools {
            let pool = Pool::of(self.slices_of(pool).collect());
            gathered.unsettled = gathered.unsettled.or(pool.problem);
            let mut positions = BTreeMap::<&CounterKey, usize>::new();
            let mut sets = BTreeMap::<&String, usize>::new();
            for published in pool.slices.iter().flat_map(|slice| &slice.devices) {
                if published.node.as_ref() != node {
                    continue;
                }
                let mut device = published.device.clone();
                for (key, amount) in &published.draws {
                    let position = *positions.entry(key).or_insert_with(|| {
                        let next = gathered.counters.len();
                        let size = pool.counters.get(key).copied().unwrap_or(0);
                        gathered
                            .counters
                            .push(Counter { set: *sets.entry(&key.0).or_insert(next), size });
                        next
                    });
                    device.draws.push((position, *amount));
                }
                let rules = self.taint_rules.values().filter(|rule| rule.covers(&device.id));
                device.taints.extend(Vec::from_iter(rules.map(|rule| rule.taint.clone())));
                let spans_nodes = published.draws.keys().any(|key| pool.spanning.contains(key));
                device.unusable = (pool.problem.or(device.unusable))
                    .or(spans_nodes.then_some(Unusable::CountersSpanNodes));
                gathered.devices.push(device);
            }
        }
        gathered.digest = digest_of(&gathered.devices);
        gathered.classify(&self.classes);
        gathered
    }
}

/// The slices of a pool's highest generation.
struct Pool<'a> {
    slices: Vec<&'a Slice>,
    counters: BTreeMap<&'a CounterKey, i128>,
    /// The counters that devices of several nodes draw on, which no one node's lock can guard.
    spanning: HashSet<&'a CounterKey>,
    problem: Option<Unusable>,
}

impl<'a> Pool<'a> {
    fn of(mut slices: Vec<&'a Slice>) -> Self {
        let generation = slices.iter().map(|slice| slice.generation).max();
        slices.retain(|slice| Some(slice.generation) == generation);
        let counters = slices.iter().flat_map(|slice| &slice.counters);
        let counters: BTreeMap<_, _> = counters.map(|(key, size)| (key, *size)).collect();
        let mut names = HashSet::default();
        let mut first_nodes = HashMap::default();
        let mut spanning = HashSet::default();
        let mut is_valid = true;
        for published in slices.iter().flat_map(|slice| &slice.devices) {
            is_valid &= names.insert(&published.device.id);
            for key in published.draws.keys() {
                is_valid &= counters.contains_key(key);
                if *first_nodes.entry(key).or_insert(&published.node) != &published.node {
                    spanning.insert(key);
                }
            }
        }
        let is_complete = slices.iter().all(|slice| slice.slices_in_pool == slices.len() as i64);
        let problem = match (is_complete, is_valid) {
            (false, _) => Some(Unusable::IncompletePool),
            (true, false) => Some(Unusable::InvalidPool),
            (true, true) => None,
        };
        Self { slices, counters, spanning, problem }
    }
}
