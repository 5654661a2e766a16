//! The GPUManager CRD, as the operator reads and writes it.
//!
//! The API server enforces the types in `schema`. The fields that the operator copies into pods
//! stay JSON, so that they are passed on exactly as written.

mod schema;

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

pub use super::common::Condition;
use super::common::{Labels, Toleration};

/// An empty one is a trial install, with a Postgres and a NATS of its own.
#[derive(CustomResource, Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[kube(group = "berth.dev", version = "v1alpha1", kind = "GPUManager", root = "GpuManager")]
#[kube(plural = "gpumanagers", shortname = "gm", category = "berth")]
#[kube(status = "Status")]
#[kube(doc = "Installs Berth in one cluster.")]
#[kube(printcolumn(name = "Cluster", type_ = "string", json_path = ".spec.clusterName"))]
#[kube(printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"))]
#[kube(printcolumn(name = "Version", type_ = "string", json_path = ".status.version"))]
#[kube(printcolumn(name = "Reason", type_ = "string", json_path = ".status.reason"))]
#[kube(printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"))]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
#[schemars(!default, !deny_unknown_fields)]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "has(self.clusterName) == has(oldSelf.clusterName) && (!has(self.clusterName) || self.clusterName == oldSelf.clusterName)",
    "message": "clusterName cannot change",
}]))]
pub struct Spec {
    /// A Secret in the operator's namespace, with the key kubeconfig. Without it, this cluster.
    #[schemars(with = "Option<schema::ObjectName>")]
    pub cluster_name: Option<String>,
    /// The image's tag. Without it the operator's own.
    #[schemars(pattern(r"^[A-Za-z0-9_][-A-Za-z0-9_.]{0,127}$"))]
    pub version: Option<String>,
    /// Without it the operator's own.
    #[schemars(with = "Option<schema::Image>")]
    pub image: Option<String>,
    #[schemars(with = "Option<schema::ImagePullPolicy>")]
    pub image_pull_policy: Option<String>,
    #[schemars(with = "Option<Vec<schema::SecretReference>>")]
    pub image_pull_secrets: Vec<Value>,
    /// Of each service; 1 if absent.
    #[schemars(with = "Option<i64>", range(min = 1, max = 16))]
    pub replicas: Option<u32>,
    #[schemars(with = "Option<Labels>")]
    pub node_selector: Labels,
    #[schemars(with = "Option<Vec<Toleration>>")]
    pub tolerations: Vec<Value>,
    /// Of each service.
    #[schemars(with = "Option<schema::Resources>")]
    pub resources: Option<Value>,
    /// Of each service, such as OTEL_EXPORTER_OTLP_ENDPOINT or HTTPS_PROXY.
    #[schemars(with = "Option<Vec<schema::Variable>>")]
    pub env: Vec<Value>,
    /// Of each service.
    #[schemars(with = "Option<Labels>")]
    pub pod_annotations: Labels,
    /// Of the services, Postgres and NATS; system-cluster-critical if absent.
    #[schemars(with = "Option<schema::ObjectName>")]
    pub priority_class_name: Option<String>,
    /// Further kinds of workload. kube-bridge is granted the rights that they need.
    #[schemars(with = "Option<Vec<schema::OpenObject>>")]
    pub workload_kinds: Vec<Value>,
    #[schemars(with = "Option<AgentSpec>")]
    pub agent: AgentSpec,
    #[schemars(with = "Option<PostgresSpec>")]
    pub postgres: PostgresSpec,
    #[schemars(with = "Option<NatsSpec>")]
    pub nats: NatsSpec,
    #[schemars(with = "Option<OidcSpec>")]
    pub oidc: OidcSpec,
    #[schemars(with = "Option<NoticesSpec>")]
    pub notices: NoticesSpec,
    #[schemars(with = "Option<TlsSpec>")]
    pub tls: TlsSpec,
    /// As `berth config` names them.
    #[schemars(with = "Option<schema::Settings>")]
    pub settings: Map<String, Value>,
    /// What becomes of its own Postgres's volume on removal; Keep if absent.
    #[schemars(with = "Option<DataPolicy>")]
    pub data_policy: DataPolicy,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
#[schemars(!default, !deny_unknown_fields)]
pub struct AgentSpec {
    #[schemars(with = "Option<Labels>")]
    pub node_selector: Labels,
    #[schemars(with = "Option<Vec<Toleration>>")]
    pub tolerations: Vec<Value>,
    #[schemars(with = "Option<schema::Resources>")]
    pub resources: Option<Value>,
    #[schemars(with = "Option<Labels>")]
    pub pod_annotations: Labels,
    /// system-node-critical if absent.
    #[schemars(with = "Option<schema::ObjectName>")]
    pub priority_class_name: Option<String>,
    /// Needed only where the agent cannot find NVIDIA's driver on the node by itself.
    #[schemars(with = "Option<schema::ObjectName>")]
    pub runtime_class_name: Option<String>,
    /// /var/lib/kubelet if absent.
    #[schemars(pattern(r"^(/[^/]+)+$"))]
    pub kubelet_dir: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
#[schemars(!default, !deny_unknown_fields)]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "!has(self.secretName) || !(has(self.image) || has(self.storage) || has(self.storageClassName))",
    "message": "with secretName the operator runs no Postgres, so the other fields do not apply",
}]))]
pub struct PostgresSpec {
    /// A Secret whose key url names an outside Postgres.
    #[schemars(with = "Option<schema::ObjectName>")]
    pub secret_name: Option<String>,
    #[schemars(with = "Option<schema::Image>")]
    pub image: Option<String>,
    /// 10Gi if absent.
    #[schemars(pattern(r"^[1-9][0-9]*[MGT]i?$"))]
    pub storage: Option<String>,
    pub storage_class_name: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
#[schemars(!default, !deny_unknown_fields)]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "!(has(self.secretName) && has(self.image))",
    "message": "with secretName the operator runs no NATS, so image does not apply",
}]))]
pub struct NatsSpec {
    /// A Secret whose key url names an outside NATS.
    #[schemars(with = "Option<schema::ObjectName>")]
    pub secret_name: Option<String>,
    #[schemars(with = "Option<schema::Image>")]
    pub image: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
#[schemars(!default, !deny_unknown_fields)]
pub struct NoticesSpec {
    /// A Secret with the key url: the webhook that is told when work starts, ends, is evicted or idles.
    #[schemars(with = "Option<schema::ObjectName>")]
    pub secret_name: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
#[schemars(!default, !deny_unknown_fields)]
pub struct OidcSpec {
    /// A Secret with the key client-secret, ca.crt or both, for the provider of oidc_issuer.
    #[schemars(with = "Option<schema::ObjectName>")]
    pub secret_name: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
#[schemars(!default, !deny_unknown_fields)]
pub struct TlsSpec {
    /// A Secret with the gateway's tls.crt, tls.key and ca.crt. Agents call the gateway as berth-gateway.NAMESPACE.svc.
    #[schemars(with = "Option<schema::ObjectName>")]
    pub secret_name: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum DataPolicy {
    #[default]
    Keep,
    Delete,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    pub phase: Option<String>,
    pub reason: Option<String>,
    pub retry_count: Option<i64>,
    pub observed_generation: Option<i64>,
    /// The one that was last ready.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub version: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image: Option<String>,
    pub conditions: Option<Vec<Condition>>,
}
