//! The Postgres and the NATS of an install that is given none.

use serde_json::{Value, json};

use super::{CREDENTIALS, Part, Renderer, Stage, from_secret, selector, variable};

const POSTGRES: &str = "berth-postgres";
const NATS: &str = "berth-nats";
const POSTGRES_IMAGE: &str = "postgres:17-bookworm";
const NATS_IMAGE: &str = "nats:2.11-alpine";
/// The data may be older than the Secret, so the password is set anew at each start.
const SET_PASSWORD: &str = r#"pg_isready -q -h 127.0.0.1 && echo "ALTER ROLE berth PASSWORD :'password'" | psql -q -U berth -v ON_ERROR_STOP=1 -v "password=$(cat $POSTGRES_PASSWORD_FILE)""#;

impl Renderer<'_> {
    /// How a service reaches both.
    pub(super) fn store_variables(&self) -> Vec<Value> {
        let (spec, namespace) = (&self.manager.spec, &self.manager.namespace);
        let own_postgres =
            format!("postgres://berth:$(POSTGRES_PASSWORD)@{POSTGRES}.{namespace}.svc:5432/berth");
        let own_nats = format!("nats://berth:$(NATS_PASSWORD)@{NATS}.{namespace}.svc:4222");
        let stores = [
            (
                "BERTH_DATABASE_URL",
                &spec.postgres.secret_name,
                ("POSTGRES_PASSWORD", "postgres-password"),
                own_postgres,
            ),
            (
                "BERTH_NATS_URL",
                &spec.nats.secret_name,
                ("NATS_PASSWORD", "nats-password"),
                own_nats,
            ),
        ];
        let variables = stores.map(|(name, outside, (password, key), own)| match outside {
            Some(secret) => vec![from_secret(name, secret, "url")],
            None => vec![from_secret(password, CREDENTIALS, key), variable(name, own)],
        });
        variables.concat()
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
            self.service(POSTGRES, "postgres", 5432, "postgres"),
            self.postgres(),
        ];
        let part = |outside: &Option<String>| {
            let is_wanted = outside.is_none();
            move |object| Part { object, stage: Stage::Base, is_wanted }
        };
        let nats = [self.service(NATS, "nats", 4222, "nats"), self.nats()]
            .map(part(&spec.nats.secret_name));
        postgres.map(part(&spec.postgres.secret_name)).into_iter().chain(nats).collect()
    }

    fn postgres(&self) -> Value {
        let spec = &self.manager.spec;
        let connections = 100 + 70 * spec.replicas.unwrap_or(1);
        let container = json!({
            "name": "postgres",
            "image": spec.postgres.image.as_deref().unwrap_or(POSTGRES_IMAGE),
            "imagePullPolicy": spec.image_pull_policy,
            "args": ["postgres", "-c", format!("max_connections={connections}")],
            "env": [variable("POSTGRES_USER", "berth"), variable("POSTGRES_PASSWORD_FILE", "/secret/password"), variable("PGDATA", "/data/postgres")],
            "ports": [{"name": "postgres", "containerPort": 5432}],
            "resources": {"requests": {"cpu": "100m", "memory": "256Mi"}},
            "startupProbe": {"exec": {"command": ["sh", "-c", SET_PASSWORD]}, "periodSeconds": 2, "timeoutSeconds": 10, "failureThreshold": 900},
            "readinessProbe": {"exec": {"command": ["pg_isready", "-q", "-h", "127.0.0.1", "-U", "berth"]}, "timeoutSeconds": 10},
            "volumeMounts": [{"name": "data", "mountPath": "/data"}, {"name": "password", "mountPath": "/secret", "readOnly": true}],
        });
        let volumes = json!([
            {"name": "data", "persistentVolumeClaim": {"claimName": POSTGRES}},
            {"name": "password", "secret": {"secretName": CREDENTIALS, "items": [{"key": "postgres-password", "path": "password"}]}},
        ]);
        let reads = json!(self.secrets.credentials.get("postgres-password"));
        let template = self.template(
            "postgres",
            &reads,
            json!({"spec": {"containers": [container], "volumes": volumes}}),
        );
        // With the ordered policy, a pod that never became ready would never be replaced.
        let spec = json!({"replicas": 1, "serviceName": POSTGRES, "podManagementPolicy": "Parallel", "selector": {"matchLabels": selector("postgres")}, "template": template});
        self.object("apps/v1", "StatefulSet", POSTGRES, json!({"spec": spec}))
    }

    fn nats(&self) -> Value {
        let spec = &self.manager.spec;
        // From a file, since anyone on the node can read a process's arguments.
        let script = r#"echo "authorization {user: berth, password: \"$NATS_PASSWORD\"}" >/tmp/nats.conf && exec nats-server -c /tmp/nats.conf"#;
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
            "volumeMounts": [{"name": "scratch", "mountPath": "/tmp"}],
        });
        let pod = json!({"spec": {"containers": [container], "volumes": [{"name": "scratch", "emptyDir": {"medium": "Memory"}}]}});
        let template =
            self.template("nats", &json!(self.secrets.credentials.get("nats-password")), pod);
        // Two at once would split the services between them.
        let spec = json!({"replicas": 1, "strategy": {"type": "Recreate"}, "selector": {"matchLabels": selector("nats")}, "template": template});
        self.object("apps/v1", "Deployment", NATS, json!({"spec": spec}))
    }
}
