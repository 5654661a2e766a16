//! The server and token that `berth login` saves.

use std::io::ErrorKind;
use std::path::PathBuf;

use anyhow::Context;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SavedLogin {
    pub server: String,
    pub token: String,
    #[serde(flatten)]
    pub trust: berth_runtime::http::Trust,
    pub namespace: Option<String>,
}

fn path() -> Option<PathBuf> {
    let given =
        std::env::var_os("XDG_CONFIG_HOME").filter(|folder| !folder.is_empty()).map(PathBuf::from);
    Some(given.or_else(|| Some(std::env::home_dir()?.join(".config")))?.join("berth/login.json"))
}

impl SavedLogin {
    pub fn read() -> anyhow::Result<Option<Self>> {
        let Some(path) = path().filter(|path| path.exists()) else { return Ok(None) };
        let login = std::fs::read(&path).and_then(|json| Ok(serde_json::from_slice(&json)?));
        login
            .map(Some)
            .with_context(|| format!("reading {} (`berth logout` removes it)", path.display()))
    }

    /// Returns the file, which only its owner can read.
    pub fn save(&self) -> anyhow::Result<PathBuf> {
        let path =
            path().context("there is no home folder to save the login in; set XDG_CONFIG_HOME")?;
        let json = serde_json::to_string_pretty(self)?;
        let write = || {
            if let Some(folder) = path.parent() {
                std::fs::create_dir_all(folder)?;
            }
            berth_runtime::files::replace(&path, json.as_bytes(), true)
        };
        write().with_context(|| format!("writing {}", path.display()))?;
        Ok(path)
    }

    /// Returns whether there was a login to remove.
    pub fn remove() -> anyhow::Result<bool> {
        let Some(path) = path() else { return Ok(false) };
        match std::fs::remove_file(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
            removed => {
                removed.map(|()| true).with_context(|| format!("removing {}", path.display()))
            }
        }
    }
}
