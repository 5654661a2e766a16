//! Watches GPUManagers. Each has a task and a client of its own, so that none can delay another or
//! reach another's cluster.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use berth_kube::resources::MANAGER;
use berth_kube::{Api, Sighting};
use berth_manifest::text;
use berth_settings::OperatorSettings;
use serde_json::Value;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;

use crate::reconcile::Target;
use crate::{Cluster, Failure, Reconciler, kubeconfig};

const LOOK_EVERY: Duration = Duration::from_secs(5);
const LOOK_WHILE_CHANGING: Duration = Duration::from_secs(1);

#[derive(Clone, PartialEq)]
struct Cue {
    /// What tells it from others, and what its author may change.
    metadata: (Value, Value, Value),
    /// An older one that names the same cluster.
    rival: Option<String>,
}

struct Worker {
    object: Value,
    cues: watch::Sender<Option<Cue>>,
    _task: JoinSet<()>,
}

/// Never returns. `is_watching` says whether GPUManagers can be seen.
pub async fn run(home: Api, settings: OperatorSettings, is_watching: Arc<AtomicBool>) {
    let (sender, mut sightings) = mpsc::channel(64);
    let _watch = JoinSet::from_iter([berth_kube::watch(home.clone(), MANAGER, (), sender)]);
    let (mut workers, mut trouble) = (Vec::<Worker>::new(), String::new());
    while let Some(((), sighting)) = sightings.recv().await {
        match sighting {
            Sighting::Current => is_watching.store(true, Ordering::Relaxed),
            Sighting::Trouble(error) => {
                is_watching.store(false, Ordering::Relaxed);
                if std::mem::replace(&mut trouble, error.to_string()) != trouble {
                    let hint = if error.code == 404 {
                        "; `berth crds | kubectl apply -f -` installs it"
                    } else {
                        ""
                    };
                    tracing::warn!("watching {MANAGER}: {error}{hint}");
                }
            }
            Sighting::Gone { uid, .. } => {
                workers.retain(|own| own.object["metadata"]["uid"] != *uid)
            }
            Sighting::Seen(object) => match workers
                .iter_mut()
                .find(|own| own.object["metadata"]["uid"] == object["metadata"]["uid"])
            {
                Some(worker) => worker.object = object,
                None => {
                    let (cues, cued) = watch::channel(None);
                    let _task = JoinSet::from_iter([work(
                        home.clone(),
                        settings.clone(),
                        object.clone(),
                        cued,
                    )]);
                    workers.push(Worker { object, cues, _task });
                }
            },
        }
        // Until all are listed, it is not known which is the oldest.
        if is_watching.load(Ordering::Relaxed) {
            cue(&mut workers);
        }
    }
}

fn cue(workers: &mut [Worker]) {
    workers.sort_by(|a, b| {
        text(&a.object["metadata"]["creationTimestamp"])
            .cmp(text(&b.object["metadata"]["creationTimestamp"]))
    });
    let has_begun = |object: &Value| object["metadata"]["finalizers"].is_array();
    for (at, Worker { object, cues, .. }) in workers.iter().enumerate() {
        let older = workers[..at]
            .iter()
            .find(|own| own.object["spec"]["clusterName"] == object["spec"]["clusterName"]);
        let rival = older
            .filter(|_| !has_begun(object))
            .map(|own| text(&own.object["metadata"]["name"]).to_owned());
        let metadata = &object["metadata"];
        let cue = Some(Cue {
            metadata: (
                metadata["uid"].clone(),
                metadata["generation"].clone(),
                metadata["deletionTimestamp"].clone(),
            ),
            rival,
        });
        cues.send_if_modified(|known| std::mem::replace(known, cue) != *known);
    }
}

struct Keeper {
    home: Api,
    namespace: String,
    reconciler: Reconciler,
    /// With the kubeconfig that it was made from.
    remote: Option<(String, Result<Api, String>)>,
}

async fn work(
    home: Api,
    settings: OperatorSettings,
    object: Value,
    mut cues: watch::Receiver<Option<Cue>>,
) {
    let mut keeper = Keeper {
        home,
        namespace: settings.namespace.clone(),
        reconciler: Reconciler::new(settings),
        remote: None,
    };
    let mut trouble = String::new();
    loop {
        let cue = cues.borrow_and_update().clone();
        let mut is_settled = true;
        if let Some(cue) = cue {
            let outcome = keeper.pass(&object, cue.rival).await;
            let message = outcome.as_ref().err().map(|own| own.message.clone()).unwrap_or_default();
            if std::mem::replace(&mut trouble, message) != trouble && !trouble.is_empty() {
                tracing::warn!(manager = text(&object["metadata"]["name"]), "{trouble}");
            }
            is_settled = outcome.unwrap_or(false);
        }
        let _ = tokio::time::timeout(
            if is_settled { LOOK_EVERY } else { LOOK_WHILE_CHANGING },
            cues.changed(),
        )
        .await;
    }
}

impl Keeper {
    async fn pass(&mut self, named: &Value, rival: Option<String>) -> Result<bool, Failure> {
        let found = self.home.get(named).await.map_err(Failure::of("reading", named))?;
        let Some(object) = found.filter(|own| own["metadata"]["uid"] == named["metadata"]["uid"])
        else {
            return Ok(true);
        };
        let target = match (rival, object["spec"]["clusterName"].as_str()) {
            (Some(rival), _) if object["metadata"]["finalizers"].is_null() => Target::Taken(rival),
            (_, None) => Target::Reachable(&self.home),
            (_, Some(name)) => {
                let secret = format!("spec.clusterName: the Secret {}/{name}", self.namespace);
                match kubeconfig::read(&self.home, &self.namespace, name).await? {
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
        self.reconciler.pass_with(&self.home, target, &object).await
    }
}
