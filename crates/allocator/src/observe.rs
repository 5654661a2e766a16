//! The metrics and traces of a batch.

use std::sync::LazyLock;
use std::time::{Duration, SystemTime};

use berth_bus::pb::batch_answer::Traced;
use berth_ledger::Committed;
use berth_model::allocation::EvictionCause::{
    self, GangReleased, Idle, Moved, Overran, Preempted, QueueDrained, Reclaimed, Reserved,
};
use berth_model::batch::PlannedGroup;
use berth_runtime::metrics::{Labelled, latency, register};
use berth_runtime::trace::Span;
use berth_scheduler::allocator::Core;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};

/// Traced pods travel in the batch's answer, which must fit in one message.
const TRACED_MAX: usize = 256;

struct Metrics {
    wait: Labelled<1, Histogram>,
    decision: Histogram,
    batch: Histogram,
    commit: Histogram,
    conflicts: Counter,
    evictions: Labelled<2, Counter>,
}

static METRICS: LazyLock<Metrics> = LazyLock::new(|| Metrics {
    wait: register(
        "pod_wait_seconds",
        "From a pod's acceptance to its placement",
        Labelled::new_with_constructor(|| Histogram::new(exponential_buckets(0.01, 3.0, 17))),
    ),
    decision: register(
        "decision_seconds",
        "Time to plan one group, as the mean of each batch",
        Histogram::new(exponential_buckets(4e-6, 2.0, 19)),
    ),
    batch: register(
        "batch_pods",
        "Pods offered in one batch",
        Histogram::new(exponential_buckets(1.0, 2.0, 13)),
    ),
    commit: register("commit_seconds", "Time to commit one batch", latency()),
    conflicts: register(
        "commit_conflicts",
        "Planned groups that the commit's own check turned down",
        Counter::default(),
    ),
    evictions: register(
        "evictions",
        "Pods evicted, by their queue and the cause",
        Labelled::default(),
    ),
});

/// Registers the metrics, so that they show zero before the first batch.
pub fn register_metrics() {
    LazyLock::force(&METRICS);
}

/// Prometheus sees no increase in a counter's first value, so each must begin at zero.
pub fn register_queue(queue: &str) {
    for cause in [Preempted, Reclaimed, Overran, GangReleased, QueueDrained, Idle, Moved, Reserved]
    {
        count_evictions(queue, cause, 0);
    }
}

fn count_evictions(queue: &str, cause: EvictionCause, pods: u64) {
    let labels = [("queue", queue.to_owned()), ("cause", format!("{cause:?}"))];
    METRICS.evictions.get_or_create(&labels).inc_by(pods);
}

pub fn planned(groups: usize, pods: usize, took: Duration) {
    METRICS.batch.observe(pods as f64);
    METRICS.decision.observe(took.as_secs_f64() / groups.max(1) as f64);
}

/// When a batch arrived, and when its commit began.
#[derive(Clone, Copy)]
pub struct BatchTimes {
    pub received: SystemTime,
    pub planned: SystemTime,
}

/// Each traced pod gets the batch's work in its trace, and the batch gets a trace that links to the pods'.
pub fn committed(
    groups: &[PlannedGroup],
    committed: &Committed,
    times: BatchTimes,
    core: &Core,
) -> Vec<Traced> {
    let BatchTimes { received, planned } = times;
    let ended = SystemTime::now();
    let seconds = |from, to: SystemTime| to.duration_since(from).unwrap_or_default().as_secs_f64();
    METRICS.commit.observe(seconds(planned, ended));
    METRICS
        .conflicts
        .inc_by(committed.accepted.iter().filter(|is_accepted| !**is_accepted).count() as u64);
    for (group, _) in
        groups.iter().zip(&committed.accepted).filter(|(_, is_accepted)| **is_accepted)
    {
        for eviction in &group.evictions {
            count_evictions(core.queue_of(eviction.pod).unwrap_or_default(), eviction.cause, 1);
        }
        if let Some(first) = group.evictions.first() {
            tracing::info!(pods = group.evictions.len(), "evicted: {}", first.message);
        }
    }
    let add_commit = |parent: &Span| {
        let span = parent.backdated_child("commit", planned, []);
        span.set("db.system.name", "postgresql")
            .set("berth.batch.pods", committed.started.len() as i64);
        span.set("berth.transaction", committed.transaction.unwrap_or_default()).end_at(ended);
        parent.end_at(ended);
    };

    let mut traced = Vec::new();
    let mut spans = Vec::new();
    for started in &committed.started {
        let group = &groups[started.position.0];
        METRICS
            .wait
            .get_or_create(&[("queue", group.queue.to_string())])
            .observe(started.waited_seconds);
        let Some((traceparent, pod)) = started.trace.clone().filter(|_| traced.len() < TRACED_MAX)
        else {
            continue;
        };
        let (_, placement) = &group.members[started.position.1];
        let node = core.node_name(placement.node).unwrap_or_default();
        let queue = group.queue.to_string();
        let cards: Vec<&str> = placement.grants.iter().map(|grant| grant.id.as_str()).collect();
        let span = Span::from_traceparent(&traceparent).backdated_child("place pod", received, []);
        span.set("berth.pod", pod.clone()).set("berth.queue", queue.clone());
        span.set("berth.node", node.to_owned()).set("berth.devices", cards.join(","));
        span.log_span().in_scope(|| tracing::info!(pod, node, "placed"));
        add_commit(&span);
        spans.push(span);
        let waited_seconds = (started.waited_seconds - seconds(received, planned)).max(0.0);
        traced.push(Traced { traceparent, pod, queue, waited_seconds });
    }
    if !spans.is_empty() {
        add_commit(
            Span::default()
                .backdated_child("place batch", received, &spans)
                .set("berth.batch.groups", groups.len() as i64),
        );
    }
    traced
}
