//! The pages that change nothing.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Path, Query, State};
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use base64::Engine;
use berth_dashboard::nodes::{MapQuery, NodeView};
use berth_dashboard::overview::Overview;
use berth_dashboard::pods::{PER_PAGE, PodView, PodsQuery};
use berth_dashboard::queues::QueuesView;
use berth_dashboard::{self as dashboard, Page};
use berth_ledger::{Filter, Key, PodSearch};
use berth_model::cluster_view::{CardShares, Sample};
use berth_model::records::{PodRecord, UsageRecord};
use berth_model::run::LogLine;
use futures_util::TryStreamExt;
use serde::Deserialize;

use super::{ErrorPage, PageRequest, PageResult};
use crate::error::ApiError;
use crate::forecast::PodName;
use crate::{Gateway, GatewayState, lists};

const SERVICES: [&str; 4] = ["pod-assignment", "queue-binding", "allocator", "device-registry"];
const CHART_POINTS: u32 = 240;
const PODS_PER_NODE_MAX: usize = 300;
const EVENTS_SHOWN: usize = 100;
const OUTPUT_BYTES: usize = 32 << 10;

#[derive(Deserialize)]
pub struct Period {
    period: Option<String>,
}

impl Period {
    fn choose(&self, offered: [&'static str; 3], default_index: usize) -> (&'static str, Duration) {
        let chosen = offered
            .into_iter()
            .find(|period| self.period.as_deref() == Some(period))
            .unwrap_or(offered[default_index]);
        (chosen, humantime::parse_duration(chosen).unwrap_or_default())
    }
}

fn pod_filter(
    request: &PageRequest,
    namespace: Option<&str>,
    name: Option<&str>,
) -> Result<Filter, ApiError> {
    Ok(lists::select(&request.auth, "pods", namespace.map(str::to_owned), name.map(str::to_owned))?
        .1)
}

impl Gateway {
    /// Returns the matching pods, each with its namespace.
    async fn search(
        &self,
        request: &PageRequest,
        filter: Filter,
        search: PodSearch,
        limit: usize,
    ) -> Result<Vec<(String, PodRecord)>, ApiError> {
        let permit = self.short_read(request.auth.caller()).await?;
        let ledger = self.ledger.clone();
        permit
            .run(async move {
                let search = PodSearch { namespaces: filter.namespaces.clone(), ..search };
                let uids = Some(ledger.search_pods(&search, limit).await?);
                let pods = ledger.pods(&Filter { uids, ..filter });
                Ok(pods.map_ok(|(Key(namespace, _), pod)| (namespace, pod)).try_collect().await?)
            })
            .await
    }

    pub(super) async fn find_pod(
        &self,
        request: &PageRequest,
        namespace: &str,
        name: &str,
    ) -> Result<PodRecord, ApiError> {
        let found =
            self.ledger.pods(&pod_filter(request, Some(namespace), Some(name))?).try_next().await?;
        found.map(|(_, pod)| pod).ok_or_else(|| {
            ApiError::not_found(format!("pod {name:?} was not found in namespace {namespace:?}"))
        })
    }
}

pub async fn overview(
    State(gateway): GatewayState,
    request: PageRequest,
    Query(period): Query<Period>,
) -> PageResult {
    let (period, span) = period.choose(dashboard::overview::PERIODS, 0);
    let (cluster, age) = gateway.cluster().await?;
    let summary = gateway.ledger.summary().await?;
    let mut samples = gateway.ledger.samples(span, CHART_POINTS).await?;
    let longest_wait = samples
        .last()
        .filter(|last| summary.waiting > 0 && last.waiting > 0.0)
        .map_or(0.0, |last| last.longest_wait);
    let gpus = summary.gpus as f64;
    let allocated = summary.allocated_gpu_milli as f64 / 1000.0;
    samples.push(Sample {
        at: 0.0,
        gpus,
        allocated,
        waiting: summary.waiting as f64,
        longest_wait,
    });

    let instances = gateway.instances.services();
    let down = SERVICES
        .into_iter()
        .filter(|name| instances.iter().all(|instance| instance.service != *name));
    let mut problems: Vec<String> =
        down.map(|name| format!("The service {name} is down.")).collect();
    if summary.leader.is_none() {
        problems.push(
            "No queue-binding service is the leader, so no pods are being placed.".to_owned(),
        );
    }
    if summary.has_bridge && summary.bridge.is_none() {
        problems.push("No kube-bridge is the leader, so no pods are being bound.".to_owned());
    }
    problems.extend(summary.bridge_notes.iter().map(|note| format!("On Kubernetes, {note}.")));
    let view = Overview {
        cluster: &cluster,
        samples: &samples,
        period,
        problems,
        running: summary.running,
        waiting: summary.waiting,
    };
    request.show(dashboard::overview::page(&request.viewer, view).with_age(age))
}

pub async fn map(
    State(gateway): GatewayState,
    request: PageRequest,
    Query(query): Query<MapQuery>,
) -> PageResult {
    let (cluster, age) = gateway.cluster().await?;
    let shares = match &query.tiled_nodes(&cluster)[..] {
        [] => CardShares::default(),
        nodes => gateway.ledger.card_shares(nodes).await?,
    };
    request.show(dashboard::nodes::map(&request.viewer, &cluster, &shares, &query).with_age(age))
}

async fn node_page(
    gateway: &Arc<Gateway>,
    request: &PageRequest,
    name: &str,
    draw: impl FnOnce(NodeView) -> Result<Page, ApiError>,
) -> PageResult {
    let (cluster, age) = gateway.cluster().await?;
    let node = cluster
        .nodes
        .iter()
        .find(|node| node.spec.name == name)
        .ok_or_else(|| ApiError::not_found(format!("node {name:?} was not found")))?;
    let search = PodSearch { node: Some(name.to_owned()), ..PodSearch::default() };
    let pods = gateway
        .search(request, pod_filter(request, None, None)?, search, PODS_PER_NODE_MAX)
        .await?;
    let shares = gateway.ledger.card_shares(&[node.id]).await?;
    request.show(
        draw(NodeView { cluster: &cluster, node, shares: &shares, pods: &pods })?.with_age(age),
    )
}

pub async fn node(
    State(gateway): GatewayState,
    request: PageRequest,
    Path(name): Path<String>,
) -> PageResult {
    node_page(&gateway, &request, &name, |view| Ok(dashboard::nodes::node(&request.viewer, view)))
        .await
}

pub async fn card(
    State(gateway): GatewayState,
    request: PageRequest,
    Path((name, id)): Path<(String, String)>,
) -> PageResult {
    let missing = || ApiError::not_found(format!("node {name:?} has no card {id:?}"));
    node_page(&gateway, &request, &name, |view| {
        dashboard::nodes::card(view, &id).ok_or_else(missing)
    })
    .await
}

pub async fn queues(
    State(gateway): GatewayState,
    request: PageRequest,
    name: Option<Path<String>>,
    Query(period): Query<Period>,
) -> PageResult {
    let (period, span) = period.choose(dashboard::queues::PERIODS, 1);
    let (cluster, age) = gateway.cluster().await?;
    let find = |Path(name): Path<String>| {
        cluster
            .queues
            .iter()
            .find(|queue| queue.name == name)
            .ok_or_else(|| ApiError::not_found(format!("queue {name:?} was not found")))
    };
    let root = name.map(find).transpose()?;
    let pending = async {
        if cluster.queues.iter().any(|queue| queue.waiting > 0) {
            gateway.pending_by_queue().await
        } else {
            None
        }
    };
    let (pending, usage) =
        tokio::join!(pending, gateway.recent_gpu_hours(span, &request.viewer.caller));
    let (pending, pending_age) = pending.unzip();
    let view = QueuesView {
        cluster: &cluster,
        root,
        pending: pending.as_deref(),
        usage: usage.as_ref().map(|records| &records[..]),
        period,
    };
    request.show(
        dashboard::queues::page(&request.viewer, view)
            .with_age(age.max(pending_age.unwrap_or_default())),
    )
}

pub async fn reservations(State(gateway): GatewayState, request: PageRequest) -> PageResult {
    let (records, age) = gateway.reservations().await?;
    request.show(dashboard::reservations::page(&request.viewer, &records).with_age(age))
}

/// Every name begins with a letter or a digit, so no cell can pass for a formula.
fn usage_csv(records: Vec<UsageRecord>) -> Option<Vec<u8>> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    writer.write_record(["queue", "namespace", "model", "gpu_hours", "lost_gpu_hours"]).ok()?;
    for UsageRecord { queue, namespace, model, gpu_hours, lost_gpu_hours, .. } in records {
        let row =
            [queue, namespace, model, format!("{gpu_hours:.6}"), format!("{lost_gpu_hours:.6}")];
        writer.write_record(row).ok()?;
    }
    writer.into_inner().ok()
}

pub async fn usage(
    State(gateway): GatewayState,
    request: PageRequest,
    Query(period): Query<Period>,
) -> Result<impl IntoResponse, ErrorPage> {
    let records = gateway
        .gpu_hours(period.choose(dashboard::queues::PERIODS, 1).1, &request.viewer.caller)
        .await?;
    let written = usage_csv(records);
    let headers = [
        (header::CONTENT_TYPE, "text/csv; charset=utf-8"),
        (header::CONTENT_DISPOSITION, "attachment; filename=gpu-hours.csv"),
    ];
    Ok((
        headers,
        written.ok_or_else(|| {
            ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "writing the CSV failed")
        })?,
    ))
}

pub async fn pods(
    State(gateway): GatewayState,
    request: PageRequest,
    Query(query): Query<PodsQuery>,
) -> PageResult {
    let non_empty = |text: &str| Some(text.trim().to_owned()).filter(|text| !text.is_empty());
    let filter = pod_filter(&request, non_empty(&query.namespace).as_deref(), None)?;
    let mut gang = None;
    if !(query.gang.is_empty() || query.namespace.is_empty()) {
        gang = gateway
            .ledger
            .bindings(&Filter { name: non_empty(&query.gang), ..filter.clone() }, None)
            .try_next()
            .await?
            .map(|(_, binding)| binding);
    }
    let after = query
        .after
        .split_once('/')
        .map(|(namespace, name)| (namespace.to_owned(), name.to_owned()));
    let search = PodSearch {
        text: non_empty(&query.q),
        phase: non_empty(&query.phase),
        queue: non_empty(&query.queue),
        binding: non_empty(&query.gang),
        after,
        ..PodSearch::default()
    };
    let pods = gateway.search(&request, filter, search, PER_PAGE + 1).await?;
    request.show(dashboard::pods::search(&request.viewer, &query, &pods, gang.as_ref()))
}

/// Decodes stored output to text, without the escapes that only a terminal understands.
fn plain_text(lines: &str) -> String {
    let chunks = lines.lines().filter_map(|line| {
        base64::prelude::BASE64_STANDARD
            .decode(serde_json::from_str::<LogLine>(line).ok()?.data)
            .ok()
    });
    let bytes: Vec<u8> = chunks.flatten().collect();
    let text =
        String::from_utf8_lossy(&bytes[bytes.len().saturating_sub(OUTPUT_BYTES)..]).into_owned();
    // A progress bar writes over its line.
    let lines = text.lines().map(|line| {
        anstream::adapter::strip_str(
            line.rsplit('\r').find(|part| !part.is_empty()).unwrap_or_default(),
        )
        .to_string()
    });
    lines.collect::<Vec<_>>().join("\n")
}

pub async fn pod(
    State(gateway): GatewayState,
    request: PageRequest,
    Path((namespace, name)): Path<(String, String)>,
) -> PageResult {
    let pod = gateway.find_pod(&request, &namespace, &name).await?;
    let events = gateway.ledger.events(&pod_filter(&request, Some(&namespace), Some(&name))?);
    let events: Vec<_> = events.map_ok(|(_, event)| event).try_collect().await?;
    let output =
        plain_text(&gateway.ledger.output_tail(pod.stored.uid, 2 * OUTPUT_BYTES as i64).await?);
    let mut explained = None;
    if pod.node.is_none() && pod.outcome.is_none() {
        explained = gateway
            .explanation(
                &request.auth,
                pod.stored.uid,
                PodName { namespace: namespace.clone(), name },
            )
            .await;
    }
    let (explanation, age) = explained.unzip();
    let events = &events[events.len().saturating_sub(EVENTS_SHOWN)..];
    let trace_url = gateway.dashboard.trace_url.as_deref();
    let view = PodView {
        namespace: &namespace,
        pod: &pod,
        explanation: explanation.as_deref(),
        events,
        output: &output,
        trace_url,
    };
    request.show(dashboard::pods::pod(&request.viewer, view).with_age(age.unwrap_or_default()))
}
