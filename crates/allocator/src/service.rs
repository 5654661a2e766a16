//! The allocator's shell: takes batches and other requests from the bus.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use berth_bus::{Bus, Failure, Server, Topic, pb};
use berth_ledger::{Epoch, Ledger};
use berth_runtime::{Settings, Shutdown, describe};
use tokio::sync::{Mutex, MutexGuard};
use tokio::task::JoinSet;

use crate::placer::Placer;
use crate::plugins::{Desk, Plugins};
use crate::{Options, observe, resources, wire};

/// An idle replica stays warm, so that its first batch does not wait for it to read the cluster.
const CATCH_UP_EVERY: Duration = Duration::from_secs(1);

impl Options {
    pub fn of(settings: &Settings) -> Self {
        Self { policy: settings.policy, hold_percent: settings.hold_percent, ..Self::default() }
    }
}

pub struct Service {
    pub placer: Mutex<Placer>,
    pub ledger: Ledger,
    pub bus: Bus,
    pub plugins: Plugins,
    pub desk: Desk,
}

/// Returns once the allocator is ready; its tasks run until `shutdown`.
pub async fn start(
    ledger: Ledger,
    bus: Bus,
    settings: &Settings,
    shutdown: &Shutdown,
) -> anyhow::Result<JoinSet<()>> {
    observe::register_metrics();
    let plugins = Plugins::load(settings)?;
    let placer = Mutex::new(Placer::new(ledger.clone(), Options::of(settings)).await?);
    let mut server = Server::new(&bus, shutdown);
    let service = Arc::new(Service { placer, ledger, bus, plugins, desk: Desk::default() });

    server.tasks.spawn(stay_warm(service.clone(), shutdown.clone()));
    for plugin in service.plugins.all() {
        let (tending, shutdown) = (service.clone().tend(plugin.clone()), shutdown.clone());
        server.tasks.spawn(async move { _ = shutdown.run_until_cancelled(tending).await });
    }
    resources::serve(&mut server, &service).await?;
    server.serve(service, place).await?;
    Ok(server.tasks)
}

impl Service {
    /// With every change that was committed before this call.
    pub async fn current(&self) -> berth_ledger::Result<MutexGuard<'_, Placer>> {
        let mut placer = self.placer.lock().await;
        placer.catch_up().await.map(|()| placer)
    }
}

async fn stay_warm(service: Arc<Service>, shutdown: Shutdown) {
    while shutdown.run_until_cancelled(tokio::time::sleep(CATCH_UP_EVERY)).await.is_some() {
        if let Err(error) = service.current().await {
            tracing::warn!("{}", describe(&error));
        }
    }
}

/// Reading the ledger after the batch arrives means that a refusal has seen every change that its
/// sender had seen, so no wake-up is lost.
async fn place(service: Arc<Service>, request: pb::PlaceBatch) -> Result<pb::BatchAnswer, Failure> {
    let (epoch, received) = (Epoch(request.epoch), SystemTime::now());
    let mut batch = service.placer.lock().await.shapes.resolve(&service.ledger, request).await?;
    let set_aside = service.see_to_plugins(epoch, &mut batch.groups).await;

    let mut placer = service.current().await?;
    let (now, orders) = (placer.core.now(), batch.orders.len());
    let (mut verdicts, answer) = placer.place(epoch, batch, received).await?;
    drop(placer);
    for (position, verdict) in set_aside {
        verdicts.insert(orders + position, verdict.timed_from(now));
    }
    if answer.transaction.is_some() {
        service.bus.announce(Topic::Placed).await;
    }
    Ok(pb::BatchAnswer { verdicts: wire::verdicts(verdicts), ..answer })
}
