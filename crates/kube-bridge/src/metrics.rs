//! The state of the Kubernetes side, which the leading replica reports.

use std::sync::LazyLock;

use berth_runtime::metrics::{Labelled, register};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;

pub struct Metrics {
    pub failing_watches: Gauge,
    pub unbound_pods: Gauge,
    pub queued_workloads: Gauge,
    failed_calls: Labelled<1, Counter>,
}

pub static METRICS: LazyLock<Metrics> = LazyLock::new(|| {
    let metrics = Metrics {
        failing_watches: register(
            "kubernetes_failing_watches",
            "Watches without which nothing is scheduled",
            Gauge::default(),
        ),
        unbound_pods: register(
            "kubernetes_unbound_pods",
            "Pods that are placed, and not yet bound",
            Gauge::default(),
        ),
        queued_workloads: register(
            "kubernetes_queued_workloads",
            "Suspended workloads that wait for Berth",
            Gauge::default(),
        ),
        failed_calls: register(
            "kubernetes_failed_calls",
            "Calls that the API server refused or did not answer",
            Labelled::default(),
        ),
    };
    // A rate misses the first failure of a series that did not exist before.
    for call in ["bind", "evict", "workload", "status"] {
        metrics.failed_calls.get_or_create(&[("call", call.to_owned())]).get();
    }
    metrics
});

impl Metrics {
    pub fn count_failed_call(&self, call: &str) {
        self.failed_calls.get_or_create(&[("call", call.to_owned())]).inc();
    }

    /// For a replica that no longer leads.
    pub fn reset(&self) {
        for gauge in [&self.failing_watches, &self.unbound_pods, &self.queued_workloads] {
            gauge.set(0);
        }
    }
}
