//! `berth capacity`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, bail};
use berth_bus::pb;
use berth_model::copies::{UNBOUNDED, total_copies};
use berth_model::reason::counted;

use super::JsonOutput;
use crate::connection::Connection;
use crate::header::ObjectHeader;
use crate::{input, output};

/// Count how many more copies of a pod could start now, and where
#[derive(clap::Args)]
#[command(after_help = "Examples:
  berth capacity -f pod.yaml
  berth capacity -f pod.yaml --node gpu-1 -o json")]
pub struct Capacity {
    /// One Pod, or one workload for its template, with any claims and DeviceClasses that it needs; - for standard input
    #[arg(short, long = "filename", value_name = "FILE")]
    file: PathBuf,
    /// Only on these nodes
    #[arg(long = "node", value_name = "NODE")]
    nodes: Vec<String>,
    /// The pod's namespace, if it names none
    #[arg(short, long)]
    namespace: Option<String>,
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<JsonOutput>,
    #[command(flatten)]
    kinds: input::WorkloadKindsFile,
    #[command(flatten)]
    connection: Connection,
}

fn format_copies(copies: u64) -> String {
    if copies >= UNBOUNDED { "unbounded".to_owned() } else { copies.to_string() }
}

fn spec_of(document: &berth_manifest::Document) -> serde_json::Value {
    serde_json::from_str::<serde_json::Value>(&document.json).unwrap_or_default()["spec"].take()
}

impl Capacity {
    pub fn run(self) -> anyhow::Result<()> {
        let client = self.connection.client()?;
        let mut documents = input::read(&[self.file], Default::default())?;
        input::set_namespace(
            &mut documents,
            self.namespace.as_deref(),
            client.default_namespace(),
        )?;
        let is_related = |document: &berth_manifest::Document| {
            berth_manifest::dra::KINDS.contains(&&*ObjectHeader::parse(&document.json).kind)
        };
        let (mut related, documents): (Vec<_>, Vec<_>) =
            documents.into_iter().partition(is_related);
        if documents.is_empty() {
            bail!("{}: has no pod, and capacity is counted for one", related[0].origin)
        }
        if let Some(second) = documents.get(1) {
            bail!("{}: is a second object, and capacity is counted for one pod", second.origin)
        }
        let origin = documents[0].origin.clone();
        let mut documents = self.kinds.expand(documents)?;
        if documents.len() > 1 {
            documents.retain(|document| ObjectHeader::parse(&document.json).kind == "Pod");
            documents.dedup_by_key(|document| spec_of(document));
        }
        let [_] = &documents[..] else {
            bail!("{origin}: has {} kinds of pod, and capacity is counted for one", documents.len())
        };
        related.append(&mut documents);
        let documents = related;
        let mut intake = berth_manifest::Intake::default();
        for document in &documents {
            intake
                .admit(document.json.as_bytes())
                .map_err(|refusal| anyhow::anyhow!(input::locate(&documents, &refusal)))?;
        }
        input::warn(&documents, &intake.warnings);

        let mut objects =
            Vec::from_iter(documents.into_iter().map(|it| pb::Json { text: it.json }));
        let request =
            pb::GetDeployCapacity { pod: objects.pop(), nodes: self.nodes, related: objects };
        let capacity: pb::DeployCapacity =
            client.post("/v1/resources/deploy-capacity", &request).context("counting copies")?;
        if self.output.is_some() {
            let nodes = capacity.nodes.iter().filter(|node| node.copies > 0);
            let nodes: BTreeMap<&str, u64> =
                nodes.map(|node| (node.name.as_str(), node.copies)).collect();
            return output::print_json(
                &serde_json::json!({"nodes": nodes, "total": capacity.total}),
            );
        }
        output::print(report(&capacity))
    }
}

fn report(capacity: &pb::DeployCapacity) -> String {
    let mut lines = Vec::new();
    if !capacity.nodes.is_empty() {
        let row = |node: &pb::NodeCapacity| {
            [node.name.clone(), format_copies(node.copies), node.limit.clone()]
        };
        lines.push(
            output::table(&["NODE", "COPIES", "RUNS-OUT"], capacity.nodes.iter().map(row)) + "\n",
        );
    }
    if !capacity.blocker.is_empty() {
        return format!("Total: 0, since {}.", capacity.blocker);
    }
    let on_nodes = total_copies(capacity.nodes.iter().map(|node| node.copies));
    let queue = &capacity.queue;
    let ruled_out = (capacity.ruled_out > 0).then(|| {
        format!(
            "; its selectors, affinity or taints rule out {}",
            counted(capacity.ruled_out, "node")
        )
    });
    lines.push(format!("Nodes: {}{}", format_copies(on_nodes), ruled_out.unwrap_or_default()));
    lines.push(match capacity.queue_allows {
        Some(copies) => {
            format!("Queue: {} in \"{queue}\" ({})", format_copies(copies), capacity.queue_limit)
        }
        None => format!("Queue: \"{queue}\" sets no limit"),
    });
    let is_pooled = capacity.total < on_nodes.min(capacity.queue_allows.unwrap_or(UNBOUNDED));
    lines.push(format!(
        "Total: {}{}",
        format_copies(capacity.total),
        if is_pooled { ", since the nodes share a plugin's pool" } else { "" }
    ));
    lines.join("\n")
}
