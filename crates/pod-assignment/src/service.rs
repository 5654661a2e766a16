//! pod-assignment's request handlers. Each request reads the rules afresh and fails if the read
//! fails, so no answer comes from a stale or partial set.

use std::sync::Arc;

use berth_bus::{Bus, Failure, Server, Topic, pb};
use berth_ledger::Ledger;
use berth_model::labels::Labels;
use berth_model::names;
use berth_rules::{PROTECTED_LABEL_KEY, PROTECTED_LABEL_VALUE, RuleSet, is_protected};
use berth_runtime::{Settings, Shutdown};
use futures_util::future::LocalBoxFuture;
use serde_json::Value;
use tokio::task::JoinSet;

use crate::assigner::Assigner;
use crate::review::Reviewer;
use crate::{tracker, webhook};

/// Returns once the service is ready; its tasks run until `shutdown`.
pub fn start<'a>(
    ledger: Ledger,
    bus: Bus,
    settings: &'a Settings,
    shutdown: &'a Shutdown,
) -> LocalBoxFuture<'a, anyhow::Result<JoinSet<()>>> {
    Box::pin(async move {
        let mut server = Server::new(&bus, shutdown);
        server.serve(Arc::new(Assigner::new(ledger.clone())), Assigner::assign).await?;
        server.serve((), protection).await?;
        server.serve(ledger.clone(), scheduling_blocks).await?;
        server.serve(ledger.clone(), patches).await?;
        if let Some(webhook_settings) = &settings.kubernetes.webhook {
            let reviewer = Reviewer::new(ledger.clone(), &settings.kubernetes).await?;
            server
                .tasks
                .spawn(webhook::listen(webhook_settings, reviewer, shutdown.clone()).await?);
        }
        let notifications = bus.listen(&[Topic::Objects, Topic::Finished]).await?;
        let tracking =
            shutdown.clone().run_until_cancelled_owned(tracker::run(ledger, notifications));
        server.tasks.spawn(async { tracking.await.unwrap_or_default() });
        Ok(server.tasks)
    })
}

async fn protection((): (), request: pb::PodIsProtected) -> Result<pb::Protection, Failure> {
    let protected = is_protected(&request.pod.unwrap_or_default().labels);
    Ok(pb::Protection {
        protected,
        label_key: PROTECTED_LABEL_KEY.into(),
        label_value: PROTECTED_LABEL_VALUE.into(),
    })
}

fn or_default(namespace: &str) -> &str {
    if namespace.is_empty() { names::DEFAULT_NAMESPACE } else { namespace }
}

async fn scheduling_blocks(
    ledger: Ledger,
    request: pb::GetPodAssignmentsScheduling,
) -> Result<pb::SchedulingBlocks, Failure> {
    let pod = request.pod.unwrap_or_default();
    let rules = RuleSet::new(ledger.rules(Some(&[or_default(&pod.namespace)]), None).await?);
    let blocks = rules.matching(or_default(&pod.namespace), &pod.labels).map(|rule| {
        pb::scheduling_blocks::Block {
            rule: rule.reference(),
            scheduling_json: serde_json::json!(rule.scheduling).to_string(),
        }
    });
    Ok(pb::SchedulingBlocks { blocks: blocks.collect() })
}

async fn patches(
    ledger: Ledger,
    request: pb::GetPodSchedulingPatches,
) -> Result<pb::SchedulingPatches, Failure> {
    let unreadable = |error| Failure::invalid(format!("pod_json: {error}"));
    let pod: Value = serde_json::from_str(&request.pod_json).map_err(unreadable)?;
    if !pod["spec"].is_object() {
        return Err(Failure::invalid("pod_json: must be a Pod, with a spec"));
    }
    let labels: Option<Labels> =
        serde_json::from_value(pod["metadata"]["labels"].clone()).map_err(unreadable)?;
    let namespace = or_default(pod["metadata"]["namespace"].as_str().unwrap_or_default());
    let patched = RuleSet::new(ledger.rules(Some(&[namespace]), None).await?).patch(
        namespace,
        &labels.unwrap_or_default(),
        &pod,
    );
    Ok(pb::SchedulingPatches {
        patch_json: patched.patch.to_string(),
        applied_rules: patched.applied,
    })
}
