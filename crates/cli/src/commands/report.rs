//! `berth report`.

use berth_api::{JobReport, PodReport};
use berth_model::shell::shell_command;
use berth_model::workload::{WorkloadKind, WorkloadState};

use super::JsonOutput;
use super::jobs::{or_dash, pods_in_words};
use crate::job::Scope;
use crate::output::{self, number, span};

/// Of more pods, those that failed are shown first. JSON has all.
const PODS_SHOWN: usize = 50;

/// Show what a job asked for, what it used, and how it ended
#[derive(clap::Args)]
#[command(after_help = "Examples:
  berth report train
  berth report 412 -o json")]
pub struct Report {
    /// A pod, a gang or a Job, by name or number
    name: String,
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<JsonOutput>,
    #[command(flatten)]
    scope: Scope,
}

impl Report {
    pub fn run(self) -> anyhow::Result<()> {
        let report = self.scope.job(&self.name)?.report()?;
        match self.output {
            Some(JsonOutput::Json) => output::print_json(&report),
            None => output::print(text(&report)),
        }
    }
}

fn mib(amount: Option<u64>) -> String {
    or_dash(amount.map(|mib| format!("{mib}Mi")))
}

fn time(seconds: Option<f64>) -> String {
    or_dash(seconds.map(|seconds| span(seconds.round())))
}

fn busy(percent: Option<f64>) -> String {
    or_dash(percent.map(|percent| format!("{percent:.0}% busy")))
}

pub fn text(report: &JobReport) -> String {
    let mut sections = vec![overview(report), usage(report)];
    if report.summary.kind != WorkloadKind::Pod && !report.pods.is_empty() {
        sections.push(pod_table(&report.pods));
    }
    sections.join("\n\n")
}

fn overview(report: &JobReport) -> String {
    let job = &report.summary;
    let is_pod = job.kind == WorkloadKind::Pod;
    let command = shell_command(&report.command);
    let rows = [
        (
            "Name:",
            Some(format!("{} (number {}, in namespace {})", job.name, job.number, job.namespace)),
        ),
        ("Owner:", job.owner.clone()),
        ("Queue:", Some(job.queue.clone())),
        ("Command:", Some(command).filter(|command| !command.is_empty())),
        ("State:", Some(job.state.to_string())),
        (
            "Reason:",
            job.reason
                .as_ref()
                .zip(job.message.as_ref())
                .map(|(reason, message)| format!("{reason}: {message}")),
        ),
        ("Exit code:", job.exit_code.map(|code| code.to_string())),
        ("Pods:", (!is_pod).then(|| pods_in_words(job))),
        ("Failed indexes:", report.failed_indexes.clone()),
        ("Node:", job.node.clone()),
        (
            "Runs:",
            report.pods.first().filter(|pod| is_pod && pod.runs > 1).map(|pod| {
                format!("{}; the start, time and peaks below are the latest's", pod.runs)
            }),
        ),
        ("Submitted:", Some(job.submitted_at.clone())),
        ("Started:", job.started_at.clone()),
        ("Ended:", job.ended_at.clone()),
    ];
    output::table(
        &[],
        rows.into_iter().filter_map(|(title, value)| Some([title.to_owned(), value?])),
    )
}

fn usage(JobReport { summary, requested, used, .. }: &JobReport) -> String {
    let gpus = format!("{} GPU-hours", number(used.gpu_hours));
    let rows = [
        [
            "GPUs".to_owned(),
            number(requested.gpus),
            if used.gpu_busy_percent.is_some() {
                format!("{gpus}, {}", busy(used.gpu_busy_percent))
            } else {
                gpus
            },
        ],
        [
            "GPU memory, at its peak".to_owned(),
            mib(requested.gpu_memory_mib),
            mib(used.peak_gpu_memory_mib),
        ],
        [
            "CPU".to_owned(),
            or_dash(requested.cpu.map(number)),
            or_dash(used.cpu_seconds.map(|seconds| format!("{} core-seconds", number(seconds)))),
        ],
        ["Memory, at its peak".to_owned(), mib(requested.memory_mib), mib(used.peak_memory_mib)],
        [
            "Time".to_owned(),
            time(requested.time_limit_seconds.map(|seconds| seconds as f64)),
            time(summary.run_seconds),
        ],
    ];
    output::table(
        &[
            "RESOURCE",
            if summary.kind == WorkloadKind::Pod { "ASKED" } else { "ASKED PER POD" },
            "USED",
        ],
        rows,
    )
}

fn pod_table(pods: &[PodReport]) -> String {
    let mut shown: Vec<&PodReport> = pods.iter().collect();
    if pods.len() > PODS_SHOWN {
        shown.sort_by_key(|pod| pod.summary.state != WorkloadState::Failed);
        shown.truncate(PODS_SHOWN);
    }
    let rows = shown.iter().map(|PodReport { summary, runs, used, .. }| {
        [
            summary.name.clone(),
            summary.state.to_string(),
            or_dash(summary.node.as_ref()),
            runs.to_string(),
            time(summary.run_seconds),
            busy(used.gpu_busy_percent),
            mib(used.peak_memory_mib),
            or_dash(summary.message.as_ref()),
        ]
    });
    let table =
        output::table(&["POD", "STATE", "NODE", "RUNS", "TIME", "GPU", "MEMORY", "MESSAGE"], rows);
    match pods.len() - shown.len() {
        0 => table,
        more => format!("{table}\nand {more} more"),
    }
}
