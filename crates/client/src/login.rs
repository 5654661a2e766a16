//! The server and token that `berth login` saves.

use std::io::ErrorKind;
use std::path::PathBuf;

use anyhow::Context;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Login {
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

impl Login {
    pub fn read() -> anyhow::Result<Option<Self>> {
        let Some(path) = path().filter(|path| path.exists()) else { return Ok(None) };
        let login = std::fs::read(&path).and_then(|json| Ok(serde_json::from_slice(&json)?));
        login
            .map(Some)
            .with_context(|| format!("reading {} (`berth logout` removes it)", path.display()))
    }

    pub fn save(&self) -> anyhow::Result<PathBuf> {
        let path =
            path().context("there is no home folder to save the login in; set XDG_CONFIG_HOME")?;
        path.parent()
            .map_or(Ok(()), std::fs::create_dir_all)
            .with_context(|| format!("writing {}", path.display()))?;
        crate::up::write_private(&path, &serde_json::to_string_pretty(self)?)?;
        Ok(path)
    }

    /// Whether there was one.
    pub fn forget() -> anyhow::Result<bool> {
        let Some(path) = path() else { return Ok(false) };
        match std::fs::remove_file(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
            removed => {
                removed.map(|()| true).with_context(|| format!("removing {}", path.display()))
            }
        }
    }
}
