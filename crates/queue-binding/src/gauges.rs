//! The state of the whole cluster, for Prometheus. Only the leader reports these gauges, so that sums over
//! replicas are right.

use std::collections::BTreeMap;
use std::sync::LazyLock;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use berth_ledger::{Filter, Key, Ledger, Result};
use berth_lifecycle::feed::Interest;
use berth_model::amounts::MICROS_PER_GPU;
use berth_model::names;
use berth_model::records::ReservationRecord;
use berth_runtime::metrics::{Labelled, register};
use futures_util::TryStreamExt;
use prometheus_client::metrics::gauge::Gauge;

/// What counts as stranded depends on the mix, which is taken from this many of the newest pods.
const PODS_SAMPLED: usize = 10_000;
/// Less than Prometheus's usual timeout, so that a slow count does not fail the whole scrape.
const COUNT_TIMEOUT: Duration = Duration::from_secs(8);

const LOST_WORK_WINDOW: Duration = Duration::from_secs(24 * 3600);

type Gauges<const N: usize> = Labelled<N, Gauge<f64, AtomicU64>>;

pub static IS_LEADER: LazyLock<Gauge> =
    LazyLock::new(|| register("leader", "Whether this queue-binding leads", Gauge::default()));

struct Cluster {
    pending: Gauges<2>,
    longest_wait: Gauges<1>,
    running: Gauges<1>,
    queue_gpus: Gauges<1>,
    guaranteed: Gauges<1>,
    limit: Gauges<1>,
    fair_share: Gauges<1>,
    waiting: Gauges<1>,
    lost: Gauges<1>,
    idle: Gauges<1>,
    standing: Gauges<1>,
    reservations: Gauges<1>,
    gpus: Gauges<1>,
    allocated: Gauges<1>,
    stranded: Gauges<1>,
}

static CLUSTER: LazyLock<Cluster> = LazyLock::new(|| Cluster {
    pending: register("pending_pods", "Pods that wait, by queue and reason", Gauges::default()),
    longest_wait: register(
        "longest_wait_seconds",
        "The age of a queue's oldest waiting pod",
        Gauges::default(),
    ),
    running: register("running_pods", "Pods that hold a place", Gauges::default()),
    queue_gpus: register(
        "queue_gpus_allocated",
        "GPUs that a queue holds, as its limit counts them",
        Gauges::default(),
    ),
    guaranteed: register(
        "queue_gpus_guaranteed",
        "GPUs that a queue is guaranteed",
        Gauges::default(),
    ),
    limit: register(
        "queue_gpus_limit",
        "A queue's own limit of GPUs, if it has one",
        Gauges::default(),
    ),
    fair_share: register(
        "queue_gpus_fair_share",
        "GPUs that are a queue's share at present",
        Gauges::default(),
    ),
    waiting: register(
        "queue_gpus_waiting",
        "GPUs that the waiting pods in and below a queue ask for",
        Gauges::default(),
    ),
    lost: register(
        "queue_lost_gpu_hours",
        "GPU-hours that evictions threw away in the last 24 hours",
        Gauges::default(),
    ),
    idle: register(
        "queue_gpus_idle",
        "GPUs of a queue's pods that are idle by its policy",
        Gauges::default(),
    ),
    standing: register(
        "queue_standing",
        "What a queue's weight is scaled by for its past usage",
        Gauges::default(),
    ),
    reservations: register("reservations", "Reservations, by state", Gauges::default()),
    gpus: register("gpus", "Cards, by model", Gauges::default()),
    allocated: register("gpus_allocated", "GPUs that are allocated, by model", Gauges::default()),
    stranded: register(
        "gpus_stranded",
        "Idle GPUs that a recent pod could not use, on average",
        Gauges::default(),
    ),
});

/// Recounts the gauges. A gauge that cannot be counted is left out, not left stale.
pub async fn refresh(ledger: Ledger) {
    CLUSTER.clear();
    if IS_LEADER.get() == 1 {
        match tokio::time::timeout(COUNT_TIMEOUT, CLUSTER.count(&ledger)).await {
            Ok(Ok(())) => {}
            Ok(Err(error)) => {
                tracing::warn!("counting for metrics: {}", berth_runtime::describe(&error))
            }
            Err(_) => tracing::warn!("counting for metrics took too long"),
        }
    }
}

fn set(gauges: &Gauges<1>, label: &'static str, name: &str, value: f64) {
    gauges.get_or_create(&[(label, name.to_owned())]).set(value);
}

fn set_gpus(gauges: &Gauges<1>, queue: &str, micros: i128) {
    set(gauges, "queue", queue, micros as f64 / MICROS_PER_GPU as f64);
}

impl Cluster {
    fn clear(&self) {
        self.pending.clear();
        for gauges in [
            &self.longest_wait,
            &self.running,
            &self.queue_gpus,
            &self.guaranteed,
            &self.limit,
            &self.fair_share,
            &self.waiting,
            &self.lost,
            &self.idle,
            &self.standing,
            &self.reservations,
            &self.gpus,
            &self.allocated,
            &self.stranded,
        ] {
            gauges.clear();
        }
    }

    async fn count(&self, ledger: &Ledger) -> Result<()> {
        let state = ledger.feed().next(Interest::Counting).await?;
        let mut longest: BTreeMap<String, f64> = BTreeMap::new();
        for queue in &state.queues {
            longest.insert(queue.name.clone(), 0.0);
            set(&self.lost, "queue", &queue.name, 0.0);
            set(&self.idle, "queue", &queue.name, 0.0);
            set(&self.running, "queue", &queue.name, queue.used.get(names::PODS) as f64);
            set_gpus(&self.queue_gpus, &queue.name, queue.used.get(names::GPU));
            if let Some(limit) = queue.spec.limit.named(names::GPU) {
                set_gpus(&self.limit, &queue.name, limit);
            }
        }
        let mut records = ledger.queues(&Filter::default()).await?;
        while let Some((Key(_, queue), record)) = records.try_next().await? {
            set_gpus(&self.guaranteed, &queue, record.guarantee.get(names::GPU));
            set_gpus(&self.fair_share, &queue, record.share.get(names::GPU));
            let waiting = record.demand.get(names::GPU) - record.used.get(names::GPU);
            set_gpus(&self.waiting, &queue, waiting);
            set(&self.standing, "queue", &queue, record.standing.unwrap_or(1.0));
        }
        for (queue, gpus) in ledger.idle_gpus().await? {
            set(&self.idle, "queue", &queue, gpus);
        }
        for state in ReservationRecord::STATES {
            set(&self.reservations, "state", state, 0.0);
        }
        let mut reservations = ledger.reservation_records(&Filter::default()).await?;
        while let Some((_, record)) = reservations.try_next().await? {
            self.reservations.get_or_create(&[("state", record.state().to_owned())]).inc();
        }
        for (queue, gpu_hours) in ledger.lost_gpu_hours(LOST_WORK_WINDOW).await? {
            set(&self.lost, "queue", &queue, gpu_hours);
        }
        for backlog in ledger.backlogs().await? {
            let wait = longest.entry(backlog.queue.clone()).or_default();
            *wait = wait.max(backlog.longest_wait_seconds);
            self.pending
                .get_or_create(&[("queue", backlog.queue), ("reason", backlog.reason)])
                .set(backlog.pods as f64);
        }
        for (queue, seconds) in longest {
            set(&self.longest_wait, "queue", &queue, seconds);
        }

        let recent = ledger.recent_shapes(PODS_SAMPLED).await?;
        let workload = recent.iter().map(|(shape, pods)| (shape, *pods));
        for (model, usage) in tokio::task::block_in_place(|| {
            berth_planner::gpu_usage_by_model(&state.nodes, workload)
        }) {
            set(&self.gpus, "model", &model, usage.total);
            set(&self.allocated, "model", &model, usage.total - usage.idle);
            set(&self.stranded, "model", &model, usage.stranded);
        }
        Ok(())
    }
}
