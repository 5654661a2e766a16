//! The work that an eviction would throw away, and when a fair share is worth that.
//!
//! `docs/sharing.md` gives the rules, and `docs/benchmarks.md` what they come to on a real trace.

use berth_fairness::Seat;
use berth_model::time::Timestamp;

use super::claims::{Claims, Running};

const MINUTE: Millis = 60_000;
const HOUR: Millis = 60 * MINUTE;
/// Work that would lose no more than this gives way at once.
const YOUNG: Millis = 10 * MINUTE;
/// A wait must be this many times the work that it would destroy. Most waits end by themselves, and
/// an evicted pod has to wait again too.
const WAIT_PER_LOSS: i128 = 4;
/// After this, work of any age gives way, so shares converge.
const WAIT_MAX: Millis = 14 * 24 * HOUR;
const DOUBLINGS_MAX: u32 = 20;

/// How much of its run an eviction at `time` would lose.
fn at_risk(claim: &Running, time: Millis) -> Millis {
    let ran = time.saturating_sub(claim.started);
    claim.terms.preemption.checkpoint_every.map_or(ran, |every| ran.min(every))
}

pub fn gpu_hours_at_risk(claim: &Running, now: Millis) -> f64 {
    claim.placement.gpu_micros as f64 / 1e6 * at_risk(claim, now) as f64 / HOUR as f64
}

/// Size times the time that would be lost, doubled for each earlier eviction.
fn weight(claim: &Running, time: Millis) -> i128 {
    let lost = claim.size().saturating_mul(at_risk(claim, time).max(YOUNG).into());
    lost.saturating_mul(1 << claim.terms.evictions.min(DOUBLINGS_MAX))
}

/// Zero for young work that has never been evicted.
pub fn cost(claim: &Running, now: Millis) -> i128 {
    let is_free = at_risk(claim, now) <= YOUNG && claim.terms.evictions == 0;
    if is_free { 0 } else { weight(claim, now) }
}

/// How long a group has waited for its queue's fair share.
#[derive(Clone, Copy)]
pub struct Waited {
    pub since: Millis,
    /// From then on its queue has not started a pod either, of those that still run.
    stalled_since: Millis,
    /// From then on it may evict work of any age.
    pub deadline: Millis,
}

impl Waited {
    pub fn new(claims: &Claims, seat: Seat, since: Millis, now: Millis) -> Self {
        // The latest starts are left out, so that the first pod to evict does not put off the rest.
        let last_start = claims.last_start_before(seat, now.saturating_sub(YOUNG));
        Self {
            since,
            stalled_since: last_start.unwrap_or(0).max(since),
            deadline: since + WAIT_MAX,
        }
    }

    pub fn past_its_deadline(self) -> Self {
        Self { deadline: 0, ..self }
    }

    pub fn is_at_least(self, other: Self) -> bool {
        self.since <= other.since && self.stalled_since <= other.stalled_since
    }

    /// When a group of that size may evict `claims`, which go together.
    pub fn may_evict_at(self, size: i128, claims: &[&Running], now: Millis) -> Millis {
        if claims.iter().all(|claim| cost(claim, now) == 0) {
            return 0;
        }
        // A wait costs the room that the eviction would put to use.
        let gained = size.min(claims.iter().map(|claim| claim.size()).sum()).max(1);
        let wait_for = |weigh: &dyn Fn(&Running) -> i128| {
            let total = claims.iter().map(|claim| weigh(claim)).fold(0, i128::saturating_add);
            (total / gained).saturating_mul(WAIT_PER_LOSS).min(WAIT_MAX.into()) as Millis
        };
        // Work that was there first ages as fast as the wait grows. So for a stalled queue, it counts
        // at the age that it had when the stall began.
        let at_stall = |claim: &Running| {
            weight(claim, if claim.started < self.stalled_since { self.stalled_since } else { now })
        };
        let as_waiter = self.since + wait_for(&|claim| weight(claim, now));
        let as_stalled = self.stalled_since + wait_for(&at_stall);
        as_waiter.min(as_stalled).min(self.deadline)
    }
}
