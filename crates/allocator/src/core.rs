//! The deciding part of an allocator.

use std::sync::Arc;

use berth_model::{
    Batch, Changes, Group, HashMap, LaneId, NodeId, PlannedGroup, QueueBook, Shape, Turnover,
    Verdict, WaitFor,
};
use berth_planner::{Planner, Policy, Refused, Request};

/// Each can cost a search, and the batch must be answered before its sender gives up.
const REFUSED_GANGS_MAX: usize = 16;

pub enum Event {
    /// Never between `Offered` and its answer.
    Changed(Changes),
    Offered(Batch),
    /// For each group of the last `Commit`, whether it was placed. If that is unknown, say no.
    Committed(Vec<bool>),
}

pub enum Effect {
    Commit(Vec<PlannedGroup>),
    /// The view of these was wrong, or may be.
    Reread {
        nodes: Vec<NodeId>,
        queues: Vec<String>,
    },
    Answer(Vec<Verdict>),
}

pub struct Core {
    planner: Planner,
    queues: HashMap<String, QueueBook>,
    /// The verdicts that stand if the commit succeeds.
    verdicts: Vec<Verdict>,
    /// The groups being committed, each with its position among the verdicts.
    uncommitted: Vec<(usize, PlannedGroup)>,
}

impl Core {
    pub fn new(policy: Policy, seed: u64) -> Self {
        Self {
            planner: Planner::new(policy, seed),
            queues: HashMap::default(),
            verdicts: Vec::new(),
            uncommitted: Vec::new(),
        }
    }

    /// Tells the policy of pods that arrived before this core was there to see them.
    pub fn remember(&mut self, shape: &Shape, pods: u64) {
        self.planner.learn(shape, pods);
    }

    /// Shows the whole workload in advance to a policy that is defined that way.
    pub fn foresee<'a>(&mut self, workload: impl Iterator<Item = &'a Shape>) {
        self.planner.foresee(workload);
    }

    pub fn node_name(&self, id: NodeId) -> Option<&str> {
        self.planner.node(id).map(|node| node.spec.name.as_str())
    }

    pub fn step(&mut self, event: Event) -> Vec<Effect> {
        match event {
            Event::Changed(changes) => {
                self.take_in(changes);
                Vec::new()
            }
            Event::Offered(batch) => self.plan(batch),
            Event::Committed(placed) => self.settle(&placed),
        }
    }

    fn take_in(&mut self, changes: Changes) {
        if changes.reset {
            self.planner.remove_all_nodes();
            self.queues.clear();
        }
        changes.removed_nodes.into_iter().for_each(|id| self.planner.remove_node(id));
        changes.nodes.into_iter().for_each(|node| self.planner.set_node(node));
        changes.removed_queues.iter().for_each(|name| drop(self.queues.remove(name)));
        for queue in changes.queues {
            self.queues.insert(queue.name, QueueBook { limit: queue.spec.limit, used: queue.used });
        }
        self.planner.note(changes.turnover);
    }

    fn plan(&mut self, batch: Batch) -> Vec<Effect> {
        let mut refused_lanes: HashMap<LaneId, WaitFor> = HashMap::default();
        let mut refused_gangs = 0;
        for group in batch.groups {
            for member in group.members.iter().filter(|member| member.first_try) {
                self.planner.learn(&member.shape, 1);
            }
            let lone_lane = group
                .members
                .first()
                .filter(|_| group.members.len() == 1)
                .map(|member| member.lane);
            let verdict = match lone_lane.and_then(|lane| refused_lanes.get(&lane)) {
                _ if refused_gangs >= REFUSED_GANGS_MAX => Verdict::Retry,
                // Room only shrinks within a batch.
                Some(&wait_for) => Verdict::Refused { wait_for, reason: None },
                None => self.plan_group(group),
            };
            match (&verdict, lone_lane) {
                (Verdict::Refused { wait_for, .. }, Some(lane)) => {
                    refused_lanes.insert(lane, *wait_for);
                }
                (Verdict::Refused { .. }, None) => refused_gangs += 1,
                _ => {}
            }
            self.verdicts.push(verdict);
        }
        match self.uncommitted.is_empty() {
            true => self.settle(&[]),
            false => vec![Effect::Commit(
                self.uncommitted.iter().map(|(_, group)| group.clone()).collect(),
            )],
        }
    }

    fn plan_group(&mut self, Group { queue, need, members, explain }: Group) -> Verdict {
        // The sender is behind: the queue, or some of the pods, have been deleted.
        let Some(quota) =
            self.queues.get_mut(&*queue).filter(|_| (1..=members.len()).contains(&need))
        else {
            return Verdict::Retry;
        };
        let shapes: Vec<&Shape> = members.iter().map(|member| &*member.shape).collect();
        match self.planner.place(Request { queue: &queue, quota, members: &shapes, need, explain })
        {
            Err(Refused { wait_for, reason }) => Verdict::Refused { wait_for, reason },
            Ok(placed) => {
                placed.iter().for_each(|(_, placement)| quota.add(placement));
                self.planner.note(Turnover { started: placed.len() as u64, ended: 0 });
                let members: Vec<_> = placed
                    .into_iter()
                    .map(|(at, placement)| (members[at].clone(), placement))
                    .collect();
                let uids = members.iter().map(|(member, _)| member.uid).collect();
                self.uncommitted.push((
                    self.verdicts.len(),
                    PlannedGroup { queue: Arc::clone(&queue), members },
                ));
                Verdict::Placed(uids)
            }
        }
    }

    fn settle(&mut self, placed: &[bool]) -> Vec<Effect> {
        let mut verdicts = std::mem::take(&mut self.verdicts);
        let (mut nodes, mut queues) = (Vec::new(), Vec::new());
        let mut first_lost = verdicts.len();
        for (at, (position, group)) in std::mem::take(&mut self.uncommitted).into_iter().enumerate()
        {
            if placed.get(at) == Some(&true) {
                continue;
            }
            for (_, placement) in &group.members {
                self.planner.release(placement);
                self.queues
                    .get_mut(&*group.queue)
                    .into_iter()
                    .for_each(|quota| quota.remove(placement));
                nodes.push(placement.node);
            }
            queues.push(group.queue.to_string());
            verdicts[position] = Verdict::Retry;
            first_lost = first_lost.min(position);
        }
        // These were refused for want of room that turned out not to be taken.
        for verdict in verdicts[first_lost..]
            .iter_mut()
            .filter(|verdict| matches!(verdict, Verdict::Refused { .. }))
        {
            *verdict = Verdict::Retry;
        }
        let reread = (!queues.is_empty()).then_some(Effect::Reread { nodes, queues });
        reread.into_iter().chain([Effect::Answer(verdicts)]).collect()
    }
}
