//! Starts queue-binding's tasks.

use berth_bus::{Bus, Failure, Server, Topic, pb};
use berth_ledger::Ledger;
use berth_runtime::Shutdown;
use berth_settings::Settings;
use futures_util::future::LocalBoxFuture;
use tokio::task::JoinSet;

use crate::leader::Candidate;
use crate::lookups::Lookups;

/// Completes once the service is ready; the returned tasks run until `shutdown`.
///
/// The future is boxed so that it is compiled here, and not again in each caller.
pub fn start<'a>(
    ledger: Ledger,
    bus: Bus,
    settings: &'a Settings,
    shutdown: &'a Shutdown,
) -> LocalBoxFuture<'a, anyhow::Result<JoinSet<()>>> {
    Box::pin(async move {
        let mut server = Server::new(&bus, shutdown);
        server.serve((ledger.clone(), bus.clone()), publish).await?;
        let lookups = Lookups(ledger.clone());
        server.serve(lookups.clone(), Lookups::binding_of_pod).await?;
        server.serve(lookups.clone(), Lookups::binding_by_name).await?;
        server.serve(lookups.clone(), Lookups::bindings_of_queue).await?;
        server.serve(lookups.clone(), Lookups::annotate).await?;
        server.serve(lookups.clone(), Lookups::available).await?;
        server.serve(lookups.clone(), Lookups::available_to_binding).await?;
        server.serve(lookups, Lookups::check).await?;

        let notifications = bus.listen(&[Topic::Objects, Topic::Finished]).await?;
        let gauge_ledger = ledger.clone();
        berth_runtime::metrics::before_each_scrape(move || {
            Box::pin(crate::gauges::refresh(gauge_ledger.clone()))
        })
        .await;
        let candidate = Candidate {
            instance: settings.instance.clone(),
            settings: settings.queue_binding.clone(),
            ledger,
            bus,
        };
        server.tasks.spawn(candidate.run(notifications, shutdown.clone()));
        Ok(server.tasks)
    })
}

async fn publish(
    (ledger, bus): (Ledger, Bus),
    request: pb::Publish,
) -> Result<pb::Published, Failure> {
    let publication = request.publication.unwrap_or_default().try_into()?;
    let response = berth_submission::publish(&ledger, publication).await?;
    bus.notify(Topic::Objects).await;
    Ok(response.into())
}
