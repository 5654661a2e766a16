//! Standing by, and acting while the lease lasts.

use std::time::Duration;

use berth_bus::{Bus, NewsListener, Topic};
use berth_kube::Api;
use berth_ledger::{Error, Ledger, Mirror};
use berth_runtime::{Settings, Shutdown, describe};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::term::Term;

const LEASE: Duration = Duration::from_secs(3);
const RENEW_EVERY: Duration = Duration::from_millis(500);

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
        let mut is_new = true;
        while let Some(mirror) =
            shutdown.run_until_cancelled(self.stand_by(is_new, &mut news)).await
        {
            is_new = false;
            tracing::info!("acting");
            let (notes, noted) = watch::channel(Vec::new());
            // In a task of its own, so that a long pass cannot let the lease run out.
            let mut lease = JoinSet::from_iter([keep_lease(mirror.clone(), noted)]);
            tokio::select! {
                () = Term::new(&self, mirror.clone()).run(&mut news, notes) => {}
                _ = lease.join_next() => {}
                () = shutdown.cancelled() => {}
            }
            lease.shutdown().await;
            let _ = mirror.renew(Duration::ZERO, &[]).await;
            tracing::info!("no longer acting");
        }
    }

    async fn stand_by(&self, is_new: bool, news: &mut NewsListener) -> Mirror {
        loop {
            match self.ledger.try_to_mirror(&self.settings.instance, LEASE, is_new).await {
                Ok(Some(mirror)) => return mirror,
                Ok(None) => {}
                Err(error) => tracing::warn!("{}", describe(&error)),
            }
            news.clear();
            sleep(RENEW_EVERY).await;
        }
    }
}

/// Returns once another acts.
async fn keep_lease(mirror: Mirror, noted: watch::Receiver<Vec<String>>) {
    loop {
        let notes = noted.borrow().clone();
        if let Err(Error::Deposed) = mirror.renew(LEASE, &notes).await {
            return;
        }
        sleep(RENEW_EVERY).await;
    }
}
