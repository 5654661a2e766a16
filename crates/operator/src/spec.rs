//! A GPUManager, read and checked.

use std::collections::BTreeSet;

use anyhow::{Context, anyhow, ensure};
use berth_kube::crd::gpu_manager::Spec;
use berth_manifest::{WorkloadKinds, text};
use berth_settings::{OperatorSettings, PodRouting, SETTINGS, Sources};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::object;

/// The settings that a spec may give. Each has a schema in the CRD.
const SERVICE_SETTINGS: [&str; 31] = [
    "allow_plain_http",
    "trace_url",
    "policy",
    "batch_size",
    "hold_percent",
    "moves_per_hour",
    "usage_half_life",
    "calls_per_second",
    "enforce_rules",
    "history",
    "usage_history",
    "change_history",
    "node_silent_after",
    "node_lost_after",
    "bind_deadline",
    "admission_deadline",
    "provisioning_class",
    "resume_for_autoscaler",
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
const AGENT_SETTINGS: [&str; 9] = [
    "fake_gpus",
    "gpu_cap",
    "gpu_context_memory",
    "gpu_fault_hold",
    "gpu_injection",
    "gpu_overrun_margin",
    "node_pods",
    "stop_overruns",
    "xid_actions",
];
const COMMON_SETTINGS: [&str; 2] = ["log", "log_format"];
/// The variables that the operator gives a service, besides `BERTH_*`.
const STORE_VARIABLES: [&str; 3] = ["NATS_PASSWORD", "PGSSLROOTCERT", "POSTGRES_PASSWORD"];

/// The pods that read a settings file.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SettingsFile {
    Services,
    Agents,
}

impl SettingsFile {
    pub fn name(self) -> &'static str {
        match self {
            Self::Services => "services.toml",
            Self::Agents => "agents.toml",
        }
    }
}

#[derive(Clone)]
pub struct GpuManager {
    pub name: String,
    pub namespace: String,
    pub spec: Spec,
    /// Includes the tag or digest.
    pub image: String,
}

/// The repository, and the tag or digest if the image has one.
pub fn split_image(image: &str) -> (&str, Option<&str>) {
    let (named, digest) =
        image.split_once('@').map_or((image, None), |(named, digest)| (named, Some(digest)));
    match named.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')) {
        Some((repository, tag)) => (repository, Some(tag)),
        None => (named, digest),
    }
}

impl GpuManager {
    pub fn read(json: &Value, settings: &OperatorSettings) -> anyhow::Result<Self> {
        ensure!(json["kind"] == "GPUManager", "kind: is {}, not \"GPUManager\"", json["kind"]);
        let spec: Spec = Option::deserialize(&json["spec"]).context("spec")?.unwrap_or_default();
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
            name: object::name(json).to_owned(),
            namespace: settings.namespace.clone(),
            spec,
            image,
        })
    }

    fn settings(&self) -> impl Iterator<Item = (&str, String)> {
        let to_text = |value: &Value| match value {
            Value::Array(items) => items.iter().map(text).collect::<Vec<_>>().join(","),
            other => other.as_str().map_or_else(|| other.to_string(), str::to_owned),
        };
        self.spec.settings.iter().map(move |(key, value)| (key.as_str(), to_text(value)))
    }

    pub fn pod_routing(&self) -> PodRouting {
        let list = |key: &str| {
            let given = self.settings().find(|(name, _)| *name == key).unwrap_or_default().1;
            given.split(',').filter(|item| !item.is_empty()).map(str::to_owned).collect()
        };
        PodRouting { namespaces: list("route_namespaces"), schedulers: list("route_schedulers") }
    }

    pub fn allows_plain_http(&self) -> bool {
        self.spec.settings.get("allow_plain_http").is_some_and(|allowed| allowed == true)
    }

    /// `None` if the spec adds no kind. JSON is also YAML.
    pub(crate) fn workload_kinds_file(&self) -> Option<String> {
        let rows = &self.spec.workload_kinds;
        (!rows.is_empty()).then(|| format!("{:#}\n", json!(rows)))
    }

    pub(crate) fn workload_kinds(&self) -> anyhow::Result<WorkloadKinds> {
        let Some(file) = self.workload_kinds_file() else { return Ok(WorkloadKinds::default()) };
        WorkloadKinds::with(&file).map_err(|error| anyhow!("spec.workloadKinds: {error}"))
    }

    /// Rejects what would stop a service from starting.
    pub(crate) fn check(&self) -> anyhow::Result<()> {
        self.workload_kinds()?;
        self.check_variables()?;
        self.check_settings()
    }

    fn check_variables(&self) -> anyhow::Result<()> {
        let mut seen = BTreeSet::new();
        for name in self.spec.env.iter().map(|variable| text(&variable["name"])) {
            ensure!(!name.is_empty(), "spec.env: each variable needs a name");
            ensure!(
                !name.starts_with("BERTH_"),
                "spec.env: {name} is a setting; use spec.settings"
            );
            ensure!(!STORE_VARIABLES.contains(&name), "spec.env: {name} is set by the operator");
            ensure!(seen.insert(name), "spec.env: {name} is given twice");
        }
        Ok(())
    }

    fn check_settings(&self) -> anyhow::Result<()> {
        let mut sources = Sources::default();
        for (key, text) in self.settings() {
            let is_allowed = [&SERVICE_SETTINGS[..], &AGENT_SETTINGS, &COMMON_SETTINGS]
                .iter()
                .any(|keys| keys.contains(&key));
            let setting = SETTINGS.iter().find(|setting| is_allowed && setting.key == key);
            sources.set(
                setting.with_context(|| format!("spec.settings: {key:?} cannot be set here"))?.key,
                text,
                "spec.settings",
            );
        }
        sources.settings_without_servers()?;
        Ok(())
    }

    /// The file's TOML. A JSON string is also a TOML string.
    pub(crate) fn settings_file(&self, file: SettingsFile) -> String {
        let is_for_agents = file == SettingsFile::Agents;
        self.settings()
            .filter(|(key, _)| {
                COMMON_SETTINGS.contains(key) || AGENT_SETTINGS.contains(key) == is_for_agents
            })
            .map(|(key, text)| format!("{key} = {}\n", Value::from(text)))
            .collect()
    }
}
