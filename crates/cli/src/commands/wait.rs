//! `berth wait`.

use std::ops::ControlFlow;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use anyhow::{anyhow, bail};
use berth_api::Resource;
use berth_client::Objects;
use berth_model::workload::WorkloadState;
use serde_json::Value;

use crate::connection::Connection;
use crate::job::{Job, poll_delay, state_in_words};
use crate::kinds::{Target, is_namespaced, query, singular};
use crate::{output, usage_error};

/// More objects than this are counted, not named.
const NAMED_MAX: usize = 10;
/// The first list is waited for even when `--timeout` is zero.
const FIRST_LIST_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Goal {
    Scheduled,
    Running,
    Succeeded,
    Failed,
    Finished,
    Deleted,
}

/// Accepts kubectl's spellings too.
fn parse_goal(text: &str) -> Result<Goal, String> {
    match text.to_lowercase().as_str() {
        "scheduled" | "condition=podscheduled" => Ok(Goal::Scheduled),
        "running" | "condition=ready" | "jsonpath={.status.phase}=running" => Ok(Goal::Running),
        "succeeded" | "complete" | "condition=complete" | "jsonpath={.status.phase}=succeeded" => {
            Ok(Goal::Succeeded)
        }
        "failed" | "condition=failed" => Ok(Goal::Failed),
        "finished" => Ok(Goal::Finished),
        "deleted" | "delete" => Ok(Goal::Deleted),
        _ => {
            Err("choose from scheduled, running, succeeded, failed, finished and deleted"
                .to_owned())
        }
    }
}

/// Wait until pods, Jobs or gangs reach a state
///
/// Exits with 1 if the time runs out, or as soon as one of them can no longer reach it.
/// A pod is deleted at once; its process and its allocation may last for its grace period.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  berth wait train sweep
  berth wait pod notebook -n speech
  berth wait job/sweep -n speech --for succeeded --timeout 2h
  berth wait pods --all -A --for deleted")]
pub struct Wait {
    /// pods, jobs or queuebindings; with --for deleted, any kind. Or no kind, but a job's name or number
    #[arg(value_name = "KIND")]
    kind: String,
    #[arg(value_name = "NAME")]
    names: Vec<String>,
    /// scheduled, running, succeeded, failed, finished or deleted [default: scheduled; for a Job or with no kind, succeeded]
    #[arg(long = "for", value_name = "STATE", value_parser = parse_goal)]
    goal: Option<Goal>,
    /// How long to wait; 0 looks once [default: no limit]
    #[arg(long, value_name = "TIME", value_parser = berth_manifest::parse_duration)]
    timeout: Option<Duration>,
    /// [default: the login's, or default]
    #[arg(short, long)]
    namespace: Option<String>,
    /// Wait for every object of the kind
    #[arg(long, conflicts_with = "names")]
    all: bool,
    /// With --all, in every namespace
    #[arg(short = 'A', long, requires = "all", conflicts_with = "namespace")]
    all_namespaces: bool,
    #[command(flatten)]
    connection: Connection,
}

/// What is being waited for.
struct Watch {
    resource: Resource,
    /// Empty means every object.
    names: Vec<String>,
    goal: Goal,
}

impl Wait {
    pub fn run(self) -> anyhow::Result<()> {
        let Target { resource, name, .. } = match self.kind.parse() {
            Ok(target) => target,
            Err(cause) if self.all || self.goal == Some(Goal::Deleted) => {
                return Err(usage_error(format!("{:?} is no kind; {cause}", self.kind)));
            }
            Err(_) => {
                let names = [std::slice::from_ref(&self.kind), &self.names].concat();
                return self.wait_for_jobs(&names, self.goal.unwrap_or(Goal::Succeeded));
            }
        };
        let names: Vec<String> = name.into_iter().chain(self.names.clone()).collect();
        if names.is_empty() != self.all {
            return Err(usage_error(format!(
                "name the {} to wait for, or pass --all",
                resource.plural()
            )));
        }
        let goal = self.goal.unwrap_or(if resource == Resource::Jobs {
            Goal::Succeeded
        } else {
            Goal::Scheduled
        });
        match (resource, goal) {
            (Resource::Pods, _)
            | (_, Goal::Deleted)
            | (Resource::QueueBindings, Goal::Scheduled) => {}
            (Resource::Jobs, Goal::Succeeded | Goal::Failed | Goal::Finished) => {}
            _ => {
                return Err(usage_error(format!(
                    "a {} is never {}",
                    singular(resource),
                    goal.word()
                )));
            }
        }

        let client = self.connection.client()?;
        let namespace = (is_namespaced(resource) && !self.all_namespaces)
            .then(|| client.namespace_or_default(&self.namespace).to_owned());
        if let (Some(namespace), [name]) = (&namespace, &names[..])
            && goal != Goal::Deleted
            && let Ok(job) = Job::new(&client, namespace, name)
            && job.in_place_of(resource)?.is_some()
        {
            return self.wait_for_jobs(&names, goal);
        }
        let watch = Watch { resource, names, goal };
        let (sender, updates) = mpsc::channel();
        std::thread::spawn(move || {
            let only = watch.names.first().filter(|_| watch.names.len() == 1);
            let ended = client.watch(
                resource,
                &query(namespace.as_deref(), only.map(String::as_str)),
                |objects, _| {
                    let _ = sender.send(Ok(watch.outstanding(objects)?));
                    Ok(ControlFlow::Continue(()))
                },
            );
            sender.send(ended.map(|()| Vec::new()))
        });

        self.until_none_outstanding(&updates, goal)
    }

    fn wait_for_jobs(&self, names: &[String], goal: Goal) -> anyhow::Result<()> {
        let client = self.connection.client()?;
        let namespace = client.namespace_or_default(&self.namespace);
        let jobs: Vec<Job> = names
            .iter()
            .map(|name| Job::new(&client, namespace, name))
            .collect::<Result<_, _>>()?;
        let (sender, updates) = mpsc::channel();
        std::thread::spawn(move || {
            let mut jobs = jobs;
            let began = Instant::now();
            loop {
                let asked = Instant::now();
                if sender.send(outstanding_jobs(&mut jobs, goal)).is_err() {
                    return;
                }
                jobs = jobs.into_iter().map(Job::waiting_for_ever).collect();
                std::thread::sleep(poll_delay(began, asked.elapsed()));
            }
        });
        self.until_none_outstanding(&updates, goal)
    }

    /// The updates come from a thread, so that the deadline holds whatever the gateway does.
    fn until_none_outstanding(
        &self,
        updates: &mpsc::Receiver<anyhow::Result<Vec<String>>>,
        goal: Goal,
    ) -> anyhow::Result<()> {
        let deadline = self.timeout.map(|timeout| Instant::now() + timeout);
        let mut outstanding = updates
            .recv_timeout(FIRST_LIST_TIMEOUT)
            .map_err(|_| anyhow!("the gateway does not answer"))??;
        while !outstanding.is_empty() {
            let left = deadline.map_or(Duration::MAX, |deadline| {
                deadline.saturating_duration_since(Instant::now())
            });
            let Ok(update) = updates.recv_timeout(left) else {
                let more = outstanding.len().saturating_sub(NAMED_MAX);
                outstanding.truncate(NAMED_MAX);
                if more > 0 {
                    outstanding.push(format!("and {more} more"));
                }
                bail!("timed out; not {} yet:\n  {}", goal.word(), outstanding.join("\n  "));
            };
            outstanding = update?;
        }
        output::print(goal.word())
    }
}

/// As [`Watch::outstanding`]. The jobs that have reached the goal are taken out of `jobs`.
fn outstanding_jobs(jobs: &mut Vec<Job>, goal: Goal) -> anyhow::Result<Vec<String>> {
    let mut lines = Vec::new();
    for job in std::mem::take(jobs) {
        let summary = job.summary()?;
        let has_reached_goal = match goal {
            Goal::Scheduled => summary.started_at.is_some(),
            Goal::Running => summary.state == WorkloadState::Running,
            Goal::Succeeded => summary.state == WorkloadState::Succeeded,
            Goal::Failed => {
                matches!(summary.state, WorkloadState::Failed | WorkloadState::Cancelled)
            }
            Goal::Finished => summary.state.has_ended(),
            Goal::Deleted => false,
        };
        if has_reached_goal {
            continue;
        }
        let line = format!("job/{}: {}", summary.name, state_in_words(&summary));
        if summary.state.has_ended() {
            bail!("{line}; it has ended, so --for {} cannot be met", goal.word());
        }
        lines.push(line);
        jobs.push(job);
    }
    Ok(lines)
}

impl Goal {
    fn word(self) -> &'static str {
        match self {
            Self::Scheduled => "scheduled",
            Self::Running => "running",
            Self::Succeeded => "succeeded",
            Self::Failed => "failed",
            Self::Finished => "finished",
            Self::Deleted => "deleted",
        }
    }
}

impl Watch {
    /// A line for each object that has yet to reach the goal; an error for one that never will.
    fn outstanding(&self, objects: &Objects) -> anyhow::Result<Vec<String>> {
        let name_of =
            |object: &Value| object["metadata"]["name"].as_str().unwrap_or_default().to_owned();
        let chosen: Vec<&Value> = objects
            .values()
            .filter(|object| self.names.is_empty() || self.names.contains(&name_of(object)))
            .collect();
        let kind = singular(self.resource);
        let missing =
            self.names.iter().find(|name| !chosen.iter().any(|object| name_of(object) == **name));
        if let Some(name) = missing.filter(|_| self.goal != Goal::Deleted) {
            bail!("{kind} {name:?} was not found");
        }
        let mut lines = Vec::new();
        for object in chosen {
            let condition = &object["status"]["conditions"][0];
            let state = object["status"]["phase"]
                .as_str()
                .or(condition["type"].as_str())
                .unwrap_or("Active");
            let has_ended = matches!(state, "Succeeded" | "Complete" | "Failed");
            let has_reached_goal = match self.goal {
                Goal::Scheduled => state == "Scheduled" || object["spec"]["nodeName"].is_string(),
                Goal::Running => state == "Running",
                Goal::Succeeded => has_ended && state != "Failed",
                Goal::Failed => state == "Failed",
                Goal::Finished => has_ended,
                Goal::Deleted => false,
            };
            let why = condition["message"]
                .as_str()
                .map(|message| format!(": {message}"))
                .unwrap_or_default();
            if has_reached_goal {
                continue;
            }
            let line = format!("{kind}/{} is {state}{why}", name_of(object));
            if has_ended && self.goal != Goal::Deleted {
                bail!("{line}; it has ended, so --for {} cannot be met", self.goal.word());
            }
            lines.push(line);
        }
        Ok(lines)
    }
}
