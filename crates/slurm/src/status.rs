//! How a process ended.

use serde::{Deserialize, Serialize};

/// Of several, the greatest counts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Status {
    /// 0 if it exited.
    pub signal: u8,
    pub code: u8,
}

impl Status {
    pub const KILLED: Self = Self { signal: 9, code: 0 };
    /// Slurm shows it as a signal that does not exist.
    pub const OUT_OF_MEMORY: Self = Self { signal: 125, code: 0 };

    pub fn exited(code: u8) -> Self {
        Self { signal: 0, code }
    }

    pub fn of(code: Option<i32>, signal: Option<i32>) -> Self {
        Self { signal: signal.unwrap_or(0) as u8, code: code.unwrap_or(0) as u8 }
    }

    /// As a shell has it.
    pub fn exit_code(self) -> u8 {
        if self.signal > 0 { 128 | self.signal } else { self.code }
    }
}
