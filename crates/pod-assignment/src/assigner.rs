//! Runs the rules on a staged part. Heavy parts run one at a time, so that light parts are not held
//! up.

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

/// The most work, as pods times the size of their rules, that counts as light: some tens of
/// milliseconds.
const LIGHT_WORK_MAX: usize = 10_000;
/// Shorter than the gateway's timeout. After this the gateway is asked to retry, and the work goes
/// on.
const RESPONSE_TIMEOUT: Duration = Duration::from_millis(1500);
/// How long a result is kept for a caller that was asked to retry.
const RESULT_TTL: Duration = Duration::from_secs(5);

/// A stage's id, and the number of one part of that stage.
type Part = (Uuid, u32);
type Answer = Option<Result<pb::Prepared, Failure>>;

pub struct Assigner {
    ledger: Ledger,
    heavy_work: Semaphore,
    in_flight: Mutex<HashMap<Part, watch::Receiver<Answer>>>,
}

impl Assigner {
    pub fn new(ledger: Ledger) -> Self {
        Self { ledger, heavy_work: Semaphore::new(1), in_flight: Mutex::default() }
    }

    /// A repeated request waits for the work in flight, and does not start the work again.
    pub async fn assign(self: Arc<Self>, request: pb::AssignPods) -> Result<pb::Prepared, Failure> {
        let pb::StagedPart { stage, part } = request.part.unwrap_or_default();
        let part = (uuid_from("stage", &stage)?, part);
        let mut answer =
            self.in_flight.lock().entry(part).or_insert_with(|| self.clone().begin(part)).clone();
        let answered =
            tokio::time::timeout(RESPONSE_TIMEOUT, answer.wait_for(Option::is_some)).await;
        let Some(answer) = answered.ok().and_then(|answered| answered.ok()?.clone()) else {
            return Err(Failure::new(Code::Busy, "the rules are still being applied"));
        };
        self.in_flight.lock().remove(&part);
        answer
    }

    fn begin(self: Arc<Self>, part: Part) -> watch::Receiver<Answer> {
        let (sender, answer) = watch::channel(None);
        tokio::spawn(async move {
            sender.send_replace(Some(self.prepare(part).await));
            if tokio::time::timeout(RESULT_TTL, sender.closed()).await.is_err() {
                self.in_flight.lock().remove(&part);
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
            let _permit = if objects.len() * rules.size() > LIGHT_WORK_MAX {
                self.heavy_work.acquire().await.ok()
            } else {
                None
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

/// The outcome for each pod or Job that a rule matches, with the object's position.
fn assign_all(rules: &RuleSet, objects: &[Object]) -> Result<Vec<(usize, RuleOutcome)>, Refusal> {
    let mut changed = Vec::new();
    let mut added_bytes = 0;
    for (position, object) in objects.iter().enumerate() {
        let Some(assigned) = assign(rules, object)? else { continue };
        added_bytes += assigned.assignment.bytes();
        if added_bytes > limits::PART_GROWTH_BYTES {
            return Err(
                FieldError::new("", limits::too_much_growth()).in_object(object.index, &object.key)
            );
        }
        changed.push((position, assigned));
    }
    Ok(changed)
}
