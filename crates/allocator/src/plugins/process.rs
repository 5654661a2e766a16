//! Runs a plugin: one process for each call, with JSON in and out.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::{Output, Stdio};
use std::sync::Arc;
use std::time::Duration;

use berth_bus::Failure;
use berth_model::limits;
use berth_model::text::sanitize;
use berth_settings::SETTINGS;
use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::{Value, json};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};

/// How much of the end of a plugin's output an error message shows.
const EXCERPT_BYTES: usize = 300;
/// The verb that only the second generation of the protocol has, besides `verbs`.
pub const BATCH_INFO: &str = "get-nodes-resource-info";

/// The verbs that a second-generation plugin offers. `None` for a first-generation plugin.
type Verbs = Option<Arc<BTreeSet<String>>>;

pub struct Plugin {
    pub name: String,
    pub timeout: Duration,
    path: PathBuf,
    /// Cached until a failure, since the plugin may have been broken when it was asked.
    verbs: Mutex<Option<Verbs>>,
}

/// Kills whatever a call has started, however that call ends.
struct ProcessGroup(Option<Pid>);

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        if let Some(leader) = self.0 {
            let _ = kill_process_group(leader, Signal::KILL);
        }
    }
}

async fn read_output(pipe: impl AsyncRead + Unpin) -> std::io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    pipe.take(limits::PLUGIN_OUTPUT_BYTES as u64 + 1).read_to_end(&mut bytes).await?;
    if bytes.len() > limits::PLUGIN_OUTPUT_BYTES {
        let mib = limits::PLUGIN_OUTPUT_BYTES >> 20;
        return Err(std::io::Error::other(format!("printed more than {mib} MiB")));
    }
    Ok(bytes)
}

fn excerpt(bytes: &[u8]) -> String {
    sanitize(String::from_utf8_lossy(&bytes[bytes.len().saturating_sub(EXCERPT_BYTES)..]).trim())
}

impl Plugin {
    pub fn new(name: String, path: PathBuf, timeout: Duration) -> Self {
        Self { name, path, timeout, verbs: Mutex::default() }
    }

    pub fn failure(&self, verb: &str, cause: impl std::fmt::Display) -> Failure {
        self.verbs.lock().take();
        Failure::invalid(format!("resource plugin {} failed: {verb}: {cause}", self.name))
    }

    pub async fn verbs(&self) -> Result<Verbs, Failure> {
        if let Some(known) = self.verbs.lock().clone() {
            return Ok(known);
        }
        let Output { status, stdout, .. } = self.run("verbs", &json!({})).await?;
        let listed =
            serde_json::from_slice(&stdout).ok().filter(|_| status.success()).map(Arc::new);
        Ok(self.verbs.lock().insert(listed).clone())
    }

    /// `None` if the plugin does not offer the verb.
    pub async fn call(&self, verb: &str, request: Value) -> Result<Option<Value>, Failure> {
        let listed = self.verbs().await?;
        if listed.as_ref().map_or(verb == BATCH_INFO, |listed| !listed.contains(verb)) {
            return Ok(None);
        }
        let Output { status, stdout, stderr } = self.run(verb, &request).await?;
        if !status.success() {
            let message = excerpt(if stderr.is_empty() { &stdout } else { &stderr });
            return Err(self.failure(verb, format!("{status}: {message}").trim_end_matches(": ")));
        }
        match serde_json::from_slice::<Value>(&stdout) {
            _ if listed.is_none() && stdout.trim_ascii().is_empty() => Ok(Some(Value::Null)),
            // Neither Postgres nor a pod's environment can contain a NUL.
            _ if stdout.windows(6).any(|word| word == br"\u0000") => {
                Err(self.failure(verb, "printed a NUL"))
            }
            Ok(answer) => Ok(Some(answer)),
            Err(error) => Err(self.failure(
                verb,
                format!("printed {:?}, which is not JSON ({error})", excerpt(&stdout)),
            )),
        }
    }

    async fn run(&self, verb: &str, request: &Value) -> Result<Output, Failure> {
        let mut command = tokio::process::Command::new(&self.path);
        command
            .arg(verb)
            .current_dir(self.path.parent().unwrap_or(Path::new("/")))
            .process_group(0);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        for setting in SETTINGS.iter().filter(|setting| setting.is_secret) {
            command.env_remove(setting.variable());
        }
        let running = async {
            let mut child = command.spawn()?;
            let group = ProcessGroup(child.id().and_then(|pid| Pid::from_raw(pid as i32)));
            let pipes = (child.stdin.take(), child.stdout.take(), child.stderr.take());
            let (Some(mut stdin), Some(stdout), Some(stderr)) = pipes else {
                unreachable!("all three are piped")
            };
            // The plugin may answer without reading.
            let writing = async move {
                let _ = stdin.write_all(request.to_string().as_bytes()).await;
                Ok(())
            };
            // Processes that the plugin leaves behind would keep the pipes open.
            let waiting = async move { child.wait().await.inspect(|_| drop(group)) };
            let ((), status, stdout, stderr) =
                tokio::try_join!(writing, waiting, read_output(stdout), read_output(stderr))?;
            std::io::Result::Ok(Output { status, stdout, stderr })
        };
        let ended = tokio::time::timeout(self.timeout, running).await;
        let timed_out =
            |_| self.failure(verb, format!("timed out after {:?}, and was killed", self.timeout));
        ended.map_err(timed_out)?.map_err(|error| self.failure(verb, error))
    }
}
