//! One pass over one GPUManager.

use std::collections::BTreeSet;
use std::time::{Instant, SystemTime};

use berth_kube::crd::gpu_manager::DataPolicy;
use berth_model::time::format_span;
use berth_runtime::describe;
use berth_settings::OperatorSettings;
use k8s_openapi::api::core::v1::Namespace;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde_json::{Value, json};

use crate::names::{DIGEST_ANNOTATION, IMAGE_ANNOTATION, OWNER_ANNOTATION};
use crate::object::{annotation, metadata, title};
use crate::operations::PlatformOverrides;
use crate::render::{DesiredObject, Renderer, Stage};
use crate::rollout::{NotReady, check_rollout};
use crate::secrets::Secrets;
use crate::status::{Outcome, Phase, find_condition, status_of};
use crate::{Cluster, Failure, GpuManager, Operations};

const FINALIZER: &str = "berth.dev/installed";
/// After this many failed passes the phase is `Failed`, and `retryCount` stops growing.
const RETRIES: i64 = 5;

pub struct Reconciler {
    settings: OperatorSettings,
    overrides: PlatformOverrides,
    unreachable_since: Option<Instant>,
}

pub enum Target<'a> {
    Reachable(&'a dyn Cluster),
    /// The kubeconfig is missing or rejected. This does not block deletion.
    Gone(String),
    /// The named, older GPUManager has the same cluster.
    Conflict(String),
}

impl Reconciler {
    pub fn new(settings: OperatorSettings) -> Self {
        Self { settings, overrides: PlatformOverrides::new(), unreachable_since: None }
    }

    /// One pass for `gpu_manager_json`, which is stored in `management` and installs Berth in
    /// `cluster`. Returns whether the install has settled.
    pub async fn reconcile(
        &mut self,
        management: &dyn Cluster,
        cluster: &dyn Cluster,
        gpu_manager_json: &Value,
    ) -> Result<bool, Failure> {
        self.reconcile_target(management, Target::Reachable(cluster), gpu_manager_json).await
    }

    pub(crate) async fn reconcile_target(
        &mut self,
        management: &dyn Cluster,
        target: Target<'_>,
        gpu_manager_json: &Value,
    ) -> Result<bool, Failure> {
        let manager = GpuManager::read(gpu_manager_json, &self.settings);
        let metadata = metadata(gpu_manager_json);
        let has_finalizer = metadata.finalizers.iter().flatten().any(|name| name == FINALIZER);
        let is_deleted = metadata.deletion_timestamp.is_some();
        let outcome = match (is_deleted, &manager, target) {
            (true, ..) if !has_finalizer => return Ok(true),
            (_, Err(error), _) => Outcome::new(Phase::Failed, "InvalidSpec", describe(&**error)),
            (true, Ok(manager), Target::Reachable(cluster)) => {
                match self.remove(cluster, manager).await {
                    None => {
                        return set_finalizer(management, gpu_manager_json, false)
                            .await
                            .map(|()| true);
                    }
                    Some(outcome) => outcome,
                }
            }
            (true, ..) => {
                return set_finalizer(management, gpu_manager_json, false).await.map(|()| true);
            }
            (false, _, Target::Gone(why)) => Outcome::new(Phase::Failed, "NoCluster", why),
            (false, _, Target::Conflict(other)) => conflict(&other),
            (false, Ok(manager), Target::Reachable(cluster)) => {
                if !has_finalizer {
                    set_finalizer(management, gpu_manager_json, true).await?;
                }
                self.install(cluster, manager, gpu_manager_json)
                    .await
                    .unwrap_or_else(|failure| failed(gpu_manager_json, failure))
            }
        };
        let image = manager.as_ref().map_or("", |manager| &manager.image);
        let status = json!(outcome.status(gpu_manager_json, image));
        if status != gpu_manager_json["status"] {
            management
                .set_status(gpu_manager_json, status)
                .await
                .map_err(Failure::from_api("writing the status of", gpu_manager_json))?;
        }
        Ok(matches!(outcome.phase, Phase::Running | Phase::Conflict | Phase::Failed))
    }

    async fn install(
        &mut self,
        cluster: &dyn Cluster,
        manager: &GpuManager,
        gpu_manager_json: &Value,
    ) -> Result<Outcome, Failure> {
        if let Err(error) = manager.check() {
            return Ok(Outcome::new(Phase::Failed, "InvalidSpec", describe(&*error)));
        }
        let operations = Operations { cluster, gpu_manager_name: &manager.name };
        if let Some(other) = acquire_cluster(&operations, manager).await? {
            return Ok(conflict(&other));
        }
        let secrets = Secrets::load(&operations, manager).await?;
        let objects_with = |image: &str| Renderer { manager, secrets: &secrets, image }.objects();
        let running = status_of(gpu_manager_json).image;
        let old = running.as_deref().filter(|running| *running != manager.image);

        let objects = objects_with(&manager.image);
        let begun = if old.is_some() {
            stages_begun(&operations, &objects, &manager.image).await?
        } else {
            BTreeSet::new()
        };
        let mut not_ready = Vec::<(Stage, NotReady)>::new();
        let mut failures = Vec::new();
        for (index, mut desired) in objects.into_iter().enumerate() {
            let stage = desired.stage;
            // A stage waits for every earlier stage, and meanwhile keeps its old image.
            let is_waiting = !begun.contains(&stage)
                && (!failures.is_empty()
                    || not_ready
                        .iter()
                        .any(|(earlier, _)| (Stage::Migrations..stage).contains(earlier)));
            match (old, stage) {
                (Some(_), Stage::Migrations) => {
                    desired.is_wanted = !begun.contains(&Stage::Services)
                }
                (Some(old), Stage::Services | Stage::Agents) if is_waiting => {
                    let live = operations.find(&desired.object).await?.unwrap_or_default();
                    let image = annotation(&live, IMAGE_ANNOTATION).unwrap_or(old);
                    desired = objects_with(image).swap_remove(index);
                }
                _ => {}
            }
            match self.reconcile_object(&operations, &desired).await {
                Ok(workload) => not_ready.extend(workload.map(|workload| (stage, workload))),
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
            Some(_) if !not_ready.is_empty() => self.upgrading(gpu_manager_json, &not_ready),
            _ => steady_state(running.is_some(), &not_ready),
        })
    }

    async fn reconcile_object(
        &mut self,
        operations: &Operations<'_>,
        desired: &DesiredObject,
    ) -> Result<Option<NotReady>, Failure> {
        if !desired.is_wanted {
            return if desired.is_data() {
                Ok(None)
            } else {
                operations.delete(&desired.object).await.map(|_| None)
            };
        }
        // A Job's pod cannot be changed.
        if desired.stage == Stage::Migrations
            && let Some(live) = operations.find(&desired.object).await?
            && annotation(&live, DIGEST_ANNOTATION)
                != annotation(&desired.object, DIGEST_ANNOTATION)
        {
            operations.delete(&live).await?;
        }
        Ok(check_rollout(&operations.ensure(&desired.object, &mut self.overrides).await?))
    }

    fn upgrading(&self, gpu_manager_json: &Value, not_ready: &[(Stage, NotReady)]) -> Outcome {
        let (stage, workload) =
            not_ready.iter().find(|(stage, _)| *stage > Stage::Base).unwrap_or(&not_ready[0]);
        let step = match stage {
            Stage::Base => "Stores",
            Stage::Migrations => "Migrations",
            Stage::Services => "Services",
            Stage::Agents => "Agents",
        };
        let status = status_of(gpu_manager_json);
        let generation = metadata(gpu_manager_json).generation;
        let started_at = find_condition(&status, "Upgrading")
            .filter(|condition| {
                condition.reason.as_deref() == Some(step)
                    && condition.observed_generation == generation
            })
            .and_then(|condition| condition.last_transition_time.as_deref())
            .and_then(|time| humantime::parse_rfc3339(time).ok());
        let limit = self.settings.step_timeout;
        let step_name = step.to_lowercase();
        let outcome = if started_at.is_some_and(|started_at| started_at + limit < SystemTime::now())
        {
            let limit = format_span(limit.as_secs_f64());
            let message = format!(
                "the upgrade has stopped at the {step_name}, not ready after {limit}: {}; it goes on once they are",
                workload.message
            );
            Outcome::new(Phase::Failed, "UpgradeStalled", message)
        } else {
            let message = format!("upgrading the {step_name}: {}", workload.message);
            Outcome::new(Phase::Upgrading, "Upgrading", message)
        };
        Outcome { step: Some(step), ..outcome }
    }

    /// `None` once nothing is left, or the cluster has been out of reach for too long.
    async fn remove(&mut self, cluster: &dyn Cluster, manager: &GpuManager) -> Option<Outcome> {
        let result =
            remove_all(&Operations { cluster, gpu_manager_name: &manager.name }, manager).await;
        let is_unreachable = result.as_ref().is_err_and(|failure| failure.is_unreachable)
            && manager.spec.cluster_name.is_some();
        self.unreachable_since =
            is_unreachable.then(|| self.unreachable_since.unwrap_or_else(Instant::now));
        if self
            .unreachable_since
            .is_some_and(|since| since.elapsed() >= self.settings.unreachable_cluster_timeout)
        {
            tracing::warn!(
                manager = manager.name,
                "its cluster is assumed to be gone, so nothing is removed from it"
            );
            return None;
        }
        let message = match result {
            Ok(remaining) => format!("waiting for {} to go", remaining?),
            Err(failure) => failure.message,
        };
        Some(Outcome::new(Phase::Deleting, "Deleting", message))
    }
}

async fn set_finalizer(
    management: &dyn Cluster,
    gpu_manager_json: &Value,
    is_set: bool,
) -> Result<(), Failure> {
    let ObjectMeta { finalizers, resource_version, .. } = metadata(gpu_manager_json);
    let mut finalizers = finalizers.unwrap_or_default();
    finalizers.retain(|name| name != FINALIZER);
    if is_set {
        finalizers.push(FINALIZER.to_owned());
    }
    let patch =
        json!({"metadata": {"finalizers": finalizers, "resourceVersion": resource_version}});
    management
        .merge(gpu_manager_json, patch)
        .await
        .map_err(Failure::from_api("changing the finalizer of", gpu_manager_json))
}

/// Takes the cluster for `manager`, or returns the other GPUManager that owns the cluster.
///
/// Creates the namespace, and a remote cluster's CRDs, if they are missing. They are never deleted,
/// since they hold other people's objects.
async fn acquire_cluster(
    operations: &Operations<'_>,
    manager: &GpuManager,
) -> Result<Option<String>, Failure> {
    let ownership_marker =
        Renderer { manager, secrets: &Secrets::default(), image: "" }.ownership_marker();
    if let Some(live) = operations.find(&ownership_marker).await? {
        let owner = annotation(&live, OWNER_ANNOTATION);
        return Ok(owner.filter(|owner| *owner != manager.name).map(str::to_owned));
    }
    let pod_security = ("pod-security.kubernetes.io/enforce".into(), "privileged".into());
    let namespace = Namespace {
        metadata: ObjectMeta {
            name: Some(manager.namespace.clone()),
            labels: Some([pod_security].into()),
            ..ObjectMeta::default()
        },
        ..Namespace::default()
    };
    let mut needed = vec![json!(namespace)];
    if manager.spec.cluster_name.is_some() {
        let crds = berth_kube::crd::definitions().into_iter();
        needed.extend(crds.filter(|crd| crd["spec"]["names"]["kind"] != "GPUManager"));
    }
    for object in needed.iter().chain([&ownership_marker]) {
        if *object == ownership_marker || operations.find(object).await?.is_none() {
            operations
                .cluster
                .create(object)
                .await
                .map_err(Failure::from_api("creating", object))?;
        }
    }
    Ok(None)
}

async fn stages_begun(
    operations: &Operations<'_>,
    objects: &[DesiredObject],
    image: &str,
) -> Result<BTreeSet<Stage>, Failure> {
    let mut begun = BTreeSet::new();
    for desired in objects {
        if desired.stage >= Stage::Services
            && operations
                .find(&desired.object)
                .await?
                .is_some_and(|live| annotation(&live, IMAGE_ANNOTATION) == Some(image))
        {
            begun.insert(desired.stage);
        }
    }
    Ok(begun)
}

/// Returns an object that is not yet gone. The ownership marker is deleted last, so that no other
/// GPUManager starts early.
async fn remove_all(
    operations: &Operations<'_>,
    manager: &GpuManager,
) -> Result<Option<String>, Failure> {
    let renderer = Renderer { manager, secrets: &Secrets::default(), image: "" };
    let mut remaining = None;
    let mut objects = renderer.objects();
    objects.retain(|desired| !desired.is_data() || manager.spec.data_policy == DataPolicy::Delete);
    for desired in objects.iter().rev() {
        if !operations.delete(&desired.object).await? {
            remaining = Some(title(&desired.object));
        }
    }
    if remaining.is_none() && !operations.delete(&renderer.ownership_marker()).await? {
        remaining = Some(title(&renderer.ownership_marker()));
    }
    Ok(remaining)
}

fn conflict(other: &str) -> Outcome {
    Outcome::new(
        Phase::Conflict,
        "ClusterTaken",
        format!("GPUManager {other:?} has this cluster; this one takes over when that is deleted"),
    )
}

fn failed(gpu_manager_json: &Value, Failure { message, is_unreachable }: Failure) -> Outcome {
    let status = status_of(gpu_manager_json);
    let tried = status.retry_count.unwrap_or(0);
    let phase = match (tried < RETRIES, status.image.is_some()) {
        (true, false) => Phase::Pending,
        (true, true) => Phase::Unhealthy,
        (false, _) => Phase::Failed,
    };
    Outcome {
        retry_count: (tried + 1).min(RETRIES),
        ..Outcome::new(phase, if is_unreachable { "Unreachable" } else { "ApplyFailed" }, message)
    }
}

fn steady_state(has_run: bool, not_ready: &[(Stage, NotReady)]) -> Outcome {
    let Some((_, first)) = not_ready.first() else {
        return Outcome::new(Phase::Running, "Ready", "");
    };
    match not_ready.iter().find(|(_, workload)| workload.is_rolling) {
        _ if !has_run => Outcome::new(Phase::Pending, "Starting", &first.message),
        Some((_, workload)) => Outcome::new(Phase::Upgrading, "RollingOut", &workload.message),
        None => Outcome::new(Phase::Unhealthy, "PodsUnavailable", &first.message),
    }
}
