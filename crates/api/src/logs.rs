//! The stream of a pod's output and state.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use uuid::Uuid;

/// One line of a pod's stream.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "camelCase")]
pub enum LogEvent {
    Waiting {
        #[schema(value_type = String)]
        uid: Uuid,
        /// Null until it has been looked at.
        message: Option<String>,
    },
    Placed {
        #[schema(value_type = String)]
        uid: Uuid,
        node: String,
        attempt: i32,
    },
    Notice {
        message: String,
    },
    #[serde(rename_all = "camelCase")]
    Output {
        container: String,
        is_stderr: bool,
        /// Base64.
        data: String,
        #[schema(value_type = String)]
        cursor: Cursor,
    },
    /// All so far has been sent. It also keeps a quiet stream alive.
    Synced,
    /// The stream ends with this, or with `deleted`.
    #[serde(rename_all = "camelCase")]
    Ended {
        exit_code: i32,
        /// A word for the message, such as `OOMKilled`.
        reason: Option<String>,
        message: Option<String>,
    },
    Deleted,
}

/// A position in a pod's output, written `ATTEMPT.OFFSET`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Cursor {
    pub attempt: i32,
    pub offset: i64,
}

impl From<Cursor> for String {
    fn from(Cursor { attempt, offset }: Cursor) -> Self {
        format!("{attempt}.{offset}")
    }
}

impl TryFrom<String> for Cursor {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let parsed = |(attempt, offset): (&str, &str)| {
            Some(Self { attempt: attempt.parse().ok()?, offset: offset.parse().ok()? })
        };
        text.split_once('.').and_then(parsed).ok_or("is not a cursor")
    }
}
