//! The one transaction that checks a staged request's names and references, and makes it happen.

mod declared;
mod direct;
mod jobs;
mod links;
mod permission;
mod pods;
mod publisher;
mod queue_defaults;
mod removals;

use berth_ledger::{CatalogLock, Content, Error, Ledger, Result, Transaction};
use berth_model::error::Refusal;
use berth_model::node::Inventory;
use berth_model::object::{Object, ObjectKey};
use berth_model::request::{Publication, PublishResponse, Removal, RuleOutcome};
use futures_util::future::BoxFuture;
use serde::de::DeserializeOwned;
use tokio::task::spawn_blocking;

pub use self::direct::{DirectRequest, DirectResponse};
use self::publisher::{Origin, Publisher};

/// A request with more parts than this may compute for seconds between two statements.
const SMALL_REQUEST_PARTS: u32 = 4;

/// Returns once the request is durable, or refused with nothing changed. A repeat gets the same response.
pub fn publish(
    ledger: &Ledger,
    publication: Publication,
) -> BoxFuture<'_, Result<Result<PublishResponse, Refusal>>> {
    Box::pin(async move {
        let request_id = Some(publication.request_id);
        let mut tx = ledger.begin_unlocked().await?;
        if let Some(response) = tx.earlier_response(request_id).await? {
            tx.rollback().await?;
            ledger.discard(publication.staging_id).await?;
            return Ok(response);
        }
        if publication.parts > SMALL_REQUEST_PARTS {
            tx.allow_long_pauses().await?;
        }

        // A refusal is stored as the response too, so only the attempt is rolled back.
        tx.savepoint().await?;
        let response = match attempt(&mut tx, &publication).await {
            Ok(response) => Ok(response),
            Err(Error::Refused(refusal)) => Err(refusal),
            Err(error) => return Err(error),
        };
        if response.is_err() || publication.is_dry_run {
            tx.rollback_to_savepoint().await?;
        }
        tx.complete_staged_request(publication.staging_id, publication.request_id, &response)
            .await?;
        tx.commit().await?;
        Ok(response)
    })
}

async fn attempt(tx: &mut Transaction, publication: &Publication) -> Result<PublishResponse> {
    let staging_id = publication.staging_id;
    let parts = tx.staged_parts(staging_id).await?;
    if parts.count() != publication.parts as usize {
        return Err(Error::StageLost);
    }
    let leaves_catalog_alone =
        parts.with(Content::Catalog).is_empty() && parts.with(Content::Removals).is_empty();
    tx.lock_catalog(if leaves_catalog_alone {
        CatalogLock::Shared
    } else {
        CatalogLock::Exclusive
    })
    .await?;
    let catalog = tx.catalog().await?;
    let origin = Origin::of(&publication.caller, publication.documents);
    let mut publisher = Publisher::new(tx, origin, catalog, publication.documents);

    let mut declared: Vec<Object> = Vec::new();
    for part in [parts.with(Content::Catalog), parts.with(Content::Rules)].concat() {
        declared.extend(parse(&publisher.tx.staged_part(staging_id, part).await?.0)?);
    }
    publisher.declare(&mut declared).await?;

    for part in parts.with(Content::Nodes) {
        let (nodes, inventories) = publisher.tx.staged_part(staging_id, part).await?;
        let inventories: Vec<Inventory> = parse_prepared(inventories)?;
        publisher.declare_nodes(&mut parse(&nodes)?, inventories).await?;
    }

    // Each part is parsed while Postgres stores the one before.
    let mut parsing = None;
    for part in parts.with(Content::Workloads) {
        let (body, outcomes) = publisher.tx.staged_part(staging_id, part).await?;
        if let Some(earlier) = parsing.replace(spawn_blocking(move || workloads(&body, outcomes))) {
            publisher.submit(earlier.await.expect("parsing does not panic")?).await?;
        }
    }
    if let Some(last) = parsing {
        publisher.submit(last.await.expect("parsing does not panic")?).await?;
    }

    let mut removals: Vec<Removal> = Vec::new();
    for part in parts.with(Content::Removals) {
        removals.extend(parse(&publisher.tx.staged_part(staging_id, part).await?.0)?);
    }
    publisher.remove(&removals).await?;
    publisher.finish().await
}

/// Deletes an object that Kubernetes no longer has. The transaction must have the exclusive catalog lock.
pub async fn remove_mirrored(tx: &mut Transaction, key: &ObjectKey) -> Result<()> {
    let mut publisher = Publisher::new(tx, Origin::of_kubernetes(), Default::default(), 0);
    publisher.remove(&[Removal { index: 0, key: key.clone(), force: false }]).await?;
    tx.finish().await.map(drop)
}

fn parse<T: DeserializeOwned>(json: &[u8]) -> Result<Vec<T>> {
    Ok(serde_json::from_slice(json)?)
}

/// A part that was never prepared cannot be published: its pods would have skipped the rules.
fn parse_prepared<T: DeserializeOwned>(json: Option<Vec<u8>>) -> Result<Vec<T>> {
    parse(&json.ok_or(Error::StageLost)?)
}

/// A part's pods and Jobs, as the rules left them.
fn workloads(body: &[u8], outcomes: Option<Vec<u8>>) -> Result<Vec<Object>> {
    let mut objects: Vec<Object> = parse(body)?;
    for (position, outcome) in parse_prepared::<(usize, RuleOutcome)>(outcomes)? {
        if let Some(pod) = objects.get_mut(position).and_then(Object::pod_mut) {
            outcome.apply_to(pod);
        }
    }
    Ok(objects)
}
