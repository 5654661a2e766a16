//! What one run has really used, as its agent measured it.

use serde::{Deserialize, Serialize};

use crate::is_default;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct RunUsage {
    /// The most resident memory of all its processes together.
    pub peak_memory_mib: u64,
    pub cpu_millis: u64,
    /// `None` if no driver reports the figure.
    #[serde(skip_serializing_if = "is_default")]
    pub peak_gpu_memory_mib: Option<u64>,
    /// How busy its cards were, in percent, over equal steps of the run.
    #[serde(skip_serializing_if = "is_default")]
    pub gpu_busy: Vec<u8>,
}

impl RunUsage {
    pub fn mean_gpu_busy(&self) -> Option<f64> {
        let sum: f64 = self.gpu_busy.iter().copied().map(f64::from).sum();
        (!self.gpu_busy.is_empty()).then(|| sum / self.gpu_busy.len() as f64)
    }
}
