//! Berth's own pods: the services, the agents, and the Job that migrates before an upgrade.

use serde_json::{Value, json};

use super::{
    CREDENTIALS, IMAGE, Renderer, SETTINGS, TLS, WEBHOOK, access, authority_volume, from_secret,
    selector, variable,
};

const SERVICES: [&str; 6] =
    ["gateway", "pod-assignment", "queue-binding", "allocator", "device-registry", "kube-bridge"];
pub const GATEWAY: &str = "berth-gateway";
const GATEWAY_PORT: u16 = 7420;
const GATEWAY_TLS_PORT: u16 = 7443;
const MONITOR_PORT: u16 = 7421;
const WEBHOOK_PORT: u16 = 7443;
const HAS_METRICS: &str = "berth.dev/metrics";
const STATE_DIR: &str = "/var/lib/berth-agent";
const USER: u32 = 65_532;

pub fn confined(is_unprivileged: bool) -> Value {
    let user = if is_unprivileged { USER } else { 0 };
    json!({
        "runAsUser": user,
        "runAsGroup": user,
        "runAsNonRoot": is_unprivileged,
        "allowPrivilegeEscalation": false,
        "readOnlyRootFilesystem": true,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    })
}

fn from_field(name: &str, path: &str) -> Value {
    json!({"name": name, "valueFrom": {"fieldRef": {"apiVersion": "v1", "fieldPath": path}}})
}

/// What one kind of pod has beyond the usual.
#[derive(Default)]
pub struct Extras {
    pub env: Vec<Value>,
    ports: Vec<Value>,
    /// Each with where it is mounted.
    pub volumes: Vec<(Value, String)>,
}

impl Extras {
    /// (the container's mounts, the pod's volumes)
    fn mounts_and_volumes(&self) -> (Vec<Value>, Vec<Value>) {
        let mounted = |(volume, path): &(Value, String)| {
            (json!({"name": volume["name"], "mountPath": path}), volume.clone())
        };
        self.volumes.iter().map(mounted).unzip()
    }
}

impl Renderer<'_> {
    fn serving_pod(&self, service: &str, mut extras: Extras, resources: &Option<Value>) -> Value {
        let is_agent = service == "agent";
        extras.env.extend([
            variable(
                "BERTH_CONFIG",
                format!("/etc/berth/{}.toml", if is_agent { "agents" } else { "services" }),
            ),
            variable("BERTH_MONITOR_LISTEN", format!("0.0.0.0:{MONITOR_PORT}")),
            from_field("BERTH_INSTANCE", "metadata.name"),
        ]);
        extras.ports.push(json!({"name": "metrics", "containerPort": MONITOR_PORT}));
        extras.volumes.push((
            json!({"name": "settings", "configMap": {"name": SETTINGS}}),
            "/etc/berth".into(),
        ));
        let probe = |path, period, failures| json!({"httpGet": {"path": path, "port": "metrics"}, "periodSeconds": period, "timeoutSeconds": 5, "failureThreshold": failures});
        let (mounts, volumes) = extras.mounts_and_volumes();
        let container = json!({
            "name": service,
            "image": self.image,
            "imagePullPolicy": self.manager.spec.image_pull_policy,
            "args": ["serve", service],
            "env": extras.env,
            "ports": extras.ports,
            "resources": resources.clone().unwrap_or(json!({"requests": {"cpu": "20m", "memory": "64Mi"}})),
            "readinessProbe": probe("/readyz", 3, 3),
            "livenessProbe": probe("/healthz", 10, 6),
            "securityContext": confined(!is_agent),
            "volumeMounts": mounts,
        });
        json!({"metadata": {"labels": {HAS_METRICS: "true"}}, "spec": {"containers": [container], "volumes": volumes}})
    }

    fn workload(&self, api_version: &str, kind: &str, component: &str, spec: Value) -> Value {
        let fields = json!({"metadata": {"labels": selector(component), "annotations": {IMAGE: self.image}}, "spec": spec});
        self.object(api_version, kind, &format!("berth-{component}"), fields)
    }

    pub(super) fn services(&self) -> Vec<Value> {
        let (spec, secrets) = (&self.manager.spec, self.secrets);
        let deployment = |service: &str| {
            let mut extras = self.store_access();
            if service == "gateway" {
                self.add_gateway(&mut extras);
            } else if service == "pod-assignment" {
                extras.ports.push(json!({"name": "webhook", "containerPort": WEBHOOK_PORT}));
                extras.env.extend([
                    variable("BERTH_WEBHOOK_LISTEN", format!("0.0.0.0:{WEBHOOK_PORT}")),
                    variable("BERTH_WEBHOOK_CERT_DIR", "/etc/webhook"),
                ]);
                extras.volumes.push((
                    json!({"name": "certificate", "secret": {"secretName": WEBHOOK}}),
                    "/etc/webhook".into(),
                ));
            }
            let mut pod = self.serving_pod(service, extras, &spec.resources);
            if ["kube-bridge", "gateway"].contains(&service) {
                pod["spec"]["serviceAccountName"] = format!("berth-{service}").into();
                pod["spec"]["automountServiceAccountToken"] = true.into();
            }
            let apart = json!({"weight": 100, "podAffinityTerm": {"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": selector(service)}}});
            pod["spec"]["affinity"] = json!({"podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [apart]}});
            pod["spec"]["priorityClassName"] = "system-cluster-critical".into();
            let reads = json!([
                self.manager.settings_file(false),
                secrets.credentials,
                secrets.tls.get("ca.crt"),
                secrets.outside
            ]);
            let spec = json!({"replicas": spec.replicas.unwrap_or(1), "selector": {"matchLabels": selector(service)}, "template": self.template(service, &reads, pod)});
            self.workload("apps/v1", "Deployment", service, spec)
        };
        SERVICES.into_iter().map(deployment).collect()
    }

    /// Its plain port is on the pod's loopback, where only `kubectl port-forward` reaches it.
    fn add_gateway(&self, extras: &mut Extras) {
        let plain_host = if self.manager.allows_plain_http() { "0.0.0.0" } else { "127.0.0.1" };
        extras.ports.extend([
            json!({"name": "http", "containerPort": GATEWAY_PORT}),
            json!({"name": "https", "containerPort": GATEWAY_TLS_PORT}),
        ]);
        extras.env.extend([
            variable("BERTH_LISTEN", format!("{plain_host}:{GATEWAY_PORT}")),
            variable("BERTH_TLS_LISTEN", format!("0.0.0.0:{GATEWAY_TLS_PORT}")),
            variable("BERTH_TLS_CERT_FILE", "/etc/tls/tls.crt"),
            variable("BERTH_TLS_KEY_FILE", "/etc/tls/tls.key"),
            from_secret("BERTH_ADMIN_TOKEN", CREDENTIALS, "admin-token"),
            variable(
                "BERTH_AGENTS_SERVICE_ACCOUNT",
                format!("{}/{}", self.manager.namespace, access::AGENT),
            ),
        ]);
        extras
            .volumes
            .push((json!({"name": "tls", "secret": {"secretName": TLS}}), "/etc/tls".into()));
        let Some(secret) = &self.manager.spec.oidc.secret_name else { return };
        for (key, name) in
            [("client-secret", "BERTH_OIDC_CLIENT_SECRET_FILE"), ("ca.crt", "BERTH_OIDC_CA_FILE")]
        {
            if self.secrets.outside.get(secret).is_some_and(|data| data.contains_key(key)) {
                extras.env.push(variable(name, format!("/etc/oidc/{key}")));
            }
        }
        let volume = json!({"name": "oidc", "secret": {"secretName": secret}});
        extras.volumes.push((volume, "/etc/oidc".into()));
    }

    /// It runs as root, who owns the kubelet's sockets, but has no capability.
    pub(super) fn agents(&self) -> Value {
        let agent = &self.manager.spec.agent;
        let kubelet = agent.kubelet_dir.as_deref().unwrap_or("/var/lib/kubelet");
        let host = |name: &str, path: String, kind: &str, at: &str| {
            (json!({"name": name, "hostPath": {"path": path, "type": kind}}), at.to_owned())
        };
        let env = vec![
            variable(
                "BERTH_SERVER",
                format!("https://{GATEWAY}.{}.svc:{GATEWAY_TLS_PORT}", self.manager.namespace),
            ),
            variable("BERTH_CA_FILE", "/etc/authority/ca.crt"),
            variable("BERTH_TOKEN_FILE", "/etc/identity/token"),
            from_field("BERTH_NODE_NAME", "spec.nodeName"),
            from_field("NODE_IP", "status.hostIP"),
            variable("BERTH_KUBELET_URL", "https://$(NODE_IP):10250"),
            variable("BERTH_KUBELET_DIR", "/kubelet"),
            variable("BERTH_STATE_DIR", STATE_DIR),
            // NVIDIA's runtime then mounts its management library.
            variable("NVIDIA_VISIBLE_DEVICES", "all"),
            variable("NVIDIA_DRIVER_CAPABILITIES", "utility"),
        ];
        // Kubernetes writes the pod's node into this token, and replaces it before it expires.
        let token = json!({"serviceAccountToken": {"audience": berth_model::names::TOKEN_AUDIENCE, "expirationSeconds": 3600, "path": "token"}});
        let volumes = vec![
            (
                json!({"name": "identity", "projected": {"sources": [token]}}),
                "/etc/identity".into(),
            ),
            (authority_volume("authority", TLS), "/etc/authority".into()),
            host(
                "device-plugins",
                format!("{kubelet}/device-plugins"),
                "Directory",
                "/kubelet/device-plugins",
            ),
            host(
                "pod-resources",
                format!("{kubelet}/pod-resources"),
                "Directory",
                "/kubelet/pod-resources",
            ),
            host("state", STATE_DIR.into(), "DirectoryOrCreate", STATE_DIR),
        ];
        let mut pod =
            self.serving_pod("agent", Extras { env, volumes, ports: Vec::new() }, &agent.resources);
        let tolerations = [
            &[json!({"key": berth_model::names::GPU, "operator": "Exists"})],
            &agent.tolerations[..],
        ]
        .concat();
        let own = json!({"serviceAccountName": access::AGENT, "automountServiceAccountToken": true, "priorityClassName": "system-node-critical", "tolerations": tolerations, "runtimeClassName": agent.runtime_class_name});
        json_patch::merge(&mut pod["spec"], &own);
        let reads = json!([self.manager.settings_file(true), self.secrets.tls.get("ca.crt")]);
        let mut template = self.template("agent", &reads, pod);
        template["spec"]["nodeSelector"] =
            json!(Some(&agent.node_selector).filter(|own| !own.is_empty()));
        let rolling = json!({"type": "RollingUpdate", "rollingUpdate": {"maxUnavailable": "10%"}});
        self.workload("apps/v1", "DaemonSet", "agent", json!({"selector": {"matchLabels": selector("agent")}, "updateStrategy": rolling, "template": template}))
    }

    pub(super) fn migration(&self) -> Value {
        let extras = self.store_access();
        let (mounts, volumes) = extras.mounts_and_volumes();
        let container = json!({
            "name": "migrate",
            "image": self.image,
            "imagePullPolicy": self.manager.spec.image_pull_policy,
            "args": ["migrate"],
            "env": extras.env,
            "volumeMounts": Some(mounts).filter(|all| !all.is_empty()),
            "securityContext": confined(true),
        });
        let template = self.template(
            "migrate",
            &Value::Null,
            json!({"spec": {"containers": [container], "volumes": Some(volumes).filter(|all| !all.is_empty()), "restartPolicy": "OnFailure"}}),
        );
        self.workload(
            "batch/v1",
            "Job",
            "migrate",
            json!({"backoffLimit": i32::MAX, "template": template}),
        )
    }

    /// Services and disruption budgets.
    pub(super) fn endpoints(&self) -> Vec<Value> {
        let metrics = json!({
            "metadata": {"annotations": {"prometheus.io/scrape": "true", "prometheus.io/port": MONITOR_PORT.to_string()}},
            "spec": {
                "clusterIP": "None",
                "publishNotReadyAddresses": true,
                "selector": {"app.kubernetes.io/name": "berth", HAS_METRICS: "true"},
                "ports": [{"name": "metrics", "port": MONITOR_PORT, "targetPort": "metrics"}],
            },
        });
        let services = [
            self.service(
                GATEWAY,
                "gateway",
                &[("http", GATEWAY_PORT), ("https", GATEWAY_TLS_PORT)],
            ),
            self.service(WEBHOOK, "pod-assignment", &[("webhook", 443)]),
            self.object("v1", "Service", "berth-metrics", metrics),
        ];
        let budget = |service: &str| {
            let spec = json!({"maxUnavailable": 1, "unhealthyPodEvictionPolicy": "AlwaysAllow", "selector": {"matchLabels": selector(service)}});
            self.object(
                "policy/v1",
                "PodDisruptionBudget",
                &format!("berth-{service}"),
                json!({"spec": spec}),
            )
        };
        services.into_iter().chain(SERVICES.map(budget)).collect()
    }
}
