//! What the refusal of one lone pod shows about other pods with its fit key, in any queue. With many
//! queues, most of a backlog is refused from this cache.

use std::sync::Arc;

use berth_fairness::{LeafId, ShareRatio, SiblingGroup};
use berth_model::HashMap;
use berth_model::constraints::Constraints;
use berth_model::reason::Reason;
use berth_model::shape::FitKey;
use berth_model::time::Timestamp;

use super::lost_work::FairShareWait;

/// A search for victims that failed. A sibling queue's search fails too, if the sibling's share
/// ratio is as high and its group has waited no longer.
#[derive(Clone, Copy)]
pub struct FailedSearch {
    pub share_ratio: ShareRatio,
    pub wait: FairShareWait,
    pub had_candidates: bool,
    pub unprotected_at: Option<Timestamp>,
    pub worthwhile_at: Option<Timestamp>,
}

/// Valid for one batch, during which free capacity only shrinks.
#[derive(Default)]
pub struct FailureCache {
    pub searches: HashMap<(Arc<FitKey>, SiblingGroup), FailedSearch>,
    /// The pods for which no moves make room, each with the time at which more may be moved.
    pub moves: HashMap<Arc<FitKey>, Option<Timestamp>>,
    pub reasons: HashMap<Arc<FitKey>, Reason>,
    /// Describes the work that a fair-share eviction would lose, if only that cost prevents it.
    pub lost_work: HashMap<(Arc<FitKey>, LeafId), Option<String>>,
    /// Names the queues that use the most GPUs where pods with these constraints may run.
    pub top_gpu_users: HashMap<Arc<Constraints>, String>,
}
