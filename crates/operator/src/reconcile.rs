//! One pass over one GPUManager.

use std::collections::BTreeSet;
use std::time::{Instant, SystemTime};

use berth_manifest::{items, text};
use berth_model::time::format_span;
use berth_runtime::describe;
use berth_settings::OperatorSettings;
use serde_json::{Value, json};

use crate::operations::{Overruled, title};
use crate::render::{DIGEST, IMAGE, Part, Renderer, Stage, named};
use crate::secrets::Secrets;
use crate::spec::DataPolicy;
use crate::status::{Lag, Phase, Verdict, condition_of, lag};
use crate::{Cluster, Failure, Manager, OWNER, Operations};

const FINALIZER: &str = "berth.dev/installed";
/// After so many failed passes it is called failed, and counts no further.
const RETRIES: u64 = 5;

pub struct Reconciler {
    settings: OperatorSettings,
    overruled: Overruled,
    unreachable_since: Option<Instant>,
}

pub enum Target<'a> {
    Reachable(&'a dyn Cluster),
    /// Its kubeconfig is missing or refused, which blocks no deletion.
    Gone(String),
    /// An older GPUManager names it too.
    Taken(String),
}

impl Reconciler {
    pub fn new(settings: OperatorSettings) -> Self {
        Self { settings, overruled: Overruled::new(), unreachable_since: None }
    }

    /// For a GPUManager in `home` that is to be installed in `cluster`. Gives whether it has settled.
    pub async fn pass(
        &mut self,
        home: &dyn Cluster,
        cluster: &dyn Cluster,
        object: &Value,
    ) -> Result<bool, Failure> {
        self.pass_with(home, Target::Reachable(cluster), object).await
    }

    pub(crate) async fn pass_with(
        &mut self,
        home: &dyn Cluster,
        target: Target<'_>,
        object: &Value,
    ) -> Result<bool, Failure> {
        let manager = Manager::read(object, &self.settings);
        let is_held = items(&object["metadata"]["finalizers"]).iter().any(|own| own == FINALIZER);
        let verdict = match (object["metadata"]["deletionTimestamp"].is_string(), &manager, target)
        {
            (true, ..) if !is_held => return Ok(true),
            (_, Err(error), _) => Verdict::new(Phase::Failed, "InvalidSpec", describe(&**error)),
            (true, Ok(manager), Target::Reachable(cluster)) => {
                match self.remove(cluster, manager).await {
                    None => return set_finalizer(home, object, false).await.map(|()| true),
                    Some(verdict) => verdict,
                }
            }
            (true, ..) => return set_finalizer(home, object, false).await.map(|()| true),
            (false, _, Target::Gone(why)) => Verdict::new(Phase::Failed, "NoCluster", why),
            (false, _, Target::Taken(other)) => idle(&other),
            (false, Ok(manager), Target::Reachable(cluster)) => {
                if !is_held {
                    set_finalizer(home, object, true).await?;
                }
                self.install(cluster, manager, object)
                    .await
                    .unwrap_or_else(|failure| failed(object, failure))
            }
        };
        let status = verdict.status(object, manager.as_ref().map_or("", |own| &own.image));
        if status != object["status"] {
            home.set_status(object, status)
                .await
                .map_err(Failure::of("writing the status of", object))?;
        }
        Ok(matches!(verdict.phase, Phase::Running | Phase::Idle | Phase::Failed))
    }

    async fn install(
        &mut self,
        cluster: &dyn Cluster,
        manager: &Manager,
        object: &Value,
    ) -> Result<Verdict, Failure> {
        if let Err(error) = manager.check_settings() {
            return Ok(Verdict::new(Phase::Failed, "InvalidSpec", describe(&*error)));
        }
        let operations = Operations { cluster, owner: &manager.name };
        if let Some(other) = claim(&operations, manager).await? {
            return Ok(idle(&other));
        }
        let secrets = Secrets::gather(&operations, manager).await?;
        let parts_with = |image: &str| Renderer { manager, secrets: &secrets, image }.parts();
        let running = object["status"]["image"].as_str();
        let old = running.filter(|running| *running != manager.image);

        let (parts, mut lags, mut failures) =
            (parts_with(&manager.image), Vec::<(Stage, Lag)>::new(), Vec::new());
        let begun = if old.is_some() {
            stages_begun(&operations, &parts, &manager.image).await?
        } else {
            BTreeSet::new()
        };
        for (at, mut part) in parts.into_iter().enumerate() {
            let stage = part.stage;
            // It waits for every step before it, and is meanwhile kept as it was.
            let is_held = !begun.contains(&stage)
                && (!failures.is_empty()
                    || lags.iter().any(|(of, _)| (Stage::Migrations..stage).contains(of)));
            match (old, stage) {
                (Some(_), Stage::Migrations) => part.is_wanted = !begun.contains(&Stage::Services),
                (Some(old), Stage::Services | Stage::Agents) if is_held => {
                    let live = operations.find(&part.object).await?.unwrap_or_default();
                    part =
                        parts_with(live["metadata"]["annotations"][IMAGE].as_str().unwrap_or(old))
                            .swap_remove(at);
                }
                _ => {}
            }
            match self.settle(&operations, &part).await {
                Ok(lag) => lags.extend(lag.map(|lag| (stage, lag))),
                Err(failure) if failure.is_unreachable => return Err(failure),
                Err(failure) => failures.push(failure),
            }
        }
        if let Some(first) = failures.first() {
            let others = if failures.len() > 1 {
                format!("; {} more failed", failures.len() - 1)
            } else {
                String::new()
            };
            return Err(Failure::new(format!(
                "{}{others}; the other objects are applied, and go with this GPUManager",
                first.message
            )));
        }
        Ok(match old {
            Some(_) if !lags.is_empty() => self.upgrading(object, &lags),
            _ => standing(running.is_some(), &lags),
        })
    }

    async fn settle(
        &mut self,
        operations: &Operations<'_>,
        part: &Part,
    ) -> Result<Option<Lag>, Failure> {
        if !part.is_wanted {
            return if part.is_data() {
                Ok(None)
            } else {
                operations.delete(&part.object).await.map(|_| None)
            };
        }
        // A Job's pod cannot be changed.
        if part.stage == Stage::Migrations
            && let Some(live) = operations.find(&part.object).await?
            && live["metadata"]["annotations"][DIGEST]
                != part.object["metadata"]["annotations"][DIGEST]
        {
            operations.delete(&live).await?;
        }
        Ok(lag(&operations.ensure(&part.object, &mut self.overruled).await?))
    }

    fn upgrading(&self, object: &Value, lags: &[(Stage, Lag)]) -> Verdict {
        let (stage, lag) = lags.iter().find(|(stage, _)| *stage > Stage::Base).unwrap_or(&lags[0]);
        let step = match stage {
            Stage::Base => "Stores",
            Stage::Migrations => "Migrations",
            Stage::Services => "Services",
            Stage::Agents => "Agents",
        };
        let timed = condition_of(object, "Upgrading").filter(|own| {
            own["reason"] == step && own["observedGeneration"] == object["metadata"]["generation"]
        });
        let since =
            timed.and_then(|own| humantime::parse_rfc3339(text(&own["lastTransitionTime"])).ok());
        let (limit, step_name) = (self.settings.step_timeout, step.to_lowercase());
        let verdict = match since.is_some_and(|since| since + limit < SystemTime::now()) {
            false => Verdict::new(
                Phase::Upgrading,
                "Upgrading",
                format!("upgrading the {step_name}: {}", lag.message),
            ),
            true => {
                let limit = format_span(limit.as_secs_f64());
                let reason = format!(
                    "the upgrade has stopped at the {step_name}, not ready after {limit}: {}; it goes on once they are",
                    lag.message
                );
                Verdict::new(Phase::Failed, "UpgradeStalled", reason)
            }
        };
        Verdict { step: Some(step), ..verdict }
    }

    /// `None` once nothing is left, or the cluster has been out of reach for too long.
    async fn remove(&mut self, cluster: &dyn Cluster, manager: &Manager) -> Option<Verdict> {
        let outcome = remove_all(&Operations { cluster, owner: &manager.name }, manager).await;
        let is_unreachable = outcome.as_ref().is_err_and(|failure| failure.is_unreachable)
            && manager.spec.cluster_name.is_some();
        self.unreachable_since =
            is_unreachable.then(|| self.unreachable_since.unwrap_or_else(Instant::now));
        if self.unreachable_since.is_some_and(|since| since.elapsed() >= self.settings.gone_after) {
            tracing::warn!(
                manager = manager.name,
                "its cluster is taken to be gone, and whatever is there is left"
            );
            return None;
        }
        let reason = outcome.map_or_else(
            |failure| Some(failure.message),
            |left| Some(format!("waiting for {} to go", left?)),
        )?;
        Some(Verdict::new(Phase::Deleting, "Deleting", reason))
    }
}

async fn set_finalizer(home: &dyn Cluster, object: &Value, is_held: bool) -> Result<(), Failure> {
    let others =
        items(&object["metadata"]["finalizers"]).iter().map(text).filter(|own| *own != FINALIZER);
    let finalizers: Vec<&str> = others.chain(is_held.then_some(FINALIZER)).collect();
    let patch = json!({"metadata": {"finalizers": finalizers, "resourceVersion": object["metadata"]["resourceVersion"]}});
    home.merge(object, patch).await.map_err(Failure::of("changing the finalizer of", object))
}

/// Gives the GPUManager that has the cluster, if that is another. The namespace, and the CRDs in
/// another cluster, are made if they are missing and never deleted, since they hold others' objects.
async fn claim(operations: &Operations<'_>, manager: &Manager) -> Result<Option<String>, Failure> {
    let anchor = Renderer { manager, secrets: &Secrets::default(), image: "" }.anchor();
    if let Some(live) = operations.find(&anchor).await? {
        return Ok(live["metadata"]["annotations"][OWNER]
            .as_str()
            .filter(|own| *own != manager.name)
            .map(str::to_owned));
    }
    let mut needed = vec![named("v1", "Namespace", "", &manager.namespace)];
    needed[0]["metadata"]["labels"] = json!({"pod-security.kubernetes.io/enforce": "privileged"});
    if manager.spec.cluster_name.is_some() {
        let crds: Vec<Value> =
            serde_saphyr::from_multiple(berth_kube::CRDS).expect("the CRDs are YAML");
        needed.extend(crds.into_iter().filter(|own| own["spec"]["names"]["kind"] != "GPUManager"));
    }
    for object in needed.iter().chain([&anchor]) {
        if *object == anchor || operations.find(object).await?.is_none() {
            operations.cluster.create(object).await.map_err(Failure::of("creating", object))?;
        }
    }
    Ok(None)
}

async fn stages_begun(
    operations: &Operations<'_>,
    parts: &[Part],
    image: &str,
) -> Result<BTreeSet<Stage>, Failure> {
    let mut begun = BTreeSet::new();
    for part in parts {
        if part.stage >= Stage::Services
            && operations
                .find(&part.object)
                .await?
                .is_some_and(|live| live["metadata"]["annotations"][IMAGE] == image)
        {
            begun.insert(part.stage);
        }
    }
    Ok(begun)
}

/// Gives an object that has yet to go. The anchor goes last, so that no other GPUManager starts early.
async fn remove_all(
    operations: &Operations<'_>,
    manager: &Manager,
) -> Result<Option<String>, Failure> {
    let (renderer, mut left) =
        (Renderer { manager, secrets: &Secrets::default(), image: "" }, None);
    let mut parts = renderer.parts();
    parts.retain(|part| !part.is_data() || manager.spec.data_policy == DataPolicy::Delete);
    for part in parts.iter().rev() {
        if !operations.delete(&part.object).await? {
            left = Some(title(&part.object));
        }
    }
    if left.is_none() && !operations.delete(&renderer.anchor()).await? {
        left = Some(title(&renderer.anchor()));
    }
    Ok(left)
}

fn idle(other: &str) -> Verdict {
    Verdict::new(
        Phase::Idle,
        "ClusterTaken",
        format!("GPUManager {other:?} has this cluster; this one takes over when that is deleted"),
    )
}

fn failed(object: &Value, Failure { message, is_unreachable }: Failure) -> Verdict {
    let tried = object["status"]["retryCount"].as_u64().unwrap_or(0);
    let phase = match (tried < RETRIES, object["status"]["image"].is_string()) {
        (true, false) => Phase::Pending,
        (true, true) => Phase::Unhealthy,
        (false, _) => Phase::Failed,
    };
    Verdict {
        retry_count: (tried + 1).min(RETRIES),
        ..Verdict::new(phase, if is_unreachable { "Unreachable" } else { "ApplyFailed" }, message)
    }
}

fn standing(has_run: bool, lags: &[(Stage, Lag)]) -> Verdict {
    let Some((_, first)) = lags.first() else { return Verdict::new(Phase::Running, "Ready", "") };
    match lags.iter().find(|(_, lag)| lag.is_rolling) {
        _ if !has_run => Verdict::new(Phase::Pending, "Starting", &first.message),
        Some((_, lag)) => Verdict::new(Phase::Upgrading, "RollingOut", &lag.message),
        None => Verdict::new(Phase::Unhealthy, "PodsUnavailable", &first.message),
    }
}
