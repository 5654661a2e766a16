//! `berth defrag`.

use berth_api::{self as api, Defragmentation};
use berth_model::reason::counted;

use super::JsonOutput;
use crate::connection::Connection;
use crate::output;

/// Show the cards and nodes that moving the movable pods could free
///
/// Berth itself moves a pod only when a waiting group needs the room.
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  berth defrag --dry-run")]
pub struct Defrag {
    /// Move nothing
    #[arg(long, required = true)]
    dry_run: bool,
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<JsonOutput>,
    #[command(flatten)]
    connection: Connection,
}

impl Defrag {
    pub fn run(self) -> anyhow::Result<()> {
        let found: Defragmentation = self.connection.client()?.get(api::DEFRAG)?;
        if self.output.is_some() {
            return output::print_json(&found);
        }
        if found.movable_pods == 0 {
            return output::print(
                "No pod may be moved now. The label berth.dev/movable=true lets one be.",
            );
        }
        if found.moves.is_empty() {
            return output::print(format_args!(
                "No move of the {} would free a card or a node.",
                counted(found.movable_pods, "movable pod")
            ));
        }
        let rows = found.moves.iter().map(|it| {
            [
                it.pod.clone().unwrap_or_else(|| "<another team's>".to_owned()),
                it.queue.clone(),
                it.from.clone(),
                it.to.clone(),
                output::number(it.lost_gpu_hours),
            ]
        });
        let nodes = match &found.freed_nodes[..] {
            [] => String::new(),
            names => format!(", and leave no GPU in use on {}", names.join(", ")),
        };
        output::print(format_args!(
            "{}\n\n{} would free {}{nodes}.",
            output::table(&["POD", "QUEUE", "FROM", "TO", "LOST-GPU-HOURS"], rows),
            counted(found.moves.len(), "move"),
            counted(found.freed_gpus, "more whole card"),
        ))
    }
}
