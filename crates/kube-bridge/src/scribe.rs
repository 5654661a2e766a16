//! The writes that only inform. They share one allowance, which shrinks while binds wait their turn.

use std::collections::VecDeque;
use std::time::{Duration, Instant, SystemTime};

use berth_kube::resources::EVENT;
use berth_kube::{Api, ApiError, Call};
use berth_manifest::text;
use berth_model::run::sanitize;
use berth_model::{HashMap, names};
use serde_json::{Value, json};
use tokio::task::JoinSet;

use crate::service::Bridge;

/// Of each kind. Past this the oldest are dropped.
const EVENTS_KEPT: usize = 5000;
const CALLS_AT_ONCE: usize = 64;
const SHARE_WHILE_BINDING: f64 = 0.1;
/// Time for the watch to show what a write did.
const REPEAT_AFTER: Duration = Duration::from_secs(1);
const REPEAT_REFUSED_AFTER: Duration = Duration::from_secs(30);

pub struct Scribe {
    api: Api,
    instance: String,
    per_second: f64,
    allowance: f64,
    refilled: Instant,
    calls: JoinSet<(String, Result<Value, ApiError>)>,
    /// Until when each path is not written again.
    resting: HashMap<String, Instant>,
    /// Warnings, and then the others.
    events: [VecDeque<Event>; 2],
}

struct Event {
    about: Value,
    reason: String,
    message: String,
    at: SystemTime,
}

pub fn timestamp(at: SystemTime) -> String {
    humantime::format_rfc3339_seconds(at).to_string()
}

impl Scribe {
    pub fn new(bridge: &Bridge) -> Self {
        Self {
            api: bridge.api.clone(),
            instance: bridge.settings.instance.clone(),
            per_second: bridge.settings.kubernetes.status_writes_per_second.get().into(),
            allowance: 0.0,
            refilled: Instant::now(),
            calls: JoinSet::new(),
            resting: HashMap::default(),
            events: Default::default(),
        }
    }

    pub fn refill(&mut self, is_binding: bool) {
        let now = Instant::now();
        let rate = self.per_second * if is_binding { SHARE_WHILE_BINDING } else { 1.0 };
        self.allowance =
            (self.allowance + rate * (now - self.refilled).as_secs_f64()).min(rate.max(1.0));
        self.refilled = now;
        while let Some(Ok((path, answer))) = self.calls.try_join_next() {
            let is_refusal =
                |error: &ApiError| !error.is_transient() && ![404, 409].contains(&error.code);
            let Some(error) = answer.err().filter(is_refusal) else { continue };
            let rested = self.resting.insert(path.clone(), now + REPEAT_REFUSED_AFTER);
            if rested.is_none_or(|until| until <= now + REPEAT_AFTER) {
                tracing::warn!("writing {path}: {error}");
            }
        }
        self.resting.retain(|_, until| *until > now);
    }

    pub fn has_room(&self) -> bool {
        self.allowance >= 1.0 && self.calls.len() < CALLS_AT_ONCE
    }

    /// Whether it was sent. It may still fail, so the caller goes by what the watch shows.
    pub fn offer(&mut self, call: Call) -> bool {
        let is_sent = self.has_room() && !self.resting.contains_key(&call.path);
        if is_sent {
            self.resting.insert(call.path.clone(), Instant::now() + REPEAT_AFTER);
            self.send(call);
        }
        is_sent
    }

    /// For a path that many objects are created at.
    pub fn send(&mut self, call: Call) {
        self.allowance -= 1.0;
        let api = self.api.clone();
        self.calls.spawn(async move {
            let answer = api.send(&call).await;
            (call.path, answer)
        });
    }

    pub fn warn(&mut self, about: Value, reason: &str, message: String) {
        self.queue(0, about, reason, message);
    }

    pub fn tell(&mut self, about: Value, reason: &str, message: String) {
        self.queue(1, about, reason, message);
    }

    fn queue(&mut self, kind: usize, about: Value, reason: &str, message: String) {
        let events = &mut self.events[kind];
        events.drain(..events.len().saturating_sub(EVENTS_KEPT - 1));
        events.push_back(Event {
            about,
            reason: reason.to_owned(),
            message,
            at: SystemTime::now(),
        });
    }

    pub fn send_warnings(&mut self) {
        self.send_queued(&["Warning"]);
    }

    pub fn send_events(&mut self) {
        self.send_queued(&["Warning", "Normal"]);
    }

    fn send_queued(&mut self, kinds: &[&str]) {
        for (at, kind) in kinds.iter().enumerate() {
            while self.has_room()
                && let Some(Event { about, reason, message, at }) = self.events[at].pop_front()
            {
                let namespace = Some(text(&about["namespace"]))
                    .filter(|own| !own.is_empty())
                    .unwrap_or(names::DEFAULT_NAMESPACE);
                let name: String = text(&about["name"]).chars().take(200).collect();
                let event = json!({
                    "metadata": {"name": format!("{name}.{}", uuid::Uuid::now_v7().simple())},
                    "involvedObject": about,
                    "type": kind,
                    "reason": reason,
                    "message": sanitize(&message),
                    "source": {"component": names::SCHEDULER},
                    "reportingComponent": names::SCHEDULER,
                    "reportingInstance": self.instance,
                    "firstTimestamp": timestamp(at),
                    "lastTimestamp": timestamp(at),
                    "count": 1,
                });
                self.send(Call::create(EVENT.path(namespace, ""), event));
            }
        }
    }
}
