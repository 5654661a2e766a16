//! Leader election: a replica stands by, and leads while it has the lease.

use std::time::Duration;

use berth_bus::{Bus, NotificationListener, Topic};
use berth_kube::Api;
use berth_ledger::{Election, LeaderRole, Ledger};
use berth_runtime::Shutdown;
use berth_settings::Settings;
use berth_submission::Mirror;
use futures_util::future::BoxFuture;
use tokio::task::JoinSet;

use crate::bridge::Bridge;
use crate::leader::Leader;

const LEASE: Duration = Duration::from_secs(3);

/// Returns once the service is ready; its tasks run until `shutdown`.
pub fn start<'a>(
    ledger: Ledger,
    bus: Bus,
    settings: &'a Settings,
    shutdown: &'a Shutdown,
) -> BoxFuture<'a, anyhow::Result<JoinSet<()>>> {
    Box::pin(async move {
        let api = Api::connect(settings.kubernetes.kubeconfig.as_deref()).await?;
        let kinds =
            berth_kube::read_workload_kinds(settings.kubernetes.workload_kinds_file.as_deref())?;
        let listener = bus.listen(&[Topic::Objects, Topic::Placed, Topic::Finished]).await?;
        let bridge = Bridge {
            api,
            ledger,
            bus,
            instance: settings.instance.clone(),
            settings: settings.kubernetes.clone(),
            // Watches borrow their resources' names for as long as the process runs.
            kinds: Box::leak(Box::new(kinds)),
        };
        Ok(JoinSet::from_iter([run(bridge, listener, shutdown.clone())]))
    })
}

async fn run(bridge: Bridge, mut listener: NotificationListener, shutdown: Shutdown) {
    let mut election =
        Election::new(&bridge.ledger, LeaderRole::KubeBridge, &bridge.instance, LEASE);
    while let Some(mut guard) =
        shutdown.run_until_cancelled(election.win(|| listener.clear())).await
    {
        tracing::info!("acting");
        let leader = Leader::new(&bridge, Mirror::new(bridge.ledger.clone(), guard.fence.epoch()));
        tokio::select! {
            () = leader.run(&mut listener, guard.notes.clone()) => {}
            () = guard.lost() => {}
            () = shutdown.cancelled() => crate::finalizer::release_queues(&bridge.api).await,
        }
        crate::metrics::METRICS.reset();
        guard.resign().await;
        tracing::info!("no longer acting");
    }
}
