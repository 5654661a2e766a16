//! Kueue's ClusterQueue, Cohort, LocalQueue and ResourceFlavor.

use std::collections::{BTreeMap, BTreeSet};

use berth_model::amounts::Amounts;
use berth_model::error::FieldError;
use berth_model::names;
use serde_json::{Value, json};

use super::{Draft, Drafts, KUEUE, Source, amount, topologies_of};
use crate::json::{items, text};

const PRODUCT: &str = "/spec/nodeLabels/nvidia.com~1gpu.product";

pub struct Kueue {
    /// The GPU model that each flavor selects.
    models: BTreeMap<String, String>,
    /// The levels of the Topology that each flavor names.
    levels: BTreeMap<String, Vec<String>>,
    /// The ClusterQueues that LocalQueues of each name point to.
    targets: BTreeMap<String, BTreeSet<String>>,
    /// The names of all ClusterQueues and Cohorts.
    names: BTreeSet<String>,
    cohorts: BTreeSet<String>,
}

fn take_common(source: &mut Source, draft: &mut Draft) -> Result<(), FieldError> {
    let weight = source.take("/spec/fairSharing/weight");
    if !weight.is_null() {
        draft.spec.insert(
            "weight".into(),
            json!(amount("spec.fairSharing", names::CPU, &weight)? as f64 / 1000.0),
        );
    }
    source.accept("/spec/stopPolicy", "None");
    let mode = match text(&source.object["spec"]["stopPolicy"]) {
        "Hold" => "Paused",
        "HoldAndDrain" => "Draining",
        _ => return Ok(()),
    };
    source.take("/spec/stopPolicy");
    draft.spec.insert("mode".into(), mode.into());
    Ok(())
}

pub fn cohort(source: &mut Source, drafts: &mut Drafts) -> Result<(), FieldError> {
    let parent = source.take("/spec/parentName");
    if let Some(parent) = parent.as_str() {
        drafts.entry(parent.to_owned()).or_default();
    }
    let draft = drafts.entry(source.name.clone()).or_default();
    draft.spec.insert("parent".into(), parent);
    take_common(source, draft)
}

impl Kueue {
    pub fn new(objects: &[Value]) -> Self {
        let mut kueue = Self {
            models: BTreeMap::new(),
            levels: BTreeMap::new(),
            targets: BTreeMap::new(),
            names: BTreeSet::new(),
            cohorts: BTreeSet::new(),
        };
        let topologies = topologies_of(KUEUE, objects);
        for object in objects {
            let name = text(&object["metadata"]["name"]).to_owned();
            if let Some(levels) = topologies.get(text(&object["spec"]["topologyName"])) {
                kueue.levels.insert(name.clone(), levels.clone());
            }
            match text(&object["kind"]) {
                "ResourceFlavor" => {
                    if let Some(model) = object.pointer(PRODUCT) {
                        kueue.models.insert(name, text(model).to_owned());
                    }
                }
                "LocalQueue" => {
                    let target = text(&object["spec"]["clusterQueue"]);
                    kueue.targets.entry(name).or_default().insert(target.into());
                }
                "ClusterQueue" | "Cohort" => {
                    kueue.names.insert(name);
                }
                _ => {}
            }
        }
        kueue
    }

    pub fn flavor(&self, source: &mut Source) {
        source.take(PRODUCT);
        if self.levels.contains_key(&source.name) {
            source.take("/spec/topologyName");
        }
    }

    pub fn cluster_queue(
        &mut self,
        source: &mut Source,
        drafts: &mut Drafts,
    ) -> Result<(), FieldError> {
        let cohort = ["/spec/cohort", "/spec/cohortName"].map(|field| source.take(field));
        let cohort = cohort.iter().find_map(|name| name.as_str().filter(|name| !name.is_empty()));
        if let Some(cohort) = cohort {
            drafts.entry(cohort.to_owned()).or_default();
            self.cohorts.insert(cohort.to_owned());
        }
        let draft = drafts.entry(source.name.clone()).or_default();
        draft.spec.insert("parent".into(), cohort.into());
        let flavors = items(&source.object["spec"]["resourceGroups"])
            .iter()
            .flat_map(|group| items(&group["flavors"]));
        let topologies =
            flavors.filter_map(|flavor| self.levels.get(text(&flavor["name"]))).collect();
        draft.take_topology(source, topologies);
        self.take_quotas(source, draft, cohort.is_some())?;
        let namespace =
            source.take("/spec/namespaceSelector/matchLabels/kubernetes.io~1metadata.name");
        if namespace.is_string() {
            draft.spec.insert("namespaces".to_owned(), json!([namespace]));
        }
        source.accept("/spec/queueingStrategy", "BestEffortFIFO");
        source.accept("/spec/preemption/reclaimWithinCohort", "Any");
        source.accept("/spec/preemption/withinClusterQueue", "LowerPriority");
        if source.object["spec"]["preemption"].is_null() {
            source.warn("spec.preemption", "is not set, so Kueue never evicts; Berth reclaims guarantees, and evicts lower priorities");
        }
        take_common(source, draft)
    }

    /// A flavor that selects a GPU model becomes a quota of that model. The others are summed.
    fn take_quotas(
        &self,
        source: &mut Source,
        draft: &mut Draft,
        can_borrow: bool,
    ) -> Result<(), FieldError> {
        let mut unlimited = BTreeSet::new();
        let mut lendable = Amounts::default();
        for (at, group) in items(&source.take("/spec/resourceGroups")).iter().enumerate() {
            let flavors = items(&group["flavors"]);
            if flavors.len() > 1 {
                let cause = "has several flavors, whose quotas are summed; only GPUs keep a quota for each model";
                source.warn(&format!("spec.resourceGroups[{at}].flavors"), cause);
            }
            for (flavor, quota) in flavors.iter().flat_map(|flavor| {
                items(&flavor["resources"]).iter().map(move |quota| (flavor, quota))
            }) {
                let resource = text(&quota["name"]);
                let field = format!("spec.resourceGroups[{at}].flavors");
                let read = |key: &str| {
                    (!quota[key].is_null())
                        .then(|| amount(&field, resource, &quota[key]))
                        .transpose()
                };
                let nominal = read("nominalQuota")?.unwrap_or(0);
                let lent = read("lendingLimit")?;
                let borrowed = if can_borrow { read("borrowingLimit")? } else { Some(0) };
                let model =
                    self.models.get(text(&flavor["name"])).filter(|_| resource == names::GPU);
                for name in [resource.to_owned()]
                    .into_iter()
                    .chain(model.map(|model| names::gpu_of_model(model)))
                {
                    draft.guaranteed.set(&name, draft.guaranteed.get(&name) + nominal);
                    draft
                        .limit
                        .set(&name, draft.limit.get(&name) + nominal + borrowed.unwrap_or(0));
                    lendable.set(&name, lendable.get(&name) + lent.unwrap_or(nominal));
                    if borrowed.is_none() {
                        unlimited.insert(name);
                    }
                }
            }
        }
        // A queue whose GPUs are all guaranteed by model has no guarantee of an unlisted model.
        let by_model = draft.guaranteed.iter().filter(|(name, _)| names::is_model(name));
        if Some(by_model.map(|(_, amount)| amount).sum()) == draft.guaranteed.named(names::GPU) {
            for model in self.models.values().map(|model| names::gpu_of_model(model)) {
                draft.guaranteed.set(&model, draft.guaranteed.get(&model));
            }
        }
        for name in &unlimited {
            draft.limit.take(name);
        }
        draft.lending_limit =
            lendable.iter().filter(|(name, lent)| *lent < draft.guaranteed.get(name)).collect();
        Ok(())
    }

    /// Converts a LocalQueue to a child of its ClusterQueue, so that pods' queue labels still work
    /// once the LocalQueue is gone.
    pub fn local_queue(&self, source: &mut Source, drafts: &mut Drafts) -> Result<(), FieldError> {
        let parent = source.take("/spec/clusterQueue");
        if parent == *source.name {
            return Ok(());
        }
        if self.targets[&source.name].len() > 1 || self.names.contains(&source.name) {
            source.warn(
                "metadata.name",
                "stands for several queues, so keep this LocalQueue: Berth reads it on Kubernetes",
            );
            return Ok(());
        }
        let namespace = source.object["metadata"]["namespace"]
            .as_str()
            .unwrap_or(names::DEFAULT_NAMESPACE)
            .into();
        let draft = drafts.entry(source.name.clone()).or_default();
        draft.spec.insert("parent".into(), parent);
        if let Value::Array(namespaces) = draft.spec.entry("namespaces").or_insert(json!([])) {
            namespaces.push(namespace);
        }
        take_common(source, draft)
    }

    /// In Kueue a cohort has only what its members bring.
    pub fn limit_cohorts(&self, drafts: &mut Drafts) {
        let root_of = |name: &str| {
            let above = std::iter::successors(Some(name), |queue| {
                drafts.get(*queue)?.spec.get("parent")?.as_str()
            });
            above.take(berth_model::limits::NESTING).last().unwrap_or(name).to_owned()
        };
        let mut totals: BTreeMap<String, Amounts> = BTreeMap::new();
        for (name, draft) in drafts.iter() {
            if draft
                .spec
                .get("parent")
                .and_then(Value::as_str)
                .is_some_and(|parent| self.cohorts.contains(parent))
            {
                totals.entry(root_of(name)).or_default().add_all(&draft.guaranteed, 1);
            }
        }
        for (name, total) in totals {
            drafts.entry(name).or_default().limit = total;
        }
    }
}
