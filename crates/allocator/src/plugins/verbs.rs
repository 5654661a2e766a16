//! The verbs of the plugin protocol. A verb that a plugin does not offer changes nothing and returns
//! nothing.

use std::collections::BTreeMap;

use berth_bus::{Failure, pb};
use berth_ledger::DeclaredNode;
use berth_manifest::plugin_answer::{self, Answer, Capacities, PluginNodeInfo};
use berth_model::copies::{Fit, UNBOUNDED};
use berth_model::names;
use berth_model::plugins::PluginAllocation;
use serde_json::{Map, Value, json};

use super::process::{BATCH_INFO, Plugin};

/// What the protocol calls a pod is a group of nodes, of which Berth has one.
const NODE_GROUP: &str = "default";

type Result<T> = std::result::Result<T, Failure>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum UsageChange {
    Add,
    Subtract,
    Replace,
}

impl Plugin {
    async fn query<T>(
        &self,
        verb: &str,
        request: Value,
        read: impl FnOnce(Answer) -> plugin_answer::Result<T>,
    ) -> Result<Option<T>> {
        let answer = self.call(verb, request).await?.map(|answer| read(Answer::of(answer)?));
        answer.transpose().map_err(|cause| self.failure(verb, cause))
    }

    async fn query_list<T>(
        &self,
        verb: &str,
        request: Value,
        read: impl Fn(Answer) -> plugin_answer::Result<T>,
    ) -> Result<Vec<T>> {
        let list = Answer::list(self.call(verb, request).await?.unwrap_or_default());
        list.and_then(|list| list.into_iter().map(read).collect())
            .map_err(|cause| self.failure(verb, cause))
    }

    async fn send(&self, verb: &str, request: Value) -> Result<()> {
        self.query(verb, request, |_| Ok(())).await.map(drop)
    }

    /// Returns the node's capacity.
    pub async fn add_node(
        &self,
        node: &str,
        declared: &DeclaredNode,
        request: &Value,
    ) -> Result<Value> {
        let amount = |resource| declared.capacity.get(resource) as i64;
        let info = json!({
            "Type": "berth", "ID": node, "NCPU": amount(names::CPU) / 1000, "MemTotal": amount(names::MEMORY),
            "StorageTotal": amount(names::EPHEMERAL_STORAGE), "Resources": null,
        });
        let request = json!({"nodename": node, "resource": request, "info": info});
        Ok(self
            .query("add-node", request, |mut answer| answer.value("capacity"))
            .await?
            .unwrap_or_default())
    }

    pub async fn remove_node(&self, node: &str) -> Result<()> {
        self.send("remove-node", json!({"nodename": node})).await
    }

    pub async fn capacities(&self, nodes: &[String], request: &Value) -> Result<Capacities> {
        if nodes.is_empty() {
            return Ok(Capacities { nodes: BTreeMap::new(), total: 0 });
        }
        let request = json!({"nodenames": nodes, "workload_resource": request});
        let answer =
            self.query("get-nodes-deploy-capacity", request, |answer| answer.capacities(nodes));
        let unbounded = Fit { copies: UNBOUNDED, ..Fit::default() };
        Ok(answer.await?.unwrap_or_else(|| Capacities {
            nodes: nodes.iter().map(|node| (node.clone(), unbounded)).collect(),
            total: UNBOUNDED,
        }))
    }

    /// Asks what `count` pods would get on the node. It changes no record.
    pub async fn calculate_allocations(
        &self,
        node: &str,
        count: usize,
        request: &Value,
    ) -> Result<Vec<PluginAllocation>> {
        let request =
            json!({"nodename": node, "deploy_count": count, "workload_resource_request": request});
        let allocations =
            self.query("calculate-deploy", request, |answer| answer.allocations(count)).await?;
        Ok(allocations.unwrap_or_else(|| vec![PluginAllocation::default(); count]))
    }

    /// Returns the new allocation, and what the change adds to the usage.
    pub async fn realloc(
        &self,
        node: &str,
        allocation: &PluginAllocation,
        change: &Value,
    ) -> Result<(PluginAllocation, Value)> {
        let verb = "calculate-realloc";
        let request = json!({"nodename": node, "workload_resource": allocation.workload, "workload_resource_request": change});
        let read = |mut answer: Answer| {
            let workload = answer.value("workload_resource")?;
            let params = answer.value("engine_params")?;
            Ok((PluginAllocation { workload, params }, answer.value("delta_resource")?))
        };
        self.query(verb, request, read).await?.ok_or_else(|| self.failure(verb, "is not offered"))
    }

    /// Returns the engine parameters of each pod.
    pub async fn remap(
        &self,
        node: &str,
        workloads: &BTreeMap<String, Value>,
    ) -> Result<Map<String, Value>> {
        let request = json!({"nodename": node, "workloads_resource": workloads});
        let answer =
            self.query("calculate-remap", request, |mut answer| answer.take("engine_params_map"));
        Ok(answer.await?.unwrap_or_default())
    }

    /// Returns the value before and after the change.
    async fn set(
        &self,
        verb: &str,
        mut request: Value,
        change: UsageChange,
    ) -> Result<(Value, Value)> {
        request["delta"] = (change != UsageChange::Replace).into();
        request["incr"] = (change == UsageChange::Add).into();
        let read = |mut answer: Answer| Ok((answer.value("before")?, answer.value("after")?));
        Ok(self.query(verb, request, read).await?.unwrap_or_default())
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

    /// A node's capacity and usage, and how the usage differs from the sum of `workloads`.
    pub async fn info(&self, node: &str, workloads: &[&Value]) -> Result<PluginNodeInfo> {
        let request = json!({"nodename": node, "workloads_resource": workloads});
        Ok(self.query("get-node-resource-info", request, Answer::info).await?.unwrap_or_default())
    }

    /// `None` if the plugin must be asked node by node.
    pub async fn info_of_many(
        &self,
        nodes: &[&str],
    ) -> Result<Option<BTreeMap<String, PluginNodeInfo>>> {
        self.query(BATCH_INFO, json!({"nodenames": nodes}), Answer::info_by_node).await
    }

    /// Sets a node's usage to the sum of `workloads`.
    pub async fn fix(&self, node: &str, workloads: &[&Value]) -> Result<PluginNodeInfo> {
        let request = json!({"nodename": node, "workloads_resource": workloads});
        if let Some(info) = self.query("fix-node-resource", request, Answer::info).await? {
            return Ok(info);
        }
        let info = self.info(node, workloads).await?;
        Ok(PluginNodeInfo {
            usage: self.set_usage(node, workloads, UsageChange::Replace).await?.1,
            ..info
        })
    }

    pub async fn restore(&self, node: &str, capacity: &Value, usage: &Value) -> Result<()> {
        let request = json!({"nodename": node, "capacity": capacity, "usage": usage});
        self.send("set-node-resource-info", request).await
    }

    /// The priority of the plugin's choice, and the node chosen.
    pub async fn most_idle(&self, nodes: &[String]) -> Result<Option<(i64, String)>> {
        let read = |mut answer: Answer| Ok((answer.take("priority")?, answer.take("nodename")?));
        let found = self.query("get-most-idle-node", json!({"nodenames": nodes}), read).await?;
        Ok(found.filter(|(_, node)| nodes.contains(node)))
    }

    pub async fn metric_descriptions(&self) -> Result<Vec<pb::MetricDescription>> {
        let description = |mut answer: Answer| {
            Ok(pb::MetricDescription {
                plugin: self.name.clone(),
                name: answer.take("name")?,
                help: answer.take("help")?,
                r#type: answer.take("type")?,
                labels: answer.take("labels")?,
            })
        };
        self.query_list("get-metrics-description", json!({}), description).await
    }

    pub async fn metrics(&self, nodes: &[&String]) -> Result<Vec<pb::Metric>> {
        let mut requests: Vec<Value> =
            nodes.iter().map(|node| json!({"podname": NODE_GROUP, "nodename": node})).collect();
        if !nodes.is_empty() && self.verbs().await?.is_some() {
            requests = vec![json!({"nodes": requests})];
        }
        let metric = |mut answer: Answer| {
            let plugin = self.name.clone();
            let value = answer.number()?;
            Ok(pb::Metric {
                plugin,
                name: answer.take("name")?,
                labels: answer.take("labels")?,
                value,
            })
        };
        let mut metrics = Vec::new();
        for request in requests {
            metrics.extend(self.query_list("get-metrics", request, metric).await?);
        }
        Ok(metrics)
    }
}
