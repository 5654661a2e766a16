//! The work that an eviction would throw away, and when a fair share is worth the loss.
//!
//! `docs/sharing.md` gives the rules, and `docs/benchmarks.md` their effect on a real trace.

use std::time::Duration;

use berth_fairness::LeafId;
use berth_model::amounts::MICROS_PER_GPU;
use berth_model::time::{Timestamp, millis};

use super::allocations::{Allocations, Running};

const HOUR: Duration = Duration::from_secs(3600);
const NEVER: Duration = Duration::from_secs(100 * 365 * 24 * 3600);
/// A pod that would lose no more than this much of its run can be evicted at once.
const NEGLIGIBLE_LOSS: Duration = Duration::from_secs(10 * 60);
/// A wait must be this many times the work that an eviction would destroy. Most waits end by
/// themselves, and an evicted pod has to wait again too.
const WAIT_PER_LOSS: i128 = 16;
/// After this long a wait, a queue whose excess has run as long loses work of any age.
pub const WAIT_MAX: Duration = Duration::from_secs(14 * 24 * 3600);
/// For each earlier eviction of a pod. Its cost grows slowly, since to spare it another pod loses more work.
const COST_GROWTH: f64 = 1.1;
const WAIT_GROWTH: f64 = 2.0;
/// A large victim costs less than its size, since later work uses the rest of the room that it frees.
const SIZE_EXPONENT: f64 = 0.75;
const EVICTIONS_COUNTED: u32 = 20;

/// How much of a pod's run an eviction at `time` would lose.
fn time_at_risk(running: &Running, time: Timestamp) -> Duration {
    let ran = time.since(running.started_at);
    running.meta.preemption.checkpoint_every.map_or(ran, |every| ran.min(every))
}

pub fn gpu_hours_at_risk(running: &Running, now: Timestamp) -> f64 {
    running.placement.gpu_micros as f64 / 1e6 * millis(time_at_risk(running, now)) as f64
        / millis(HOUR) as f64
}

/// A pod's size times the milliseconds that it would lose, and more if it will likely end soon.
fn weight(running: &Running, time: Timestamp) -> f64 {
    let at_risk = time_at_risk(running, time).max(NEGLIGIBLE_LOSS);
    let estimated_end = running.frees_at.filter(|_| running.allocation.frees_at().is_none());
    let nearness = estimated_end.map_or(1.0, |end| {
        let ran = time.since(running.started_at) + NEGLIGIBLE_LOSS;
        ran.div_duration_f64(end.since(time) + NEGLIGIBLE_LOSS).sqrt().sqrt()
    });
    running.size() as f64 * millis(at_risk) as f64 * nearness
}

/// `weight`, times `growth` for each earlier eviction.
fn grown(weight: f64, growth: f64, running: &Running) -> i128 {
    (weight * growth.powi(running.meta.evictions.min(EVICTIONS_COUNTED) as i32)) as i128
}

fn is_free_to_evict(running: &Running, now: Timestamp) -> bool {
    time_at_risk(running, now) <= NEGLIGIBLE_LOSS && running.meta.evictions == 0
}

/// The weight of the work that an eviction would lose. Zero for a young pod that has never been
/// evicted.
pub fn lost_work(running: &Running, now: Timestamp) -> i128 {
    if is_free_to_evict(running, now) {
        return 0;
    }
    let discount = (running.size() as f64 / MICROS_PER_GPU as f64).powf(SIZE_EXPONENT - 1.0);
    grown(weight(running, now) * discount, COST_GROWTH, running)
}

/// How long a group has waited for its queue's fair share.
#[derive(Clone, Copy)]
pub struct FairShareWait {
    pub queued_at: Timestamp,
    /// Since this moment the group has waited, and its queue has started no pod that still runs.
    stalled_since: Timestamp,
    /// From this moment the group may evict lasting work of any age.
    pub deadline: Timestamp,
    /// Set to find what the group would evict if it had waited long enough.
    ignores_lost_work: bool,
}

impl FairShareWait {
    pub fn new(
        allocations: &Allocations,
        leaf: LeafId,
        queued_at: Timestamp,
        now: Timestamp,
    ) -> Self {
        // The latest starts are left out, so that the first pod to evict does not delay the rest.
        let last_start = allocations.last_start_before(leaf, now - NEGLIGIBLE_LOSS);
        Self {
            queued_at,
            stalled_since: last_start.unwrap_or(Timestamp::ZERO).max(queued_at),
            deadline: queued_at + WAIT_MAX,
            ignores_lost_work: false,
        }
    }

    pub fn ignoring_lost_work(self) -> Self {
        Self { ignores_lost_work: true, ..self }
    }

    pub fn is_at_least(self, other: Self) -> bool {
        self.queued_at <= other.queued_at && self.stalled_since <= other.stalled_since
    }

    /// When a group of `size` has waited long enough to evict `victims`, which go together.
    pub fn may_evict_at(self, size: i128, victims: &[&Running], now: Timestamp) -> Timestamp {
        if self.ignores_lost_work || victims.iter().all(|victim| is_free_to_evict(victim, now)) {
            return Timestamp::ZERO;
        }
        // A wait costs the capacity that the eviction would put to use.
        let gained = size.min(victims.iter().map(|victim| victim.size()).sum()).max(1);
        let required_wait = |weigh: &dyn Fn(&Running) -> f64| {
            let total = victims
                .iter()
                .map(|victim| grown(weigh(victim), WAIT_GROWTH, victim))
                .fold(0, i128::saturating_add);
            let wait = (total / gained).saturating_mul(WAIT_PER_LOSS);
            Duration::from_millis(wait.min(millis(NEVER).into()) as u64)
        };
        // Work that was there first ages as fast as the wait grows. So for a stalled queue, such
        // work counts at the age that it had when the stall began.
        let weight_at_stall = |victim: &Running| {
            let was_there_first = victim.started_at < self.stalled_since;
            weight(victim, if was_there_first { self.stalled_since } else { now })
        };
        let by_wait = self.queued_at + required_wait(&|victim| weight(victim, now));
        let by_stall = self.stalled_since + required_wait(&weight_at_stall);
        by_wait.min(by_stall)
    }
}
