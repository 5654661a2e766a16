//! Runs a plugin: one process for each call, with JSON in and out.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::{ExitStatus, Stdio};
use std::sync::Arc;
use std::time::Duration;

use berth_bus::Failure;
use berth_model::run::sanitize;
use berth_model::limits;
use berth_settings::SETTINGS;
use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::{Value, json};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};

/// Of what a plugin prints to its standard error, a message shows the end.
const COMPLAINT_BYTES: usize = 300;
/// The verb that only the second generation has, besides `verbs`.
pub const BATCH_INFO: &str = "get-nodes-resource-info";

/// What a plugin of the second generation offers. `None` for the first.
type Verbs = Option<Arc<BTreeSet<String>>>;

pub struct Plugin {
    pub name: String,
    pub timeout: Duration,
    path: PathBuf,
    /// Forgotten after a failure, since the plugin may have been broken when it was asked.
    verbs: Mutex<Option<Verbs>>,
}

/// Kills whatever a call has started, however that call ends.
struct Group(Option<Pid>);

impl Drop for Group {
    fn drop(&mut self) {
        self.0.into_iter().for_each(|leader| _ = kill_process_group(leader, Signal::KILL));
    }
}

async fn read_output(pipe: impl AsyncRead + Unpin) -> std::io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    pipe.take(limits::PLUGIN_OUTPUT_BYTES as u64 + 1).read_to_end(&mut bytes).await?;
    match bytes.len() <= limits::PLUGIN_OUTPUT_BYTES {
        true => Ok(bytes),
        false => Err(std::io::Error::other(format!(
            "printed more than {} MiB",
            limits::PLUGIN_OUTPUT_BYTES >> 20
        ))),
    }
}

fn excerpt(bytes: &[u8]) -> String {
    sanitize(String::from_utf8_lossy(&bytes[bytes.len().saturating_sub(COMPLAINT_BYTES)..]).trim())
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
        let (status, output, _) = self.run("verbs", &json!({})).await?;
        let listed =
            serde_json::from_slice(&output).ok().filter(|_| status.success()).map(Arc::new);
        Ok(self.verbs.lock().insert(listed).clone())
    }

    /// `None` if it does not offer the verb.
    pub async fn call(&self, verb: &str, request: Value) -> Result<Option<Value>, Failure> {
        let listed = self.verbs().await?;
        if listed.as_ref().map_or(verb == BATCH_INFO, |listed| !listed.contains(verb)) {
            return Ok(None);
        }
        let (status, output, complaint) = self.run(verb, &request).await?;
        if !status.success() {
            let said = excerpt(if complaint.is_empty() { &output } else { &complaint });
            return Err(self.failure(verb, format!("{status}: {said}").trim_end_matches(": ")));
        }
        match serde_json::from_slice::<Value>(&output) {
            _ if listed.is_none() && output.trim_ascii().is_empty() => Ok(Some(Value::Null)),
            // Postgres could not store it, nor a pod's environment hold it.
            _ if output.windows(6).any(|word| word == br"\u0000") => {
                Err(self.failure(verb, "printed a NUL"))
            }
            Ok(answer) => Ok(Some(answer)),
            Err(error) => Err(self.failure(
                verb,
                format!("printed {:?}, which is not JSON ({error})", excerpt(&output)),
            )),
        }
    }

    /// Its exit status, its output and its standard error.
    async fn run(
        &self,
        verb: &str,
        request: &Value,
    ) -> Result<(ExitStatus, Vec<u8>, Vec<u8>), Failure> {
        let mut command = tokio::process::Command::new(&self.path);
        command
            .arg(verb)
            .current_dir(self.path.parent().unwrap_or(Path::new("/")))
            .process_group(0);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        SETTINGS
            .iter()
            .filter(|own| own.is_secret)
            .for_each(|own| _ = command.env_remove(own.variable()));
        let running = async {
            let mut child = command.spawn()?;
            let group = Group(child.id().and_then(|pid| Pid::from_raw(pid as i32)));
            let pipes = (child.stdin.take(), child.stdout.take(), child.stderr.take());
            let (Some(mut stdin), Some(stdout), Some(stderr)) = pipes else {
                unreachable!("all three are piped")
            };
            // It may answer without reading.
            let feeding = async move {
                let _ = stdin.write_all(request.to_string().as_bytes()).await;
                Ok(())
            };
            // What it leaves behind would keep the pipes open.
            let ending = async move { child.wait().await.inspect(|_| drop(group)) };
            let ((), status, output, complaint) =
                tokio::try_join!(feeding, ending, read_output(stdout), read_output(stderr))?;
            std::io::Result::Ok((status, output, complaint))
        };
        let ended = tokio::time::timeout(self.timeout, running).await;
        let late =
            |_| self.failure(verb, format!("timed out after {:?}, and was killed", self.timeout));
        ended.map_err(late)?.map_err(|error| self.failure(verb, error))
    }
}
