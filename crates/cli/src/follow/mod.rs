//! Shows what pods print, and what becomes of them.

mod lines;
mod pod;

use std::collections::VecDeque;
use std::io::IsTerminal;
use std::sync::mpsc;
use std::time::Instant;

use berth_api::{JobReport, PodReport};
use berth_model::HashSet;
use berth_model::workload::WorkloadKind;

pub use self::pod::{LogOptions, Outcome, PodLog};
use crate::job::{Job, Notes, poll_delay};

/// Each followed pod takes a stream, of which a token has only so many. The rest follow as these end.
pub const FOLLOWED_MAX: usize = 32;

#[derive(clap::Args, Clone, Copy, Default)]
pub struct Prefix {
    /// Begin each line of a gang or an array with its rank or index [default: on a terminal]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    prefix: Option<bool>,
}

impl Prefix {
    /// What begins each line of the member with this rank or index.
    pub fn of(self, index: usize) -> String {
        if self.prefix.unwrap_or_else(|| std::io::stdout().is_terminal()) {
            format!("[{index}] ")
        } else {
            String::new()
        }
    }
}

/// The log of one of the job's pods.
pub fn log_of(job: &Job, report: &JobReport, pod: &PodReport, options: &LogOptions) -> PodLog {
    let is_member = report.summary.kind != WorkloadKind::Pod;
    PodLog {
        pod: job.pod(&pod.summary.name),
        options: options.clone(),
        line_prefix: is_member.then(|| options.prefix.of(pod.index as usize)),
        says_why_it_waits: !is_member,
    }
}

/// Follows each pod of a gang or a Job once it has started. Returns when the job has ended, or with
/// `None` when stdout has no reader any more.
pub fn follow_members(job: &Job, options: &LogOptions) -> anyhow::Result<Option<JobReport>> {
    let began = Instant::now();
    let (sender, outcomes) = mpsc::channel();
    let mut notes = Notes::about("job", &job.name);
    let mut seen_numbers = HashSet::default();
    let mut unfollowed = VecDeque::new();
    let mut followed = 0;
    loop {
        let asked = Instant::now();
        let report = job.report()?;
        let next_poll = Instant::now() + poll_delay(began, asked.elapsed());
        let has_ended = report.summary.state.has_ended();
        if seen_numbers.is_empty() {
            notes.add_why_it_waits(&report.summary);
        }
        for pod in &report.pods {
            if pod.runs > 0 && seen_numbers.insert(pod.summary.number) {
                unfollowed.push_back(log_of(job, &report, pod, options));
            }
        }
        loop {
            while followed < FOLLOWED_MAX
                && let Some(log) = unfollowed.pop_front()
            {
                let sender = sender.clone();
                std::thread::spawn(move || sender.send(log.show(|| Ok(()))));
                followed += 1;
            }
            let outcome = match has_ended {
                true if followed == 0 => return Ok(Some(report)),
                true => outcomes.recv().ok(),
                false => {
                    outcomes.recv_timeout(next_poll.saturating_duration_since(Instant::now())).ok()
                }
            };
            match outcome.transpose()? {
                Some(Outcome::BrokenPipe) => return Ok(None),
                Some(_) => followed -= 1,
                None => break,
            }
        }
    }
}
