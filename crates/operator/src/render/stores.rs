//! The Postgres and NATS that the operator runs when a GPUManager names no external ones.

use k8s_openapi::api::apps::v1::{
    Deployment, DeploymentSpec, DeploymentStrategy, StatefulSet, StatefulSetSpec,
};
use k8s_openapi::api::core::v1::{
    Container, EmptyDirVolumeSource, ExecAction, PersistentVolumeClaim, PersistentVolumeClaimSpec,
    PersistentVolumeClaimVolumeSource, PodSpec, Probe, TCPSocketAction, Volume, VolumeMount,
    VolumeResourceRequirements,
};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use serde_json::{Value, json};

use super::pod::{
    PodParts, UNPRIVILEGED_UID, ca_volume, component_labels, env, env_from_secret, mount, port,
    requests, restricted, secret_key_volume, secret_volume, selector, template,
};
use super::{DesiredObject, Renderer, Stage, strings};
use crate::names::{CREDENTIALS_SECRET, NATS, POSTGRES, TLS_SECRET};

const POSTGRES_IMAGE: &str = "postgres:17-bookworm";
const NATS_IMAGE: &str = "nats:2.11-alpine";
/// The data may be older than the Secret, so the password is set anew at each start.
const SET_PASSWORD: &str = r#"pg_isready -q -h 127.0.0.1 && echo "ALTER ROLE berth PASSWORD :'password'" | psql -q -U berth -v ON_ERROR_STOP=1 -v "password=$(cat $POSTGRES_PASSWORD_FILE)""#;
/// The password goes in a file, since anyone on the node can read a process's arguments.
const START_NATS: &str = r#"echo "authorization {user: berth, password: \"$NATS_PASSWORD\"}, tls {cert_file: /tls/tls.crt, key_file: /tls/tls.key}" >/tmp/nats.conf && exec nats-server -c /tmp/nats.conf"#;

/// How services reach Postgres or NATS.
struct StoreAccess<'a> {
    name: &'a str,
    /// The Secret of an external store. Its `ca.crt`, if any, is the store's authority.
    external_secret: Option<&'a str>,
    /// The URL of the store that the operator runs.
    managed_url: String,
    url_variable: &'a str,
    ca_variable: &'a str,
}

fn read_only_mount(volume: &str, path: &str) -> VolumeMount {
    VolumeMount { read_only: Some(true), ..mount(volume, path) }
}

fn memory_volume(name: &str) -> Volume {
    let source = EmptyDirVolumeSource { medium: Some("Memory".into()), ..Default::default() };
    Volume { name: name.into(), empty_dir: Some(source), ..Volume::default() }
}

fn exec_probe(command: &[&str]) -> Probe {
    Probe {
        exec: Some(ExecAction { command: strings(command) }),
        timeout_seconds: Some(10),
        ..Probe::default()
    }
}

impl Renderer<'_> {
    /// The variables and volumes by which a service reaches both stores.
    pub(super) fn store_access(&self) -> PodParts {
        let spec = &self.manager.spec;
        let namespace = &self.manager.namespace;
        let postgres = StoreAccess {
            name: "postgres",
            external_secret: spec.postgres.secret_name.as_deref(),
            managed_url: format!(
                "postgres://berth:$(POSTGRES_PASSWORD)@{POSTGRES}.{namespace}.svc:5432/berth?sslmode=verify-full"
            ),
            url_variable: "BERTH_DATABASE_URL",
            ca_variable: "PGSSLROOTCERT",
        };
        let nats = StoreAccess {
            name: "nats",
            external_secret: spec.nats.secret_name.as_deref(),
            managed_url: format!("tls://berth:$(NATS_PASSWORD)@{NATS}.{namespace}.svc:4222"),
            url_variable: "BERTH_NATS_URL",
            ca_variable: "BERTH_NATS_CA_FILE",
        };
        let mut parts = PodParts::default();
        for store in [postgres, nats] {
            if let Some(secret) = store.external_secret {
                parts.env.push(env_from_secret(store.url_variable, secret, "url"));
            } else {
                let variable = format!("{}_PASSWORD", store.name.to_uppercase());
                let key = format!("{}-password", store.name);
                parts.env.push(env_from_secret(&variable, CREDENTIALS_SECRET, &key));
                parts.env.push(env(store.url_variable, store.managed_url));
            }
            let has_ca = |secret: &str| {
                self.secrets.external.get(secret).is_some_and(|data| data.contains_key("ca.crt"))
            };
            if store.external_secret.is_none_or(has_ca) {
                let name = format!("{}-authority", store.name);
                parts.env.push(env(store.ca_variable, format!("/etc/{name}/ca.crt")));
                let volume = ca_volume(&name, store.external_secret.unwrap_or(TLS_SECRET));
                parts.add_volume(volume, &format!("/etc/{name}"));
            }
        }
        parts
    }

    pub(super) fn stores(&self) -> Vec<DesiredObject> {
        let runs_postgres = self.manager.spec.postgres.secret_name.is_none();
        let runs_nats = self.manager.spec.nats.secret_name.is_none();
        let base = |object, is_wanted| DesiredObject { object, stage: Stage::Base, is_wanted };
        vec![
            base(self.postgres_volume_claim(), runs_postgres),
            base(self.service(POSTGRES, "postgres", &[("postgres", 5432)]), runs_postgres),
            base(self.postgres(), runs_postgres),
            base(self.service(NATS, "nats", &[("nats", 4222)]), runs_nats),
            base(self.nats(), runs_nats),
        ]
    }

    fn postgres_volume_claim(&self) -> Value {
        let postgres = &self.manager.spec.postgres;
        let storage = Quantity(postgres.storage.as_deref().unwrap_or("10Gi").into());
        let spec = PersistentVolumeClaimSpec {
            access_modes: strings(&["ReadWriteOnce"]),
            storage_class_name: postgres.storage_class_name.clone(),
            resources: Some(VolumeResourceRequirements {
                requests: Some([("storage".into(), storage)].into()),
                limits: None,
            }),
            ..PersistentVolumeClaimSpec::default()
        };
        self.namespaced(POSTGRES, PersistentVolumeClaim { spec: Some(spec), ..Default::default() })
    }

    fn postgres(&self) -> Value {
        let config = json!([
            self.secrets.credentials.get("postgres-password"),
            self.secrets.tls.get("tls.crt")
        ]);
        let spec = StatefulSetSpec {
            replicas: Some(1),
            service_name: Some(POSTGRES.into()),
            // With the ordered policy, a pod that never became ready would never be replaced.
            pod_management_policy: Some("Parallel".into()),
            selector: selector("postgres"),
            template: template(component_labels("postgres"), &config, self.postgres_pod()),
            ..StatefulSetSpec::default()
        };
        self.workload(
            POSTGRES,
            StatefulSet { spec, ..Default::default() },
            self.default_overrides(),
        )
    }

    fn postgres_pod(&self) -> PodSpec {
        let spec = &self.manager.spec;
        let max_connections = format!("max_connections={}", 100 + 70 * spec.replicas.unwrap_or(1));
        let image = spec.postgres.image.as_deref().unwrap_or(POSTGRES_IMAGE);
        // Postgres reads a key only from a file that its user owns, and a Secret's files are root's.
        let copy_key = Container {
            command: strings(&[
                "install",
                "-o",
                "postgres",
                "-m",
                "600",
                "/secret/tls.crt",
                "/secret/tls.key",
                "/tls",
            ]),
            volume_mounts: Some(vec![
                read_only_mount("certificate", "/secret"),
                mount("tls", "/tls"),
            ]),
            ..self.container("key", image)
        };
        let container = Container {
            args: strings(&[
                "postgres",
                "-c",
                &max_connections,
                "-c",
                "ssl=on",
                "-c",
                "ssl_cert_file=/tls/tls.crt",
                "-c",
                "ssl_key_file=/tls/tls.key",
            ]),
            env: Some(vec![
                env("POSTGRES_USER", "berth"),
                env("POSTGRES_PASSWORD_FILE", "/secret/password"),
                env("PGDATA", "/data/postgres"),
            ]),
            ports: Some(vec![port("postgres", 5432)]),
            resources: Some(requests("100m", "256Mi")),
            startup_probe: Some(Probe {
                period_seconds: Some(2),
                failure_threshold: Some(900),
                ..exec_probe(&["sh", "-c", SET_PASSWORD])
            }),
            readiness_probe: Some(exec_probe(&[
                "pg_isready",
                "-q",
                "-h",
                "127.0.0.1",
                "-U",
                "berth",
            ])),
            volume_mounts: Some(vec![
                mount("data", "/data"),
                read_only_mount("password", "/secret"),
                mount("tls", "/tls"),
            ]),
            ..self.container("postgres", image)
        };
        let data =
            PersistentVolumeClaimVolumeSource { claim_name: POSTGRES.into(), read_only: None };
        let volumes = vec![
            secret_volume("certificate", TLS_SECRET),
            memory_volume("tls"),
            Volume {
                name: "data".into(),
                persistent_volume_claim: Some(data),
                ..Volume::default()
            },
            secret_key_volume("password", CREDENTIALS_SECRET, "postgres-password", "password"),
        ];
        PodSpec { init_containers: Some(vec![copy_key]), ..self.pod(container, volumes) }
    }

    fn nats(&self) -> Value {
        let image = self.manager.spec.nats.image.as_deref().unwrap_or(NATS_IMAGE);
        let container = Container {
            command: strings(&["sh", "-c", START_NATS]),
            env: Some(vec![env_from_secret("NATS_PASSWORD", CREDENTIALS_SECRET, "nats-password")]),
            ports: Some(vec![port("nats", 4222)]),
            resources: Some(requests("20m", "32Mi")),
            readiness_probe: Some(Probe {
                tcp_socket: Some(TCPSocketAction {
                    port: IntOrString::String("nats".into()),
                    host: None,
                }),
                period_seconds: Some(3),
                ..Probe::default()
            }),
            security_context: Some(restricted(UNPRIVILEGED_UID)),
            volume_mounts: Some(vec![
                mount("scratch", "/tmp"),
                read_only_mount("certificate", "/tls"),
            ]),
            ..self.container("nats", image)
        };
        let volumes = vec![memory_volume("scratch"), secret_volume("certificate", TLS_SECRET)];
        let config =
            json!([self.secrets.credentials.get("nats-password"), self.secrets.tls.get("tls.crt")]);
        let spec = DeploymentSpec {
            replicas: Some(1),
            // Two servers at once would split the services between them.
            strategy: Some(DeploymentStrategy {
                type_: Some("Recreate".into()),
                rolling_update: None,
            }),
            selector: selector("nats"),
            template: template(component_labels("nats"), &config, self.pod(container, volumes)),
            ..DeploymentSpec::default()
        };
        self.workload(NATS, Deployment { spec, ..Default::default() }, self.default_overrides())
    }
}
