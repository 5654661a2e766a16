//! The Secrets and ConfigMaps that a pod refers to.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::json::{containers_of, items};

#[derive(Default)]
pub struct DataReferences<'a> {
    pub secrets: BTreeSet<&'a str>,
    pub config_maps: BTreeSet<&'a str>,
}

impl<'a> DataReferences<'a> {
    pub fn of(pod: &'a Value) -> Self {
        let mut found = Self::default();
        let mut add = |secret: &'a Value, config_map: &'a Value| {
            found.secrets.extend(secret.as_str());
            found.config_maps.extend(config_map.as_str());
        };
        for container in containers_of(pod) {
            for source in items(&container["env"]).iter().map(|variable| &variable["valueFrom"]) {
                add(&source["secretKeyRef"]["name"], &source["configMapKeyRef"]["name"]);
            }
            for source in items(&container["envFrom"]) {
                add(&source["secretRef"]["name"], &source["configMapRef"]["name"]);
            }
        }
        for volume in items(&pod["spec"]["volumes"]) {
            add(&volume["secret"]["secretName"], &volume["configMap"]["name"]);
        }
        for reference in items(&pod["spec"]["imagePullSecrets"]) {
            add(&reference["name"], &Value::Null);
        }
        found
    }

    pub fn count(&self) -> usize {
        self.secrets.len() + self.config_maps.len()
    }
}
