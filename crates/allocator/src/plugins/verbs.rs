//! The verbs of the plugin protocol, with their answers checked. A verb that a plugin does not
//! offer changes nothing and says nothing.

use std::collections::BTreeMap;

use berth_bus::{Failure, pb};
use berth_ledger::StatedNode;
use berth_model::{PluginPart, Prospect, UNBOUNDED, limits, names, tidy, total_copies};
use serde_json::{Map, Value, json};

use super::Plugin;
use super::process::BATCH_INFO;

/// What the protocol calls a pod is a group of nodes, of which Berth has one.
const NODE_GROUP: &str = "default";
const DIFFERENCES_MAX: usize = 16;

type Result<T> = std::result::Result<T, Failure>;

/// A JSON object whose keys match in any case. Null is an empty one.
struct Fields<'a> {
    from: (&'a Plugin, &'a str),
    fields: Map<String, Value>,
}

impl<'a> Fields<'a> {
    fn of(from: (&'a Plugin, &'a str), value: Value) -> Result<Self> {
        let fields: Option<Map<String, Value>> =
            serde_json::from_value(value).map_err(|error| from.0.failure(from.1, error))?;
        let fields = fields.into_iter().flatten().map(|(key, value)| (key.to_lowercase(), value));
        Ok(Self { from, fields: fields.collect() })
    }

    fn take<T: serde::de::DeserializeOwned + Default>(&mut self, key: &str) -> Result<T> {
        let value = self.fields.remove(key).filter(|value| !value.is_null());
        let read = value.map(serde_json::from_value).transpose();
        Ok(read.map_err(|error| self.wrong(key, error))?.unwrap_or_default())
    }

    fn wrong(&self, key: &str, cause: impl std::fmt::Display) -> Failure {
        self.from.0.failure(self.from.1, tidy(&format!("{key}: {cause}")))
    }

    fn bounded(&self, key: &str, value: Value) -> Result<Value> {
        match value.to_string().len() <= limits::PLUGIN_VALUE_BYTES {
            true => Ok(value),
            false => {
                Err(self.wrong(key, format!("is over {} KiB", limits::PLUGIN_VALUE_BYTES >> 10)))
            }
        }
    }

    fn value(&mut self, key: &str) -> Result<Value> {
        let value = self.take(key)?;
        self.bounded(key, value)
    }

    fn info(mut self) -> Result<NodeInfo> {
        let differences: Vec<String> = self.take("diffs")?;
        let differences = differences.iter().take(DIFFERENCES_MAX).map(|line| tidy(line)).collect();
        Ok(NodeInfo { capacity: self.value("capacity")?, usage: self.value("usage")?, differences })
    }
}

#[derive(Default)]
pub struct NodeInfo {
    pub capacity: Value,
    pub usage: Value,
    pub differences: Vec<String>,
}

pub struct Capacities {
    /// A node that is left out takes none.
    pub nodes: BTreeMap<String, Prospect>,
    /// Less than their sum, if the nodes draw on one pool.
    pub total: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum UsageChange {
    Add,
    Subtract,
    Replace,
}

impl Plugin {
    async fn ask<'a>(&'a self, verb: &'a str, request: Value) -> Result<Option<Fields<'a>>> {
        self.call(verb, request).await?.map(|answer| Fields::of((self, verb), answer)).transpose()
    }

    async fn ask_for_list<'a>(&'a self, verb: &'a str, request: Value) -> Result<Vec<Fields<'a>>> {
        let list: Option<Vec<Value>> =
            serde_json::from_value(self.call(verb, request).await?.unwrap_or_default())
                .map_err(|error| self.failure(verb, tidy(&error.to_string())))?;
        list.into_iter().flatten().map(|item| Fields::of((self, verb), item)).collect()
    }

    /// Gives its capacity.
    pub async fn add_node(
        &self,
        node: &str,
        stated: &StatedNode,
        request: &Value,
    ) -> Result<Value> {
        let amount = |resource| stated.capacity.get(resource) as i64;
        let info = json!({
            "Type": "berth", "ID": node, "NCPU": amount(names::CPU) / 1000, "MemTotal": amount(names::MEMORY),
            "StorageTotal": amount(names::EPHEMERAL_STORAGE), "Resources": null,
        });
        let answer = self
            .ask("add-node", json!({"nodename": node, "resource": request, "info": info}))
            .await?;
        answer.map_or(Ok(Value::Null), |mut answer| answer.value("capacity"))
    }

    pub async fn remove_node(&self, node: &str) -> Result<()> {
        self.ask("remove-node", json!({"nodename": node})).await.map(drop)
    }

    pub async fn capacities(&self, nodes: &[String], request: &Value) -> Result<Capacities> {
        let (verb, key) = ("get-nodes-deploy-capacity", "nodes_deploy_capacity_map");
        if nodes.is_empty() {
            return Ok(Capacities { nodes: BTreeMap::new(), total: 0 });
        }
        let Some(mut answer) =
            self.ask(verb, json!({"nodenames": nodes, "workload_resource": request})).await?
        else {
            let unbounded = Prospect { copies: UNBOUNDED, ..Prospect::default() };
            return Ok(Capacities {
                nodes: nodes.iter().map(|node| (node.clone(), unbounded)).collect(),
                total: UNBOUNDED,
            });
        };
        let (mut given, mut found): (Map<String, Value>, BTreeMap<String, Prospect>) =
            (answer.take(key)?, BTreeMap::new());
        for (node, own) in nodes.iter().filter_map(|node| given.remove_entry(node)) {
            let mut own = Fields::of((self, verb), own)?;
            let copies = (own.take::<f64>("capacity")? as u64).min(UNBOUNDED);
            let [usage, rate, weight] =
                [own.take::<f64>("usage")?, own.take("rate")?, own.take("weight")?]
                    .map(|own| own.clamp(0.0, 1e9));
            found.insert(node, Prospect { copies, usage, rate, weight });
        }
        let sum = total_copies(found.values().map(|own| own.copies));
        // One that overflows, or gives none, says nothing of a pool.
        let total = Some(answer.take::<f64>("total")? as u64).filter(|total| *total > 0);
        Ok(Capacities { nodes: found, total: total.unwrap_or(sum).min(sum) })
    }

    pub async fn deploy(
        &self,
        node: &str,
        count: usize,
        request: &Value,
    ) -> Result<Vec<PluginPart>> {
        let request =
            json!({"nodename": node, "deploy_count": count, "workload_resource_request": request});
        let Some(mut answer) = self.ask("calculate-deploy", request).await? else {
            return Ok(vec![PluginPart::default(); count]);
        };
        let mut list = |key| {
            let items: Vec<Value> = answer.take(key)?;
            if items.len() != count {
                return Err(answer
                    .wrong(key, format!("has {} items, and {count} were asked for", items.len())));
            }
            items.into_iter().map(|item| answer.bounded(key, item)).collect::<Result<Vec<_>>>()
        };
        let parts = list("workloads_resource")?.into_iter().zip(list("engines_params")?);
        Ok(parts.map(|(workload, params)| PluginPart { workload, params }).collect())
    }

    /// The new part, and what it adds to the usage.
    pub async fn realloc(
        &self,
        node: &str,
        part: &PluginPart,
        change: &Value,
    ) -> Result<(PluginPart, Value)> {
        let verb = "calculate-realloc";
        let request = json!({"nodename": node, "workload_resource": part.workload, "workload_resource_request": change});
        let mut answer =
            self.ask(verb, request).await?.ok_or_else(|| self.failure(verb, "is not offered"))?;
        let part = PluginPart {
            workload: answer.value("workload_resource")?,
            params: answer.value("engine_params")?,
        };
        Ok((part, answer.value("delta_resource")?))
    }

    /// Parameters by pod.
    pub async fn remap(
        &self,
        node: &str,
        workloads: &BTreeMap<String, Value>,
    ) -> Result<Map<String, Value>> {
        let answer = self
            .ask("calculate-remap", json!({"nodename": node, "workloads_resource": workloads}))
            .await?;
        answer.map_or(Ok(Map::new()), |mut answer| answer.take("engine_params_map"))
    }

    /// Gives it before and after.
    async fn set(
        &self,
        verb: &str,
        mut request: Value,
        change: UsageChange,
    ) -> Result<(Value, Value)> {
        (request["delta"], request["incr"]) =
            ((change != UsageChange::Replace).into(), (change == UsageChange::Add).into());
        let Some(mut answer) = self.ask(verb, request).await? else {
            return Ok(Default::default());
        };
        Ok((answer.value("before")?, answer.value("after")?))
    }

    pub async fn set_capacity(
        &self,
        node: &str,
        request: &Value,
        change: UsageChange,
    ) -> Result<(Value, Value)> {
        let request = json!({"nodename": node, "resource": null, "resource_request": request});
        self.set("set-node-resource-capacity", request, change).await
    }

    pub async fn set_usage(
        &self,
        node: &str,
        workloads: &[&Value],
        change: UsageChange,
    ) -> Result<(Value, Value)> {
        let request = json!({"nodename": node, "resource": null, "resource_request": null, "workloads_resource": workloads});
        self.set("set-node-resource-usage", request, change).await
    }

    /// With how its usage differs from the sum of `workloads`.
    pub async fn info(&self, node: &str, workloads: &[&Value]) -> Result<NodeInfo> {
        let answer = self
            .ask(
                "get-node-resource-info",
                json!({"nodename": node, "workloads_resource": workloads}),
            )
            .await?;
        answer.map_or(Ok(NodeInfo::default()), Fields::info)
    }

    /// `None` if it must be asked node by node.
    pub async fn info_of_many(&self, nodes: &[&str]) -> Result<Option<BTreeMap<String, NodeInfo>>> {
        let Some(mut answer) = self.ask(BATCH_INFO, json!({"nodenames": nodes})).await? else {
            return Ok(None);
        };
        let all: Map<String, Value> = answer.take("node_resource_info_map")?;
        let info = |(node, own)| Ok((node, Fields::of((self, BATCH_INFO), own)?.info()?));
        all.into_iter().map(info).collect::<Result<_>>().map(Some)
    }

    /// Sets its usage to the sum of `workloads`.
    pub async fn fix(&self, node: &str, workloads: &[&Value]) -> Result<NodeInfo> {
        if let Some(answer) = self
            .ask("fix-node-resource", json!({"nodename": node, "workloads_resource": workloads}))
            .await?
        {
            return answer.info();
        }
        let info = self.info(node, workloads).await?;
        Ok(NodeInfo {
            usage: self.set_usage(node, workloads, UsageChange::Replace).await?.1,
            ..info
        })
    }

    pub async fn restore(&self, node: &str, capacity: &Value, usage: &Value) -> Result<()> {
        self.ask(
            "set-node-resource-info",
            json!({"nodename": node, "capacity": capacity, "usage": usage}),
        )
        .await
        .map(drop)
    }

    /// With its priority.
    pub async fn most_idle(&self, nodes: &[String]) -> Result<Option<(i64, String)>> {
        let Some(mut answer) = self.ask("get-most-idle-node", json!({"nodenames": nodes})).await?
        else {
            return Ok(None);
        };
        Ok(Some((answer.take("priority")?, answer.take("nodename")?))
            .filter(|(_, node)| nodes.contains(node)))
    }

    pub async fn metric_descriptions(&self) -> Result<Vec<pb::MetricDescription>> {
        let description = |mut own: Fields| {
            let (plugin, labels) = (self.name.clone(), own.take("labels")?);
            Ok(pb::MetricDescription {
                plugin,
                name: own.take("name")?,
                help: own.take("help")?,
                r#type: own.take("type")?,
                labels,
            })
        };
        self.ask_for_list("get-metrics-description", json!({}))
            .await?
            .into_iter()
            .map(description)
            .collect()
    }

    pub async fn metrics(&self, nodes: &[&String]) -> Result<Vec<pb::Metric>> {
        let mut requests: Vec<Value> =
            nodes.iter().map(|node| json!({"podname": NODE_GROUP, "nodename": node})).collect();
        if !nodes.is_empty() && self.verbs().await?.is_some() {
            requests = vec![json!({"nodes": requests})];
        }
        let mut metrics = Vec::new();
        for request in requests {
            for mut own in self.ask_for_list("get-metrics", request).await? {
                let value = own
                    .take::<String>("value")?
                    .trim()
                    .parse::<f64>()
                    .ok()
                    .filter(|value| value.is_finite());
                let value = value.ok_or_else(|| own.wrong("value", "is not a number"))?;
                metrics.push(pb::Metric {
                    plugin: self.name.clone(),
                    name: own.take("name")?,
                    labels: own.take("labels")?,
                    value,
                });
            }
        }
        Ok(metrics)
    }
}
