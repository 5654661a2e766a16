//! The one transaction that checks a staged call's names and references, and makes it happen.

mod declared;
mod origin;
mod permission;
mod removals;
mod submitted_jobs;
mod submitted_pods;

use berth_model::catalog::Catalog;
use berth_model::error::{FieldError, Refusal, Warning};
use berth_model::node::Inventory;
use berth_model::object::{Object, ObjectKey, Spec};
use berth_model::request::{PublishResponse, RuleOutcome, Change, Publication};
use berth_model::limits;
use serde::de::DeserializeOwned;
use sqlx::{Acquire, PgConnection};
use tokio::task::{JoinHandle, spawn_blocking};

use self::origin::Origin;
use crate::changes::{self, Deed};
use crate::error::{Step, to_json};
use crate::objects::read_catalog;
use crate::stage::{read_part, read_unparsed};
use crate::write::{References, Write};
use crate::{Content, Error, Ledger, Result, calls};

/// A call with more parts than this may compute for seconds between two statements.
const SMALL_CALL_PARTS: u32 = 4;

impl Ledger {
    /// Returns once the call is durable, or refused with nothing changed. A repeat gets the same answer.
    pub async fn publish(&self, publication: Publication) -> Result<Result<PublishResponse, Refusal>> {
        let mut tx = self.pool.begin().await.step("beginning a publication")?;
        if let Some(answer) = calls::recall(&mut tx, Some(publication.call)).await? {
            tx.rollback().await.step("rolling back")?;
            self.discard(publication.stage).await?;
            return Ok(answer);
        }
        if publication.parts > SMALL_CALL_PARTS {
            let patience = sqlx::query("SET LOCAL idle_in_transaction_session_timeout = '30s'");
            patience.execute(&mut *tx).await.step("setting a timeout")?;
        }

        let mut attempt = tx.begin().await.step("beginning a publication")?;
        let answer = match run(&mut attempt, &publication).await {
            Ok(answer) if publication.is_dry_run => attempt.rollback().await.map(|()| Ok(answer)),
            Ok(answer) => attempt.commit().await.map(|()| Ok(answer)),
            Err(Error::Refused(refusal)) => attempt.rollback().await.map(|()| Err(refusal)),
            Err(error) => return Err(error),
        };
        let answer = answer.step("ending a publication")?;
        sqlx::query("WITH spent AS (DELETE FROM staged WHERE stage = $3) UPDATE calls SET answer = $2 WHERE id = $1")
            .bind(publication.call)
            .bind(to_json(&answer))
            .bind(publication.stage)
            .execute(&mut *tx)
            .await
            .step("recording an answer")?;
        tx.commit().await.step("committing a publication")?;
        Ok(answer)
    }
}

struct Publisher<'c> {
    write: Write<'c>,
    origin: &'c Origin,
    catalog: Catalog,
    deeds: Vec<Deed>,
    results: Vec<Change>,
    warnings: Vec<Warning>,
    added_bytes: usize,
}

async fn run(connection: &mut PgConnection, publication: &Publication) -> Result<PublishResponse> {
    let Publication { stage, parts, documents, .. } = *publication;
    let origin = Origin::of(publication);
    let listed = sqlx::query_as("SELECT part, content FROM staged WHERE stage = $1 ORDER BY part")
        .bind(stage);
    let listed: Vec<(i32, String)> =
        listed.fetch_all(&mut *connection).await.step("listing staged parts")?;
    if listed.len() != parts as usize {
        return Err(Error::StageLost);
    }
    let parts_of = |content: Content| -> Vec<i32> {
        listed.iter().filter(|(_, name)| name == content.name()).map(|(part, _)| *part).collect()
    };
    let changes_references =
        !(parts_of(Content::Catalog).is_empty() && parts_of(Content::Removals).is_empty());
    let write = Write::begin(
        connection,
        if changes_references { References::Changes } else { References::Uses },
    )
    .await?;
    let catalog = read_catalog(write.connection).await?;
    let mut publisher = Publisher {
        write,
        origin: &origin,
        deeds: Vec::new(),
        catalog,
        results: vec![Change::Unchanged; documents],
        warnings: Vec::new(),
        added_bytes: 0,
    };

    let (mut declared, mut removals) = (Vec::new(), Vec::new());
    for part in [parts_of(Content::Catalog), parts_of(Content::Rules)].concat() {
        declared
            .extend(read_part::<Object>(&mut *publisher.write.connection, stage, part).await?.0);
    }
    publisher.check_queues(&declared).await?;
    publisher.declare(&mut declared).await?;
    for part in parts_of(Content::Nodes) {
        let (mut nodes, inventories) =
            read_part(&mut *publisher.write.connection, stage, part).await?;
        publisher.declare_nodes(&mut nodes, prepared::<Inventory>(inventories)?).await?;
    }
    // Each part is parsed while Postgres stores the one before.
    let mut ahead = None;
    for part in parts_of(Content::Workloads) {
        let (body, assigned) = read_unparsed(&mut *publisher.write.connection, stage, part).await?;
        if let Some(earlier) = ahead.replace(spawn_blocking(move || workloads(&body, assigned))) {
            publisher.submit(earlier).await?;
        }
    }
    if let Some(last) = ahead {
        publisher.submit(last).await?;
    }
    for part in parts_of(Content::Removals) {
        removals.extend(
            read_part::<berth_model::request::Removal>(&mut *publisher.write.connection, stage, part)
                .await?
                .0,
        );
    }
    publisher.remove(&removals).await?;

    let Publisher { write, results, warnings, deeds, .. } = publisher;
    changes::record(write.connection, &origin.caller.name, &deeds).await?;
    write.finish().await?;
    Ok(PublishResponse {
        results: results.into_iter().map(|change| char::from(change as u8)).collect(),
        warnings,
    })
}

/// For an object that Kubernetes no longer has.
pub async fn remove_mirrored(connection: &mut PgConnection, key: &ObjectKey) -> Result<()> {
    let mut publisher = Publisher {
        write: Write::begin(connection, References::Changes).await?,
        origin: &Origin::of_kubernetes(),
        deeds: Vec::new(),
        catalog: Catalog::default(),
        results: Vec::new(),
        warnings: Vec::new(),
        added_bytes: 0,
    };
    publisher.remove(&[berth_model::request::Removal { index: 0, key: key.clone(), force: false }]).await?;
    publisher.write.finish().await
}

/// A part that was never prepared cannot be published: its pods would have skipped the rules.
fn prepared<T: DeserializeOwned>(json: Option<Vec<u8>>) -> Result<Vec<T>> {
    Ok(serde_json::from_slice(&json.ok_or(Error::StageLost)?)?)
}

/// A part's pods and Jobs, as the rules left them.
fn workloads(body: &[u8], assigned: Option<Vec<u8>>) -> Result<Vec<Object>> {
    let mut objects: Vec<Object> = serde_json::from_slice(body)?;
    for (position, assigned) in prepared::<(usize, RuleOutcome)>(assigned)? {
        if let Some(pod) = objects.get_mut(position).and_then(Object::pod_mut) {
            assigned.apply_to(pod);
        }
    }
    Ok(objects)
}

impl Publisher<'_> {
    fn record(&mut self, index: usize, key: &ObjectKey, change: Change) {
        if !matches!(change, Change::Unchanged | Change::NotFound) {
            self.deeds.push(Deed::new(change.word(), key.kind.name(), &key.namespace, &key.name));
        }
        if let Some(result) = self.results.get_mut(index) {
            *result = change;
        }
    }

    fn warn(&mut self, warning: Warning) {
        if self.warnings.len() < limits::WARNINGS {
            self.warnings.push(warning);
        }
    }

    /// The gateway has bounded what was sent, but rules add to each pod, and a Job repeats its pod.
    fn count_growth(&mut self, objects: &[Object]) -> Result<()> {
        for object in objects {
            self.added_bytes += match &object.spec {
                Spec::Pod(pod) => pod.assignment.bytes(),
                Spec::Job(job) => {
                    let each = job.pod.assignment.bytes()
                        + to_json(&(&job.pod.shape, &job.pod.labels)).len();
                    job.parallelism.min(job.completions) as usize * each
                }
                _ => 0,
            };
            if self.added_bytes > limits::EXPANDED_BYTES {
                return Err(FieldError::new("", limits::too_much_growth())
                    .of(object.index, &object.key)
                    .into());
            }
        }
        Ok(())
    }

    /// Pods and Jobs, which arrive in the order given.
    async fn submit(&mut self, parsing: JoinHandle<Result<Vec<Object>>>) -> Result<()> {
        let mut objects = parsing.await.expect("parsing does not panic")?;
        objects.iter_mut().for_each(|object| self.catalog.settle(object));
        self.set_runs_as(&mut objects);
        self.check_queues(&objects).await?;
        self.count_growth(&objects)?;
        let mut new_pods = self.submit_pods(&objects).await?;
        new_pods.extend(self.submit_jobs(&objects).await?);
        new_pods.sort_by_key(|(index, _)| *index);
        let mut new_pods: Vec<_> = new_pods.into_iter().map(|(_, pod)| pod).collect();
        self.write.name_job_pods(&mut new_pods).await?;
        self.write.insert_pods(&new_pods).await
    }
}

fn names_of<'a>(objects: impl IntoIterator<Item = &'a Object>) -> Vec<(&'a str, &'a str)> {
    objects
        .into_iter()
        .map(|object| (object.key.namespace.as_str(), object.key.name.as_str()))
        .collect()
}
