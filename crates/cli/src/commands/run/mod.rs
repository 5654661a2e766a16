//! `berth run`.

mod follow;
mod manifests;

use std::process::ExitCode;

use berth_api::{self as api, Resource};
use berth_client::Client;
use berth_model::cards::WHOLE_MILLI;
use berth_model::limits;
use berth_model::quantity::Quantity;

use self::manifests::Submission;
use crate::connection::Connection;
use crate::kinds::{Target, singular};
use crate::{output, write};

/// Queue a command, show its output, and exit with its code
///
/// Ctrl-C is passed on to the command, and a second one deletes the pod. A plain process runs as
/// your token's account, in this same folder, which its node must have. It gets this shell's PATH and
/// no other variable, and has no standard input.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  berth run --gpus 0.5 -- python train.py
  berth run --gpus 2 --queue vision --image pytorch/pytorch -- nvidia-smi
  berth run --nodes 4 --gpus 8 -- torchrun --nproc-per-node 8 train.py
  berth run --detach --name sweep-1 --env WANDB_PROJECT -- ./sweep.sh")]
pub struct Run {
    /// Whole cards, or a fraction of one
    #[arg(long, value_name = "N", value_parser = parse_gpus)]
    gpus: Option<Gpus>,
    /// MiB of each card, which it then shares with others
    #[arg(long, value_name = "MIB")]
    gpu_memory: Option<String>,
    /// Cores, which it is also limited to
    #[arg(long, value_name = "N")]
    cpu: Option<String>,
    /// Give it those cores to itself, beside its cards
    #[arg(long, requires = "cpu")]
    cpu_bind: bool,
    /// Such as 16Gi, which it is also limited to
    #[arg(long, value_name = "SIZE")]
    memory: Option<String>,
    /// Devices of a plugin, such as acme.io/fpga=1
    #[arg(long = "resource", value_name = "NAME=N", value_parser = parse_pair)]
    resources: Vec<(String, String)>,
    /// A request to a resource plugin, such as 'licence-seats={"seats": 1}'
    #[arg(long = "plugin", value_name = "PLUGIN=JSON", value_parser = super::plugin_json)]
    plugins: Vec<(String, berth_bus::pb::Json)>,
    #[arg(short, long, value_name = "Q")]
    queue: Option<String>,
    /// Only on this node
    #[arg(long, value_name = "N")]
    node: Option<String>,
    /// Only on nodes with this label
    #[arg(short = 'l', long = "selector", value_name = "KEY=VALUE", value_parser = parse_pair)]
    selectors: Vec<(String, String)>,
    /// Run this many pods as a gang, each with the variables that torchrun reads. Several may land on one node
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=i64::from(limits::GANG_MEMBERS)))]
    nodes: u32,
    /// Run it in a Docker container
    #[arg(long, value_name = "I")]
    image: Option<String>,
    /// Put that container on its node's network, so that other machines reach its ports
    #[arg(long, requires = "image")]
    host_network: bool,
    /// A variable; without a value, this shell's
    #[arg(short, long = "env", value_name = "NAME[=VALUE]")]
    environment: Vec<String>,
    /// The folder to start in, which must exist
    #[arg(short, long, value_name = "DIR")]
    workdir: Option<String>,
    /// Expected run time, for backfill into reserved capacity. Not a time limit, but backfill that overruns can be evicted
    #[arg(long, value_name = "TIME")]
    duration: Option<String>,
    #[arg(long, value_name = "CLASS")]
    priority_class: Option<String>,
    /// [default: the command's, with a random ending]
    #[arg(long)]
    name: Option<String>,
    /// [default: the login's, or default]
    #[arg(short, long)]
    namespace: Option<String>,
    /// Print the pod's name once it is queued, and leave it
    #[arg(short, long)]
    detach: bool,
    #[arg(value_name = "CMD", required_unless_present = "image", trailing_var_arg = true)]
    command: Vec<String>,
    #[command(flatten)]
    connection: Connection,
}

#[derive(Clone, Copy)]
enum Gpus {
    Whole(i128),
    Milli(i128),
}

fn parse_gpus(text: &str) -> Result<Gpus, String> {
    let amount: Quantity = text.parse().map_err(|error| format!("it {error}"))?;
    match amount.millis() {
        _ if amount.is_whole() => Ok(Gpus::Whole(amount.units())),
        milli if milli < WHOLE_MILLI.into() && milli * 1000 == amount.micros() => {
            Ok(Gpus::Milli(milli))
        }
        _ => Err("give a whole number of cards, or a fraction of one in steps of 0.001".into()),
    }
}

fn parse_pair(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=')
        .map(|(key, value)| (key.to_owned(), value.to_owned()))
        .ok_or("it has no '='")
}

impl Run {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let client = self.connection.client()?;
        let submission = self.submission(client.namespace_or_default(&self.namespace))?;
        let submit = || {
            self.check_name_is_free(&client, &submission)?;
            write::send_objects(&client, api::APPLY, &submission.objects)
        };
        if !self.detach {
            return follow::follow(&client, &submission, submit);
        }
        submit()?;
        output::print(submission.pods.join("\n"))?;
        Ok(ExitCode::SUCCESS)
    }

    /// An apply would adopt an equal pod of the same name, and would change a gang that is running.
    fn check_name_is_free(&self, client: &Client, submission: &Submission) -> anyhow::Result<()> {
        let Some(given) = &self.name else { return Ok(()) };
        for (resource, name) in
            [(Resource::Pods, &submission.pods[0]), (Resource::QueueBindings, given)]
        {
            let existing =
                Target::of(resource).fetch(client, Some(&submission.namespace), Some(name))?;
            anyhow::ensure!(
                existing.is_empty(),
                "{} {name:?} already exists; delete it, or choose another --name",
                singular(resource)
            );
        }
        Ok(())
    }
}
