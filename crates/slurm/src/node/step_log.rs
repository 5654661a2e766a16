//! Tells the gateway of a job's steps, for `sacct`. No step waits for that.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use berth_client::Client;
use berth_model::job_record::JobStep;
use berth_model::limits;
use berth_slurm_syntax::host_list;
use tokio::sync::{Mutex, Notify};
use tokio::task::{spawn_blocking, spawn_local};

use crate::job::Job;
use crate::output::unix_now;
use crate::status::Status;
use crate::steps::protocol::{StepLayout, Usage};

/// A script may run many short steps a second, which are then reported together.
const REPORT_EVERY: Duration = Duration::from_millis(250);
const STEPS_AT_ONCE: usize = 500;
/// How long the last report may keep the job's cards from the next job.
const LAST_REPORT_TIMEOUT: Duration = Duration::from_secs(5);

struct Reports {
    client: Client,
    running: RefCell<BTreeMap<u32, JobStep>>,
    unreported: RefCell<BTreeMap<Option<u32>, JobStep>>,
    has_news: Notify,
    /// Locked during a report, so that an older one cannot overtake a newer.
    reporting: Mutex<()>,
}

pub struct StepLog(Rc<Reports>);

impl Reports {
    async fn report(&self) {
        let _reporting = self.reporting.lock().await;
        let steps = Vec::from_iter(self.unreported.take().into_values());
        for steps in steps.chunks(STEPS_AT_ONCE) {
            let client = self.client.clone();
            let steps = steps.to_vec();
            if let Ok(Err(error)) = spawn_blocking(move || client.report_steps(steps)).await {
                eprintln!("berth: sacct will lack some steps: {error:#}");
            }
        }
    }
}

impl StepLog {
    pub fn new(client: &Client) -> Self {
        let reports = Rc::new(Reports {
            client: client.clone(),
            running: RefCell::default(),
            unreported: RefCell::default(),
            has_news: Notify::new(),
            reporting: Mutex::default(),
        });
        let shared = reports.clone();
        spawn_local(async move {
            loop {
                shared.has_news.notified().await;
                tokio::time::sleep(REPORT_EVERY).await;
                shared.report().await;
            }
        });
        Self(reports)
    }

    fn add(&self, step: JobStep) {
        if step.number < Some(limits::STEPS) {
            self.0.unreported.borrow_mut().insert(step.number, step);
            self.0.has_news.notify_one();
        }
    }

    pub fn start(&self, name: &str, layout: &StepLayout) {
        let step = JobStep {
            number: Some(layout.number),
            name: name.to_owned(),
            nodes: host_list::compress(&Vec::from_iter(layout.nodes.iter().map(|node| &node.name))),
            node_count: layout.nodes.len() as u32,
            tasks: layout.nodes.iter().map(|node| node.tasks).sum(),
            cpus: layout.nodes.iter().map(|node| node.cpus).sum(),
            started_at: unix_now(),
            ..JobStep::default()
        };
        self.0.running.borrow_mut().insert(layout.number, step.clone());
        self.add(step);
    }

    pub fn end(&self, number: u32, Status { signal, code }: Status, usage: Usage) {
        let Some(step) = self.0.running.borrow_mut().remove(&number) else { return };
        let Usage { cpu_millis, peak_memory_kib } = usage;
        self.add(JobStep {
            ended_at: Some(unix_now()),
            exit_code: code,
            signal,
            cpu_millis,
            peak_memory_kib,
            ..step
        });
    }

    /// The script is reported only if a signal ended it, which the pod's exit code cannot say.
    pub async fn finish(&self, job: &Job, status: Status) {
        let running = Vec::from_iter(self.0.running.borrow().keys().copied());
        for number in running {
            self.end(number, Status::KILLED, Usage::default());
        }
        if status.signal > 0 && job.has_script() {
            self.add(JobStep { signal: status.signal, ..JobStep::default() });
        }
        let _ = tokio::time::timeout(LAST_REPORT_TIMEOUT, self.0.report()).await;
    }
}
