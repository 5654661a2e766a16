//! Keeps autoscalers from removing a node that looks idle, while its room is held for a pod.

use std::collections::BTreeSet;

use berth_kube::Call;
use berth_kube::resources::NODE;
use serde_json::{Map, Value, json};

use super::Leader;
use crate::annotations::{KEEP_NODE, ROOM_HELD};

impl Leader<'_> {
    /// `held` are the nodes with a reservation.
    pub(super) fn hold_nodes(&mut self, mut held: BTreeSet<String>) {
        let placeholders =
            self.view.workloads.by_uid.values().flat_map(|workload| workload.placeholders.keys());
        let unbound = self
            .actions
            .by_pod
            .keys()
            .filter(|uid| self.view.pods.get(uid).is_some_and(|pod| pod.node.is_none()));
        let allocations = placeholders.chain(unbound).filter_map(|uid| self.cache.placed(uid));
        let booked: BTreeSet<String> =
            allocations.map(|allocation| allocation.node.clone()).collect();
        // Most pods are bound within moments, and their nodes are not worth a write.
        held.extend(booked.intersection(&self.reports.booked_nodes).cloned());
        self.reports.booked_nodes = booked;

        for (name, node) in &self.view.nodes {
            let present = &node.autoscaler_annotations;
            let mut annotations = Map::new();
            match (present.get(ROOM_HELD), held.contains(name)) {
                (None, true) => {
                    let missing: Vec<&str> =
                        KEEP_NODE.into_iter().filter(|key| !present.contains_key(key)).collect();
                    annotations
                        .extend(missing.iter().map(|key| ((*key).to_owned(), "true".into())));
                    annotations.insert(ROOM_HELD.to_owned(), missing.join(",").into());
                }
                (Some(ours), false) => {
                    let keys =
                        KEEP_NODE.into_iter().filter(|key| ours.contains(key)).chain([ROOM_HELD]);
                    annotations.extend(keys.map(|key| (key.to_owned(), Value::Null)));
                }
                _ => continue,
            }
            let metadata = json!({"resourceVersion": node.version, "annotations": annotations});
            self.writer.try_send(Call::merge(NODE.path("", name), json!({"metadata": metadata})));
        }
    }
}
