//! Capacity, pinned CPUs, resizing, strategies and resource plugins.

mod allocations;
mod capacity;
mod examples;
mod overrides;
mod pinning;
mod plugin_faults;
mod plugins;
mod resizing;
mod sequences;
mod strategies;

use serde_json::{Value, json};

use crate::support::cluster::Cluster;
use crate::support::http::Reply;
use crate::support::objects::lines;
use crate::support::{Pods, assert_mentions, run};

const UNTHROTTLED: (&str, &str) = ("BERTH_CALLS_PER_SECOND", "100000");

impl Cluster {
    fn try_operation(&self, name: &str, request: Value) -> Reply {
        self.request_as(&self.admin(), &format!("POST /v1/resources/{name}"), &request.to_string())
    }

    #[track_caller]
    pub fn operation(&self, name: &str, request: Value) -> Value {
        let reply = self.try_operation(name, request);
        assert_eq!(reply.status, 200, "{name}: {reply:?}");
        reply.json()
    }

    #[track_caller]
    pub fn assert_refuses(&self, name: &str, request: Value, words: &[&str]) {
        let reply = self.try_operation(name, request);
        assert_eq!(reply.status, 422, "{name}: {reply:?}");
        assert_mentions(reply.json()["message"].as_str().unwrap(), words);
    }

    #[track_caller]
    fn node_info(&self, node: &str) -> Value {
        self.operation("nodes", json!({"nodes": [node]}))["nodes"][0].take()
    }

    /// What `berth capacity -o json` prints for `pod`.
    #[track_caller]
    pub fn capacity(&self, pod: &Value) -> Value {
        run(&mut self.command("capacity -f - -o json"), lines(std::slice::from_ref(pod))).json()
    }
}

impl Pods {
    #[track_caller]
    fn cores(&self, pod: &str) -> Value {
        serde_json::from_str(self.annotation(pod, "berth.dev/cores").unwrap_or("{}")).unwrap()
    }
}
