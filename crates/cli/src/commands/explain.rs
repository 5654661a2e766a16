//! `berth explain`.

use berth_api::{self as api, BlockingPod, Explanation, JobReport, Resource};
use berth_model::reason::counted;
use berth_model::workload::{WorkloadKind, WorkloadState};

use super::JsonOutput;
use crate::connection::Connection;
use crate::job::{Job, state_in_words};
use crate::kinds::{Target, query};
use crate::output::{self, number, span};
use crate::usage_error;

const QUEUES_SHOWN: usize = 5;

/// Say why a pod waits, behind whom, what would let it start, and when that may be
#[derive(clap::Args)]
#[command(after_help = "Examples:
  berth explain pod finetune-0 -n vision
  berth explain sweep -o json")]
pub struct Explain {
    /// A pod, a gang or a Job; `pod` or `job` may come before it
    #[arg(value_name = "NAME", required = true, num_args = 1..=2)]
    words: Vec<String>,
    /// [default: the login's, or default]
    #[arg(short, long)]
    namespace: Option<String>,
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<JsonOutput>,
    #[command(flatten)]
    connection: Connection,
}

impl Explain {
    pub fn run(self) -> anyhow::Result<()> {
        let is_kind = |word: &str| {
            word.parse()
                .is_ok_and(|kind: Target| matches!(kind.resource, Resource::Pods | Resource::Jobs))
        };
        let name = match &self.words[..] {
            [kind, name] if is_kind(kind) => name,
            [name] if is_kind(name) && name.contains('/') => {
                name.split_once('/').map_or("", |(_, name)| name)
            }
            [name] if name.parse::<Target>().is_err() => name,
            _ => return Err(usage_error("name a pod or a job, as in `berth explain pod NAME`")),
        };
        let client = self.connection.client()?;
        let explanation =
            explain(&Job::new(&client, client.namespace_or_default(&self.namespace), name)?)?;
        match self.output {
            Some(JsonOutput::Json) => output::print_json(&explanation),
            None => output::print(text(&explanation)),
        }
    }
}

/// A job of several pods is explained by the first of them that waits.
fn explain(job: &Job) -> anyhow::Result<Explanation> {
    let JobReport { summary, pods, .. } = job.report()?;
    let waiting =
        pods.iter().map(|pod| &pod.summary).find(|pod| pod.state == WorkloadState::Pending);
    let Some(pod) = waiting.or((summary.kind == WorkloadKind::Pod).then_some(&summary)) else {
        return Ok(Explanation {
            pod: format!("{}/{}", summary.namespace, summary.name),
            message: state_in_words(&summary),
            queue: summary.queue,
            ..Explanation::default()
        });
    };
    job.client.get_with(api::EXPLAIN, &query(Some(&pod.namespace), Some(&pod.name)))
}

fn text(explanation: &Explanation) -> String {
    let Explanation { pod, queue, message, position, waiting_in_queue, .. } = explanation;
    let Some(reason) = &explanation.reason else {
        return format!("{pod}, of queue \"{queue}\": {message}.");
    };
    let ahead = match &explanation.queues_ahead[..] {
        [] => "no other queue goes before it".to_owned(),
        queues => {
            let more = if queues.len() > QUEUES_SHOWN { ", ..." } else { "" };
            let named = queues[..queues.len().min(QUEUES_SHOWN)].join(", ");
            format!("it is behind {} ({named}{more})", counted(queues.len(), "queue"))
        }
    };
    let start = match explanation.starts_in_seconds.zip(explanation.starts_on.as_ref()) {
        Some((seconds, node)) => {
            format!("in about {}, on node {node}, if nothing else arrives", span(seconds.round()))
        }
        None if explanation.never_fits => "never, as asked".to_owned(),
        None => {
            "unknown: the pods in its way have no known duration, or it cannot start as submitted"
                .to_owned()
        }
    };
    let mut rows = vec![
        ["Blocked by:".to_owned(), format!("{reason}: {message}")],
        [
            "In line:".to_owned(),
            format!("{position} of {waiting_in_queue} in queue \"{queue}\"; {ahead}"),
        ],
    ];
    for (at, remedy) in explanation.remedies.iter().enumerate() {
        rows.push([if at == 0 { "To unblock it:" } else { "  or" }.to_owned(), remedy.clone()]);
    }
    rows.push(["Estimated start:".to_owned(), start]);
    let mut text = format!(
        "Pod {pod} has waited {}.\n\n{}",
        span(explanation.waited_seconds.round()),
        output::table(&[], rows)
    );
    if !explanation.blocking_pods.is_empty() {
        text += &format!(
            "\n\nWhat it needs is held by\n{}",
            blocking_pod_table(&explanation.blocking_pods)
        );
    }
    match explanation.blocking_pod_count - explanation.blocking_pods.len() {
        0 => text,
        more => format!("{text}\nand {more} more"),
    }
}

fn blocking_pod_table(blocking_pods: &[BlockingPod]) -> String {
    let rows = blocking_pods.iter().map(|blocker| {
        [
            blocker.pod.clone().unwrap_or_else(|| "<hidden>".to_owned()),
            blocker.queue.clone(),
            blocker.node.clone(),
            number(blocker.gpus),
            blocker.priority.to_string(),
            blocker.ends_in_seconds.map_or("<unknown>".to_owned(), |seconds| span(seconds.round())),
        ]
    });
    output::table(&["POD", "QUEUE", "NODE", "GPUS", "PRIORITY", "ENDS-IN"], rows)
}
