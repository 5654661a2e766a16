//! The port on which every service answers `/healthz`, `/readyz` and `/metrics`.

use std::net::SocketAddr;
use std::sync::{LazyLock, OnceLock};

use anyhow::Context;
use axum::Router;
use axum::http::{StatusCode, header};
use axum::routing::get;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use prometheus_client::metrics::gauge::Gauge;
use tokio::net::TcpListener;

use crate::Settings;
use crate::metrics::{self, Labelled};

/// Each of the process's dependencies, and whether it is reachable.
pub type Readiness = Vec<(&'static str, bool)>;

type Probe = Box<dyn Fn() -> BoxFuture<'static, Readiness> + Send + Sync>;

static PROBE: OnceLock<Probe> = OnceLock::new();
static DEPENDENCY_UP: LazyLock<Labelled<1, Gauge>> = LazyLock::new(|| {
    metrics::register(
        "dependency_up",
        "Whether this process can reach Postgres, NATS, or for an agent the gateway",
        Labelled::default(),
    )
});

/// The error says why this process is not ready.
pub async fn readiness() -> Result<(), String> {
    let Some(probe) = PROBE.get() else { return Err("starting".to_owned()) };
    let mut missing = Vec::new();
    for (dependency, is_up) in probe().await {
        DEPENDENCY_UP.get_or_create(&[("dependency", dependency.to_lowercase())]).set(is_up.into());
        if !is_up {
            missing.push(dependency);
        }
    }
    match missing[..] {
        [] => Ok(()),
        _ => Err(format!("{} cannot be reached", missing.join(" and "))),
    }
}

pub struct Monitor(SocketAddr);

impl Monitor {
    /// The process is live from now on, but not yet ready. If the default port is taken, as by
    /// another replica, a free one is used.
    pub async fn start(
        settings: &Settings,
        service: &str,
        default_port: u16,
    ) -> anyhow::Result<Self> {
        let listener = match settings.monitor_listen {
            Some(address) => crate::network::listen(address)
                .await
                .with_context(|| format!("monitor_listen: listening on {address}"))?,
            None => {
                TcpListener::bind(
                    &[default_port, 0].map(|port| SocketAddr::from(([127, 0, 0, 1], port)))[..],
                )
                .await?
            }
        };
        let info: Labelled<2, Gauge> =
            metrics::register("build_info", "Which service this is", Labelled::default());
        info.get_or_create(&[
            ("service", service.to_owned()),
            ("version", env!("CARGO_PKG_VERSION").to_owned()),
        ])
        .set(1);
        metrics::before_each_scrape(|| readiness().map(drop).boxed()).await;

        let ready = async || match readiness().await {
            Ok(()) => (StatusCode::OK, "ok\n".to_owned()),
            Err(why) => (StatusCode::SERVICE_UNAVAILABLE, format!("{why}\n")),
        };
        let routes = Router::new()
            .route("/healthz", get(async || "ok\n"))
            .route("/readyz", get(ready))
            .route(
                "/metrics",
                get(async || {
                    ([(header::CONTENT_TYPE, metrics::CONTENT_TYPE)], metrics::scrape().await)
                }),
            );
        let address = listener.local_addr()?;
        tracing::info!("metrics and health are at http://{address}");
        tokio::spawn(axum::serve(listener, routes).into_future());
        Ok(Self(address))
    }

    /// Marks the service as started. From now on `probe` decides its readiness.
    pub fn set_readiness_probe(
        &self,
        probe: impl Fn() -> BoxFuture<'static, Readiness> + Send + Sync + 'static,
    ) {
        PROBE.get_or_init(|| Box::new(probe));
    }

    /// `HOST:PORT`, as seen from another machine.
    pub fn address(&self) -> String {
        if !self.0.ip().is_unspecified() {
            return self.0.to_string();
        }
        format!("{}:{}", crate::host_name(), self.0.port())
    }
}
