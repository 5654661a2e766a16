//! The ledger: every read and write of Postgres, the only source of truth.
//!
//! Each write is one transaction that also records what it touched in the journal. Services keep
//! their views current by following the journal with a [`ViewFeed`].
//!
//! Queries are checked at compile time against `.sqlx`; run `scripts/prepare-sql` after changing
//! one. sqlx infers nullability from the query plan, so mark every outer-joined column with `?`.
//!
//! The schema is in `migrations/`. Some of it is named differently from its types:
//!
//! | Table or column | Contents |
//! |---|---|
//! | `claims`, `claim_history` | current and ended allocations |
//! | `holds` | reservations |
//! | `node_books`, `queue_books` | usage |
//! | `edition` | the plan version |
//! | `tallies` | counts of pods, nodes and GPUs |
//! | `calls` | responses to recent requests |
//! | `changes` | the audit log |
//! | `listening` | the period in which heartbeats have arrived without a gap |
//! | `node_books.wiring` | the device topology, which just the nodes with an agent have |
//! | `claims.has_agent` | whether the allocation has an executor: an agent or a kubelet |
//! | `claims.leaves_at` | the end of the grace period |
//! | `plugin_turns`, `plugin_doubts` | plugin leases and invalidations |

mod advance_reservations;
mod agents;
mod allocations;
mod arrays;
mod attachments;
mod audit;
mod audit_log;
mod change_feed;
mod connect;
mod counts;
mod dashboard_queries;
mod dependencies;
mod election;
mod error;
mod events;
mod failover;
mod feed;
mod gpu_time;
mod idle_runs;
mod job_records;
mod job_steps;
mod journal;
mod json;
mod leadership;
mod listing;
mod lookups;
mod mirror_feed;
mod node_records;
mod node_resources;
mod notices;
mod object_records;
mod objects;
mod past_runs;
mod past_usage;
mod plugins;
mod pod_records;
mod pruning;
mod queue_records;
mod requests;
mod reservations;
mod revocations;
mod rule_matches;
mod scheduler_rows;
mod secrets;
mod sessions;
mod snapshot;
mod sql;
mod stage;
mod tokens;
mod transaction;
mod usage;
mod wait_reasons;
mod watch;
mod workload_records;
mod workloads;

pub use advance_reservations::CalendarRows;
pub use agents::{OutputPiece, OutputTable, PlacedRun};
pub use arrays::{FoundArray, NewArray};
pub use attachments::{NewAttachment, SMALL_ATTACHMENT_BYTES};
pub use audit::Audit;
pub use audit_log::AuditEvent;
pub use change_feed::{ChangeFeed, ChangedObjects};
pub use counts::{Backlog, Summary};
pub use dashboard_queries::{Overview, PodSearch};
pub use dependencies::NewDependency;
pub use election::{Election, Fence, LeaderGuard};
pub use error::{Error, Result};
pub use feed::ViewFeed;
pub use gpu_time::{BudgetedQueue, UsageDetail};
pub use idle_runs::WatchedRun;
pub use job_records::JobSelection;
pub use leadership::{Epoch, LeaderRole};
pub use listing::{Filter, Key, Records};
pub use mirror_feed::{
    CardHolder, KubeletAgent, MirrorChanges, MirrorContents, MirrorFeed, MirroredAllocation,
};
pub use node_resources::{CheckedNode, NodePage};
pub use notices::{Notice, NoticeKind};
pub use objects::{ByName, ObjectRow};
pub use plugins::{DeclaredNode, PLUGIN_LEASE_DURATION, PluginLease, PluginNode, SentNode};
pub use requests::RequestId;
pub use revocations::RevocationState;
pub use rule_matches::{LabelledPod, PodEvents, RuleWatch};
pub use secrets::StoredData;
pub use stage::Content;
pub use tokens::{ADMIN_TOKEN_NAME, ConfiguredToken, Token, TokenDigest};
pub use transaction::*;
pub use wait_reasons::{ReservationNote, WaitReasons};
pub use watch::{Stale, Watch};
pub use workload_records::WorkloadFilter;
pub use workloads::FoundWorkload;

#[derive(Clone)]
pub struct Ledger {
    pool: sqlx::PgPool,
}
