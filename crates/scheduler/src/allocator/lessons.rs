//! What refusing one lone pod has shown that holds for others of its shape, in whichever queue.
//! With many queues, most of a backlog is refused by these.

use std::sync::Arc;

use berth_fairness::{Seat, Siblings, Wealth};
use berth_model::constraints::Constraints;
use berth_model::reason::Reason;
use berth_model::shape::Shape;
use berth_model::time::Timestamp;
use berth_model::HashMap;

use super::cost::Waited;

/// A search for victims that failed.
#[derive(Clone, Copy)]
pub struct Failure {
    /// Any sibling that would be as rich, and has waited no longer, fails too.
    pub wealth: Wealth,
    pub waited: Waited,
    pub had_candidates: bool,
    pub unprotected_at: Option<Millis>,
    pub worthwhile_at: Option<Millis>,
}

/// They last one batch, in which room only shrinks.
#[derive(Default)]
pub struct Lessons {
    pub failures: HashMap<(Arc<Shape>, Siblings), Failure>,
    pub reasons: HashMap<Arc<Shape>, Reason>,
    /// What evicting for a shape's fair share would lose, if nothing but that cost stands in the way.
    pub losses: HashMap<(Arc<Shape>, Seat), Option<String>>,
    /// The queues that hold the most GPUs where pods with these constraints may run.
    pub holders: HashMap<Arc<Constraints>, String>,
}
