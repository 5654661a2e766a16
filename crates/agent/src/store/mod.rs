//! The agent's folder. Each run has a folder inside, through which the agent and the run's supervisor
//! talk.
//!
//! A [`Stored`] file is replaced whole and ends in its checksum, so a damaged file is never believed.

mod files;
pub mod output;

use std::fs::{DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow};
use berth_model::inputs::Attachment;
use berth_model::run::RunId;
pub use files::{
    Checkpoint, Controls, JOINED_FILE, PluginResources, Stop, Stored, StreamInvitation,
    SupervisorRecord,
};
use sha2::{Digest, Sha256};

const RUNS: &str = "runs";

/// `None` if the file is missing or damaged.
pub fn read<T: Stored>(dir: &Path) -> Option<T> {
    let text = std::fs::read_to_string(dir.join(T::FILE)).ok()?;
    let (json, sum) = text.trim_end().rsplit_once('\n')?;
    (hex::encode(Sha256::digest(json)) == sum).then(|| serde_json::from_str(json).ok())?
}

pub fn write<T: Stored>(dir: &Path, value: &T) -> anyhow::Result<()> {
    let path = dir.join(T::FILE);
    let json = serde_json::to_string(value)?;
    let text = format!("{json}\n{}\n", hex::encode(Sha256::digest(&json)));
    create_dir(dir)?;
    berth_runtime::files::replace(&path, text.as_bytes(), T::IS_DURABLE)
        .with_context(|| format!("writing {}", path.display()))
}

pub fn create_dir(dir: &Path) -> anyhow::Result<()> {
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(dir)
        .with_context(|| format!("creating {}", dir.display()))
}

/// Keeps other agents out of the folder until the returned file is dropped.
pub fn lock(state_dir: &Path) -> anyhow::Result<File> {
    create_dir(&state_dir.join(RUNS))?;
    let folder =
        File::open(state_dir).with_context(|| format!("opening {}", state_dir.display()))?;
    // An agent that was killed a moment ago may not have exited yet.
    let retries = backon::ConstantBuilder::new()
        .with_delay(std::time::Duration::from_millis(20))
        .with_max_times(25);
    let locked = backon::BlockingRetryable::retry(|| folder.try_lock(), retries).call();
    locked.map_err(|_| {
        anyhow!(
            "another agent keeps its state in {}; give this one its own --state-dir",
            state_dir.display()
        )
    })?;
    Ok(folder)
}

#[derive(Clone)]
pub struct RunDir {
    pub id: RunId,
    pub path: PathBuf,
}

impl RunDir {
    pub fn of(state_dir: &Path, id: RunId) -> Self {
        Self { id, path: state_dir.join(RUNS).join(id.to_string()) }
    }

    pub fn at(path: PathBuf) -> Option<Self> {
        Some(Self { id: RunId::parse(path.file_name()?.to_str()?)?, path })
    }

    pub fn all_in(state_dir: &Path) -> impl Iterator<Item = Self> {
        state_dir
            .join(RUNS)
            .read_dir()
            .into_iter()
            .flatten()
            .flatten()
            .filter_map(|entry| Self::at(entry.path()))
    }

    pub fn attachment(&self, kind: Attachment) -> PathBuf {
        self.path.join(kind.name())
    }

    pub fn result(&self) -> PathBuf {
        self.path.join("result")
    }

    /// All runs share this folder.
    pub fn private_images(&self) -> PathBuf {
        self.path.ancestors().nth(2).unwrap_or(&self.path).join("private-images")
    }

    pub fn volumes(&self) -> PathBuf {
        self.path.join("volumes")
    }

    pub fn remove(&self) {
        let _ = std::fs::remove_dir_all(&self.path);
    }
}

/// How many pods run from an agent's folder, whether or not the agent does.
pub fn running_pods(state_dir: &Path) -> usize {
    RunDir::all_in(state_dir)
        .filter_map(|dir| read::<SupervisorRecord>(&dir.path))
        .filter(|record| record.supervisor.is_running())
        .count()
}
