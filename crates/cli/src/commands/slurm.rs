//! `berth slurm`.

use std::path::PathBuf;

use anyhow::Context;

use crate::output;

/// Slurm's commands, as a front end to Berth
#[derive(clap::Subcommand)]
#[command(after_help = "Examples:\n  berth slurm link ~/.local/bin")]
pub enum Slurm {
    /// Put sbatch, srun, salloc, squeue, scancel, sacct, sinfo, scontrol and sacctmgr in a folder
    ///
    /// They are links to this program, and find the cluster as it does.
    Link {
        #[arg(value_name = "DIR")]
        folder: PathBuf,
    },
}

impl Slurm {
    pub fn run(self) -> anyhow::Result<()> {
        let Self::Link { folder } = self;
        let program = std::env::current_exe().context("finding this program")?;
        berth_slurm::link(&folder, &program)?;
        output::print(format_args!(
            "linked {} in {}",
            berth_slurm::COMMANDS.join(", "),
            folder.display()
        ))
    }
}
