//! What a client and a pod's supervisor say to each other on a stream, which is a WebSocket.
//!
//! A text message is a [`Control`], as JSON. A binary message is one byte for its [`Channel`], and then
//! data. Gateways pass both on unread.

use serde::{Deserialize, Serialize};

/// The largest message that a stream takes.
pub const MESSAGE_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Channel {
    Stdin = 0,
    Stdout = 1,
    Stderr = 2,
}

impl Channel {
    pub fn numbered(number: u8) -> Option<Self> {
        [Self::Stdin, Self::Stdout, Self::Stderr].get(usize::from(number)).copied()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct WindowSize {
    pub rows: u16,
    pub columns: u16,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Terminal {
    /// The value of `TERM`.
    pub name: String,
    pub size: WindowSize,
}

/// The client begins with `Exec`, `Attach` or `Connect`. The supervisor answers `Started`, and ends
/// with `Exit` or `Error`. A stream that ends with neither has been broken.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "camelCase")]
pub enum Control {
    /// With no `container`, the pod's first.
    Exec {
        container: Option<String>,
        command: Vec<String>,
        terminal: Option<Terminal>,
    },
    /// To the input of the container's own command, and to its terminal if it has one.
    Attach {
        container: Option<String>,
        terminal: Option<Terminal>,
    },
    /// To a TCP port on which the pod listens.
    Connect {
        port: u16,
    },
    Started,
    Resize {
        size: WindowSize,
    },
    CloseInput,
    Signal {
        number: i32,
    },
    Exit {
        code: i32,
    },
    Error {
        message: String,
    },
}
