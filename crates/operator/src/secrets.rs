//! The passwords, token and certificates. Each is generated once, and then read from its Secret.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use berth_kube::Certificate;
use k8s_openapi::ByteString;
use serde_json::Value;

use crate::names::{CREDENTIALS_SECRET, GATEWAY, NATS, POSTGRES, TLS_SECRET, WEBHOOK};
use crate::object::{field, reference};
use crate::{Failure, GpuManager, Operations};

const GENERATED: [&str; 4] = ["admin-token", "nats-password", "postgres-password", "secrets-key"];
pub const TLS_KEYS: [&str; 3] = ["ca.crt", "tls.crt", "tls.key"];
/// Renewing the certificate of the gateway and the stores restarts every pod, so it lasts long.
const TLS_YEARS: u32 = 10;
const RENEW_BEFORE_EXPIRY: Duration = Duration::from_secs(120 * 24 * 3600);

/// A Secret's data, decoded.
pub type SecretData = BTreeMap<String, String>;

#[derive(Default)]
pub struct Secrets {
    pub credentials: SecretData,
    pub webhook_tls: SecretData,
    /// The certificate of the gateway, and of the Postgres and NATS that the operator runs.
    pub tls: SecretData,
    /// What agents trust the gateway by: the authority of `spec.tls`, or else that of `tls`.
    pub gateway_ca: Option<String>,
    /// The Secrets of an external Postgres, NATS, webhook and sign-on provider, by name. A change to one
    /// must roll the pods too.
    pub external: BTreeMap<String, SecretData>,
}

pub fn encode_data(data: &SecretData) -> BTreeMap<String, ByteString> {
    data.iter().map(|(key, value)| (key.clone(), ByteString(value.clone().into()))).collect()
}

/// A missing Secret has no data. Values that are empty or not UTF-8 are left out.
pub fn decode_data(secret: Option<Value>) -> SecretData {
    let data: BTreeMap<String, ByteString> = field(&secret.unwrap_or_default(), "data");
    data.into_iter()
        .filter_map(|(key, value)| Some((key, String::from_utf8(value.0).ok()?)))
        .filter(|(_, value)| !value.is_empty())
        .collect()
}

impl Secrets {
    pub async fn load(operations: &Operations<'_>, manager: &GpuManager) -> Result<Self, Failure> {
        let named = |name: &str| reference("v1", "Secret", &manager.namespace, name);
        let mut credentials = decode_data(operations.find(&named(CREDENTIALS_SECRET)).await?);
        let mut existing_or_random = |key: &str| {
            credentials.remove(key).unwrap_or_else(|| hex::encode(rand::random::<[u8; 24]>()))
        };
        let credentials =
            GENERATED.into_iter().map(|key| (key.to_owned(), existing_or_random(key))).collect();
        let webhook_tls = decode_data(operations.find(&named(WEBHOOK)).await?);
        let webhook_tls = renew_if_due(webhook_tls, manager, &[WEBHOOK], 1)?;
        let tls = decode_data(operations.find(&named(TLS_SECRET)).await?);
        let tls = renew_if_due(tls, manager, &[GATEWAY, POSTGRES, NATS], TLS_YEARS)?;
        let mut external = BTreeMap::new();
        for (field, name) in [
            ("postgres", &manager.spec.postgres.secret_name),
            ("nats", &manager.spec.nats.secret_name),
            ("notices", &manager.spec.notices.secret_name),
        ] {
            let Some(name) = name else { continue };
            let missing = || {
                Failure::new(format!(
                    "spec.{field}.secretName: there is no Secret {}/{name} with the key \"url\"",
                    manager.namespace
                ))
            };
            let data = decode_data(operations.find(&named(name)).await?);
            data.get("url").ok_or_else(missing)?;
            external.insert(name.clone(), data);
        }
        if let Some(name) = &manager.spec.oidc.secret_name {
            let secret = operations.find(&named(name)).await?.ok_or_else(|| {
                let namespace = &manager.namespace;
                Failure::new(format!("spec.oidc.secretName: there is no Secret {namespace}/{name}"))
            })?;
            external.insert(name.clone(), decode_data(Some(secret)));
        }
        let mut gateway_ca = tls.get("ca.crt").cloned();
        if let Some(name) = &manager.spec.tls.secret_name {
            let mut data = decode_data(operations.find(&named(name)).await?);
            if let Some(key) = TLS_KEYS.into_iter().find(|key| !data.contains_key(*key)) {
                return Err(Failure::new(format!(
                    "spec.tls.secretName: there is no Secret {}/{name} with the key {key:?}",
                    manager.namespace
                )));
            }
            gateway_ca = data.remove("ca.crt");
        }
        Ok(Self { credentials, webhook_tls, tls, gateway_ca, external })
    }
}

fn renew_if_due(
    mut data: SecretData,
    manager: &GpuManager,
    services: &[&str],
    years: u32,
) -> Result<SecretData, Failure> {
    let expires = data.get("expires").and_then(|text| humantime::parse_rfc3339(text).ok());
    let is_complete = TLS_KEYS.iter().all(|key| data.contains_key(*key));
    if is_complete
        && expires.is_some_and(|expires| expires > SystemTime::now() + RENEW_BEFORE_EXPIRY)
    {
        return Ok(data);
    }
    let hosts = services.iter().map(|service| format!("{service}.{}.svc", manager.namespace));
    let new = Certificate::new(hosts.collect(), years);
    let Certificate { certificate, key, expires } =
        new.map_err(|error| Failure::new(format!("making a certificate: {error}")))?;
    // The old certificate stays trusted: pods serve it until their kubelets refresh the Secret.
    let trusted = format!("{certificate}{}", data.remove("tls.crt").unwrap_or_default());
    let expires = humantime::format_rfc3339_seconds(expires).to_string();
    Ok([("ca.crt", trusted), ("tls.crt", certificate), ("tls.key", key), ("expires", expires)]
        .map(|(key, value)| (key.to_owned(), value))
        .into())
}
