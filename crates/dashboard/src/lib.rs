//! The pages of the dashboard, and a simulation's report, as HTML. This crate does no I/O: the
//! gateway gathers the data. Every value that is put in a page is escaped.
//!
//! A page has no inline style or script, so bars and charts are SVG, sized by attributes.

mod chart;
pub mod forms;
mod frame;
pub mod jobs;
mod map;
pub mod nodes;
pub mod overview;
mod parts;
pub mod pods;
pub mod queues;
pub mod report;
pub mod reservations;

use std::collections::BTreeMap;

use berth_model::changes::NodeState;
use berth_model::cluster_view::{CardFault, CardShares, QueueSummary};
use berth_planner::GpuUsage;
pub use frame::{Page, Section, Viewer};
pub use maud::Markup;
pub use parts::{node_url, pod_url, queue_url};

pub const STYLE: &str = include_str!("../assets/style.css");
pub const SCRIPT: &str = include_str!("../assets/live.js");
pub const ICON: &str = include_str!("../assets/icon.svg");

/// What anyone who is signed in may see of the whole cluster.
#[derive(Default)]
pub struct ClusterState {
    /// Sorted by [`natural_order`].
    pub nodes: Vec<NodeState>,
    pub reserved: CardShares,
    pub faults: Vec<CardFault>,
    pub gpus: BTreeMap<String, GpuUsage>,
    /// Sorted by name.
    pub queues: Vec<QueueSummary>,
}

/// A key by which `gpu-2` comes before `gpu-10`.
pub fn natural_order(name: &str) -> (String, usize, String) {
    let stem = name.trim_end_matches(|c: char| c.is_ascii_digit());
    (stem.to_owned(), name.len(), name.to_owned())
}

/// The URL of the page on which the submitted objects can be watched.
pub fn url_after_submitting(objects: impl Iterator<Item = serde_json::Value>) -> String {
    let work: Vec<_> = objects
        .filter(|object| object["kind"] == "Pod" || object["kind"] == "Job")
        .take(2)
        .collect();
    let Some(first) = work.first() else { return "/".to_owned() };
    let namespace =
        first["metadata"]["namespace"].as_str().unwrap_or(berth_model::names::DEFAULT_NAMESPACE);
    match (work.len(), first["metadata"]["name"].as_str()) {
        (1, Some(name)) if first["kind"] == "Pod" => pod_url(namespace, name),
        (1, Some(name)) => {
            parts::url("/pods", &[("namespace", namespace), ("q", &format!("job-name={name}"))])
        }
        _ => parts::url("/pods", &[("namespace", namespace)]),
    }
}
