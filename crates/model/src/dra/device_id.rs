//! The name of a device in its cluster.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// `DRIVER/POOL/DEVICE`. Only a pool's name can hold a slash.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct DeviceId(pub(crate) Arc<str>);

impl DeviceId {
    pub fn new(driver: &str, pool: &str, device: &str) -> Self {
        Self(format!("{driver}/{pool}/{device}").into())
    }

    pub fn driver(&self) -> &str {
        self.0.split_once('/').map_or("", |(driver, _)| driver)
    }

    pub fn pool(&self) -> &str {
        let rest = self.0.split_once('/').map_or("", |(_, rest)| rest);
        rest.rsplit_once('/').map_or("", |(pool, _)| pool)
    }

    pub fn name(&self) -> &str {
        self.0.rsplit_once('/').map_or("", |(_, name)| name)
    }

    /// The domain and the name of one of the device's attributes or capacities.
    pub(super) fn qualify<'a>(&'a self, name: &'a str) -> (&'a str, &'a str) {
        name.split_once('/').unwrap_or_else(|| (self.driver(), name))
    }
}

impl std::fmt::Display for DeviceId {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}
