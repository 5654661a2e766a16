//! The commands that a transition calls for, which run later in the same transaction.
//!
//! They are separate commands so that a ledger loads a whole gang or Job only when one fails, and
//! takes its locks in one order: pods, then Jobs, then usage.

use std::collections::BTreeMap;
use std::mem::take;

use berth_model::node::NodeId;
use berth_model::pod::PodUid;
use uuid::Uuid;

use crate::command::{Command, UsageUpdate};
use crate::job::EndedIndex;
use crate::pod::JobUid;

#[derive(Clone, Debug, Default)]
pub struct FollowUps {
    /// Members of gangs that have failed or been cancelled, and that no controller replaces, and
    /// leaders that have succeeded.
    pub(crate) ended_gang_members: Vec<PodUid>,
    pub(crate) failed_jobs: Vec<JobUid>,
    /// Pods whose gates have changed.
    pub(crate) gated_pods: Vec<PodUid>,
    pub(crate) jobs_to_advance: BTreeMap<JobUid, Vec<EndedIndex>>,
    /// The shared claims that may have lost the pod that was charged for them, and where.
    pub(crate) shared_claims: Vec<(NodeId, Uuid)>,
    pub usage: UsageUpdate,
    pub(crate) joined_nodes: Vec<String>,
}

impl FollowUps {
    pub fn append(&mut self, other: Self) {
        self.ended_gang_members.extend(other.ended_gang_members);
        self.failed_jobs.extend(other.failed_jobs);
        self.gated_pods.extend(other.gated_pods);
        for (job, ended) in other.jobs_to_advance {
            self.jobs_to_advance.entry(job).or_default().extend(ended);
        }
        self.shared_claims.extend(other.shared_claims);
        self.usage.append(other.usage);
        self.joined_nodes.extend(other.joined_nodes);
    }

    /// The next command that may create or end pods.
    pub fn pop_for_pods(&mut self) -> Option<Command<'static>> {
        if !self.gated_pods.is_empty() {
            Some(Command::ApplyGates(take(&mut self.gated_pods)))
        } else if !self.ended_gang_members.is_empty() {
            Some(Command::EndGangs(take(&mut self.ended_gang_members)))
        } else if !self.failed_jobs.is_empty() {
            Some(Command::StopFailedJobs(take(&mut self.failed_jobs)))
        } else if !self.jobs_to_advance.is_empty() {
            Some(Command::AdvanceJobs(take(&mut self.jobs_to_advance)))
        } else {
            None
        }
    }

    pub fn pop(&mut self) -> Option<Command<'static>> {
        if let Some(command) = self.pop_for_pods() {
            Some(command)
        } else if !self.shared_claims.is_empty() {
            Some(Command::ChargeSharedClaims(take(&mut self.shared_claims)))
        } else if !self.usage.is_empty() {
            Some(Command::UpdateUsage(take(&mut self.usage)))
        } else if !self.joined_nodes.is_empty() {
            // Once the node's usage is locked, no placement can come between.
            Some(Command::AdoptPods(take(&mut self.joined_nodes)))
        } else {
            None
        }
    }
}
