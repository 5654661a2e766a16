//! Reads a cluster once, for shadow mode. It only ever lists and gets.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::bail;
use berth_kube::{Api, Sighting};
use berth_model::object::{Kind, Object, ObjectKey, Spec};
use berth_model::pod::Outcome;
use serde_json::value::RawValue;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use crate::view::{View, fetch_owner};
use berth_kube::sources::SOURCES;

#[derive(Default)]
pub struct Survey {
    /// Queues, bindings, classes and nodes, and then every scheduler's pods, oldest first.
    pub objects: Vec<Object>,
    /// The pods that belong to their nodes: those of DaemonSets, and static ones.
    pub resident: BTreeSet<ObjectKey>,
    pub notes: Vec<String>,
}

pub async fn survey(api: &Api) -> anyhow::Result<Survey> {
    let mut view = View::default();
    view.takes_all_pods = true;
    let (sender, mut sightings) = mpsc::channel(1024);
    let watch = |source: usize| {
        berth_kube::watch(api.clone(), SOURCES[source].resource, source, sender.clone())
    };
    let watches: JoinSet<()> = (0..SOURCES.len()).map(watch).collect();
    while !view.is_whole()
        && let Some((source, sighting)) = sightings.recv().await
    {
        match sighting {
            Sighting::Trouble(error) if SOURCES[source].is_required() || error.is_transient() => {
                bail!("listing {}: {error}", SOURCES[source].resource)
            }
            sighting => view.take(source, sighting),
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
    let (mut survey, mut pods) = (Survey::default(), Vec::new());
    for uid in uids {
        let mut pod = loop {
            if let Some((pod, _)) = view.read_pod(uid) {
                break pod;
            }
            for (namespace, owner) in std::mem::take(&mut view.owners.wanted) {
                let fetched = fetch_owner(api, &namespace, &owner).await;
                view.owners.take_fetched((namespace, owner, fetched));
            }
        };
        let key = ObjectKey { kind: Kind::Pod, namespace: pod.namespace, name: pod.name };
        if view.pods[&uid]
            .owner
            .as_ref()
            .is_some_and(|owner| ["DaemonSet", "Node"].contains(&owner.kind.as_str()))
        {
            Arc::make_mut(&mut pod.draft.shape).preemption.non_preemptible = true;
            survey.resident.insert(key.clone());
        }
        pod.draft.priority_class.take_if(|_| pod.draft.priority.is_some());
        pods.push(Object {
            index: 0,
            key,
            manifest: RawValue::from_string(pod.manifest)?,
            spec: Spec::Pod(pod.draft),
        });
    }
    // Rules have run already, if they were going to.
    let keys: BTreeSet<&ObjectKey> = view.catalog.keys().collect();
    let declared = keys.into_iter().filter_map(|key| view.catalog.object(key));
    survey.objects.extend(declared.filter(|object| !matches!(object.spec, Spec::Rule(_))).cloned());
    for name in view.nodes.keys().cloned().collect::<Vec<_>>() {
        match view.read_node(&name) {
            Some(Err(refusal)) => survey.notes.push(format!("{refusal}; it is left out")),
            node => survey.objects.extend(node.and_then(Result::ok)),
        }
    }
    survey.objects.append(&mut pods);
    survey.notes.extend(view.notes().into_iter().filter(|note| !note.contains("berth crds")));
    Ok(survey)
}
