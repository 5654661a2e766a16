//! `berth jobs`.

use berth_api::{JobList, JobSummary};
use berth_client::Client;
use berth_model::labels::LabelFilter;
use berth_model::workload::{WorkloadKind, WorkloadState};

use crate::connection::Connection;
use crate::output::{self, number, span};

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Format {
    Json,
    Wide,
    Name,
}

#[derive(clap::Args)]
pub struct JobFilter {
    /// Only jobs that are pending, held, running, succeeded, failed or cancelled
    #[arg(long = "state", value_name = "STATE", value_delimiter = ',')]
    pub states: Vec<WorkloadState>,
    /// Only jobs with these labels, such as sweep=lr,stage!=test
    #[arg(short = 'l', long, value_name = "LABELS", value_parser = |text: &str| text.parse::<LabelFilter>().map(|_| text.to_owned()))]
    pub selector: Option<String>,
    /// Those of this token, in place of yours
    #[arg(long, value_name = "NAME")]
    pub owner: Option<String>,
}

impl JobFilter {
    pub fn list(
        &self,
        client: &Client,
        namespace: Option<&str>,
        everyone: bool,
        limit: Option<u32>,
    ) -> anyhow::Result<JobList> {
        let states = self.states.iter().map(ToString::to_string).collect::<Vec<_>>().join(",");
        let limit = limit.map(|limit| limit.to_string());
        let query = [
            ("namespace", namespace),
            ("owner", self.owner.as_deref()),
            ("mine", (self.owner.is_none() && !everyone).then_some("true")),
            ("state", Some(states.as_str()).filter(|states| !states.is_empty())),
            ("selector", self.selector.as_deref()),
            ("limit", limit.as_deref()),
        ];
        client
            .jobs(&Vec::from_iter(query.into_iter().filter_map(|(key, value)| Some((key, value?)))))
    }
}

/// List your jobs, oldest first: one line for each array, gang or lone pod
#[derive(clap::Args)]
#[command(after_help = "Examples:
  berth jobs
  berth jobs --state pending,running --everyone
  berth jobs -l sweep=lr -o json")]
pub struct Jobs {
    #[command(flatten)]
    filter: JobFilter,
    /// Whoever submitted them
    #[arg(long, conflicts_with = "owner")]
    everyone: bool,
    /// Only the newest N
    #[arg(long, value_name = "N")]
    limit: Option<u32>,
    /// [default: all that the token may see]
    #[arg(short, long)]
    namespace: Option<String>,
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Format>,
    #[command(flatten)]
    connection: Connection,
}

type Column = (&'static str, fn(&JobSummary) -> String);

pub fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or("-".to_owned(), |value| value.to_string())
}

/// Such as `4 running, 12 succeeded of 30`.
pub fn pods_in_words(job: &JobSummary) -> String {
    let counts = job.pod_counts;
    let all =
        [(counts.running, "running"), (counts.succeeded, "succeeded"), (counts.failed, "failed")];
    let parts: Vec<_> = all
        .iter()
        .filter(|(count, _)| *count > 0)
        .map(|(count, word)| format!("{count} {word}"))
        .collect();
    if job.kind == WorkloadKind::Pod || parts.is_empty() {
        return counts.total.to_string();
    }
    format!("{} of {}", parts.join(", "), counts.total)
}

const FIRST: [Column; 2] =
    [("NUMBER", |job| job.number.to_string()), ("NAME", |job| job.name.clone())];
const NAMESPACE: Column = ("NAMESPACE", |job| job.namespace.clone());
const OWNER: Column = ("OWNER", |job| or_dash(job.owner.as_ref()));
const USUAL: [Column; 7] = [
    ("STATE", |job| job.state.to_string()),
    ("QUEUE", |job| job.queue.clone()),
    ("GPUS", |job| number(job.gpus)),
    ("PODS", pods_in_words),
    ("TIME", |job| or_dash(job.run_seconds.map(|seconds| span(seconds.round())))),
    ("EXIT", |job| or_dash(job.exit_code)),
    ("REASON", |job| or_dash(job.reason.as_ref())),
];
const WIDE: [Column; 3] = [
    ("NODE", |job| or_dash(job.node.as_ref())),
    ("SUBMITTED", |job| job.submitted_at.clone()),
    ("MESSAGE", |job| or_dash(job.message.as_ref())),
];

impl Jobs {
    pub fn run(self) -> anyhow::Result<()> {
        let list = self.filter.list(
            &self.connection.client()?,
            self.namespace.as_deref(),
            self.everyone,
            self.limit,
        )?;
        if list.truncated && self.limit.is_none() {
            output::note(format_args!("Only the newest {} jobs are listed.", list.items.len()));
        }
        match self.output {
            Some(Format::Json) => output::print_json(&list),
            Some(Format::Name) => output::print_lines(list.items.iter().map(|job| &job.name)),
            _ if list.items.is_empty() => {
                output::note(if self.everyone {
                    "No jobs found."
                } else {
                    "No jobs found (--everyone lists those of others too)."
                });
                Ok(())
            }
            _ => output::print(self.table(&list.items)),
        }
    }

    fn table(&self, jobs: &[JobSummary]) -> String {
        let is_wide = self.output == Some(Format::Wide);
        let has_several_namespaces = jobs.iter().any(|job| job.namespace != jobs[0].namespace);
        let mut columns = FIRST.to_vec();
        columns.extend((is_wide || has_several_namespaces).then_some(NAMESPACE));
        columns.extend((is_wide || self.everyone).then_some(OWNER));
        columns.extend(USUAL);
        columns.extend(WIDE.into_iter().filter(|_| is_wide));
        let header: Vec<_> = columns.iter().map(|(title, _)| *title).collect();
        output::table(&header, jobs.iter().map(|job| columns.iter().map(|(_, cell)| cell(job))))
    }
}
