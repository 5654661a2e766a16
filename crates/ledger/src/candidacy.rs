//! Standing by for a [`Post`], and keeping it.

use std::time::Duration;

use berth_bus::NewsListener;
use berth_runtime::describe;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::{Epoch, Error, Ledger, Post, Result};

const RENEW_EVERY: Duration = Duration::from_millis(500);

pub struct Candidacy {
    ledger: Ledger,
    post: Post,
    holder: String,
    lease: Duration,
    has_served: bool,
}

/// One term, whose lease is renewed until this is dropped.
pub struct Office {
    pub fence: Fence,
    /// Stored with each renewal.
    pub notes: watch::Sender<Vec<String>>,
    ledger: Ledger,
    post: Post,
    /// A task of its own, so that a long step of the holder cannot let the lease run out.
    renewing: JoinSet<()>,
}

/// The epoch that an office's writes carry.
#[derive(Clone)]
pub struct Fence {
    /// With whether it is being advanced, and so may no longer be the ledger's.
    state: watch::Sender<(Epoch, bool)>,
    holder: String,
}

impl Fence {
    pub fn epoch(&self) -> Epoch {
        self.state.borrow().0
    }

    /// Once this succeeds, no work that was sent before can commit any more. Until then it must be repeated.
    pub async fn advance(&self, ledger: &Ledger) -> Result<()> {
        let epoch = self.epoch();
        self.state.send_replace((epoch, true));
        self.state.send_replace((ledger.advance_epoch(epoch, &self.holder).await?, false));
        Ok(())
    }
}

impl Candidacy {
    pub fn new(ledger: &Ledger, post: Post, holder: &str, lease: Duration) -> Self {
        Self { ledger: ledger.clone(), post, holder: holder.to_owned(), lease, has_served: false }
    }

    /// News that comes meanwhile is dropped, since a term begins by reading everything.
    pub async fn win(&mut self, news: &mut NewsListener) -> Office {
        let (ledger, post, lease) = (self.ledger.clone(), self.post, self.lease);
        let epoch = loop {
            match ledger.take_post(post, &self.holder, lease, !self.has_served).await {
                Ok(Some(epoch)) => break epoch,
                Ok(None) => {}
                Err(error) => tracing::warn!("{}", describe(&error)),
            }
            news.clear();
            sleep(RENEW_EVERY).await;
        };
        self.has_served = true;
        let (notes, noted) = watch::channel(Vec::new());
        let fence =
            Fence { state: watch::Sender::new((epoch, false)), holder: self.holder.clone() };
        let state = fence.state.subscribe();
        // While Postgres is away nobody can take over, so the term goes on.
        let renew = async move {
            loop {
                sleep(RENEW_EVERY).await;
                let notes = noted.borrow().clone();
                let (epoch, _) = *state.borrow();
                let renewed = ledger.renew_post(post, epoch, lease, &notes).await;
                if matches!(renewed, Err(Error::Deposed)) && *state.borrow() == (epoch, false) {
                    return;
                }
            }
        };
        Office {
            fence,
            notes,
            ledger: self.ledger.clone(),
            post,
            renewing: JoinSet::from_iter([renew]),
        }
    }
}

impl Office {
    /// Returns once another has the post.
    pub async fn lost(&mut self) {
        self.renewing.join_next().await;
    }

    /// If this fails, the lease runs out by itself.
    pub async fn resign(mut self) {
        self.renewing.shutdown().await;
        let _ = self.ledger.renew_post(self.post, self.fence.epoch(), Duration::ZERO, &[]).await;
    }
}
