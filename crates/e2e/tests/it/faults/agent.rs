//! A node's agent and its processes: what really uses the cards, whatever the ledger says.

use std::collections::BTreeMap;

use berth_model::pod::Outcome;
use berth_model::run::RunId;
use berth_model::time::Timestamp;
use berth_model::placement::Placement;
use rand::RngExt;

use super::ledger::{Ending, node_id};
use super::network::{Message, Surroundings};
use super::workload::Workload;

/// Longer than any pod's grace period.
const SLOWEST_DEATH: Millis = 4000;

pub struct Run {
    pub name: String,
    pub placement: Placement,
    pub ends: Millis,
    ending: Ending,
    was_told_to_stop: bool,
}

/// It keeps its state on disk, so a crash is to it only a pause.
#[derive(Default)]
pub struct Agent {
    pub runs: BTreeMap<RunId, Run>,
}

impl Agent {
    /// Takes its orders, and reports each ended run that they still list.
    pub fn step(&mut self, node: usize, workload: &Workload, around: &mut Surroundings) -> Millis {
        let claims = around.ledger.model.claims.values();
        let orders: Vec<_> = claims
            .filter(|row| row.claim.placement.node == node_id(node))
            .map(|row| (row.name.clone(), row.attempt, row.claim.clone()))
            .collect();
        let now = around.now;
        for (name, attempt, claim) in orders {
            let id = RunId { pod: claim.pod, attempt };
            let run = self.runs.entry(id).or_insert_with(|| {
                let ends =
                    now + workload.group_of(&name).runs_for + around.random.random_range(0..1500);
                let (ends, ending) = match around.is_unlucky() {
                    _ if claim.leaves.is_some() => (now, Ending::Stopped),
                    true if around.random.random() => (now, Ending::Returned),
                    true => (now + (ends - now) / 2, Ending::Exited(Outcome::Failed)),
                    false => (ends, Ending::Exited(Outcome::Succeeded)),
                };
                Run {
                    name,
                    placement: claim.placement.clone(),
                    ends,
                    ending,
                    was_told_to_stop: false,
                }
            });
            if run.ends <= now {
                around.send(Message::RunEnded { node, run: id, ending: run.ending });
            } else if claim.leaves.is_some() && !std::mem::replace(&mut run.was_told_to_stop, true)
            {
                run.ends = run.ends.min(now + around.random.random_range(0..SLOWEST_DEATH));
                run.ending = Ending::Stopped;
            }
        }
        now + around.random.random_range(100..600)
    }
}
