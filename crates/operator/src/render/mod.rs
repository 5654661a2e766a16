//! Every object of an install. Pure.

mod access;
mod network;
mod stores;
mod workloads;

use berth_manifest::text;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::secrets::{Secrets, encoded};
use crate::{MANAGED_BY, Manager, OPERATOR, OWNER};

pub const CREDENTIALS: &str = "berth-credentials";
pub const WEBHOOK: &str = "berth-webhook";
pub const TLS: &str = "berth-tls";
/// The Services that its certificate is for.
pub const TLS_SERVERS: [&str; 3] = [workloads::GATEWAY, stores::POSTGRES, stores::NATS];
const SETTINGS: &str = "berth-settings";
/// On a workload: the image that the operator last gave it, whatever has been done to it since.
pub const IMAGE: &str = "berth.dev/image";
/// Of all that was applied, so that a field which is no longer wanted shows as a difference too.
pub const DIGEST: &str = "berth.dev/applied";
const COMPONENT: &str = "app.kubernetes.io/component";

/// An upgrade gives the new image to each in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    /// All that has no image of Berth's.
    Base,
    Migrations,
    Services,
    Agents,
}

pub struct Part {
    pub object: Value,
    pub stage: Stage,
    /// If not, it is deleted, unless it is data.
    pub is_wanted: bool,
}

impl Part {
    pub fn is_data(&self) -> bool {
        self.object["kind"] == "PersistentVolumeClaim"
    }
}

pub struct Renderer<'a> {
    pub manager: &'a Manager,
    pub secrets: &'a Secrets,
    pub image: &'a str,
}

pub fn named(api_version: &str, kind: &str, namespace: &str, name: &str) -> Value {
    tidy(
        json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": name, "namespace": (!namespace.is_empty()).then_some(namespace)}}),
    )
}

fn digest(value: &Value) -> String {
    hex::encode(&Sha256::digest(value.to_string())[..10])
}

/// Without nulls, at any depth.
fn tidy(mut value: Value) -> Value {
    match &mut value {
        Value::Object(fields) => {
            *fields = std::mem::take(fields)
                .into_iter()
                .filter(|(_, own)| !own.is_null())
                .map(|(key, own)| (key, tidy(own)))
                .collect()
        }
        Value::Array(all) => {
            *all = std::mem::take(all).into_iter().filter(|own| !own.is_null()).map(tidy).collect()
        }
        _ => {}
    }
    value
}

fn selector(component: &str) -> Value {
    json!({"app.kubernetes.io/name": "berth", COMPONENT: component})
}

impl Renderer<'_> {
    /// `fields` are merged into it.
    fn object(&self, api_version: &str, kind: &str, name: &str, fields: Value) -> Value {
        let is_of_cluster = kind.starts_with("Cluster") || kind.ends_with("Configuration");
        let mut object = named(
            api_version,
            kind,
            if is_of_cluster { "" } else { &self.manager.namespace },
            name,
        );
        json_patch::merge(&mut object, &tidy(fields));
        let labels = json!({"app.kubernetes.io/name": "berth", MANAGED_BY: OPERATOR});
        json_patch::merge(
            &mut object["metadata"],
            &json!({"labels": labels, "annotations": {OWNER: self.manager.name}}),
        );
        object["metadata"]["annotations"][DIGEST] = digest(&object).into();
        object
    }

    /// Whoever creates it has the cluster.
    pub fn anchor(&self) -> Value {
        self.object("v1", "ConfigMap", "berth-owner", json!({}))
    }

    /// In the order in which they are applied.
    pub fn parts(&self) -> Vec<Part> {
        let Secrets { credentials, certificate, tls, .. } = self.secrets;
        let files = json!({"services.toml": self.manager.settings_file(false), "agents.toml": self.manager.settings_file(true)});
        let mut base = self.access();
        base.extend([
            self.object("v1", "ConfigMap", SETTINGS, json!({"data": files})),
            self.object("v1", "Secret", CREDENTIALS, json!({"data": encoded(credentials)})),
            self.object("v1", "Secret", WEBHOOK, json!({"data": encoded(certificate)})),
            self.object("v1", "Secret", TLS, json!({"data": encoded(tls)})),
        ]);
        base.extend(self.endpoints());
        base.extend(self.network_policies());
        let address = json!({"service": {"namespace": self.manager.namespace, "name": WEBHOOK, "port": 443, "path": "/mutate"}});
        let authority = certificate.get("ca.crt").map_or("", String::as_str);
        let webhook = berth_kube::webhook_configuration(
            address,
            authority,
            Some(&self.manager.namespace),
            &self.manager.routes(),
        );
        base.push(self.object(
            text(&webhook["apiVersion"]),
            text(&webhook["kind"]),
            berth_kube::WEBHOOK_NAME,
            webhook.clone(),
        ));

        let wanted = |stage| move |object| Part { object, stage, is_wanted: true };
        let mut parts: Vec<Part> =
            base.into_iter().map(wanted(Stage::Base)).chain(self.stores()).collect();
        parts.push(Part { object: self.migration(), stage: Stage::Migrations, is_wanted: false });
        parts.extend(self.services().into_iter().map(wanted(Stage::Services)));
        parts.push(wanted(Stage::Agents)(self.agents()));
        parts
    }

    /// Each port leads to the pods' port of the same name.
    fn service(&self, name: &str, component: &str, ports: &[(&str, u16)]) -> Value {
        let port =
            |(name, port): &(&str, u16)| json!({"name": name, "port": port, "targetPort": name});
        let ports: Vec<Value> = ports.iter().map(port).collect();
        self.object(
            "v1",
            "Service",
            name,
            json!({"spec": {"selector": selector(component), "ports": ports}}),
        )
    }

    /// What all its pods have. `reads` is whatever they must restart for.
    fn template(&self, component: &str, reads: &Value, fields: Value) -> Value {
        let spec = &self.manager.spec;
        let mut template = json!({
            "metadata": {"labels": selector(component), "annotations": {"berth.dev/reads": digest(reads)}},
            "spec": {
                "serviceAccountName": access::NOBODY,
                "automountServiceAccountToken": false,
                // Their names would look like settings.
                "enableServiceLinks": false,
                "imagePullSecrets": Some(&spec.image_pull_secrets).filter(|own| !own.is_empty()),
                "nodeSelector": Some(&spec.node_selector).filter(|own| !own.is_empty()),
                "tolerations": Some(&spec.tolerations).filter(|own| !own.is_empty()),
            },
        });
        json_patch::merge(&mut template, &fields);
        template
    }
}

fn variable(name: &str, value: impl Into<String>) -> Value {
    json!({"name": name, "value": value.into()})
}

/// A volume with only the authority of a Secret, and not its key.
fn authority_volume(name: &str, secret: &str) -> Value {
    json!({"name": name, "secret": {"secretName": secret, "items": [{"key": "ca.crt", "path": "ca.crt"}]}})
}

fn from_secret(name: &str, secret: &str, key: &str) -> Value {
    json!({"name": name, "valueFrom": {"secretKeyRef": {"name": secret, "key": key}}})
}
