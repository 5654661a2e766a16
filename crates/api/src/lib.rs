//! The paths and bodies of the HTTP API, which the gateway and its clients share.
//!
//! The doc comments of types that derive `ToSchema` are published in the OpenAPI document, and
//! `schema(as)` keeps a type's published name.

mod access;
mod cluster;
mod forecast;
mod logs;
mod model_schemas;
mod objects;
mod paths;
mod runs;
pub mod streams;
mod workloads;
mod writes;

pub use self::access::*;
pub use self::cluster::*;
pub use self::forecast::*;
pub use self::logs::*;
pub use self::objects::*;
pub use self::paths::*;
pub use self::runs::*;
pub use self::workloads::*;
pub use self::writes::*;
