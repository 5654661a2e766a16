//! The real ledger, which the test leads in place of the cluster's own queue-binding.

use std::collections::{BTreeMap, BTreeSet};

use berth_ledger::Epoch;
use berth_model::changes::Changes;
use berth_model::node_info::NodeInfo;
use berth_model::pod::{Outcome, PodUid};
use berth_model::run::{Report, RunId, RunEvent, RunStatus};

use super::model::Ending;
use crate::support::cluster::Cluster;

pub struct Postgres {
    pub ledger: berth_ledger::Ledger,
    /// By the model's.
    pub epochs: BTreeMap<i64, Epoch>,
    pub cluster: Cluster,
}

impl Postgres {
    pub fn start() -> Self {
        let patient = [("BERTH_NODE_SILENT_AFTER", "1h"), ("BERTH_NODE_LOST_AFTER", "2h")];
        let cluster = Cluster::start_with(1, &patient);
        let mut postgres = Self { ledger: cluster.ledger(), epochs: BTreeMap::new(), cluster };
        postgres.begin_term(0);
        postgres
    }

    pub fn call<T>(&self, call: impl Future<Output = T>) -> T {
        self.cluster.runtime.block_on(call)
    }

    pub fn begin_term(&mut self, number: i64) {
        self.epochs.insert(number, self.cluster.take_the_lead(&self.ledger));
    }

    pub fn advance_epoch(&mut self, from: i64) {
        let advanced = self.call(self.ledger.advance_epoch(self.epochs[&from], "test"));
        self.epochs.insert(from + 1, advanced.unwrap());
    }

    pub fn uid_of(&self, pod: &str) -> PodUid {
        PodUid(self.cluster.value(&format!("SELECT uid FROM pods WHERE name = '{pod}'")))
    }

    pub fn join(&self, node: &str, facts: &NodeInfo) {
        let (machine, facts) = (Some(node.to_owned()), Some(facts.clone()));
        self.report(node, Report { machine, facts, ..Report::default() });
    }

    pub fn end_run(&self, node: &str, run: RunId, ending: Ending) {
        let ended = |outcome, was_stopped| {
            RunEvent::Status(RunStatus {
                outcome: Some(outcome),
                was_stopped,
                ..RunStatus::default()
            })
        };
        let news = match ending {
            Ending::Exited(outcome) => ended(outcome, false),
            Ending::Stopped => ended(Outcome::Failed, true),
            Ending::Returned => RunEvent::Returned("a card would not open".into()),
        };
        self.report(node, Report { runs: vec![(run, news)], ..Report::default() });
    }

    fn report(&self, node: &str, report: Report) {
        self.call(self.ledger.take_report(node, "test", report)).unwrap();
    }
}

/// A line for each thing that the news says, but for times, which differ between the two clocks.
pub fn gist(changes: &Changes) -> BTreeSet<String> {
    fn each<T>(all: &[T], line: impl Fn(&T) -> String) -> Vec<String> {
        all.iter().map(line).collect()
    }
    let Changes { reset, capacity, edition, churn, has_writes, .. } = changes;
    let lines = [
        vec![format!("{reset} {capacity:?} {edition:?} {churn:?} {has_writes}")],
        each(&changes.nodes, |node| format!("{node:?}")),
        each(&changes.queues, |queue| format!("{queue:?}")),
        each(&changes.freed_queues, |name| format!("eased {name}")),
        each(&changes.bindings, |own| {
            format!("{} {:?} {}", own.key, own.spec, own.lost_at.is_some())
        }),
        each(&changes.pods, |pod| {
            format!(
                "{:?}",
                (pod.uid, pod.lane.id, pod.priority, pod.duration, pod.evictions, pod.stage)
            )
        }),
        each(&changes.claims, |own| {
            let at = &own.placement;
            format!(
                "{:?}",
                (own.pod, &own.queue, at.node, &at.cards, &own.terms, own.leaves.is_some())
            )
        }),
        each(&changes.holds, |hold| format!("{hold:?}")),
        each(&changes.removed_pods, |uid| format!("no pod {uid:?}")),
        each(&changes.removed_allocations, |uid| format!("no claim {uid:?}")),
        each(&changes.removed_reservations, |uid| format!("no hold {uid:?}")),
    ];
    lines.into_iter().flatten().collect()
}
