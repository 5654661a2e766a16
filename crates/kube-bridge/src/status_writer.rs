//! The writes that only inform: conditions, statuses, labels and Events. They share one rate limit,
//! which is lowered while binds or admissions have a backlog.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use berth_kube::resources::EVENT;
use berth_kube::{Api, ApiError, Call};
use berth_model::text::sanitize;
use berth_model::{HashMap, names};
use k8s_openapi::api::core::v1::{Event, EventSource, ObjectReference};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time};
use k8s_openapi::jiff::Timestamp;
use tokio::task::JoinSet;

use crate::bridge::Bridge;
use crate::metrics::METRICS;

/// For each type of Event. Past this limit the oldest are dropped.
const QUEUED_EVENTS_MAX: usize = 5000;
const CONCURRENT_CALLS: usize = 64;
const RATE_SHARE_WHILE_BINDING: f64 = 0.1;
/// Leaves time for the watch to show what a write did.
const COOLDOWN: Duration = Duration::from_secs(1);
const COOLDOWN_AFTER_REFUSAL: Duration = Duration::from_secs(30);

pub struct StatusWriter {
    api: Api,
    instance: String,
    writes_per_second: f64,
    /// A token bucket: each write takes one token.
    tokens: f64,
    refilled_at: Instant,
    /// Each call returns its key and its result.
    calls: JoinSet<(String, Result<(), ApiError>)>,
    /// When each path may be written again.
    cooldowns: HashMap<String, Instant>,
    warnings: VecDeque<QueuedEvent>,
    normal_events: VecDeque<QueuedEvent>,
}

struct QueuedEvent {
    object: ObjectReference,
    reason: String,
    message: String,
    at: Timestamp,
}

fn enqueue(
    queue: &mut VecDeque<QueuedEvent>,
    object: ObjectReference,
    reason: &str,
    message: String,
) {
    if queue.len() == QUEUED_EVENTS_MAX {
        queue.pop_front();
    }
    queue.push_back(QueuedEvent {
        object,
        reason: reason.to_owned(),
        message,
        at: Timestamp::now(),
    });
}

impl StatusWriter {
    pub fn new(bridge: &Bridge) -> Self {
        Self {
            api: bridge.api.clone(),
            instance: bridge.instance.clone(),
            writes_per_second: bridge.settings.status_writes_per_second.get().into(),
            tokens: 0.0,
            refilled_at: Instant::now(),
            calls: JoinSet::new(),
            cooldowns: HashMap::default(),
            warnings: VecDeque::new(),
            normal_events: VecDeque::new(),
        }
    }

    /// Adds the tokens earned since the last refill, and collects the calls that have ended.
    pub fn refill(&mut self, is_binding: bool) {
        let now = Instant::now();
        let rate = self.writes_per_second * if is_binding { RATE_SHARE_WHILE_BINDING } else { 1.0 };
        self.tokens =
            (self.tokens + rate * (now - self.refilled_at).as_secs_f64()).min(rate.max(1.0));
        self.refilled_at = now;
        while let Some(Ok((path, response))) = self.calls.try_join_next() {
            let Err(error) = response else { continue };
            METRICS.count_failed_call("status");
            if error.is_transient() {
                continue;
            }
            let previous = self.cooldowns.insert(path.clone(), now + COOLDOWN_AFTER_REFUSAL);
            if previous.is_none_or(|until| until <= now + COOLDOWN) {
                tracing::warn!("writing {path}: {error}");
            }
        }
        self.cooldowns.retain(|_, until| *until > now);
    }

    pub fn can_send(&self) -> bool {
        self.tokens >= 1.0 && self.calls.len() < CONCURRENT_CALLS
    }

    /// Returns whether the call was sent. It may still fail, so the caller goes by the watch.
    pub fn try_send(&mut self, call: Call) -> bool {
        self.try_send_all(call.path.clone(), vec![call])
    }

    /// Sends the calls in order. `key` stands for their paths in the cooldown.
    pub fn try_send_all(&mut self, key: String, calls: Vec<Call>) -> bool {
        let is_sent = self.can_send() && !self.cooldowns.contains_key(&key);
        if is_sent {
            self.cooldowns.insert(key.clone(), Instant::now() + COOLDOWN);
            self.send(key, calls);
        }
        is_sent
    }

    fn send(&mut self, key: String, calls: Vec<Call>) {
        self.tokens -= calls.len() as f64;
        let api = self.api.clone();
        self.calls.spawn(async move {
            for call in calls {
                match api.send(&call).await {
                    // The watch will show what became of the object.
                    Ok(_) | Err(ApiError { code: 404 | 409, .. }) => {}
                    Err(error) => return (key, Err(error)),
                }
            }
            (key, Ok(()))
        });
    }

    pub fn record_warning(&mut self, object: ObjectReference, reason: &str, message: String) {
        enqueue(&mut self.warnings, object, reason, message);
    }

    pub fn record_normal(&mut self, object: ObjectReference, reason: &str, message: String) {
        enqueue(&mut self.normal_events, object, reason, message);
    }

    pub fn send_warnings(&mut self) {
        while self.can_send()
            && let Some(event) = self.warnings.pop_front()
        {
            self.send_event("Warning", event);
        }
    }

    /// Warnings go first.
    pub fn send_events(&mut self) {
        self.send_warnings();
        while self.can_send()
            && let Some(event) = self.normal_events.pop_front()
        {
            self.send_event("Normal", event);
        }
    }

    fn send_event(&mut self, event_type: &str, queued: QueuedEvent) {
        let QueuedEvent { object, reason, message, at } = queued;
        let namespace = object.namespace.as_deref().filter(|namespace| !namespace.is_empty());
        let path = EVENT.path(namespace.unwrap_or(names::DEFAULT_NAMESPACE), "");
        let prefix: String = object.name.as_deref().unwrap_or_default().chars().take(200).collect();
        let name = format!("{prefix}.{}", uuid::Uuid::now_v7().simple());
        let event = Event {
            metadata: ObjectMeta { name: Some(name), ..ObjectMeta::default() },
            involved_object: object,
            type_: Some(event_type.into()),
            reason: Some(reason),
            message: Some(sanitize(&message)),
            source: Some(EventSource { component: Some(names::SCHEDULER.into()), host: None }),
            reporting_component: Some(names::SCHEDULER.into()),
            reporting_instance: Some(self.instance.clone()),
            first_timestamp: Some(Time(at)),
            last_timestamp: Some(Time(at)),
            count: Some(1),
            ..Event::default()
        };
        self.send(path.clone(), vec![Call::create(path, event)]);
    }
}
