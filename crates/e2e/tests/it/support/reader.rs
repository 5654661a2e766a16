//! Somebody who follows the docs, in a new home with `berth` on the PATH.

use std::cell::RefCell;
use std::fs::{File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use rustix::process::{Pid, Signal, kill_process_group};
use tempfile::TempDir;

use super::agent::supervisors_under;
use super::kube::Kube;
use super::tools::{free_port, project_file};
use super::{CommandOutput, berth_binary};

pub fn shell_blocks(page: &Path) -> Vec<String> {
    let text = std::fs::read_to_string(page).unwrap();
    text.split("```sh\n").skip(1).map(|rest| rest.split("```").next().unwrap().to_owned()).collect()
}

/// All of a page's shell blocks. The count is fixed, so that a new block cannot go untested.
#[track_caller]
pub fn blocks<const N: usize>(page: &str) -> [String; N] {
    let found = shell_blocks(&project_file(page)).try_into();
    found.unwrap_or_else(|_| panic!("{page} does not have the {N} blocks of commands that are run"))
}

/// `block`, with the test's names, addresses and programs in place of the docs' placeholders.
#[track_caller]
pub fn filled(block: &str, blanks: &[(&str, &str)]) -> String {
    blanks.iter().fold(block.to_owned(), |block, (blank, value)| {
        assert!(block.contains(blank), "{blank:?} is not in:\n{block}");
        block.replace(blank, value)
    })
}

pub struct Reader {
    home: TempDir,
    /// Where the reader's `berth up` listens.
    pub address: String,
    pub variables: Vec<(String, String)>,
    /// The process groups of scripts that left something running.
    jobs: RefCell<Vec<Pid>>,
}

impl Reader {
    pub fn new() -> Self {
        let home = TempDir::new().unwrap();
        // Pods start there, and may run as another user.
        std::fs::set_permissions(home.path(), Permissions::from_mode(0o755)).unwrap();
        let address = format!("127.0.0.1:{}", free_port());
        let reader = Self { home, address, variables: Vec::new(), jobs: RefCell::default() };
        reader.link(berth_binary(), "bin/berth");
        for name in ["examples", "deploy"] {
            reader.link(&project_file(name), name);
        }
        reader
    }

    pub fn of(kube: &Kube) -> Self {
        let reader = Self::new();
        reader.link(Path::new(&kube.variable("KUBECONFIG")), ".kube/config");
        for name in ["kubectl", "helm"] {
            reader.link(Path::new(kube.program(name).get_program()), &format!("bin/{name}"));
        }
        reader
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.home.path().join(name)
    }

    pub fn link(&self, to: &Path, name: &str) {
        std::fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        std::os::unix::fs::symlink(to, self.path(name)).unwrap();
    }

    pub fn write(&self, name: &str, text: &str) {
        std::fs::write(self.path(name), text).unwrap();
    }

    /// Runs `script`, and stops at the first command that fails.
    pub fn shell(&self, script: &str) -> CommandOutput {
        let mut command = Command::new("bash");
        command.args(["-euo", "pipefail", "-c", script]).current_dir(self.home.path()).env_clear();
        command.env("HOME", self.home.path()).env("BERTH_LISTEN", &self.address);
        command.env("BERTH_TLS_LISTEN", "127.0.0.1:0");
        command.env("PATH", format!("{}:/usr/local/bin:/usr/bin:/bin", self.path("bin").display()));
        // Files, since a process that the script leaves running would keep pipes open.
        let out = tempfile::NamedTempFile::new().unwrap();
        let err = tempfile::NamedTempFile::new().unwrap();
        command.stdin(Stdio::null()).stdout(File::create(&out).unwrap());
        command.stderr(File::create(&err).unwrap()).envs(self.variables.iter().cloned());
        let mut shell = command.process_group(0).spawn().unwrap();
        if script.split_whitespace().any(|word| word == "&") {
            self.jobs.borrow_mut().push(Pid::from_child(&shell));
        }
        let code = shell.wait().unwrap().code();
        let stdout = std::fs::read_to_string(out).unwrap();
        let stderr = std::fs::read_to_string(err).unwrap();
        CommandOutput { code, stdout, stderr }
    }

    /// Runs `script`, which must succeed, and returns its output.
    #[track_caller]
    pub fn follow(&self, script: &str) -> String {
        self.shell(script).ok().stdout
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        for job in self.jobs.take() {
            let _ = kill_process_group(job, Signal::TERM);
        }
        self.shell("berth down");
        for supervisor in supervisors_under(self.home.path()) {
            let _ = supervisor.signal(Signal::TERM);
        }
    }
}
