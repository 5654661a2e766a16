//! The agent's folder. Each run has one inside it, through which it and its supervisor talk.
//!
//! Every file is replaced whole and ends in its checksum, so a damaged one is never believed.

use std::collections::BTreeMap;
use std::fs::{DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow};
use berth_model::run::{DeviceAllocation, RunId, DesiredRun, RunStatus};
use berth_runtime::Process;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::plan::Plan;

const RUNS: &str = "runs";

/// What is kept in a file of its own. Add fields with a default: a newer agent reads an older one's.
pub trait Stored: Serialize + DeserializeOwned {
    const FILE: &'static str;
    const IS_DURABLE: bool;
}

/// The local copy of what the ledger has.
#[derive(Serialize, Deserialize)]
pub struct Checkpoint {
    pub order: DesiredRun,
    pub allocations: Vec<DeviceAllocation>,
}

/// From the agent to the supervisor.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Controls {
    pub stop: Option<Stop>,
    pub interrupts: u32,
    /// For each container, how many starts its plugins have agreed to.
    pub cleared: BTreeMap<String, u32>,
    /// In place of the plan's.
    pub cores: Option<Vec<u32>>,
    pub resize: Option<berth_model::resize::ResizeRequest>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub enum Stop {
    Asked,
    /// Its room may already be another's, so its grace is cut short.
    Stale,
    /// With a word and a sentence for why.
    Failed(String, String),
}

/// From the supervisor to the agent.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub supervisor: Process,
    pub status: RunStatus,
    /// The first process of each container that runs.
    pub roots: BTreeMap<String, Process>,
    /// To be removed if the supervisor dies.
    pub scratch: Option<PathBuf>,
}

/// The resources that had plugins.
#[derive(Serialize, Deserialize)]
pub struct Resources(pub Vec<String>);

macro_rules! stored {
    ($($kind:ty: $file:literal, $is_durable:literal;)*) => {$(
        impl Stored for $kind {
            const FILE: &'static str = $file;
            const IS_DURABLE: bool = $is_durable;
        }
    )*};
}

stored! {
    Checkpoint: "checkpoint", true;
    Plan: "plan", false;
    Controls: "controls", false;
    Record: "record", false;
    Resources: "resources", false;
}

pub fn read<T: Stored>(dir: &Path) -> Option<T> {
    let text = std::fs::read_to_string(dir.join(T::FILE)).ok()?;
    let (json, sum) = text.trim_end().rsplit_once('\n')?;
    (hex::encode(Sha256::digest(json)) == sum).then(|| serde_json::from_str(json).ok())?
}

pub fn write<T: Stored>(dir: &Path, value: &T) -> anyhow::Result<()> {
    let (path, json) = (dir.join(T::FILE), serde_json::to_string(value)?);
    let text = format!("{json}\n{}\n", hex::encode(Sha256::digest(&json)));
    create(dir)?;
    berth_runtime::files::replace(&path, text.as_bytes(), T::IS_DURABLE)
        .with_context(|| format!("writing {}", path.display()))
}

pub fn create(dir: &Path) -> anyhow::Result<()> {
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(dir)
        .with_context(|| format!("creating {}", dir.display()))
}

/// Held for as long as the agent lives.
pub fn lock(state_dir: &Path) -> anyhow::Result<File> {
    create(&state_dir.join(RUNS))?;
    let folder =
        File::open(state_dir).with_context(|| format!("opening {}", state_dir.display()))?;
    // One that was killed a moment ago may still be on its way out.
    let pauses = backon::ConstantBuilder::new()
        .with_delay(std::time::Duration::from_millis(20))
        .with_max_times(25);
    let locked = backon::BlockingRetryable::retry(|| folder.try_lock(), pauses).call();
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

    pub fn remove(&self) {
        let _ = std::fs::remove_dir_all(&self.path);
    }
}

/// How many pods run from an agent's folder, whether or not the agent does.
pub fn running_pods(state_dir: &Path) -> usize {
    RunDir::all_in(state_dir)
        .filter_map(|dir| read::<Record>(&dir.path))
        .filter(|own| own.supervisor.is_running())
        .count()
}
