//! Which pods may be moved now, and how many.

use std::time::Duration;

use berth_model::queue::QueueBlocker;
use berth_model::shape::Shape;
use berth_model::time::Timestamp;
use berth_planner::Movable;

use super::allocations::Running;

use super::lost_work::lost_work;
use super::view::View;

/// The most pods that are moved for one member of a waiting group.
pub const MOVES_PER_MEMBER: usize = 16;
/// So that a pod that saves nothing still finishes.
pub const MOVES_PER_POD: u32 = 3;
const HOUR: Duration = Duration::from_secs(3600);

#[derive(Default)]
pub struct MovablePods<'v> {
    pub pods: Vec<&'v Running>,
    /// When the first pod that only time protects may be moved.
    pub more_at: Option<Timestamp>,
}

impl View {
    /// How many more pods may be moved now, and when that number next rises.
    pub fn moves_left(&mut self) -> (usize, Option<Timestamp>) {
        let now = self.now;
        self.recent_moves.retain(|_, at| *at + HOUR > now);
        let left = self.options.moves_per_hour.saturating_sub(self.recent_moves.len());
        (left, self.recent_moves.values().min().map(|first| *first + HOUR))
    }

    pub fn movable_pods(&self) -> MovablePods<'_> {
        let mut movable = MovablePods::default();
        for running in self.allocations.movable().filter(|running| self.could_move(running)) {
            let times = [
                Some(running.started_at + self.tree.min_run_time(running.leaf)),
                self.recent_moves.get(&running.pod).map(|at| *at + HOUR),
            ];
            match times
                .into_iter()
                .flatten()
                .max()
                .filter(|at| *at > self.now.max(running.started_at))
            {
                Some(at) => movable.more_at = movable.more_at.into_iter().chain([at]).min(),
                None => movable.pods.push(running),
            }
        }
        movable
    }

    /// Whether the pod is sure to start again wherever its shape fits.
    fn could_move(&self, running: &Running) -> bool {
        let meta = &running.meta;
        let Some(shape) = &meta.movable else { return false };
        let queue = self.queues.get(&*running.queue).map(|queue| &queue.spec);
        let mode = self.tree.mode(running.leaf).0;
        let node = running.placement.node;
        meta.moves < MOVES_PER_POD
            && meta.gang.is_none()
            && meta.advance_reservation.is_none()
            && meta.attributes.disruption_budget.as_ref().is_none_or(|budget| budget.allowed > 0)
            && shape.plugins.is_empty()
            && shape.claims.is_none()
            && has_size_of(running, shape)
            && !self.must_avoid_rooms(shape)
            && self.tree.is_within_limits(running.leaf)
            && QueueBlocker::on_start(queue, mode, &meta.attributes.namespace).is_none()
            // The planner's view of such a node is not the sum of its pods.
            && self.reservations.on(node).is_empty()
            && !self.advance.is_hidden_on(node)
            && shape.attributes.inter_pod.is_none()
            && self.allocations.pod_index.inter_pod_state(&[shape], &self.reservations.with_attributes(), &self.planner).is_none()
    }

    pub fn for_planner<'v>(&self, running: &'v Running) -> Movable<'v> {
        Movable {
            shape: running.meta.movable.as_deref().expect("only a pod with a shape is movable"),
            placement: &running.placement,
            cost: lost_work(running, self.now).saturating_add(running.size()),
            keeps_model: self.tree.has_model_quota(running.leaf),
        }
    }
}

/// False once the pod has been resized.
fn has_size_of(running: &Running, shape: &Shape) -> bool {
    shape.resources == running.placement.resources && shape.gpu_milli() == running.gpu_milli
}
