//! The constraints on a GPUManager's fields.

#![allow(dead_code, reason = "these types only generate schemas")]

use schemars::JsonSchema;

use crate::crd::common::ResourceList;

#[derive(JsonSchema)]
pub struct ObjectName(
    #[schemars(length(max = 253), pattern(r"^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$"))] pub String,
);

#[derive(JsonSchema)]
pub struct Image(
    #[schemars(length(max = 512), pattern(r"^[a-z0-9][-a-zA-Z0-9._/:@]*[a-zA-Z0-9_]$"))] pub String,
);

#[derive(JsonSchema)]
pub enum ImagePullPolicy {
    Always,
    IfNotPresent,
    Never,
}

#[derive(JsonSchema)]
pub struct SecretReference {
    pub name: String,
}

#[derive(JsonSchema)]
#[schemars(extend("x-kubernetes-preserve-unknown-fields" = true))]
pub struct OpenObject {}

#[derive(JsonSchema)]
#[schemars(rename_all = "camelCase")]
pub struct Variable {
    pub name: String,
    pub value: Option<String>,
    pub value_from: Option<OpenObject>,
}

#[derive(JsonSchema)]
pub struct Resources {
    pub requests: Option<ResourceList>,
    pub limits: Option<ResourceList>,
}

#[derive(JsonSchema)]
pub struct Settings {
    pub log: Option<String>,
    pub log_format: Option<LogFormat>,
    pub policy: Option<PackingPolicy>,
    #[schemars(range(min = 1, max = 2048))]
    pub batch_size: Option<i64>,
    #[schemars(range(min = 0, max = 100))]
    pub hold_percent: Option<f64>,
    #[schemars(range(min = 0))]
    pub moves_per_hour: Option<i32>,
    pub usage_half_life: Option<SettingDuration>,
    #[schemars(range(min = 1))]
    pub calls_per_second: Option<i32>,
    pub trace_url: Option<HttpUrl>,
    pub enforce_rules: Option<bool>,
    pub allow_plain_http: Option<bool>,
    #[schemars(range(min = 1))]
    pub status_writes_per_second: Option<i32>,
    pub route_namespaces: Option<Vec<String>>,
    pub route_schedulers: Option<Vec<String>>,
    pub admin_groups: Option<Vec<SsoGroup>>,
    pub user_groups: Option<Vec<SsoGroup>>,
    pub viewer_groups: Option<Vec<SsoGroup>>,
    pub login_lasts: Option<SettingDuration>,
    pub oidc_issuer: Option<HttpUrl>,
    pub oidc_client_id: Option<String>,
    pub oidc_scopes: Option<Vec<String>>,
    pub oidc_name_claim: Option<String>,
    pub oidc_groups_claim: Option<String>,
    pub oidc_account_claim: Option<String>,
    #[schemars(pattern(r"^[1-9][0-9]*x[-A-Za-z0-9]+(:[1-9][0-9]*)?$"))]
    pub fake_gpus: Option<String>,
    #[schemars(range(min = 1))]
    pub node_pods: Option<i32>,
    pub history: Option<SettingDuration>,
    pub usage_history: Option<SettingDuration>,
    pub change_history: Option<SettingDuration>,
    pub node_silent_after: Option<SettingDuration>,
    pub node_lost_after: Option<SettingDuration>,
    pub bind_deadline: Option<SettingDuration>,
    pub admission_deadline: Option<SettingDuration>,
    pub provisioning_class: Option<ObjectName>,
    pub resume_for_autoscaler: Option<bool>,
    pub gpu_fault_hold: Option<SettingDuration>,
    #[schemars(pattern(r"^( *[0-9]+ *= *(ignore|hold|reset|reboot) *(,|$))+$"))]
    pub xid_actions: Option<String>,
    pub gpu_cap: Option<bool>,
    #[schemars(pattern(r"^[0-9]+(Mi|Gi)$"))]
    pub gpu_context_memory: Option<String>,
    #[schemars(pattern(r"^[0-9]+(Mi|Gi)$"))]
    pub gpu_overrun_margin: Option<String>,
    pub gpu_injection: Option<GpuInjection>,
    pub stop_overruns: Option<bool>,
}

#[derive(JsonSchema)]
#[schemars(rename_all = "lowercase")]
pub enum GpuInjection {
    Cdi,
    Toolkit,
    Mounts,
}

#[derive(JsonSchema)]
#[schemars(rename_all = "lowercase")]
pub enum LogFormat {
    Text,
    Json,
}

#[derive(JsonSchema)]
#[schemars(rename_all = "kebab-case")]
pub enum PackingPolicy {
    // The placement that leaves the most capacity usable by pods like the recent arrivals.
    Room,
    // The node with the least CPU and GPU left.
    BestFit,
    // The node with the most CPU and GPU left.
    Spread,
    // Fragmentation gradient descent (Weng et al., USENIX ATC 2023).
    Fgd,
}

#[derive(JsonSchema)]
pub struct HttpUrl(
    #[schemars(pattern(r"^https?://"))]
    pub String,
);

#[derive(JsonSchema)]
pub struct SsoGroup(#[schemars(pattern(r"^sso:"))] pub String);

#[derive(JsonSchema)]
pub struct SettingDuration(#[schemars(pattern(r"^([0-9]+(\.[0-9]+)? ?[a-z]+ ?)+$"))] pub String);
