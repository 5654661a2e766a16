//! The phase of Volcano's PodGroups. Their controllers create no pods until it is past `Pending`.

use berth_kube::Call;
use berth_kube::resources::VOLCANO_POD_GROUP;
use berth_ledger::Result;
use berth_manifest::text;
use berth_model::HashMap;
use berth_model::amounts::Amounts;
use berth_model::object::ObjectKey;
use berth_model::pod::Outcome;
use serde_json::json;

use super::Leader;
use crate::headroom::Headroom;
use crate::view::{Declared, OwnerRef, gang_key};

#[derive(Clone, Copy, Default)]
struct Members {
    all: u32,
    ours: u32,
    running: u32,
    succeeded: u32,
    failed: u32,
}

fn min_resources(group: &Declared) -> Amounts {
    let given = group.manifest["spec"]["minResources"].as_object().into_iter().flatten();
    let amounts = given.filter_map(|(resource, amount)| {
        let quantity =
            amount.as_str().map_or_else(|| amount.to_string(), str::to_owned).parse().ok()?;
        Some((resource.as_str(), Amounts::in_unit(resource, quantity)))
    });
    amounts.collect()
}

impl Leader<'_> {
    /// Returns whether every status was already current.
    pub(super) async fn report_pod_groups(&mut self) -> Result<bool> {
        let mut groups: Vec<_> = self
            .view
            .catalog
            .all_declared()
            .filter(|(_, group)| group.resource == VOLCANO_POD_GROUP)
            .collect();
        if groups.is_empty() {
            return Ok(true);
        }
        let counts = self.count_members();
        let members_of = |key: &ObjectKey| counts.get(key).copied().unwrap_or_default();
        groups.retain(|(key, group)| self.is_our_pod_group(key, group, members_of(key)));
        // Those that are in their queues go first, since they take from what is left for the rest.
        groups.sort_by_key(|(key, group)| {
            (self.view.awaits_enqueueing(key), text(&group.metadata["creationTimestamp"]))
        });
        let catalog = &self.view.policies.catalog;
        let mut headroom = Headroom::new(catalog, &self.bridge.ledger.queue_usage().await?);
        let mut enqueued = Vec::new();
        let mut are_current = true;
        for (key, group) in groups {
            let Some(gang) = self.view.catalog.gang(key) else { continue };
            let queue = catalog.queue_behind(&key.namespace, &gang.queue).unwrap_or(&gang.queue);
            let Members { all, running, succeeded, failed, .. } = members_of(key);
            let has_ended = if all == 0 {
                group.status["phase"] == "Completed"
            } else {
                succeeded >= gang.min_member && succeeded + failed == all
            };
            let phase = if has_ended {
                "Completed"
            } else if running > 0 && running + succeeded >= gang.min_member {
                "Running"
            } else if !self.view.awaits_enqueueing(key) {
                if running == 0 {
                    headroom.charge(queue, &min_resources(group));
                }
                "Inqueue"
            } else if catalog.blocker(&key.namespace, queue).is_none()
                && headroom.try_charge(queue, &min_resources(group)).is_ok()
            {
                enqueued.push(key.clone());
                "Inqueue"
            } else {
                "Pending"
            };
            let counts = [("running", running), ("succeeded", succeeded), ("failed", failed)];
            if group.status["phase"] != phase
                || counts.iter().any(|(field, count)| {
                    group.status[field].as_u64().unwrap_or(0) != u64::from(*count)
                })
            {
                are_current = false;
                let patch = json!({"status": {"phase": phase, "running": running, "succeeded": succeeded, "failed": failed}});
                // Volcano's definition has had a status subresource only in some releases. Of the
                // two calls, the one that does not apply changes nothing.
                let path = VOLCANO_POD_GROUP.path(&key.namespace, &key.name);
                let calls = vec![
                    Call::merge(format!("{path}/status"), patch.clone()),
                    Call::merge(path.clone(), patch),
                ];
                self.writer.try_send_all(path, calls);
            }
        }
        self.view.catalog.changed_gangs.extend(enqueued.iter().cloned());
        self.view.enqueued.extend(enqueued);
        Ok(are_current)
    }

    fn count_members(&self) -> HashMap<ObjectKey, Members> {
        let mut counts = HashMap::<ObjectKey, Members>::default();
        for pod in self.view.pods.values().filter(|pod| !pod.is_terminating()) {
            let Some(name) = pod.parsed.as_ref().and_then(|parsed| parsed.queue_binding.as_ref())
            else {
                continue;
            };
            let members = counts.entry(gang_key(&pod.namespace, name)).or_default();
            members.all += 1;
            members.ours += u32::from(pod.is_ours);
            match pod.outcome {
                Some(Outcome::Succeeded) => members.succeeded += 1,
                Some(Outcome::Failed) => members.failed += 1,
                None => members.running += u32::from(pod.node.is_some()),
            }
        }
        counts
    }

    /// Volcano's scheduler may still run, and its groups are left to it.
    fn is_our_pod_group(&self, key: &ObjectKey, group: &Declared, members: Members) -> bool {
        if members.all > 0 {
            return members.ours > 0;
        }
        let routes = |scheduler: &str| self.view.routes(&key.namespace, scheduler);
        routes("volcano")
            || OwnerRef::of(&group.manifest).is_none_or(|owner| {
                self.view.schedulers_of(owner.uid).iter().any(|name| routes(name))
            })
    }
}
