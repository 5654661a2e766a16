//! The operator's settings.

use std::time::Duration;

use super::{SettingsError, Sources};

/// [`super::SETTINGS`] describes each, with `operator_` before its name.
#[derive(Clone, Debug)]
pub struct OperatorSettings {
    pub image: String,
    pub namespace: String,
    pub step_timeout: Duration,
    pub gone_after: Duration,
}

impl Sources {
    pub(super) fn operator_settings(&self) -> Result<OperatorSettings, SettingsError> {
        Ok(OperatorSettings {
            image: self.get("operator_image")?,
            namespace: self.get("operator_namespace")?,
            step_timeout: self.period("operator_step_timeout")?,
            gone_after: self.period("operator_gone_after")?,
        })
    }
}
