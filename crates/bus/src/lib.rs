//! Protobuf over NATS. The bus carries requests and notifications, and may lose any of them: every
//! request is safe to repeat, and all state is in Postgres.

mod client;
mod convert;
mod failure;
mod install;
mod json;
mod notifications;
mod server;
mod subjects;

pub use client::{Bus, CallError, ConnectError};
pub use convert::uuid_from;
pub use notifications::NotificationListener;
pub use server::Server;
pub use subjects::{Call, HEARTBEAT_INTERVAL, SUBJECTS};

/// The messages of `proto/berth/v1`.
pub mod pb {
    include!(concat!(env!("OUT_DIR"), "/berth.v1.rs"));
}

pub use pb::Failure;
pub use pb::failure::Code;
pub use pb::news::Topic;
