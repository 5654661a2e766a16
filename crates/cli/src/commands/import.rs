//! `berth import`.

use std::path::PathBuf;

use anyhow::anyhow;

use crate::{input, output};

/// Convert the queues of Kueue, Volcano or KAI, and name each field that Berth cannot honour
///
/// It prints Berth's Queues, and changes nothing.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  kubectl get clusterqueues,localqueues,resourceflavors -A -o yaml | berth import -f - > queues.yaml
  kubectl get queues.scheduling.volcano.sh -o yaml | berth import -f - | kubectl apply -f -")]
pub struct Import {
    /// YAML or JSON; a folder of them; or - for standard input
    #[arg(short = 'f', long = "filename", value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
}

impl Import {
    pub fn run(self) -> anyhow::Result<()> {
        let documents = input::read(&self.files, Default::default())?;
        let objects = documents
            .iter()
            .map(|document| serde_json::from_str(&document.json))
            .collect::<Result<_, _>>()?;
        let imported = berth_manifest::import(objects)
            .map_err(|refusal| anyhow!(input::locate(&documents, &refusal)))?;
        for warning in &imported.warnings {
            output::note(format_args!("warning: {}", input::locate(&documents, warning)));
        }
        anyhow::ensure!(
            !imported.manifests.is_empty(),
            "there is no queue of Kueue, Volcano or KAI in the input"
        );
        output::print_manifests(&imported.manifests)
    }
}
