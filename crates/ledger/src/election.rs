//! Leader election: waits for the lease of a [`LeaderRole`], and keeps renewing it.

use std::time::Duration;

use berth_runtime::describe;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::{Epoch, Error, LeaderRole, Ledger, Result};

const RENEW_EVERY: Duration = Duration::from_millis(500);

pub struct Election {
    ledger: Ledger,
    role: LeaderRole,
    holder: String,
    lease: Duration,
    has_led: bool,
}

/// One term as leader. The lease is renewed until the guard is dropped.
pub struct LeaderGuard {
    pub fence: Fence,
    /// Stored with each renewal.
    pub notes: watch::Sender<Vec<String>>,
    ledger: Ledger,
    role: LeaderRole,
    /// A separate task, so that a long step of the leader cannot let the lease expire.
    renewal: JoinSet<()>,
}

/// The epoch that a leader's writes carry.
#[derive(Clone)]
pub struct Fence {
    state: watch::Sender<FenceState>,
    holder: String,
}

#[derive(Clone, Copy, PartialEq)]
enum FenceState {
    Current(Epoch),
    /// The ledger may already have the next epoch.
    Advancing(Epoch),
}

impl FenceState {
    fn epoch(self) -> Epoch {
        match self {
            Self::Current(epoch) | Self::Advancing(epoch) => epoch,
        }
    }
}

impl Fence {
    pub fn epoch(&self) -> Epoch {
        self.state.borrow().epoch()
    }

    /// After success, no work sent earlier can commit. After an error, call again.
    pub async fn advance(&self, ledger: &Ledger) -> Result<()> {
        let epoch = self.epoch();
        self.state.send_replace(FenceState::Advancing(epoch));
        let next = ledger.advance_epoch(epoch, &self.holder).await?;
        self.state.send_replace(FenceState::Current(next));
        Ok(())
    }
}

impl Election {
    pub fn new(ledger: &Ledger, role: LeaderRole, holder: &str, lease: Duration) -> Self {
        Self { ledger: ledger.clone(), role, holder: holder.to_owned(), lease, has_led: false }
    }

    /// Calls `while_waiting` after each failed attempt. A standby can drop its notifications
    /// there, since a term begins by reading everything.
    pub async fn win(&mut self, mut while_waiting: impl FnMut()) -> LeaderGuard {
        loop {
            let reclaim = !self.has_led;
            match self.ledger.acquire_leadership(self.role, &self.holder, self.lease, reclaim).await
            {
                Ok(Some(epoch)) => return self.begin_term(epoch),
                Ok(None) => {}
                Err(error) => tracing::warn!("{}", describe(&error)),
            }
            while_waiting();
            sleep(RENEW_EVERY).await;
        }
    }

    fn begin_term(&mut self, epoch: Epoch) -> LeaderGuard {
        self.has_led = true;
        let (notes, latest_notes) = watch::channel(Vec::new());
        let (state, latest_state) = watch::channel(FenceState::Current(epoch));
        let renew = renew_until_deposed(
            self.ledger.clone(),
            self.role,
            self.lease,
            latest_state,
            latest_notes,
        );
        LeaderGuard {
            fence: Fence { state, holder: self.holder.clone() },
            notes,
            ledger: self.ledger.clone(),
            role: self.role,
            renewal: JoinSet::from_iter([renew]),
        }
    }
}

/// Other errors do not end the term: while Postgres is down, nobody can take over.
async fn renew_until_deposed(
    ledger: Ledger,
    role: LeaderRole,
    lease: Duration,
    state: watch::Receiver<FenceState>,
    notes: watch::Receiver<Vec<String>>,
) {
    loop {
        sleep(RENEW_EVERY).await;
        let notes = notes.borrow().clone();
        let epoch = state.borrow().epoch();
        let renewed = ledger.renew_leadership(role, epoch, lease, &notes).await;
        if matches!(renewed, Err(Error::Deposed)) && *state.borrow() == FenceState::Current(epoch) {
            return;
        }
    }
}

impl LeaderGuard {
    /// Returns once another replica leads.
    pub async fn lost(&mut self) {
        self.renewal.join_next().await;
    }

    /// Errors are ignored, since the lease expires anyway.
    pub async fn resign(mut self) {
        self.renewal.shutdown().await;
        let epoch = self.fence.epoch();
        let _ = self.ledger.renew_leadership(self.role, epoch, Duration::ZERO, &[]).await;
    }
}
