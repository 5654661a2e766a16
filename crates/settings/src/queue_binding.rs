//! queue-binding's settings.

use std::time::Duration;

use crate::{SettingsError, Sources};

/// A batch and its reply must each fit in one NATS message.
const BATCH_SIZE_MAX: usize = 2048;

#[derive(Clone, Debug)]
pub struct QueueBindingSettings {
    pub batch_size: usize,
    pub retention: Retention,
}

/// How long each kind of record is kept before the leader prunes it.
#[derive(Clone, Copy, Debug)]
pub struct Retention {
    /// Finished pods and their allocations.
    pub history: Duration,
    pub usage_history: Duration,
    /// Audit events.
    pub change_history: Duration,
}

impl Sources {
    pub(crate) fn queue_binding_settings(&self) -> Result<QueueBindingSettings, SettingsError> {
        let batch_size = self.get("batch_size")?;
        if !(1..=BATCH_SIZE_MAX).contains(&batch_size) {
            let cause = format!("is {batch_size}, not 1 to {BATCH_SIZE_MAX}");
            return Err(self.invalid("batch_size", cause));
        }
        let retention = Retention {
            usage_history: self.duration("usage_history")?,
            history: self.duration("history")?,
            change_history: self.duration("change_history")?,
        };
        Ok(QueueBindingSettings { batch_size, retention })
    }
}
