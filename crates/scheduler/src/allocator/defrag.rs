//! What moves could free, whether or not any group waits.

use berth_model::node::NodeId;
use berth_model::placement::Placement;
use berth_model::pod::PodUid;

use super::Core;
use super::lost_work::gpu_hours_at_risk;

pub struct Move {
    pub pod: PodUid,
    pub to: Placement,
    pub lost_gpu_hours: f64,
}

pub struct Defragmentation {
    pub movable_pods: usize,
    pub freed_nodes: Vec<NodeId>,
    pub freed_cards: usize,
    pub moves: Vec<Move>,
}

impl Core {
    pub fn defragment(&self) -> Defragmentation {
        let view = &self.view;
        let pods = view.movable_pods().pods;
        let movable = Vec::from_iter(pods.iter().map(|running| view.for_planner(running)));
        let found = berth_planner::defragment(view.planner.nodes(), &movable);
        let moves = found.moves.into_iter().map(|(index, to)| Move {
            pod: pods[index].pod,
            to,
            lost_gpu_hours: gpu_hours_at_risk(pods[index], view.now),
        });
        Defragmentation {
            movable_pods: pods.len(),
            freed_nodes: found.nodes,
            freed_cards: found.cards,
            moves: moves.collect(),
        }
    }
}
