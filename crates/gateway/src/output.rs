//! Stores what pods print, so that no pod can fill Postgres or keep it from others' work.
//!
//! Output within its run's, its namespace's and the gateway's rate is durable. The rest goes to the
//! overflow table, which writes no WAL and has a small fixed size.

use std::time::{Duration, Instant};

use berth_ledger::{Ledger, OutputTable};
use berth_model::run::RunId;
use berth_model::HashMap;
use berth_settings::Settings;
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::error::ApiError;
use crate::turns::Turns;

const MIB: f64 = (1 << 20) as f64;
/// For the gateway, a namespace and a run: its part of the rate, and the bytes that it may save up.
const IN_ALL: (f64, f64) = (1.0, 128.0 * MIB);
const FOR_NAMESPACE: (f64, f64) = (1.0 / 2.0, 64.0 * MIB);
const FOR_RUN: (f64, f64) = (1.0 / 32.0, 32.0 * MIB);
/// A larger piece is part of a flood. It leaves some of each allowance to the others, such as the
/// error that a run ends with.
const SMALL_PIECE_BYTES: usize = 256 << 10;
const KEPT_FOR_SMALL_PIECES: f64 = 1.0 / 8.0;
const OVERFLOW_BYTES_PER_SECOND: f64 = 32.0 * MIB;
/// Well within an agent's patience.
const TURN_WITHIN: Duration = Duration::from_secs(5);
/// Each table is trimmed whenever this part of its size has been added.
const TRIMS_PER_FILL: i64 = 8;
const RETRY_AFTER: Duration = Duration::from_secs(5);

/// A token bucket, of bytes.
struct Allowance {
    per_second: f64,
    most: f64,
    left: f64,
    at: Instant,
}

impl Allowance {
    fn new(per_second: f64, (part, most): (f64, f64)) -> Self {
        Self { per_second: per_second * part, most, left: most, at: Instant::now() }
    }

    fn refill(&mut self) {
        let now = Instant::now();
        self.left = (self.left + self.per_second * (now - self.at).as_secs_f64()).min(self.most);
        self.at = now;
    }

    fn allows(&mut self, bytes: usize) -> bool {
        self.refill();
        let kept = if bytes > SMALL_PIECE_BYTES { self.most * KEPT_FOR_SMALL_PIECES } else { 0.0 };
        self.left - bytes as f64 >= kept
    }
}

struct Allowances {
    in_all: Allowance,
    of_namespace: HashMap<String, Allowance>,
    /// With its namespace.
    of_run: HashMap<RunId, (String, Allowance)>,
    /// Past this many runs, those whose allowance is whole are forgotten.
    runs_kept: usize,
    /// Durable bytes since the last trim.
    untrimmed: i64,
}

impl Allowances {
    /// Takes `bytes` from all three, or from none.
    fn take(&mut self, namespace: &str, id: RunId, bytes: usize) -> bool {
        let rate = self.in_all.per_second;
        if self.of_run.len() > self.runs_kept {
            self.of_run.retain(|_, (_, allowance)| {
                allowance.refill();
                allowance.left < allowance.most
            });
            self.runs_kept = self.runs_kept.max(2 * self.of_run.len());
        }
        let of_namespace = self.of_namespace.entry(namespace.to_owned());
        let of_run = self.of_run.entry(id);
        let mut all = [
            &mut self.in_all,
            of_namespace.or_insert_with(|| Allowance::new(rate, FOR_NAMESPACE)),
            &mut of_run.or_insert_with(|| (namespace.to_owned(), Allowance::new(rate, FOR_RUN))).1,
        ];
        let is_allowed = all.iter_mut().all(|allowance| allowance.allows(bytes));
        if is_allowed {
            for allowance in all {
                allowance.left -= bytes as f64;
            }
        }
        is_allowed
    }
}

#[derive(Default)]
struct Overflow {
    untrimmed: i64,
    /// Set while the table is too large and cannot be emptied, as during a backup.
    shut_until: Option<Instant>,
}

pub struct Store {
    kept_of_run: i64,
    durable_total: i64,
    overflow_total: i64,
    allowances: Mutex<Allowances>,
    needs_trim: Notify,
    /// Namespaces take turns, so that the overflow holds one connection to Postgres.
    overflow_turns: Turns,
    overflow: Mutex<Overflow>,
}

impl Store {
    pub fn new(settings: &Settings) -> Self {
        let allowances = Allowances {
            in_all: Allowance::new(f64::from(settings.output_kib_per_second) * 1024.0, IN_ALL),
            of_namespace: HashMap::default(),
            of_run: HashMap::default(),
            runs_kept: 1000,
            untrimmed: 0,
        };
        Self {
            kept_of_run: i64::from(settings.output_kept_mib) << 20,
            durable_total: i64::from(settings.output_total_mib) << 20,
            overflow_total: i64::from(settings.output_overflow_mib) << 20,
            allowances: Mutex::new(allowances),
            needs_trim: Notify::new(),
            overflow_turns: Turns::new(1, 1),
            overflow: Mutex::default(),
        }
    }

    /// Gives the offset from which the agent should go on.
    pub async fn add(
        &self,
        ledger: &Ledger,
        node: &str,
        id: RunId,
        start: i64,
        lines: &str,
    ) -> Result<i64, ApiError> {
        let size = lines.len() as i64;
        let known = self.allowances.lock().of_run.get(&id).map(|(namespace, _)| namespace.clone());
        let namespace = match known {
            Some(namespace) => Some(namespace),
            None => ledger.namespace_of_run(node, id).await?,
        };
        let Some(namespace) = namespace else { return Ok(start + size) };
        let store = |table| ledger.add_output(table, node, id, start, lines, self.kept_of_run);

        let stored_size = lines.len() + OutputTable::ROW_BYTES;
        if self.allowances.lock().take(&namespace, id, stored_size) {
            let next = store(OutputTable::Durable).await?;
            let mut allowances = self.allowances.lock();
            allowances.untrimmed += stored_size as i64;
            if allowances.untrimmed > self.durable_total / TRIMS_PER_FILL {
                allowances.untrimmed = 0;
                self.needs_trim.notify_one();
            }
            return Ok(next);
        }

        let turn = self.overflow_turns.take_within(&namespace, TURN_WITHIN).await;
        let _turn =
            turn.ok_or_else(|| ApiError::too_many("pods print faster than can be stored"))?;
        let ends = tokio::time::Instant::now()
            + Duration::from_secs_f64(size as f64 / OVERFLOW_BYTES_PER_SECOND);
        let has_room = self.make_room_in_overflow(ledger, stored_size as i64).await?;
        // A piece that is dropped leaves a gap, which its readers are told of.
        let next = if has_room { store(OutputTable::Overflow).await? } else { start + size };
        tokio::time::sleep_until(ends).await;
        Ok(next)
    }

    /// Its writers wait for this, since at their rate autovacuum would come far too late.
    async fn make_room_in_overflow(&self, ledger: &Ledger, bytes: i64) -> Result<bool, ApiError> {
        {
            let mut overflow = self.overflow.lock();
            overflow.untrimmed += bytes;
            match overflow.shut_until {
                Some(until) if Instant::now() < until => return Ok(false),
                None if overflow.untrimmed <= self.overflow_total / TRIMS_PER_FILL => {
                    return Ok(true);
                }
                _ => {}
            }
        }
        let has_room = ledger.shrink_overflow(self.overflow_total).await?;
        let shut_until = (!has_room).then(|| Instant::now() + RETRY_AFTER);
        *self.overflow.lock() = Overflow { untrimmed: 0, shut_until };
        Ok(has_room)
    }

    /// Trims at once too, since a gateway that restarts has lost count.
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
