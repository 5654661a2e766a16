//! The HTTP API in front of the services, and the dashboard. Every route needs a token, but for
//! health, signing in and the OpenAPI document.
//!
//! Reads go straight to Postgres, so a command sees whatever an earlier one was told is done.

mod address;
mod agents;
pub mod api;
mod auth;
mod authority;
mod call;
mod error;
mod foresight;
mod hub;
mod leases;
mod lines;
mod listen;
mod lists;
mod login;
mod logs;
mod nodes;
mod observe;
mod output;
mod overview;
mod pages;
mod permission;
mod queues;
mod rates;
mod resources;
mod revocations;
mod roster;
mod routes;
mod schemas;
mod service_accounts;
mod tokens;
mod turns;
mod usage;
mod watch;
mod writes;

use std::os::unix::fs::DirBuilderExt;
use std::sync::Arc;

use anyhow::Context;
use berth_bus::{Bus, Server, Topic};
use berth_ledger::Ledger;
use berth_settings::LoginSettings;
use berth_runtime::{Settings, Shutdown};
use tokio::task::JoinSet;

use crate::address::Addresses;
use crate::agents::Agents;
use crate::hub::Hub;
use crate::login::{Provider, sso};
use crate::rates::Rates;
use crate::revocations::{AGENTS_TOKEN_NAME, Revocations};
use crate::roster::Roster;
use crate::service_accounts::ServiceAccounts;
use crate::turns::Turns;

struct Gateway {
    ledger: Ledger,
    bus: Bus,
    roster: Arc<Roster>,
    addresses: Addresses,
    revocations: Revocations,
    service_accounts: Option<ServiceAccounts>,
    login: LoginSettings,
    provider: Option<Provider>,
    sign_ons: Turns,
    rates: Rates,
    short_reads: Turns,
    long_reads: Turns,
    forecasts: Turns,
    writes: Turns,
    /// The allocators', which forecasts take to be this gateway's too.
    options: berth_simulator::Options,
    watches: Turns,
    output: output::Store,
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
    if let Some(dir) = &settings.gateway_dir {
        let created = std::fs::DirBuilder::new().recursive(true).mode(0o700).create(dir);
        created.with_context(|| format!("gateway_dir: creating {}", dir.display()))?;
    }
    let revocations = Revocations::new(settings);
    settle_tokens(&ledger, &revocations, settings).await?;
    let oidc = settings.login.oidc.clone();
    let provider = oidc.map(|oidc| Provider::new(oidc, settings.allow_plain_http));
    let (sockets, opened) = tokio::sync::mpsc::unbounded_channel();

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
        addresses: Addresses::restore(settings, sockets).await?,
        revocations,
        service_accounts: ServiceAccounts::connect(settings).await?,
        login: settings.login.clone(),
        provider: provider.transpose().context("oidc_issuer")?,
        sign_ons: Turns::new(sso::AT_ONCE, sso::PER_ADDRESS),
        rates: Rates::new(settings.calls_per_second),
        short_reads: Turns::new(lists::SHORT_READS_MAX, lists::READS_PER_TOKEN),
        long_reads: Turns::new(lists::LONG_READS_MAX, lists::READS_PER_TOKEN),
        forecasts: Turns::new(foresight::AT_ONCE, foresight::PER_TOKEN),
        writes: Turns::new(call::AT_ONCE, call::PER_TOKEN),
        options: berth_simulator::Options::of(settings),
        watches: Turns::new(tokio::sync::Semaphore::MAX_PERMITS, watch::WATCHES_PER_TOKEN),
        output: output::Store::new(settings),
        enforce_rules: settings.enforce_rules,
        shutdown: shutdown.clone(),
    });
    resources::serve(&mut server, &gateway).await?;
    resources::publish_plugin_metrics(gateway.bus.clone()).await;
    let mut tasks = server.tasks;
    listen::start(settings, opened, &routes::router(gateway.clone()), shutdown, &mut tasks).await?;
    let (chores, shutdown) = (
        async move {
            tokio::join!(
                followers.0,
                followers.1,
                leases::keep(&gateway),
                gateway.revocations.follow(&gateway.ledger),
                gateway.output.keep_within_total(&gateway.ledger)
            )
        },
        shutdown.clone(),
    );
    tasks.spawn(async move { _ = shutdown.run_until_cancelled(chores).await });
    Ok(tasks)
}

async fn settle_tokens(
    ledger: &Ledger,
    revocations: &Revocations,
    settings: &Settings,
) -> anyhow::Result<()> {
    ledger.configure_tokens(&revocations.configured).await?;
    // Agents that each have a token of their own must not leave the shared one behind.
    if settings.agents_service_account.is_some() && settings.agents_token.is_none() {
        ledger.revoke_token("(settings)", AGENTS_TOKEN_NAME).await?;
    }
    revocations.check(ledger).await?;
    anyhow::ensure!(
        !ledger.tokens().await?.is_empty(),
        "there is no token yet, so nobody could call: set admin_token (BERTH_ADMIN_TOKEN)"
    );
    Ok(())
}
