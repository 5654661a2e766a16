//! Takes the groups that ask for plugins out of a batch, so that no plugin can hold up other pods.
//!
//! They are placed by a job beside the batches. A batch waits a little for it, which keeps the order
//! of the queues while plugins are quick; past that the group is parked, and offered again shortly.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use berth_ledger::Epoch;
use berth_model::batch::{Group, GroupResult, WaitFor};
use berth_model::pod::LaneId;
use berth_model::reason::{Cause, Reason};
use berth_model::time::Timestamp;
use berth_model::HashMap;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::mpsc;

use crate::service::Service;

/// The longest that one batch waits, which is well within its sender's patience.
const WAIT_MAX: Duration = Duration::from_millis(750);
/// In the long run, batches wait for one part in this many of the time.
const WAIT_SHARE: u32 = 10;
const GROUPS_PER_JOB: usize = 32;
/// A job begins no group after this.
const JOB_LASTS: Duration = Duration::from_secs(2);
const ASK_AGAIN_WHILE_BUSY: Millis = 200;
/// A plugin's capacity can change, or the plugin be mended, with no news of it.
const ASK_AGAIN_AFTER_REFUSAL: Millis = 3000;
const LANES_KEPT: usize = 10_000;

#[derive(Default)]
pub struct Desk(Mutex<State>);

#[derive(Default)]
struct State {
    working: BTreeSet<String>,
    /// Their last job took long, and placed nothing.
    slow: BTreeSet<String>,
    /// Waiting is paid for up to here.
    paid_until: Option<Instant>,
    /// A lane's last refusal by a job, with its terms until those have been passed on.
    refusals: HashMap<LaneId, (Option<WaitFor>, Option<Reason>)>,
}

/// The verdict on a group that the core does not see in its batch.
pub struct SetAside(GroupResult, Millis);

impl SetAside {
    pub fn timed_from(self, now: Millis) -> GroupResult {
        let GroupResult::Refused { mut wait_for, reason } = self.0 else { return self.0 };
        wait_for.time = wait_for.time.into_iter().chain([now + self.1]).min();
        GroupResult::Refused { wait_for, reason }
    }
}

pub(super) fn plugins_of(group: &Group) -> BTreeSet<String> {
    group.members.iter().flat_map(|member| member.shape.plugins.keys().cloned()).collect()
}

impl Desk {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock()
    }
}

impl State {
    fn patience(&self, plugins: &BTreeSet<String>) -> Duration {
        let earned =
            self.paid_until.map_or(WAIT_MAX, |paid| (paid.elapsed() / WAIT_SHARE).min(WAIT_MAX));
        if self.slow.is_disjoint(plugins) { earned } else { Duration::ZERO }
    }

    fn while_busy(&self, group: &Group) -> SetAside {
        let known =
            self.refusals.get(&group.members[0].lane).and_then(|(_, reason)| reason.clone());
        let reason = known.or_else(|| {
            let plugins = Vec::from_iter(plugins_of(group)).join(" and ");
            Some(Reason::new(
                Cause::PluginUnavailable,
                format!("resource plugin {plugins} has not answered yet"),
            ))
        });
        SetAside(GroupResult::Refused { wait_for: WaitFor::default(), reason }, ASK_AGAIN_WHILE_BUSY)
    }

    /// Unless the group needs a job.
    fn at_once(&mut self, group: &Group, plugins: &BTreeSet<String>) -> Option<SetAside> {
        if let Some((wait_for, reason)) = self.refusals.get_mut(&group.members[0].lane)
            && let Some(wait_for) = wait_for.take()
        {
            return Some(SetAside(
                GroupResult::Refused { wait_for, reason: reason.clone() },
                ASK_AGAIN_AFTER_REFUSAL,
            ));
        }
        (!self.working.is_disjoint(plugins)).then(|| self.while_busy(group))
    }
}

impl Service {
    /// Leaves in `groups` those for the core, and gives the verdicts on the rest by position, in order.
    pub async fn see_to_plugins(
        self: &Arc<Self>,
        epoch: Epoch,
        groups: &mut Vec<Group>,
    ) -> Vec<(usize, SetAside)> {
        if groups
            .iter()
            .flat_map(|group| &group.members)
            .all(|member| member.shape.plugins.is_empty())
        {
            return Vec::new();
        }
        let (offered, mut set_aside) = (std::mem::take(groups), Vec::new());
        let (mut at, mut refused_lanes) = (0, BTreeSet::new());
        while let Some(group) = offered.get(at) {
            let plugins = plugins_of(group);
            if plugins.is_empty() {
                groups.push(group.clone());
                at += 1;
                continue;
            }
            // The first refusal parks the lane, and its sender passes over the others.
            let at_once = match refused_lanes.contains(&group.members[0].lane) {
                true => Some(SetAside(GroupResult::Deferred, 0)),
                false => self.desk.state().at_once(group, &plugins),
            };
            let patience = self.desk.state().patience(&plugins);
            let verdicts = match at_once {
                Some(verdict) => vec![verdict],
                // Those ahead of it go first.
                None if !groups.is_empty() && !patience.is_zero() => break,
                None => {
                    let alike = offered[at..].iter().take_while(|next| plugins_of(next) == plugins);
                    self.run_job(epoch, alike.take(GROUPS_PER_JOB).cloned().collect(), patience)
                        .await
                }
            };
            for verdict in verdicts {
                refused_lanes.extend(
                    matches!(verdict.0, GroupResult::Refused { .. })
                        .then(|| offered[at].members[0].lane),
                );
                set_aside.push((at, verdict));
                at += 1;
            }
            if !patience.is_zero() && self.desk.state().patience(&plugins) < patience {
                break;
            }
        }
        set_aside.extend((at..offered.len()).map(|at| (at, SetAside(GroupResult::Deferred, 0))));
        set_aside
    }

    /// Gives verdicts on the first of `groups`, at least one.
    async fn run_job(
        self: &Arc<Self>,
        epoch: Epoch,
        groups: Vec<Group>,
        patience: Duration,
    ) -> Vec<SetAside> {
        let (began, (sender, mut receiver)) = (Instant::now(), mpsc::unbounded_channel());
        self.desk.state().working.extend(plugins_of(&groups[0]));
        tokio::spawn(self.clone().job(epoch, groups.clone(), sender));

        let mut verdicts = Vec::new();
        let collecting = async {
            while let Some(verdict) = receiver.recv().await {
                verdicts.push(SetAside(verdict, ASK_AGAIN_AFTER_REFUSAL));
            }
        };
        let is_over = tokio::time::timeout(patience, collecting).await.is_ok();
        receiver.close();
        verdicts.extend(
            std::iter::from_fn(|| receiver.try_recv().ok())
                .map(|own| SetAside(own, ASK_AGAIN_AFTER_REFUSAL)),
        );

        let mut state = self.desk.state();
        let earliest = began.checked_sub(WAIT_MAX * WAIT_SHARE).unwrap_or(began);
        state.paid_until =
            Some(state.paid_until.unwrap_or(earliest).max(earliest) + began.elapsed() * WAIT_SHARE);
        if !is_over || verdicts.is_empty() {
            verdicts.extend(groups[verdicts.len()..].iter().map(|group| state.while_busy(group)));
        }
        verdicts
    }

    async fn job(
        self: Arc<Self>,
        epoch: Epoch,
        groups: Vec<Group>,
        verdicts: mpsc::UnboundedSender<GroupResult>,
    ) {
        let (plugins, began) = (plugins_of(&groups[0]), Instant::now());
        let (mut has_placed, mut refused_lanes, mut turn) = (false, BTreeSet::new(), None);
        for group in groups.into_iter().take_while(|_| began.elapsed() < JOB_LASTS) {
            let lane = group.members[0].lane;
            let verdict = match refused_lanes.contains(&lane) {
                true => GroupResult::Deferred,
                false => self.place_with_plugins(epoch, group, &mut turn).await,
            };
            has_placed |= matches!(verdict, GroupResult::Placed(_));
            let is_heard = verdicts.send(verdict.clone()).is_ok();
            let mut state = self.desk.state();
            if state.refusals.len() > LANES_KEPT {
                state.refusals.clear();
            }
            match verdict {
                GroupResult::Refused { wait_for, reason } => {
                    refused_lanes.insert(lane);
                    state.refusals.insert(lane, ((!is_heard).then_some(wait_for), reason));
                }
                GroupResult::Placed(_) => drop(state.refusals.remove(&lane)),
                _ => {}
            }
        }
        let mut state = self.desk.state();
        state.working.retain(|plugin| !plugins.contains(plugin));
        state.slow.retain(|plugin| !plugins.contains(plugin));
        state
            .slow
            .extend(plugins.into_iter().filter(|_| !has_placed && began.elapsed() > WAIT_MAX));
    }
}
