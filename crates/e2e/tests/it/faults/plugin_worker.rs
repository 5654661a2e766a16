//! Places the groups that ask for seats, beside the batches. The plugin is always so slow that no
//! batch waits for it, and at times so slow that its lease expires.

use std::collections::BTreeMap;

use berth_model::batch::{Batch, Group, GroupResult, Plan, WaitFor};
use berth_model::pod::LaneId;
use berth_model::time::Timestamp;
use berth_scheduler::allocator::plugin_limits::{
    PlanCheck, PluginCapacity, PluginLimits, PluginRequest,
};
use berth_scheduler::allocator::{Effect, Event};

use super::network::Environment;
use super::nodes::{PLUGIN, SEATS, SEATS_IN_ALL};
use super::placer::Placer;

#[derive(Default)]
pub struct PluginWorker {
    task: Option<Task>,
    /// The refusals that have yet to be passed on to the leader.
    unsent: BTreeMap<LaneId, WaitFor>,
}

struct Task {
    /// The holder of the plugin's lease.
    id: u64,
    epoch: i64,
    group: Group,
    due: Timestamp,
    stage: Stage,
}

/// The call of the plugin that a task waits for.
enum Stage {
    Counting(PluginLimits),
    Allocating(Plan),
}

impl PluginWorker {
    pub fn due(&self) -> Option<Timestamp> {
        self.task.as_ref().map(|task| task.due)
    }

    /// Starts a task for the group if it can, and has the leader offer the group again later.
    pub fn offer(&mut self, epoch: i64, group: &Group, env: &mut Environment) -> GroupResult {
        let unsent = self.unsent.remove(&group.members[0].lane);
        let id = env.new_id();
        if unsent.is_none() && self.task.is_none() && env.ledger.acquire_plugin_lease(id) {
            let stage = Stage::Counting(free_seats(group, env));
            self.task = Some(Task { id, epoch, group: group.clone(), due: call_ends(env), stage });
        }
        // At random, so that the group ahead does not always find the task free.
        let retry_at = env.ledger.clock() + env.draw_millis(200..1500);
        let mut wait_for = unsent.unwrap_or_default();
        wait_for.time = wait_for.time.into_iter().chain([retry_at]).min();
        GroupResult::Unschedulable { wait_for, reason: None }
    }

    pub fn step(&mut self, placer: &mut Placer, env: &mut Environment) {
        let Some(mut task) = self.task.take_if(|task| task.due <= env.now) else { return };
        match task.stage {
            Stage::Counting(limits) => match plan_within(&limits, &mut task.group, placer, env) {
                Ok(plan) => {
                    let stage = Stage::Allocating(plan);
                    self.task = Some(Task { due: call_ends(env), stage, ..task });
                    return;
                }
                Err(GroupResult::Unschedulable { wait_for, .. }) => {
                    self.unsent.insert(task.group.members[0].lane, wait_for);
                }
                Err(_) => {}
            },
            // One step, since the real check and commit hold a lock that keeps other commits out.
            Stage::Allocating(plan) => {
                placer.catch_up(env);
                if env.ledger.has_plugin_lease(task.id)
                    && placer.core.still_allows(&task.group, &plan)
                {
                    env.ledger.commit(task.epoch, &plan);
                }
            }
        }
        env.ledger.release_plugin_lease(task.id);
    }
}

fn call_ends(env: &mut Environment) -> Timestamp {
    let longest_millis = if env.draw_fault() { 8000 } else { 100 };
    env.now + env.draw_millis(1..longest_millis)
}

/// What the plugin answers once its records have been brought into line with the ledger.
fn free_seats(group: &Group, env: &Environment) -> PluginLimits {
    let state = env.ledger.state();
    let seated = Vec::from_iter(state.allocations().filter(|row| row.plugin_allocations.is_some()));
    let mut by_node = BTreeMap::new();
    for (name, id) in &state.node_ids {
        let taken = seated.iter().filter(|row| row.placement.node == *id).count();
        by_node.insert(name.clone(), u64::from(SEATS) - taken as u64);
    }
    let total = u64::from(SEATS_IN_ALL) - seated.len() as u64;
    let request = PluginRequest::of_group(group).pop_first().unwrap();
    PluginLimits([(request, PluginCapacity { by_node, total })].into())
}

/// The plan with its seats, or else the group's result.
fn plan_within(
    limits: &PluginLimits,
    group: &mut Group,
    placer: &mut Placer,
    env: &Environment,
) -> Result<Plan, GroupResult> {
    placer.catch_up(env);
    loop {
        limits.exclude_full_nodes(&placer.core, group);
        let batch = Batch { directives: Vec::new(), groups: vec![group.clone()] };
        let mut plan = match placer.core.step(Event::Offered(batch)).pop() {
            Some(Effect::Commit(plan)) => plan,
            Some(Effect::Answer(mut results)) => return Err(results.remove(0)),
            _ => unreachable!("the core commits or answers"),
        };
        placer.finish_batch(Vec::new());
        placer.catch_up(env);
        match limits.check(&placer.core, group, &plan) {
            PlanCheck::PlanAgain => {}
            PlanCheck::Decided(result) => return Err(result),
            PlanCheck::Within(_) if plan.groups[0].members.is_empty() => return Ok(plan),
            PlanCheck::Within(demand) => {
                for pod in demand.into_values().flat_map(|members| members.pods) {
                    plan.plugin_allocations
                        .insert(pod, [(PLUGIN.into(), Default::default())].into());
                }
                return Ok(plan);
            }
        }
    }
}
