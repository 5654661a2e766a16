//! Turns `--dependency`, which names jobs by their ids, into Berth's dependencies, which use names.

use std::collections::BTreeMap;

use anyhow::ensure;
use berth_api::RunRequest;
use berth_client::Client;
use berth_model::gates::Condition;
use berth_model::names;
use berth_slurm_syntax::ids::JobId;
use berth_slurm_syntax::requests::{Dependencies, Dependency};

use crate::job::Job;
use crate::output::Context;
use crate::selection;

/// A whole array is one name, so that what waits for it costs no more than what waits for one job.
fn names_for(id: &JobId, condition: Condition, jobs: &[&Job]) -> Vec<String> {
    let array = jobs.first().and_then(|job| job.record.array.as_ref());
    match array.filter(|array| {
        id.tasks.is_none() && array.number == id.number && condition != Condition::Start
    }) {
        Some(array) => vec![array.name.clone()],
        None => jobs.iter().map(|job| job.record.name.clone()).collect(),
    }
}

pub fn add(
    context: Context,
    client: &Client,
    Dependencies { all, needs_any }: &Dependencies,
    job_name: &str,
    request: &mut RunRequest,
) -> anyhow::Result<()> {
    let namespace = client.namespace_or_default(&request.namespace).to_owned();
    let ids = all.iter().filter_map(|dependency| match dependency {
        Dependency::On(_, id) | Dependency::Corresponding(id) => Some(id.clone()),
        Dependency::Singleton => None,
    });
    let known = selection::find(client, &Vec::from_iter(ids), &[])?;
    let named_by = |id: &JobId| {
        let jobs = Vec::from_iter(known.iter().filter(|job| selection::is_named(job, id)));
        ensure!(
            jobs.iter().all(|job| job.record.namespace == namespace),
            "job {id} is in another namespace"
        );
        if jobs.is_empty() {
            context
                .warn(format_args!("job {id} is not known, so the dependency on it counts as met"));
        }
        Ok(jobs)
    };

    let mut awaited: BTreeMap<Condition, Vec<String>> = BTreeMap::new();
    for dependency in all {
        let (condition, names) = match dependency {
            Dependency::Corresponding(id) if !request.tasks.is_empty() => {
                ensure!(!needs_any, "Berth does not support aftercorr with ?");
                let jobs = named_by(id)?;
                let by_index = jobs
                    .iter()
                    .filter_map(|job| Some((job.record.array.as_ref()?.index, &job.record.name)));
                let by_index = BTreeMap::from_iter(by_index);
                let whole = names_for(id, Condition::Success, &jobs);
                for task in &mut request.tasks {
                    task.after.extend(
                        by_index
                            .get(&task.index)
                            .map_or(whole.clone(), |name| vec![(*name).clone()]),
                    );
                }
                continue;
            }
            Dependency::Corresponding(id) => {
                (Condition::Success, names_for(id, Condition::Success, &named_by(id)?))
            }
            Dependency::On(condition, id) => {
                let names = names_for(id, *condition, &named_by(id)?);
                ensure!(
                    !needs_any || names.len() < 2,
                    "with ?, Berth cannot wait for all of the tasks {id}"
                );
                (*condition, names)
            }
            Dependency::Singleton => {
                ensure!(!needs_any || all.len() == 1, "Berth does not support singleton with ?");
                let mut earlier = selection::list(client, &[("mine", "true")])?;
                earlier.retain(|job| {
                    job.details.name == job_name && job.record.namespace == namespace
                });
                let name = |job: Job| job.record.array.map_or(job.record.name, |array| array.name);
                let mut names = Vec::from_iter(earlier.into_iter().map(name));
                names.dedup();
                (Condition::End, names)
            }
        };
        if *needs_any && names.is_empty() {
            return Ok(());
        }
        awaited.entry(condition).or_default().extend(names);
    }

    request.after = awaited.remove(&Condition::Success).unwrap_or_default();
    for (condition, names) in awaited.into_iter().filter(|(_, names)| !names.is_empty()) {
        request.annotations.insert(condition.annotation().to_owned(), names.join(","));
    }
    if *needs_any && all.len() > 1 {
        request.annotations.insert(names::ANY_DEPENDENCY.to_owned(), true.to_string());
    }
    Ok(())
}
