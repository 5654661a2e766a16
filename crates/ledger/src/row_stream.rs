//! The rows of a query, for a reader that may stop early.
//!
//! Before a connection goes back to the pool, sqlx reads all that its last query has left to send.
//! A few long lists that were broken off would fill the pool, so their connections are closed instead.

use futures_util::{Stream, TryStreamExt};
use sqlx::pool::PoolConnection;
use sqlx::postgres::{PgArguments, PgRow};
use sqlx::query::Query;
use sqlx::{PgPool, Postgres};

struct Reading {
    connection: PoolConnection<Postgres>,
    is_complete: bool,
}

impl Reading {
    fn complete(mut self) {
        self.is_complete = true;
    }
}

impl Drop for Reading {
    fn drop(&mut self) {
        if !self.is_complete {
            self.connection.close_on_drop();
        }
    }
}

pub fn fetch(
    pool: PgPool,
    query: Query<'static, Postgres, PgArguments>,
) -> impl Stream<Item = sqlx::Result<PgRow>> {
    async_stream::try_stream! {
        let mut reading = Reading { connection: pool.acquire().await?, is_complete: false };
        let mut rows = query.fetch(&mut *reading.connection);
        // It reads one row ahead, so that looking up a single object leaves its connection open.
        let mut held_back = None;
        while let Some(row) = rows.try_next().await? {
            if let Some(previous) = held_back.replace(row) {
                yield previous;
            }
        }
        drop(rows);
        reading.complete();
        if let Some(last) = held_back {
            yield last;
        }
    }
}
