//! What must hold of the fake and of a real API server alike.

use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use berth_kube::ApiError;
use berth_operator::{Cluster, FakeCluster, Operations, Reconciler};
use serde_json::{Value, json};

use super::*;
use crate::support::assert_mentions;
use crate::support::kube::Kube;
use crate::support::objects::yaml;

/// A cluster that fails every write after the first `writes_left`, and every write of `refused_kind`.
struct Faulty<'a> {
    inner: &'a dyn Cluster,
    writes_left: AtomicI64,
    refused_kind: &'a str,
}

impl<'a> Faulty<'a> {
    fn new(inner: &'a dyn Cluster, writes: i64, refused_kind: &'a str) -> Self {
        Self { inner, writes_left: writes.into(), refused_kind }
    }

    fn admit(&self, object: &Value) -> Result<(), ApiError> {
        let is_refused = self.writes_left.fetch_sub(1, Ordering::Relaxed) <= 0
            || object["kind"] == self.refused_kind;
        if is_refused {
            Err(ApiError { code: 403, message: "no more of those".into() })
        } else {
            Ok(())
        }
    }
}

#[async_trait]
impl Cluster for Faulty<'_> {
    async fn get(&self, object: &Value) -> Result<Option<Value>, ApiError> {
        self.inner.get(object).await
    }

    async fn create(&self, object: &Value) -> Result<(), ApiError> {
        self.admit(object)?;
        self.inner.create(object).await
    }

    async fn apply(&self, object: &Value) -> Result<Value, ApiError> {
        self.admit(object)?;
        self.inner.apply(object).await
    }

    async fn merge(&self, object: &Value, patch: Value) -> Result<(), ApiError> {
        self.admit(object)?;
        self.inner.merge(object, patch).await
    }

    async fn delete(&self, object: &Value) -> Result<(), ApiError> {
        self.admit(object)?;
        self.inner.delete(object).await
    }

    async fn set_status(&self, object: &Value, status: Value) -> Result<(), ApiError> {
        self.admit(object)?;
        self.inner.set_status(object, status).await
    }
}

/// Reconciles once, as a newly started operator. Returns the status, or null if the GPUManager is gone.
async fn reconcile_with(cluster: &dyn Cluster, settings: OperatorSettings) -> Value {
    let read = async || cluster.get(&manager("m", "")).await.unwrap().unwrap_or_default();
    let before = read().await;
    if !before.is_null() {
        let _ = Reconciler::new(settings).reconcile(cluster, cluster, &before).await;
    }
    read().await["status"].take()
}

async fn reconcile(cluster: &dyn Cluster) -> Value {
    reconcile_with(cluster, settings()).await
}

async fn change(cluster: &dyn Cluster, spec: Value) {
    cluster.merge(&manager("m", ""), json!({"spec": spec})).await.unwrap();
}

async fn live(cluster: &dyn Cluster, kind: &str, name: &str) -> Value {
    cluster.get(&workload(kind, name)).await.unwrap().unwrap_or_default()
}

/// The kind and name of each of an install's objects that exists.
async fn present(cluster: &dyn Cluster) -> Vec<String> {
    let mut found = Vec::new();
    for object in berth_operator::render(&manager("m", ""), &settings()).await.unwrap() {
        let live = cluster
            .get(&object)
            .await
            .unwrap()
            .filter(|object| object["metadata"]["deletionTimestamp"].is_null());
        if live.is_some() {
            found.push(format!(
                "{} {}",
                object["kind"].as_str().unwrap(),
                object["metadata"]["name"].as_str().unwrap()
            ));
        }
    }
    found
}

async fn operations_may_be_repeated_and_spare_others_objects(cluster: &dyn Cluster) {
    cluster.create(&object("v1", "Namespace", "berth-system")).await.unwrap();
    let operations = Operations { cluster, gpu_manager_name: "m" };
    let of_another = Operations { cluster, gpu_manager_name: "other" };
    let mut objects = berth_operator::render(&manager("m", ""), &settings()).await.unwrap();
    objects.retain(|object| {
        !["Secret", "MutatingWebhookConfiguration", "PersistentVolumeClaim"]
            .contains(&object["kind"].as_str().unwrap())
    });
    for wanted in &objects {
        assert!(operations.delete(wanted).await.unwrap());
        assert!(
            operations.get(wanted).await.is_err()
                && operations.diff(wanted).await.is_err()
                && operations.update(wanted).await.is_err()
        );
        let created = operations.ensure(wanted, &mut Default::default()).await.unwrap();
        assert_eq!(operations.ensure(wanted, &mut Default::default()).await.unwrap(), created);
        assert_eq!(operations.diff(wanted).await.unwrap(), []);
        assert!(of_another.delete(wanted).await.unwrap());
        assert_mentions(
            &of_another.ensure(wanted, &mut Default::default()).await.unwrap_err().message,
            &["left alone"],
        );

        let changed = wanted.clone().label("extra", "1");
        assert_eq!(operations.diff(&changed).await.unwrap()[0].field, "metadata.labels.extra");
        cluster.merge(wanted, json!({"metadata": {"labels": {"theirs": "1"}}})).await.unwrap();
        assert_eq!(operations.update(&changed).await.unwrap()["metadata"]["labels"]["extra"], "1");
        let labels = operations.update(wanted).await.unwrap()["metadata"]["labels"].take();
        assert_eq!((&labels["extra"], &labels["theirs"]), (&Value::Null, &json!("1")));
        assert!(
            operations.delete(wanted).await.unwrap()
                && operations.find(wanted).await.unwrap().is_none()
        );
    }
    cluster.set_status(&manager("gone", ""), json!({"phase": "Running"})).await.unwrap();
}

async fn it_installs_fails_and_recovers(cluster: &dyn Cluster) {
    cluster.create(&manager("m", "")).await.unwrap();
    let refusing = Faulty::new(cluster, i64::MAX, "Deployment");
    for attempt in 1..=7 {
        let status = reconcile(&refusing).await;
        assert_eq!(
            (&status["phase"], &status["retryCount"]),
            (&json!(if attempt > 5 { "Failed" } else { "Pending" }), &json!(attempt.min(5)))
        );
        assert_mentions(
            status["reason"].as_str().unwrap(),
            &["Deployment berth-", "no more of those", "the other objects are applied"],
        );
    }
    let status = reconcile(cluster).await;
    assert_eq!(
        (&status["phase"], &status["retryCount"], &status["version"]),
        (&json!("Pending"), &json!(0), &Value::Null)
    );
    assert_eq!(present(cluster).await.len(), 39);
    report_all_ready(cluster).await;
    let status = reconcile(cluster).await;
    assert_eq!(
        (&status["phase"], &status["version"], &status["observedGeneration"]),
        (&json!("Running"), &json!(env!("CARGO_PKG_VERSION")), &json!(1))
    );
    assert_eq!(status["conditions"][0]["status"], "True");

    let watched = Faulty::new(cluster, 0, "");
    reconcile(&watched).await;
    assert_eq!(watched.writes_left.into_inner(), 0, "it wrote though it had settled");
}

async fn it_repairs_drift_and_reports_health(cluster: &dyn Cluster) {
    report(cluster, "DaemonSet", "agent", 1).await;
    let status = reconcile(cluster).await;
    assert_eq!(
        (&status["phase"], &status["reason"]),
        (&json!("Unhealthy"), &json!("DaemonSet berth-agent has 2 of 3 pods available"))
    );
    report(cluster, "DaemonSet", "agent", 0).await;
    assert_eq!(reconcile(cluster).await["phase"], "Running");

    let before = live(cluster, "DaemonSet", "agent").await;
    for edit in [json!({"image": "berth:v0.9"}), json!({"resources": {"requests": {"cpu": "3"}}})] {
        let mut template = before["spec"]["template"].clone();
        json_patch::merge(&mut template["spec"]["containers"][0], &edit);
        cluster.merge(&before, json!({"spec": {"template": template}})).await.unwrap();
        assert_eq!(reconcile(cluster).await["phase"], "Upgrading");
        assert_eq!(live(cluster, "DaemonSet", "agent").await["spec"], before["spec"]);
        report(cluster, "DaemonSet", "agent", 0).await;
        assert_eq!(reconcile(cluster).await["phase"], "Running");
    }
    cluster.delete(&before).await.unwrap();
    assert_eq!(reconcile(cluster).await["phase"], "Unhealthy");
    assert_eq!(live(cluster, "DaemonSet", "agent").await["spec"], before["spec"]);

    let gateway = live(cluster, "Deployment", "gateway").await;
    change(cluster, json!({"settings": {"policy": "spread"}, "nodeSelector": {"pool": "system"}, "resources": {"limits": {"cpu": 0.5}}})).await;
    reconcile(cluster).await;
    let rolled = live(cluster, "Deployment", "gateway").await;
    assert_ne!(rolled["spec"]["template"]["metadata"], gateway["spec"]["template"]["metadata"]);
    assert_eq!(live(cluster, "DaemonSet", "agent").await["spec"], before["spec"]);
    report_all_ready(cluster).await;
    assert_eq!(reconcile(cluster).await["phase"], "Running");
    change(cluster, json!({"settings": null, "nodeSelector": null, "resources": null})).await;
    reconcile(cluster).await;
    assert_eq!(live(cluster, "Deployment", "gateway").await["spec"], gateway["spec"]);
    report_all_ready(cluster).await;
}

async fn a_changed_kind_rolls_just_its_readers_and_a_bad_spec_nothing(cluster: &dyn Cluster) {
    let rolled_by = async |spec: &str| {
        let mut before = Vec::new();
        for service in SERVICES {
            before.push((service, live(cluster, "Deployment", service).await["spec"].take()));
        }
        change(cluster, yaml(&format!("{{{spec}}}"))).await;
        let reason = reconcile(cluster).await["reason"].to_string();
        let mut rolled = Vec::new();
        for (service, spec) in before {
            if live(cluster, "Deployment", service).await["spec"] != spec {
                rolled.push(service);
            }
        }
        (rolled, reason)
    };
    let row = |more: &str| format!("workloadKinds: [{{{SWEEP}, {more}}}]");
    for spec in [row("gang: Always"), row("gang: WithQueue"), "workloadKinds: null".into()] {
        assert_eq!(rolled_by(&spec).await.0, ["pod-assignment", "kube-bridge"]);
    }
    for (spec, words) in [
        (&*row("gang: Sometimes"), "spec.workloadKinds"),
        ("workloadKinds: null, tls: {secretName: absent}", "spec.tls.secretName"),
    ] {
        let (rolled, reason) = rolled_by(spec).await;
        assert_eq!(rolled, [""; 0]);
        assert_mentions(&reason, &[words]);
    }
    change(cluster, json!({"tls": null})).await;
    report_all_ready(cluster).await;
    assert_eq!(reconcile(cluster).await["phase"], "Running");
}

async fn it_upgrades_in_order_and_stops_at_a_step_that_is_not_ready(cluster: &dyn Cluster) {
    let versions = async || {
        let gateway = live(cluster, "Deployment", "gateway").await;
        let agents = live(cluster, "DaemonSet", "agent").await;
        [gateway, agents].map(|object| image_of(&object) == "berth:v2")
    };
    change(cluster, json!({"version": "typo"})).await;
    reconcile(cluster).await;
    change(cluster, json!({"version": "v2"})).await;
    assert_mentions(
        reconcile(cluster).await["reason"].as_str().unwrap(),
        &["upgrading the migrations"],
    );
    assert_eq!(
        (image_of(&live(cluster, "Job", "migrate").await), versions().await),
        ("berth:v2", [false, false])
    );

    report(cluster, "Job", "migrate", 0).await;
    assert_eq!(
        (reconcile(cluster).await["conditions"][1]["reason"].take(), versions().await),
        (json!("Services"), [true, false])
    );
    let status =
        reconcile_with(cluster, OperatorSettings { step_timeout: Duration::ZERO, ..settings() })
            .await;
    assert_eq!(
        (&status["phase"], &status["version"], versions().await),
        (&json!("Failed"), &json!(env!("CARGO_PKG_VERSION")), [true, false])
    );
    assert_mentions(
        status["reason"].as_str().unwrap(),
        &["stopped at the services", "Deployment berth-gateway"],
    );

    report_all_ready(cluster).await;
    assert_eq!(
        (reconcile(cluster).await["phase"].take(), versions().await),
        (json!("Upgrading"), [true, true])
    );
    report(cluster, "DaemonSet", "agent", 0).await;
    let status = reconcile(cluster).await;
    assert_eq!((&status["phase"], &status["version"]), (&json!("Running"), &json!("v2")));
    assert!(live(cluster, "Job", "migrate").await.is_null());
}

async fn removal_keeps_the_data_by_default(cluster: &dyn Cluster) {
    cluster.delete(&manager("m", "")).await.unwrap();
    assert_eq!(
        (reconcile(cluster).await, present(cluster).await),
        (Value::Null, vec!["PersistentVolumeClaim berth-postgres".to_owned()])
    );
    cluster.create(&manager("m", "dataPolicy: Delete")).await.unwrap();
    assert_eq!(
        (reconcile(cluster).await["retryCount"].take(), present(cluster).await.len()),
        (json!(0), 39)
    );
    cluster.delete(&manager("m", "")).await.unwrap();
    assert_eq!((reconcile(cluster).await, present(cluster).await), (Value::Null, Vec::new()));
}

async fn check(cluster: &dyn Cluster) {
    operations_may_be_repeated_and_spare_others_objects(cluster).await;
    it_installs_fails_and_recovers(cluster).await;
    it_repairs_drift_and_reports_health(cluster).await;
    a_changed_kind_rolls_just_its_readers_and_a_bad_spec_nothing(cluster).await;
    it_upgrades_in_order_and_stops_at_a_step_that_is_not_ready(cluster).await;
    removal_keeps_the_data_by_default(cluster).await;
}

#[tokio::test]
async fn the_fake_keeps_the_contract() {
    check(&FakeCluster::default()).await;
}

#[test]
fn a_real_api_server_keeps_the_contract() {
    let Some(kube) = Kube::with_crds("") else { return };
    kube.runtime.block_on(check(&kube.api));
}

#[tokio::test]
#[ignore = "it takes minutes; scripts/test-long runs it"]
async fn an_operator_that_is_cut_off_after_any_write_ends_in_the_same_state() {
    for writes in 1..=37 {
        let cluster = FakeCluster::default();
        cluster.create(&manager("m", "version: v1, dataPolicy: Delete")).await.unwrap();
        for version in ["v1", "v2"] {
            change(&cluster, json!({"version": version})).await;
            for _ in 0..4 {
                reconcile(&Faulty::new(&cluster, writes, "")).await;
                reconcile(&cluster).await;
                report_all_ready(&cluster).await;
            }
            let status = reconcile(&cluster).await;
            assert_eq!(
                (&status["phase"], &status["version"], present(&cluster).await.len()),
                (&json!("Running"), &json!(version), 39),
                "{writes}"
            );
        }
        cluster.delete(&manager("m", "")).await.unwrap();
        reconcile(&Faulty::new(&cluster, writes, "")).await;
        assert_eq!(
            (reconcile(&cluster).await, cluster.applied()),
            (Value::Null, Vec::new()),
            "{writes}"
        );
    }
}
