//! The pieces that the pods of an install share.

use berth_model::labels::Labels;
use k8s_openapi::api::core::v1::{
    Capabilities, ConfigMapVolumeSource, Container, ContainerPort, EnvVar, EnvVarSource,
    HTTPGetAction, KeyToPath, ObjectFieldSelector, PodSpec, PodTemplateSpec, Probe,
    ResourceRequirements, SeccompProfile, SecretKeySelector, SecretVolumeSource, SecurityContext,
    Volume, VolumeMount,
};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, ObjectMeta};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use serde_json::{Value, json};

use super::{CLUSTER_CRITICAL, Renderer, digest, string_map, strings};
use crate::names::{
    APP_LABEL, COMPONENT_LABEL, CONFIG_DIGEST_ANNOTATION, IMAGE_ANNOTATION, SETTINGS_CONFIG_MAP,
    UNPRIVILEGED_ACCOUNT,
};
use crate::spec::SettingsFile;

pub const GATEWAY_PORT: i32 = 7420;
pub const GATEWAY_TLS_PORT: i32 = 7443;
pub const MONITOR_PORT: i32 = 7421;
/// Takes IPv6 and IPv4. Berth falls back to IPv4 where IPv6 is off.
pub const ANY_HOST: &str = "[::]";
pub const SETTINGS_DIR: &str = "/etc/berth";
/// Marks the pods that serve metrics.
pub const METRICS_LABEL: &str = "berth.dev/metrics";
pub const ROOT_UID: i64 = 0;
pub const UNPRIVILEGED_UID: i64 = 65_532;

/// The variables, ports and volumes of a pod with one container.
#[derive(Default)]
pub struct PodParts {
    pub env: Vec<EnvVar>,
    pub ports: Vec<ContainerPort>,
    pub volumes: Vec<Volume>,
    pub mounts: Vec<VolumeMount>,
}

impl PodParts {
    pub fn add_volume(&mut self, volume: Volume, path: &str) {
        self.mounts.push(mount(&volume.name, path));
        self.volumes.push(volume);
    }
}

/// The fields of a GPUManager that are copied into a pod exactly as written.
#[derive(Default)]
pub struct PodOverrides<'a> {
    pub tolerations: &'a [Value],
    /// Replaces the resources of the pod's container.
    pub resources: Option<&'a Value>,
    pub env: &'a [Value],
    pub annotations: Option<&'a Labels>,
}

pub fn non_empty<T>(items: Vec<T>) -> Option<Vec<T>> {
    (!items.is_empty()).then_some(items)
}

pub fn component_labels(component: &str) -> Labels {
    string_map(&[(APP_LABEL, "berth"), (COMPONENT_LABEL, component)])
}

pub fn selector(component: &str) -> LabelSelector {
    LabelSelector { match_labels: Some(component_labels(component)), match_expressions: None }
}

pub fn env(name: &str, value: impl Into<String>) -> EnvVar {
    EnvVar { name: name.into(), value: Some(value.into()), value_from: None }
}

pub fn env_from_secret(name: &str, secret: &str, key: &str) -> EnvVar {
    let selector = SecretKeySelector { name: secret.into(), key: key.into(), optional: None };
    let source = EnvVarSource { secret_key_ref: Some(selector), ..EnvVarSource::default() };
    EnvVar { name: name.into(), value: None, value_from: Some(source) }
}

pub fn env_from_field(name: &str, path: &str) -> EnvVar {
    let selector = ObjectFieldSelector { api_version: Some("v1".into()), field_path: path.into() };
    let source = EnvVarSource { field_ref: Some(selector), ..EnvVarSource::default() };
    EnvVar { name: name.into(), value: None, value_from: Some(source) }
}

pub fn port(name: &str, container_port: i32) -> ContainerPort {
    ContainerPort { name: Some(name.into()), container_port, ..ContainerPort::default() }
}

pub fn mount(volume: &str, path: &str) -> VolumeMount {
    VolumeMount { name: volume.into(), mount_path: path.into(), ..VolumeMount::default() }
}

pub fn secret_volume(name: &str, secret: &str) -> Volume {
    let source = SecretVolumeSource { secret_name: Some(secret.into()), ..Default::default() };
    Volume { name: name.into(), secret: Some(source), ..Volume::default() }
}

/// A volume with only one key of a Secret, at `path`.
pub fn secret_key_volume(name: &str, secret: &str, key: &str, path: &str) -> Volume {
    let source = SecretVolumeSource {
        secret_name: Some(secret.into()),
        items: Some(vec![KeyToPath { key: key.into(), path: path.into(), ..KeyToPath::default() }]),
        ..SecretVolumeSource::default()
    };
    Volume { name: name.into(), secret: Some(source), ..Volume::default() }
}

/// A volume with a Secret's authority, and not its private key.
pub fn ca_volume(name: &str, secret: &str) -> Volume {
    secret_key_volume(name, secret, "ca.crt", "ca.crt")
}

pub fn requests(cpu: &str, memory: &str) -> ResourceRequirements {
    let amounts =
        [("cpu".into(), Quantity(cpu.into())), ("memory".into(), Quantity(memory.into()))];
    ResourceRequirements { requests: Some(amounts.into()), ..ResourceRequirements::default() }
}

/// Runs a container as `uid`, with no capabilities and a read-only root.
pub fn restricted(uid: i64) -> SecurityContext {
    SecurityContext {
        run_as_user: Some(uid),
        run_as_group: Some(uid),
        run_as_non_root: Some(uid != ROOT_UID),
        allow_privilege_escalation: Some(false),
        read_only_root_filesystem: Some(true),
        capabilities: Some(Capabilities { drop: strings(&["ALL"]), add: None }),
        seccomp_profile: Some(SeccompProfile {
            type_: "RuntimeDefault".into(),
            localhost_profile: None,
        }),
        ..SecurityContext::default()
    }
}

fn monitor_probe(path: &str, period_seconds: i32, failure_threshold: i32) -> Probe {
    Probe {
        http_get: Some(HTTPGetAction {
            path: Some(path.into()),
            port: IntOrString::String("metrics".into()),
            ..HTTPGetAction::default()
        }),
        period_seconds: Some(period_seconds),
        timeout_seconds: Some(5),
        failure_threshold: Some(failure_threshold),
        ..Probe::default()
    }
}

/// `config` is whatever the pods read at startup, and so must restart for.
pub fn template(labels: Labels, config: &Value, pod: PodSpec) -> PodTemplateSpec {
    let metadata = ObjectMeta {
        labels: Some(labels),
        annotations: Some(string_map(&[(CONFIG_DIGEST_ANNOTATION, &digest(config))])),
        ..ObjectMeta::default()
    };
    PodTemplateSpec { metadata: Some(metadata), spec: Some(pod) }
}

/// The labels of a pod that runs `berth serve`.
pub fn serving_labels(component: &str) -> Labels {
    let mut labels = component_labels(component);
    labels.insert(METRICS_LABEL.into(), "true".into());
    labels
}

impl Renderer<'_> {
    pub(super) fn container(&self, name: &str, image: &str) -> Container {
        Container {
            name: name.into(),
            image: Some(image.into()),
            image_pull_policy: self.manager.spec.image_pull_policy.clone(),
            ..Container::default()
        }
    }

    pub(super) fn pod(&self, container: Container, volumes: Vec<Volume>) -> PodSpec {
        let node_selector = &self.manager.spec.node_selector;
        let priority_class = self.manager.spec.priority_class_name.as_deref();
        PodSpec {
            containers: vec![container],
            volumes: non_empty(volumes),
            priority_class_name: Some(priority_class.unwrap_or(CLUSTER_CRITICAL).into()),
            service_account_name: Some(UNPRIVILEGED_ACCOUNT.into()),
            automount_service_account_token: Some(false),
            // The variables of service links would look like `BERTH_*` settings.
            enable_service_links: Some(false),
            node_selector: (!node_selector.is_empty()).then(|| node_selector.clone()),
            ..PodSpec::default()
        }
    }

    /// A pod that runs `berth serve SERVICE`.
    pub(super) fn serving_pod(
        &self,
        service: &str,
        file: SettingsFile,
        uid: i64,
        mut parts: PodParts,
    ) -> PodSpec {
        parts.env.extend([
            env("BERTH_CONFIG", format!("{SETTINGS_DIR}/{}", file.name())),
            env("BERTH_MONITOR_LISTEN", format!("{ANY_HOST}:{MONITOR_PORT}")),
            env_from_field("BERTH_INSTANCE", "metadata.name"),
        ]);
        parts.ports.push(port("metrics", MONITOR_PORT));
        let settings =
            ConfigMapVolumeSource { name: SETTINGS_CONFIG_MAP.into(), ..Default::default() };
        let volume =
            Volume { name: "settings".into(), config_map: Some(settings), ..Volume::default() };
        parts.add_volume(volume, SETTINGS_DIR);
        let container = Container {
            args: strings(&["serve", service]),
            env: Some(parts.env),
            ports: Some(parts.ports),
            resources: Some(requests("20m", "64Mi")),
            readiness_probe: Some(monitor_probe("/readyz", 3, 3)),
            liveness_probe: Some(monitor_probe("/healthz", 10, 6)),
            security_context: Some(restricted(uid)),
            volume_mounts: Some(parts.mounts),
            ..self.container(service, self.image)
        };
        self.pod(container, parts.volumes)
    }

    /// The metadata of a workload that runs Berth's image.
    pub(super) fn workload_metadata(&self, component: &str) -> ObjectMeta {
        ObjectMeta {
            labels: Some(component_labels(component)),
            annotations: Some(string_map(&[(IMAGE_ANNOTATION, self.image)])),
            ..ObjectMeta::default()
        }
    }

    pub(super) fn default_overrides(&self) -> PodOverrides<'_> {
        PodOverrides { tolerations: &self.manager.spec.tolerations, ..PodOverrides::default() }
    }

    /// Like `namespaced`, for an object with a pod template.
    pub(super) fn workload(
        &self,
        name: &str,
        workload: impl serde::Serialize,
        overrides: PodOverrides,
    ) -> Value {
        let mut object = json!(workload);
        object["metadata"]["namespace"] = self.manager.namespace.as_str().into();
        let template = &mut object["spec"]["template"];
        for (key, value) in overrides.annotations.into_iter().flatten() {
            if key != CONFIG_DIGEST_ANNOTATION {
                template["metadata"]["annotations"][key] = value.as_str().into();
            }
        }
        let pod = &mut template["spec"];
        if let Some(variables) = pod["containers"][0]["env"].as_array_mut() {
            variables.extend_from_slice(overrides.env);
        }
        pod["imagePullSecrets"] = json!(non_empty(self.manager.spec.image_pull_secrets.clone()));
        pod["tolerations"] = json!(non_empty(overrides.tolerations.to_vec()));
        if let Some(resources) = overrides.resources {
            pod["containers"][0]["resources"] = resources.clone();
        }
        self.finish(name, object)
    }
}
