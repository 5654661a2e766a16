//! Every object of an install. Pure.

mod access;
mod agents;
mod network;
mod pod;
mod services;
mod stores;

use berth_manifest::WorkloadKinds;
use berth_model::labels::Labels;
use k8s_openapi::Metadata;
use k8s_openapi::api::core::v1::{
    ConfigMap, ResourceQuota, ResourceQuotaSpec, ScopeSelector, ScopedResourceSelectorRequirement,
    Secret,
};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::Serialize;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::GpuManager;
use crate::names::{
    APP_LABEL, CREDENTIALS_SECRET, DIGEST_ANNOTATION, MANAGED_BY_LABEL, OPERATOR, OWNER_ANNOTATION,
    SETTINGS_CONFIG_MAP, TLS_SECRET, WEBHOOK, WORKLOAD_KINDS_FILE,
};
use crate::secrets::{SecretData, Secrets, encode_data};
use crate::spec::SettingsFile;

const CLUSTER_CRITICAL: &str = "system-cluster-critical";
const NODE_CRITICAL: &str = "system-node-critical";

/// An upgrade gives the new image to each stage in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    /// The objects that do not run Berth's image.
    Base,
    Migrations,
    Services,
    Agents,
}

pub struct DesiredObject {
    pub object: Value,
    pub stage: Stage,
    /// An unwanted object is deleted, unless it holds data.
    pub is_wanted: bool,
}

impl DesiredObject {
    pub fn is_data(&self) -> bool {
        self.object["kind"] == "PersistentVolumeClaim"
    }
}

pub struct Renderer<'a> {
    pub manager: &'a GpuManager,
    pub secrets: &'a Secrets,
    pub image: &'a str,
}

fn digest(value: &Value) -> String {
    hex::encode(&Sha256::digest(value.to_string())[..10])
}

fn strings(items: &[&str]) -> Option<Vec<String>> {
    Some(items.iter().map(|item| item.to_string()).collect())
}

fn string_map(pairs: &[(&str, &str)]) -> Labels {
    pairs.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect()
}

fn remove_nulls(value: &mut Value) {
    match value {
        Value::Object(fields) => fields.retain(|_, field| {
            remove_nulls(field);
            !field.is_null()
        }),
        Value::Array(items) => items.retain_mut(|item| {
            remove_nulls(item);
            !item.is_null()
        }),
        _ => {}
    }
}

impl Renderer<'_> {
    /// Names `object` in the install's namespace, and marks it as this GPUManager's.
    fn namespaced<T: Metadata<Ty = ObjectMeta> + Serialize>(
        &self,
        name: &str,
        mut object: T,
    ) -> Value {
        object.metadata_mut().namespace = Some(self.manager.namespace.clone());
        self.finish(name, json!(object))
    }

    /// Names `object`, marks it as this GPUManager's, and adds its digest.
    fn finish(&self, name: &str, mut object: Value) -> Value {
        remove_nulls(&mut object);
        let metadata = ObjectMeta {
            name: Some(name.to_owned()),
            labels: Some(string_map(&[(APP_LABEL, "berth"), (MANAGED_BY_LABEL, OPERATOR)])),
            annotations: Some(string_map(&[(OWNER_ANNOTATION, &self.manager.name)])),
            ..ObjectMeta::default()
        };
        json_patch::merge(&mut object["metadata"], &json!(metadata));
        object["metadata"]["annotations"][DIGEST_ANNOTATION] = digest(&object).into();
        object
    }

    /// The GPUManager that creates this object owns the cluster.
    pub fn ownership_marker(&self) -> Value {
        self.namespaced("berth-owner", ConfigMap::default())
    }

    /// All objects, in the order in which they are applied.
    pub fn objects(&self) -> Vec<DesiredObject> {
        let mut base = self.access();
        base.extend([
            self.critical_pods_quota(),
            self.settings(),
            self.secret(CREDENTIALS_SECRET, &self.secrets.credentials),
            self.secret(WEBHOOK, &self.secrets.webhook_tls),
            self.secret(TLS_SECRET, &self.secrets.tls),
        ]);
        base.extend(self.service_objects());
        base.extend(self.disruption_budgets());
        base.extend(self.network_policies());
        base.push(self.webhook());

        let wanted = |stage| move |object| DesiredObject { object, stage, is_wanted: true };
        let mut objects: Vec<_> = base.into_iter().map(wanted(Stage::Base)).collect();
        objects.extend(self.stores());
        objects.push(DesiredObject {
            object: self.migration(),
            stage: Stage::Migrations,
            is_wanted: false,
        });
        objects.extend(self.deployments().into_iter().map(wanted(Stage::Services)));
        objects.push(wanted(Stage::Agents)(self.agents()));
        objects
    }

    fn settings(&self) -> Value {
        let files = [SettingsFile::Services, SettingsFile::Agents]
            .map(|file| (file.name().to_owned(), self.manager.settings_file(file)));
        let kinds =
            self.manager.workload_kinds_file().map(|text| (WORKLOAD_KINDS_FILE.into(), text));
        let data = Some(files.into_iter().chain(kinds).collect());
        self.namespaced(SETTINGS_CONFIG_MAP, ConfigMap { data, ..ConfigMap::default() })
    }

    /// Only a removal renders rows that fail the check, and it needs just the objects' names.
    fn workload_kinds(&self) -> WorkloadKinds {
        self.manager.workload_kinds().unwrap_or_default()
    }

    /// GKE admits a pod of a critical class only in a namespace that has a quota for the class.
    fn critical_pods_quota(&self) -> Value {
        let classes = ScopedResourceSelectorRequirement {
            scope_name: "PriorityClass".into(),
            operator: "In".into(),
            values: strings(&[CLUSTER_CRITICAL, NODE_CRITICAL]),
        };
        let spec = ResourceQuotaSpec {
            hard: Some([("pods".into(), Quantity("1M".into()))].into()),
            scope_selector: Some(ScopeSelector { match_expressions: Some(vec![classes]) }),
            scopes: None,
        };
        let quota = ResourceQuota { spec: Some(spec), ..ResourceQuota::default() };
        self.namespaced("berth-critical-pods", quota)
    }

    fn gateway_tls_secret(&self) -> &str {
        self.manager.spec.tls.secret_name.as_deref().unwrap_or(TLS_SECRET)
    }

    fn secret(&self, name: &str, data: &SecretData) -> Value {
        self.namespaced(name, Secret { data: Some(encode_data(data)), ..Secret::default() })
    }
}
