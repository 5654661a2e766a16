//! Kueue's ClusterQueue, Cohort, LocalQueue and ResourceFlavor.

use std::collections::{BTreeMap, BTreeSet};

use berth_model::amounts::Amounts;
use berth_model::error::FieldError;
use berth_model::names;
use serde_json::{Value, json};

use super::drafts::{Draft, Drafts, ancestors, topologies_of};
use super::kueue_quotas::{Flavors, Quotas, is_all_by_model, model_of};
use super::source::{Source, amount};
use crate::conventions::{KUEUE, api_group};
use crate::json::{items, text};

#[derive(Default)]
pub struct Kueue {
    flavors: Flavors,
    topologies: BTreeMap<String, Vec<String>>,
    cluster_queue_names: BTreeSet<String>,
    /// Each namespace with each ClusterQueue that it reaches under another name.
    renamed: BTreeSet<(String, String)>,
    /// By the name of the Queue.
    cluster_queues: BTreeMap<String, Quotas>,
    cohorts: BTreeMap<String, Quotas>,
}

fn namespace_of(object: &Value) -> String {
    object["metadata"]["namespace"].as_str().unwrap_or(names::DEFAULT_NAMESPACE).to_owned()
}

fn take_weight(source: &mut Source, draft: &mut Draft) -> Result<(), FieldError> {
    let weight = source.take("/spec/fairSharing/weight");
    if !weight.is_null() {
        draft.set("weight", amount("spec.fairSharing", names::CPU, &weight)? as f64 / 1000.0);
    }
    Ok(())
}

/// Kueue evicts nobody unless it is told to.
fn take_preemption(source: &mut Source, draft: &mut Draft) {
    let has_fair_sharing = source.object["spec"]["fairSharing"].is_object();
    let mut policy = |field: &str| {
        source.take(&format!("/spec/preemption/{field}")).as_str().unwrap_or("Never").to_owned()
    };
    let mut within_queue = policy("withinClusterQueue");
    let reclaim = policy("reclaimWithinCohort");
    let borrow = policy("borrowWithinCohort/policy");
    if within_queue == "LowerOrNewerEqualPriority" {
        within_queue = "LowerPriority".to_owned();
        source.warn(
            "spec.preemption.withinClusterQueue",
            "becomes LowerPriority, so an equal priority is never evicted",
        );
    }
    let for_fair_share = if has_fair_sharing { &reclaim } else { &borrow };
    draft.set("preemption", json!({"withinQueue": within_queue, "forGuarantee": reclaim, "forFairShare": for_fair_share}));
}

fn take_namespaces(source: &mut Source, draft: &mut Draft) {
    let selector = source.take("/spec/namespaceSelector");
    let name = &selector["matchLabels"][names::NAMESPACE_NAME_LABEL];
    if selector.is_null() {
        source.warn("spec.namespaceSelector", "is not set, which in Kueue selects no namespace, so the queue is closed; {} selects all");
        draft.set("closed", true);
    } else if selector == json!({"matchLabels": {names::NAMESPACE_NAME_LABEL: name}}) {
        draft.set("namespaces", json!([name]));
    } else if selector != json!({}) {
        draft.set("namespaceSelector", selector);
    }
}

fn take_order_and_mode(source: &mut Source, draft: &mut Draft) {
    let choices = [
        ("/spec/queueingStrategy", "StrictFIFO", "order", "Strict"),
        ("/spec/stopPolicy", "Hold", "mode", "Paused"),
        ("/spec/stopPolicy", "HoldAndDrain", "mode", "Draining"),
    ];
    for (pointer, given, field, value) in choices {
        if source.object.pointer(pointer).is_some_and(|found| found == given) {
            source.take(pointer);
            draft.set(field, value);
        }
    }
    source.accept("/spec/queueingStrategy", "BestEffortFIFO");
    source.accept("/spec/stopPolicy", "None");
    source.accept("/spec/flavorFungibility/whenCanBorrow", "Borrow");
    source.accept("/spec/flavorFungibility/whenCanBorrow", "MayStopSearch");
    source.accept("/spec/flavorFungibility/whenCanPreempt", "TryNextFlavor");
    source.accept("/spec/admissionScope/admissionMode", "NoAdmissionFairSharing");
}

/// Gives a queue its `total`, its own or its members', and what it may borrow and lend beyond that.
fn apply_quotas(draft: &mut Draft, quotas: &Quotas, total: &Amounts) {
    let can_borrow = draft.spec.get("parent").is_some_and(Value::is_string);
    for (resource, amount) in total.iter() {
        let borrowed = if can_borrow { quotas.borrowing_limit.named(resource) } else { Some(0) };
        // GPUs of no named model may be of any.
        if let Some(borrowed) =
            borrowed.filter(|_| !names::is_model(resource) || is_all_by_model(total))
        {
            draft.limit.set(resource, amount + borrowed);
        }
    }
    draft.lending_limit =
        quotas.withheld.iter().map(|(name, withheld)| (name, total.get(name) - withheld)).collect();
}

impl Kueue {
    pub fn new(objects: &[Value]) -> Self {
        let mut kueue = Self { topologies: topologies_of(KUEUE, objects), ..Self::default() };
        for object in objects.iter().filter(|object| api_group(object) == KUEUE) {
            let name = text(&object["metadata"]["name"]).to_owned();
            let target = text(&object["spec"]["clusterQueue"]);
            match text(&object["kind"]) {
                "ResourceFlavor" => {
                    kueue.flavors.insert(name, object["spec"].clone());
                }
                "ClusterQueue" => {
                    kueue.cluster_queue_names.insert(name);
                }
                "LocalQueue" if name != target => {
                    kueue.renamed.insert((namespace_of(object), target.to_owned()));
                }
                _ => {}
            }
        }
        kueue
    }

    /// A Cohort and a ClusterQueue may share a name, and two Queues may not.
    pub fn cohort_queue(&self, name: &str) -> String {
        if self.cluster_queue_names.contains(name) {
            format!("{name}-cohort")
        } else {
            name.to_owned()
        }
    }

    /// A cohort needs no object.
    fn take_parent(&mut self, source: &mut Source, fields: &[&str], drafts: &mut Drafts) -> Value {
        let given: Vec<Value> = fields.iter().map(|field| source.take(field)).collect();
        let Some(name) = given.iter().map(text).find(|name| !name.is_empty()) else {
            return Value::Null;
        };
        let queue = self.cohort_queue(name);
        drafts.entry(queue.clone()).or_default();
        self.cohorts.entry(queue.clone()).or_default();
        queue.into()
    }

    pub fn flavor(&self, source: &mut Source) {
        source.take("/spec/nodeLabels");
        if items(&source.take("/spec/tolerations"))
            .iter()
            .any(|given| given["effect"] == "NoExecute")
        {
            source.warn(
                "spec.tolerations",
                "has one for NoExecute, which is left out: pods that lack it stay off those nodes",
            );
        }
        let topology = source.take("/spec/topologyName");
        if topology.as_str().is_some_and(|name| !self.topologies.contains_key(name)) {
            source.warn(
                "spec.topologyName",
                "names a Topology that is not in the input, so its levels are not nested",
            );
        }
    }

    pub fn cohort(&mut self, source: &mut Source, drafts: &mut Drafts) -> Result<(), FieldError> {
        let parent = self.take_parent(source, &["/spec/parentName", "/spec/parent"], drafts);
        let name = self.cohort_queue(&source.name);
        let draft = drafts.entry(name.clone()).or_default();
        draft.set("parent", parent);
        draft.set("closed", true);
        self.cohorts.insert(name, Quotas::take(source, &self.flavors)?);
        take_weight(source, draft)
    }

    pub fn cluster_queue(
        &mut self,
        source: &mut Source,
        drafts: &mut Drafts,
    ) -> Result<(), FieldError> {
        let parent = self.take_parent(source, &["/spec/cohort", "/spec/cohortName"], drafts);
        let draft = drafts.entry(source.name.clone()).or_default();
        draft.set("parent", parent);
        let groups = items(&source.object["spec"]["resourceGroups"]).iter();
        let flavors = groups.flat_map(|group| items(&group["flavors"]));
        let flavors = flavors.filter_map(|flavor| self.flavors.get(text(&flavor["name"])));
        let topologies = flavors
            .filter_map(|flavor| self.topologies.get(text(&flavor["topologyName"])))
            .collect();
        draft.take_topology(source, topologies);

        let quotas = Quotas::take(source, &self.flavors)?;
        apply_quotas(draft, &quotas, &quotas.nominal);
        draft.guaranteed = quotas.nominal.clone();
        // A queue whose GPUs are all guaranteed by model has no guarantee of an unlisted model.
        if is_all_by_model(&quotas.nominal) {
            for model in self.flavors.values().filter_map(model_of).map(names::gpu_of_model) {
                draft.guaranteed.set(&model, draft.guaranteed.get(&model));
            }
        }
        if !quotas.flavors.is_empty() {
            draft.set("flavors", quotas.flavors.clone());
        }
        self.cluster_queues.insert(source.name.clone(), quotas);
        take_namespaces(source, draft);
        take_order_and_mode(source, draft);
        take_preemption(source, draft);
        take_weight(source, draft)
    }

    /// A LocalQueue is another name of its ClusterQueue, in one namespace.
    pub fn local_queue(&self, source: &mut Source, drafts: &mut Drafts) {
        source.accept("/spec/stopPolicy", "None");
        source.accept("/spec/fairSharing/weight", "1");
        source.accept("/spec/fairSharing/weight", 1);
        let queue = text(&source.take("/spec/clusterQueue")).to_owned();
        let namespace = namespace_of(&source.object);
        if !source.take("/spec/stopPolicy").is_null() {
            source.warn("spec.stopPolicy", "cannot stop one name of a queue, so this name is left out; delete the LocalQueue too, or its work starts");
        } else if !self.cluster_queue_names.contains(&queue) {
            source.warn(
                "spec.clusterQueue",
                "names a ClusterQueue that is not in the input, so this name is left out",
            );
        } else if queue == source.name {
            // The name leads to its queue as it is.
        } else if self.renamed.contains(&(namespace.clone(), source.name.clone())) {
            source.warn("metadata.name", "is also a ClusterQueue that this namespace uses, so keep this LocalQueue: Berth reads it on Kubernetes");
        } else if let Value::Array(local_queues) =
            drafts.entry(queue).or_default().spec.entry("localQueues").or_insert(json!([]))
        {
            local_queues.push(json!({"namespace": namespace, "name": source.name}));
        }
    }

    /// Call this once every object has been converted.
    pub fn finish(&self, drafts: &mut Drafts) {
        self.forbid_unlisted_resources(drafts);
        // In Kueue a cohort has only its own quota, and what its members bring.
        let mut totals: BTreeMap<String, Amounts> = BTreeMap::new();
        for (name, quotas) in self.cluster_queues.iter().chain(&self.cohorts) {
            let itself = self.cohorts.contains_key(name).then_some(name.as_str());
            for cohort in itself.into_iter().chain(ancestors(drafts, name)) {
                let total = totals.entry(cohort.to_owned()).or_default();
                for (resource, amount) in quotas.nominal.iter() {
                    total.set(resource, total.get(resource) + amount);
                }
            }
        }
        for (name, total) in totals {
            let (Some(draft), Some(quotas)) = (drafts.get_mut(&name), self.cohorts.get(&name))
            else {
                continue;
            };
            apply_quotas(draft, quotas, &total);
            if !quotas.nominal.is_empty() {
                draft.guaranteed = total;
            }
        }
    }

    /// Kueue admits nothing that asks for a resource which its ClusterQueue does not list. A
    /// resource that no queue lists may be one that Kueue is set to ignore, unless it is GPUs.
    fn forbid_unlisted_resources(&self, drafts: &mut Drafts) {
        let all = self.cluster_queues.values().flat_map(|quotas| quotas.nominal.iter());
        let mut listed: BTreeSet<&str> = all.map(|(resource, _)| resource).collect();
        listed.retain(|resource| !names::is_model(resource) && *resource != names::PODS);
        listed.insert(names::GPU);
        for (name, quotas) in &self.cluster_queues {
            let draft = drafts.entry(name.clone()).or_default();
            for resource in
                listed.iter().filter(|resource| quotas.nominal.named(resource).is_none())
            {
                if *resource != names::GPU || !quotas.has_uncharged {
                    draft.limit.set(resource, 0);
                }
            }
        }
    }
}
