//! The cluster of the Fill and Drop protocols, which places or refuses each pod as it arrives.

use berth_model::changes::Churn;
use berth_model::placement::Placement;
use berth_model::shape::Shape;
use berth_model::usage::QueueUsage;
use berth_planner::{Movable, MoveRequest, Planner};
use berth_scheduler::allocator::{MOVES_PER_MEMBER, MOVES_PER_POD};

use crate::scenario::demand;

/// No time passes, so this takes the place of an allocator's hourly bound on moves.
const PODS_PLACED_PER_MOVE: usize = 10;

/// A pod that has yet to leave.
struct Offered<'a> {
    shape: &'a Shape,
    /// `None` if it was refused.
    placement: Option<Placement>,
    moves: u32,
}

/// Demand is in thousandths of a GPU.
pub struct ProtocolCluster<'a> {
    planner: Planner,
    present: Vec<Offered<'a>>,
    /// The demand of the pods that are present, refused ones included.
    pub wanted: u64,
    pub allocated: u64,
    pub placed: usize,
    pub moves: usize,
}

impl<'a> ProtocolCluster<'a> {
    pub fn new(planner: Planner) -> Self {
        Self { planner, present: Vec::new(), wanted: 0, allocated: 0, placed: 0, moves: 0 }
    }

    pub fn pods(&self) -> usize {
        self.present.len()
    }

    pub fn remove(&mut self, position: usize) {
        let Offered { shape, placement, .. } = self.present.swap_remove(position);
        self.wanted -= demand(shape);
        if let Some(placement) = placement {
            self.release(shape, &placement);
            self.planner.record_churn(Churn { started: 0, ended: 1 });
            self.allocated -= demand(shape);
        }
    }

    pub fn offer(&mut self, shape: &'a Shape, may_move: bool) {
        self.planner.record_arrivals(shape, 1);
        let mut placement = self.planner.choose(shape).map(|choice| choice.placement);
        if placement.is_none() && may_move {
            placement = self.make_room(shape);
        }
        self.wanted += demand(shape);
        if let Some(placement) = &placement {
            self.allocate(shape, placement);
            self.planner.record_churn(Churn { started: 1, ended: 0 });
            self.allocated += demand(shape);
            self.placed += 1;
        }
        self.present.push(Offered { shape, placement, moves: 0 });
    }

    fn allocate(&mut self, shape: &Shape, placement: &Placement) {
        self.planner.allocate(placement);
        if shape.preemption.is_movable {
            self.planner.count_movable(placement, 1);
        }
    }

    fn release(&mut self, shape: &Shape, placement: &Placement) {
        self.planner.release(placement);
        if shape.preemption.is_movable {
            self.planner.count_movable(placement, -1);
        }
    }

    /// Moves pods for `shape`, as an allocator would, and gives the place that they leave.
    fn make_room(&mut self, shape: &Shape) -> Option<Placement> {
        let moves_left = self.placed / PODS_PLACED_PER_MOVE - self.moves;
        if moves_left == 0 {
            return None;
        }
        let may_move = |pod: &Offered| pod.shape.preemption.is_movable && pod.moves < MOVES_PER_POD;
        let candidates = self.present.iter().enumerate().filter(|(_, pod)| may_move(pod));
        let (positions, movable): (Vec<usize>, Vec<Movable>) = candidates
            .filter_map(|(position, pod)| {
                let placement = pod.placement.as_ref()?;
                let cost = placement.gpu_micros;
                Some((position, Movable { shape: pod.shape, placement, cost, keeps_model: false }))
            })
            .unzip();
        let request = MoveRequest {
            members: &[shape],
            domain: &Vec::from_iter(0..self.planner.nodes().len()),
            quota: &QueueUsage::default(),
            movable: &movable,
            moves_max: MOVES_PER_MEMBER.min(moves_left),
        };
        let (mut placements, moves) = self.planner.make_room(&request)?;
        for (index, to) in &moves {
            let pod = &mut self.present[positions[*index]];
            pod.moves += 1;
            let moved = pod.shape;
            let from = pod.placement.replace(to.clone())?;
            self.release(moved, &from);
            self.allocate(moved, to);
        }
        self.moves += moves.len();
        placements.pop().map(|(_, placement)| placement)
    }
}
