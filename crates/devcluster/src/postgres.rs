//! The private Postgres.

use std::fs::{self, DirBuilder, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, ensure};

use crate::dir::{DataDir, write_private};
use crate::state::State;

const VERSION_MIN: u32 = 14;
const NOBODY: u32 = 65534;
/// Each service keeps a pool of up to ten, and one more to watch the server.
const CONNECTIONS_PER_PROCESS: usize = 11;

fn home_in(dir: &DataDir) -> PathBuf {
    dir.path().join("postgres")
}

/// The major version that wrote the data in `dir`.
pub fn data_version(dir: &DataDir) -> Option<u32> {
    fs::read_to_string(home_in(dir).join("data/PG_VERSION")).ok()?.trim().parse().ok()
}

/// The folder that holds `initdb` and `postgres`. Debian has one for each version, off the PATH.
pub fn find(dir: &DataDir) -> Option<PathBuf> {
    let is_complete =
        |bin: &PathBuf| ["initdb", "postgres"].iter().all(|program| bin.join(program).is_file());
    if let Some(given) = std::env::var_os("BERTH_POSTGRES_BIN") {
        return std::path::absolute(given).ok().filter(is_complete);
    }
    let versions = fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
    let versions = versions.filter_map(|entry| {
        Some((entry.file_name().to_str()?.parse::<u32>().ok()?, entry.path().join("bin")))
    });
    let usable = versions.filter(|(version, bin)| {
        data_version(dir).map_or(*version >= VERSION_MIN, |needed| needed == *version)
            && is_complete(bin)
    });
    let on_path = || {
        Some(which::which("initdb").ok()?.canonicalize().ok()?.parent()?.to_owned())
            .filter(is_complete)
    };
    usable.max().map(|(_, bin)| bin).or_else(on_path)
}

pub struct Postgres {
    bin: PathBuf,
    home: PathBuf,
    /// Set when root runs `berth up`, since Postgres refuses to run as root.
    other_user: Option<OtherUser>,
}

struct OtherUser {
    uid: u32,
    gid: u32,
    /// The user may not be able to pass through the folders above `home`, such as /root, so
    /// Postgres inherits this handle and reaches its data through /proc.
    home: File,
}

impl OtherUser {
    fn for_home(home: &Path) -> std::io::Result<Self> {
        let owner = home.metadata()?;
        let (uid, gid) = match owner.uid() {
            0 => nix::unistd::User::from_name("postgres")?
                .map_or((NOBODY, NOBODY), |user| (user.uid.as_raw(), user.gid.as_raw())),
            uid => (uid, owner.gid()),
        };
        chown(home, Some(uid), Some(gid))?;
        let home = File::open(home)?;
        rustix::io::fcntl_setfd(&home, rustix::io::FdFlags::empty())?;
        Ok(Self { uid, gid, home })
    }
}

impl Postgres {
    /// Creates the database if there is none.
    pub fn prepare(bin: &Path, dir: &DataDir, state: &State) -> anyhow::Result<Self> {
        let home = home_in(dir);
        let other_user =
            DirBuilder::new().recursive(true).mode(0o700).create(&home).and_then(|()| {
                rustix::process::geteuid().is_root().then(|| OtherUser::for_home(&home)).transpose()
            });
        let other_user = other_user.with_context(|| format!("preparing {}", home.display()))?;
        let postgres = Self { bin: bin.to_owned(), home, other_user };
        if !postgres.home.join("data").exists() {
            postgres.create_database(state)?;
        }
        Ok(postgres)
    }

    /// The path by which Postgres reaches `name` in its home.
    fn path_for_server(&self, name: &str) -> PathBuf {
        let through_handle =
            |user: &OtherUser| PathBuf::from(format!("/proc/self/fd/{}", user.home.as_raw_fd()));
        self.other_user.as_ref().map_or(self.home.clone(), through_handle).join(name)
    }

    fn program(&self, name: &str) -> Command {
        let mut command = Command::new(self.bin.join(name));
        command.current_dir("/").env_clear().env("LC_ALL", "C").env("PATH", "/usr/bin:/bin");
        if let Some(path) = std::env::var_os("LD_LIBRARY_PATH") {
            command.env("LD_LIBRARY_PATH", path);
        }
        if let Some(user) = &self.other_user {
            command.uid(user.uid).gid(user.gid);
        }
        command
    }

    /// The database is made aside and then renamed, so that an interrupted start leaves no half.
    fn create_database(&self, state: &State) -> anyhow::Result<()> {
        let draft = self.home.join("draft");
        let password = self.home.join("password");
        let _ = fs::remove_dir_all(&draft);
        write_private(&password, &state.postgres_password)?;
        if let Some(user) = &self.other_user {
            chown(&password, Some(user.uid), Some(user.gid))?;
        }
        let mut initdb = self.program("initdb");
        initdb.args([
            "--username=berth",
            "--auth=scram-sha-256",
            "--encoding=UTF8",
            "--no-locale",
            "--pwfile",
        ]);
        let output = initdb
            .arg(self.path_for_server("password"))
            .arg(self.path_for_server("draft"))
            .stdin(Stdio::null())
            .output();
        fs::remove_file(&password)?;
        let output = output.context("running initdb")?;
        ensure!(
            output.status.success(),
            "initdb failed: {}",
            String::from_utf8_lossy(&output.stderr).trim()
        );
        fs::rename(&draft, self.home.join("data"))?;
        Ok(File::open(&self.home)?.sync_all()?)
    }

    /// Only for when no Postgres of this folder runs.
    pub fn command(&self, state: &State, clients: usize) -> Command {
        // The pid in this file may now be a zombie's or a stranger's. Postgres still checks, through
        // its shared memory, that none of the old server's children lives.
        let _ = fs::remove_file(self.home.join("data/postmaster.pid"));
        let mut command = self.program("postgres");
        command.arg("-D").arg(self.path_for_server("data"));
        let settings = [
            format!("port={}", state.postgres_port),
            format!("max_connections={}", 50 + CONNECTIONS_PER_PROCESS * clients),
            "listen_addresses=127.0.0.1".to_owned(),
            "unix_socket_directories=".to_owned(),
            "shared_buffers=256MB".to_owned(),
            "work_mem=32MB".to_owned(),
            "max_wal_size=2GB".to_owned(),
            // Parallel workers need more of /dev/shm than a container has.
            "max_parallel_workers_per_gather=0".to_owned(),
        ];
        command.args(settings.iter().flat_map(|setting| ["-c", setting]));
        command
    }
}
