//! Protobuf over NATS. The bus carries requests and news, and may lose any of them: every request
//! is safe to repeat, and all state is in Postgres.

mod client;
mod convert;
mod install;
mod json;
mod news;
mod server;
mod subjects;

pub use client::{Bus, CallError, ConnectError};
pub use convert::uuid_from;
pub use news::{HEARTBEAT_EVERY, NewsListener};
pub use server::Server;
pub use subjects::{Call, SUBJECTS};

/// The messages of `proto/berth/v1`.
pub mod pb {
    include!(concat!(env!("OUT_DIR"), "/berth.v1.rs"));
}

pub use pb::Failure;
pub use pb::failure::Code;
pub use pb::news::Topic;
