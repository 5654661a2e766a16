//! The one client of the gateway: [`Client`] for commands, and [`agent::AgentClient`] for agents.
//!
//! Every request blocks and is safe to repeat, but for a stream to a pod, which is asynchronous. Nothing here prints.

pub mod agent;
mod client;
mod failure;
mod jobs;
mod login;
mod logs;
pub mod pod_stream;
mod retry;
mod stream;
pub mod terminal;
mod watch;
mod write;

pub use self::client::{Client, SOCKET_SCHEME};
pub use self::failure::Refused;
pub use self::login::SavedLogin;
pub use self::logs::LogRequest;
pub use self::watch::Objects;
pub use self::write::WriteError;
