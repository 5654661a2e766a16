//! This process's Prometheus metrics. Each name gets the prefix `berth_`. No label may name a pod.

use std::sync::LazyLock;

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Metric, Registry};

pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// A metric with `N` labels.
pub type Labelled<const N: usize, M> = Family<[(&'static str, String); N], M>;

type Refresh = Box<dyn FnMut() -> BoxFuture<'static, ()> + Send>;

static REGISTRY: LazyLock<Mutex<Registry>> =
    LazyLock::new(|| Mutex::new(Registry::with_prefix("berth")));
static REFRESHES: tokio::sync::Mutex<Vec<Refresh>> = tokio::sync::Mutex::const_new(Vec::new());

/// Register each name once, as from a `LazyLock`.
pub fn register<M: Metric + Clone>(name: &str, help: &str, metric: M) -> M {
    REGISTRY.lock().register(name, help, metric.clone());
    metric
}

/// For metrics whose names are not known in advance.
pub fn register_collector(collector: impl prometheus_client::collector::Collector) {
    REGISTRY.lock().register_collector(Box::new(collector));
}

/// Runs `refresh` before each scrape, so that costly gauges are computed only on demand.
pub async fn before_each_scrape(refresh: impl FnMut() -> BoxFuture<'static, ()> + Send + 'static) {
    REFRESHES.lock().await.push(Box::new(refresh));
}

/// Buckets from half a millisecond to 16 seconds.
pub fn latency() -> Histogram {
    Histogram::new(exponential_buckets(0.0005, 2.0, 16))
}

pub async fn scrape() -> String {
    // The lock is kept to the end, so that no scrape sees another's refresh half done.
    let mut refreshes = REFRESHES.lock().await;
    futures_util::future::join_all(refreshes.iter_mut().map(|refresh| refresh())).await;
    let registry = REGISTRY.lock();
    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, &registry)
        .expect("a String takes any text");
    text
}
