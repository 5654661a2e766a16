//! Starts queue-binding's tasks.

use berth_bus::{Bus, Failure, Server, Topic, pb};
use berth_ledger::Ledger;
use berth_runtime::{Settings, Shutdown};
use tokio::task::JoinSet;

use crate::leader::Candidate;
use crate::manager::Manager;

/// Returns once the service is ready; its tasks run until `shutdown`.
pub async fn start(
    ledger: Ledger,
    bus: Bus,
    settings: &Settings,
    shutdown: &Shutdown,
) -> anyhow::Result<JoinSet<()>> {
    let mut server = Server::new(&bus, shutdown);
    server.serve((ledger.clone(), bus.clone()), publish).await?;
    let manager = Manager(ledger.clone());
    server.serve(manager.clone(), Manager::binding_of_pod).await?;
    server.serve(manager.clone(), Manager::binding_by_name).await?;
    server.serve(manager.clone(), Manager::bindings_of_queue).await?;
    server.serve(manager.clone(), Manager::annotate).await?;
    server.serve(manager.clone(), Manager::available).await?;
    server.serve(manager.clone(), Manager::available_to_binding).await?;
    server.serve(manager, Manager::check).await?;

    let news = bus.listen(&[Topic::Objects, Topic::Finished]).await?;
    let counted = ledger.clone();
    berth_runtime::metrics::before_each_scrape(move || {
        Box::pin(crate::gauges::refresh(counted.clone()))
    })
    .await;
    server
        .tasks
        .spawn(Candidate { settings: settings.clone(), ledger, bus }.run(news, shutdown.clone()));
    Ok(server.tasks)
}

async fn publish(
    (ledger, bus): (Ledger, Bus),
    request: pb::Publish,
) -> Result<pb::Published, Failure> {
    let answer = ledger.publish(request.publication.unwrap_or_default().try_into()?).await?;
    bus.announce(Topic::Objects).await;
    Ok(answer.into())
}
