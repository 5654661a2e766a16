//! `berth apply`.

use std::path::PathBuf;

use berth_gateway::api;
use berth_manifest::ReadOptions;

use crate::client::Connection;
use crate::input;

/// Create or update objects, all of them or none
#[derive(clap::Args)]
#[command(after_help = "Examples:
  berth apply -f examples/lab.yaml
  berth apply -f nodes.csv -f pods.csv
  kubectl get nodes -o yaml | berth apply -f -")]
pub struct Apply {
    /// YAML, JSON or openb CSV; a folder of them; or - for standard input
    #[arg(short = 'f', long = "filename", value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
    /// The namespace of the objects that name none [default: the login's, or default]
    #[arg(short, long)]
    namespace: Option<String>,
    #[command(flatten)]
    connection: Connection,
}

impl Apply {
    pub fn run(self) -> anyhow::Result<()> {
        let mut documents = input::read(&self.files, ReadOptions::default())?;
        let client = self.connection.client()?;
        input::set_namespace(
            &mut documents,
            self.namespace.as_deref(),
            client.namespace.as_deref(),
        )?;
        let changed = client.change(api::APPLY, &documents)?;
        super::results::print(&documents, &changed)?;
        changed
            .trace_id
            .iter()
            .try_for_each(|id| crate::output::print(format_args!("trace id: {id}")))
    }
}
