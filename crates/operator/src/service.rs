//! Watches GPUManagers. Each has a task and a client of its own, so that none can delay another or
//! reach another's cluster.
//!
//! The management cluster is the one that stores the GPUManagers.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use berth_kube::resources::MANAGER;
use berth_kube::{Api, WatchEvent};
use berth_settings::OperatorSettings;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time};
use serde_json::Value;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;

use crate::object::{metadata, name};
use crate::reconcile::Target;
use crate::{BoxFuture, Cluster, Failure, Reconciler, kubeconfig};

const SETTLED_INTERVAL: Duration = Duration::from_secs(5);
const UNSETTLED_INTERVAL: Duration = Duration::from_secs(1);

/// The fields of a GPUManager whose change starts a pass at once.
#[derive(Clone, PartialEq)]
struct Trigger {
    generation: Option<i64>,
    deletion_timestamp: Option<Time>,
    /// An older GPUManager that names the same cluster.
    conflicts_with: Option<String>,
}

/// A GPUManager as last seen, and the task that runs its controller.
struct Worker {
    metadata: ObjectMeta,
    cluster_name: Option<String>,
    triggers: watch::Sender<Option<Trigger>>,
    _task: JoinSet<()>,
}

/// Never returns. `is_watching` says whether the watch on GPUManagers works.
pub fn run(
    management: Api,
    settings: OperatorSettings,
    is_watching: Arc<AtomicBool>,
) -> BoxFuture<'static, ()> {
    Box::pin(async move {
        let (sender, mut events) = mpsc::channel(64);
        let _watch =
            JoinSet::from_iter([berth_kube::watch(management.clone(), MANAGER, (), sender)]);
        let mut workers = Vec::<Worker>::new();
        let mut last_error = String::new();
        while let Some(((), event)) = events.recv().await {
            match event {
                WatchEvent::Synced => is_watching.store(true, Ordering::Relaxed),
                WatchEvent::Failed(error) => {
                    is_watching.store(false, Ordering::Relaxed);
                    if std::mem::replace(&mut last_error, error.to_string()) != last_error {
                        let hint = if error.code == 404 {
                            "; `berth crds | kubectl apply -f -` installs it"
                        } else {
                            ""
                        };
                        tracing::warn!("watching {MANAGER}: {error}{hint}");
                    }
                }
                WatchEvent::Deleted { uid, .. } => {
                    workers.retain(|worker| worker.metadata.uid.as_ref() != Some(&uid))
                }
                WatchEvent::Applied(gpu_manager) => {
                    let metadata = metadata(&gpu_manager);
                    let cluster_name =
                        gpu_manager["spec"]["clusterName"].as_str().map(str::to_owned);
                    match workers.iter_mut().find(|worker| worker.metadata.uid == metadata.uid) {
                        Some(worker) => {
                            worker.metadata = metadata;
                            worker.cluster_name = cluster_name;
                        }
                        None => {
                            let (triggers, receiver) = watch::channel(None);
                            let controller = Controller::new(management.clone(), settings.clone());
                            let _task = JoinSet::from_iter([controller.run(gpu_manager, receiver)]);
                            workers.push(Worker { metadata, cluster_name, triggers, _task });
                        }
                    }
                }
            }
            // The oldest GPUManager is not known until all have been listed.
            if is_watching.load(Ordering::Relaxed) {
                send_triggers(&mut workers);
            }
        }
    })
}

fn send_triggers(workers: &mut [Worker]) {
    workers.sort_by(|a, b| a.metadata.creation_timestamp.cmp(&b.metadata.creation_timestamp));
    for (index, Worker { metadata, cluster_name, triggers, .. }) in workers.iter().enumerate() {
        let has_begun = metadata.finalizers.is_some();
        let older = workers[..index].iter().find(|other| other.cluster_name == *cluster_name);
        let trigger = Some(Trigger {
            generation: metadata.generation,
            deletion_timestamp: metadata.deletion_timestamp.clone(),
            conflicts_with: older
                .filter(|_| !has_begun)
                .and_then(|older| older.metadata.name.clone()),
        });
        triggers.send_if_modified(|last| std::mem::replace(last, trigger) != *last);
    }
}

/// Reconciles one GPUManager.
struct Controller {
    management: Api,
    namespace: String,
    reconciler: Reconciler,
    /// A remote cluster's kubeconfig, and the client made from that text.
    remote: Option<(String, Result<Api, String>)>,
}

impl Controller {
    fn new(management: Api, settings: OperatorSettings) -> Self {
        let namespace = settings.namespace.clone();
        Self { management, namespace, reconciler: Reconciler::new(settings), remote: None }
    }

    async fn run(mut self, gpu_manager: Value, mut triggers: watch::Receiver<Option<Trigger>>) {
        let mut last_error = String::new();
        loop {
            let trigger = triggers.borrow_and_update().clone();
            let mut is_settled = true;
            if let Some(trigger) = trigger {
                let result = self.reconcile(&gpu_manager, trigger.conflicts_with).await;
                let failure = result.as_ref().err();
                let message = failure.map(|failure| failure.message.clone()).unwrap_or_default();
                if std::mem::replace(&mut last_error, message) != last_error
                    && !last_error.is_empty()
                {
                    tracing::warn!(manager = name(&gpu_manager), "{last_error}");
                }
                is_settled = result.unwrap_or(false);
            }
            let interval = if is_settled { SETTLED_INTERVAL } else { UNSETTLED_INTERVAL };
            let _ = tokio::time::timeout(interval, triggers.changed()).await;
        }
    }

    async fn reconcile(
        &mut self,
        named: &Value,
        conflicts_with: Option<String>,
    ) -> Result<bool, Failure> {
        let found =
            self.management.get(named).await.map_err(Failure::from_api("reading", named))?;
        let Some(gpu_manager) = found.filter(|live| metadata(live).uid == metadata(named).uid)
        else {
            return Ok(true);
        };
        let target = match (conflicts_with, gpu_manager["spec"]["clusterName"].as_str()) {
            (Some(conflicts_with), _) if metadata(&gpu_manager).finalizers.is_none() => {
                Target::Conflict(conflicts_with)
            }
            (_, None) => Target::Reachable(&self.management),
            (_, Some(name)) => {
                let secret = format!("spec.clusterName: the Secret {}/{name}", self.namespace);
                match kubeconfig::read(&self.management, &self.namespace, name).await? {
                    None => Target::Gone(format!("{secret} was not found")),
                    Some(text) => {
                        let remote = match self.remote.take().filter(|(known, _)| *known == text) {
                            Some((_, remote)) => remote,
                            None => kubeconfig::connect(&text).await,
                        };
                        match &self.remote.insert((text, remote)).1 {
                            Ok(api) => Target::Reachable(api),
                            Err(why) => Target::Gone(format!("{secret} {why}")),
                        }
                    }
                }
            }
        };
        self.reconciler.reconcile_target(&self.management, target, &gpu_manager).await
    }
}
