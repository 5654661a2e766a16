//! The ledger's errors, and how a caller should treat each.

use berth_lifecycle::Rejection;
use berth_runtime::failure::{Classify, FailureKind};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{step}")]
    Sql { step: &'static str, source: sqlx::Error },
    #[error("Postgres did not answer in time")]
    NoAnswer,
    #[error("migrating the database")]
    Migrate(#[from] sqlx::migrate::MigrateError),
    #[error("the database holds a record that this version cannot read")]
    Unreadable(#[from] serde_json::Error),
    // The URL is left out, since it contains the password.
    #[error(
        "the database URL is not valid; write it as postgres://USER:PASSWORD@HOST:PORT/DATABASE"
    )]
    Url,
    #[error("the staged call is gone, as happens when Postgres restarts; send it again")]
    StageLost,
    #[error("another call wrote the same object at the same time")]
    Raced,
    #[error("another replica now leads")]
    Deposed,
    #[error("another allocator has taken over a resource plugin")]
    PluginLeaseLost,
    #[error("the node has not joined, or has been deleted")]
    NotJoined,
    #[error("{0}")]
    OtherAgent(String),
    #[error("{0}")]
    NotFound(String),
    /// Rolls a write back, and becomes the response to the request.
    #[error(transparent)]
    Refused(#[from] berth_model::error::Refusal),
}

impl Error {
    pub fn no_node(name: &str) -> Self {
        Self::NotFound(format!("node {name:?} was not found"))
    }

    fn sql(&self) -> Option<&sqlx::Error> {
        use sqlx::migrate::MigrateError::{Execute, ExecuteMigration};
        match self {
            Self::Sql { source, .. }
            | Self::Migrate(Execute(source) | ExecuteMigration(source, _)) => Some(source),
            _ => None,
        }
    }

    fn sql_state(&self) -> Option<String> {
        Some(self.sql()?.as_database_error()?.code()?.into_owned())
    }

    /// The write lost a race: a lock timeout, a deadlock, or a name taken meanwhile.
    pub fn is_contention(&self) -> bool {
        matches!(self, Self::Raced)
            || matches!(self.sql_state().as_deref(), Some("55P03" | "40P01" | "40001" | "23505"))
    }

    /// Postgres is down, starting, stopping or out of a resource.
    pub fn is_outage(&self) -> bool {
        let by_state =
            |state: String| ["08", "53", "57", "25"].iter().any(|class| state.starts_with(class));
        matches!(
            self.sql(),
            Some(sqlx::Error::Io(_) | sqlx::Error::PoolTimedOut | sqlx::Error::Protocol(_))
        ) || matches!(self, Self::NoAnswer)
            || self.sql_state().is_some_and(by_state)
    }
}

impl From<Rejection> for Error {
    fn from(rejection: Rejection) -> Self {
        match rejection {
            Rejection::Refused(refusal) => Self::Refused(refusal),
            Rejection::NotJoined => Self::NotJoined,
            Rejection::OtherAgent(message) => Self::OtherAgent(message),
            Rejection::Raced => Self::Raced,
        }
    }
}

impl Classify for Error {
    fn kind(&self) -> FailureKind {
        match self {
            Self::Deposed | Self::OtherAgent(_) => FailureKind::Deposed,
            Self::StageLost | Self::NotJoined | Self::NotFound(_) => FailureKind::NotFound,
            Self::Refused(_) => FailureKind::Invalid,
            Self::PluginLeaseLost => FailureKind::Busy,
            _ if self.is_contention() => FailureKind::Busy,
            _ if self.is_outage() => FailureKind::Unavailable,
            _ => FailureKind::Internal,
        }
    }
}

pub(crate) trait Step<T> {
    /// Names the operation that failed.
    fn step(self, step: &'static str) -> Result<T>;
}

impl<T> Step<T> for sqlx::Result<T> {
    fn step(self, step: &'static str) -> Result<T> {
        self.map_err(|source| Error::Sql { step, source })
    }
}

/// Adds a timeout. A severed connection gives no error, so a query that blocks a service needs one.
pub(crate) fn within<T>(
    limit: std::time::Duration,
    work: impl Future<Output = Result<T>>,
) -> impl Future<Output = Result<T>> {
    // Unboxed, each caller's future would contain `work` twice, and overflow the stack.
    let work = Box::pin(work);
    async move { tokio::time::timeout(limit, work).await.unwrap_or(Err(Error::NoAnswer)) }
}
