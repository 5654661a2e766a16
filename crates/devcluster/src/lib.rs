//! A whole cluster on one machine, for `berth up` and `berth down`: a private Postgres, a private
//! NATS and every service, under one supervisor.

mod detach;
mod dir;
mod launch;
mod names;
mod nats;
mod plan;
mod postgres;
mod process;
mod readiness;
mod state;
mod supervisor;

pub use self::detach::{Started, start_detached};
pub use self::dir::{DataDir, GatewayAccess};
pub use self::plan::{Options, Plan};
pub use self::process::stop;
pub use self::supervisor::supervise;
