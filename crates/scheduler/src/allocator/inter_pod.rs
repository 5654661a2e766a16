//! A group's inter-pod state, as it will be once some pods have gone.

use berth_model::reservation::Reservation;
use berth_planner::InterPodState;

use super::allocations::Running;
use super::request::GroupRequest;
use super::reservations::{is_awaited, nodes_of};
use super::view::View;

impl View {
    /// Adds a running pod to `inter_pod`, or with a `sign` of -1 removes the pod.
    pub fn count_pod(&self, inter_pod: &mut InterPodState, running: &Running, sign: i64) {
        if let Some(node) = self.planner.node(running.placement.node) {
            inter_pod.count(&running.meta.attributes, &node.spec, sign, running.is_terminating);
        }
    }

    pub fn inter_pod_after_evictions(&self, request: &GroupRequest) -> Option<InterPodState> {
        let mut inter_pod = request.inter_pod.clone()?;
        for running in self.allocations.all().filter(|running| running.is_terminating) {
            self.count_pod(&mut inter_pod, running, -1);
        }
        Some(inter_pod)
    }

    /// Whether inter-pod rules let the group start in `reservation`, once the awaited pods have gone.
    pub fn will_satisfy_inter_pod(
        &self,
        request: &GroupRequest,
        reservation: &Reservation,
    ) -> bool {
        let Some(mut inter_pod) = self.inter_pod_after_evictions(request) else { return true };
        for running in nodes_of(reservation).into_iter().flat_map(|node| self.allocations.on(node))
        {
            if !running.is_terminating && is_awaited(running, reservation) {
                self.count_pod(&mut inter_pod, running, -1);
            }
        }
        let members = reservation.members.iter().filter_map(|(uid, placement)| {
            let member = request.group.members.iter().find(|member| member.uid == *uid)?;
            Some((&*member.shape, placement))
        });
        self.planner.satisfies_inter_pod(inter_pod, members)
    }
}
