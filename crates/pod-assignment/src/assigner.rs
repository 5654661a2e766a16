//! Runs the rules on a staged part. Heavy parts take turns on one core, so that light ones pass them.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use berth_bus::{Code, Failure, pb, uuid_from};
use berth_ledger::Ledger;
use berth_model::error::{FieldError, Refusal};
use berth_model::object::Object;
use berth_model::request::RuleOutcome;
use berth_model::{HashMap, limits};
use berth_rules::{RuleSet, assign};
use parking_lot::Mutex;
use tokio::sync::{Semaphore, watch};
use uuid::Uuid;

/// Pods times the size of their rules: some tens of milliseconds.
const LIGHT_WORK_MAX: usize = 10_000;
/// Within the gateway's patience. It is then told to ask again, and the work goes on.
const ANSWER_WITHIN: Duration = Duration::from_millis(1500);
/// For a caller that was told to ask again.
const ANSWER_KEPT_FOR: Duration = Duration::from_secs(5);

type Part = (Uuid, u32);
type Answer = Option<Result<pb::Prepared, Failure>>;

pub struct Assigner {
    ledger: Ledger,
    heavy_work: Semaphore,
    under_way: Mutex<HashMap<Part, watch::Receiver<Answer>>>,
}

impl Assigner {
    pub fn new(ledger: Ledger) -> Self {
        Self { ledger, heavy_work: Semaphore::new(1), under_way: Mutex::default() }
    }

    /// A repeat waits for the work that is under way, and does not begin it again.
    pub async fn assign(self: Arc<Self>, request: pb::AssignPods) -> Result<pb::Prepared, Failure> {
        let pb::StagedPart { stage, part } = request.part.unwrap_or_default();
        let part = (uuid_from("stage", &stage)?, part);
        let mut answer =
            self.under_way.lock().entry(part).or_insert_with(|| self.clone().begin(part)).clone();
        let answered = tokio::time::timeout(ANSWER_WITHIN, answer.wait_for(Option::is_some)).await;
        let Some(answer) = answered.ok().and_then(|answered| answered.ok()?.clone()) else {
            return Err(Failure::new(Code::Busy, "the rules are still being applied"));
        };
        self.under_way.lock().remove(&part);
        answer
    }

    fn begin(self: Arc<Self>, part: Part) -> watch::Receiver<Answer> {
        let (sender, answer) = watch::channel(None);
        tokio::spawn(async move {
            sender.send_replace(Some(self.prepare(part).await));
            if tokio::time::timeout(ANSWER_KEPT_FOR, sender.closed()).await.is_err() {
                self.under_way.lock().remove(&part);
            }
        });
        answer
    }

    async fn prepare(&self, (stage, part): Part) -> Result<pb::Prepared, Failure> {
        let mut changed = Vec::new();
        if self.ledger.has_rules(stage).await? {
            let objects = self.ledger.staged_objects(stage, part).await?;
            let namespaces: BTreeSet<&str> =
                objects.iter().map(|object| &*object.key.namespace).collect();
            let rules = RuleSet::new(
                self.ledger.rules(Some(&Vec::from_iter(namespaces)), Some(stage)).await?,
            );
            let _turn = match objects.len() * rules.size() > LIGHT_WORK_MAX {
                true => self.heavy_work.acquire().await.ok(),
                false => None,
            };
            let assigned = tokio::task::spawn_blocking(move || assign_all(&rules, &objects)).await;
            match assigned.map_err(|error| Failure::new(Code::Internal, error.to_string()))? {
                Ok(assigned) => changed = assigned,
                Err(refusal) => return Ok(pb::Prepared { refusal: Some(refusal.into()) }),
            }
        }
        self.ledger.set_prepared(stage, part, &changed).await?;
        Ok(pb::Prepared::default())
    }
}

/// Each pod or Job that a rule matches, by its position.
fn assign_all(rules: &RuleSet, objects: &[Object]) -> Result<Vec<(usize, RuleOutcome)>, Refusal> {
    let mut changed = Vec::new();
    let mut added_bytes = 0;
    for (position, object) in objects.iter().enumerate() {
        let Some(assigned) = assign(rules, object)? else { continue };
        added_bytes += assigned.assignment.bytes();
        if added_bytes > limits::PART_GROWTH_BYTES {
            return Err(FieldError::new("", limits::too_much_growth()).of(object.index, &object.key));
        }
        changed.push((position, assigned));
    }
    Ok(changed)
}
