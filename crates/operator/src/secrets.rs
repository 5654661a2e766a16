//! The passwords, token and certificates. Each is made once, and then read back from its Secret.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use berth_kube::Certificate;
use berth_manifest::text;
use serde_json::{Value, json};

use crate::render::{self, CREDENTIALS, TLS, TLS_SERVERS, WEBHOOK};
use crate::{Failure, Manager, Operations};

const GENERATED: [&str; 3] = ["admin-token", "nats-password", "postgres-password"];
/// Renewing that of the gateway and the stores restarts every pod, so it is rare.
const TLS_YEARS: u32 = 10;
const RENEW_WITH: Duration = Duration::from_secs(120 * 24 * 3600);

/// Each as a Secret's data, decoded.
#[derive(Default)]
pub struct Secrets {
    pub credentials: BTreeMap<String, String>,
    /// The webhook's.
    pub certificate: BTreeMap<String, String>,
    /// That of the gateway, and of its own Postgres and NATS.
    pub tls: BTreeMap<String, String>,
    /// Those of an outside Postgres, NATS and sign-on provider, by name. A change must roll the pods too.
    pub outside: BTreeMap<String, BTreeMap<String, String>>,
}

pub fn encoded(data: &BTreeMap<String, String>) -> Value {
    json!(
        data.iter()
            .map(|(key, value)| (key, BASE64_STANDARD.encode(value)))
            .collect::<BTreeMap<_, _>>()
    )
}

/// Of no Secret, none.
pub fn decoded(secret: Option<Value>) -> BTreeMap<String, String> {
    let data = secret.iter().filter_map(|own| own["data"].as_object()).flatten();
    let decode = |value: &Value| {
        String::from_utf8(BASE64_STANDARD.decode(text(value)).ok()?)
            .ok()
            .filter(|own| !own.is_empty())
    };
    data.filter_map(|(key, value)| Some((key.clone(), decode(value)?))).collect()
}

impl Secrets {
    pub async fn gather(operations: &Operations<'_>, manager: &Manager) -> Result<Self, Failure> {
        let named = |name: &str| render::named("v1", "Secret", &manager.namespace, name);
        let mut credentials = decoded(operations.find(&named(CREDENTIALS)).await?);
        let mut kept = |key: &str| {
            credentials.remove(key).unwrap_or_else(|| hex::encode(rand::random::<[u8; 24]>()))
        };
        let credentials = GENERATED.into_iter().map(|key| (key.to_owned(), kept(key))).collect();
        let certificate = decoded(operations.find(&named(WEBHOOK)).await?);
        let certificate = renewed(certificate, manager, &[WEBHOOK], 1)?;
        let tls = decoded(operations.find(&named(TLS)).await?);
        let tls = renewed(tls, manager, &TLS_SERVERS, TLS_YEARS)?;
        let mut outside = BTreeMap::new();
        for (field, name) in [
            ("postgres", &manager.spec.postgres.secret_name),
            ("nats", &manager.spec.nats.secret_name),
        ] {
            let Some(name) = name else { continue };
            let missing = || {
                Failure::new(format!(
                    "spec.{field}.secretName: there is no Secret {}/{name} with the key \"url\"",
                    manager.namespace
                ))
            };
            let data = decoded(operations.find(&named(name)).await?);
            data.get("url").ok_or_else(missing)?;
            outside.insert(name.clone(), data);
        }
        if let Some(name) = &manager.spec.oidc.secret_name {
            let secret = operations.find(&named(name)).await?.ok_or_else(|| {
                let namespace = &manager.namespace;
                Failure::new(format!("spec.oidc.secretName: there is no Secret {namespace}/{name}"))
            })?;
            outside.insert(name.clone(), decoded(Some(secret)));
        }
        Ok(Self { credentials, certificate, tls, outside })
    }
}

fn renewed(
    mut data: BTreeMap<String, String>,
    manager: &Manager,
    services: &[&str],
    years: u32,
) -> Result<BTreeMap<String, String>, Failure> {
    let expires = data.get("expires").and_then(|own| humantime::parse_rfc3339(own).ok());
    let is_whole = ["ca.crt", "tls.crt", "tls.key"].iter().all(|key| data.contains_key(*key));
    if is_whole && expires.is_some_and(|expires| expires > SystemTime::now() + RENEW_WITH) {
        return Ok(data);
    }
    let hosts = services.iter().map(|service| format!("{service}.{}.svc", manager.namespace));
    let new = Certificate::new(hosts.collect(), years);
    let Certificate { certificate, key, expires } =
        new.map_err(|error| Failure::new(format!("making a certificate: {error}")))?;
    // The old one is served until the kubelets have refreshed their copies.
    let trusted = format!("{certificate}{}", data.remove("tls.crt").unwrap_or_default());
    let expires = humantime::format_rfc3339_seconds(expires).to_string();
    Ok([("ca.crt", trusted), ("tls.crt", certificate), ("tls.key", key), ("expires", expires)]
        .map(|(key, value)| (key.to_owned(), value))
        .into())
}
