//! `berth migrate`.

use super::config::SettingsArgs;
use crate::output;

/// Bring the database up to this version, as each service does when it starts
#[derive(clap::Args)]
#[command(after_help = "Examples:
  BERTH_DATABASE_URL=postgres://berth:PASSWORD@db/berth berth migrate")]
pub struct Migrate {
    #[command(flatten)]
    settings: SettingsArgs,
}

impl Migrate {
    pub fn run(self) -> anyhow::Result<()> {
        let mut sources = self.settings.read()?;
        sources.set("nats_url", String::new(), "");
        let settings = sources.settings("migrate")?;
        let runtime = crate::current_thread_runtime()?;
        runtime.block_on(berth_ledger::Ledger::connect(&settings.database, &settings.instance))?;
        output::print("The database is up to date.")
    }
}
