//! `berth top`.

use berth_api::{self as api, NodeTop};
use berth_model::node_info::{CardMetrics, GpuCap, PodMetrics};

use super::JsonOutput;
use crate::connection::Connection;
use crate::output;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Kind {
    #[value(alias = "node")]
    Nodes,
    #[value(aliases = ["device", "gpus"])]
    Devices,
    #[value(alias = "pod")]
    Pods,
}

/// Show what is really in use, as agents measured it in the last 15 seconds
#[derive(clap::Args)]
#[command(after_help = "Examples:
  berth top
  berth top pods")]
pub struct Top {
    /// [default: all three]
    kind: Option<Kind>,
    /// Only this namespace's pods [default: all that the token may see]
    #[arg(short, long)]
    namespace: Option<String>,
    #[arg(short = 'A', long, hide = true, conflicts_with = "namespace")]
    all_namespaces: bool,
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<JsonOutput>,
    #[command(flatten)]
    connection: Connection,
}

fn or_dash(value: Option<impl ToString>, unit: &str) -> String {
    value.map_or("-".to_owned(), |value| value.to_string() + unit)
}

fn node_row(NodeTop { node, usage }: &NodeTop) -> [String; 6] {
    let busy: Vec<u32> = usage.cards.iter().filter_map(|card| card.busy_percent).collect();
    [
        node.clone(),
        usage.pods.len().to_string(),
        output::number(usage.pods.iter().map(|pod| pod.cpu_milli).sum::<u64>() as f64 / 1000.0),
        format!("{}Mi", usage.pods.iter().map(|pod| pod.memory_mib).sum::<u64>()),
        usage.cards.len().to_string(),
        or_dash(busy.iter().sum::<u32>().checked_div(busy.len() as u32), "%"),
    ]
}

fn card_row(node: &str, card: &CardMetrics) -> [String; 4] {
    let memory = format!("{}/{}Mi", or_dash(card.used_memory_mib, ""), card.memory_mib);
    [node.to_owned(), card.id.clone(), or_dash(card.busy_percent, "%"), memory]
}

fn pod_row(node: &str, pod: &PodMetrics) -> [String; 7] {
    let cap = pod.gpu_cap.map(|cap| match cap {
        GpuCap::Library => "library",
        GpuCap::Driver => "driver",
    });
    let gpu_memory = format!("{}/{}Mi", or_dash(pod.gpu_memory_mib, ""), pod.gpu_share_mib);
    let cpu = output::number(pod.cpu_milli as f64 / 1000.0);
    [
        pod.namespace.clone(),
        pod.name.clone(),
        node.to_owned(),
        cpu,
        format!("{}Mi", pod.memory_mib),
        gpu_memory,
        or_dash(cap, ""),
    ]
}

impl Top {
    pub fn run(self) -> anyhow::Result<()> {
        let mut nodes: Vec<NodeTop> = self.connection.client()?.get(api::TOP)?;
        for top in &mut nodes {
            top.usage.pods.retain(|pod| {
                self.namespace.as_ref().is_none_or(|wanted| *wanted == pod.namespace)
            });
        }
        if self.output.is_some() {
            return output::print_json(&nodes);
        }
        if nodes.is_empty() {
            output::note("No node has an agent that is ready, so nothing is measured.");
            return Ok(());
        }
        let cards = nodes
            .iter()
            .flat_map(|top| top.usage.cards.iter().map(|card| card_row(&top.node, card)));
        let pods =
            nodes.iter().flat_map(|top| top.usage.pods.iter().map(|pod| pod_row(&top.node, pod)));
        let tables = [
            (
                Kind::Nodes,
                output::table(
                    &["NODE", "PODS", "CPU", "MEMORY", "GPUS", "GPU-BUSY"],
                    nodes.iter().map(node_row),
                ),
            ),
            (Kind::Devices, output::table(&["NODE", "DEVICE", "BUSY", "MEMORY"], cards)),
            (
                Kind::Pods,
                output::table(
                    &["NAMESPACE", "POD", "NODE", "CPU", "MEMORY", "GPU-MEMORY", "CAP"],
                    pods,
                ),
            ),
        ];
        let shown = tables.into_iter().filter(|(kind, table)| {
            self.kind.map_or(table.contains('\n'), |wanted| wanted == *kind)
        });
        output::print(shown.map(|(_, table)| table).collect::<Vec<_>>().join("\n\n"))
    }
}
