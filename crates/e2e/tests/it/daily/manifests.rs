//! A Job's policies for failure, and a container's probes and hooks.

use serde_json::{Value, json};

use super::{report, until_state};
use crate::support::agent::{Agent, SharedDir, until_file};
use crate::support::cluster::Cluster;
use crate::support::objects::*;
use crate::support::{assert_mentions, eventually, tools};

#[test]
fn a_jobs_failure_policy_decides_by_exit_code() {
    let cluster = Cluster::start();
    let _agent = Agent::joined(&cluster, "n1", "");
    let shared = SharedDir::new();
    let rules = "podFailurePolicy: {rules: [
        {action: FailIndex, onExitCodes: {operator: In, values: [41]}},
        {action: Ignore, onExitCodes: {operator: In, values: [42]}},
        {action: FailJob, onExitCodes: {operator: In, values: [43]}}]}";
    let indexed = |name: &str, spec: &str, cases: &str| {
        let script = format!(
            "echo $JOB_COMPLETION_INDEX >>{name}; case $JOB_COMPLETION_INDEX in {cases} esac"
        );
        job(
            name,
            &format!("completionMode: Indexed, completions: 3, parallelism: 3, {spec}"),
            shared.pod("", "", &script),
        )
    };
    cluster.apply(&[
        indexed(
            "counted",
            &format!("backoffLimitPerIndex: 1, {rules}"),
            "0) exit 41;; 1) exit 1;;",
        ),
        indexed(
            "ignored",
            &format!("backoffLimitPerIndex: 0, {rules}"),
            "1) ! mkdir once || exit 42;;",
        ),
        indexed(
            "fatal",
            &format!("backoffLimitPerIndex: 5, {rules}"),
            "0) exit 43;; *) sleep 600;;",
        ),
        indexed(
            "enough",
            "backoffLimitPerIndex: 0, maxFailedIndexes: 1",
            "2) sleep 600;; *) exit 1;;",
        ),
    ]);
    let runs = |name: &str| {
        let mut runs = Vec::from_iter(shared.read(name).lines().map(str::to_owned));
        runs.sort();
        runs.join(" ")
    };
    assert_eq!(until_state(&cluster, "counted", "Failed")["failedIndexes"], "0-1");
    assert_eq!(runs("counted"), "0 1 1 2");
    until_state(&cluster, "ignored", "Succeeded");
    assert_eq!(runs("ignored"), "0 1 1 2");
    assert_eq!(until_state(&cluster, "fatal", "Failed")["reason"], "PodFailurePolicy");
    assert_eq!(until_state(&cluster, "enough", "Failed")["reason"], "MaxFailedIndexesExceeded");
    assert_eq!(report(&cluster, "enough-2")["reason"], "JobFailed");
    cluster.assert_audit_is_clean();
}

#[test]
fn probes_and_hooks_work_as_in_kubernetes() {
    let cluster = Cluster::start();
    let _agent = Agent::joined(&cluster, "n1", "");
    let shared = SharedDir::new();
    let exec = |script: &str| json!({"exec": {"command": ["sh", "-c", script]}});
    let probe = |action: Value| {
        action.with(json!({"periodSeconds": 1, "timeoutSeconds": 30, "failureThreshold": 1}))
    };
    let patient = |action: Value| probe(action).with(json!({"failureThreshold": 100}));
    let with = |name: &str, script: &str, fields: Value| {
        shared.pod(name, "", "").containers(&[shared.container("main", "", script).with(fields)])
    };
    let port = tools::free_port();
    let server = format!("exec /usr/bin/python3 -m http.server --bind 127.0.0.1 {port}");
    let sidecar = shared.container("helper", "", "sleep 1; touch helping; exec sleep 600");
    let sidecar = sidecar
        .with(json!({"restartPolicy": "Always", "startupProbe": patient(exec("test -e helping"))}));
    let hooks = json!({"lifecycle": {"postStart": exec("echo start >>hooks"), "preStop": exec("echo stop >>hooks")}});
    cluster.apply(&[
        with("live", "exec sleep 600", json!({"livenessProbe": probe(exec("test ! -e hung"))})),
        with(
            "ready",
            &server,
            json!({
                "startupProbe": patient(json!({"tcpSocket": {"port": port}})),
                "readinessProbe": probe(json!({"httpGet": {"port": port, "path": "/healthy"}})),
            }),
        ),
        with(
            "hooked",
            &format!("trap 'echo term >>hooks; exit' TERM; touch trapped; {}", until_file("never")),
            hooks,
        )
        .grace(30),
        with("broken", "exec sleep 600", json!({"lifecycle": {"postStart": exec("exit 2")}})),
        shared.pod("helped", "", "test -e helping").inits(&[sidecar]),
    ]);
    until_state(&cluster, "helped", "Succeeded");
    assert_eq!(until_state(&cluster, "broken", "Failed")["reason"], "PostStartHookError");

    assert_eq!(report(&cluster, "live")["state"], "Running");
    shared.write("hung", "");
    assert_mentions(
        until_state(&cluster, "live", "Failed")["message"].as_str().unwrap(),
        &["liveness probe"],
    );

    let until_ready = |is_ready: bool| {
        cluster.until("its readiness is known", |pods| {
            pods.get("ready")["status"]["containerStatuses"][0]["ready"] == is_ready
        })
    };
    eventually("it is probed", || cluster.run("logs ready").stderr.find("404"));
    until_ready(false);
    shared.write("healthy", "");
    until_ready(true);

    shared.lines("hooks", 1);
    eventually("it has its trap", || shared.path("trapped").exists().then_some(()));
    cluster.run("cancel hooked").ok();
    assert_eq!(shared.lines("hooks", 3), ["start", "stop", "term"]);
}
