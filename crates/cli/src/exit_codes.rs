//! The codes that a shell gives a command which these signals have ended.

pub const INTERRUPTED: u8 = 130;
pub const BROKEN_PIPE: u8 = 141;
pub const TERMINATED: u8 = 143;
