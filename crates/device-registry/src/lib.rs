//! Owns nodes: their devices, their agents' reports and leases, cordoning and draining. Any number
//! of replicas may run.
//!
//! Every node passes through here to be turned into named cards. A request that has only nodes is
//! published here too, so the cluster can grow, shrink and be cordoned while queue-binding is away.

mod handlers;
pub mod nodes;
mod validation;

use berth_bus::{Bus, Server};
use berth_ledger::Ledger;
use berth_runtime::Shutdown;
use futures_util::future::LocalBoxFuture;
use tokio::task::JoinSet;

/// Returns once the service is ready. Its tasks run until `shutdown`.
pub fn start(
    ledger: Ledger,
    bus: Bus,
    shutdown: &Shutdown,
) -> LocalBoxFuture<'_, anyhow::Result<JoinSet<()>>> {
    Box::pin(async move {
        let mut server = Server::new(&bus, shutdown);
        server.serve(ledger.clone(), handlers::take_inventory).await?;
        let context = (ledger, bus);
        server.serve(context.clone(), handlers::publish).await?;
        server.serve(context.clone(), handlers::report).await?;
        server.serve(context.clone(), handlers::renew_leases).await?;
        server.serve(context, handlers::maintain).await?;
        Ok(server.tasks)
    })
}
