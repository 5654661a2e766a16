//! The first moments of a plain process: the process joins its cgroups, tests its fence, gives up
//! root, and becomes the command.
//!
//! The pod's variables are set only at that last step, so none of them can act on a privileged process.

use std::ffi::CString;
use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};

use anyhow::{Context, anyhow, ensure};
use nix::unistd::{Gid, Uid, getgroups, initgroups, setgid, setgroups, setuid};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::host::accounts::Account;
use crate::host::rlimits::GpuRlimits;
use crate::run_spec::{Console, ContainerSpec};

/// The exit codes that a shell uses.
const NOT_FOUND: u8 = 127;
const CANNOT_RUN: u8 = berth_model::run::RunStatus::CANNOT_RUN as u8;

/// What a supervisor sends to a new process, on the process's standard input.
#[derive(Clone, Serialize, Deserialize)]
pub struct ExecSpec {
    pub container: ContainerSpec,
    pub account: Account,
    pub scratch: PathBuf,
    pub cgroups: Vec<PathBuf>,
}

impl ExecSpec {
    /// The length comes first, since what follows on the pipe is the command's own input.
    pub fn send(&self, pipe: &mut impl Write) -> std::io::Result<()> {
        let json = serde_json::to_vec(self)?;
        pipe.write_all(&json.len().to_ne_bytes())?;
        pipe.write_all(&json)
    }

    fn receive() -> std::io::Result<Self> {
        // `Stdin` would read ahead.
        let mut pipe = File::from(rustix::stdio::stdin().try_clone_to_owned()?);
        let mut length = [0; size_of::<usize>()];
        pipe.read_exact(&mut length)?;
        let mut json = vec![0; usize::from_ne_bytes(length)];
        pipe.read_exact(&mut json)?;
        Ok(serde_json::from_slice(&json)?)
    }
}

/// Gives the command's input. The pipes or the terminal become the account's, so that the command can
/// open `/dev/stdout` and its like.
fn take_stdio(console: Console, account: &Account) -> std::io::Result<Stdio> {
    let [stdin, stdout, stderr] =
        [rustix::stdio::stdin(), rustix::stdio::stdout(), rustix::stdio::stderr()];
    for file in [stdin, stdout, stderr] {
        std::os::unix::fs::fchown(file, Some(account.uid), None)?;
    }
    if !console.has_tty {
        return Ok(if console.has_stdin { Stdio::inherit() } else { Stdio::null() });
    }
    rustix::process::setsid()?;
    rustix::process::ioctl_tiocsctty(stdout)?;
    Ok(stdout.try_clone_to_owned()?.into())
}

/// Reads an [`ExecSpec`] from standard input. Returns only if the command cannot be run.
pub fn enter() -> ExitCode {
    let Err(error) = exec_command();
    eprintln!("berth: {error:#}");
    ExitCode::from(if error.is::<which::Error>() { NOT_FOUND } else { CANNOT_RUN })
}

fn exec_command() -> anyhow::Result<std::convert::Infallible> {
    let ExecSpec { container, account, scratch, cgroups } = ExecSpec::receive()?;
    let stdin =
        take_stdio(container.console, &account).context("setting up its input and output")?;
    let words = [container.command, container.args].concat();
    for cgroup in cgroups {
        std::fs::write(cgroup.join("cgroup.procs"), "0")
            .with_context(|| format!("joining {}", cgroup.display()))?;
    }
    if let Some(card) = container.fence.and_then(|fence| fence.probe) {
        let error = File::open(&card).err().and_then(|error| Errno::from_io_error(&error));
        ensure!(error == Some(Errno::PERM), "the fence does not keep it from {}", card.display());
    }
    if container.has_gpus {
        GpuRlimits::raise();
    }
    std::env::set_current_dir(&scratch).context("entering the pod's folder")?;
    if Uid::effective().as_raw() != account.uid {
        let name = CString::new(account.name.as_str())?;
        let gid = account.gid.into();
        let changed = initgroups(&name, gid)
            .and_then(|()| getgroups())
            .and_then(|of_account| {
                let of_devices = container.device_groups.iter().copied().map(Gid::from_raw);
                setgroups(&Vec::from_iter(of_account.into_iter().chain(of_devices)))
            })
            .and_then(|()| setgid(gid))
            .and_then(|()| setuid(account.uid.into()));
        changed.with_context(|| format!("becoming the user {}", account.name))?;
    }
    rustix::thread::set_no_new_privs(true).context("giving up privileges")?;

    if let Some(dir) = container.working_dir {
        std::env::set_current_dir(&dir).map_err(|error| {
            anyhow!(
                "the user {} cannot enter {dir} on this node: {error}; give the pod another folder, as by --workdir, or its token an account, by --user",
                account.name
            )
        })?;
    }
    let name = &words[0];
    let here = std::env::current_dir().unwrap_or_else(|_| scratch.clone());
    let program = if name.contains('/') && Path::new(name).exists() {
        PathBuf::from(name)
    } else {
        which::which_in(name, container.env.get("PATH"), &here).with_context(|| {
            format!("{name} was not found, or the user {} cannot reach it", account.name)
        })?
    };
    let mut command = Command::new(program);
    command.arg0(name).args(&words[1..]).stdin(stdin).env_clear();
    command
        .env("HOME", account.home.as_ref().unwrap_or(&scratch))
        .env("POD_SCRATCH_DIR", &scratch)
        .env("PWD", here);
    Err(command.envs(container.env).exec()).with_context(|| format!("running {name}"))
}
