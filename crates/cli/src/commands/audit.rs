//! `berth audit`.

use anyhow::bail;
use berth_api::{self as api, AuditReport};
use berth_model::reason::counted;

use crate::connection::Connection;
use crate::output;

/// Recompute every counter from the allocations, and exit 1 if any disagrees
#[derive(clap::Args)]
#[command(after_help = "Examples:
  berth audit
  berth audit --fix")]
pub struct Audit {
    /// Set each counter that disagrees to what the allocations add up to
    #[arg(long)]
    fix: bool,
    #[command(flatten)]
    connection: Connection,
}

impl Audit {
    pub fn run(self) -> anyhow::Result<()> {
        let client = self.connection.client()?;
        let AuditReport { allocations, nodes, queues, differences, unchecked } =
            if self.fix { client.post(api::AUDIT, &())? } else { client.get(api::AUDIT)? };
        for why in &unchecked {
            output::note(format_args!("warning: not checked: {why}"));
        }
        output::print_lines(&differences)?;
        let count = counted(differences.len(), "difference");
        match (differences.is_empty(), self.fix) {
            (true, _) => output::print(format_args!(
                "The ledger is clean: {} on {} in {}.",
                counted(allocations, "allocation"),
                counted(nodes, "node"),
                counted(queues, "queue")
            )),
            (false, true) => output::print(format_args!("Fixed {count}.")),
            (false, false) => bail!("found {count}; `berth audit --fix` mends the counters"),
        }
    }
}
