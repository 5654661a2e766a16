//! The HTTP API in front of the services. Every route but `/healthz` needs a token.
//!
//! Reads go straight to Postgres, so a command sees whatever an earlier one was told is done.

pub mod api;
mod auth;
mod call;
mod error;
mod reads;
mod roster;
mod writes;

use std::sync::Arc;

use anyhow::Context;
use axum::routing::{get, post};
use axum::serve::ListenerExt;
use axum::{Router, middleware};
use berth_bus::Bus;
use berth_ledger::Ledger;
use berth_runtime::{Settings, Shutdown};
use governor::{DefaultKeyedRateLimiter, Quota, RateLimiter};
use tokio::net::TcpListener;
use tokio::task::JoinSet;

use crate::error::ApiError;
use crate::roster::Roster;

struct Gateway {
    ledger: Ledger,
    bus: Bus,
    roster: Arc<Roster>,
    calls_per_second: u32,
    /// By the token's name.
    rates: DefaultKeyedRateLimiter<String>,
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
    anyhow::ensure!(
        ledger.has_tokens().await?,
        "there is no token yet, so nobody could call: set admin_token (BERTH_ADMIN_TOKEN)"
    );

    let mut tasks = JoinSet::new();
    let roster = Arc::new(Roster::default());
    tasks.spawn(roster.clone().follow(bus.heartbeats().await?, shutdown.clone()));

    let rates = RateLimiter::keyed(Quota::per_second(settings.calls_per_second));
    let gateway = Arc::new(Gateway {
        ledger,
        bus,
        roster,
        calls_per_second: settings.calls_per_second.get(),
        rates,
    });
    let routes = Router::new()
        .route(api::APPLY, post(writes::apply))
        .route(api::DELETE, post(writes::delete))
        .route(api::STATUS, get(reads::status))
        .route(api::AUDIT, get(reads::audit).post(writes::fix))
        .route("/v1/{resource}", get(reads::list))
        .fallback(async || ApiError::not_found("there is no such route"))
        .layer(middleware::from_fn_with_state(gateway.clone(), auth::require_token))
        .route("/healthz", get(async || "ok\n"))
        .with_state(gateway);

    let listener = TcpListener::bind(settings.listen)
        .await
        .with_context(|| format!("listening on {}", settings.listen))?;
    tracing::info!("listening on http://{}", listener.local_addr()?);
    let listener = listener.tap_io(|connection| drop(connection.set_nodelay(true)));
    let serving =
        axum::serve(listener, routes).with_graceful_shutdown(shutdown.clone().cancelled_owned());
    tasks.spawn(async move {
        if let Err(error) = serving.await {
            tracing::error!("serving HTTP: {error}");
        }
    });
    Ok(tasks)
}
