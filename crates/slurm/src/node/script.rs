//! The batch script, and its files.

use std::fs::{File, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;

use anyhow::Context;
use berth_slurm_syntax::directives;
use rustix::process::Pid;

use super::Node;
use super::children::Ending;
use super::tasks::task_command;
use crate::output::{self, variable};
use crate::steps::task_output::open_output;
use crate::submit::variables::prefixed;

impl Node {
    pub(super) fn start_script(
        &self,
        scratch: &Path,
        arguments: &[String],
    ) -> anyhow::Result<(Pid, Ending)> {
        let path = scratch.join("slurm_script");
        let stored = variable("POD_INPUT_FILE").context("the job has no script")?;
        std::fs::rename(stored, &path)
            .and_then(|()| std::fs::set_permissions(&path, Permissions::from_mode(0o700)))?;
        // The interpreter is run by name, since the scratch folder may be on a `noexec` disk.
        let mut words = directives::interpreter(&std::fs::read(&path)?);
        words.push(path.display().to_string());
        words.extend_from_slice(arguments);

        let input = self.job.input_file();
        let output = self.job.output_file();
        let error = self.job.error_file();
        let open = |path: &str| open_output(Path::new(path), self.job.details.appends);
        let stdout = open(&output)?;
        let stderr = if error == output { stdout.try_clone()? } else { open(&error)? };
        let stdin =
            File::open(&input).with_context(|| format!("cannot read the input from {input}"))?;
        // For `berth logs`, which would otherwise show nothing.
        let _ = output::print(format_args!(
            "berth: job {} writes its output to {output}",
            self.job.id()
        ));

        let zero = || Some(0.to_string());
        let mut command = task_command(&words, false);
        command
            .envs(&self.pod_variables)
            .envs(&self.job_variables)
            .envs(prefixed([
                ("PROCID", zero()),
                ("LOCALID", zero()),
                ("NODEID", zero()),
                ("GTIDS", zero()),
            ]))
            .env("ENVIRONMENT", "BATCH")
            .stdin(stdin)
            .stdout(stdout)
            .stderr(stderr)
            .process_group(0);
        self.children.start(&mut command).context("starting the script")
    }

    /// The line that people look for at the end of a job's output.
    pub(super) fn announce_stop(&self) {
        let now = output::unix_now();
        let deadline = variable("POD_DEADLINE").and_then(|seconds| seconds.parse::<i64>().ok());
        let why = if deadline.is_some_and(|deadline| deadline <= now) {
            " DUE TO TIME LIMIT"
        } else {
            ""
        };
        let line = format!(
            "berth: *** JOB {} ON {} CANCELLED AT {}{why} ***",
            self.job.record.number,
            self.job.nodes()[0],
            output::date(now)
        );
        self.append_to_errors(&line);
    }

    pub(super) fn append_to_errors(&self, line: &str) {
        if let Ok(mut file) = open_output(Path::new(&self.job.error_file()), true) {
            let _ = file.write_all(format!("{line}\n").as_bytes());
        }
    }
}
