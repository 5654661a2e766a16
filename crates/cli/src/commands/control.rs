//! `berth cancel`, `berth hold` and `berth release`.

use std::collections::BTreeMap;

use berth_api::JobNames;
use berth_client::Client;
use berth_model::workload::WorkloadState;

use super::jobs::JobFilter;
use crate::job::{Scope, bare_name};
use crate::output;

/// The jobs in one request, which changes all of them or none.
const BATCH_SIZE: usize = 1000;

pub struct Action {
    verb: &'static str,
    done: &'static str,
    /// The states of the jobs that it changes.
    states: &'static [WorkloadState],
    /// What is said of a job in another state.
    otherwise: &'static str,
}

pub const CANCEL: Action = Action {
    verb: "cancel",
    done: "cancelled",
    states: &[WorkloadState::Pending, WorkloadState::Held, WorkloadState::Running],
    otherwise: "has already ended",
};
pub const HOLD: Action = Action {
    verb: "hold",
    done: "held",
    states: &[WorkloadState::Pending],
    otherwise: "is not waiting, or is held already",
};
pub const RELEASE: Action = Action {
    verb: "release",
    done: "released",
    states: &[WorkloadState::Held],
    otherwise: "is not held",
};

#[derive(clap::Args)]
pub struct Selection {
    /// Names or numbers of jobs, or of their pods
    #[arg(
        value_name = "NAME",
        required_unless_present_any = ["all", "states", "selector", "owner"],
        conflicts_with_all = ["all", "states", "selector", "owner", "all_namespaces"]
    )]
    names: Vec<String>,
    /// All of yours in the namespace
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    filter: JobFilter,
    /// In every namespace
    #[arg(short = 'A', long, conflicts_with = "namespace")]
    all_namespaces: bool,
    #[command(flatten)]
    scope: Scope,
}

impl Selection {
    fn names_by_namespace(
        mut self,
        client: &Client,
        action: &Action,
    ) -> anyhow::Result<BTreeMap<String, Vec<String>>> {
        let namespace = client.namespace_or_default(&self.scope.namespace);
        if !self.names.is_empty() {
            let names = self.names.iter().map(|name| bare_name(name).to_owned());
            return Ok([(namespace.to_owned(), names.collect())].into());
        }
        if self.filter.states.is_empty() {
            self.filter.states = action.states.to_vec();
        }
        let mut names: BTreeMap<_, Vec<_>> = BTreeMap::new();
        // The newest go first, so that a cancelled job is not seen to fail for want of its dependency.
        for job in self
            .filter
            .list(client, (!self.all_namespaces).then_some(namespace), false, None)?
            .items
            .into_iter()
            .rev()
        {
            names.entry(job.namespace).or_default().push(job.name);
        }
        Ok(names)
    }

    pub fn run(self, action: &Action) -> anyhow::Result<()> {
        let client = self.scope.connection.client()?;
        let selected = self.names_by_namespace(&client, action)?;
        if selected.is_empty() {
            output::note(format_args!("There is nothing to {}.", action.verb));
        }
        for (namespace, names) in selected {
            for batch in names.chunks(BATCH_SIZE) {
                let jobs = JobNames { namespace: namespace.clone(), names: batch.to_vec() };
                let results = client.control_jobs(action.verb, &jobs)?;
                output::print_lines(batch.iter().zip(results).map(|(name, has_changed)| {
                    format!(
                        "job/{name} {}",
                        if has_changed { action.done } else { action.otherwise }
                    )
                }))?;
            }
        }
        Ok(())
    }
}
