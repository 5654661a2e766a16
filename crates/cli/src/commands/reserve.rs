//! `berth reserve`.

use std::time::SystemTime;

use anyhow::{bail, ensure};
use berth_api::{self as api, Resource};
use berth_client::{Client, WriteError};
use berth_model::calendar::offered_start;
use berth_model::names;
use serde_json::{Map, Value, json};

use super::run::parse_pair;
use crate::connection::Connection;
use crate::kinds::Target;
use crate::{output, write};

/// Book room for a future window, or close nodes for maintenance
///
/// The room is lent to preemptible pods until it is needed. `berth get reservations` lists them,
/// and `berth delete reservation NAME` ends one.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  berth reserve deadline --queue vision --count 4 --gpus 8 --duration 48h
  berth reserve course --queue lab --count 30 --gpus 1 --start 2027-01-11T09:00:00Z --duration 3h
  berth reserve new-driver --maintenance --node gpu-1,gpu-2 --start 12h --duration 1h
  berth run --queue vision --reservation deadline --gpus 8 -- ./train.sh")]
pub struct Reserve {
    name: String,
    /// Who may use it, and who is charged
    #[arg(short, long, value_name = "Q", required_unless_present = "maintenance")]
    queue: Option<String>,
    /// A time with its zone, or how long from now [default: the earliest that can be kept]
    #[arg(long, value_name = "TIME")]
    start: Option<String>,
    #[arg(long, value_name = "TIME")]
    duration: String,
    /// How many members it has, each on one node [default: 1, or as many as --node]
    #[arg(long, value_name = "N")]
    count: Option<u32>,
    /// For each member
    #[arg(long, value_name = "N", required_unless_present_any = ["maintenance", "cpu", "memory", "resources"])]
    gpus: Option<String>,
    /// Only cards of this model, as `berth get nodes` names it
    #[arg(long, requires = "gpus")]
    model: Option<String>,
    #[arg(long, value_name = "N")]
    cpu: Option<String>,
    #[arg(long, value_name = "SIZE")]
    memory: Option<String>,
    #[arg(long = "resource", value_name = "NAME=N", value_parser = parse_pair)]
    resources: Vec<(String, String)>,
    /// Only on these nodes
    #[arg(long = "node", value_name = "NODE", value_delimiter = ',')]
    nodes: Vec<String>,
    /// Only on nodes with this label
    #[arg(short = 'l', long = "selector", value_name = "KEY=VALUE", value_parser = parse_pair)]
    selectors: Vec<(String, String)>,
    /// Nobody may use the nodes
    #[arg(long, requires = "nodes")]
    maintenance: bool,
    /// Say when it could start, and book nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    connection: Connection,
}

fn object_of(pairs: impl IntoIterator<Item = (String, String)>) -> Option<Value> {
    let map: Map<_, _> = pairs.into_iter().map(|(key, value)| (key, value.into())).collect();
    (!map.is_empty()).then(|| map.into())
}

impl Reserve {
    fn manifest(&self, start: &str) -> Value {
        let amounts =
            [(names::GPU, &self.gpus), (names::CPU, &self.cpu), (names::MEMORY, &self.memory)];
        let amounts = amounts
            .into_iter()
            .filter_map(|(name, amount)| Some((name.to_owned(), amount.clone()?)));
        let model = self.model.clone().map(|model| (names::GPU_PRODUCT_LABEL.to_owned(), model));
        let fields = [
            ("queue", self.queue.clone().map(Value::from)),
            ("start", Some(start.into())),
            ("duration", Some(self.duration.clone().into())),
            ("count", self.count.map(Value::from)),
            ("resources", object_of(amounts.chain(self.resources.clone()))),
            ("nodeSelector", object_of(self.selectors.iter().cloned().chain(model))),
            ("nodes", (!self.nodes.is_empty()).then(|| self.nodes.clone().into())),
            ("maintenance", self.maintenance.then_some(true.into())),
        ];
        let spec: Map<_, _> =
            fields.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?))).collect();
        json!({"apiVersion": names::API_VERSION, "kind": "Reservation", "metadata": {"name": self.name}, "spec": spec})
    }

    /// The start that the gateway offers, if it cannot keep `start`.
    fn later_start(&self, client: &Client, start: &str) -> anyhow::Result<Option<String>> {
        let path = format!("{}?dryRun=true", api::APPLY);
        match client.write(&path, &[&self.manifest(start).to_string()], &|_| {}) {
            Ok(_) => Ok(None),
            Err(WriteError::Refused(refusal)) => match offered_start(&refusal.error.cause) {
                Some(offered) => Ok(Some(offered.to_owned())),
                None => bail!(refusal),
            },
            Err(WriteError::Other(error)) => Err(error),
        }
    }

    pub fn run(self) -> anyhow::Result<()> {
        let name = &self.name;
        berth_manifest::check_name("the name", name)?;
        let client = self.connection.client()?;
        let existing = Target::of(Resource::Reservations).fetch(&client, None, Some(name))?;
        ensure!(
            existing.is_empty(),
            "reservation {name:?} exists; delete it first, or change it with `berth apply`"
        );

        let asked = self.start.as_deref().unwrap_or("0s");
        let mut start = match berth_manifest::parse_duration(asked) {
            Ok(delay) => humantime::format_rfc3339_seconds(SystemTime::now() + delay).to_string(),
            Err(_) => asked.to_owned(),
        };
        if let Some(offered) = self.later_start(&client, &start)? {
            ensure!(
                self.start.is_none(),
                "the room is not free from {start}; the earliest start after that is --start {offered}"
            );
            start = offered;
        }
        if self.dry_run {
            return output::print(format_args!(
                "reservation/{name} could start at {start} (dry run)"
            ));
        }
        write::send_objects(&client, api::APPLY, &[self.manifest(&start)])?;
        output::print(format_args!("reservation/{name} starts at {start}"))
    }
}
