//! Reads and checks what a resource plugin prints. An error names the field and the cause.

use std::collections::BTreeMap;

use berth_model::copies::{Fit, UNBOUNDED, total_copies};
use berth_model::limits;
use berth_model::plugins::PluginAllocation;
use berth_model::text::sanitize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

const DIFFERENCES_MAX: usize = 16;

pub type Result<T> = std::result::Result<T, String>;

#[derive(Default)]
pub struct PluginNodeInfo {
    pub capacity: Value,
    pub usage: Value,
    pub differences: Vec<String>,
}

pub struct Capacities {
    /// A node that is absent takes no pods.
    pub nodes: BTreeMap<String, Fit>,
    /// Less than the sum over `nodes`, if the nodes share one pool.
    pub total: u64,
}

/// A JSON object with case-insensitive keys. Null reads as an empty object.
pub struct Answer(Map<String, Value>);

fn or_default<T: DeserializeOwned + Default>(value: Value) -> Result<T> {
    let read: Option<T> =
        serde_json::from_value(value).map_err(|error| sanitize(&error.to_string()))?;
    Ok(read.unwrap_or_default())
}

fn bounded(key: &str, value: Value) -> Result<Value> {
    if value.to_string().len() > limits::PLUGIN_VALUE_BYTES {
        return Err(format!("{key}: is over {} KiB", limits::PLUGIN_VALUE_BYTES >> 10));
    }
    Ok(value)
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

    /// Takes an opaque JSON value, which Berth stores for the plugin.
    pub fn value(&mut self, key: &str) -> Result<Value> {
        bounded(key, self.take(key)?)
    }

    pub fn info(mut self) -> Result<PluginNodeInfo> {
        let differences: Vec<String> = self.take("diffs")?;
        let differences =
            differences.iter().take(DIFFERENCES_MAX).map(|line| sanitize(line)).collect();
        Ok(PluginNodeInfo {
            capacity: self.value("capacity")?,
            usage: self.value("usage")?,
            differences,
        })
    }

    pub fn info_by_node(mut self) -> Result<BTreeMap<String, PluginNodeInfo>> {
        let all: Map<String, Value> = self.take("node_resource_info_map")?;
        all.into_iter().map(|(node, info)| Ok((node, Self::of(info)?.info()?))).collect()
    }

    /// Reads the capacities of `nodes`, and ignores any other node in the answer.
    pub fn capacities(mut self, nodes: &[String]) -> Result<Capacities> {
        let mut given: Map<String, Value> = self.take("nodes_deploy_capacity_map")?;
        let mut found = BTreeMap::new();
        for (node, fields) in nodes.iter().filter_map(|node| given.remove_entry(node)) {
            let mut fields = Self::of(fields)?;
            let copies = (fields.take::<f64>("capacity")? as u64).min(UNBOUNDED);
            let mut clamped = |key| fields.take::<f64>(key).map(|number| number.clamp(0.0, 1e9));
            let usage = clamped("usage")?;
            let rate = clamped("rate")?;
            let weight = clamped("weight")?;
            found.insert(node, Fit { copies, usage, rate, weight });
        }
        let sum = total_copies(found.values().map(|fit| fit.copies));
        // A total that has overflowed or is missing does not describe a shared pool.
        let total = Some(self.take::<f64>("total")? as u64).filter(|total| *total > 0);
        Ok(Capacities { nodes: found, total: total.unwrap_or(sum).min(sum) })
    }

    /// Reads one allocation for each of `count` pods.
    pub fn allocations(mut self, count: usize) -> Result<Vec<PluginAllocation>> {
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
        let allocations = list("workloads_resource")?.into_iter().zip(list("engines_params")?);
        Ok(allocations.map(|(workload, params)| PluginAllocation { workload, params }).collect())
    }

    /// Reads a metric's value, which plugins print as a string.
    pub fn number(&mut self) -> Result<f64> {
        let number = self.take::<String>("value")?.trim().parse::<f64>().ok();
        number
            .filter(|number| number.is_finite())
            .ok_or_else(|| "value: is not a number".to_owned())
    }
}
