//! What a pod is given beside its manifest: Secrets, ConfigMaps, and its submitter's variables.
//!
//! None of these types prints its values, so that none can reach a log.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// The entries of a Secret or a ConfigMap, each value in base64.
pub type Entries = BTreeMap<String, String>;

#[derive(Clone, Serialize, Deserialize)]
pub enum Data {
    Plain(Entries),
    /// The JSON of the entries, encrypted, in base64. A Secret is in no other form once it has left
    /// the gateway.
    Sealed(String),
}

impl std::fmt::Debug for Data {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("(hidden)")
    }
}

/// The variables that a submitter sent along unseen.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Environment {
    /// The submitter's whole environment, which gives way to Berth's own variables.
    pub inherited: BTreeMap<String, String>,
    /// Those that the submitter named, which win as a manifest's do.
    pub named: BTreeMap<String, String>,
}

/// The folder, in a pod's scratch folder, from which a job of Slurm's commands runs those commands.
pub const JOB_LINKS_DIR: &str = "berth.bin";

/// `path` is a value of `PATH`. On another node, or once the pod is gone, anyone could make that folder.
pub fn without_job_links(path: &str) -> String {
    let kept = path.split(':').filter(|dir| !std::path::Path::new(dir).ends_with(JOB_LINKS_DIR));
    Vec::from_iter(kept).join(":")
}

/// What an agent fetches before it starts a pod. A Secret or a ConfigMap that does not exist is
/// left out.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct RunInputs {
    pub environment: Environment,
    pub secrets: BTreeMap<String, Entries>,
    pub config_maps: BTreeMap<String, Entries>,
    /// Set if the pod asks for a job's credential.
    pub credential: Option<String>,
}

/// Bytes that a submitter stores with the gateway, and that an annotation of the pod names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Attachment {
    /// An [`Environment`], as JSON.
    Environment,
    /// The working folder, as a gzipped tar archive.
    Upload,
    /// A file for the pod to read. Such a pod may also leave a result.
    Input,
}

impl Attachment {
    pub const ALL: [Self; 3] = [Self::Environment, Self::Upload, Self::Input];

    pub fn annotation(self) -> &'static str {
        match self {
            Self::Environment => "berth.dev/environment",
            Self::Upload => "berth.dev/upload",
            Self::Input => "berth.dev/input",
        }
    }

    pub fn name(self) -> &'static str {
        self.annotation().trim_start_matches("berth.dev/")
    }
}
