//! When a pod's GPUs count as idle. `docs/utilisation.md` gives the rules.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::time::{Timestamp, as_millis, format_span, millis};

/// The highest level that a queue may call idle. Agents report nothing of busier times.
pub const BELOW_PERCENT_MAX: u8 = 50;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum IdleAction {
    #[default]
    Warn,
    /// The pod gives way to waiting work, and returns to its queue.
    Evict,
    /// The pod gives way to waiting work, and fails.
    Stop,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct IdlePolicy {
    pub below_percent: u8,
    #[serde(with = "as_millis")]
    pub after: Duration,
    pub action: IdleAction,
}

impl Default for IdlePolicy {
    fn default() -> Self {
        Self { below_percent: 1, after: Duration::from_secs(30 * 60), action: IdleAction::Warn }
    }
}

impl IdlePolicy {
    pub fn describe(self) -> String {
        let after = format_span(self.after.as_secs_f64());
        format!("its GPUs have been under {}% busy for {after}", self.below_percent)
    }
}

/// The mark on an allocation whose GPUs are idle.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Idle {
    pub found_at: Timestamp,
    pub policy: IdlePolicy,
}

impl Idle {
    pub fn gives_way(self) -> bool {
        self.policy.action != IdleAction::Warn
    }

    /// What the pod's owner is told.
    pub fn warning(self) -> String {
        let consequence = match self.policy.action {
            IdleAction::Warn => "",
            IdleAction::Evict => "; it will be evicted if other work waits for its room",
            IdleAction::Stop => "; it will be stopped if other work waits for its room",
        };
        self.policy.describe() + consequence
    }
}

/// For how long a run's cards have stayed at or under each level, so that an agent need not know
/// the queue's level. Each entry is a percentage and milliseconds, and both rise along the list.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct QuietTimes(Vec<(u8, u64)>);

impl QuietTimes {
    /// Adds a sample of the run's busiest card. An unknown sample counts as busy.
    pub fn add(&mut self, busy_percent: Option<u8>, since_last: Duration) {
        let Some(percent) = busy_percent.filter(|percent| *percent < BELOW_PERCENT_MAX) else {
            return self.0.clear();
        };
        for (_, quiet_millis) in &mut self.0 {
            *quiet_millis += millis(since_last);
        }
        let exceeded = self.0.partition_point(|(level, _)| *level <= percent);
        let longest = self.0.drain(..exceeded).next_back().map_or(0, |(_, longest)| longest);
        self.0.insert(0, (percent, longest));
    }

    /// The most that the cards have been busy in the last `span`, if they were quiet throughout.
    pub fn peak_in(&self, span: Duration) -> Option<u8> {
        self.0
            .iter()
            .find(|(_, quiet_millis)| *quiet_millis >= millis(span))
            .map(|(level, _)| *level)
    }

    pub fn is_idle_by(&self, policy: IdlePolicy) -> bool {
        self.peak_in(policy.after).is_some_and(|peak| peak < policy.below_percent)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_idle(samples: &[Option<u8>], below_percent: u8, minutes: u64) -> bool {
        let mut times = QuietTimes::default();
        for sample in samples {
            times.add(*sample, Duration::from_secs(60));
        }
        let after = Duration::from_secs(60 * minutes);
        times.is_idle_by(IdlePolicy { below_percent, after, action: IdleAction::Warn })
    }

    #[test]
    fn a_run_is_idle_just_when_every_sample_of_the_period_is_known_and_low() {
        let choices = [None, Some(0), Some(4), Some(5), Some(90)];
        for number in 0..choices.len().pow(5) {
            let samples: Vec<_> = (0..5).map(|at| choices[number / 5_usize.pow(at) % 5]).collect();
            for (below, minutes) in [(1, 1), (5, 2), (6, 4)] {
                let period = &samples[samples.len() - 1 - minutes..];
                let expected = period.iter().all(|sample| sample.is_some_and(|it| it < below));
                assert_eq!(is_idle(&samples, below, minutes as u64), expected, "{samples:?}");
            }
        }
    }
}
