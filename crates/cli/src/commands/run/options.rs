//! The flags that `run`, `shell` and `notebook` share, and the request that they make.

use anyhow::Context;
use berth_api::{Gpus, RunRequest};
use berth_client::Client;
use berth_model::{limits, names};

use super::environment::EnvironmentOptions;
use super::upload;
use crate::commands::plugin_json;
use crate::job::{Job, Scope, bare_name};
use crate::output;

#[derive(clap::Args)]
pub struct RunOptions {
    /// [default: the command's, with a random ending]
    #[arg(long)]
    pub name: Option<String>,
    /// A label, by which `jobs`, `cancel` and `usage` can pick it
    #[arg(long = "label", value_name = "KEY=VALUE", value_parser = parse_pair)]
    labels: Vec<(String, String)>,
    #[arg(short, long, value_name = "Q")]
    queue: Option<String>,
    #[arg(long, value_name = "CLASS")]
    priority_class: Option<String>,
    /// Run it in a Docker container
    #[arg(long, value_name = "I")]
    image: Option<String>,
    /// A secret with the password of that image's registry
    #[arg(long = "pull-secret", value_name = "NAME", requires = "image")]
    pull_secrets: Vec<String>,
    /// Put that container on its node's network, so that other machines reach its ports
    #[arg(long, requires = "image")]
    host_network: bool,
    /// The folder to start in, which must exist
    #[arg(short, long, value_name = "DIR")]
    workdir: Option<String>,
    /// Start in a copy of this folder, less what git ignores
    #[arg(long, conflicts_with = "workdir")]
    upload: bool,
    /// Add its output to this file too, on the node. %j is its name, and %a its index or rank
    #[arg(short, long, value_name = "PATH")]
    output: Option<String>,
    #[command(flatten)]
    pub scope: Scope,
    #[command(flatten)]
    resources: Resources,
    #[command(flatten)]
    environment: EnvironmentOptions,
    #[command(flatten)]
    batch: Batch,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Resources")]
struct Resources {
    /// Whole cards, or a fraction of one
    #[arg(long, value_name = "N", value_parser = |text: &str| text.parse::<Gpus>().map(|_| text.to_owned()))]
    gpus: Option<String>,
    /// MiB of each card, which it then shares with others
    #[arg(long, value_name = "MIB")]
    gpu_memory: Option<String>,
    /// Only cards of this model, such as H100
    #[arg(long = "model", value_name = "MODEL", value_delimiter = ',')]
    models: Vec<String>,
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
    #[arg(long = "plugin", value_name = "PLUGIN=JSON", value_parser = plugin_json)]
    plugins: Vec<(String, berth_bus::pb::Json)>,
    /// Only on this node
    #[arg(long, value_name = "N")]
    node: Option<String>,
    /// Only on nodes with this label
    #[arg(short = 'l', long = "selector", value_name = "KEY=VALUE", value_parser = parse_pair)]
    selectors: Vec<(String, String)>,
    /// Run this many pods as a gang, each with the variables that torchrun reads, and on its own node if there are enough
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=i64::from(limits::GANG_MEMBERS)))]
    nodes: u32,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Time and order")]
struct Batch {
    /// Stop it after it has run this long, such as 2h. It also serves as --duration
    #[arg(long, value_name = "TIME")]
    time: Option<String>,
    /// Expected run time, for backfill into reserved capacity. Not a time limit, but backfill that overruns can be evicted
    #[arg(long, value_name = "TIME")]
    duration: Option<String>,
    /// Send this signal so many seconds before its time is up, and first when it is evicted, such as USR1@60
    #[arg(long, value_name = "SIGNAL[@SECONDS]")]
    signal: Option<String>,
    /// How long it has between SIGTERM and SIGKILL [default: 30s]
    #[arg(long, value_name = "TIME")]
    grace: Option<String>,
    /// Queue it again when its time is up, as after an eviction
    #[arg(long)]
    requeue: bool,
    /// Let it fail when it is evicted
    #[arg(long, conflicts_with = "requeue")]
    no_requeue: bool,
    /// Run it again after a failure, up to N times, with growing pauses
    #[arg(long, value_name = "N")]
    retries: Option<u32>,
    /// Run a pod for each index, which it finds in JOB_COMPLETION_INDEX. 0-29%4 runs four at a time
    #[arg(long, value_name = "INDEXES[%N]")]
    array: Option<String>,
    /// Wait until that job has succeeded
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    after: Vec<String>,
    /// Wait until that job has ended in any way
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    after_any: Vec<String>,
    /// Run in this reservation, and wait for its start
    #[arg(long, value_name = "NAME")]
    reservation: Option<String>,
    /// It can bear a restart, so it may be moved to make room for others
    #[arg(long, conflicts_with = "no_requeue")]
    movable: bool,
    /// Wait for `berth release`
    #[arg(long)]
    hold: bool,
}

pub fn parse_pair(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=')
        .map(|(key, value)| (key.to_owned(), value.to_owned()))
        .ok_or("it has no '='")
}

fn current_dir() -> anyhow::Result<String> {
    let dir = std::env::current_dir().context("finding this folder; pass --workdir")?;
    let name = dir.to_str().map(str::to_owned);
    name.with_context(|| format!("the name of {} is not UTF-8; pass --workdir", dir.display()))
}

impl RunOptions {
    /// Stores the upload, if there is one.
    pub fn request(self, command: Vec<String>) -> anyhow::Result<(Client, RunRequest)> {
        let Self { resources, batch, .. } = self;
        let starts_here = self.image.is_none() && self.workdir.is_none() && !self.upload;
        let bare_names =
            |names: Vec<String>| names.iter().map(|name| bare_name(name).to_owned()).collect();
        let mut request = RunRequest {
            command,
            name: self.name,
            labels: self.labels.into_iter().collect(),
            queue: self.queue,
            priority_class: self.priority_class,
            image: self.image,
            pull_secrets: self.pull_secrets,
            host_network: self.host_network,
            workdir: self.workdir,
            submit_dir: if starts_here { Some(current_dir()?) } else { current_dir().ok() },
            output: self.output,
            gpus: resources.gpus,
            gpu_memory: resources.gpu_memory,
            models: resources.models,
            cpu: resources.cpu,
            cpu_bind: resources.cpu_bind,
            memory: resources.memory,
            resources: resources.resources.into_iter().collect(),
            plugins: resources.plugins.into_iter().map(|(name, json)| (name, json.text)).collect(),
            node: resources.node,
            selector: resources.selectors.into_iter().collect(),
            nodes: Some(resources.nodes),
            time: batch.time,
            duration: batch.duration,
            signal: batch.signal,
            grace: batch.grace,
            requeue: (batch.requeue || batch.no_requeue).then_some(batch.requeue),
            retries: batch.retries,
            array: batch.array,
            after: bare_names(batch.after),
            after_any: bare_names(batch.after_any),
            hold: batch.hold,
            ..RunRequest::default()
        };
        request
            .labels
            .extend(batch.reservation.map(|name| (names::RESERVATION_LABEL.to_owned(), name)));
        request
            .labels
            .extend(batch.movable.then(|| (names::MOVABLE_LABEL.to_owned(), true.to_string())));
        self.environment.add_to(&mut request)?;
        let client = self.scope.connection.client()?;
        request.namespace = self.scope.namespace.or(client.known_namespace().map(str::to_owned));
        if self.upload {
            let archive = upload::archive(&std::env::current_dir()?).context("--upload")?;
            request.upload = Some(client.store_attachment(&archive)?);
        }
        Ok((client, request))
    }
}

/// Gives the job, and its pods by rank. An array has none yet.
pub fn submit(client: &Client, request: &RunRequest) -> anyhow::Result<(Job, Vec<String>)> {
    let response = client.submit(request)?;
    // A gang's members all get the same warnings.
    let mut warnings: Vec<String> =
        response.warnings.iter().map(|warning| warning.error.to_string()).collect();
    warnings.sort();
    warnings.dedup();
    for warning in warnings {
        output::note(format_args!("warning: {warning}"));
    }
    Ok((Job::new(client, &response.namespace, &response.name)?, response.pods))
}
