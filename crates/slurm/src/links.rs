//! The links by which one program is all of Slurm's commands.

use std::path::Path;

use anyhow::{Context, ensure};

pub const COMMANDS: [&str; 9] =
    ["sbatch", "srun", "salloc", "squeue", "scancel", "sacct", "sinfo", "scontrol", "sacctmgr"];

/// Replaces earlier links to Berth, and nothing else.
pub fn link(folder: &Path, program: &Path) -> anyhow::Result<()> {
    std::fs::create_dir_all(folder).with_context(|| format!("making {}", folder.display()))?;
    let paths = COMMANDS.map(|command| folder.join(command));
    for path in paths.iter().filter(|path| path.symlink_metadata().is_ok()) {
        let is_ours =
            path.read_link().is_ok_and(|target| target.file_name() == program.file_name());
        ensure!(
            is_ours,
            "{} exists, and is no link to Berth; choose another folder",
            path.display()
        );
    }
    for path in paths {
        let _ = std::fs::remove_file(&path);
        std::os::unix::fs::symlink(program, &path)
            .with_context(|| format!("making {}", path.display()))?;
    }
    Ok(())
}
