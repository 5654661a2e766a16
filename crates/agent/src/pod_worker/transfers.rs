//! What is fetched from the gateway before a run starts, and the result that goes back after it.

use anyhow::Context;
use backon::Retryable;
use berth_client::agent::{AgentClient, AgentError};
use berth_manifest::DataReferences;
use berth_model::inputs::{Attachment, RunInputs};
use berth_model::names;
use berth_model::run::DesiredRun;

use crate::node::Node;
use crate::retry::backoff_policy;
use crate::run_spec::files::has_attachment;
use crate::store::RunDir;

/// Waits out any outage, and fails only if the gateway refuses.
pub async fn call<T: Send + 'static>(
    node: &Node,
    request: impl Fn(&AgentClient) -> Result<T, AgentError> + Clone + Send + 'static,
) -> Result<T, AgentError> {
    let attempt = || {
        let (client, request) = (node.client.clone(), request.clone());
        let attempt = tokio::task::spawn_blocking(move || request(&client));
        async {
            attempt.await.unwrap_or_else(|error| Err(AgentError::Unreachable(error.to_string())))
        }
    };
    attempt.retry(backoff_policy()).when(|error| !matches!(error, AgentError::Refused(_))).await
}

/// A pod that names nothing costs no request.
pub async fn fetch_inputs(node: &Node, desired: &DesiredRun) -> Result<RunInputs, AgentError> {
    if DataReferences::of(&desired.pod).count() == 0
        && !has_attachment(desired, Attachment::Environment)
        && desired.pod["metadata"]["annotations"][names::JOB_CREDENTIAL] != "true"
    {
        return Ok(RunInputs::default());
    }
    let id = desired.id;
    call(node, move |client| client.inputs(id)).await
}

pub struct Attachments(Vec<(Attachment, Vec<u8>)>);

impl Attachments {
    pub async fn fetch(
        node: &Node,
        desired: &DesiredRun,
        kinds: &[Attachment],
    ) -> Result<Self, AgentError> {
        let mut all = Vec::new();
        for &kind in kinds {
            let id = desired.id;
            all.push((kind, call(node, move |client| client.attachment(id, kind)).await?));
        }
        Ok(Self(all))
    }

    pub fn write(self, dir: &RunDir) -> anyhow::Result<()> {
        for (kind, bytes) in self.0 {
            let path = dir.attachment(kind);
            std::fs::write(&path, bytes).with_context(|| format!("writing {}", path.display()))?;
        }
        Ok(())
    }
}

/// Does nothing for a run that has left no result.
pub async fn send_result(node: &Node, dir: &RunDir) -> Result<(), AgentError> {
    let Ok(result) = std::fs::read(dir.result()) else { return Ok(()) };
    let (id, result) = (dir.id, bytes::Bytes::from(result));
    call(node, move |client| client.send_result(id, &result)).await
}
