//! The names of an install's objects, and the keys of their labels and annotations.

/// The field manager, and the value of [`MANAGED_BY_LABEL`].
pub const OPERATOR: &str = "berth-operator";

pub const APP_LABEL: &str = "app.kubernetes.io/name";
pub const COMPONENT_LABEL: &str = "app.kubernetes.io/component";
pub const MANAGED_BY_LABEL: &str = "app.kubernetes.io/managed-by";

/// The name of the GPUManager that an object belongs to.
pub const OWNER_ANNOTATION: &str = "berth.dev/gpu-manager";
/// The image that the operator last gave a workload, even if someone has edited the workload since.
pub const IMAGE_ANNOTATION: &str = "berth.dev/image";
/// A digest of the applied object, so that a field which is no longer wanted shows as a difference.
pub const DIGEST_ANNOTATION: &str = "berth.dev/applied";
/// A digest of the settings and secrets that a pod reads at startup, so that a change restarts it.
pub const CONFIG_DIGEST_ANNOTATION: &str = "berth.dev/reads";

pub const GATEWAY: &str = "berth-gateway";
pub const POSTGRES: &str = "berth-postgres";
pub const NATS: &str = "berth-nats";
/// Names both the webhook's Service and the Secret with its certificate.
pub const WEBHOOK: &str = "berth-webhook";
pub const CREDENTIALS_SECRET: &str = "berth-credentials";
pub const TLS_SECRET: &str = "berth-tls";
pub const SETTINGS_CONFIG_MAP: &str = "berth-settings";
/// A key of [`SETTINGS_CONFIG_MAP`].
pub const WORKLOAD_KINDS_FILE: &str = "workload-kinds.yaml";

/// The service account of the pods that need no rights.
pub const UNPRIVILEGED_ACCOUNT: &str = "berth";
pub const BRIDGE_ACCOUNT: &str = "berth-kube-bridge";
pub const AGENT_ACCOUNT: &str = "berth-agent";
