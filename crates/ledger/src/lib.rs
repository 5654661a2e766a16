//! The ledger: every read and write of Postgres, the only source of truth.
//!
//! Each write is one transaction that also records, in the journal, what it touched. Services keep
//! their views current by following that journal with a [`Feed`].

mod audit;
mod books;
mod claims;
mod commit;
mod connect;
mod error;
mod feed;
mod housekeeping;
mod jobs;
mod journal;
mod leadership;
mod lookups;
mod objects;
mod pods;
mod publish;
mod rule_matches;
mod stage;
mod tokens;
mod views;
mod waits;
mod write;

pub use audit::Audit;
pub use commit::Committed;
pub use error::{Error, Result};
pub use feed::{Feed, Interest};
pub use leadership::Epoch;
pub use rule_matches::{LabelledPod, PodEvents, RuleWatch};
pub use stage::Content;
pub use views::{Filter, Records, Summary};

#[derive(Clone)]
pub struct Ledger {
    pool: sqlx::PgPool,
}
