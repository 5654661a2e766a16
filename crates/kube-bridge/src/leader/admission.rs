//! Resumes a queued workload once its placeholders are placed, and takes the room back if its pods
//! do not come.

use std::time::{Duration, Instant};

use berth_kube::{ApiError, Call};
use berth_model::time::format_span;
use berth_model::{HashMap, HashSet};
use uuid::Uuid;

use super::Leader;
use crate::metrics::METRICS;
use crate::pod_actions::ActionResult;
use crate::view::{State, Workload};

const RETRY_AFTER: Duration = Duration::from_secs(1);
/// With more resumed workloads than this still short of pods, their controllers are behind.
const BACKLOG_FROM: usize = 32;

#[derive(Default)]
pub struct Admission {
    /// The running workloads whose pods have yet to take over their room.
    bookings: HashMap<Uuid, Booking>,
    attempts: HashMap<Uuid, Attempt>,
    /// The queued workloads that lack only nodes, and that their queues' limits would admit.
    pub needs_nodes: HashSet<Uuid>,
}

struct Booking {
    since: Instant,
    /// The deadline has passed, and the workload has yet to be suspended.
    has_expired: bool,
}

/// The last call to resume or suspend a workload, until one succeeds.
struct Attempt {
    at: Instant,
    /// The workload's version when the call was sent.
    version: String,
    refused_since: Option<Instant>,
    /// The reason and the message of the Event for its success.
    event: (&'static str, String),
}

impl Admission {
    fn booking(&mut self, workload: Uuid) -> &mut Booking {
        self.bookings
            .entry(workload)
            .or_insert_with(|| Booking { since: Instant::now(), has_expired: false })
    }
}

impl Leader<'_> {
    /// A workload stays in `to_check` for as long as it needs a call.
    pub(super) fn check_workloads(&mut self) {
        for uid in std::mem::take(&mut self.view.workloads.to_check) {
            let Some(workload) = self.view.workloads.by_uid.get(&uid) else {
                self.admission.attempts.remove(&uid);
                continue;
            };
            let description = &workload.description;
            if description.state == State::Running && !workload.placeholders.is_empty() {
                self.admission.booking(uid);
            }
            if description.state == State::Queued && self.may_resume(uid) {
                self.resume(uid);
            } else if description.needs_booking && !self.view.has_bound_members(uid) {
                self.suspend(
                    uid,
                    "Queued",
                    "suspended until there is room for all of its pods".to_owned(),
                );
            } else {
                if !(self.actions.is_in_flight(uid) || self.admission.bookings.contains_key(&uid)) {
                    self.admission.attempts.remove(&uid);
                }
                continue;
            }
            self.view.workloads.to_check.insert(uid);
        }
        for uid in Vec::from_iter(self.admission.bookings.keys().copied()) {
            self.check_booking(uid);
        }
    }

    pub(super) fn has_admission_backlog(&self) -> bool {
        let resumed =
            self.admission.bookings.keys().filter_map(|uid| self.view.workloads.by_uid.get(uid));
        resumed.filter(|workload| workload.first_placeholders().next().is_some()).count()
            > BACKLOG_FROM
    }

    fn may_resume(&self, uid: Uuid) -> bool {
        let workload = &self.view.workloads.by_uid[&uid];
        let needs_no_room = workload.description.pod_sets.iter().all(|set| set.placeholders == 0);
        let has_room = workload.placeholders.keys().any(|pod| self.cache.placed(pod).is_some());
        let needs_pending_pods =
            self.bridge.settings.resume_for_autoscaler && self.admission.needs_nodes.contains(&uid);
        (has_room || needs_no_room || needs_pending_pods)
            && workload.backs_off_until.is_none()
            && self.view.live_members(uid).next().is_none()
    }

    fn resume(&mut self, uid: Uuid) {
        let workload = &self.view.workloads.by_uid[&uid];
        let Some(owner) = self.view.owners.live(uid) else { return };
        let allocation = workload.placeholders.keys().find_map(|pod| self.cache.placed(pod));
        let message = match allocation {
            Some(allocation) => {
                format!("its quota in queue \"{}\" and its room are booked", allocation.queue)
            }
            None => "resumed with no room booked".to_owned(),
        };
        let call = workload.resume(uid, &owner.version);
        self.patch_workload(uid, call, ("Admitted", message));
    }

    pub(super) fn suspend(&mut self, uid: Uuid, reason: &'static str, message: String) {
        if let Some(call) = self.view.suspension(uid) {
            self.patch_workload(uid, call, (reason, message));
        }
    }

    fn patch_workload(&mut self, uid: Uuid, call: Call, event: (&'static str, String)) {
        let Some(version) = self.view.owners.live(uid).map(|owner| owner.version.clone()) else {
            return;
        };
        let last = self.admission.attempts.get(&uid);
        let is_too_soon =
            last.is_some_and(|last| last.version == version && last.at.elapsed() < RETRY_AFTER);
        if is_too_soon || self.actions.is_in_flight(uid) {
            return;
        }
        let refused_since = last.and_then(|last| last.refused_since);
        self.admission
            .attempts
            .insert(uid, Attempt { at: Instant::now(), version, refused_since, event });
        let api = self.bridge.api.clone();
        self.actions
            .start_one(uid, async move { api.send(&call).await.map(ActionResult::Patched) });
    }

    pub(super) fn apply_workload_result(&mut self, uid: Uuid, result: ActionResult) {
        let Some(workload) = self.view.workloads.by_uid.get(&uid) else { return };
        match result {
            ActionResult::Patched(object) => {
                if let Some(Attempt { event: (reason, message), .. }) =
                    self.admission.attempts.remove(&uid)
                {
                    self.writer.record_normal(workload.reference(uid), reason, message);
                }
                self.view.owners.apply_patched(uid, object);
            }
            ActionResult::Failed(error) if ![404, 409].contains(&error.code) => {
                METRICS.count_failed_call("workload");
                if !error.is_transient() {
                    self.record_refusal(uid, &error);
                }
            }
            _ => {}
        }
    }

    fn record_refusal(&mut self, uid: Uuid, error: &ApiError) {
        let Some(attempt) = self.admission.attempts.get_mut(&uid) else { return };
        let workload = &self.view.workloads.by_uid[&uid];
        let is_suspended = workload.description.is_suspended;
        if attempt.refused_since.is_none() {
            let reason = if is_suspended { "FailedResume" } else { "FailedSuspend" };
            self.writer.record_warning(workload.reference(uid), reason, error.message.clone());
        }
        if attempt.refused_since.get_or_insert_with(Instant::now).elapsed()
            > self.bridge.settings.bind_deadline
        {
            self.admission.attempts.remove(&uid);
            self.back_off(uid);
        }
    }

    /// Gives up the workload's placeholders, and keeps it from getting new ones for a while.
    fn back_off(&mut self, uid: Uuid) {
        let Some(workload) = self.view.workloads.by_uid.get_mut(&uid) else { return };
        workload.backs_off_until = Some(Instant::now() + self.bridge.settings.admission_deadline);
        for placeholder in std::mem::take(&mut workload.placeholders).into_keys() {
            self.view.remove_placeholder(placeholder);
        }
    }

    /// Whether a pod of the workload may be bound. If not, the admission deadline begins to run.
    pub(super) fn may_bind_members(&mut self, uid: Uuid) -> bool {
        let Some(workload) = self.view.workloads.by_uid.get(&uid) else { return true };
        if workload.description.is_suspended {
            return false;
        }
        if self.is_assembling(uid, workload) {
            self.admission.booking(uid);
            return false;
        }
        self.admission.bookings.get(&uid).is_none_or(|booking| !booking.has_expired)
    }

    /// Whether the workload lacks pods that must start with its first ones, or room for them.
    fn is_assembling(&self, uid: Uuid, workload: &Workload) -> bool {
        if workload.first_placeholders().next().is_some() {
            return true;
        }
        if self.view.has_bound_members(uid) {
            return false;
        }
        // A pod that differs from its template may have lost its placeholder's room.
        let placed =
            self.view.live_members(uid).filter(|pod| self.cache.placed(pod).is_some()).count();
        placed > 0
            && placed + self.view.succeeded_members(uid) < workload.description.starts_together
    }

    fn check_booking(&mut self, uid: Uuid) {
        let workload = self.view.workloads.by_uid.get(&uid);
        let Some(workload) =
            workload.filter(|workload| workload.description.state == State::Running)
        else {
            self.admission.bookings.remove(&uid);
            return;
        };
        let is_assembling = self.is_assembling(uid, workload);
        let has_started = self.view.has_bound_members(uid);
        let deadline = self.bridge.settings.admission_deadline;
        let waited = || format_span(deadline.as_secs_f64());
        let booking = self.admission.booking(uid);
        if !booking.has_expired {
            if !is_assembling && workload.placeholders.is_empty() {
                self.admission.bookings.remove(&uid);
                return;
            }
            // The room of the pods that start later is kept for as long as others run.
            if has_started && !is_assembling {
                booking.since = Instant::now();
            }
            if booking.since.elapsed() <= deadline {
                return;
            }
            booking.has_expired = true;
            let message = format!(
                "its pods did not take the room that was booked for them within {}",
                waited()
            );
            self.writer.record_warning(workload.reference(uid), "PodsNotCreated", message);
        }
        if has_started {
            self.admission.bookings.remove(&uid);
            self.back_off(uid);
        } else if let Some(workload) = self.view.workloads.by_uid.get_mut(&uid) {
            // Its placeholders go only once it is suspended, so a new leader would try again too.
            workload.backs_off_until = Some(Instant::now() + deadline);
            self.suspend(uid, "Queued", format!("suspended; it is tried again after {}", waited()));
        }
    }
}
