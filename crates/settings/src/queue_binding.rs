//! queue-binding's settings.

use std::time::Duration;

use crate::{Secret, SettingsError, Sources};

/// A batch and its reply must each fit in one NATS message.
const BATCH_SIZE_MAX: usize = 2048;

#[derive(Clone, Debug)]
pub struct QueueBindingSettings {
    pub batch_size: usize,
    pub retention: Retention,
    pub usage_half_life: Option<Duration>,
    pub notice_webhook: Option<Secret>,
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
        let is_past_counted = self.is_given("usage_half_life");
        let usage_half_life =
            is_past_counted.then(|| self.duration("usage_half_life")).transpose()?;
        if usage_half_life.is_some_and(|half_life| half_life < Duration::from_secs(1)) {
            return Err(self.invalid("usage_half_life", "is under a second"));
        }
        let notice_webhook = self.secret_or_file("notice_webhook", "notice_webhook_file")?;
        if notice_webhook.as_ref().is_some_and(|url| !is_http_url(url.expose())) {
            return Err(self.invalid("notice_webhook", "is not an http:// or https:// URL"));
        }
        Ok(QueueBindingSettings { batch_size, retention, usage_half_life, notice_webhook })
    }
}

/// The URL must be in its plain form, so that a client's complaint never has to quote it.
fn is_http_url(text: &str) -> bool {
    text.chars().all(|c| c.is_ascii_graphic())
        && url::Url::parse(text).is_ok_and(|url| matches!(url.scheme(), "http" | "https"))
}
