//! The Postgres and the NATS of an install that is given none.

use serde_json::{Value, json};

use super::workloads::Extras;
use super::{
    CREDENTIALS, Part, Renderer, Stage, TLS, authority_volume, from_secret, selector, variable,
};

pub const POSTGRES: &str = "berth-postgres";
pub const NATS: &str = "berth-nats";
const POSTGRES_IMAGE: &str = "postgres:17-bookworm";
const NATS_IMAGE: &str = "nats:2.11-alpine";
/// The data may be older than the Secret, so the password is set anew at each start.
const SET_PASSWORD: &str = r#"pg_isready -q -h 127.0.0.1 && echo "ALTER ROLE berth PASSWORD :'password'" | psql -q -U berth -v ON_ERROR_STOP=1 -v "password=$(cat $POSTGRES_PASSWORD_FILE)""#;

impl Renderer<'_> {
    /// How a service reaches both. An outside one's Secret may have its authority, as `ca.crt`.
    pub(super) fn store_access(&self) -> Extras {
        let (spec, namespace) = (&self.manager.spec, &self.manager.namespace);
        let own_postgres = format!(
            "postgres://berth:$(POSTGRES_PASSWORD)@{POSTGRES}.{namespace}.svc:5432/berth?sslmode=verify-full"
        );
        let own_nats = format!("tls://berth:$(NATS_PASSWORD)@{NATS}.{namespace}.svc:4222");
        let stores = [
            (
                "postgres",
                &spec.postgres.secret_name,
                own_postgres,
                "BERTH_DATABASE_URL",
                "PGSSLROOTCERT",
            ),
            ("nats", &spec.nats.secret_name, own_nats, "BERTH_NATS_URL", "BERTH_NATS_CA_FILE"),
        ];
        let mut extras = Extras::default();
        for (store, outside, own_url, url_variable, authority_variable) in stores {
            let password = format!("{}_PASSWORD", store.to_uppercase());
            extras.env.extend(match outside {
                Some(secret) => vec![from_secret(url_variable, secret, "url")],
                None => vec![
                    from_secret(&password, CREDENTIALS, &format!("{store}-password")),
                    variable(url_variable, own_url),
                ],
            });
            let has_authority = |secret: &String| {
                self.secrets.outside.get(secret).is_some_and(|data| data.contains_key("ca.crt"))
            };
            if outside.as_ref().is_none_or(has_authority) {
                let name = format!("{store}-authority");
                extras.env.push(variable(authority_variable, format!("/etc/{name}/ca.crt")));
                let volume = authority_volume(&name, outside.as_deref().unwrap_or(TLS));
                extras.volumes.push((volume, format!("/etc/{name}")));
            }
        }
        extras
    }

    pub(super) fn stores(&self) -> Vec<Part> {
        let spec = &self.manager.spec;
        let claim = json!({"spec": {
            "accessModes": ["ReadWriteOnce"],
            "storageClassName": spec.postgres.storage_class_name,
            "resources": {"requests": {"storage": spec.postgres.storage.as_deref().unwrap_or("10Gi")}},
        }});
        let postgres = [
            self.object("v1", "PersistentVolumeClaim", POSTGRES, claim),
            self.service(POSTGRES, "postgres", &[("postgres", 5432)]),
            self.postgres(),
        ];
        let part = |outside: &Option<String>| {
            let is_wanted = outside.is_none();
            move |object| Part { object, stage: Stage::Base, is_wanted }
        };
        let nats = [self.service(NATS, "nats", &[("nats", 4222)]), self.nats()]
            .map(part(&spec.nats.secret_name));
        postgres.map(part(&spec.postgres.secret_name)).into_iter().chain(nats).collect()
    }

    fn postgres(&self) -> Value {
        let spec = &self.manager.spec;
        let connections = 100 + 70 * spec.replicas.unwrap_or(1);
        let image = spec.postgres.image.as_deref().unwrap_or(POSTGRES_IMAGE);
        // Postgres takes a key only from a file of its own user, which a Secret's is not.
        let copy_key = json!({
            "name": "key",
            "image": image,
            "imagePullPolicy": spec.image_pull_policy,
            "command": ["install", "-o", "postgres", "-m", "600", "/secret/tls.crt", "/secret/tls.key", "/tls"],
            "volumeMounts": [{"name": "certificate", "mountPath": "/secret", "readOnly": true}, {"name": "tls", "mountPath": "/tls"}],
        });
        let container = json!({
            "name": "postgres",
            "image": image,
            "imagePullPolicy": spec.image_pull_policy,
            "args": ["postgres", "-c", format!("max_connections={connections}"), "-c", "ssl=on", "-c", "ssl_cert_file=/tls/tls.crt", "-c", "ssl_key_file=/tls/tls.key"],
            "env": [variable("POSTGRES_USER", "berth"), variable("POSTGRES_PASSWORD_FILE", "/secret/password"), variable("PGDATA", "/data/postgres")],
            "ports": [{"name": "postgres", "containerPort": 5432}],
            "resources": {"requests": {"cpu": "100m", "memory": "256Mi"}},
            "startupProbe": {"exec": {"command": ["sh", "-c", SET_PASSWORD]}, "periodSeconds": 2, "timeoutSeconds": 10, "failureThreshold": 900},
            "readinessProbe": {"exec": {"command": ["pg_isready", "-q", "-h", "127.0.0.1", "-U", "berth"]}, "timeoutSeconds": 10},
            "volumeMounts": [{"name": "data", "mountPath": "/data"}, {"name": "password", "mountPath": "/secret", "readOnly": true}, {"name": "tls", "mountPath": "/tls"}],
        });
        let volumes = json!([
            {"name": "certificate", "secret": {"secretName": TLS}},
            {"name": "tls", "emptyDir": {"medium": "Memory"}},
            {"name": "data", "persistentVolumeClaim": {"claimName": POSTGRES}},
            {"name": "password", "secret": {"secretName": CREDENTIALS, "items": [{"key": "postgres-password", "path": "password"}]}},
        ]);
        let reads = json!([
            self.secrets.credentials.get("postgres-password"),
            self.secrets.tls.get("tls.crt")
        ]);
        let template = self.template(
            "postgres",
            &reads,
            json!({"spec": {"initContainers": [copy_key], "containers": [container], "volumes": volumes}}),
        );
        // With the ordered policy, a pod that never became ready would never be replaced.
        let spec = json!({"replicas": 1, "serviceName": POSTGRES, "podManagementPolicy": "Parallel", "selector": {"matchLabels": selector("postgres")}, "template": template});
        self.object("apps/v1", "StatefulSet", POSTGRES, json!({"spec": spec}))
    }

    fn nats(&self) -> Value {
        let spec = &self.manager.spec;
        // From a file, since anyone on the node can read a process's arguments.
        let script = r#"echo "authorization {user: berth, password: \"$NATS_PASSWORD\"}, tls {cert_file: /tls/tls.crt, key_file: /tls/tls.key}" >/tmp/nats.conf && exec nats-server -c /tmp/nats.conf"#;
        let container = json!({
            "name": "nats",
            "image": spec.nats.image.as_deref().unwrap_or(NATS_IMAGE),
            "imagePullPolicy": spec.image_pull_policy,
            "command": ["sh", "-c", script],
            "env": [from_secret("NATS_PASSWORD", CREDENTIALS, "nats-password")],
            "ports": [{"name": "nats", "containerPort": 4222}],
            "resources": {"requests": {"cpu": "20m", "memory": "32Mi"}},
            "readinessProbe": {"tcpSocket": {"port": "nats"}, "periodSeconds": 3},
            "securityContext": super::workloads::confined(true),
            "volumeMounts": [{"name": "scratch", "mountPath": "/tmp"}, {"name": "certificate", "mountPath": "/tls", "readOnly": true}],
        });
        let pod = json!({"spec": {"containers": [container], "volumes": [{"name": "scratch", "emptyDir": {"medium": "Memory"}}, {"name": "certificate", "secret": {"secretName": TLS}}]}});
        let reads =
            json!([self.secrets.credentials.get("nats-password"), self.secrets.tls.get("tls.crt")]);
        let template = self.template("nats", &reads, pod);
        // Two at once would split the services between them.
        let spec = json!({"replicas": 1, "strategy": {"type": "Recreate"}, "selector": {"matchLabels": selector("nats")}, "template": template});
        self.object("apps/v1", "Deployment", NATS, json!({"spec": spec}))
    }
}
