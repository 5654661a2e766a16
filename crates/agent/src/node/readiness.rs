//! Whether this node can start pods. A node that cannot must say so, or it would take and fail every
//! pending pod.

use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use berth_model::text::sanitize;
use parking_lot::Mutex;
use rustix::fs::{StatVfsMountFlags, statvfs};

/// Enough for a pod's files to be written, though not for much of its output.
const FREE_BYTES_MIN: u64 = 256 << 10;
const FREE_FILES_MIN: u64 = 16;
/// How long the node is out of service after a start that failed for a cause that no check shows.
/// The time doubles while starts keep failing.
const BACKOFF_MIN: Duration = Duration::from_secs(5);
const BACKOFF_MAX: Duration = Duration::from_secs(300);

pub struct Readiness {
    /// The folders that every start writes to.
    folders: Vec<PathBuf>,
    docker_socket: PathBuf,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    problem: Option<String>,
    /// The last failed start's cause, and the end of its backoff.
    failure: Option<(String, Instant)>,
    backoff: Duration,
    /// A pod has found Docker down. Until then, a socket that nobody listens on is no problem.
    awaits_docker: bool,
}

fn check_folder(folder: &Path) -> anyhow::Result<()> {
    let shown = folder.display();
    let disk = statvfs(folder).with_context(|| format!("looking at {shown}"))?;
    ensure!(!disk.f_flag.contains(StatVfsMountFlags::RDONLY), "the disk of {shown} is read-only");
    // Some file systems count no blocks, or no files.
    let has_bytes =
        disk.f_blocks == 0 || disk.f_bavail.saturating_mul(disk.f_frsize) >= FREE_BYTES_MIN;
    let has_files = disk.f_files == 0 || disk.f_favail >= FREE_FILES_MIN;
    ensure!(has_bytes && has_files, "no space is left on the disk of {shown}");
    Ok(())
}

impl Readiness {
    pub fn new(folders: Vec<PathBuf>, docker_socket: PathBuf) -> Self {
        Self { folders, docker_socket, state: Mutex::default() }
    }

    /// Why the node cannot start pods, as of the last check.
    pub fn problem(&self) -> Option<String> {
        self.state.lock().problem.clone()
    }

    fn is_docker_down(&self) -> bool {
        let connected = UnixStream::connect(&self.docker_socket);
        connected.is_err_and(|error| error.kind() == std::io::ErrorKind::ConnectionRefused)
    }

    /// Gives the reason why the node cannot start pods, if there is one.
    pub fn check(&self, needs_docker: bool) -> Option<String> {
        let mut state = self.state.lock();
        state.awaits_docker = (state.awaits_docker || needs_docker) && self.is_docker_down();
        state.failure.take_if(|(_, until)| *until <= Instant::now());
        let of_disk = self.folders.iter().find_map(|folder| check_folder(folder).err());
        let of_docker = format!("Docker does not answer at {}", self.docker_socket.display());
        let cause = of_disk
            .map(|error| format!("{error:#}"))
            .or(state.awaits_docker.then_some(of_docker))
            .or(state.failure.as_ref().map(|(cause, _)| cause.clone()));
        let problem = cause.map(|cause| sanitize(&format!("it cannot start pods: {cause}")));
        match &problem {
            _ if problem == state.problem => {}
            Some(problem) => tracing::warn!("the node is out of service, since {problem}"),
            None => tracing::info!("the node can start pods again"),
        }
        state.problem.clone_from(&problem);
        problem
    }

    /// Records a start that failed because of the node, not the pod. Gives the node's problem.
    pub fn record_failure(&self, error: &anyhow::Error) -> String {
        {
            let mut state = self.state.lock();
            state.backoff = (2 * state.backoff).clamp(BACKOFF_MIN, BACKOFF_MAX);
            state.failure = Some((format!("{error:#}"), Instant::now() + state.backoff));
        }
        self.check(false).unwrap_or_default()
    }

    pub fn record_start(&self) {
        self.state.lock().backoff = Duration::ZERO;
    }
}
