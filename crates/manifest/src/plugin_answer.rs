//! Reads and checks what a resource plugin prints. An error names the field and the cause.

use std::collections::BTreeMap;

use berth_model::copies::{Fit, UNBOUNDED, total_copies};
use berth_model::plugins::PluginPart;
use berth_model::run::sanitize;
use berth_model::limits;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

const DIFFERENCES_MAX: usize = 16;

pub type Result<T> = std::result::Result<T, String>;

#[derive(Default)]
pub struct NodeInfo {
    pub capacity: Value,
    pub usage: Value,
    pub differences: Vec<String>,
}

pub struct Capacities {
    /// A node that is left out takes none.
    pub nodes: BTreeMap<String, Fit>,
    /// Less than their sum, if the nodes draw on one pool.
    pub total: u64,
}

/// A JSON object whose keys match in any case. Null is an empty one.
pub struct Answer(Map<String, Value>);

fn or_default<T: DeserializeOwned + Default>(value: Value) -> Result<T> {
    let read: Option<T> =
        serde_json::from_value(value).map_err(|error| sanitize(&error.to_string()))?;
    Ok(read.unwrap_or_default())
}

fn bounded(key: &str, value: Value) -> Result<Value> {
    match value.to_string().len() <= limits::PLUGIN_VALUE_BYTES {
        true => Ok(value),
        false => Err(format!("{key}: is over {} KiB", limits::PLUGIN_VALUE_BYTES >> 10)),
    }
}

impl Answer {
    pub fn of(value: Value) -> Result<Self> {
        let fields = or_default::<Map<String, Value>>(value)?.into_iter();
        Ok(Self(fields.map(|(key, value)| (key.to_lowercase(), value)).collect()))
    }

    pub fn list(value: Value) -> Result<Vec<Self>> {
        or_default::<Vec<Value>>(value)?.into_iter().map(Self::of).collect()
    }

    pub fn take<T: DeserializeOwned + Default>(&mut self, key: &str) -> Result<T> {
        or_default(self.0.remove(key).unwrap_or_default())
            .map_err(|cause| format!("{key}: {cause}"))
    }

    /// Any JSON, which Berth keeps for the plugin.
    pub fn value(&mut self, key: &str) -> Result<Value> {
        bounded(key, self.take(key)?)
    }

    pub fn info(mut self) -> Result<NodeInfo> {
        let differences: Vec<String> = self.take("diffs")?;
        let differences = differences.iter().take(DIFFERENCES_MAX).map(|line| sanitize(line)).collect();
        Ok(NodeInfo { capacity: self.value("capacity")?, usage: self.value("usage")?, differences })
    }

    pub fn info_by_node(mut self) -> Result<BTreeMap<String, NodeInfo>> {
        let all: Map<String, Value> = self.take("node_resource_info_map")?;
        all.into_iter().map(|(node, own)| Ok((node, Self::of(own)?.info()?))).collect()
    }

    /// Of just those `nodes` that were asked about.
    pub fn capacities(mut self, nodes: &[String]) -> Result<Capacities> {
        let (mut given, mut found): (Map<String, Value>, BTreeMap<String, Fit>) =
            (self.take("nodes_deploy_capacity_map")?, BTreeMap::new());
        for (node, own) in nodes.iter().filter_map(|node| given.remove_entry(node)) {
            let mut own = Self::of(own)?;
            let copies = (own.take::<f64>("capacity")? as u64).min(UNBOUNDED);
            let [usage, rate, weight] =
                [own.take::<f64>("usage")?, own.take("rate")?, own.take("weight")?]
                    .map(|own| own.clamp(0.0, 1e9));
            found.insert(node, Fit { copies, usage, rate, weight });
        }
        let sum = total_copies(found.values().map(|own| own.copies));
        // One that overflows, or gives none, says nothing of a pool.
        let total = Some(self.take::<f64>("total")? as u64).filter(|total| *total > 0);
        Ok(Capacities { nodes: found, total: total.unwrap_or(sum).min(sum) })
    }

    /// One for each of `count` pods.
    pub fn parts(mut self, count: usize) -> Result<Vec<PluginPart>> {
        let mut list = |key| {
            let items: Vec<Value> = self.take(key)?;
            if items.len() != count {
                return Err(format!(
                    "{key}: has {} items, and {count} were asked for",
                    items.len()
                ));
            }
            items.into_iter().map(|item| bounded(key, item)).collect::<Result<Vec<_>>>()
        };
        let parts = list("workloads_resource")?.into_iter().zip(list("engines_params")?);
        Ok(parts.map(|(workload, params)| PluginPart { workload, params }).collect())
    }

    /// A metric's, which comes as text.
    pub fn number(&mut self) -> Result<f64> {
        let number = self.take::<String>("value")?.trim().parse::<f64>().ok();
        number.filter(|own| own.is_finite()).ok_or_else(|| "value: is not a number".to_owned())
    }
}
