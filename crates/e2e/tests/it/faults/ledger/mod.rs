//! The ledger as the simulated services see it. With Postgres beside the model, every call goes to
//! both, and it panics as soon as their answers differ.

mod commit;
mod journal;
mod model;
mod postgres;

use berth_ledger::{Error, Interest};
use berth_model::batch::Plan;
use berth_model::changes::Changes;
use berth_model::node::NodeId;
use berth_model::pod::PodUid;
use berth_model::run::RunId;
use berth_model::time::Timestamp;
use serde_json::Value;

use self::journal::Cursor;
pub use self::model::{ClaimRow, Ending, Model, node_id};
use self::postgres::{Postgres, gist};
use super::workload::{facts, node_name};

const LEASE: Millis = 2000;

pub struct Ledger {
    pub model: Model,
    /// A line for each write.
    pub history: Vec<String>,
    /// How often it has restarted, which makes every reader start afresh.
    pub restarts: u32,
    postgres: Option<Postgres>,
}

#[derive(Default)]
pub struct Feed {
    cursor: Cursor,
    restarts: u32,
    real: Option<berth_ledger::Feed>,
}

/// Its place in the model's journal, and its id in Postgres.
#[derive(Clone, Copy)]
pub struct Transaction(usize, Option<i64>);

#[derive(Clone)]
pub struct Committed {
    pub done: Vec<bool>,
    pub transaction: Option<Transaction>,
}

impl Feed {
    pub fn skip(&mut self, Transaction(position, id): Transaction) {
        self.cursor.skipped.push(position);
        self.real.iter_mut().zip(id).for_each(|(feed, id)| feed.skip(id));
    }

    pub fn doubt_books(&mut self, nodes: Vec<NodeId>, queues: Vec<String>) {
        self.real.iter_mut().for_each(|feed| feed.doubt_books(nodes.clone(), queues.clone()));
        self.cursor.doubted.nodes.extend(nodes);
        self.cursor.doubted.queues.extend(queues);
    }

    pub fn doubt_pods(&mut self, pods: Vec<PodUid>) {
        self.real.iter_mut().for_each(|feed| feed.doubt_pods(pods.clone()));
        self.cursor.doubted.pods.extend(pods);
    }

    pub fn doubt_holds(&mut self, holds: Vec<PodUid>) {
        self.real.iter_mut().for_each(|feed| feed.doubt_holds(holds.clone()));
        self.cursor.doubted.holds.extend(holds);
        self.cursor.doubted.claims = true;
    }
}

impl Ledger {
    pub fn modelled() -> Self {
        Self { model: Model::new(), history: Vec::new(), restarts: 0, postgres: None }
    }

    pub fn beside_postgres() -> Self {
        Self { postgres: Some(Postgres::start()), ..Self::modelled() }
    }

    fn record(&mut self, what: String) {
        if std::env::var_os("TRACE").is_some() {
            println!("{} {what}", self.model.clock);
        }
        self.history.push(what);
    }

    pub fn try_to_lead(&mut self) -> Option<i64> {
        if self.model.clock <= self.model.lease_until {
            return None;
        }
        let epoch = self.model.epoch + 1;
        (self.model.epoch, self.model.lease_until) = (epoch, self.model.clock + LEASE);
        self.postgres.iter_mut().for_each(|postgres| postgres.begin_term(epoch));
        self.record(format!("term {epoch} begins"));
        Some(epoch)
    }

    /// False if another now leads.
    pub fn renew_lead(&mut self, epoch: i64) -> bool {
        if epoch == self.model.epoch {
            self.model.lease_until = self.model.clock + LEASE;
        }
        epoch == self.model.epoch
    }

    /// The next epoch of the same term, or `None` if another now leads.
    pub fn advance_epoch(&mut self, epoch: i64) -> Option<i64> {
        if epoch != self.model.epoch {
            return None;
        }
        self.model.epoch += 1;
        self.postgres.iter_mut().for_each(|postgres| postgres.advance_epoch(epoch));
        self.record(format!("epoch {epoch} is fenced off"));
        Some(self.model.epoch)
    }

    pub fn join(&mut self, node: usize) {
        self.postgres.iter().for_each(|postgres| postgres.join(&node_name(node), &facts()));
        self.model.join(node_id(node), &node_name(node), &facts());
        self.record(format!("node {node} joins"));
    }

    pub fn apply(&mut self, objects: &[Value]) {
        self.postgres.iter().for_each(|postgres| drop(postgres.cluster.apply(objects)));
        self.model.apply(objects, |pod| Some(self.postgres.as_ref()?.uid_of(pod)));
        self.record(format!("applied {}", objects[0]["metadata"]["name"]));
    }

    pub fn delete(&mut self, uid: PodUid) {
        let name = self.model.pods[&uid].name.clone();
        self.postgres
            .iter()
            .for_each(|own| drop(own.cluster.run(&format!("delete pod {name}")).ok()));
        self.model.delete(uid);
        self.record(format!("deleted {name}"));
    }

    pub fn end_run(&mut self, node: usize, run: RunId, ending: Ending) {
        let name = self.model.claims.get(&run.pod).map(|row| row.name.clone());
        self.postgres.iter().for_each(|postgres| postgres.end_run(&node_name(node), run, ending));
        let is_news = self.model.end_run(node_id(node), run, ending);
        self.record(format!("{} {ending:?}", name.filter(|_| is_news).unwrap_or("stale".into())));
    }

    pub fn complete_due_pods(&mut self) {
        self.postgres.iter().for_each(|own| own.call(own.ledger.complete_due_pods()).unwrap());
        self.model.complete_due_pods();
    }

    /// `None` if another now leads.
    pub fn commit(&mut self, epoch: i64, plan: &Plan) -> Option<Committed> {
        let real = self.postgres.as_ref().map(|own| {
            match own.call(own.ledger.commit(own.epochs[&epoch], plan)) {
                Err(Error::Deposed) => None,
                other => Some(other.unwrap()),
            }
        });
        let (said, position) = (self.describe(plan), self.model.journal.len());
        let refusals = self.model.refusals_for_room;
        let done = self.model.commit(epoch, plan);
        if let Some(real) = &real {
            assert_eq!(real.as_ref().map(|real| &real.placed), done.as_ref(), "{said}");
        }
        let verdict = done.as_ref().map_or("deposed".into(), |done| format!("{done:?}"));
        let why = if self.model.refusals_for_room > refusals { ", with no room" } else { "" };
        self.record(format!("term {epoch} commits {said}: {verdict}{why}"));
        let (done, id) = (done?, real.flatten().and_then(|real| real.transaction));
        Some(Committed {
            transaction: done.contains(&true).then_some(Transaction(position, id)),
            done,
        })
    }

    fn describe(&self, plan: &Plan) -> String {
        let name = |uid: &PodUid| self.model.pods.get(uid).map_or("?", |pod| &pod.name);
        let steps = plan.groups.iter().map(|group| {
            let starts = group
                .members
                .iter()
                .map(|(own, at)| format!("{} on {}", name(&own.uid), at.node.0 - 1));
            let evicts =
                group.evictions.iter().map(|own| format!("{} {:?}", name(&own.pod), own.cause));
            let ends = group.ended_reservations.iter().map(|id| format!("no hold for {}", name(id)));
            let holds = group.hold.iter().flat_map(|hold| &hold.members);
            let holds = holds.map(|(uid, at)| format!("hold {} on {}", name(uid), at.node.0 - 1));
            Vec::from_iter(starts.chain(evicts).chain(ends).chain(holds)).join(", ")
        });
        Vec::from_iter(steps).join("; ")
    }

    pub fn read(&self, feed: &mut Feed, interest: Interest) -> Changes {
        if feed.restarts != self.restarts {
            *feed = Feed { restarts: self.restarts, ..Feed::default() };
        }
        let changes = self.model.read(&mut feed.cursor, interest);
        if let Some(postgres) = &self.postgres {
            let real = feed.real.get_or_insert_with(|| postgres.ledger.feed());
            let (real, modelled) =
                (gist(&postgres.call(real.next(interest)).unwrap()), gist(&changes));
            let only = [real.difference(&modelled), modelled.difference(&real)].map(Vec::from_iter);
            assert!(real == modelled, "only Postgres says, and only the model says: {only:#?}");
        }
        changes
    }

    pub fn assert_audit_is_clean(&self) {
        self.postgres.iter().for_each(|postgres| postgres.cluster.assert_audit_is_clean());
    }
}
