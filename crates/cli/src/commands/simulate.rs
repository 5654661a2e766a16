//! `berth simulate`.

use std::path::PathBuf;

use anyhow::anyhow;
use berth_manifest::{Intake, ReadOptions, render};
use berth_planner::Policy;
use berth_simulator::{Protocol, Scenario, Workload, World};

use super::{JsonOutput, protocols, report};
use crate::{input, output, wrong_call};

#[derive(Clone, Copy, clap::ValueEnum)]
enum ProtocolName {
    /// Pods arrive, and none leaves, until demand is 130% of the GPUs
    Fill,
    /// Pods arrive, and random ones leave so that demand stays at 100%
    Drop,
}

/// Run the same rules, queues and placement in virtual time, with no servers
///
/// A pod arrives at its annotation berth.dev/submit-at, and succeeds after berth.dev/duration.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  berth simulate -f examples/lab.yaml
  berth simulate -f examples/lab.yaml --until 90s -o json
  berth simulate -f nodes.csv -f pods.csv --replay
  berth simulate -f nodes.csv -f pods.csv --protocol fill --policy room,fgd --seeds 10")]
pub struct Simulate {
    /// YAML, JSON or openb CSV; a folder of them; or - for standard input
    #[arg(short = 'f', long = "filename", value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
    /// Stop after what happens at this time, such as 90s [default: when nothing more can happen]
    #[arg(long, value_name = "TIME", value_parser = berth_manifest::parse_duration, conflicts_with = "protocol")]
    until: Option<u64>,
    /// Use a trace's creation and deletion times
    #[arg(long, conflicts_with = "protocol")]
    replay: bool,
    /// room, best-fit, spread or fgd; with --protocol, several [default: room; with --protocol, all]
    #[arg(long, value_name = "POLICY", value_delimiter = ',')]
    policy: Vec<Policy>,
    /// Compare policies on pods drawn from the input, in place of running it as written
    #[arg(long)]
    protocol: Option<ProtocolName>,
    /// How many seeds a protocol is averaged over [default: 10]
    #[arg(long, value_name = "N", requires = "protocol", value_parser = clap::value_parser!(u64).range(1..=1000))]
    seeds: Option<u64>,
    /// The List of all pods as they stand at the end, or a protocol's figures
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<JsonOutput>,
}

impl Simulate {
    pub fn run(self) -> anyhow::Result<()> {
        if self.protocol.is_none() && self.policy.len() > 1 {
            return Err(wrong_call("several policies can be compared only with --protocol"));
        }
        let scenario = self.scenario()?;
        if let Some(name) = self.protocol {
            let protocol = match name {
                ProtocolName::Fill => Protocol::Fill,
                ProtocolName::Drop => Protocol::Drop,
            };
            let policies = if self.policy.is_empty() { &Policy::ALL[..] } else { &self.policy };
            return protocols::compare(
                &Workload::of(&scenario)?,
                protocol,
                policies,
                self.seeds.unwrap_or(10),
                self.output.is_some(),
            );
        }

        let bar = output::progress("simulating", scenario.pods());
        let policy = self.policy.first().copied().unwrap_or_default();
        let world = World::run(&scenario, policy, self.until, |pods| bar.set_position(pods));
        drop(bar);
        match self.output {
            Some(JsonOutput::Json) => {
                output::print_json_list(world.records().map(|record| render::pod(&record)))
            }
            None => output::print(report::text(&world.report(), policy)),
        }
    }

    fn scenario(&self) -> anyhow::Result<Scenario> {
        let mut documents = input::read(&self.files, ReadOptions { replay: self.replay })?;
        let (mut intake, bar) =
            (Intake::default(), output::progress("checking", documents.len() as u64));
        let admitted = bar.wrap_iter(documents.iter_mut()).filter_map(|document| {
            intake.admit(std::mem::take(&mut document.json).as_bytes()).transpose()
        });
        let scenario = admitted.collect::<Result<_, _>>().and_then(Scenario::new);
        drop(bar);
        let mut scenario =
            scenario.map_err(|refusal| anyhow!(input::locate(&documents, &refusal)))?;
        scenario.warnings.append(&mut intake.warnings);
        scenario.warnings.sort_by_key(|warning| warning.index);
        input::warn(&documents, &scenario.warnings);
        Ok(scenario)
    }
}
