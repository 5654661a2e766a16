//! Folds the measurements of one run into a record of bounded size.

use std::time::Duration;

use berth_model::run_usage::RunUsage;
use serde::{Deserialize, Serialize};

/// Past this many steps, neighbours are merged and each step lasts twice as long.
const STEPS_MAX: usize = 64;
const FIRST_STEP: Duration = Duration::from_secs(2);

pub struct Measurement {
    /// Since the one before.
    pub elapsed: Duration,
    pub memory_mib: u64,
    /// Since the run began.
    pub cpu_millis: u64,
    pub gpu_memory_mib: Option<u64>,
    pub gpu_busy_percent: Option<f64>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct UsageHistory {
    /// All but `gpu_busy`.
    peaks: RunUsage,
    /// How often the steps have been merged.
    doublings: u32,
    /// For each step, the milliseconds measured and their sum of percentages. Only the last is not full.
    steps: Vec<(u64, f64)>,
}

impl UsageHistory {
    pub fn add(&mut self, measurement: &Measurement) {
        let peaks = &mut self.peaks;
        peaks.peak_memory_mib = peaks.peak_memory_mib.max(measurement.memory_mib);
        peaks.cpu_millis = peaks.cpu_millis.max(measurement.cpu_millis);
        peaks.peak_gpu_memory_mib = peaks.peak_gpu_memory_mib.max(measurement.gpu_memory_mib);

        let Some(percent) = measurement.gpu_busy_percent else { return };
        let mut left = measurement.elapsed.as_millis() as u64;
        while left > 0 {
            let step = (FIRST_STEP.as_millis() as u64) << self.doublings;
            let is_full = self.steps.len() == STEPS_MAX;
            match self.steps.last_mut().filter(|(millis, _)| *millis < step) {
                Some((millis, sum)) => {
                    let taken = left.min(step - *millis);
                    *millis += taken;
                    *sum += percent * taken as f64;
                    left -= taken;
                }
                None if is_full => {
                    self.steps = self
                        .steps
                        .chunks(2)
                        .map(|pair| (pair[0].0 + pair[1].0, pair[0].1 + pair[1].1))
                        .collect();
                    self.doublings += 1;
                }
                None => self.steps.push((0, 0.0)),
            }
        }
    }

    pub fn usage(&self) -> RunUsage {
        let gpu_busy = self.steps.iter().map(|(millis, sum)| (sum / *millis as f64).round() as u8);
        RunUsage { gpu_busy: gpu_busy.collect(), ..self.peaks.clone() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_week_stays_small_and_keeps_its_shape_and_its_peak() {
        let mut history = UsageHistory::default();
        let samples = 7 * 24 * 720;
        for sample in 0..samples {
            history.add(&Measurement {
                elapsed: Duration::from_secs(5),
                memory_mib: if sample == 1000 { 900 } else { 100 },
                cpu_millis: sample,
                gpu_memory_mib: None,
                gpu_busy_percent: Some(if sample < samples / 4 { 0.0 } else { 80.0 }),
            });
        }
        let usage = history.usage();
        assert!((STEPS_MAX / 2..=STEPS_MAX).contains(&usage.gpu_busy.len()));
        assert_eq!(
            (usage.gpu_busy[0], usage.gpu_busy.last(), usage.peak_memory_mib),
            (0, Some(&80), 900)
        );
        assert!((usage.mean_gpu_busy().unwrap() - 60.0).abs() < 1.0);
    }
}
