//! Finds the job that a name or a number stands for, and waits for it.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use berth_api::{JobNames, JobReport, JobSummary, Resource};
use berth_client::Client;
use berth_model::text::sanitize;
use berth_model::workload::WorkloadState;

use crate::connection::Connection;
use crate::kinds::Target;
use crate::output;

const FIRST_POLL_DELAY: Duration = Duration::from_millis(50);
const POLL_DELAY_MAX: Duration = Duration::from_secs(1);

/// The flags of every command that names a job.
#[derive(clap::Args)]
pub struct Scope {
    /// [default: the login's, or default]
    #[arg(short, long)]
    pub namespace: Option<String>,
    #[command(flatten)]
    pub connection: Connection,
}

impl Scope {
    pub fn job(&self, name: &str) -> anyhow::Result<Job> {
        let client = self.connection.client()?;
        Job::new(&client, client.namespace_or_default(&self.namespace), name)
    }
}

/// A pod, a gang or a Job, which need not exist. Its names are safe to put in a URL.
#[derive(Clone)]
pub struct Job {
    pub client: Client,
    pub namespace: String,
    pub name: String,
}

/// Without the `pod/` or `job/` that other commands print.
pub fn bare_name(name: &str) -> &str {
    name.strip_prefix("pod/").or(name.strip_prefix("job/")).unwrap_or(name)
}

/// Such as `failed: it ran out of memory`.
pub fn state_in_words(job: &JobSummary) -> String {
    let state = job.state.to_string().to_lowercase();
    match &job.message {
        Some(message) => format!("{state}: {}", sanitize(message)),
        None => state,
    }
}

/// Sleeps between two polls: briefly at first, and for long if the gateway's answers are costly.
pub fn poll_delay(began: Instant, last_request: Duration) -> Duration {
    (began.elapsed() / 4).clamp(FIRST_POLL_DELAY, POLL_DELAY_MAX).max(last_request * 5)
}

impl Job {
    pub fn new(client: &Client, namespace: &str, name: &str) -> anyhow::Result<Self> {
        let name = bare_name(name);
        berth_manifest::check_short_name("the namespace", namespace)?;
        berth_manifest::check_name("the name", name)?;
        Ok(Self { client: client.clone(), namespace: namespace.to_owned(), name: name.to_owned() })
    }

    /// One of this job's pods.
    pub fn pod(&self, name: &str) -> Self {
        Self { name: name.to_owned(), ..self.clone() }
    }

    pub fn waiting_for_ever(self) -> Self {
        Self { client: self.client.waiting_for_ever(), ..self }
    }

    fn not_found(&self) -> String {
        format!("pod or job {:?} was not found in namespace {:?}", self.name, self.namespace)
    }

    pub fn report(&self) -> anyhow::Result<JobReport> {
        self.client.job_report(&self.namespace, &self.name)?.with_context(|| self.not_found())
    }

    pub fn summary(&self) -> anyhow::Result<JobSummary> {
        let mut list = self.client.jobs(&[("namespace", &self.namespace), ("name", &self.name)])?;
        list.items.pop().with_context(|| self.not_found())
    }

    /// The job that is meant by `pod NAME` or `job NAME`, if no object of that kind has the name.
    pub fn in_place_of(&self, resource: Resource) -> anyhow::Result<Option<JobReport>> {
        let is_job = matches!(resource, Resource::Pods | Resource::Jobs);
        let objects =
            || Target::of(resource).fetch(&self.client, Some(&self.namespace), Some(&self.name));
        if !is_job || !objects()?.is_empty() {
            return Ok(None);
        }
        self.client.job_report(&self.namespace, &self.name)
    }

    /// The job's running pod of the lowest rank or index.
    pub fn running_pod(&self) -> anyhow::Result<Self> {
        let report = self.report()?;
        match report.pods.iter().find(|pod| pod.summary.state == WorkloadState::Running) {
            Some(pod) => Ok(self.pod(&pod.summary.name)),
            None => {
                bail!("{} is not running; it is {}", self.name, state_in_words(&report.summary))
            }
        }
    }

    pub fn cancel(&self) -> anyhow::Result<()> {
        let job = JobNames { namespace: self.namespace.clone(), names: vec![self.name.clone()] };
        self.client.control_jobs("cancel", &job)?;
        Notes::about("job", &self.name).add("cancelled".to_owned());
        Ok(())
    }

    pub fn until_ended(&self) -> anyhow::Result<JobSummary> {
        self.poll(|job| {
            if job.state.has_ended() { ControlFlow::Break(job) } else { ControlFlow::Continue(()) }
        })
    }

    /// Polls the job until `look` breaks off.
    pub fn poll<T>(&self, mut look: impl FnMut(JobSummary) -> ControlFlow<T>) -> anyhow::Result<T> {
        let began = Instant::now();
        loop {
            let asked = Instant::now();
            if let ControlFlow::Break(result) = look(self.summary()?) {
                return Ok(result);
            }
            std::thread::sleep(poll_delay(began, asked.elapsed()));
        }
    }
}

/// Berth's remarks about one pod or job, on stderr.
pub struct Notes {
    subject: String,
    last: String,
}

impl Notes {
    pub fn about(kind: &str, name: &str) -> Self {
        Self { subject: format!("{kind}/{name}"), last: String::new() }
    }

    /// Does not repeat the last remark.
    pub fn add(&mut self, message: String) {
        if self.last != message {
            output::note(format_args!("berth: {}: {}", self.subject, sanitize(&message)));
            self.last = message;
        }
    }

    pub fn add_why_it_waits(&mut self, job: &JobSummary) {
        if let Some(message) = job.message.as_ref().filter(|_| !job.state.has_ended()) {
            self.add(format!("it waits: {message}"));
        }
    }
}
