//! Filtered, paged and streamed lists. Each list is one statement, and so one snapshot.

use futures_util::stream::BoxStream;
use futures_util::{Stream, StreamExt, TryStreamExt};
use sqlx::pool::PoolConnection;
use sqlx::postgres::{PgArguments, PgRow};
use sqlx::query::Map;
use sqlx::{PgPool, Postgres};

use crate::error::Step;
use crate::{Ledger, Result};

/// An item's sort key, after which the next page starts. For most kinds, its namespace and name.
#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct Key(pub String, pub String);

/// A field that is `None` matches everything.
#[derive(Clone, Debug, Default)]
pub struct Filter {
    /// Does not filter cluster-scoped objects.
    pub namespaces: Option<Vec<String>>,
    /// For events: the namespaces whose pods a message may name.
    pub visible: Option<Vec<String>>,
    pub name: Option<String>,
    /// For pods and devices.
    pub node: Option<String>,
    /// For pods.
    pub uids: Option<Vec<uuid::Uuid>>,
    /// For pods: the name of their Job.
    pub job: Option<String>,
    pub after: Option<Key>,
    pub limit: Option<u32>,
    /// Asks for [`Ledger::terminating_pods`] in place of the other pods.
    pub terminating: bool,
}

impl Filter {
    /// The two parts of `after`, as query parameters.
    pub(crate) fn after_key(&self) -> (Option<&str>, Option<&str>) {
        self.after.as_ref().map(|Key(first, second)| (first.as_str(), second.as_str())).unzip()
    }

    pub(crate) fn row_limit(&self) -> Option<i64> {
        self.limit.map(i64::from)
    }
}

pub type Records<T> = BoxStream<'static, Result<(Key, T)>>;

impl Ledger {
    /// Streams the rows of `query` through `convert`.
    pub(crate) fn records<F, R, T>(
        &self,
        query: Map<'static, Postgres, F, PgArguments>,
        convert: fn(R) -> Result<(Key, T)>,
    ) -> Records<T>
    where
        F: FnMut(PgRow) -> sqlx::Result<R> + Send + 'static,
        R: Send + Unpin + 'static,
        T: 'static,
    {
        let rows = stream_rows(self.pool.clone(), query);
        rows.map(move |row| convert(row.step("listing objects")?)).boxed()
    }
}

/// Before a connection returns to the pool, sqlx reads all that its last query has left to send.
/// A few long lists that were abandoned would fill the pool, so their connections are closed.
struct CloseUnlessDrained {
    connection: PoolConnection<Postgres>,
    is_drained: bool,
}

impl CloseUnlessDrained {
    fn return_to_pool(mut self) {
        self.is_drained = true;
    }
}

impl Drop for CloseUnlessDrained {
    fn drop(&mut self) {
        if !self.is_drained {
            self.connection.close_on_drop();
        }
    }
}

fn stream_rows<F, R>(
    pool: PgPool,
    query: Map<'static, Postgres, F, PgArguments>,
) -> impl Stream<Item = sqlx::Result<R>>
where
    F: FnMut(PgRow) -> sqlx::Result<R> + Send + 'static,
    R: Send + Unpin + 'static,
{
    async_stream::try_stream! {
        let mut guard = CloseUnlessDrained { connection: pool.acquire().await?, is_drained: false };
        let mut rows = query.fetch(&mut *guard.connection);
        // Reading one row ahead keeps the connection open after a look-up of a single object.
        let mut buffered = None;
        while let Some(row) = rows.try_next().await? {
            if let Some(previous) = buffered.replace(row) {
                yield previous;
            }
        }
        drop(rows);
        guard.return_to_pool();
        if let Some(last) = buffered {
            yield last;
        }
    }
}
