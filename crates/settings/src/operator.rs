//! The operator's settings.

use std::time::Duration;

use crate::{SettingsError, Sources};

/// The `operator_*` settings.
#[derive(Clone, Debug)]
pub struct OperatorSettings {
    pub image: String,
    pub namespace: String,
    pub step_timeout: Duration,
    /// The setting `operator_gone_after`: how long the deletion of a GPUManager waits for an
    /// unreachable cluster, before it leaves Berth's objects there.
    pub unreachable_cluster_timeout: Duration,
}

impl Sources {
    pub(crate) fn operator_settings(&self) -> Result<OperatorSettings, SettingsError> {
        Ok(OperatorSettings {
            image: self.get("operator_image")?,
            namespace: self.get("operator_namespace")?,
            step_timeout: self.duration("operator_step_timeout")?,
            unreachable_cluster_timeout: self.duration("operator_gone_after")?,
        })
    }
}
