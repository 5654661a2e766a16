//! Each queue's quotas of GPUs, for Prometheus, as `berth get queues` shows them. Every replica
//! reports the same values.

use std::sync::LazyLock;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use berth_ledger::{Filter, Key, Ledger, Result};
use berth_manifest::{parse_amounts, render};
use berth_model::amounts::MICROS_PER_GPU;
use berth_model::names;
use berth_model::records::QueueRecord;
use berth_runtime::metrics::{Labelled, register};
use futures_util::TryStreamExt;
use prometheus_client::metrics::gauge::Gauge;

use crate::observe;

/// Less than Prometheus's usual timeout, so that a slow read does not fail the whole scrape.
const READ_TIMEOUT: Duration = Duration::from_secs(4);

type Gauges = Labelled<1, Gauge<f64, AtomicU64>>;

struct Quotas {
    guaranteed: Gauges,
    limit: Gauges,
    fair_share: Gauges,
    waiting: Gauges,
}

static QUOTAS: LazyLock<Quotas> = LazyLock::new(|| {
    let gauges = |name, help| register(name, help, Gauges::default());
    Quotas {
        guaranteed: gauges("queue_gpus_guaranteed", "GPUs that a queue is guaranteed"),
        limit: gauges("queue_gpus_limit", "A queue's own limit of GPUs, if it has one"),
        fair_share: gauges("queue_gpus_fair_share", "GPUs that are a queue's share at present"),
        waiting: gauges(
            "queue_gpus_waiting",
            "GPUs that the waiting pods in and below a queue ask for",
        ),
    }
});

/// A gauge that cannot be read is left out, not left stale.
pub async fn refresh(ledger: Ledger) {
    let Quotas { guaranteed, limit, fair_share, waiting } = &*QUOTAS;
    for gauges in [guaranteed, limit, fair_share, waiting] {
        gauges.clear();
    }
    match tokio::time::timeout(READ_TIMEOUT, QUOTAS.read(&ledger)).await {
        Ok(Ok(())) => {}
        Ok(Err(error)) => {
            tracing::warn!("reading quotas for metrics: {}", berth_runtime::describe(&error))
        }
        Err(_) => tracing::warn!("reading quotas for metrics took too long"),
    }
}

fn gpu_limit(record: &QueueRecord) -> Option<i128> {
    let given = render::stored(&record.stored)["spec"]["limit"][names::GPU].take();
    let text = given.as_str().map_or_else(|| given.to_string(), str::to_owned);
    parse_amounts("", [(&names::GPU.to_owned(), &text)]).ok()?.named(names::GPU)
}

impl Quotas {
    async fn read(&self, ledger: &Ledger) -> Result<()> {
        let mut queues = ledger.queues(&Filter::default()).await?;
        while let Some((Key(_, queue), record)) = queues.try_next().await? {
            observe::register_queue(&queue);
            let set = |gauges: &Gauges, micros: i128| {
                let gpus = micros as f64 / MICROS_PER_GPU as f64;
                gauges.get_or_create(&[("queue", queue.clone())]).set(gpus);
            };
            set(&self.guaranteed, record.guarantee.get(names::GPU));
            set(&self.fair_share, record.share.get(names::GPU));
            set(&self.waiting, record.demand.get(names::GPU) - record.used.get(names::GPU));
            if let Some(limit) = gpu_limit(&record) {
                set(&self.limit, limit);
            }
        }
        Ok(())
    }
}
