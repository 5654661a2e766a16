//! The HTTP API in front of the services, and the dashboard. Every route needs a token, but for
//! health, signing in and the OpenAPI document.
//!
//! Reads go straight to Postgres, so a command sees whatever an earlier one was told is done.

mod agents;
pub mod api;
mod auth;
mod call;
mod error;
mod foresight;
mod hub;
mod lines;
mod listen;
mod lists;
mod logs;
mod nodes;
mod observe;
mod overview;
mod pages;
mod permission;
mod queues;
mod resources;
mod roster;
mod routes;
mod schemas;
mod tokens;
mod usage;
mod watch;
mod writes;

use std::sync::Arc;

use berth_bus::{Bus, Server, Topic};
use berth_ledger::Ledger;
use berth_runtime::{Settings, Shutdown};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;

use crate::agents::Agents;
use crate::auth::Rates;
use crate::hub::Hub;
use crate::roster::Roster;
use crate::watch::Watchers;

struct Gateway {
    ledger: Ledger,
    bus: Bus,
    roster: Arc<Roster>,
    rates: Rates,
    long_reads: Arc<Semaphore>,
    forecasts: Arc<Semaphore>,
    writes: Semaphore,
    /// The allocators', which forecasts take to be this gateway's too.
    options: berth_simulator::Options,
    watchers: Watchers,
    hub: Arc<Hub>,
    agents: Agents,
    dashboard: pages::Dashboard,
    enforce_rules: bool,
    shutdown: Shutdown,
}

type Shared = axum::extract::State<Arc<Gateway>>;

/// Returns once it listens; its tasks run until `shutdown`.
pub async fn start(
    ledger: Ledger,
    bus: Bus,
    settings: &Settings,
    shutdown: &Shutdown,
) -> anyhow::Result<JoinSet<()>> {
    if let Some(token) = &settings.admin_token {
        ledger.set_admin_token(token.expose()).await?;
    }
    if let Some(token) = &settings.agents_token {
        ledger.set_agents_token(token.expose()).await?;
    }
    anyhow::ensure!(
        !ledger.tokens().await?.is_empty(),
        "there is no token yet, so nobody could call: set admin_token (BERTH_ADMIN_TOKEN)"
    );

    let mut server = Server::new(&bus, shutdown);
    let roster = Arc::new(Roster::default());
    server.tasks.spawn(roster.clone().follow(bus.heartbeats().await?, shutdown.clone()));
    let hub = Arc::new(Hub::default());
    let news = bus.listen(&[Topic::Objects, Topic::Placed, Topic::Finished]).await?;
    let followers = (
        hub.clone().follow_journal(ledger.clone(), news),
        hub.clone().follow_output(bus.printers().await?),
    );
    let gateway = Arc::new(Gateway {
        hub,
        agents: Agents::new(settings),
        dashboard: pages::Dashboard::new(&ledger, settings),
        ledger,
        bus,
        roster,
        rates: Rates::new(settings.calls_per_second),
        long_reads: Arc::new(Semaphore::new(lists::LONG_READS_MAX)),
        forecasts: Arc::new(Semaphore::new(foresight::AT_ONCE)),
        writes: Semaphore::new(call::AT_ONCE),
        options: berth_simulator::Options::of(settings),
        watchers: Watchers::default(),
        enforce_rules: settings.enforce_rules,
        shutdown: shutdown.clone(),
    });
    resources::serve(&mut server, &gateway).await?;
    resources::publish_plugin_metrics(gateway.bus.clone()).await;
    let mut tasks = server.tasks;
    listen::start(settings, &routes::router(gateway.clone()), shutdown, &mut tasks).await?;
    let (chores, shutdown) = (
        async { tokio::join!(followers.0, followers.1, agents::keep_leases(gateway)) },
        shutdown.clone(),
    );
    tasks.spawn(async move { _ = shutdown.run_until_cancelled(chores).await });
    Ok(tasks)
}
