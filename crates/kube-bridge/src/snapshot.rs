//! Reads a cluster once, for shadow mode. Nothing is written.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::bail;
use berth_kube::sources::SOURCES;
use berth_kube::{Api, WatchEvent};
use berth_model::object::{Kind, Object, ObjectKey, Spec};
use berth_model::pod::Outcome;
use futures_util::future::BoxFuture;
use serde_json::value::RawValue;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use crate::view::{View, fetch_owner};

#[derive(Default)]
pub struct ClusterSnapshot {
    /// Queues, QueueBindings, classes and nodes, and then every scheduler's pods, oldest first.
    pub objects: Vec<Object>,
    /// The pods that belong to their nodes: DaemonSet pods and static pods.
    pub node_owned_pods: BTreeSet<ObjectKey>,
    pub notes: Vec<String>,
}

pub fn snapshot_cluster(api: &Api) -> BoxFuture<'_, anyhow::Result<ClusterSnapshot>> {
    Box::pin(async move {
        let mut view = View::default();
        view.schedules_all_pods = true;
        let (sender, mut events) = mpsc::channel(1024);
        let watch = |source: usize| {
            berth_kube::watch(api.clone(), SOURCES[source].resource, source, sender.clone())
        };
        let watches: JoinSet<()> = (0..SOURCES.len()).map(watch).collect();
        while !view.is_synced()
            && let Some((source, event)) = events.recv().await
        {
            match event {
                WatchEvent::Failed(error)
                    if SOURCES[source].is_required() || error.is_transient() =>
                {
                    bail!("listing {}: {error}", SOURCES[source].resource)
                }
                event => view.apply(source, event),
            }
        }
        drop(watches);

        let mut uids: Vec<_> = view
            .pods
            .iter()
            .filter(|(_, pod)| pod.outcome != Some(Outcome::Failed))
            .map(|(uid, _)| *uid)
            .collect();
        uids.sort_by_key(|uid| {
            (&view.pods[uid].created, &view.pods[uid].namespace, &view.pods[uid].name)
        });
        let mut snapshot = ClusterSnapshot::default();
        let mut pods = Vec::new();
        for uid in uids {
            let mut pod = loop {
                if let Some((pod, _)) = view.parse_pod(uid) {
                    break pod;
                }
                for (namespace, owner) in std::mem::take(&mut view.owners.to_fetch) {
                    view.owners.apply_fetched(fetch_owner(api.clone(), namespace, owner).await);
                }
            };
            let key = ObjectKey { kind: Kind::Pod, namespace: pod.namespace, name: pod.name };
            if view.pods[&uid]
                .owner
                .as_ref()
                .is_some_and(|owner| ["DaemonSet", "Node"].contains(&owner.kind.as_str()))
            {
                Arc::make_mut(&mut pod.draft.shape).preemption.non_preemptible = true;
                snapshot.node_owned_pods.insert(key.clone());
            }
            pod.draft.priority_class.take_if(|_| pod.draft.priority.is_some());
            pods.push(Object {
                index: 0,
                key,
                manifest: RawValue::from_string(pod.manifest)?,
                spec: Spec::Pod(pod.draft),
            });
        }
        // Rules are left out: they ran when the pods were created.
        let keys: BTreeSet<&ObjectKey> = view.catalog.keys().collect();
        let declared = keys.into_iter().filter_map(|key| view.catalog.object(key));
        snapshot
            .objects
            .extend(declared.filter(|object| !matches!(object.spec, Spec::Rule(_))).cloned());
        for name in view.nodes.keys().cloned().collect::<Vec<_>>() {
            match view.parse_node(&name) {
                Some(Err(refusal)) => snapshot.notes.push(format!("{refusal}; it is left out")),
                Some(Ok(node)) => snapshot.objects.push(node),
                None => {}
            }
        }
        snapshot.objects.append(&mut pods);
        snapshot.notes.extend(view.notes().into_iter().filter(|note| !note.contains("berth crds")));
        Ok(snapshot)
    })
}
