//! Reads a cluster once, for shadow mode. Nothing is written.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::bail;
use berth_kube::{Api, WatchEvent};
use berth_manifest::WorkloadKinds;
use berth_model::object::{Kind, Object, ObjectKey, Spec};
use berth_model::pod::Outcome;
use berth_settings::PodRouting;
use berth_submission::MirroredPod;
use futures_util::future::BoxFuture;
use serde_json::value::RawValue;
use tokio::sync::mpsc;
use uuid::Uuid;

use crate::takeover::Takeover;
use crate::view::{View, fetch_owner};

#[derive(Default)]
pub struct ClusterSnapshot {
    /// Queues, QueueBindings, classes and nodes, and then every scheduler's pods, oldest first. A
    /// suspended workload that names a queue is there as its placeholders.
    pub objects: Vec<Object>,
    /// The pods that belong to their nodes: DaemonSet pods and static pods.
    pub node_owned_pods: BTreeSet<ObjectKey>,
    pub takeover: Takeover,
    pub notes: Vec<String>,
}

async fn parse_pod(view: &mut View, api: &Api, uid: Uuid) -> MirroredPod {
    loop {
        if let Some((pod, _)) = view.parse_pod(uid) {
            return pod;
        }
        for (namespace, owner) in std::mem::take(&mut view.owners.to_fetch) {
            view.owners.apply_fetched(fetch_owner(api.clone(), namespace, owner).await);
        }
    }
}

pub fn snapshot_cluster<'a>(
    api: &'a Api,
    kinds: &'static WorkloadKinds,
) -> BoxFuture<'a, anyhow::Result<ClusterSnapshot>> {
    Box::pin(async move {
        let mut view = View::new(kinds, PodRouting::default());
        view.schedules_all_pods = true;
        let (sender, mut events) = mpsc::channel(1024);
        let watches = view.watch(api, &sender);
        while !view.is_synced()
            && let Some((source, event)) = events.recv().await
        {
            match event {
                WatchEvent::Failed(error)
                    if view.sources[source].is_required() || error.is_transient() =>
                {
                    bail!("listing {}: {error}", view.sources[source].resource)
                }
                event => view.apply(source, event),
            }
        }
        drop(watches);
        view.refresh_devices();
        for key in Vec::from_iter(view.related.devices.allocated_claims().cloned()) {
            let is_held = !view.has_bound_user(&key);
            view.related.devices.set_held(&key, is_held);
        }
        view.refresh_devices();
        view.apply_namespaces();
        view.propagate_changes();
        // A workload gets placeholders only if it is known to have no pods.
        for uid in Vec::from_iter(view.pods.keys().copied()) {
            parse_pod(&mut view, api, uid).await;
        }
        view.update_workloads(&|_| false);

        let mut uids: Vec<_> = view
            .pods
            .iter()
            .filter(|(uid, pod)| pod.outcome != Some(Outcome::Failed) && !view.is_withdrawn(**uid))
            .map(|(uid, _)| *uid)
            .collect();
        uids.sort_by_key(|uid| {
            (&view.pods[uid].created, &view.pods[uid].namespace, &view.pods[uid].name)
        });
        let mut snapshot = ClusterSnapshot::default();
        let mut pods = Vec::new();
        for uid in uids {
            let mut pod = parse_pod(&mut view, api, uid).await;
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
        snapshot.takeover = Takeover::of(&view, api).await?;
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
