//! Stages an apply or a delete in parts, has the services prepare each part, and publishes the
//! whole.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use backon::{ExponentialBuilder, Retryable};
use berth_bus::{CallError, Code, pb};
use berth_ledger::Content;
use berth_model::access::Caller;
use berth_model::error::Refusal;
use berth_model::request::{Publication, PublishResponse};
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::Serialize;
use tokio::task::JoinHandle;
use uuid::Uuid;

use crate::Gateway;
use crate::concurrency::Permit;
use crate::error::ApiError;

/// Each write keeps a few parts in memory, and may wait for minutes on a busy service.
pub const CONCURRENT_MAX: usize = 384;
pub const PER_TOKEN: usize = 128;
const PART_BYTES: usize = 1 << 20;
const PARTS_PREPARED_AT_ONCE: usize = 4;
/// The first attempt's timeout, which is the delay if a service dies while handling the request.
const FIRST_REPLY_TIMEOUT: Duration = Duration::from_secs(2);
/// Longer than the ledger's lock timeout, so that a retry of a long publication gets the reply
/// "busy".
const REPLY_TIMEOUT: Duration = Duration::from_secs(3);
/// How long a write waits for a service that is down. A service that replies "busy" is not down.
const OUTAGE_MAX: Duration = Duration::from_secs(10);
const BUSY_MAX: Duration = Duration::from_secs(600);

pub struct StagedWrite<'a> {
    gateway: &'a Gateway,
    caller: &'a Caller,
    request_id: Uuid,
    staging_id: Uuid,
    /// The parts being filled, each an unclosed JSON array.
    open_parts: BTreeMap<Content, Vec<u8>>,
    parts: Vec<Content>,
    /// The task that stores the last full part while the next is read.
    storing: Option<JoinHandle<berth_ledger::Result<()>>>,
    only_nodes: bool,
    is_dry_run: bool,
    _permit: Permit,
}

impl<'a> StagedWrite<'a> {
    pub fn new(
        gateway: &'a Gateway,
        caller: &'a Caller,
        request_id: Uuid,
    ) -> Result<Self, ApiError> {
        let permit = gateway.writes.try_acquire(&caller.name).ok_or_else(|| {
            ApiError::too_many(format!(
                "this gateway takes {PER_TOKEN} writes at once from a token, and {CONCURRENT_MAX} in all; try again"
            ))
        })?;
        Ok(Self {
            _permit: permit,
            gateway,
            caller,
            request_id,
            staging_id: Uuid::now_v7(),
            open_parts: BTreeMap::new(),
            parts: Vec::new(),
            storing: None,
            only_nodes: true,
            is_dry_run: false,
        })
    }

    /// A dry run gets a new id, so that its response is never taken for the real request's.
    pub fn make_dry(&mut self) {
        self.is_dry_run = true;
        self.request_id = Uuid::now_v7();
    }

    pub async fn add(
        &mut self,
        content: Content,
        is_node: bool,
        item: &impl Serialize,
    ) -> Result<(), ApiError> {
        self.only_nodes &= is_node;
        let part = self.open_parts.entry(content).or_default();
        part.push(if part.is_empty() { b'[' } else { b',' });
        serde_json::to_writer(&mut *part, item).map_err(berth_ledger::Error::from)?;
        if part.len() >= PART_BYTES { self.close_part(content).await } else { Ok(()) }
    }

    async fn close_part(&mut self, content: Content) -> Result<(), ApiError> {
        let mut body = self.open_parts.remove(&content).unwrap_or_default();
        body.push(b']');
        self.wait_until_stored().await?;
        let ledger = self.gateway.ledger.clone();
        let staging_id = self.staging_id;
        let part = self.parts.len() as u32;
        self.storing =
            Some(tokio::spawn(async move { ledger.stage(staging_id, part, content, &body).await }));
        self.parts.push(content);
        Ok(())
    }

    async fn wait_until_stored(&mut self) -> berth_ledger::Result<()> {
        let Some(storing) = self.storing.take() else { return Ok(()) };
        storing.await.expect("storing does not panic")
    }

    /// `staged` is how many documents were read, or why reading them stopped.
    pub async fn finish(
        mut self,
        staged: Result<usize, ApiError>,
    ) -> Result<PublishResponse, ApiError> {
        let response = match staged {
            Ok(documents) => self.publish(documents).await,
            Err(error) => Err(error),
        };
        if response.is_err() && !self.parts.is_empty() {
            // If this cleanup fails, the staged parts expire later.
            let _ = self.wait_until_stored().await;
            let _ = self.gateway.ledger.discard(self.staging_id).await;
        }
        response
    }

    async fn publish(&mut self, documents: usize) -> Result<PublishResponse, ApiError> {
        while let Some(&content) = self.open_parts.keys().next() {
            self.close_part(content).await?;
        }
        self.wait_until_stored().await?;
        let this = &*self;
        let prepared = stream::iter(0..this.parts.len()).map(|part| this.prepare(part));
        prepared.buffered(PARTS_PREPARED_AT_ONCE).try_collect::<()>().await?;

        let publication = Some(
            Publication {
                caller: self.caller.clone(),
                request_id: self.request_id,
                staging_id: self.staging_id,
                parts: self.parts.len() as u32,
                documents,
                is_dry_run: self.is_dry_run,
            }
            .into(),
        );
        let published = if self.only_nodes {
            self.call_with_retries(&pb::PublishNodes { publication }).await?
        } else {
            self.call_with_retries(&pb::Publish { publication }).await?
        };
        Ok(Result::<PublishResponse, Refusal>::from(published)?)
    }

    async fn prepare(&self, number: usize) -> Result<(), ApiError> {
        let part = Some(pb::StagedPart { stage: self.staging_id.into(), part: number as u32 });
        let prepared = match self.parts[number] {
            Content::Nodes => self.call_with_retries(&pb::TakeInventory { part }).await?,
            Content::Workloads => self.call_with_retries(&pb::AssignPods { part }).await?,
            Content::Catalog | Content::Rules | Content::Removals => return Ok(()),
        };
        prepared.refusal.map_or(Ok(()), |refusal| Err(Refusal::from(refusal).into()))
    }

    /// Every bus request is idempotent, so a lost request or reply is simply retried.
    async fn call_with_retries<C: berth_bus::Call>(
        &self,
        request: &C,
    ) -> Result<C::Reply, CallError> {
        let started = Instant::now();
        let mut last_reply = started;
        let is_retryable = |error: &CallError| match error.code() {
            Code::Busy => {
                last_reply = Instant::now();
                started.elapsed() < BUSY_MAX
            }
            Code::Unavailable => last_reply.elapsed() < OUTAGE_MAX,
            _ => false,
        };
        let backoff = ExponentialBuilder::new()
            .with_min_delay(Duration::from_millis(10))
            .with_max_delay(Duration::from_millis(250))
            .with_jitter()
            .without_max_times();
        let mut timeout = FIRST_REPLY_TIMEOUT;
        let call =
            || self.gateway.bus.call(request, std::mem::replace(&mut timeout, REPLY_TIMEOUT));
        call.retry(backoff).when(is_retryable).await
    }
}
