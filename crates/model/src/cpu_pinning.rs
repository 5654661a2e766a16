//! Pinned CPUs.

use std::collections::BTreeMap;

pub(crate) const CORE_MILLI: u32 = 1000;
/// The size of Linux's affinity mask.
pub const CORES_MAX: u32 = 1024;

/// Thousandths of each core, by core number.
pub type PinnedCores = BTreeMap<u32, u32>;

/// Formats cores as Linux and Docker take them: `0,2,3`.
pub fn core_list<'a>(cores: impl IntoIterator<Item = &'a u32>) -> String {
    cores.into_iter().map(u32::to_string).collect::<Vec<_>>().join(",")
}
