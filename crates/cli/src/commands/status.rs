//! `berth status`.

use berth_api as api;
use clap::ValueEnum;

use super::JsonOutput;
use super::serve::Service;
use crate::connection::Connection;
use crate::output::{self, number, percent};

/// Count pods, nodes and GPUs, and show which services are up
#[derive(clap::Args)]
#[command(after_help = "Examples:
  berth status
  berth status -o json | jq .pods.pending")]
pub struct Status {
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<JsonOutput>,
    #[command(flatten)]
    connection: Connection,
}

impl Status {
    pub fn run(self) -> anyhow::Result<()> {
        let status: api::Status = self.connection.client()?.get(api::STATUS)?;
        if self.output.is_some() {
            return output::print_json(&status);
        }
        let api::Status { pods, nodes, gpus, queues, leader, services, kubernetes, .. } = status;
        let is_expected = |service: &&Service| match service {
            Service::Agent | Service::Operator => false,
            Service::KubeBridge => kubernetes.is_some(),
            _ => true,
        };
        let replicas = Service::value_variants().iter().filter(is_expected).map(|service| {
            match services.iter().filter(|replica| replica.service == service.name()).count() {
                0 => format!("{} DOWN", service.name()),
                1 => service.name().to_owned(),
                count => format!("{} x{count}", service.name()),
            }
        });
        let rows = [
            [
                "Pods:".to_owned(),
                format!(
                    "{} running, {} pending, {} finished",
                    pods.running, pods.pending, pods.finished
                ),
            ],
            [
                "GPUs:".to_owned(),
                format!(
                    "{} of {} allocated ({})",
                    number(gpus.allocated),
                    gpus.total,
                    percent(gpus.allocated, gpus.total as f64)
                ),
            ],
            ["Nodes:".to_owned(), nodes.to_string()],
            ["Queues:".to_owned(), queues.to_string()],
            ["Services:".to_owned(), replicas.collect::<Vec<_>>().join(", ")],
            [
                "Leader:".to_owned(),
                leader.unwrap_or_else(|| "none, so nothing is being placed".to_owned()),
            ],
        ];
        let mirrored = kubernetes.into_iter().flat_map(|api::BridgeStatus { bridge, notes }| {
            let state = bridge.map_or(
                "no kube-bridge is the leader, so no pods are being bound".to_owned(),
                |name| format!("mirrored by {name}"),
            );
            std::iter::once(["Kubernetes:".to_owned(), state])
                .chain(notes.into_iter().map(|note| [String::new(), note]))
        });
        output::print(output::table(&[], rows.into_iter().chain(mirrored)))
    }
}
