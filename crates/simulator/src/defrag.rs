//! What moves could free in a cluster as it stands.

use berth_api::{Defragmentation, PodMove};
use berth_model::error::Refusal;
use berth_model::placement::Placement;
use berth_model::snapshot::Snapshot;

use crate::forecast::ForecastOptions;
use crate::scenario::Scenario;
use crate::world::World;

pub fn defragment(
    snapshot: Snapshot,
    options: ForecastOptions,
) -> Result<Defragmentation, Refusal> {
    let scenario = Scenario::on(snapshot, Vec::new())?;
    let world = World::new(&scenario, options.options);
    let found = world.allocator.defragment();
    let place = |placement: &Placement| {
        let node = &scenario.start.nodes[placement.node.0 as usize];
        let cards = placement.cards.iter().map(|card| &*node.usage.cards[card.slot as usize].id);
        format!("{}/{}", node.name, Vec::from_iter(cards).join(","))
    };
    let moves = found.moves.iter().filter_map(|planned| {
        let allocation = world.pods[planned.pod.number()].allocation.as_ref()?;
        Some(PodMove {
            pod: world.name_of(planned.pod.number(), options),
            queue: allocation.queue.to_string(),
            from: place(&allocation.placement),
            to: place(&planned.to),
            lost_gpu_hours: planned.lost_gpu_hours,
        })
    });
    Ok(Defragmentation {
        movable_pods: found.movable_pods,
        freed_nodes: found
            .freed_nodes
            .iter()
            .map(|node| world.node_name(*node).to_owned())
            .collect(),
        freed_gpus: found.freed_cards,
        moves: moves.collect(),
    })
}
