//! The allocator's settings.

use std::path::PathBuf;
use std::time::Duration;

use berth_model::packing::Policy;

use crate::{SettingsError, Sources};

#[derive(Clone, Debug)]
pub struct AllocatorSettings {
    pub policy: Policy,
    /// The setting `hold_percent`.
    pub reservation_percent: f64,
    pub moves_per_hour: usize,
    pub resource_plugin_dir: Option<PathBuf>,
    pub resource_plugin_timeout: Duration,
}

impl Sources {
    pub(crate) fn allocator_settings(&self) -> Result<AllocatorSettings, SettingsError> {
        let settings = AllocatorSettings {
            policy: self.get("policy")?,
            reservation_percent: self.get("hold_percent")?,
            moves_per_hour: self.get("moves_per_hour")?,
            resource_plugin_dir: self.optional("resource_plugin_dir")?,
            resource_plugin_timeout: self.duration("resource_plugin_timeout")?,
        };
        let percent = settings.reservation_percent;
        if !(0.0..=100.0).contains(&percent) {
            return Err(self.invalid("hold_percent", format!("is {percent}, not 0 to 100")));
        }
        if settings.resource_plugin_timeout.is_zero() {
            return Err(self.invalid("resource_plugin_timeout", "is zero"));
        }
        Ok(settings)
    }
}
