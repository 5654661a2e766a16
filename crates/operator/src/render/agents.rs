//! The DaemonSet of agents.

use berth_model::names::{GPU, TOKEN_AUDIENCE};
use k8s_openapi::api::apps::v1::{
    DaemonSet, DaemonSetSpec, DaemonSetUpdateStrategy, RollingUpdateDaemonSet,
};
use k8s_openapi::api::core::v1::{
    HostPathVolumeSource, PodSpec, ProjectedVolumeSource, SecurityContext,
    ServiceAccountTokenProjection, Toleration, Volume, VolumeMount, VolumeProjection,
};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use serde_json::{Value, json};

use super::pod::{
    GATEWAY_TLS_PORT, PodOverrides, PodParts, ROOT_UID, ca_volume, env, env_from_field, mount,
    selector, serving_labels, template,
};
use super::{NODE_CRITICAL, Renderer};
use crate::names::{AGENT_ACCOUNT, GATEWAY};
use crate::spec::SettingsFile;

const STATE_DIR: &str = "/var/lib/berth-agent";
const HOST_ROOT: &str = "/host";

fn host_volume(name: &str, path: String, kind: &str) -> Volume {
    let source = HostPathVolumeSource { path, type_: Some(kind.into()) };
    Volume { name: name.into(), host_path: Some(source), ..Volume::default() }
}

/// Kubernetes writes the pod's node into this token, and replaces the token before it expires.
fn token_volume() -> Volume {
    let token = ServiceAccountTokenProjection {
        audience: Some(TOKEN_AUDIENCE.into()),
        expiration_seconds: Some(3600),
        path: "token".into(),
        ..ServiceAccountTokenProjection::default()
    };
    let source = VolumeProjection { service_account_token: Some(token), ..Default::default() };
    let projected = ProjectedVolumeSource { sources: Some(vec![source]), ..Default::default() };
    Volume { name: "identity".into(), projected: Some(projected), ..Volume::default() }
}

impl Renderer<'_> {
    /// An agent is privileged, so that it can open the cards whatever the node's container runtime.
    /// It sees the node's processes, to tell whose GPU memory is whose.
    pub(super) fn agents(&self) -> Value {
        let agent = &self.manager.spec.agent;
        let mut pod = PodSpec {
            host_pid: Some(true),
            service_account_name: Some(AGENT_ACCOUNT.into()),
            automount_service_account_token: Some(true),
            priority_class_name: Some(
                agent.priority_class_name.as_deref().unwrap_or(NODE_CRITICAL).into(),
            ),
            runtime_class_name: agent.runtime_class_name.clone(),
            node_selector: (!agent.node_selector.is_empty()).then(|| agent.node_selector.clone()),
            ..self.serving_pod("agent", SettingsFile::Agents, ROOT_UID, self.agent_parts())
        };
        pod.containers[0].security_context = Some(SecurityContext {
            privileged: Some(true),
            run_as_user: Some(ROOT_UID),
            read_only_root_filesystem: Some(true),
            ..SecurityContext::default()
        });
        let config =
            json!([self.manager.settings_file(SettingsFile::Agents), self.secrets.gateway_ca]);
        let update_strategy = DaemonSetUpdateStrategy {
            type_: Some("RollingUpdate".into()),
            rolling_update: Some(RollingUpdateDaemonSet {
                max_unavailable: Some(IntOrString::String("10%".into())),
                max_surge: None,
            }),
        };
        let daemon_set = DaemonSet {
            metadata: self.workload_metadata("agent"),
            spec: DaemonSetSpec {
                selector: selector("agent"),
                update_strategy: Some(update_strategy),
                template: template(serving_labels("agent"), &config, pod),
                ..DaemonSetSpec::default()
            },
            status: None,
        };
        let gpu_toleration = Toleration {
            key: Some(GPU.into()),
            operator: Some("Exists".into()),
            ..Toleration::default()
        };
        // A card needs its agent whichever pods its node is reserved for.
        let any_reservation = json!({"operator": "Exists", "effect": "NoSchedule"});
        let tolerations =
            [&[json!(gpu_toleration), any_reservation], &agent.tolerations[..]].concat();
        let overrides = PodOverrides {
            tolerations: &tolerations,
            resources: agent.resources.as_ref(),
            env: &[],
            annotations: Some(&agent.pod_annotations),
        };
        self.workload("berth-agent", daemon_set, overrides)
    }

    fn agent_parts(&self) -> PodParts {
        let namespace = &self.manager.namespace;
        let kubelet_dir =
            self.manager.spec.agent.kubelet_dir.as_deref().unwrap_or("/var/lib/kubelet");
        // Some systems let no program run from /var/lib, but from the kubelet's folder.
        let cap_dir = format!("{kubelet_dir}/berth-gpu-caps");
        let variables = vec![
            env("BERTH_SERVER", format!("https://{GATEWAY}.{namespace}.svc:{GATEWAY_TLS_PORT}")),
            env("BERTH_CA_FILE", "/etc/authority/ca.crt"),
            env("BERTH_TOKEN_FILE", "/etc/identity/token"),
            env_from_field("BERTH_NODE_NAME", "spec.nodeName"),
            env_from_field("NODE_IP", "status.hostIP"),
            // The agent adds the brackets that an IPv6 address needs.
            env("BERTH_KUBELET_URL", "https://$(NODE_IP):10250"),
            env("BERTH_KUBELET_DIR", "/kubelet"),
            env("BERTH_STATE_DIR", STATE_DIR),
            env("BERTH_HOST_ROOT", HOST_ROOT),
            env("BERTH_GPU_CAP_DIR", &cap_dir),
            // These two make NVIDIA's container runtime mount its management library.
            env("NVIDIA_VISIBLE_DEVICES", "all"),
            env("NVIDIA_DRIVER_CAPABILITIES", "utility"),
        ];
        let mut parts = PodParts { env: variables, ..PodParts::default() };
        parts.add_volume(token_volume(), "/etc/identity");
        parts.add_volume(ca_volume("authority", self.gateway_tls_secret()), "/etc/authority");
        for name in ["device-plugins", "pod-resources"] {
            let volume = host_volume(name, format!("{kubelet_dir}/{name}"), "Directory");
            parts.add_volume(volume, &format!("/kubelet/{name}"));
        }
        parts.add_volume(host_volume("state", STATE_DIR.into(), "DirectoryOrCreate"), STATE_DIR);
        parts.add_volume(host_volume("gpu-caps", cap_dir.clone(), "DirectoryOrCreate"), &cap_dir);

        // The GPU Operator mounts its driver on the node, perhaps after the agent has started.
        parts.volumes.push(host_volume("host", "/".into(), "Directory"));
        parts.mounts.push(VolumeMount {
            read_only: Some(true),
            mount_propagation: Some("HostToContainer".into()),
            ..mount("host", HOST_ROOT)
        });
        let cdi_specs = host_volume("cdi", "/run/cdi".into(), "DirectoryOrCreate");
        parts.add_volume(cdi_specs, &format!("{HOST_ROOT}/run/cdi"));
        parts
    }
}
