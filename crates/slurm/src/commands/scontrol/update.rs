//! `scontrol update`.

use anyhow::{Context, anyhow, bail, ensure};
use berth_api::{ArrayThrottle, JobEdit, NodeActionResponse};
use berth_client::Client;
use berth_slurm_syntax::{host_list, times};

use super::{is_short_for, jobs_named, unfinished};
use crate::cluster::Queues;
use crate::job::{Job, State};

type Setting<'a> = (String, &'a str);

/// `text` may add to the job's limit, or take from it.
fn time_limit(text: &str, job: &Job) -> anyhow::Result<u32> {
    let parse = |text| times::parse_limit(text).map_err(|cause| anyhow!("TimeLimit: {cause}"));
    let now = || job.record.duration_seconds.context("TimeLimit: the job has none to add to");
    let seconds = match (text.strip_prefix('+'), text.strip_prefix('-').filter(|_| text != "-1")) {
        (Some(more), _) => now()? + parse(more)?.unwrap_or(0),
        (_, Some(less)) => now()?
            .checked_sub(parse(less)?.unwrap_or(0))
            .filter(|left| *left > 0)
            .context("TimeLimit: nothing would be left")?,
        _ => parse(text)?.unwrap_or(0),
    };
    seconds.try_into().context("TimeLimit: it is too long")
}

/// The tasks of an array were submitted alike, so one edit serves them all.
fn update_jobs(client: &Client, jobs: &[Job], settings: &[Setting]) -> anyhow::Result<()> {
    let first = &jobs[0];
    ensure!(
        first.is_slurms(),
        "job {} was not submitted by these commands; use `berth apply`",
        first.id()
    );
    let mut edit = JobEdit { namespace: first.record.namespace.clone(), ..JobEdit::default() };
    let mut details = first.details.clone();
    for (key, value) in settings {
        match key.as_str() {
            "name" | "jobname" => details.name = (*value).to_owned(),
            "comment" => details.comment = Some((*value).to_owned()),
            "timelimit" => edit.time_limit_seconds = Some(time_limit(value, first)?),
            "account" | "partition" => {
                let queues = Queues::read(client)?;
                let queue = queues.find(value).with_context(|| {
                    format!("there is no queue for {value:?}; `sinfo` lists them")
                })?;
                if key == "account" {
                    details.account = Some((*value).to_owned());
                } else {
                    // The partition's nodes are in the job's spec, which cannot change.
                    let old = queues.find(first.partition()).and_then(|old| queues.node_names(old));
                    ensure!(
                        old == queues.node_names(queue),
                        "Berth cannot move a job to a partition with other nodes; submit it again"
                    );
                    details.partition = Some((*value).to_owned());
                }
                edit.queue = details
                    .account
                    .as_ref()
                    .and_then(|account| queues.find(account))
                    .or(Some(queue))
                    .map(str::to_owned);
            }
            "arraytaskthrottle" => {
                let array = first
                    .record
                    .array
                    .as_ref()
                    .context("ArrayTaskThrottle: the job is no array")?;
                let tasks =
                    value.parse().ok().context("ArrayTaskThrottle: write a number up to 65535")?;
                edit.throttle = Some(ArrayThrottle { array: array.name.clone(), tasks });
            }
            _ => bail!(
                "Berth does not support updating {key:?} of a job; it can change Name, Comment, TimeLimit, Partition, Account and ArrayTaskThrottle"
            ),
        }
    }
    let needs_waiting = edit.queue.is_some() || edit.time_limit_seconds.is_some();
    if needs_waiting || details.to_json() != first.details.to_json() {
        let editable = jobs.iter().filter(|job| !needs_waiting || job.state() == State::Pending);
        edit.names = editable.map(|job| job.record.name.clone()).collect();
        edit.details = Some(details.to_json());
        ensure!(
            !edit.names.is_empty(),
            "job {} has started, and Berth changes the time limit and the queue only of a job that waits",
            first.id()
        );
    }
    client.edit_jobs(&edit)
}

/// Gives the value of `State` in lower case, and that of `Reason`.
fn state_in<'a>(settings: &[Setting<'a>], noun: &str) -> anyhow::Result<(String, Option<&'a str>)> {
    if let Some((key, _)) = settings.iter().find(|(key, _)| key != "state" && key != "reason") {
        bail!("Berth does not support updating {key:?} of a {noun}; it can change State");
    }
    let value =
        |wanted: &str| settings.iter().find(|(key, _)| key == wanted).map(|(_, value)| *value);
    Ok((value("state").context("State is needed")?.to_lowercase(), value("reason")))
}

fn update_nodes(client: &Client, list: &str, settings: &[Setting]) -> anyhow::Result<()> {
    let (state, reason) = state_in(settings, "node")?;
    let mut query = Vec::from_iter(reason.map(|reason| ("reason", reason)));
    let action = match state.as_str() {
        "drain" => "cordon",
        "down" => "drain",
        "resume" | "undrain" | "idle" => "uncordon",
        _ => {
            bail!("Berth supports the states DRAIN, DOWN and RESUME for a node, and not {state:?}")
        }
    };
    query.extend((state == "down").then_some(("force", "true")));
    let names = host_list::expand(list).map_err(|cause| anyhow!("NodeName: {cause}"))?;
    names.iter().try_for_each(|name| berth_manifest::check_name("NodeName", name))?;
    for name in names {
        client.post_with::<NodeActionResponse>(&format!("/v1/nodes/{name}/{action}"), &query)?;
    }
    Ok(())
}

fn update_partition(client: &Client, name: &str, settings: &[Setting]) -> anyhow::Result<()> {
    let action = match state_in(settings, "partition")?.0.as_str() {
        "up" => "resume",
        "down" => "pause",
        other => bail!("Berth supports the states UP and DOWN for a partition, and not {other:?}"),
    };
    let queues = Queues::read(client)?;
    let queue = queues.find(name).with_context(|| format!("Partition {name} not found"))?;
    client
        .post_with::<serde::de::IgnoredAny>(&format!("/v1/queues/{queue}/{action}"), &[])
        .map(drop)
}

pub fn run(client: &Client, words: &[String]) -> anyhow::Result<()> {
    // `job 7` is as good as `JobId=7`.
    let joined;
    let words = match words {
        [entity, name, rest @ ..] if !entity.contains('=') && !name.contains('=') => {
            joined = [&[format!("{entity}={name}")], rest].concat();
            &joined
        }
        _ => words,
    };
    let setting = |word| str::split_once(word, '=').map(|(key, value)| (key.to_lowercase(), value));
    let settings = words
        .iter()
        .map(|word| setting(word).with_context(|| format!("write KEY=VALUE, and not {word:?}")));
    let mut settings: Vec<Setting> = settings.collect::<anyhow::Result<_>>()?;
    let mut take = |whole: &str, least: usize| {
        let position = settings.iter().position(|(key, _)| is_short_for(key, whole, least))?;
        Some(settings.remove(position).1)
    };
    if let Some(ids) = take("jobid", 3) {
        let jobs = unfinished(jobs_named(client, &[ids.to_owned()], &[])?)?;
        let mut alike = jobs.chunk_by(|one, next| {
            one.array_number() == next.array_number()
                && one.details.to_json() == next.details.to_json()
        });
        alike.try_for_each(|jobs| update_jobs(client, jobs, &settings))
    } else if let Some(names) = take("nodename", 4) {
        update_nodes(client, names, &settings)
    } else if let Some(name) = take("partitionname", 3) {
        update_partition(client, name, &settings)
    } else {
        bail!("say what to update, with JobId, NodeName or PartitionName")
    }
}
