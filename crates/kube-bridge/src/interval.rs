//! A timer for periodic work inside a loop.

use std::time::{Duration, Instant};

pub struct Interval {
    period: Duration,
    next: Instant,
}

impl Interval {
    /// Due at once, and then after each period.
    pub fn new(period: Duration) -> Self {
        Self { period, next: Instant::now() }
    }

    /// First due after one period.
    pub fn delayed(period: Duration) -> Self {
        Self { period, next: Instant::now() + period }
    }

    /// Returns whether the interval is due, and if so starts the next period.
    pub fn tick(&mut self) -> bool {
        let now = Instant::now();
        let is_due = now >= self.next;
        if is_due {
            self.next = now + self.period;
        }
        is_due
    }

    pub fn make_due(&mut self) {
        self.next = Instant::now();
    }

    pub fn postpone(&mut self, by: Duration) {
        self.next += by;
    }
}
