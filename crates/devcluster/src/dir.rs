//! The folder in which `berth up` keeps everything.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use backon::{BlockingRetryable, ConstantBuilder};
use berth_runtime::http::{Trust, is_exposed, parse_server};

use super::process::Recorded;
use super::supervisor::SUPERVISOR;
use crate::client::Client;

const LOG_LINES_SHOWN: usize = 12;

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
        let create = |path: PathBuf| {
            DirBuilder::new()
                .recursive(true)
                .mode(0o700)
                .create(&path)
                .with_context(|| format!("creating {}", path.display()))
        };
        create(self.run()).and_then(|()| create(self.logs()))
    }

    pub fn env(&self) -> PathBuf {
        self.0.join("env")
    }

    pub fn run(&self) -> PathBuf {
        self.0.join("run")
    }

    /// Those that the running supervisor was given.
    pub fn options(&self) -> PathBuf {
        self.run().join("options")
    }

    pub fn agent(&self) -> PathBuf {
        self.0.join("agent")
    }

    pub fn gateway(&self) -> PathBuf {
        self.0.join("gateway")
    }

    pub fn plugins(&self) -> PathBuf {
        self.agent().join("device-plugins")
    }

    pub fn logs(&self) -> PathBuf {
        self.0.join("log")
    }

    pub fn log(&self, name: &str) -> PathBuf {
        self.logs().join(format!("{name}.log"))
    }

    pub fn log_tail(&self, name: &str) -> String {
        let log =
            String::from_utf8_lossy(&fs::read(self.log(name)).unwrap_or_default()).into_owned();
        let lines: Vec<&str> = log.lines().collect();
        lines[lines.len().saturating_sub(LOG_LINES_SHOWN)..].join("\n")
    }

    /// Held by the supervisor for as long as it lives. `None` if another process has it.
    pub fn lock(&self) -> anyhow::Result<Option<File>> {
        let path = self.run().join("lock");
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
    pub fn recorded_names(&self) -> Vec<String> {
        let files = self.run().read_dir().into_iter().flatten().flatten();
        files
            .filter_map(|file| Some(file.file_name().to_str()?.strip_suffix(".pid")?.to_owned()))
            .collect()
    }

    fn announcement(&self) -> PathBuf {
        self.run().join("ready")
    }

    /// Says that the supervisor, which is this process, has seen everything become ready.
    pub fn announce(&self) -> anyhow::Result<()> {
        write_private(&self.announcement(), &std::process::id().to_string())
    }

    pub fn is_announced(&self) -> bool {
        let by = fs::read_to_string(self.announcement()).ok();
        Recorded::find(self, SUPERVISOR)
            .is_some_and(|supervisor| by == Some(supervisor.pid().to_string()))
    }

    pub fn write_env(&self, variables: &[(&str, &str)]) -> anyhow::Result<()> {
        let lines: String = variables
            .iter()
            .map(|(name, value)| format!("export {name}={}\n", shell_word(value)))
            .collect();
        write_private(&self.env(), &lines)
    }

    /// For the server of an env file, whose address `berth up` has checked.
    pub fn client(server: &str, token: &str) -> anyhow::Result<Client> {
        let allow_plain_http = is_exposed(&parse_server(server)?);
        Client::new(server, token, &Trust { allow_plain_http, ..Trust::default() })
    }

    /// The server and its token.
    pub fn read_env(&self) -> Option<(String, String)> {
        let text = fs::read_to_string(self.env()).ok()?;
        let value = |prefix| {
            text.lines()
                .find_map(|line| Some(line.strip_prefix(prefix)?.trim_matches('\'').to_owned()))
        };
        value("export BERTH_SERVER=").zip(value("export BERTH_TOKEN="))
    }
}

/// Quoted for a shell, if it needs to be.
pub fn shell_word(text: &str) -> String {
    match text.chars().all(|c| c.is_ascii_alphanumeric() || "/._-:@".contains(c)) {
        true => text.to_owned(),
        false => format!("'{}'", text.replace('\'', r"'\''")),
    }
}

/// Readable by its owner alone, and never seen half written.
pub fn write_private(path: &Path, text: &str) -> anyhow::Result<()> {
    berth_runtime::files::replace(path, text.as_bytes(), true)
        .with_context(|| format!("writing {}", path.display()))
}
