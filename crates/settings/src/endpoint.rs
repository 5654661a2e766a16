//! How to reach Postgres and NATS.

use std::path::PathBuf;

use crate::{Identity, Secret};

/// Where Postgres or NATS is.
#[derive(Clone, Debug)]
pub struct Endpoint {
    pub url: Secret,
    /// Overrides the password in the URL.
    pub password: Option<Secret>,
}

impl From<&str> for Endpoint {
    fn from(url: &str) -> Self {
        Self { url: Secret(url.to_owned()), password: None }
    }
}

#[derive(Clone, Debug, Default)]
pub struct NatsSecurity {
    pub credentials: Option<Secret>,
    pub ca_file: Option<PathBuf>,
    pub identity: Option<Identity>,
}

impl NatsSecurity {
    pub fn is_empty(&self) -> bool {
        self.credentials.is_none() && self.ca_file.is_none() && self.identity.is_none()
    }
}
