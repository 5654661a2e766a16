//! The files given with `-f`, and the warnings about their objects.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use berth_manifest::{Document, Input, ReadOptions};
pub use berth_manifest::{locate, set_namespace};
use berth_model::error::Warning;
use berth_model::snapshot::Snapshot;
use berth_model::{HashSet, limits};

use crate::output;

const WARNINGS_SHOWN: usize = 20;
const EXTENSIONS: [&str; 4] = ["yaml", "yml", "json", "csv"];

#[derive(clap::Args)]
pub struct WorkloadKindsFile {
    /// A YAML list of further kinds of workload, as kube-bridge takes it
    #[arg(long, env = "BERTH_WORKLOAD_KINDS_FILE", value_name = "FILE")]
    workload_kinds: Option<PathBuf>,
}

impl WorkloadKindsFile {
    pub fn read(&self) -> anyhow::Result<berth_manifest::WorkloadKinds> {
        berth_kube::read_workload_kinds(self.workload_kinds.as_deref())
    }

    /// Replaces each workload with its pods, for a command that only forecasts.
    pub fn expand(&self, documents: Vec<Document>) -> anyhow::Result<Vec<Document>> {
        let expanded = berth_manifest::expand_workloads(documents, &self.read()?)?;
        show_warnings(expanded.warnings);
        Ok(expanded.documents)
    }
}

pub fn read(paths: &[PathBuf], options: ReadOptions) -> anyhow::Result<Vec<Document>> {
    read_for(&Snapshot::default(), paths, options)
}

/// A trace's gangs and queues depend on the `cluster` that it is added to.
pub fn read_for(
    cluster: &Snapshot,
    paths: &[PathBuf],
    options: ReadOptions,
) -> anyhow::Result<Vec<Document>> {
    let mut input = read_files(paths, options)?;
    let largest_node =
        cluster.nodes.iter().map(|node| node.usage.present_cards()).max().unwrap_or(0);
    input.expand_trace(largest_node as u64, cluster.catalog.queues.keys().cloned().collect())?;
    show_warnings(input.warnings);
    for note in &input.notes {
        output::note(note);
    }
    if input.documents.is_empty() {
        bail!(
            "there are no objects in {}",
            paths.iter().map(|path| path.display().to_string()).collect::<Vec<_>>().join(", ")
        );
    }
    Ok(input.documents)
}

pub fn read_files(paths: &[PathBuf], options: ReadOptions) -> anyhow::Result<Input> {
    if paths.iter().filter(|path| path.as_os_str() == "-").count() > 1 {
        return Err(crate::usage_error("standard input (-f -) can be read only once"));
    }
    let files =
        paths.iter().map(|path| files_at(path)).collect::<anyhow::Result<Vec<_>>>()?.concat();
    let sizes: Vec<u64> =
        files.iter().map(|file| file.metadata().map_or(0, |metadata| metadata.len())).collect();
    let mut total = 0;
    for (file, size) in files.iter().zip(&sizes) {
        total += size;
        ensure!(
            total <= limits::INPUT_BYTES as u64,
            "{}: {}",
            file.display(),
            limits::too_many_bytes()
        );
    }

    let mut input = Input::default();
    let bar = output::progress("reading", total);
    for (file, size) in files.iter().zip(sizes) {
        let name = if file.as_os_str() == "-" {
            "standard input".to_owned()
        } else {
            file.display().to_string()
        };
        let bytes = bytes_of(file).with_context(|| format!("reading {name}"))?;
        berth_manifest::read(&name, &bytes, options, &mut input)?;
        bar.inc(size);
    }
    Ok(input)
}

/// The file at `path`, or the manifests in the folder at `path`, sorted by name.
fn files_at(path: &Path) -> anyhow::Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let entries =
        path.read_dir().and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut files: Vec<PathBuf> = entries.with_context(|| format!("reading {}", path.display()))?;
    files.retain(|file| {
        file.is_file()
            && file.extension().is_some_and(|extension| {
                EXTENSIONS.iter().any(|known| extension.eq_ignore_ascii_case(known))
            })
    });
    files.sort();
    Ok(files)
}

/// Stops just past the limit, so that an endless pipe is refused too.
fn bytes_of(file: &Path) -> std::io::Result<Vec<u8>> {
    let source: Box<dyn Read> = if file.as_os_str() == "-" {
        Box::new(std::io::stdin())
    } else {
        Box::new(File::open(file)?)
    };
    let mut bytes = Vec::new();
    source.take(limits::INPUT_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

pub fn warn(documents: &[Document], warnings: &[Warning]) {
    // The pods that one workload has become share its place in the file, and its warnings.
    let mut seen = HashSet::default();
    let is_new = |warning: &&Warning| {
        let origin = documents.get(warning.index).map(|document| &document.origin);
        origin.is_none_or(|origin| {
            origin.file.is_empty() || seen.insert(format!("{origin}: {}", warning.error))
        })
    };
    show_warnings(
        warnings.iter().filter(is_new).map(|warning| locate(documents, warning)).collect(),
    );
}

fn show_warnings(warnings: Vec<String>) {
    for warning in warnings.iter().take(WARNINGS_SHOWN) {
        output::note(format_args!("warning: {warning}"));
    }
    if warnings.len() > WARNINGS_SHOWN {
        output::note("warning: there are more warnings, which are not shown");
    }
}
