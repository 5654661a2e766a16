//! Reads an administrator's further kinds of workload.

use std::path::Path;

use anyhow::{Context, anyhow};
use berth_manifest::WorkloadKinds;

/// With no file, the built-in kinds.
pub fn read_workload_kinds(file: Option<&Path>) -> anyhow::Result<WorkloadKinds> {
    let Some(file) = file else { return Ok(WorkloadKinds::default()) };
    let text =
        std::fs::read_to_string(file).with_context(|| format!("reading {}", file.display()))?;
    WorkloadKinds::with(&text).map_err(|error| anyhow!("{}: {error}", file.display()))
}
