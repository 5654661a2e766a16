//! `berth import`.

use std::path::PathBuf;

use anyhow::anyhow;
use berth_manifest::ReadOptions;

use crate::{input, output};

/// Convert the queues of Kueue, Volcano, KAI or Slurm, and name each field that Berth cannot honour
///
/// It prints Berth's Queues, and changes nothing.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  kubectl get clusterqueues,cohorts,localqueues,resourceflavors -A -o yaml | berth import -f - > queues.yaml
  kubectl get queues.scheduling.volcano.sh -o yaml | berth import -f - | kubectl apply -f -
  berth import -f slurm.conf -f gres.conf -f accounts.cfg -f qos.txt > queues.yaml")]
pub struct Import {
    /// YAML or JSON; a folder of them; one of Slurm's files; or - for standard input
    #[arg(short = 'f', long = "filename", value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
    /// Print the nodes of slurm.conf too, for `berth simulate`
    #[arg(long)]
    nodes: bool,
}

impl Import {
    pub fn run(self) -> anyhow::Result<()> {
        let mut input =
            input::read_files(&self.files, ReadOptions { import: true, ..Default::default() })?;
        let of_slurm = berth_manifest::import_slurm(&mut input, self.nodes)?;
        for warning in &input.warnings {
            output::note(format_args!("warning: {warning}"));
        }
        for note in &input.notes {
            output::note(note);
        }
        let documents = input.documents;
        let objects = documents
            .iter()
            .map(|document| serde_json::from_str(&document.json))
            .collect::<Result<_, _>>()?;
        let mut imported = berth_manifest::import(objects)
            .map_err(|refusal| anyhow!(input::locate(&documents, &refusal)))?;
        for warning in &imported.warnings {
            output::note(format_args!("warning: {}", input::locate(&documents, warning)));
        }
        imported.manifests.extend(of_slurm);
        anyhow::ensure!(
            !imported.manifests.is_empty(),
            "there is no queue of Kueue, Volcano, KAI or Slurm in the input"
        );
        output::print_manifests(&imported.manifests)
    }
}
