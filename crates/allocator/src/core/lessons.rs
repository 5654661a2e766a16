//! What refusing one lone pod has shown that holds for others of its shape, in whichever queue.
//! With many queues, most of a backlog is refused by these.

use std::sync::Arc;

use berth_fairness::{Siblings, Wealth};
use berth_model::{HashMap, Millis, Reason, Shape};

/// A search for victims that failed.
#[derive(Clone, Copy)]
pub struct Failure {
    /// Any sibling that would be as rich fails too.
    pub wealth: Wealth,
    pub had_candidates: bool,
    pub unprotected_at: Option<Millis>,
}

/// They last one batch, in which room only shrinks.
#[derive(Default)]
pub struct Lessons {
    pub failures: HashMap<(Arc<Shape>, Siblings), Failure>,
    pub reasons: HashMap<Arc<Shape>, Reason>,
}
