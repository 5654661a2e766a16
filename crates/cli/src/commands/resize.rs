//! `berth resize`.

use berth_bus::pb;
use berth_model::names;

use super::{new_request_id, plugin_json};
use crate::connection::Connection;
use crate::output;

/// Change a running pod's CPU, memory or GPU share in place. An amount with a sign is a change
#[derive(clap::Args)]
#[command(
    group = clap::ArgGroup::new("change").required(true).multiple(true),
    after_help = "Examples:
  berth resize train-0 --cpu 8 --memory +16Gi
  berth resize notebook --gpu-milli 250
  berth resize notebook --undo
  berth resize solver --plugin 'licence-seats={\"seats\": 1}'"
)]
pub struct Resize {
    /// As NAME, pod/NAME or pod NAME
    #[arg(value_name = "POD", required = true, num_args = 1..=2)]
    words: Vec<String>,
    #[arg(short, long)]
    namespace: Option<String>,
    /// Needed if it has several
    #[arg(short, long)]
    container: Option<String>,
    #[arg(long, group = "change", allow_hyphen_values = true)]
    cpu: Option<String>,
    #[arg(long, group = "change", allow_hyphen_values = true)]
    memory: Option<String>,
    /// Thousandths of each of its cards
    #[arg(long, group = "change", allow_hyphen_values = true, value_name = "N")]
    gpu_milli: Option<String>,
    /// MiB of each of its cards
    #[arg(long, group = "change", allow_hyphen_values = true, value_name = "MIB")]
    gpu_memory: Option<String>,
    /// A change for a resource plugin
    #[arg(long, group = "change", value_name = "PLUGIN=JSON", value_parser = plugin_json, conflicts_with_all = ["cpu", "memory", "gpu_milli", "gpu_memory"])]
    plugin: Vec<(String, pb::Json)>,
    /// Take back its last resize
    #[arg(long, group = "change", conflicts_with_all = ["cpu", "memory", "gpu_milli", "gpu_memory", "plugin", "container"])]
    undo: bool,
    #[command(flatten)]
    connection: Connection,
}

impl Resize {
    pub fn run(self) -> anyhow::Result<()> {
        let joined = self.words.join("/");
        let name = match joined.split_once('/') {
            None => joined.clone(),
            Some(("pod" | "pods" | "po", name)) => name.to_owned(),
            Some(_) => {
                return Err(crate::usage_error(
                    "only a pod can be resized; give its namespace with -n",
                ));
            }
        };
        let client = self.connection.client()?;
        let namespace = client.namespace_or_default(&self.namespace).to_owned();
        let amounts = [
            (names::CPU, self.cpu),
            (names::MEMORY, self.memory),
            (names::GPU_MILLI, self.gpu_milli),
            (names::GPU_MEMORY, self.gpu_memory),
        ];
        let resized: pb::Resized = if self.undo {
            client.post(
                "/v1/resources/roll-back-resize",
                &pb::RollBackResize { namespace, name: name.clone(), ..Default::default() },
            )?
        } else {
            let request = pb::Resize {
                namespace,
                name: name.clone(),
                container: self.container.unwrap_or_default(),
                resources: amounts
                    .into_iter()
                    .filter_map(|(name, amount)| Some((name.to_owned(), amount?)))
                    .collect(),
                plugins: self.plugin.into_iter().collect(),
                call: new_request_id(),
                ..Default::default()
            };
            client.post("/v1/resources/resize", &request)?
        };
        output::print(match resized {
            pb::Resized { pending: true, .. } => {
                format!("pod/{name} will be as it was once its agent answers")
            }
            pb::Resized { changed: true, .. } => format!("pod/{name} resized"),
            _ => format!("pod/{name} unchanged"),
        })
    }
}
