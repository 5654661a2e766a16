//! `berth apply`.

use std::path::PathBuf;

use berth_api::{self as api, Forecast, PodStart, Victim};
use berth_manifest::ReadOptions;
use berth_model::reason::counted;

use crate::columns::cards;
use crate::connection::Connection;
use crate::{input, output, write};

/// The most rows in each of a dry run's tables.
const ROWS_MAX: usize = 100;

/// Create or update objects, all of them or none
#[derive(clap::Args)]
#[command(after_help = "Examples:
  berth apply -f examples/lab.yaml
  berth apply -f job.yaml --dry-run
  berth apply -f nodes.csv -f pods.csv
  kubectl get nodes -o yaml | berth apply -f -")]
pub struct Apply {
    /// YAML, JSON or openb CSV; a folder of them; or - for standard input
    #[arg(short = 'f', long = "filename", value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
    /// The namespace of the objects that name none [default: the login's, or default]
    #[arg(short, long)]
    namespace: Option<String>,
    /// Change nothing; say where the new pods would go, and whom they would evict
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    kinds: input::WorkloadKindsFile,
    #[command(flatten)]
    connection: Connection,
}

impl Apply {
    pub fn run(self) -> anyhow::Result<()> {
        let mut documents = input::read(&self.files, ReadOptions::default())?;
        let client = self.connection.client()?;
        input::set_namespace(
            &mut documents,
            self.namespace.as_deref(),
            client.default_namespace(),
        )?;
        if self.dry_run {
            documents = self.kinds.expand(documents)?;
        }
        let path = format!("{}{}", api::APPLY, if self.dry_run { "?dryRun=true" } else { "" });
        let response = write::send(&client, &path, &documents)?;
        write::print_results(&documents, &response)?;
        match (&response.forecast, &response.trace_id) {
            (Some(forecast), _) => output::print(forecast_text(forecast)),
            (None, Some(id)) => output::print(format_args!("trace id: {id}")),
            (None, None) => Ok(()),
        }
    }
}

fn forecast_text(Forecast { pods, victims }: &Forecast) -> String {
    let when = |seconds: f64| {
        if seconds == 0.0 {
            "now".to_owned()
        } else {
            format!("in {}", output::span(seconds.ceil()))
        }
    };
    let or_none = |text: &Option<String>| text.clone().unwrap_or_else(|| "<none>".to_owned());
    let section = |header: &[&str], rows: Vec<Vec<String>>| {
        let more = rows.len().saturating_sub(ROWS_MAX);
        let table = output::table(header, rows.into_iter().take(ROWS_MAX));
        if more > 0 { format!("\n{table}\nand {more} more\n") } else { format!("\n{table}\n") }
    };
    let mut text = String::new();
    if !pods.is_empty() {
        let row = |start: &PodStart| {
            let starts = start.in_seconds.map_or("<unknown>".to_owned(), when);
            vec![
                start.pod.clone(),
                start.queue.clone(),
                starts,
                or_none(&start.node),
                cards(&start.devices),
                or_none(&start.message),
            ]
        };
        text += &section(
            &["POD", "QUEUE", "STARTS", "NODE", "DEVICES", "WAITS-BECAUSE"],
            pods.iter().map(row).collect(),
        );
    }
    if !victims.is_empty() {
        let row = |victim: &Victim| {
            let pod = victim.pod.clone().unwrap_or_else(|| "<hidden>".to_owned());
            vec![
                pod,
                victim.queue.clone(),
                when(victim.in_seconds),
                victim.node.clone(),
                victim.message.clone(),
            ]
        };
        text += &section(
            &["VICTIM", "QUEUE", "EVICTED", "NODE", "BECAUSE"],
            victims.iter().map(row).collect(),
        );
    }
    let at_once = pods.iter().filter(|start| start.in_seconds == Some(0.0)).count();
    let pods = counted(pods.len(), "new pod");
    let victims = counted(victims.len(), "pod");
    format!(
        "{text}\nOf {pods}, {at_once} would start at once; {victims} would be evicted. Nothing was changed."
    )
}
