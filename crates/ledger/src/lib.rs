//! The ledger: every read and write of Postgres, the only source of truth.
//!
//! Each write is one transaction that also records, in the journal, what it touched. Services keep
//! their views current by following that journal with a [`Feed`].

/// SQL for a time as RFC 3339 text.
macro_rules! rfc3339 {
    ($column:literal) => {
        concat!("to_char(", $column, r#" AT TIME ZONE 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS"Z"')"#)
    };
}

/// SQL for a time as milliseconds since 1970.
macro_rules! millis {
    ($column:literal) => {
        concat!("(date_part('epoch', ", $column, ") * 1000)::bigint")
    };
}

/// What the queues know of a pod `p`, with its claim `c`.
macro_rules! queued_columns {
    () => {
        concat!(
            "uid, lane, namespace, p.queue, binding, shape, priority, arrival, outcome, c.state, ",
            millis!("coalesce(requeued_at, created_at)"),
            ", duration_ms, preemptions"
        )
    };
}

/// Those of a `ClaimRow`, from `c`.
macro_rules! claim_columns {
    () => {
        "pod, c.queue, c.node, c.resources::text, cards::text, gpu_micros, c.model, cores"
    };
}

mod agents;
mod audit;
mod books;
mod calls;
mod candidacy;
mod census;
mod changes;
mod claims;
mod commit;
mod connect;
mod error;
mod events;
mod evictions;
mod failures;
mod feed;
mod holds;
mod housekeeping;
mod jobs;
mod journal;
mod leadership;
mod lookups;
mod mirror;
mod modes;
mod node_resources;
mod objects;
mod plugins;
mod pods;
mod premises;
mod pruning;
mod publish;
mod queues;
mod reading;
mod resize;
mod revocations;
mod row_stream;
mod rule_matches;
mod sessions;
mod sights;
mod snapshot;
mod stage;
mod tokens;
mod usage;
mod vanishing;
mod views;
mod waits;
mod watch;
mod write;

pub use agents::{Leases, NodeAction, OutputPiece, OutputTable, Stirred, Stirs};
pub use audit::Audit;
pub use calls::Asker;
pub use candidacy::{Candidacy, Fence, Office};
pub use census::{Backlog, Summary};
pub use commit::{Committed, Started};
pub use error::{Error, Result};
pub use feed::{Feed, Interest};
pub use leadership::{Epoch, Post};
pub use mirror::{KubeletAgent, Mirror, MirrorFeed, MirrorNews, MirroredClaim, MirroredPod, Waits};
pub use node_resources::{CheckedNode, NodePage};
pub use plugins::{PluginNode, PluginTurn, StatedNode, TURN_LASTS, ToldNode};
pub use resize::{ResizeOutcome, ResizeTicket, ResizeWish, RunningPod, Undo};
pub use revocations::{RevocationState, TokenDigest};
pub use rule_matches::{LabelledPod, PodEvents, RuleWatch};
pub use sights::PodSearch;
pub use stage::Content;
pub use tokens::{ADMIN_TOKEN_NAME, ConfiguredToken, Token};
pub use usage::BudgetedQueue;
pub use views::{Filter, Key, Records};
pub use watch::{Stale, Watch};

#[derive(Clone)]
pub struct Ledger {
    pool: sqlx::PgPool,
}
