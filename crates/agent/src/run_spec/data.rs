//! What a pod takes from Secrets and ConfigMaps: variables, files and a registry's password.
//!
//! No message here quotes a value.

use std::collections::BTreeMap;
use std::path::{Component, Path};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use berth_model::inputs::Entries;
use k8s_openapi::api::core::v1::{self as kube, EnvFromSource, EnvVarSource, KeyToPath};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Resolver;

const DEFAULT_FILE_MODE: i32 = 0o644;
const DOCKER_CONFIG_KEY: &str = ".dockerconfigjson";
const DOCKER_HUB: &str = "docker.io";

#[derive(Clone, Serialize, Deserialize)]
pub struct VolumeFile {
    /// Base64.
    pub content: String,
    pub mode: u32,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct RegistryLogin {
    pub username: String,
    pub password: String,
}

/// A Secret or a ConfigMap that a pod names.
#[derive(Clone, Copy)]
struct Source<'a> {
    kind: &'static str,
    name: &'a str,
    is_optional: bool,
    /// `None` if it does not exist.
    entries: Option<&'a Entries>,
}

impl<'a> Source<'a> {
    fn entries(self) -> Result<Option<&'a Entries>, String> {
        match self.entries {
            None if !self.is_optional => {
                Err(format!("there is no {} {:?} in its namespace", self.kind, self.name))
            }
            entries => Ok(entries),
        }
    }

    /// In base64.
    fn entry(self, key: &str) -> Result<Option<&'a String>, String> {
        match self.entries()?.and_then(|entries| entries.get(key)) {
            None if !self.is_optional => {
                Err(format!("{} {:?} has no key {key:?}", self.kind, self.name))
            }
            entry => Ok(entry),
        }
    }

    fn text(self, key: &str) -> Result<Option<String>, String> {
        let Some(entry) = self.entry(key)? else { return Ok(None) };
        let text =
            BASE64_STANDARD.decode(entry).ok().and_then(|bytes| String::from_utf8(bytes).ok());
        let text = text.filter(|text| !text.contains('\0'));
        text.map(Some).ok_or_else(|| {
            format!(
                "key {key:?} of {} {:?} is not text, so no variable can hold it",
                self.kind, self.name
            )
        })
    }

    fn files(
        self,
        items: &Option<Vec<KeyToPath>>,
        mode: Option<i32>,
    ) -> Result<BTreeMap<String, VolumeFile>, String> {
        let every_key = self.entries()?.into_iter().flat_map(Entries::keys);
        let every_key = every_key.map(|key| KeyToPath {
            key: key.clone(),
            path: key.clone(),
            ..KeyToPath::default()
        });
        let mut files = BTreeMap::new();
        for item in
            items.clone().filter(|items| !items.is_empty()).unwrap_or_else(|| every_key.collect())
        {
            if item.path.is_empty()
                || !Path::new(&item.path)
                    .components()
                    .all(|part| matches!(part, Component::Normal(_)))
            {
                return Err(format!("the path {:?} must be relative, with no '..'", item.path));
            }
            if let Some(content) = self.entry(&item.key)?.cloned() {
                let mode = item.mode.or(mode).unwrap_or(DEFAULT_FILE_MODE) as u32 & 0o777;
                files.insert(item.path, VolumeFile { content, mode });
            }
        }
        Ok(files)
    }
}

/// The host of a registry, as an image's name or a key of Docker's `auths` begins with it.
fn registry_of(text: &str) -> &str {
    let host = text
        .trim_start_matches("https://")
        .trim_start_matches("http://")
        .split('/')
        .next()
        .unwrap_or_default();
    if host == "index.docker.io" { DOCKER_HUB } else { host }
}

fn login_in(entry: &Value) -> Option<RegistryLogin> {
    let joined = match (entry["username"].as_str(), entry["password"].as_str()) {
        (Some(username), Some(password)) => format!("{username}:{password}"),
        _ => String::from_utf8(BASE64_STANDARD.decode(entry["auth"].as_str()?).ok()?).ok()?,
    };
    let (username, password) = joined.split_once(':')?;
    Some(RegistryLogin { username: username.to_owned(), password: password.to_owned() })
}

impl Resolver<'_> {
    fn secret<'a>(&'a self, name: &'a str, optional: Option<bool>) -> Source<'a> {
        Source {
            kind: "Secret",
            name,
            is_optional: optional == Some(true),
            entries: self.inputs.secrets.get(name),
        }
    }

    fn config_map<'a>(&'a self, name: &'a str, optional: Option<bool>) -> Source<'a> {
        Source {
            kind: "ConfigMap",
            name,
            is_optional: optional == Some(true),
            entries: self.inputs.config_maps.get(name),
        }
    }

    /// `None` for an optional key that is missing.
    pub(super) fn value_from_data(&self, source: &EnvVarSource) -> Result<Option<String>, String> {
        match (&source.secret_key_ref, &source.config_map_key_ref) {
            (Some(key), _) => self.secret(&key.name, key.optional).text(&key.key),
            (_, Some(key)) => self.config_map(&key.name, key.optional).text(&key.key),
            _ => Err(
                "of valueFrom, only fieldRef, secretKeyRef and configMapKeyRef work off Kubernetes"
                    .to_owned(),
            ),
        }
    }

    pub(super) fn env_from(&self, given: &EnvFromSource) -> Result<Vec<(String, String)>, String> {
        let source = match (&given.secret_ref, &given.config_map_ref) {
            (Some(secret), _) => self.secret(&secret.name, secret.optional),
            (_, Some(map)) => self.config_map(&map.name, map.optional),
            _ => return Err("needs a secretRef or a configMapRef".to_owned()),
        };
        let prefix = given.prefix.as_deref().unwrap_or_default();
        if prefix.contains('=') {
            return Err("its prefix has '='".to_owned());
        }
        let keys = source.entries()?.into_iter().flat_map(Entries::keys);
        keys.map(|key| Ok((format!("{prefix}{key}"), source.text(key)?.unwrap_or_default())))
            .collect()
    }

    /// By relative path. `None` for any other kind of volume.
    pub(super) fn files_of(
        &self,
        volume: &kube::Volume,
    ) -> Option<Result<BTreeMap<String, VolumeFile>, String>> {
        if let Some(secret) = &volume.secret {
            let name = secret.secret_name.as_deref().unwrap_or_default();
            return Some(
                self.secret(name, secret.optional).files(&secret.items, secret.default_mode),
            );
        }
        let map = volume.config_map.as_ref()?;
        Some(self.config_map(&map.name, map.optional).files(&map.items, map.default_mode))
    }

    /// As on Kubernetes, a Secret that is missing, or is for another registry, is passed over.
    pub(super) fn registry_login(
        &self,
        spec: &kube::PodSpec,
        image: &str,
    ) -> Option<RegistryLogin> {
        let names_registry = image
            .split_once('/')
            .is_some_and(|(first, _)| first.contains(['.', ':']) || first == "localhost");
        let registry = if names_registry { registry_of(image) } else { DOCKER_HUB };
        spec.image_pull_secrets.iter().flatten().find_map(|reference| {
            let config = self.secret(&reference.name, None).text(DOCKER_CONFIG_KEY).ok()??;
            let config: Value = serde_json::from_str(&config).ok()?;
            login_in(
                config["auths"]
                    .as_object()?
                    .iter()
                    .find(|(key, _)| registry_of(key) == registry)?
                    .1,
            )
        })
    }
}
