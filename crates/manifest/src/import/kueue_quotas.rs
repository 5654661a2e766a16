//! The `resourceGroups` of Kueue's ClusterQueues and Cohorts.

use std::collections::{BTreeMap, BTreeSet};

use berth_model::amounts::Amounts;
use berth_model::error::FieldError;
use berth_model::names;
use serde_json::{Value, json};

use super::source::{Source, amount};
use crate::json::{items, text};

/// The ResourceFlavors' specs, by name.
pub type Flavors = BTreeMap<String, Value>;

pub fn model_of(flavor: &Value) -> Option<&str> {
    flavor["nodeLabels"][names::GPU_PRODUCT_LABEL].as_str()
}

/// Summed over the flavors. GPUs are also counted by model, where a flavor selects one.
#[derive(Default)]
pub struct Quotas {
    pub nominal: Amounts,
    /// Of the resources that every flavor limits.
    pub borrowing_limit: Amounts,
    /// How much of `nominal` is not lent.
    pub withheld: Amounts,
    /// Some quota has a name that no pod is charged, and may have stood for GPUs.
    pub has_uncharged: bool,
    /// As a Queue's `spec.flavors`. Empty if they all leave the nodes alone.
    pub flavors: Vec<Value>,
}

impl Quotas {
    pub fn take(source: &mut Source, flavors: &Flavors) -> Result<Self, FieldError> {
        let mut quotas = Self::default();
        let mut unlimited = BTreeSet::new();
        for (at, group) in items(&source.take("/spec/resourceGroups")).iter().enumerate() {
            let field = format!("spec.resourceGroups[{at}].flavors");
            let mut models = BTreeSet::new();
            for given in items(&group["flavors"]) {
                let name = text(&given["name"]);
                let flavor = flavors.get(name).unwrap_or_else(|| {
                    source.warn(&field, format!("names the ResourceFlavor {name:?}, which is not in the input, so any node may be used"));
                    &Value::Null
                });
                models.extend(model_of(flavor));
                let resources =
                    quotas.add(source, &field, given, model_of(flavor), &mut unlimited)?;
                quotas.add_flavor(name, flavor, resources);
            }
            if items(&group["flavors"]).len() > models.len().max(1) {
                source.warn(&field, format!("are summed, so one can be used beyond its quota; only flavors that each select a {} keep theirs", names::GPU_PRODUCT_LABEL));
            }
        }
        for name in &unlimited {
            quotas.borrowing_limit.take(name);
        }
        if quotas
            .flavors
            .iter()
            .all(|flavor| flavor["nodeLabels"].is_null() && flavor["tolerations"].is_null())
        {
            quotas.flavors.clear();
        }
        Ok(quotas)
    }

    /// Adds one flavor's quotas, and returns their resources.
    fn add(
        &mut self,
        source: &mut Source,
        field: &str,
        given: &Value,
        model: Option<&str>,
        unlimited: &mut BTreeSet<String>,
    ) -> Result<Vec<String>, FieldError> {
        let mut resources = Vec::new();
        for quota in items(&given["resources"]) {
            let Some(resource) = source.charged_name(field, text(&quota["name"])) else {
                self.has_uncharged = true;
                continue;
            };
            let read = |key: &str| {
                (!quota[key].is_null()).then(|| amount(field, &resource, &quota[key])).transpose()
            };
            let nominal = read("nominalQuota")?.unwrap_or(0);
            let withheld = read("lendingLimit")?.map_or(0, |lent| (nominal - lent).max(0));
            let borrowed = read("borrowingLimit")?;
            let of_model = model.filter(|_| resource == names::GPU).map(names::gpu_of_model);
            for name in of_model.into_iter().chain([resource.clone()]) {
                self.nominal.set(&name, self.nominal.get(&name) + nominal);
                self.withheld.add(&name, withheld);
                self.borrowing_limit
                    .set(&name, self.borrowing_limit.get(&name) + borrowed.unwrap_or(0));
                if borrowed.is_none() {
                    unlimited.insert(name);
                }
            }
            resources.push(resource);
        }
        Ok(resources)
    }

    fn add_flavor(&mut self, name: &str, spec: &Value, resources: Vec<String>) {
        if resources.is_empty() {
            return;
        }
        let mut flavor = json!({"name": name, "resources": resources});
        if spec["nodeLabels"].as_object().is_some_and(|labels| !labels.is_empty()) {
            flavor["nodeLabels"] = spec["nodeLabels"].clone();
        }
        let tolerations =
            items(&spec["tolerations"]).iter().filter(|given| given["effect"] != "NoExecute");
        let tolerations: Vec<&Value> = tolerations.collect();
        if !tolerations.is_empty() {
            flavor["tolerations"] = json!(tolerations);
        }
        self.flavors.push(flavor);
    }
}

/// Whether all the GPUs in `quota` are of named models.
pub fn is_all_by_model(quota: &Amounts) -> bool {
    let by_model = quota.iter().filter(|(name, _)| names::is_model(name));
    Some(by_model.map(|(_, amount)| amount).sum()) == quota.named(names::GPU)
}
