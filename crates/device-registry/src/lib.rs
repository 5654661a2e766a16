//! Keeps the inventory of nodes and their devices, and the agents' leases and checkpoints. Any number of replicas may run.
//!
//! Every node passes through here to be turned into named cards. A call that holds only nodes is
//! published here too, so the cluster can grow, shrink and be cordoned while queue-binding is away.

mod agents;

use berth_bus::{Bus, Failure, Server, Topic, pb, uuid_from};
use berth_ledger::Ledger;
use berth_model::node::Inventory;
use berth_model::object::Spec;
use berth_runtime::Shutdown;
use tokio::task::JoinSet;

/// Returns once the service is ready; its tasks run until `shutdown`.
pub async fn start(ledger: Ledger, bus: Bus, shutdown: &Shutdown) -> anyhow::Result<JoinSet<()>> {
    let mut server = Server::new(&bus, shutdown);
    server.serve(ledger.clone(), take_inventory).await?;
    let both = (ledger, bus);
    server.serve(both.clone(), publish).await?;
    server.serve(both.clone(), agents::take_report).await?;
    server.serve(both.clone(), agents::renew_leases).await?;
    server.serve(both, agents::maintain).await?;
    Ok(server.tasks)
}

async fn take_inventory(
    ledger: Ledger,
    request: pb::TakeInventory,
) -> Result<pb::Prepared, Failure> {
    let pb::StagedPart { stage, part } = request.part.unwrap_or_default();
    let stage = uuid_from("stage", &stage)?;
    let inventories =
        ledger.staged_objects(stage, part).await?.into_iter().map(|object| match object.spec {
            Spec::Node(node) => Ok(node.inventory()),
            _ => Err(Failure::invalid(format!("{} is not a node", object.key))),
        });
    let inventories: Vec<Inventory> = inventories.collect::<Result<_, _>>()?;
    ledger.set_prepared(stage, part, &inventories).await?;
    Ok(pb::Prepared::default())
}

async fn publish(
    (ledger, bus): (Ledger, Bus),
    request: pb::PublishNodes,
) -> Result<pb::Published, Failure> {
    let answer = ledger.publish(request.publication.unwrap_or_default().try_into()?).await?;
    bus.announce(Topic::Objects).await;
    Ok(answer.into())
}
