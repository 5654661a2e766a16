//! Which rows each command needs, and in which order they are locked.

mod cluster;
mod gangs_and_jobs;
mod pods;

use std::collections::BTreeSet;

use berth_lifecycle::command::{Replacement, UsageUpdate};
use berth_lifecycle::pod::{JobUid, WorkloadId};
use berth_lifecycle::{Command, State};
use berth_model::batch::Plan;
use berth_model::node_info::Lease;
use berth_model::pod::{Outcome, PodUid};
use berth_model::run::{Report, RunEvent, RunId};
use berth_model::{HashMap, HashSet, names};
use sqlx::PgConnection;

pub use self::gangs_and_jobs::JobPods;
use self::pods::NodePods;
use crate::sql::column;
use crate::usage::LockedUsage;
use crate::{Result, reservations};

/// The state for one command, with what only Postgres needs to know of those rows.
#[derive(Default)]
pub struct Loaded {
    pub state: State,
    pub locked_usage: Option<LockedUsage>,
    /// The traceparents of the pods that are followed in a trace.
    pub traces: HashMap<PodUid, String>,
    /// The Jobs whose template is stored once, and not with each pod.
    pub jobs_with_template: HashSet<JobUid>,
}

pub struct Loader<'c> {
    connection: &'c mut PgConnection,
    pub loaded: Loaded,
}

pub async fn rows_for(connection: &mut PgConnection, command: &Command<'_>) -> Result<Loaded> {
    let mut loader = Loader::new(connection);
    match command {
        Command::Submit(_) => {}
        Command::Edit(edits) => loader.lock_pods(column(edits, |edit| edit.uid)).await?,
        Command::Commit(plan) => loader.for_commit(plan).await?,
        Command::Exit(exits) => loader.lock_pods(column(exits, |(run, _)| run.pod)).await?,
        Command::RequeueEvicted(runs) => loader.lock_pods(column(runs, |run| run.pod)).await?,
        Command::MarkIdle(runs) => loader.lock_pods(column(runs, |(run, _)| run.pod)).await?,
        Command::Expire(pods) | Command::Delete(pods) | Command::EndBackOffs(pods) => {
            loader.lock_pods(pods.clone()).await?
        }
        Command::Cancel { workloads, .. }
        | Command::Hold { workloads, .. }
        | Command::Requeue { workloads, .. } => loader.for_workloads(workloads).await?,
        Command::Throttle(pods) => loader.lock_pods(column(pods, |(uid, _)| *uid)).await?,
        Command::EndDependencies(ended) => {
            loader.for_workloads(&column(ended, |ended| ended.dependent)).await?
        }
        Command::ApplyGates(pods) => {
            loader.lock_pods(pods.clone()).await?;
            loader.read_templates(pods).await?;
        }
        Command::Evict { pods, .. } => loader.lock_with_gangs(pods, Vec::new()).await?,
        Command::CancelEvictions(pods) => {
            loader.lock_pods(pods.clone()).await?;
            reservations::plan_version(loader.connection, true).await?;
            loader.read_reservations(None).await?;
        }
        Command::UpdateJobs(jobs) => {
            let suspended = jobs.iter().filter(|(_, spec)| spec.suspended).map(|(job, _)| *job);
            loader.lock_pods_of_jobs(&Vec::from_iter(suspended), JobPods::Unfinished).await?;
            loader.lock_jobs(&column(jobs, |(job, _)| *job)).await?;
        }
        Command::DeleteJobs(jobs) => loader.lock_pods_of_jobs(jobs, JobPods::All).await?,
        Command::DeleteUnstartedJob(job) => loader.lock_pods_of_jobs(&[*job], JobPods::All).await?,
        Command::AdvanceJobs(jobs) => {
            loader.lock_jobs(&Vec::from_iter(jobs.keys().copied())).await?
        }
        Command::StopFailedJobs(jobs) => {
            // The Job is locked already. The pods that are failing report their exits meanwhile,
            // each with its own lock and waiting for the Job's, so they must be left alone.
            loader.lock_pods_of_jobs(jobs, JobPods::NotFailing).await?;
            loader.lock_jobs(jobs).await?;
        }
        Command::EndGangs(failed) => loader.for_incomplete_gangs(failed).await?,
        Command::ReportNode { node, report } => loader.for_node_report(node, report).await?,
        Command::ReportRuns { node, events } => loader.for_run_reports(node, events).await?,
        Command::CheckLeases { nodes, .. } => loader.for_leases(nodes).await?,
        Command::Drain { node, .. } => {
            let pods = loader.pods_on_nodes(&[(*node).to_owned()], NodePods::All).await?;
            loader.lock_with_gangs(&pods, Vec::new()).await?;
        }
        Command::RemoveAgents(nodes) => loader.for_removal(nodes, NodePods::WithExecutor).await?,
        Command::RemoveNodes(removals) => {
            let nodes = column(removals, |removal| removal.key.name.clone());
            let is_forced = removals.iter().any(|removal| removal.force);
            let pods = if is_forced { NodePods::All } else { NodePods::WithExecutor };
            loader.for_removal(&nodes, pods).await?;
        }
        Command::AdoptPods(nodes) => {
            let pods = loader.pods_on_nodes(nodes, NodePods::WithoutExecutor).await?;
            loader.lock_pods(pods).await?;
        }
        Command::ChargeSharedClaims(claims) => {
            let pods = loader.pods_sharing(claims).await?;
            loader.lock_pods(pods).await?;
        }
        Command::Resize { pod, .. } => loader.for_resize(*pod).await?,
        Command::SetPluginAllocations { ticket, .. } => {
            loader.lock_pods(vec![PodUid(ticket.pod)]).await?
        }
        Command::RemoveMirrored { gone, present } => {
            loader.lock_pods([gone.clone(), column(present, |(uid, _)| *uid)].concat()).await?;
        }
        Command::Mirror(pods) => {
            loader.lock_pods(column(pods, |pod| pod.uid)).await?;
            let nodes: BTreeSet<_> =
                pods.iter().filter_map(|pod| pod.template.node.clone()).collect();
            loader.read_node_ids(&Vec::from_iter(nodes)).await?;
        }
        Command::Replace(replacements) => loader.for_replacements(replacements).await?,
        Command::UpdateUsage(update) => loader.for_usage(update).await?,
    }
    Ok(loader.loaded)
}

impl<'c> Loader<'c> {
    pub fn new(connection: &'c mut PgConnection) -> Self {
        Self { connection, loaded: Loaded::default() }
    }

    /// A Job's pods are locked before the Job, as an exit locks them.
    async fn for_workloads(&mut self, workloads: &[WorkloadId]) -> Result<()> {
        let (mut pods, mut jobs) = (Vec::new(), Vec::new());
        for workload in workloads {
            match *workload {
                WorkloadId::Pod(uid) => pods.push(uid),
                WorkloadId::Job(uid) => jobs.push(uid),
            }
        }
        let of_jobs = self.pods_of_jobs(&jobs, JobPods::Unfinished).await?;
        self.lock_with_gangs(&pods, of_jobs).await?;
        self.lock_jobs(&jobs).await
    }

    async fn for_commit(&mut self, plan: &Plan) -> Result<()> {
        let mut pods = Vec::new();
        let mut queues = BTreeSet::new();
        let mut nodes = BTreeSet::new();
        let mut reservation_ids = Vec::new();
        for group in &plan.groups {
            let placed = group.members.iter().map(|(member, placement)| (&member.uid, placement));
            let reserved = group.reservation.iter().flat_map(|reservation| &reservation.members);
            for (uid, placement) in placed.chain(reserved.map(|(uid, placement)| (uid, placement)))
            {
                pods.push(*uid);
                nodes.insert(placement.node);
            }
            if !group.members.is_empty() {
                queues.insert(&*group.queue);
            }
            pods.extend(group.evictions.iter().map(|eviction| eviction.pod));
            reservation_ids.extend(group.ended_reservations.iter().map(|id| id.0));
            reservation_ids.extend(group.new_reservations().map(|reservation| reservation.id().0));
            nodes.extend(group.moves.iter().flat_map(|it| it.placements()).map(|it| it.node));
        }
        self.lock_pods(pods).await?;
        self.count_members_of_partial_gangs(plan).await?;
        self.lock_usage_with_limits(queues, nodes).await?;

        // Whoever reserves on these nodes locks their usage, so a batch that only places needs no
        // lock on the version.
        let raises_version = plan.groups.iter().any(|group| plan.raises_version(group));
        self.loaded.state.plan_version =
            reservations::plan_version(self.connection, raises_version).await?;
        if !reservation_ids.is_empty() {
            self.read_reservations(Some(&reservation_ids)).await?;
        }
        let preempted = plan.groups.iter().flat_map(|group| group.preempted_nodes());
        self.read_other_allocations_on(&Vec::from_iter(preempted), NodePods::All).await
    }

    /// Whatever evicts a gang locks its waiting pods too, so the counts cannot fall for that reason.
    async fn count_members_of_partial_gangs(&mut self, plan: &Plan) -> Result<()> {
        let parts = plan.groups.iter().filter(|group| group.size() > 0);
        let parts: Vec<_> =
            parts.filter_map(|group| Some((group.meta.gang.as_deref()?, group.size()))).collect();
        self.read_bindings(parts.iter().map(|(gang, _)| (*gang).clone()).collect()).await?;
        let mut incomplete = BTreeSet::new();
        for (gang, size) in parts {
            let binding = self.loaded.state.bindings.get(gang);
            if binding.is_some_and(|binding| size < binding.spec.min_member as usize) {
                incomplete.insert(gang.clone());
            }
        }
        self.count_other_members(&incomplete).await
    }

    async fn for_incomplete_gangs(&mut self, failed: &[PodUid]) -> Result<()> {
        self.lock_pods(failed.to_vec()).await?;
        self.read_bindings_of_pods().await?;
        // No other gang can fail: one that needs one member is complete for as long as it has any.
        let bindings = self.loaded.state.bindings.values();
        let gangs = bindings
            .filter(|binding| binding.spec.min_member > 1 && binding.spec.replace_within.is_none());
        let gangs = gangs.map(|binding| binding.key.clone()).collect();
        let members = self.unfinished_members(&gangs).await?;
        self.lock_pods(members).await?;
        self.count_other_members(&gangs).await
    }

    async fn for_node_report(&mut self, node: &str, report: &Report) -> Result<()> {
        let nodes = [node.to_owned()];
        self.lock_agents(&nodes).await?;
        let agent = self.loaded.state.agents.get(node);
        let is_routine = agent.is_some_and(|agent| agent.lease == Lease::Ready)
            && report.info.is_none()
            && report.machine.is_none()
            && !report.is_shutting_down;
        if is_routine {
            return Ok(());
        }
        if agent.is_none() {
            // They are adopted after the node's usage is locked, which is too late to wait for a pod.
            let pods = self.pods_on_nodes(&nodes, NodePods::WithoutExecutor).await?;
            self.lock_pods(pods).await?;
        }
        self.read_node_specs(&nodes).await?;
        let failed = report.info.iter().flat_map(|info| info.failed_gpus());
        let failed: Vec<String> = failed.map(|(_, id, _)| id.to_owned()).collect();
        if failed.is_empty() {
            return Ok(());
        }
        let pods = self.pods_on_cards(node, &failed).await?;
        self.lock_with_gangs(&pods, Vec::new()).await
    }

    /// The caller has locked the node's agent, so no other report can come between.
    async fn for_run_reports(&mut self, node: &str, events: &[(RunId, RunEvent)]) -> Result<()> {
        let mut with_gangs = Vec::new();
        let mut unlisted = Vec::new();
        let mut resized = Vec::new();
        let mut wants_devices = false;
        for (run, event) in events {
            match event {
                // The members of a gang often fail together. Each report would otherwise lock one
                // of them, and wait for the others.
                RunEvent::Status(status) if status.outcome == Some(Outcome::Failed) => {
                    with_gangs.push(run.pod);
                }
                RunEvent::Status(_) => {}
                RunEvent::Rejected(_) => with_gangs.push(run.pod),
                RunEvent::Unlisted(_) => unlisted.push(run.pod),
                RunEvent::DevicesAllocated(devices) => {
                    wants_devices |= devices.iter().any(|devices| devices.resource != names::GPU);
                }
            }
            if matches!(event, RunEvent::Status(status) if status.resized.is_some()) {
                resized.push(run.pod);
            }
        }
        self.read_node_ids(&[node.to_owned()]).await?;
        self.lock_with_gangs(&with_gangs, column(events, |(run, _)| run.pod)).await?;
        self.read_templates(&resized).await?;
        self.read_last_ended_attempts(&unlisted).await?;
        if wants_devices {
            let node = Vec::from_iter(self.loaded.state.node_ids.get(node).copied());
            self.read_other_allocations_on(&node, NodePods::WithExecutor).await?;
        }
        Ok(())
    }

    async fn for_leases(&mut self, nodes: &[String]) -> Result<()> {
        self.lock_agents(nodes).await?;
        self.read_node_specs(nodes).await?;
        self.read_heartbeat_window().await?;
        let agents = self.loaded.state.agents.iter();
        let not_ready = agents.filter(|(_, agent)| agent.lease != Lease::Ready);
        let not_ready: Vec<String> = not_ready.map(|(node, _)| node.clone()).collect();
        let pods = self.pods_on_nodes(&not_ready, NodePods::WithExecutor).await?;
        self.lock_with_gangs(&pods, Vec::new()).await
    }

    async fn for_removal(&mut self, nodes: &[String], pods: NodePods) -> Result<()> {
        self.lock_agents(nodes).await?;
        let pods = self.pods_on_nodes(nodes, pods).await?;
        self.lock_pods(pods).await
    }

    async fn for_resize(&mut self, pod: PodUid) -> Result<()> {
        self.lock_pods(vec![pod]).await?;
        let Some(allocation) = self.loaded.state.allocation_of(pod) else { return Ok(()) };
        let queue = allocation.queue.clone();
        let node = allocation.placement.node;
        self.read_templates(&[pod]).await?;
        self.read_node_and_agent(node).await?;
        self.lock_usage_with_limits([&*queue].into(), [node].into()).await?;
        self.read_reservations(None).await
    }

    async fn for_replacements(&mut self, replacements: &[Replacement]) -> Result<()> {
        let pods =
            replacements.iter().flat_map(|replacement| [replacement.old, replacement.new.uid]);
        self.lock_pods(pods.collect()).await?;
        let state = &self.loaded.state;
        let outgrows = |replacement: &Replacement| {
            state
                .allocation_of(replacement.old)
                .is_some_and(|old| replacement.outgrows(&old.placement))
        };
        if !replacements.iter().any(outgrows) {
            return Ok(());
        }
        // All the usage that will change, so that no row is locked later and out of order.
        let queues: BTreeSet<_> = state.allocations().map(|old| old.queue.clone()).collect();
        let nodes = state.allocations().map(|old| old.placement.node).collect();
        self.lock_usage_with_limits(queues.iter().map(|queue| &**queue).collect(), nodes).await
    }

    async fn for_usage(&mut self, update: &UsageUpdate) -> Result<()> {
        if !update.prebound.is_empty() {
            self.lock_pods(column(&update.prebound, |pod| pod.uid)).await?;
            self.read_queue_specs().await?;
            let gangs = update.prebound.iter().filter_map(|pod| pod.lane.gang());
            self.read_bindings(gangs.map(|gang| (*gang).clone()).collect()).await?;
        }
        let state = &self.loaded.state;
        let charged = update.prebound.iter().map(|pod| state.queue_to_charge(&pod.lane));
        let changed = update.queues.iter().map(|(name, _)| name.as_str());
        let named_queues: BTreeSet<String> = charged.chain(changed).map(str::to_owned).collect();
        let mut listed = BTreeSet::new();
        let named_nodes = update.node_names().filter(|name| listed.insert(*name));
        let named_nodes: Vec<String> = named_nodes.map(str::to_owned).collect();
        self.create_usage_rows(&Vec::from_iter(named_queues.iter().cloned()), &named_nodes).await?;
        self.read_node_ids(&named_nodes).await?;

        let mut queues: BTreeSet<&str> = named_queues.iter().map(String::as_str).collect();
        let mut nodes: BTreeSet<_> = self.loaded.state.node_ids.values().copied().collect();
        for (queue, placement) in &update.released {
            queues.insert(queue);
            nodes.insert(placement.node);
        }
        let locked = LockedUsage::lock(self.connection, queues, nodes).await?;
        self.set_usage(locked);
        Ok(())
    }
}
