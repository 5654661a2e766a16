//! Berth's services, and the Job that migrates the database before an upgrade.

use k8s_openapi::api::apps::v1::{Deployment, DeploymentSpec};
use k8s_openapi::api::batch::v1::{Job, JobSpec};
use k8s_openapi::api::core::v1::{
    Affinity, Container, PodAffinityTerm, PodAntiAffinity, PodSpec, WeightedPodAffinityTerm,
};
use k8s_openapi::api::policy::v1::{PodDisruptionBudget, PodDisruptionBudgetSpec};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use serde_json::{Value, json};

use super::pod::{
    ANY_HOST, GATEWAY_PORT, GATEWAY_TLS_PORT, PodOverrides, PodParts, SETTINGS_DIR,
    UNPRIVILEGED_UID, component_labels, env, env_from_secret, non_empty, port, restricted,
    secret_volume, selector, serving_labels, template,
};
use super::{Renderer, strings};
use crate::names::{AGENT_ACCOUNT, CREDENTIALS_SECRET, WEBHOOK, WORKLOAD_KINDS_FILE};
use crate::spec::SettingsFile;

const SERVICES: [&str; 6] =
    ["gateway", "pod-assignment", "queue-binding", "allocator", "device-registry", "kube-bridge"];
const READERS_OF_KINDS: [&str; 2] = ["pod-assignment", "kube-bridge"];
/// A private GKE cluster's firewall lets the control plane reach pods only on this port and on 443.
const WEBHOOK_PORT: i32 = 10250;

/// Prefers to put a service's replicas on different nodes.
fn anti_affinity(service: &str) -> Affinity {
    let term = PodAffinityTerm {
        topology_key: "kubernetes.io/hostname".into(),
        label_selector: Some(selector(service)),
        ..PodAffinityTerm::default()
    };
    let preferred = vec![WeightedPodAffinityTerm { weight: 100, pod_affinity_term: term }];
    Affinity {
        pod_anti_affinity: Some(PodAntiAffinity {
            preferred_during_scheduling_ignored_during_execution: Some(preferred),
            ..PodAntiAffinity::default()
        }),
        ..Affinity::default()
    }
}

fn add_webhook(parts: &mut PodParts) {
    parts.ports.push(port("webhook", WEBHOOK_PORT));
    parts.env.extend([
        env("BERTH_WEBHOOK_LISTEN", format!("{ANY_HOST}:{WEBHOOK_PORT}")),
        env("BERTH_WEBHOOK_CERT_DIR", "/etc/webhook"),
    ]);
    parts.add_volume(secret_volume("certificate", WEBHOOK), "/etc/webhook");
}

impl Renderer<'_> {
    pub(super) fn deployments(&self) -> Vec<Value> {
        SERVICES.into_iter().map(|service| self.deployment(service)).collect()
    }

    fn deployment(&self, service: &str) -> Value {
        let spec = &self.manager.spec;
        let mut parts = self.store_access();
        match service {
            "gateway" => self.add_gateway(&mut parts),
            "pod-assignment" => add_webhook(&mut parts),
            "queue-binding" => {
                let secret = spec.notices.secret_name.as_deref();
                parts.env.extend(
                    secret.map(|secret| env_from_secret("BERTH_NOTICE_WEBHOOK", secret, "url")),
                );
            }
            _ => {}
        }
        let kinds =
            self.manager.workload_kinds_file().filter(|_| READERS_OF_KINDS.contains(&service));
        if kinds.is_some() {
            let file = format!("{SETTINGS_DIR}/{WORKLOAD_KINDS_FILE}");
            parts.env.push(env("BERTH_WORKLOAD_KINDS_FILE", file));
        }
        let mut pod = PodSpec {
            affinity: Some(anti_affinity(service)),
            ..self.serving_pod(service, SettingsFile::Services, UNPRIVILEGED_UID, parts)
        };
        let name = format!("berth-{service}");
        if ["kube-bridge", "gateway"].contains(&service) {
            pod.service_account_name = Some(name.clone());
            pod.automount_service_account_token = Some(true);
        }
        let config = json!([
            self.manager.settings_file(SettingsFile::Services),
            self.secrets.credentials,
            self.secrets.tls.get("ca.crt"),
            self.secrets.external,
            kinds
        ]);
        let deployment = Deployment {
            metadata: self.workload_metadata(service),
            spec: DeploymentSpec {
                replicas: Some(spec.replicas.unwrap_or(1).try_into().unwrap_or(i32::MAX)),
                selector: selector(service),
                template: template(serving_labels(service), &config, pod),
                ..DeploymentSpec::default()
            },
            status: None,
        };
        let overrides = PodOverrides {
            resources: spec.resources.as_ref(),
            env: &spec.env,
            annotations: Some(&spec.pod_annotations),
            ..self.default_overrides()
        };
        self.workload(&name, deployment, overrides)
    }

    /// The plain port is on the pod's loopback, where only `kubectl port-forward` reaches it.
    fn add_gateway(&self, parts: &mut PodParts) {
        let plain_host = if self.manager.allows_plain_http() { ANY_HOST } else { "127.0.0.1" };
        parts.ports.extend([port("http", GATEWAY_PORT), port("https", GATEWAY_TLS_PORT)]);
        parts.env.extend([
            env("BERTH_LISTEN", format!("{plain_host}:{GATEWAY_PORT}")),
            env("BERTH_TLS_LISTEN", format!("{ANY_HOST}:{GATEWAY_TLS_PORT}")),
            env("BERTH_TLS_CERT_FILE", "/etc/tls/tls.crt"),
            env("BERTH_TLS_KEY_FILE", "/etc/tls/tls.key"),
            env_from_secret("BERTH_ADMIN_TOKEN", CREDENTIALS_SECRET, "admin-token"),
            env_from_secret("BERTH_SECRETS_KEY", CREDENTIALS_SECRET, "secrets-key"),
            env(
                "BERTH_AGENTS_SERVICE_ACCOUNT",
                format!("{}/{AGENT_ACCOUNT}", self.manager.namespace),
            ),
        ]);
        parts.add_volume(secret_volume("tls", self.gateway_tls_secret()), "/etc/tls");
        let Some(secret) = &self.manager.spec.oidc.secret_name else { return };
        for (key, name) in
            [("client-secret", "BERTH_OIDC_CLIENT_SECRET_FILE"), ("ca.crt", "BERTH_OIDC_CA_FILE")]
        {
            if self.secrets.external.get(secret).is_some_and(|data| data.contains_key(key)) {
                parts.env.push(env(name, format!("/etc/oidc/{key}")));
            }
        }
        parts.add_volume(secret_volume("oidc", secret), "/etc/oidc");
    }

    pub(super) fn migration(&self) -> Value {
        let parts = self.store_access();
        let container = Container {
            args: strings(&["migrate"]),
            env: Some(parts.env),
            volume_mounts: non_empty(parts.mounts),
            security_context: Some(restricted(UNPRIVILEGED_UID)),
            ..self.container("migrate", self.image)
        };
        let pod = PodSpec {
            restart_policy: Some("OnFailure".into()),
            ..self.pod(container, parts.volumes)
        };
        let job = Job {
            metadata: self.workload_metadata("migrate"),
            spec: Some(JobSpec {
                backoff_limit: Some(i32::MAX),
                template: template(component_labels("migrate"), &Value::Null, pod),
                ..JobSpec::default()
            }),
            status: None,
        };
        // It gets no annotations: one that adds a sidecar would keep the Job from ending.
        let overrides = PodOverrides { env: &self.manager.spec.env, ..self.default_overrides() };
        self.workload("berth-migrate", job, overrides)
    }

    pub(super) fn disruption_budgets(&self) -> [Value; SERVICES.len()] {
        SERVICES.map(|service| {
            let spec = PodDisruptionBudgetSpec {
                max_unavailable: Some(IntOrString::Int(1)),
                unhealthy_pod_eviction_policy: Some("AlwaysAllow".into()),
                selector: Some(selector(service)),
                min_available: None,
            };
            let budget = PodDisruptionBudget { spec: Some(spec), ..PodDisruptionBudget::default() };
            self.namespaced(&format!("berth-{service}"), budget)
        })
    }
}
