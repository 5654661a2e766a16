//! The pages that only show.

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
use berth_model::records::PodRecord;
use berth_model::run::LogLine;
use futures_util::TryStreamExt;
use serde::Deserialize;

use super::{Problem, Shown, Visit};
use crate::error::ApiError;
use crate::foresight::PodName;
use crate::{Gateway, Shared, lists};

const SERVICES: [&str; 4] = ["pod-assignment", "queue-binding", "allocator", "device-registry"];
const POINTS: u32 = 240;
const PODS_OF_NODE: usize = 300;
const EVENTS_SHOWN: usize = 100;
const OUTPUT_BYTES: usize = 32 << 10;

#[derive(Deserialize)]
pub struct Period {
    period: Option<String>,
}

impl Period {
    fn among(&self, offered: [&'static str; 3], usual: usize) -> (&'static str, Duration) {
        let chosen = offered
            .into_iter()
            .find(|own| self.period.as_deref() == Some(own))
            .unwrap_or(offered[usual]);
        (chosen, humantime::parse_duration(chosen).unwrap_or_default())
    }
}

fn pod_filter(
    visit: &Visit,
    namespace: Option<&str>,
    name: Option<&str>,
) -> Result<Filter, ApiError> {
    Ok(lists::select(
        &visit.session,
        "pods",
        namespace.map(str::to_owned),
        name.map(str::to_owned),
    )?
    .1)
}

impl Gateway {
    /// Each with its namespace.
    async fn search(
        &self,
        visit: &Visit,
        filter: Filter,
        search: PodSearch,
        limit: usize,
    ) -> Result<Vec<(String, PodRecord)>, ApiError> {
        let turn = self.short_read(visit.session.caller()).await?;
        let ledger = self.ledger.clone();
        turn.run(async move {
            let search = PodSearch { namespaces: filter.namespaces.clone(), ..search };
            let uids = Some(ledger.search_pods(&search, limit).await?);
            let pods = ledger.pods(&Filter { uids, ..filter });
            Ok(pods.map_ok(|(Key(namespace, _), pod)| (namespace, pod)).try_collect().await?)
        })
        .await
    }

    pub(super) async fn find_pod(
        &self,
        visit: &Visit,
        namespace: &str,
        name: &str,
    ) -> Result<PodRecord, ApiError> {
        let found =
            self.ledger.pods(&pod_filter(visit, Some(namespace), Some(name))?).try_next().await?;
        found.map(|(_, pod)| pod).ok_or_else(|| {
            ApiError::not_found(format!("pod {name:?} was not found in namespace {namespace:?}"))
        })
    }
}

pub async fn overview(State(gateway): Shared, visit: Visit, Query(period): Query<Period>) -> Shown {
    let (period, span) = period.among(dashboard::overview::PERIODS, 0);
    let ((picture, age), summary) = (gateway.picture().await?, gateway.ledger.summary().await?);
    let mut samples = gateway.ledger.samples(span, POINTS).await?;
    let longest_wait = samples
        .last()
        .filter(|last| summary.pending > 0 && last.waiting > 0.0)
        .map_or(0.0, |last| last.longest_wait);
    let (gpus, allocated) = (summary.gpus as f64, summary.allocated_gpu_milli as f64 / 1000.0);
    samples.push(Sample {
        at: 0.0,
        gpus,
        allocated,
        waiting: summary.pending as f64,
        longest_wait,
    });

    let heard = gateway.roster.services();
    let down = SERVICES.into_iter().filter(|name| heard.iter().all(|own| own.service != *name));
    let mut troubles: Vec<String> =
        down.map(|name| format!("The service {name} is down.")).collect();
    troubles.extend(
        summary
            .leader
            .is_none()
            .then(|| "No queue-binding leads, so nothing is being placed.".to_owned()),
    );
    troubles.extend(
        (summary.has_bridge && summary.bridge.is_none())
            .then(|| "No kube-bridge acts, so nothing is being bound.".to_owned()),
    );
    troubles.extend(summary.bridge_notes.iter().map(|note| format!("On Kubernetes, {note}.")));
    let shown = Overview {
        picture: &picture,
        samples: &samples,
        period,
        troubles,
        running: summary.running,
        waiting: summary.pending,
    };
    visit.show(dashboard::overview::page(&visit.viewer, shown).aged(age))
}

pub async fn map(State(gateway): Shared, visit: Visit, Query(query): Query<MapQuery>) -> Shown {
    let (picture, age) = gateway.picture().await?;
    let shares = match &query.detailed(&picture)[..] {
        [] => CardShares::default(),
        nodes => gateway.ledger.card_shares(nodes).await?,
    };
    visit.show(dashboard::nodes::map(&visit.viewer, &picture, &shares, &query).aged(age))
}

async fn of_node(
    gateway: &Arc<Gateway>,
    visit: &Visit,
    name: &str,
    draw: impl FnOnce(NodeView) -> Result<Page, ApiError>,
) -> Shown {
    let (picture, age) = gateway.picture().await?;
    let node = picture
        .nodes
        .iter()
        .find(|node| node.spec.name == name)
        .ok_or_else(|| ApiError::not_found(format!("node {name:?} was not found")))?;
    let search = PodSearch { node: Some(name.to_owned()), ..PodSearch::default() };
    let pods = gateway.search(visit, pod_filter(visit, None, None)?, search, PODS_OF_NODE).await?;
    let shares = gateway.ledger.card_shares(&[node.id]).await?;
    visit.show(draw(NodeView { picture: &picture, node, shares: &shares, pods: &pods })?.aged(age))
}

pub async fn node(State(gateway): Shared, visit: Visit, Path(name): Path<String>) -> Shown {
    of_node(&gateway, &visit, &name, |view| Ok(dashboard::nodes::node(&visit.viewer, view))).await
}

pub async fn card(
    State(gateway): Shared,
    visit: Visit,
    Path((name, id)): Path<(String, String)>,
) -> Shown {
    let missing = || ApiError::not_found(format!("node {name:?} has no card {id:?}"));
    of_node(&gateway, &visit, &name, |view| dashboard::nodes::card(view, &id).ok_or_else(missing))
        .await
}

pub async fn queues(
    State(gateway): Shared,
    visit: Visit,
    name: Option<Path<String>>,
    Query(period): Query<Period>,
) -> Shown {
    let ((period, span), (picture, age)) =
        (period.among(dashboard::queues::PERIODS, 1), gateway.picture().await?);
    let find = |Path(name): Path<String>| {
        picture
            .queues
            .iter()
            .find(|own| own.name == name)
            .ok_or_else(|| ApiError::not_found(format!("queue {name:?} was not found")))
    };
    let top = name.map(find).transpose()?;
    let lines = async {
        if picture.queues.iter().any(|queue| queue.waiting > 0) {
            gateway.lines().await
        } else {
            None
        }
    };
    let (lines, usage) = tokio::join!(lines, gateway.recent_gpu_hours(span, &visit.viewer.caller));
    let (lines, of_lines) = lines.unzip();
    let view = QueuesView {
        picture: &picture,
        top,
        lines: lines.as_deref(),
        usage: usage.as_ref().map(|own| &own[..]),
        period,
    };
    visit.show(
        dashboard::queues::page(&visit.viewer, view).aged(age.max(of_lines.unwrap_or_default())),
    )
}

/// Every name begins with a letter or a digit, so no cell can pass for a formula.
pub async fn usage(
    State(gateway): Shared,
    visit: Visit,
    Query(period): Query<Period>,
) -> Result<impl IntoResponse, Problem> {
    let records = gateway
        .gpu_hours(period.among(dashboard::queues::PERIODS, 1).1, &visit.viewer.caller)
        .await?;
    let rows = records.into_iter().map(|own| {
        [
            own.queue,
            own.namespace,
            own.model,
            format!("{:.6}", own.gpu_hours),
            format!("{:.6}", own.lost_gpu_hours),
        ]
    });
    let (mut writer, header) = (
        csv::Writer::from_writer(Vec::new()),
        ["queue", "namespace", "model", "gpu_hours", "lost_gpu_hours"].map(str::to_owned),
    );
    let written = [header]
        .into_iter()
        .chain(rows)
        .try_for_each(|row| writer.write_record(row))
        .ok()
        .and_then(|()| writer.into_inner().ok());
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

pub async fn pods(State(gateway): Shared, visit: Visit, Query(query): Query<PodsQuery>) -> Shown {
    let given = |text: &str| Some(text.trim().to_owned()).filter(|own| !own.is_empty());
    let filter = pod_filter(&visit, given(&query.namespace).as_deref(), None)?;
    let mut gang = None;
    if !(query.gang.is_empty() || query.namespace.is_empty()) {
        gang = gateway
            .ledger
            .bindings(&Filter { name: given(&query.gang), ..filter.clone() }, None)
            .try_next()
            .await?
            .map(|(_, own)| own);
    }
    let after = query
        .after
        .split_once('/')
        .map(|(namespace, name)| (namespace.to_owned(), name.to_owned()));
    let search = PodSearch {
        text: given(&query.q),
        phase: given(&query.phase),
        queue: given(&query.queue),
        binding: given(&query.gang),
        after,
        ..PodSearch::default()
    };
    let pods = gateway.search(&visit, filter, search, PER_PAGE + 1).await?;
    visit.show(dashboard::pods::search(&visit.viewer, &query, &pods, gang.as_ref()))
}

/// As text, without the characters that only a terminal understands.
fn readable(lines: &str) -> String {
    let pieces = lines.lines().filter_map(|line| {
        base64::prelude::BASE64_STANDARD
            .decode(serde_json::from_str::<LogLine>(line).ok()?.data)
            .ok()
    });
    let bytes: Vec<u8> = pieces.flatten().collect();
    let text =
        String::from_utf8_lossy(&bytes[bytes.len().saturating_sub(OUTPUT_BYTES)..]).into_owned();
    // A progress bar writes over its line.
    let lines = text.lines().map(|line| {
        anstream::adapter::strip_str(
            line.rsplit('\r').find(|own| !own.is_empty()).unwrap_or_default(),
        )
        .to_string()
    });
    lines.collect::<Vec<_>>().join("\n")
}

pub async fn pod(
    State(gateway): Shared,
    visit: Visit,
    Path((namespace, name)): Path<(String, String)>,
) -> Shown {
    let pod = gateway.find_pod(&visit, &namespace, &name).await?;
    let events = gateway.ledger.events(&pod_filter(&visit, Some(&namespace), Some(&name))?);
    let events: Vec<_> = events.map_ok(|(_, event)| event).try_collect().await?;
    let output =
        readable(&gateway.ledger.output_tail(pod.stored.uid, 2 * OUTPUT_BYTES as i64).await?);
    let mut explained = None;
    if pod.node.is_none() && pod.outcome.is_none() {
        explained = gateway
            .explanation(
                &visit.session,
                pod.stored.uid,
                PodName { namespace: namespace.clone(), name },
            )
            .await;
    }
    let ((explanation, age), events) =
        (explained.unzip(), &events[events.len().saturating_sub(EVENTS_SHOWN)..]);
    let trace_url = gateway.dashboard.trace_url.as_deref();
    let view = PodView {
        namespace: &namespace,
        pod: &pod,
        explanation: explanation.as_deref(),
        events,
        output: &output,
        trace_url,
    };
    visit.show(dashboard::pods::pod(&visit.viewer, view).aged(age.unwrap_or_default()))
}
