//! Starts an allocator's tasks, and answers batches from the bus.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use berth_bus::{Bus, Failure, Server, Topic, pb};
use berth_ledger::{Epoch, Ledger};
use berth_runtime::{Shutdown, describe};
use berth_scheduler::allocator::Options;
use berth_settings::{AllocatorSettings, Settings};
use futures_util::future::LocalBoxFuture;
use tokio::sync::Mutex;
use tokio::task::JoinSet;

use crate::placer::Placer;
use crate::plugin_worker::PluginWorker;
use crate::plugins::Plugins;
use crate::service::Service;
use crate::{observe, resources, wire};

/// An idle replica keeps its view fresh, so that its first batch need not wait for a full read.
const CATCH_UP_EVERY: Duration = Duration::from_secs(1);

fn options(settings: &AllocatorSettings) -> Options {
    Options {
        policy: settings.policy,
        reservation_percent: settings.reservation_percent,
        moves_per_hour: settings.moves_per_hour,
        ..Options::default()
    }
}

/// Completes once the allocator is ready; the returned tasks run until `shutdown`.
///
/// The future is boxed so that it is compiled here, and not again in each caller.
pub fn start<'a>(
    ledger: Ledger,
    bus: Bus,
    settings: &'a Settings,
    shutdown: &'a Shutdown,
) -> LocalBoxFuture<'a, anyhow::Result<JoinSet<()>>> {
    Box::pin(async move {
        observe::register_metrics();
        let plugins = Plugins::load(&settings.allocator)?;
        let placer = Mutex::new(Placer::new(ledger.clone(), options(&settings.allocator)).await?);
        let mut server = Server::new(&bus, shutdown);
        let service = Arc::new(Service { placer, ledger, bus, plugins });

        server.tasks.spawn(keep_view_fresh(service.clone(), shutdown.clone()));
        for plugin in service.plugins.all() {
            let reconciling = plugin.clone().reconcile(service.ledger.clone());
            let shutdown = shutdown.clone();
            server.tasks.spawn(async move {
                shutdown.run_until_cancelled(reconciling).await;
            });
        }
        resources::serve(&mut server, &service).await?;
        let plugin_worker = Arc::new(PluginWorker::new(service.clone()));
        server.serve((service, plugin_worker), place).await?;
        Ok(server.tasks)
    })
}

async fn keep_view_fresh(service: Arc<Service>, shutdown: Shutdown) {
    while shutdown.run_until_cancelled(tokio::time::sleep(CATCH_UP_EVERY)).await.is_some() {
        if let Err(error) = service.synced_placer().await {
            tracing::warn!("{}", describe(&error));
        }
    }
}

/// The ledger is read after the batch arrives. A refusal has then seen every change that
/// queue-binding had seen, so no wake-up is lost.
async fn place(
    (service, plugin_worker): (Arc<Service>, Arc<PluginWorker>),
    request: pb::PlaceBatch,
) -> Result<pb::BatchAnswer, Failure> {
    let epoch = Epoch(request.epoch);
    let received = SystemTime::now();
    let mut batch =
        service.placer.lock().await.shapes.decode_batch(&service.ledger, request).await?;
    let plugin_results = plugin_worker.take_plugin_groups(epoch, &mut batch.groups).await;

    let mut placer = service.synced_placer().await?;
    let now = placer.core.now();
    let directives = batch.directives.len();
    let (mut results, answer) = placer.place(epoch, batch, received).await?;
    drop(placer);
    for (position, result) in plugin_results {
        results.insert(directives + position, result.with_retry_time(now));
    }
    if answer.transaction.is_some() {
        service.bus.notify(Topic::Placed).await;
    }
    Ok(pb::BatchAnswer { verdicts: wire::encode_results(results), ..answer })
}
