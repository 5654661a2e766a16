//! Kueue's ClusterQueue, Cohort, LocalQueue and ResourceFlavor.

use std::collections::{BTreeMap, BTreeSet};

use berth_model::amounts::Amounts;
use berth_model::error::FieldError;
use berth_model::names;
use serde_json::{Value, json};

use super::{Draft, Drafts, KUEUE, Source, amount, topologies_of};
use crate::{items, text};

const PRODUCT: &str = "/spec/nodeLabels/nvidia.com~1gpu.product";

pub struct Kueue {
    /// By flavor.
    models: BTreeMap<String, String>,
    /// By flavor, the levels of the Topology that it names.
    levels: BTreeMap<String, Vec<String>>,
    /// For each name of a LocalQueue, the ClusterQueues that it stands for.
    targets: BTreeMap<String, BTreeSet<String>>,
    /// Of ClusterQueues and Cohorts.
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
    drafts.extend(
        parent
            .as_str()
            .filter(|own| !drafts.contains_key(*own))
            .map(|own| (own.to_owned(), Draft::default())),
    );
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
                "ResourceFlavor" => kueue
                    .models
                    .extend(object.pointer(PRODUCT).map(|own| (name, text(own).to_owned()))),
                "LocalQueue" => {
                    _ = kueue
                        .targets
                        .entry(name)
                        .or_default()
                        .insert(text(&object["spec"]["clusterQueue"]).into())
                }
                "ClusterQueue" | "Cohort" => _ = kueue.names.insert(name),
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

    pub fn cluster_queue(&mut self, source: &mut Source, drafts: &mut Drafts) -> Result<(), FieldError> {
        let cohort = ["/spec/cohort", "/spec/cohortName"].map(|field| source.take(field));
        let cohort = cohort.iter().find_map(|own| own.as_str().filter(|own| !own.is_empty()));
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
        draft
            .spec
            .extend(namespace.is_string().then(|| ("namespaces".to_owned(), json!([namespace]))));
        source.accept("/spec/queueingStrategy", "BestEffortFIFO");
        source.accept("/spec/preemption/reclaimWithinCohort", "Any");
        source.accept("/spec/preemption/withinClusterQueue", "LowerPriority");
        if source.object["spec"]["preemption"].is_null() {
            source.note("spec.preemption", "is not set, so Kueue never evicts; Berth reclaims guarantees, and evicts lower priorities");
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
        let (mut unlimited, mut lendable) = (BTreeSet::new(), Amounts::default());
        for (at, group) in items(&source.take("/spec/resourceGroups")).iter().enumerate() {
            let flavors = items(&group["flavors"]);
            if flavors.len() > 1 {
                let cause = "has several flavors, whose quotas are summed; only GPUs keep a quota for each model";
                source.note(&format!("spec.resourceGroups[{at}].flavors"), cause);
            }
            for (flavor, quota) in flavors
                .iter()
                .flat_map(|own| items(&own["resources"]).iter().map(move |quota| (own, quota)))
            {
                let (resource, field) =
                    (text(&quota["name"]), format!("spec.resourceGroups[{at}].flavors"));
                let read = |key: &str| {
                    (!quota[key].is_null())
                        .then(|| amount(&field, resource, &quota[key]))
                        .transpose()
                };
                let (nominal, lent) = (read("nominalQuota")?.unwrap_or(0), read("lendingLimit")?);
                let borrowed = if can_borrow { read("borrowingLimit")? } else { Some(0) };
                let model =
                    self.models.get(text(&flavor["name"])).filter(|_| resource == names::GPU);
                for name in [resource.to_owned()]
                    .into_iter()
                    .chain(model.map(|own| names::gpu_of_model(own)))
                {
                    draft.guaranteed.set(&name, draft.guaranteed.get(&name) + nominal);
                    draft
                        .limit
                        .set(&name, draft.limit.get(&name) + nominal + borrowed.unwrap_or(0));
                    lendable.set(&name, lendable.get(&name) + lent.unwrap_or(nominal));
                    unlimited.extend(borrowed.is_none().then_some(name));
                }
            }
        }
        // With all of its GPUs guaranteed by model, it has none of the models that it does not list.
        let by_model = draft.guaranteed.iter().filter(|(name, _)| names::is_model(name));
        if Some(by_model.map(|(_, amount)| amount).sum()) == draft.guaranteed.named(names::GPU) {
            for model in self.models.values().map(|model| names::gpu_of_model(model)) {
                draft.guaranteed.set(&model, draft.guaranteed.get(&model));
            }
        }
        unlimited.iter().for_each(|name| _ = draft.limit.take(name));
        draft.lending_limit =
            lendable.iter().filter(|(name, lent)| *lent < draft.guaranteed.get(name)).collect();
        Ok(())
    }

    /// As a child of its ClusterQueue, so that the label which names it works without it.
    pub fn local_queue(&self, source: &mut Source, drafts: &mut Drafts) -> Result<(), FieldError> {
        let parent = source.take("/spec/clusterQueue");
        if parent == *source.name {
            return Ok(());
        }
        if self.targets[&source.name].len() > 1 || self.names.contains(&source.name) {
            source.note(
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
        draft
            .spec
            .entry("namespaces")
            .or_insert(json!([]))
            .as_array_mut()
            .into_iter()
            .for_each(|all| all.push(Value::clone(&namespace)));
        take_common(source, draft)
    }

    /// In Kueue a cohort has only what its members bring.
    pub fn limit_cohorts(&self, drafts: &mut Drafts) {
        let root_of = |name: &str| {
            let above = std::iter::successors(Some(name), |own| {
                drafts.get(*own)?.spec.get("parent")?.as_str()
            });
            above.take(berth_model::limits::NESTING).last().unwrap_or(name).to_owned()
        };
        let mut totals: BTreeMap<String, Amounts> = BTreeMap::new();
        for (name, draft) in drafts.iter() {
            if draft
                .spec
                .get("parent")
                .and_then(Value::as_str)
                .is_some_and(|own| self.cohorts.contains(own))
            {
                totals.entry(root_of(name)).or_default().add_all(&draft.guaranteed, 1);
            }
        }
        totals.into_iter().for_each(|(name, total)| drafts.entry(name).or_default().limit = total);
    }
}
