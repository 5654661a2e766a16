//! `berth operator`.

use std::path::PathBuf;

use anyhow::{Context, ensure};
use berth_kube::Api;
use berth_settings::Sources;
use serde_json::{Value, json};

use crate::{input, output};

/// See what the operator would apply or change. `berth serve operator` runs it
///
/// BERTH_OPERATOR_IMAGE and BERTH_OPERATOR_NAMESPACE must be as the operator has them.
#[derive(clap::Subcommand)]
#[command(after_help = "Examples:
  berth operator render
  berth operator diff berth
  berth operator diff -f gpumanager.yaml")]
pub enum Operator {
    /// Print what a first install applies, with generated values hidden. It needs no cluster
    Render {
        /// A GPUManager [default: one with an empty spec]
        #[arg(short = 'f', long = "filename", value_name = "FILE")]
        file: Option<PathBuf>,
    },
    /// Print what differs in the cluster, and exit with 1 if anything does
    Diff {
        /// A GPUManager in the cluster
        #[arg(required_unless_present = "file", conflicts_with = "file")]
        name: Option<String>,
        /// One that has yet to be applied
        #[arg(short = 'f', long = "filename", value_name = "FILE")]
        file: Option<PathBuf>,
        /// [default: $KUBECONFIG, or ~/.kube/config]
        #[arg(long, value_name = "FILE")]
        kubeconfig: Option<PathBuf>,
    },
    /// Delete a GPUManager, and wait until all that it installed has gone
    Uninstall {
        name: String,
        /// [default: $KUBECONFIG, or ~/.kube/config]
        #[arg(long, value_name = "FILE")]
        kubeconfig: Option<PathBuf>,
    },
}

/// The GPUManager in `file`, and its location for error messages.
fn manager_in(file: PathBuf) -> anyhow::Result<(Value, String)> {
    let documents = input::read(std::slice::from_ref(&file), Default::default())?;
    ensure!(
        documents.len() == 1,
        "{}: holds {} objects; give one GPUManager",
        file.display(),
        documents.len()
    );
    Ok((serde_json::from_str(&documents[0].json)?, documents[0].origin.to_string()))
}

impl Operator {
    pub fn run(self) -> anyhow::Result<()> {
        let settings = Sources::read(None, &[])?.settings_without_servers()?.operator;
        crate::current_thread_runtime()?.block_on(async {
            match self {
                Self::Render { file } => {
                    let empty_manager = || {
                        Ok((
                            json!({"kind": "GPUManager", "metadata": {"name": "berth"}}),
                            String::new(),
                        ))
                    };
                    let (manager, origin) = file.map_or_else(empty_manager, manager_in)?;
                    output::print_manifests(
                        &berth_operator::render(&manager, &settings).await.context(origin)?,
                    )
                }
                Self::Diff { name, file, kubeconfig } => {
                    let given = file
                        .map(manager_in)
                        .transpose()?
                        .map(|(manager, _)| manager)
                        .ok_or(name.as_deref().unwrap_or_default());
                    let lines = berth_operator::diff(
                        &Api::connect(kubeconfig.as_deref()).await?,
                        given,
                        &settings,
                    )
                    .await?;
                    output::print_lines(&lines)?;
                    ensure!(
                        lines.is_empty(),
                        "{}",
                        berth_model::reason::counted(lines.len(), "difference")
                    );
                    Ok(())
                }
                Self::Uninstall { name, kubeconfig } => {
                    berth_operator::uninstall(&Api::connect(kubeconfig.as_deref()).await?, &name)
                        .await?;
                    output::print(format_args!("GPUManager {name} has gone."))
                }
            }
        })
    }
}
