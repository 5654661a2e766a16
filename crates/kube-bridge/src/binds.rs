//! Binding a pod that has been placed, once its node's agent and its volumes are ready for it.

use std::time::Duration;

use berth_kube::resources::{CLAIM, VOLUME};
use berth_kube::{Api, ApiError, Call};
use berth_ledger::MirroredClaim;
use berth_manifest::{SELECTED_NODE, text};
use berth_model::inter_pod::VolumeSource;
use berth_model::node::NodeSpec;
use berth_model::shape::Shape;
use berth_model::time::format_span;
use berth_model::{HashSet, names};
use serde_json::{Value, json};
use uuid::Uuid;

use crate::errands::Done;
use crate::term::Term;
use crate::view::Pod;

/// Making a volume may take this many times the deadline of a bind.
const VOLUME_PATIENCE: u32 = 10;

/// The pod's `berth.dev/devices` annotation. A vendor's plugin chooses the cards itself.
pub fn devices_of(claim: &MirroredClaim) -> Option<String> {
    if claim.grants == "[]" || claim.node_has_agent {
        return Some(claim.grants.clone()).filter(|own| own != "[]");
    }
    let mut grants: Vec<serde_json::Map<String, Value>> =
        serde_json::from_str(&claim.grants).ok()?;
    grants.iter_mut().for_each(|grant| drop(grant.remove("id")));
    Some(json!(grants).to_string())
}

enum Readiness {
    Ready,
    NeedsAgent,
    NeedsVolumes,
    Hopeless(String),
}

fn unbound(shape: &Shape) -> &[berth_model::inter_pod::UnboundClaim] {
    shape.attributes.inter_pod.as_ref().map_or(&[], |own| &own.storage.unbound)
}

fn gang_of(pod: &Pod) -> Option<(String, String)> {
    Some((pod.namespace.clone(), pod.understood.as_ref()?.binding.clone()?))
}

impl Term<'_> {
    fn needs_of(&self, uid: Uuid) -> Option<(&Shape, &NodeSpec)> {
        let shape = self.view.pods[&uid].understood.as_ref()?.shape.as_deref()?;
        Some((shape, self.view.nodes.get(&self.booked.claims[&uid].node)?.spec.as_ref()?))
    }

    fn readiness(&self, uid: Uuid) -> Readiness {
        let claim = &self.booked.claims[&uid];
        let changed = || {
            Readiness::Hopeless(format!("node {} is gone, or no longer suits the pod", claim.node))
        };
        match self.needs_of(uid) {
            None if !self.view.nodes.contains_key(&claim.node) => changed(),
            Some((shape, node)) if shape.constraints.judge(node).is_err() => changed(),
            Some((shape, node))
                if unbound(shape).iter().any(|own| own.supply(node, |_| false).is_none()) =>
            {
                changed()
            }
            Some((shape, _)) if shape.blocker.is_none() && unbound(shape).is_empty() => {
                if claim.node_has_agent && !claim.is_acknowledged {
                    Readiness::NeedsAgent
                } else {
                    Readiness::Ready
                }
            }
            _ => Readiness::NeedsVolumes,
        }
    }

    /// Each with whether it is time to call again. No member of a gang is bound until all can be.
    pub fn bind(&mut self, pods: Vec<(Uuid, bool)>) {
        let deadline = self.bridge.settings.kubernetes.bind_deadline;
        let supplying =
            self.errands.supplying.iter().filter_map(|uid| gang_of(self.view.pods.get(uid)?));
        let (mut ready, mut held_up) = (Vec::new(), supplying.collect::<HashSet<_>>());
        for (uid, is_due) in pods {
            let (errand, node, readiness) =
                (self.errands.get(uid), &self.booked.claims[&uid].node, self.readiness(uid));
            let since = errand.refused_since.unwrap_or(errand.since);
            let after = |limit: Duration, what: String| {
                (since.elapsed() > limit)
                    .then(|| format!("{what}, for {}", format_span(limit.as_secs_f64())))
            };
            let why = match &readiness {
                Readiness::Ready => errand.refusal.as_ref().and_then(|why| {
                    after(deadline, format!("Kubernetes refused to bind a pod ({why})"))
                }),
                Readiness::NeedsAgent => {
                    after(deadline, format!("the agent of node {node} did not answer"))
                }
                Readiness::NeedsVolumes => after(
                    deadline * VOLUME_PATIENCE,
                    format!("a pod's volumes were not ready on node {node}"),
                ),
                Readiness::Hopeless(why) => Some(why.clone()),
            };
            if why.is_some() || !matches!(readiness, Readiness::Ready) {
                held_up.extend(gang_of(&self.view.pods[&uid]));
            }
            match (why, readiness) {
                (Some(why), _) => self.errands.given_back.push((uid, why)),
                (None, Readiness::Ready) if is_due => ready.push(uid),
                (None, Readiness::NeedsVolumes) if is_due => self.supply_volumes(uid),
                _ => {}
            }
        }
        ready.retain(|uid| {
            held_up.is_empty()
                || gang_of(&self.view.pods[uid]).is_none_or(|gang| !held_up.contains(&gang))
        });
        ready.sort_by_cached_key(|uid| {
            (self.view.pods[uid].created.clone(), gang_of(&self.view.pods[uid]))
        });
        ready.into_iter().for_each(|uid| self.send_bind(uid));
    }

    /// The version makes a bind that arrives late fail, once the pod has been fenced.
    fn send_bind(&mut self, uid: Uuid) {
        let (pod, claim, api) =
            (&self.view.pods[&uid], &self.booked.claims[&uid], self.bridge.api.clone());
        // Checking for unknown fields costs the API server a slower decoder.
        let path = pod.path("binding?fieldValidation=Ignore");
        let (name, version) = (pod.name.clone(), pod.version.clone());
        let (node, devices) = (claim.node.clone(), devices_of(claim));
        // The pod's author may have written one, which must not be believed once it is bound.
        let annotation = devices.clone().or(pod.devices.as_ref().map(|_| "[]".to_owned()));
        self.errands.start_one(uid, async move {
            let mut binding = json!({
                "apiVersion": "v1",
                "kind": "Binding",
                "metadata": {"name": name, "uid": uid, "resourceVersion": version},
                "target": {"kind": "Node", "name": node},
            });
            annotation
                .into_iter()
                .for_each(|own| binding["metadata"]["annotations"][names::DEVICES] = own.into());
            api.send(&Call::create(path, binding)).await.map(|_| Done::Bound { node, devices })
        });
    }

    fn supply_volumes(&mut self, uid: Uuid) {
        let (mut volumes, mut selections) = (Vec::<(String, Value)>::new(), Vec::new());
        let Some((shape, node)) = self.needs_of(uid) else { return };
        for own in unbound(shape) {
            let (namespace, name) = own.claim.split_once('/').unwrap_or_default();
            let Some(claim) = self.view.surroundings.get(CLAIM.kind, namespace, name) else {
                continue;
            };
            let claim_uid = &claim["metadata"]["uid"];
            match own.supply(node, |volume| volumes.iter().any(|(taken, _)| taken == volume)) {
                Some(VolumeSource::Volume(volume, _)) => {
                    let reference = json!({"apiVersion": "v1", "kind": CLAIM.kind, "namespace": namespace, "name": name, "uid": claim_uid});
                    volumes.push((volume.to_owned(), reference));
                }
                Some(VolumeSource::Provision)
                    if claim["metadata"]["annotations"][SELECTED_NODE].is_null() =>
                {
                    let patch = json!({"metadata": {"uid": claim_uid, "annotations": {SELECTED_NODE: node.name}}});
                    selections.push(Call::merge(CLAIM.path(namespace, name), patch));
                }
                _ => {}
            }
        }
        let api = self.bridge.api.clone();
        self.errands.supplying.insert(uid);
        self.errands.start_one(uid, async move {
            for (volume, claim) in volumes {
                promise(&api, &volume, claim).await?;
            }
            for selection in selections {
                api.send(&selection).await?;
            }
            Ok(Done::Later)
        });
    }
}

/// Kubernetes' own controller completes the binding. One that another claim has got is left alone.
async fn promise(api: &Api, volume: &str, claim: Value) -> Result<(), ApiError> {
    let found = api.send(&Call::get(VOLUME.path("", volume))).await?;
    if !found["spec"]["claimRef"].is_null() {
        return Ok(());
    }
    let metadata = json!({
        "resourceVersion": text(&found["metadata"]["resourceVersion"]),
        "annotations": {"pv.kubernetes.io/bound-by-controller": "yes"},
    });
    api.send(&Call::merge(
        VOLUME.path("", volume),
        json!({"metadata": metadata, "spec": {"claimRef": claim}}),
    ))
    .await
    .map(drop)
}
