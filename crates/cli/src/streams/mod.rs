//! The client's end of a stream to a pod.

pub mod console;
pub mod ports;
pub mod remote_command;

use berth_api::streams::Control;
use berth_client::pod_stream::PodStream;

use crate::job::Job;

const FIND_SHELL: &str = r#"for shell in "$SHELL" bash sh; do command -v "$shell" >/dev/null && exec "$shell" "$@"; done"#;

/// Runs `script` with `arguments` as `$1` and so on, so that they stay text.
pub fn script(script: &str, arguments: &[&str]) -> Vec<String> {
    ["sh", "-c", script, "sh"].iter().chain(arguments).map(ToString::to_string).collect()
}

/// The user's shell, or the best that the pod has.
pub fn shell(arguments: &[&str]) -> Vec<String> {
    script(FIND_SHELL, arguments)
}

pub async fn open(pod: &Job, request: &Control) -> anyhow::Result<PodStream> {
    pod.client.open_stream(&pod.namespace, &pod.name, request).await
}

/// Does not wait for a read of standard input that is still under way when `future` ends.
pub fn block_on<T>(future: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    let runtime = crate::current_thread_runtime()?;
    let result = runtime.block_on(future);
    runtime.shutdown_background();
    result
}
