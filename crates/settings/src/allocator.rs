//! The allocator's settings.

use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use crate::{SettingsError, Sources};

#[derive(Clone, Debug)]
pub struct AllocatorSettings {
    pub policy: PackingPolicy,
    /// The setting `hold_percent`.
    pub reservation_percent: f64,
    pub resource_plugin_dir: Option<PathBuf>,
    pub resource_plugin_timeout: Duration,
}

/// The values of the setting `policy`. `planner` implements each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PackingPolicy {
    /// `room`: keeps the most free capacity usable by the pods that have been arriving.
    Room,
    BestFit,
    Spread,
    /// Fragmentation gradient descent.
    Fgd,
}

impl PackingPolicy {
    pub const ALL: [Self; 4] = [Self::Room, Self::BestFit, Self::Spread, Self::Fgd];

    pub fn name(self) -> &'static str {
        match self {
            Self::Room => "room",
            Self::BestFit => "best-fit",
            Self::Spread => "spread",
            Self::Fgd => "fgd",
        }
    }
}

impl FromStr for PackingPolicy {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        Self::ALL.into_iter().find(|policy| policy.name() == name).ok_or_else(|| {
            let names = Self::ALL.map(Self::name).join(", ");
            format!("\"{name}\" is not a policy; choose from {names}")
        })
    }
}

impl Sources {
    pub(crate) fn allocator_settings(&self) -> Result<AllocatorSettings, SettingsError> {
        let settings = AllocatorSettings {
            policy: self.get("policy")?,
            reservation_percent: self.get("hold_percent")?,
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
