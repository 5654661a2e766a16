//! What can go wrong in the ledger, and what that means to a caller.

use berth_bus::{Code, Failure};
use serde::Serialize;
use serde::de::DeserializeOwned;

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
    // The URL is left out, since it holds the password.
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
    #[error("the node has not joined, or has been deleted")]
    NotJoined,
    #[error("{0}")]
    OtherAgent(String),
    #[error("{0}")]
    NotFound(String),
    /// Raised inside a write to roll it back, and turned into its answer.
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

    /// It lost to another write: a lock timeout, a deadlock, or a name taken meanwhile.
    pub fn is_contention(&self) -> bool {
        matches!(self, Self::Raced)
            || matches!(self.sql_state().as_deref(), Some("55P03" | "40P01" | "40001" | "23505"))
    }

    /// Postgres is down, starting, stopping or out of something.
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

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let message = berth_runtime::describe(&error);
        let code = match error {
            Error::Deposed | Error::OtherAgent(_) => Code::Deposed,
            Error::StageLost | Error::NotJoined | Error::NotFound(_) => Code::NotFound,
            Error::Refused(_) => Code::Invalid,
            _ if error.is_contention() => Code::Busy,
            _ if error.is_outage() => Code::Unavailable,
            _ => {
                tracing::error!("{message}");
                Code::Internal
            }
        };
        Self::new(code, message)
    }
}

pub(crate) trait Step<T> {
    /// Names what was being done.
    fn step(self, step: &'static str) -> Result<T>;
}

impl<T> Step<T> for sqlx::Result<T> {
    fn step(self, step: &'static str) -> Result<T> {
        self.map_err(|source| Error::Sql { step, source })
    }
}

/// A connection that is cut off gives no error, so whatever a service cannot do without needs this.
pub(crate) fn within<T>(
    limit: std::time::Duration,
    work: impl Future<Output = Result<T>>,
) -> impl Future<Output = Result<T>> {
    // Unboxed, each caller's future would hold the work's twice over, and outgrow the stack.
    let work = Box::pin(work);
    async move { tokio::time::timeout(limit, work).await.unwrap_or(Err(Error::NoAnswer)) }
}

pub(crate) fn to_json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("the model has only string keys")
}

pub(crate) fn from_json<T: DeserializeOwned>(text: &str) -> Result<T> {
    Ok(serde_json::from_str(text)?)
}
