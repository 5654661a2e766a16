//! Standing by, and acting while the lease lasts.

use std::time::Duration;

use berth_bus::{Bus, NewsListener, Topic};
use berth_kube::Api;
use berth_ledger::{Candidacy, Ledger, Mirror, Post};
use berth_runtime::{Settings, Shutdown};
use tokio::task::JoinSet;

use crate::term::Term;

const LEASE: Duration = Duration::from_secs(3);

pub struct Bridge {
    pub api: Api,
    pub ledger: Ledger,
    pub bus: Bus,
    pub settings: Settings,
}

/// Returns once the service is ready; its tasks run until `shutdown`.
pub async fn start(
    ledger: Ledger,
    bus: Bus,
    settings: &Settings,
    shutdown: &Shutdown,
) -> anyhow::Result<JoinSet<()>> {
    let api = Api::connect(settings.kubernetes.kubeconfig.as_deref()).await?;
    let news = bus.listen(&[Topic::Objects, Topic::Placed, Topic::Finished]).await?;
    let bridge = Bridge { api, ledger, bus, settings: settings.clone() };
    Ok(JoinSet::from_iter([bridge.run(news, shutdown.clone())]))
}

impl Bridge {
    async fn run(self, mut news: NewsListener, shutdown: Shutdown) {
        let mut candidacy =
            Candidacy::new(&self.ledger, Post::Bridge, &self.settings.instance, LEASE);
        while let Some(mut office) = shutdown.run_until_cancelled(candidacy.win(&mut news)).await {
            tracing::info!("acting");
            let term = Term::new(&self, Mirror::new(self.ledger.clone(), office.fence.epoch()));
            tokio::select! {
                () = term.run(&mut news, office.notes.clone()) => {}
                () = office.lost() => {}
                () = shutdown.cancelled() => {}
            }
            office.resign().await;
            tracing::info!("no longer acting");
        }
    }
}
