//! Stores pods' output, so that no pod can fill Postgres or starve other work of it.
//!
//! Output within its run's, its namespace's and the gateway's rate is durable. The rest goes to the
//! overflow table, which writes no WAL and has a small fixed size.

use std::time::{Duration, Instant};

use berth_ledger::{Ledger, OutputTable};
use berth_model::HashMap;
use berth_model::run::RunId;
use berth_settings::GatewaySettings;
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::concurrency::ConcurrencyLimit;
use crate::error::ApiError;

const MIB: f64 = (1 << 20) as f64;
/// The limits on durable output: for the whole gateway, for each namespace and for each run.
const TOTAL: Limit = Limit { rate_fraction: 1.0, burst_bytes: 128.0 * MIB };
const PER_NAMESPACE: Limit = Limit { rate_fraction: 1.0 / 2.0, burst_bytes: 64.0 * MIB };
const PER_RUN: Limit = Limit { rate_fraction: 1.0 / 32.0, burst_bytes: 32.0 * MIB };
/// A chunk larger than this is part of a flood. A flood must leave a fraction of each bucket for
/// small chunks, such as the error that a run ends with.
const SMALL_CHUNK_BYTES: usize = 256 << 10;
const RESERVED_FOR_SMALL_CHUNKS: f64 = 1.0 / 8.0;
const OVERFLOW_BYTES_PER_SECOND: f64 = 32.0 * MIB;
/// Well below an agent's timeout for the request.
const PERMIT_TIMEOUT: Duration = Duration::from_secs(5);
/// Each table is trimmed this many times while its full size is added.
const TRIMS_PER_FILL: i64 = 8;
const RETRY_AFTER: Duration = Duration::from_secs(5);

struct Limit {
    /// The fraction of the gateway's rate.
    rate_fraction: f64,
    burst_bytes: f64,
}

/// A token bucket that counts bytes.
struct Bucket {
    per_second: f64,
    capacity: f64,
    available: f64,
    refilled_at: Instant,
}

impl Bucket {
    fn new(per_second: f64, Limit { rate_fraction, burst_bytes }: Limit) -> Self {
        Self {
            per_second: per_second * rate_fraction,
            capacity: burst_bytes,
            available: burst_bytes,
            refilled_at: Instant::now(),
        }
    }

    fn refill(&mut self) {
        let now = Instant::now();
        self.available = (self.available
            + self.per_second * (now - self.refilled_at).as_secs_f64())
        .min(self.capacity);
        self.refilled_at = now;
    }

    fn allows(&mut self, bytes: usize) -> bool {
        self.refill();
        let reserved =
            if bytes > SMALL_CHUNK_BYTES { self.capacity * RESERVED_FOR_SMALL_CHUNKS } else { 0.0 };
        self.available - bytes as f64 >= reserved
    }
}

struct Buckets {
    total: Bucket,
    of_namespace: HashMap<String, Bucket>,
    /// Each run's namespace and bucket.
    of_run: HashMap<RunId, (String, Bucket)>,
    /// Past this many runs, full buckets are forgotten.
    runs_kept: usize,
    /// Durable bytes since the last trim.
    untrimmed: i64,
}

impl Buckets {
    /// Takes `bytes` from the total's, the namespace's and the run's bucket, or from none of them.
    fn take(&mut self, namespace: &str, id: RunId, bytes: usize) -> bool {
        let rate = self.total.per_second;
        if self.of_run.len() > self.runs_kept {
            self.of_run.retain(|_, (_, bucket)| {
                bucket.refill();
                bucket.available < bucket.capacity
            });
            self.runs_kept = self.runs_kept.max(2 * self.of_run.len());
        }
        let of_namespace = self.of_namespace.entry(namespace.to_owned());
        let of_run = self.of_run.entry(id);
        let mut all = [
            &mut self.total,
            of_namespace.or_insert_with(|| Bucket::new(rate, PER_NAMESPACE)),
            &mut of_run.or_insert_with(|| (namespace.to_owned(), Bucket::new(rate, PER_RUN))).1,
        ];
        let is_allowed = all.iter_mut().all(|bucket| bucket.allows(bytes));
        if is_allowed {
            for bucket in all {
                bucket.available -= bytes as f64;
            }
        }
        is_allowed
    }
}

#[derive(Default)]
struct Overflow {
    untrimmed: i64,
    /// Set while the table is too large and cannot be emptied, as during a backup.
    closed_until: Option<Instant>,
}

pub struct Store {
    bytes_per_run: i64,
    durable_total: i64,
    overflow_total: i64,
    buckets: Mutex<Buckets>,
    needs_trim: Notify,
    /// Namespaces write one at a time, so that the overflow takes one connection to Postgres.
    overflow_writers: ConcurrencyLimit,
    overflow: Mutex<Overflow>,
}

impl Store {
    pub fn new(settings: &GatewaySettings) -> Self {
        let buckets = Buckets {
            total: Bucket::new(f64::from(settings.output.kib_per_second) * 1024.0, TOTAL),
            of_namespace: HashMap::default(),
            of_run: HashMap::default(),
            runs_kept: 1000,
            untrimmed: 0,
        };
        Self {
            bytes_per_run: i64::from(settings.output.kept_mib) << 20,
            durable_total: i64::from(settings.output.total_mib) << 20,
            overflow_total: i64::from(settings.output.overflow_mib) << 20,
            buckets: Mutex::new(buckets),
            needs_trim: Notify::new(),
            overflow_writers: ConcurrencyLimit::new(1, 1),
            overflow: Mutex::default(),
        }
    }

    /// Returns the offset from which the agent should continue.
    pub async fn add(
        &self,
        ledger: &Ledger,
        node: &str,
        id: RunId,
        start: i64,
        lines: &str,
    ) -> Result<i64, ApiError> {
        let size = lines.len() as i64;
        let known = self.buckets.lock().of_run.get(&id).map(|(namespace, _)| namespace.clone());
        let namespace = match known {
            Some(namespace) => Some(namespace),
            None => ledger.namespace_of_run(node, id).await?,
        };
        let Some(namespace) = namespace else { return Ok(start + size) };
        let store = |table| ledger.add_output(table, node, id, start, lines, self.bytes_per_run);

        let stored_size = lines.len() + OutputTable::ROW_BYTES;
        if self.buckets.lock().take(&namespace, id, stored_size) {
            let next = store(OutputTable::Durable).await?;
            let mut buckets = self.buckets.lock();
            buckets.untrimmed += stored_size as i64;
            if buckets.untrimmed > self.durable_total / TRIMS_PER_FILL {
                buckets.untrimmed = 0;
                self.needs_trim.notify_one();
            }
            return Ok(next);
        }

        let permit = self.overflow_writers.acquire_within(&namespace, PERMIT_TIMEOUT).await;
        let _permit =
            permit.ok_or_else(|| ApiError::too_many("pods print faster than can be stored"))?;
        let next_write_at = tokio::time::Instant::now()
            + Duration::from_secs_f64(size as f64 / OVERFLOW_BYTES_PER_SECOND);
        let has_space = self.trim_overflow(ledger, stored_size as i64).await?;
        // A dropped chunk leaves a gap, for which readers get a notice.
        let next = if has_space { store(OutputTable::Overflow).await? } else { start + size };
        tokio::time::sleep_until(next_write_at).await;
        Ok(next)
    }

    /// Trims the overflow table if that is due, and returns whether the table has space. Writers
    /// wait for the trim, since at their rate autovacuum would come far too late.
    async fn trim_overflow(&self, ledger: &Ledger, bytes: i64) -> Result<bool, ApiError> {
        {
            let mut overflow = self.overflow.lock();
            overflow.untrimmed += bytes;
            match overflow.closed_until {
                Some(until) if Instant::now() < until => return Ok(false),
                None if overflow.untrimmed <= self.overflow_total / TRIMS_PER_FILL => {
                    return Ok(true);
                }
                _ => {}
            }
        }
        let has_space = ledger.shrink_overflow(self.overflow_total).await?;
        let closed_until = (!has_space).then(|| Instant::now() + RETRY_AFTER);
        *self.overflow.lock() = Overflow { untrimmed: 0, closed_until };
        Ok(has_space)
    }

    /// Also trims at the start, since a restarted gateway has lost count of the bytes added.
    pub async fn keep_within_total(&self, ledger: &Ledger) {
        loop {
            match ledger.trim_output(OutputTable::Durable, self.durable_total).await {
                Ok(()) => self.needs_trim.notified().await,
                Err(error) => {
                    tracing::warn!("{}", berth_runtime::describe(&error));
                    tokio::time::sleep(RETRY_AFTER).await;
                }
            }
        }
    }
}
