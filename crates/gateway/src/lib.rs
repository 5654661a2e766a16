//! The HTTP API in front of the services, and the dashboard. Every route needs a token, but for
//! health, signing in, the OpenAPI document, and a supervisor's end of a stream, which has its own secret.
//!
//! Reads go straight to Postgres, so a read sees every write that has been acknowledged.
//!
//! The doc comments of handlers and of query parameters are published in the OpenAPI document, and
//! a handler's name is its operation id unless `operation_id` gives another.

mod address;
mod agents;
mod auth;
mod authority;
mod capacity_api;
mod concurrency;
mod error;
mod fit;
mod forecast;
mod instances;
mod job_credentials;
mod jobs;
mod leases;
mod lines;
mod listen;
mod lists;
mod login;
mod logs;
mod nodes;
mod notifier;
mod observe;
mod output;
mod overview;
mod pages;
mod permission;
mod queues;
mod rate_limits;
mod revocations;
mod routes;
mod secrets;
mod service_accounts;
mod staged_write;
mod streams;
mod tokens;
mod usage;
mod watch;
mod writes;

use std::os::unix::fs::DirBuilderExt;
use std::sync::Arc;

use anyhow::Context;
use berth_bus::{Bus, Server, Topic};
use berth_ledger::Ledger;
use berth_runtime::Shutdown;
use berth_settings::{GatewaySettings, LoginSettings, Settings};
use futures_util::future::LocalBoxFuture;
use futures_util::{FutureExt, StreamExt};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;

use crate::address::Addresses;
use crate::agents::Agents;
use crate::concurrency::ConcurrencyLimit;
use crate::fit::EmptyNodes;
use crate::instances::Instances;
use crate::login::{Provider, sso};
use crate::notifier::Notifier;
use crate::rate_limits::RateLimits;
use crate::revocations::{AGENTS_TOKEN_NAME, Revocations};
use crate::secrets::{Keyring, attachments};
use crate::service_accounts::ServiceAccounts;
use crate::streams::{PeerListener, Streams};

struct Gateway {
    ledger: Ledger,
    bus: Bus,
    instances: Arc<Instances>,
    addresses: Addresses,
    revocations: Revocations,
    service_accounts: Option<ServiceAccounts>,
    login: LoginSettings,
    provider: Option<Provider>,
    sso_requests: ConcurrencyLimit,
    rate_limits: RateLimits,
    short_reads: ConcurrencyLimit,
    long_reads: ConcurrencyLimit,
    forecasts: ConcurrencyLimit,
    writes: ConcurrencyLimit,
    direct_writes: Semaphore,
    /// The allocators' options, for forecasts. They are assumed to match this gateway's settings.
    allocator_options: berth_simulator::Options,
    usage_half_life: Option<std::time::Duration>,
    /// How long GPU time is kept, on the same assumption.
    usage_history: std::time::Duration,
    watches: ConcurrencyLimit,
    output: output::Store,
    notifier: Arc<Notifier>,
    agents: Agents,
    keyring: Arc<Keyring>,
    transfers: ConcurrencyLimit,
    streams: Streams,
    empty_nodes: EmptyNodes,
    dashboard: pages::Dashboard,
    enforce_rules: bool,
    shutdown: Shutdown,
}

type GatewayState = axum::extract::State<Arc<Gateway>>;

/// Returns once the gateway listens. The returned tasks run until `shutdown`.
///
/// The future is boxed so that its body is compiled here, and not again in the caller's crate.
pub fn start<'a>(
    ledger: Ledger,
    bus: Bus,
    settings: &'a Settings,
    shutdown: &'a Shutdown,
) -> LocalBoxFuture<'a, anyhow::Result<JoinSet<()>>> {
    Box::pin(start_tasks(ledger, bus, settings, shutdown))
}

async fn start_tasks(
    ledger: Ledger,
    bus: Bus,
    all_settings: &Settings,
    shutdown: &Shutdown,
) -> anyhow::Result<JoinSet<()>> {
    let settings = &all_settings.gateway;
    if let Some(dir) = &settings.dir {
        let created = std::fs::DirBuilder::new().recursive(true).mode(0o700).create(dir);
        created.with_context(|| format!("gateway_dir: creating {}", dir.display()))?;
    }
    let revocations = Revocations::new(settings);
    configure_tokens(&ledger, &revocations, settings).await?;
    let oidc = settings.login.oidc.clone();
    let provider = oidc.map(|oidc| Provider::new(oidc, settings.allow_plain_http));
    let (sockets, opened) = tokio::sync::mpsc::unbounded_channel();

    let mut server = Server::new(&bus, shutdown);
    let instances = Arc::new(Instances::default());
    server.tasks.spawn(instances.clone().follow(bus.heartbeats().await?, shutdown.clone()));
    let notifier = Arc::new(Notifier::default());
    let notifications = bus.listen(&[Topic::Objects, Topic::Placed, Topic::Finished]).await?;
    let follow_journal = notifier.clone().follow_journal(ledger.clone(), notifications);
    let follow_output = notifier.clone().follow_output(bus.output_notifications().await?);
    let keyring = Keyring::new(&ledger, &bus, settings)?;
    server.serve(keyring.clone(), Keyring::answer).await?;
    let awaited_streams = bus.awaited_streams().await?;
    let retention = &all_settings.queue_binding.retention;
    let gateway = Arc::new(Gateway {
        keyring,
        transfers: ConcurrencyLimit::new(attachments::CONCURRENT_MAX, attachments::PER_TOKEN),
        streams: Streams::new(PeerListener::bind(all_settings).await?),
        empty_nodes: EmptyNodes::new(&ledger),
        notifier,
        agents: Agents::new(settings),
        dashboard: pages::Dashboard::new(&ledger, settings),
        ledger,
        bus,
        instances,
        addresses: Addresses::restore(settings, sockets).await?,
        revocations,
        service_accounts: ServiceAccounts::connect(all_settings).await?,
        login: settings.login.clone(),
        provider: provider.transpose().context("oidc_issuer")?,
        sso_requests: ConcurrencyLimit::new(sso::CONCURRENT_MAX, sso::PER_ADDRESS),
        rate_limits: RateLimits::new(settings.calls_per_second),
        short_reads: ConcurrencyLimit::new(lists::SHORT_READS_MAX, lists::READS_PER_TOKEN),
        long_reads: ConcurrencyLimit::new(lists::LONG_READS_MAX, lists::READS_PER_TOKEN),
        forecasts: ConcurrencyLimit::new(forecast::CONCURRENT_MAX, forecast::PER_TOKEN),
        writes: ConcurrencyLimit::new(staged_write::CONCURRENT_MAX, staged_write::PER_TOKEN),
        direct_writes: Semaphore::new(jobs::direct_write::CONCURRENT_MAX),
        allocator_options: forecast::allocator_options(&all_settings.allocator),
        usage_half_life: all_settings.queue_binding.usage_half_life,
        usage_history: retention.usage_history.max(retention.history),
        watches: ConcurrencyLimit::new(Semaphore::MAX_PERMITS, watch::WATCHES_PER_TOKEN),
        output: output::Store::new(settings),
        enforce_rules: settings.enforce_rules,
        shutdown: shutdown.clone(),
    });
    capacity_api::serve(&mut server, &gateway).await?;
    capacity_api::publish_plugin_metrics(gateway.bus.clone()).await;
    let mut tasks = server.tasks;
    listen::start(settings, opened, &routes::router(gateway.clone()), shutdown, &mut tasks).await?;
    let peers = streams::serve_peers(gateway.clone(), awaited_streams.boxed());
    tasks.spawn(shutdown.clone().run_until_cancelled_owned(peers).map(drop));
    let background = async move {
        tokio::join!(
            follow_journal,
            follow_output,
            gateway.keyring.sync_forever(),
            leases::renew_forever(&gateway),
            gateway.revocations.follow(&gateway.ledger),
            gateway.output.keep_within_total(&gateway.ledger)
        )
    };
    let shutdown = shutdown.clone();
    tasks.spawn(async move { _ = shutdown.run_until_cancelled(background).await });
    Ok(tasks)
}

async fn configure_tokens(
    ledger: &Ledger,
    revocations: &Revocations,
    settings: &GatewaySettings,
) -> anyhow::Result<()> {
    ledger.configure_tokens(&revocations.configured).await?;
    // Once each agent has a service account's token, the shared token must stop working.
    if settings.agents_service_account.is_some() && settings.agents_token.is_none() {
        ledger.revoke_token("(settings)", AGENTS_TOKEN_NAME).await?;
    }
    revocations.sync(ledger).await?;
    anyhow::ensure!(
        !ledger.tokens().await?.is_empty(),
        "there is no token yet, so nobody could use the API: set admin_token (BERTH_ADMIN_TOKEN)"
    );
    Ok(())
}
