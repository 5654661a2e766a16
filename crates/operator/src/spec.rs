//! A GPUManager, read and checked.

use anyhow::{Context, ensure};
use berth_manifest::text;
use berth_model::labels::Labels;
use berth_settings::{OperatorSettings, Routes, SETTINGS, Sources};
use serde::Deserialize;
use serde_json::{Map, Value};

/// The settings that a spec may give. Each has a schema in the CRD.
const OF_SERVICES: [&str; 26] = [
    "allow_plain_http",
    "trace_url",
    "policy",
    "batch_size",
    "hold_percent",
    "calls_per_second",
    "enforce_rules",
    "history",
    "usage_history",
    "change_history",
    "node_silent_after",
    "node_lost_after",
    "bind_deadline",
    "status_writes_per_second",
    "route_namespaces",
    "route_schedulers",
    "admin_groups",
    "user_groups",
    "viewer_groups",
    "login_lasts",
    "oidc_issuer",
    "oidc_client_id",
    "oidc_scopes",
    "oidc_name_claim",
    "oidc_groups_claim",
    "oidc_account_claim",
];
const OF_AGENTS: [&str; 3] = ["fake_gpus", "gpu_fault_hold", "node_pods"];
const OF_BOTH: [&str; 2] = ["log", "log_format"];

#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Spec {
    pub cluster_name: Option<String>,
    pub version: Option<String>,
    pub image: Option<String>,
    pub image_pull_policy: Option<String>,
    pub image_pull_secrets: Vec<Value>,
    pub replicas: Option<u32>,
    pub node_selector: Labels,
    pub tolerations: Vec<Value>,
    pub resources: Option<Value>,
    pub agent: AgentSpec,
    pub postgres: PostgresSpec,
    pub nats: NatsSpec,
    pub oidc: OidcSpec,
    pub settings: Map<String, Value>,
    pub data_policy: DataPolicy,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct AgentSpec {
    pub node_selector: Labels,
    pub tolerations: Vec<Value>,
    pub resources: Option<Value>,
    pub runtime_class_name: Option<String>,
    pub kubelet_dir: Option<String>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct PostgresSpec {
    pub secret_name: Option<String>,
    pub image: Option<String>,
    pub storage: Option<String>,
    pub storage_class_name: Option<String>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct NatsSpec {
    pub secret_name: Option<String>,
    pub image: Option<String>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct OidcSpec {
    pub secret_name: Option<String>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Deserialize)]
pub enum DataPolicy {
    #[default]
    Keep,
    Delete,
}

#[derive(Clone)]
pub struct Manager {
    pub name: String,
    pub namespace: String,
    pub spec: Spec,
    /// With its tag.
    pub image: String,
}

/// The repository, and the tag or digest if it has one.
pub fn split_image(image: &str) -> (&str, Option<&str>) {
    let (named, digest) =
        image.split_once('@').map_or((image, None), |(named, digest)| (named, Some(digest)));
    match named.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')) {
        Some((repository, tag)) => (repository, Some(tag)),
        None => (named, digest),
    }
}

impl Manager {
    pub fn read(object: &Value, settings: &OperatorSettings) -> anyhow::Result<Self> {
        ensure!(object["kind"] == "GPUManager", "kind: is {}, not \"GPUManager\"", object["kind"]);
        let spec: Spec = Option::deserialize(&object["spec"]).context("spec")?.unwrap_or_default();
        let given = spec.image.as_deref().unwrap_or(&settings.image);
        let image = match (spec.version.as_deref(), split_image(given)) {
            (None, (_, Some(_))) => given.to_owned(),
            (version, (repository, _)) => {
                format!(
                    "{repository}:{}",
                    version
                        .or(split_image(&settings.image).1.filter(|tag| !tag.contains(':')))
                        .unwrap_or(env!("CARGO_PKG_VERSION"))
                )
            }
        };
        Ok(Self {
            name: text(&object["metadata"]["name"]).to_owned(),
            namespace: settings.namespace.clone(),
            spec,
            image,
        })
    }

    fn settings(&self) -> impl Iterator<Item = (&str, String)> {
        let spelt = |value: &Value| match value {
            Value::Array(all) => all.iter().map(text).collect::<Vec<_>>().join(","),
            other => other.as_str().map_or_else(|| other.to_string(), str::to_owned),
        };
        self.spec.settings.iter().map(move |(key, value)| (key.as_str(), spelt(value)))
    }

    pub fn routes(&self) -> Routes {
        let list = |key: &str| {
            let given = self.settings().find(|(name, _)| *name == key).unwrap_or_default().1;
            given.split(',').filter(|item| !item.is_empty()).map(str::to_owned).collect()
        };
        Routes { namespaces: list("route_namespaces"), schedulers: list("route_schedulers") }
    }

    pub fn allows_plain_http(&self) -> bool {
        self.spec.settings.get("allow_plain_http").is_some_and(|allowed| allowed == true)
    }

    /// A service would otherwise stop on them.
    pub fn check_settings(&self) -> anyhow::Result<()> {
        let mut sources = Sources::default();
        for (key, text) in self.settings() {
            let is_open =
                [&OF_SERVICES[..], &OF_AGENTS, &OF_BOTH].iter().any(|keys| keys.contains(&key));
            let setting = SETTINGS.iter().find(|own| is_open && own.key == key);
            sources.set(
                setting.with_context(|| format!("spec.settings: {key:?} cannot be set here"))?.key,
                text,
                "spec.settings",
            );
        }
        Ok(sources.settings_without_servers().map(drop)?)
    }

    /// As TOML, whose strings are JSON's.
    pub fn settings_file(&self, is_for_agents: bool) -> String {
        let own = self
            .settings()
            .filter(|(key, _)| OF_BOTH.contains(key) || OF_AGENTS.contains(key) == is_for_agents);
        own.map(|(key, text)| format!("{key} = {}\n", Value::from(text))).collect()
    }
}
