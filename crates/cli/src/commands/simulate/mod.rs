//! `berth simulate`.

mod experiments;
mod report;
mod what_if;

use std::mem::ManuallyDrop;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use berth_api::{self as api, LiveSnapshot};
use berth_dashboard::report::PolicyResult;
use berth_manifest::{Intake, ReadOptions, render};
use berth_model::HashSet;
use berth_model::object::Object;
use berth_model::shape::Shape;
use berth_model::snapshot::Snapshot;
use berth_planner::Policy;
use berth_simulator::{Durations, Experiment, Options, QueueTrial, Scenario, Workload, World};

use super::JsonOutput;
use crate::connection::Connection;
use crate::{input, output, usage_error};

#[derive(Clone, Copy, clap::ValueEnum)]
enum ProtocolName {
    /// Pods arrive, and none leaves, until demand is 130% of the GPUs
    Fill,
    /// Pods arrive, and random ones leave so that demand stays at 100%
    Drop,
    /// Pods arrive at random for 25 hours, run for an hour on average, and wait their turn
    Queue,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum DurationsName {
    Exact,
    /// One to three times too long
    Overstated,
    None,
}

fn parse_percent(text: &str) -> Result<f64, &'static str> {
    text.trim_end_matches('%')
        .parse()
        .ok()
        .filter(|percent| (0.0..=100.0).contains(percent))
        .ok_or("write a number from 0 to 100")
}

/// Run the same rules, queues and placement in virtual time, with no servers
///
/// A pod arrives at its annotation berth.dev/submit-at, and succeeds after berth.dev/duration.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  berth simulate -f examples/lab.yaml
  berth simulate -f examples/lab.yaml --until 90s -o json
  berth simulate -f nodes.csv -f pods.csv --replay
  berth simulate -f nodes.yaml -f queues.yaml -f philly_jobs.csv.gz --replay
  berth simulate -f nodes.csv -f pods.csv --policy room,spread --html report.html
  berth simulate -f nodes.csv -f pods.csv --protocol fill --policy room,fgd --seeds 10
  berth simulate -f nodes.csv -f pods.csv --protocol queue --hold-percent 0,2
  berth simulate --live -f more-nodes.yaml     What would these change in the running cluster?")]
pub struct Simulate {
    /// YAML, JSON or a trace's CSV, gzipped or not; a folder of them; or - for standard input
    #[arg(short = 'f', long = "filename", value_name = "FILE", required_unless_present = "live")]
    files: Vec<PathBuf>,
    /// Start from the running cluster, and compare its future with and without the files
    #[arg(long, conflicts_with = "protocol")]
    live: bool,
    /// Stop after what happens at this time, such as 90s [default: when nothing more can happen]
    #[arg(long, value_name = "TIME", value_parser = berth_manifest::parse_duration, conflicts_with = "protocol")]
    until: Option<Duration>,
    /// Run a trace's jobs at their own times, and for as long as they took
    #[arg(long, conflicts_with = "protocol")]
    replay: bool,
    /// room, best-fit, spread or fgd; with --protocol or --html, several [default: room; for fill and drop, all]
    #[arg(long, value_name = "POLICY", value_delimiter = ',')]
    policy: Vec<Policy>,
    /// Compare policies on pods drawn from the input, in place of running it as written
    #[arg(long)]
    protocol: Option<ProtocolName>,
    /// How much of the cluster may be reserved for groups that have waited long; for the queue protocol, several [default: 2]
    #[arg(long = "hold-percent", value_name = "PERCENT", value_delimiter = ',', value_parser = parse_percent)]
    reservation_percent: Vec<f64>,
    /// For the queue protocol, the share of the GPUs that the arriving pods would keep busy [default: 95]
    #[arg(long, value_name = "PERCENT", requires = "protocol", value_parser = parse_percent)]
    load: Option<f64>,
    /// For the queue protocol, what pods say of how long they will run [default: exact]
    #[arg(long, requires = "protocol")]
    durations: Option<DurationsName>,
    /// How many seeds a protocol is averaged over [default: 10]
    #[arg(long, value_name = "N", requires = "protocol", value_parser = clap::value_parser!(u64).range(1..=1000))]
    seeds: Option<u64>,
    /// For the drop protocol, let shares of a card be moved
    #[arg(long, requires = "protocol")]
    moves: bool,
    /// Top-level queues take turns by what they have borrowed, halved every such period
    #[arg(long, value_name = "TIME", value_parser = berth_manifest::parse_duration, conflicts_with = "protocol")]
    usage_half_life: Option<Duration>,
    /// In place of the report, how far off the start estimates are, for one in N of the pods that wait
    #[arg(long, value_name = "N", conflicts_with_all = ["protocol", "live", "html", "until"])]
    check_estimates: Option<NonZeroUsize>,
    /// Also write a report with pictures, which compares the policies that are given
    #[arg(long, value_name = "FILE", conflicts_with_all = ["protocol", "live"])]
    html: Option<PathBuf>,
    /// The List of all pods as they stand at the end, or the figures of --live or a protocol
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<JsonOutput>,
    #[command(flatten)]
    kinds: input::WorkloadKindsFile,
    #[command(flatten)]
    connection: Connection,
}

impl Simulate {
    pub fn run(self) -> anyhow::Result<()> {
        let is_queue = matches!(self.protocol, Some(ProtocolName::Queue));
        if self.protocol.is_none() && self.html.is_none() && self.policy.len() > 1 {
            return Err(usage_error(
                "several policies can be compared only with --protocol or --html",
            ));
        }
        if !is_queue
            && (self.reservation_percent.len() > 1
                || self.load.is_some()
                || self.durations.is_some())
        {
            return Err(usage_error(
                "--load, --durations and several --hold-percent are for --protocol queue",
            ));
        }
        if self.moves && !matches!(self.protocol, Some(ProtocolName::Drop)) {
            return Err(usage_error("--moves is for --protocol drop"));
        }
        if self.usage_half_life.is_some_and(|half_life| half_life < Duration::from_secs(1)) {
            return Err(usage_error("--usage-half-life is under a second"));
        }
        if self.live {
            return self.what_if();
        }
        // The process is about to end, and freeing a large simulation pod by pod takes seconds.
        let scenario = ManuallyDrop::new(self.scenario(Snapshot::default())?);
        let options = self.options(Options { default_grace: Duration::ZERO, ..Options::default() });
        if let Some(name) = self.protocol {
            return self.run_protocol(name, &Workload::of(&scenario)?, options);
        }

        if let Some(stride) = self.check_estimates {
            let errors = berth_simulator::estimate_errors(&scenario, options, stride.get());
            return match self.output {
                Some(JsonOutput::Json) => output::print_json(&errors),
                None => output::print(report::estimate_errors(&errors)),
            };
        }
        let simulate = |policy| {
            let bar = output::progress("simulating", scenario.pods());
            World::new(&scenario, Options { policy, ..options })
                .run(self.until, |pods| bar.set_position(pods))
        };
        let world = ManuallyDrop::new(simulate(options.policy));
        if let Some(file) = &self.html {
            let run = |policy: Policy, world: &World| PolicyResult {
                policy: policy.name(),
                report: world.report(),
                cluster: world.cluster_view(),
            };
            let others = self.policy.iter().skip(1).map(|policy| run(*policy, &simulate(*policy)));
            let page = berth_dashboard::report::page(
                [run(options.policy, &world)].into_iter().chain(others).collect(),
            );
            std::fs::write(file, page).with_context(|| format!("writing {}", file.display()))?;
        }
        match self.output {
            Some(JsonOutput::Json) => {
                output::print_json_list(world.records().map(|record| render::pod(&record)))
            }
            None => output::print(report::text(&world.report(), options.policy)),
        }
    }

    fn options(&self, defaults: Options) -> Options {
        Options {
            policy: self.policy.first().copied().unwrap_or(defaults.policy),
            reservation_percent: self
                .reservation_percent
                .first()
                .copied()
                .unwrap_or(defaults.reservation_percent),
            ..defaults
        }
    }

    fn run_protocol(
        &self,
        name: ProtocolName,
        workload: &Workload,
        options: Options,
    ) -> anyhow::Result<()> {
        let seeds = self.seeds.unwrap_or(10);
        let as_json = self.output.is_some();
        let policies = if self.policy.is_empty() { &Policy::ALL[..] } else { &self.policy };
        match name {
            ProtocolName::Fill => {
                experiments::compare(workload, Experiment::Fill, false, policies, seeds, as_json)
            }
            ProtocolName::Drop => experiments::compare(
                workload,
                Experiment::SteadyState,
                self.moves,
                policies,
                seeds,
                as_json,
            ),
            ProtocolName::Queue => {
                let durations = match self.durations.unwrap_or(DurationsName::Exact) {
                    DurationsName::Exact => Durations::Exact,
                    DurationsName::Overstated => Durations::Overstated,
                    DurationsName::None => Durations::None,
                };
                let load = self.load.unwrap_or(95.0) / 100.0;
                let mut trials = Vec::new();
                for &policy in if self.policy.is_empty() { &[Policy::Room] } else { policies } {
                    let bounds = self.reservation_percent.iter().copied().skip(1);
                    for reservation_percent in
                        [options.reservation_percent].into_iter().chain(bounds)
                    {
                        trials.push(QueueTrial {
                            options: Options { policy, reservation_percent, ..options },
                            load,
                            durations,
                            seed: 0,
                        });
                    }
                }
                experiments::compare_queueing(workload, &trials, seeds, as_json)
            }
        }
    }

    fn what_if(&self) -> anyhow::Result<()> {
        let live: LiveSnapshot = self.connection.client()?.get(api::SNAPSHOT)?;
        let this_version = env!("CARGO_PKG_VERSION");
        ensure!(
            live.version == this_version,
            "--live needs the cluster's own version of berth, {}, and this is {this_version}",
            live.version
        );
        let policy = live.policy.parse().map_err(|error: String| anyhow!(error))?;
        let options = self.options(Options {
            policy,
            reservation_percent: live.reservation_percent,
            moves_per_hour: live.moves_per_hour,
            ..Options::default()
        });
        let scenarios = [Scenario::on(live.state.clone(), Vec::new())?, self.scenario(live.state)?];
        what_if::compare(scenarios, options, self.until, self.output.is_some())
    }

    fn scenario(&self, mut start: Snapshot) -> anyhow::Result<Scenario> {
        start.usage_half_life = self.usage_half_life.or(start.usage_half_life);
        if self.files.is_empty() {
            return Ok(Scenario::on(start, Vec::new())?);
        }
        let documents = input::read_for(
            &start,
            &self.files,
            ReadOptions { replay: self.replay, ..ReadOptions::default() },
        )?;
        let mut documents = self.kinds.expand(documents)?;
        let mut intake = Intake::default();
        let bar = output::progress("checking", documents.len() as u64);
        for document in &documents {
            intake.prescan(&document.json);
        }
        let admitted = bar.wrap_iter(documents.iter_mut()).filter_map(|document| {
            intake.admit(std::mem::take(&mut document.json).as_bytes()).transpose()
        });
        let mut shapes = HashSet::default();
        let admitted = admitted.map(|object| Ok(with_shared_shape(object?, &mut shapes)));
        let admitted = admitted.collect::<Result<Vec<_>, _>>();
        let scenario = admitted.and_then(|objects| {
            Scenario::on(start, objects.into_iter().chain(intake.implied_bindings()).collect())
        });
        drop(bar);
        let mut scenario =
            scenario.map_err(|refusal| anyhow!(input::locate(&documents, &refusal)))?;
        scenario.warnings.append(&mut intake.warnings);
        scenario.warnings.sort_by_key(|warning| warning.index);
        input::warn(&documents, &scenario.warnings);
        Ok(scenario)
    }
}

/// A shape is most of a pod's memory, and a trace has many pods of few shapes.
fn with_shared_shape(mut object: Object, shapes: &mut HashSet<Arc<Shape>>) -> Object {
    if let Some(pod) = object.pod_mut() {
        if let Some(shared) = shapes.get(&pod.shape) {
            pod.shape = shared.clone();
        } else {
            shapes.insert(pod.shape.clone());
        }
    }
    object
}
