//! The transitions, one file for each subject.

mod agents;
mod cancel;
mod commit;
mod eviction;
mod exit;
mod gangs;
mod gates;
mod idle;
mod jobs;
mod mirror;
mod overlay;
mod replace;
mod resize;
mod retries;
mod runs;
mod shared_claims;
mod submit;
mod usage;

use berth_model::time::Timestamp;

use self::overlay::Overlay;
use crate::command::Command;
use crate::delta::Delta;
use crate::rejection::Rejection;
use crate::state::State;

/// What `command` changes. A row that `state` lacks is taken not to exist.
pub fn transition(state: &State, command: Command, now: Timestamp) -> Result<Delta, Rejection> {
    let mut rows = Overlay::new(state, now);
    match command {
        Command::Submit(workloads) => rows.submit(workloads),
        Command::Edit(edits) => rows.edit(edits)?,
        Command::Commit(plan) => rows.commit(plan),
        Command::Exit(exits) => rows.exit_runs(&exits),
        Command::Expire(pods) => rows.expire(&pods),
        Command::Evict { pods, cause, message } => rows.evict_with_gangs(&pods, cause, message),
        Command::RequeueEvicted(runs) => rows.requeue_evicted(&runs),
        Command::CancelEvictions(pods) => rows.cancel_evictions(&pods),
        Command::MarkIdle(runs) => rows.mark_idle(&runs),
        Command::Delete(pods) => rows.delete_all(pods),
        Command::Cancel { workloads, message } => rows.cancel(workloads, message),
        Command::Hold { workloads, is_held } => rows.hold(workloads, is_held),
        Command::Requeue { workloads, message } => rows.requeue_on_request(workloads, message),
        Command::Throttle(pods) => rows.throttle(&pods),
        Command::EndDependencies(ended) => rows.end_dependencies(&ended),
        Command::EndBackOffs(pods) => rows.end_back_offs(&pods),
        Command::ApplyGates(pods) => rows.apply_gates(&pods),
        Command::UpdateJobs(jobs) => {
            for (job, spec) in jobs {
                rows.update_job(job, spec);
            }
        }
        Command::DeleteJobs(jobs) => rows.delete_jobs(&jobs),
        Command::DeleteUnstartedJob(job) => rows.delete_unstarted_job(job),
        Command::AdvanceJobs(jobs) => rows.advance_jobs(&jobs),
        Command::StopFailedJobs(jobs) => rows.stop_failed_jobs(&jobs),
        Command::EndGangs(ended) => rows.end_gangs(&ended),
        Command::ReportNode { node, report } => rows.report_node(node, report)?,
        Command::ReportRuns { node, events } => rows.report_runs(node, events),
        Command::CheckLeases { nodes, heartbeats, timeouts } => {
            rows.check_leases(nodes, heartbeats, timeouts);
        }
        Command::Drain { node, force } => rows.drain(node, force)?,
        Command::RemoveAgents(nodes) => rows.remove_agents(&nodes),
        Command::RemoveNodes(removals) => rows.remove_nodes(removals),
        Command::ChargeSharedClaims(claims) => rows.charge_shared_claims(&claims),
        Command::AdoptPods(nodes) => rows.adopt_pods(&nodes),
        Command::Resize { pod, action } => rows.resize(pod, action)?,
        Command::SetPluginAllocations { ticket, allocations, undo } => {
            rows.set_plugin_allocations(ticket, allocations, undo)?;
        }
        Command::RemoveMirrored { gone, present } => rows.remove_mirrored(&gone, &present),
        Command::Mirror(pods) => rows.mirror(pods),
        Command::Replace(replacements) => rows.replace(replacements),
        Command::UpdateUsage(update) => rows.update_usage(update)?,
    }
    Ok(rows.into_delta())
}
