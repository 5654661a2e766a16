//! Takes one call from staged parts, through the services that prepare them, to its publication.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use backon::{ExponentialBuilder, Retryable};
use berth_bus::{CallError, Code, pb};
use berth_ledger::Content;
use berth_model::access::Caller;
use berth_model::error::Refusal;
use berth_model::request::{PublishResponse, Publication};
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::Serialize;
use tokio::task::JoinHandle;
use uuid::Uuid;

use crate::Gateway;
use crate::error::ApiError;
use crate::turns::Turn;

/// Each holds a few parts in memory, and may wait for minutes on a service that is busy.
pub const AT_ONCE: usize = 384;
pub const PER_TOKEN: usize = 128;
const PART_BYTES: usize = 1 << 20;
const PARTS_PREPARED_AT_ONCE: usize = 4;
/// How long a call is delayed by a service that was killed with its request.
const FIRST_ANSWER_WITHIN: Duration = Duration::from_secs(2);
/// Longer than the ledger's lock timeout, so that a repeat of a long publication is told "busy".
const ANSWER_WITHIN: Duration = Duration::from_secs(3);
/// How long a call waits for a service that is away. One that says it is busy is not away.
const OUTAGE_MAX: Duration = Duration::from_secs(10);
const BUSY_MAX: Duration = Duration::from_secs(600);

pub struct Call<'a> {
    gateway: &'a Gateway,
    caller: &'a Caller,
    id: Uuid,
    stage: Uuid,
    /// Unfinished JSON arrays.
    open: BTreeMap<Content, Vec<u8>>,
    parts: Vec<Content>,
    /// The last part, which is stored while the next is read.
    storing: Option<JoinHandle<berth_ledger::Result<()>>>,
    only_nodes: bool,
    is_dry_run: bool,
    _turn: Turn,
}

impl<'a> Call<'a> {
    pub fn new(gateway: &'a Gateway, caller: &'a Caller, id: Uuid) -> Result<Self, ApiError> {
        let turn = gateway.writes.try_take(&caller.name).ok_or_else(|| {
            ApiError::too_many(format!(
                "this gateway takes {PER_TOKEN} writes at once from a token, and {AT_ONCE} in all; try again"
            ))
        })?;
        Ok(Self {
            _turn: turn,
            gateway,
            caller,
            id,
            stage: Uuid::now_v7(),
            open: BTreeMap::new(),
            parts: Vec::new(),
            storing: None,
            only_nodes: true,
            is_dry_run: false,
        })
    }

    /// It gets an id of its own, so that its answer is never taken for the real call's.
    pub fn make_dry(&mut self) {
        (self.is_dry_run, self.id) = (true, Uuid::now_v7());
    }

    pub async fn add(
        &mut self,
        content: Content,
        is_node: bool,
        item: &impl Serialize,
    ) -> Result<(), ApiError> {
        self.only_nodes &= is_node;
        let part = self.open.entry(content).or_default();
        part.push(if part.is_empty() { b'[' } else { b',' });
        serde_json::to_writer(&mut *part, item).map_err(berth_ledger::Error::from)?;
        if part.len() >= PART_BYTES { self.close_part(content).await } else { Ok(()) }
    }

    async fn close_part(&mut self, content: Content) -> Result<(), ApiError> {
        let mut body = self.open.remove(&content).unwrap_or_default();
        body.push(b']');
        self.until_stored().await?;
        let (ledger, stage, part) =
            (self.gateway.ledger.clone(), self.stage, self.parts.len() as u32);
        self.storing =
            Some(tokio::spawn(async move { ledger.stage(stage, part, content, &body).await }));
        self.parts.push(content);
        Ok(())
    }

    async fn until_stored(&mut self) -> berth_ledger::Result<()> {
        let Some(storing) = self.storing.take() else { return Ok(()) };
        storing.await.expect("storing does not panic")
    }

    /// `staged` is how many documents were read, or why reading them stopped.
    pub async fn finish(mut self, staged: Result<usize, ApiError>) -> Result<PublishResponse, ApiError> {
        let answer = match staged {
            Ok(documents) => self.publish(documents).await,
            Err(error) => Err(error),
        };
        if answer.is_err() && !self.parts.is_empty() {
            // If these fail, the stage expires by itself.
            let _ = self.until_stored().await;
            let _ = self.gateway.ledger.discard(self.stage).await;
        }
        answer
    }

    async fn publish(&mut self, documents: usize) -> Result<PublishResponse, ApiError> {
        while let Some(&content) = self.open.keys().next() {
            self.close_part(content).await?;
        }
        self.until_stored().await?;
        let this = &*self;
        let prepared = stream::iter(0..this.parts.len()).map(|part| this.prepare(part));
        prepared.buffered(PARTS_PREPARED_AT_ONCE).try_collect::<()>().await?;

        let publication = Some(
            Publication {
                caller: self.caller.clone(),
                call: self.id,
                stage: self.stage,
                parts: self.parts.len() as u32,
                documents,
                is_dry_run: self.is_dry_run,
            }
            .into(),
        );
        let published = match self.only_nodes {
            true => self.ask(&pb::PublishNodes { publication }).await?,
            false => self.ask(&pb::Publish { publication }).await?,
        };
        Ok(Result::<PublishResponse, Refusal>::from(published)?)
    }

    async fn prepare(&self, number: usize) -> Result<(), ApiError> {
        let part = Some(pb::StagedPart { stage: self.stage.into(), part: number as u32 });
        let prepared = match self.parts[number] {
            Content::Nodes => self.ask(&pb::TakeInventory { part }).await?,
            Content::Workloads => self.ask(&pb::AssignPods { part }).await?,
            Content::Catalog | Content::Rules | Content::Removals => return Ok(()),
        };
        prepared.refusal.map_or(Ok(()), |refusal| Err(Refusal::from(refusal).into()))
    }

    /// Every request is safe to repeat, so a lost one, or a lost answer, is simply asked again.
    async fn ask<C: berth_bus::Call>(&self, request: &C) -> Result<C::Reply, CallError> {
        let started = Instant::now();
        let mut heard = started;
        let worth_repeating = |error: &CallError| match error.code() {
            Code::Busy => {
                heard = Instant::now();
                started.elapsed() < BUSY_MAX
            }
            Code::Unavailable => heard.elapsed() < OUTAGE_MAX,
            _ => false,
        };
        let pauses = ExponentialBuilder::new()
            .with_min_delay(Duration::from_millis(10))
            .with_max_delay(Duration::from_millis(250))
            .with_jitter()
            .without_max_times();
        let mut patience = FIRST_ANSWER_WITHIN;
        let call =
            || self.gateway.bus.call(request, std::mem::replace(&mut patience, ANSWER_WITHIN));
        call.retry(pauses).when(worth_repeating).await
    }
}
