//! The folder in which `berth up` keeps everything.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use backon::{BlockingRetryable, ConstantBuilder};
use berth_client::Client;
use berth_model::shell::shell_word;
use berth_runtime::http::{Trust, is_remote_plain_http, parse_server};

const LOG_LINES_SHOWN: usize = 12;

/// The gateway's URL and the administrator's token, as the env file has them.
pub struct GatewayAccess {
    pub server: String,
    pub token: String,
}

impl GatewayAccess {
    /// Plain HTTP is allowed, since `berth up` checked the address before it wrote the env file.
    pub fn client(&self) -> anyhow::Result<Client> {
        let allow_plain_http = is_remote_plain_http(&parse_server(&self.server)?);
        Client::new(&self.server, &self.token, &Trust { allow_plain_http, ..Trust::default() })
    }
}

#[derive(Clone)]
pub struct DataDir(PathBuf);

fn default_path() -> Option<PathBuf> {
    let variable =
        |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let data_home =
        || variable("XDG_DATA_HOME").or_else(|| Some(std::env::home_dir()?.join(".local/share")));
    std::path::absolute(variable("BERTH_DIR").or_else(|| Some(data_home()?.join("berth")))?).ok()
}

impl DataDir {
    pub fn new(given: Option<PathBuf>) -> anyhow::Result<Self> {
        let path = given
            .or_else(default_path)
            .context("there is no home folder to keep data in; pass --dir")?;
        Ok(Self(std::path::absolute(&path).with_context(|| format!("finding {}", path.display()))?))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn is_default(&self) -> bool {
        default_path().as_ref() == Some(&self.0)
    }

    pub fn create(&self) -> anyhow::Result<()> {
        for path in [self.run_dir(), self.log_dir()] {
            DirBuilder::new()
                .recursive(true)
                .mode(0o700)
                .create(&path)
                .with_context(|| format!("creating {}", path.display()))?;
        }
        Ok(())
    }

    /// A shell script that points commands and services at this cluster.
    pub fn env_file(&self) -> PathBuf {
        self.0.join("env")
    }

    pub fn agent_dir(&self) -> PathBuf {
        self.0.join("agent")
    }

    pub fn plugin_dir(&self) -> PathBuf {
        self.agent_dir().join("device-plugins")
    }

    pub(crate) fn gateway_dir(&self) -> PathBuf {
        self.0.join("gateway")
    }

    pub(crate) fn run_dir(&self) -> PathBuf {
        self.0.join("run")
    }

    /// The options that the running supervisor was given.
    pub(crate) fn options_file(&self) -> PathBuf {
        self.run_dir().join("options")
    }

    pub(crate) fn ready_file(&self) -> PathBuf {
        self.run_dir().join("ready")
    }

    pub(crate) fn log_dir(&self) -> PathBuf {
        self.0.join("log")
    }

    pub(crate) fn log_file(&self, name: &str) -> PathBuf {
        self.log_dir().join(format!("{name}.log"))
    }

    pub(crate) fn log_tail(&self, name: &str) -> String {
        let log = String::from_utf8_lossy(&fs::read(self.log_file(name)).unwrap_or_default())
            .into_owned();
        let lines: Vec<&str> = log.lines().collect();
        lines[lines.len().saturating_sub(LOG_LINES_SHOWN)..].join("\n")
    }

    /// The supervisor keeps this lock for life. `None` if another process has the lock.
    pub(crate) fn lock(&self) -> anyhow::Result<Option<File>> {
        let path = self.run_dir().join("lock");
        let file = File::create(&path).with_context(|| format!("opening {}", path.display()))?;
        match (|| file.try_lock())
            .retry(ConstantBuilder::new().with_delay(Duration::from_millis(20)).with_max_times(15))
            .call()
        {
            Ok(()) => Ok(Some(file)),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => {
                Err(error).with_context(|| format!("locking {}", path.display()))
            }
        }
    }

    /// The supervised processes that have a pid file.
    pub(crate) fn process_names(&self) -> Vec<String> {
        let files = self.run_dir().read_dir().into_iter().flatten().flatten();
        files
            .filter_map(|file| Some(file.file_name().to_str()?.strip_suffix(".pid")?.to_owned()))
            .collect()
    }

    pub(crate) fn write_env(&self, variables: &[(&str, String)]) -> anyhow::Result<()> {
        let lines: String = variables
            .iter()
            .map(|(name, value)| format!("export {name}={}\n", shell_word(value)))
            .collect();
        write_private(&self.env_file(), &lines)
    }

    pub fn read_env(&self) -> Option<GatewayAccess> {
        let text = fs::read_to_string(self.env_file()).ok()?;
        let value = |prefix| {
            text.lines()
                .find_map(|line| Some(line.strip_prefix(prefix)?.trim_matches('\'').to_owned()))
        };
        Some(GatewayAccess {
            server: value("export BERTH_SERVER=")?,
            token: value("export BERTH_TOKEN=")?,
        })
    }
}

/// Writes a file that only its owner can read, and that is never seen half written.
pub fn write_private(path: &Path, text: &str) -> anyhow::Result<()> {
    berth_runtime::files::replace(path, text.as_bytes(), true)
        .with_context(|| format!("writing {}", path.display()))
}
