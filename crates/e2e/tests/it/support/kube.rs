//! A real Kubernetes, from `scripts/kube-lab`.

use std::collections::BTreeMap;
use std::net::TcpStream;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use berth_kube::resources::{POD, resource};
use berth_kube::{Api, ApiError, Call};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::cluster::{Cluster, Spawned};
use super::objects::{Edit, lines, object};
use super::tools::{cannot_run, free_port, project_file};
use super::{CommandOutput, Pods, berth, eventually_every, poll_every, run};

const POLL_INTERVAL: Duration = Duration::from_millis(100);

pub struct Kube {
    home: TempDir,
    pub api: Api,
    pub runtime: tokio::runtime::Runtime,
}

fn lab() -> Command {
    Command::new(project_file("scripts/kube-lab"))
}

/// A pod that names Berth as its scheduler.
pub fn berth_pod(name: &str, limits: &str) -> Value {
    super::objects::pod(name, limits)
        .spec("schedulerName: berth, automountServiceAccountToken: false")
}

/// A suspended Job whose `size` pods each need `limits`, and which one failure would end.
pub fn queued_job(name: &str, queue: &str, size: usize, limits: &str) -> Value {
    let spec = format!("suspend: true, backoffLimit: 0, parallelism: {size}, completions: {size}");
    super::objects::job(name, &spec, berth_pod("", limits).spec("restartPolicy: Never"))
        .in_queue(queue)
}

/// A node with a pod capacity, without which Kubernetes runs nothing there.
pub fn fake_node(name: &str, allocatable: &str) -> Value {
    super::objects::node(name, allocatable)
        .label("kubernetes.io/hostname", name)
        .with(json!({"status": {"allocatable": {"pods": 110}}}))
}

pub fn creation_of(object: &Value) -> Call {
    let kind = object["kind"].as_str().unwrap();
    let namespace = match kind {
        "Node" | "Namespace" | "DeviceClass" | "ResourceSlice" => "",
        _ => object["metadata"]["namespace"].as_str().unwrap_or("default"),
    };
    let plural = kind.to_lowercase() + if kind.ends_with('s') { "es" } else { "s" };
    let path = resource(object["apiVersion"].as_str().unwrap(), kind, &plural).path(namespace, "");
    Call::create(path, object)
}

impl Kube {
    /// `flags` are those of `kube-lab up`.
    pub fn start(flags: &str) -> Option<Self> {
        let home = tempfile::Builder::new().prefix("k").tempdir_in("/tmp").unwrap();
        let started =
            run(lab().arg("up").arg(home.path().join("lab")).args(flags.split_whitespace()), "");
        if let Some(why) =
            ["kube-lab install", "needs root"].into_iter().find(|why| started.stderr.contains(why))
        {
            cannot_run(&format!(
                "there is no Kubernetes to test on ({why}); see scripts/setup-tests"
            ));
            return None;
        }
        started.ok();
        let runtime = tokio::runtime::Runtime::new().unwrap();
        let api =
            runtime.block_on(Api::connect(Some(&home.path().join("lab/kubeconfig")))).unwrap();
        Some(Self { home, api, runtime })
    }

    pub fn with_crds(flags: &str) -> Option<Self> {
        let kube = Self::start(flags)?;
        kube.kubectl_with("apply -f -", &run(berth().arg("crds"), "").ok().stdout).ok();
        kube.kubectl("wait --for condition=Established crd --all").ok();
        Some(kube)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.home.path().join(name)
    }

    pub fn variable(&self, name: &str) -> String {
        let env = std::fs::read_to_string(self.path("lab/env")).unwrap();
        env.lines()
            .find_map(|line| line.strip_prefix(&format!("export {name}=")))
            .unwrap()
            .to_owned()
    }

    #[track_caller]
    pub fn lab(&self, verb: &str, arguments: &[&str]) -> CommandOutput {
        run(lab().arg(verb).arg(self.path("lab")).args(arguments), "").ok()
    }

    pub fn berth(&self, settings: &[(&str, &str)]) -> Cluster {
        Cluster::start_with(
            1,
            &[&[("BERTH_KUBECONFIG", &*self.variable("KUBECONFIG"))], settings].concat(),
        )
    }

    /// The path of a kubeconfig with just the rights that the operator gives kube-bridge, for a
    /// GPUManager with `spec`.
    pub fn bridge_kubeconfig(&self, spec: Value) -> String {
        let manager =
            object("berth.dev/v1alpha1", "GPUManager", "berth").with(json!({"spec": spec}));
        let rendered =
            run(berth().args(["operator", "render", "-f", "-"]), manager.to_string()).ok();
        let objects: Vec<Value> = serde_saphyr::from_multiple(&rendered.stdout).unwrap();
        let is_role = |object: &Value| {
            object["kind"] == "ClusterRole" && object["metadata"]["name"] == "berth-kube-bridge"
        };
        self.create(&[objects.into_iter().find(is_role).unwrap()]);
        self.kubectl(
            "create clusterrolebinding bridge --clusterrole berth-kube-bridge --user bridge",
        )
        .ok();
        self.kubeconfig_as("bridge")
    }

    /// The path of a kubeconfig that acts as `user`.
    pub fn kubeconfig_as(&self, user: &str) -> String {
        self.edited_kubeconfig(user, "user: {token", &format!("user: {{as: {user}, token"))
    }

    /// The path of a copy of the kubeconfig, with `new` in place of `old`.
    pub fn edited_kubeconfig(&self, name: &str, old: &str, new: &str) -> String {
        let kubeconfig = std::fs::read_to_string(self.variable("KUBECONFIG")).unwrap();
        let file = self.path(name);
        std::fs::write(&file, kubeconfig.replace(old, new)).unwrap();
        file.display().to_string()
    }

    /// Starts a proxy from `tests/data`. Also returns its URL, and the path of a kubeconfig for it.
    pub fn behind_proxy(&self, script: &str) -> (Spawned, String, String) {
        let port = free_port();
        let api_server = self.variable("KUBE_LAB_API");
        let mut proxy = Command::new("python3");
        proxy.arg(project_file("crates/e2e/tests/data").join(script));
        proxy.args([&port.to_string(), &api_server]).arg(self.path("lab/ca.crt"));
        let proxy = Spawned(proxy.spawn().unwrap());
        self.until("the proxy listens", || TcpStream::connect(("127.0.0.1", port)).is_ok());
        let url = format!("http://127.0.0.1:{port}");
        let kubeconfig = self.edited_kubeconfig("proxied", &api_server, &url);
        (proxy, url, kubeconfig)
    }

    /// Starts Berth, and waits until the API server calls its webhook. Also returns the webhook's port.
    pub fn berth_with_webhook(&self, settings: &[(&str, &str)]) -> (Cluster, u16) {
        let port = free_port();
        let folder = self.path("webhook").display().to_string();
        let listen = format!("127.0.0.1:{port}");
        let configuration = run(
            berth().args(["webhook", "--url", &format!("https://{listen}"), "--cert-dir", &folder]),
            "",
        )
        .ok();
        let cluster = self.berth(
            &[&[("BERTH_WEBHOOK_LISTEN", &*listen), ("BERTH_WEBHOOK_CERT_DIR", &folder)], settings]
                .concat(),
        );
        if self.path("lab/init.pid").exists() {
            self.lab("reach", &[&port.to_string()]);
        }
        self.kubectl_with("apply -f -", &configuration.stdout).ok();
        self.until_webhook_answers();
        (cluster, port)
    }

    /// A share is refused while the API server knows of the webhook but cannot yet reach it.
    #[track_caller]
    pub fn until_webhook_answers(&self) {
        let share = berth_pod("probe", "milli: 1").to_string();
        self.until("the webhook answers", || {
            let tried = self.kubectl_with("create --dry-run=server -o json -f -", &share);
            tried.stdout.contains("gpu-slot")
        });
    }

    /// The object as admission would change it. Nothing is stored.
    #[track_caller]
    pub fn admitted(&self, object: &Value) -> Value {
        self.kubectl_with("create --dry-run=server -o json -f -", &object.to_string()).json()
    }

    /// One of Kubernetes' programs, set to use this cluster.
    pub fn program(&self, name: &str) -> Command {
        let mut command =
            Command::new(PathBuf::from(self.variable("KUBECTL")).with_file_name(name));
        command
            .env("KUBECONFIG", self.variable("KUBECONFIG"))
            .env("KUBECACHEDIR", self.path("cache"))
            .env("NO_PROXY", "*");
        command
    }

    pub fn kubectl_with(&self, arguments: &str, stdin: &str) -> CommandOutput {
        run(self.program("kubectl").args(arguments.split(' ')), stdin)
    }

    pub fn kubectl(&self, arguments: &str) -> CommandOutput {
        self.kubectl_with(arguments, "")
    }

    #[track_caller]
    pub fn create(&self, objects: &[Value]) -> CommandOutput {
        self.kubectl_with("create --validate=false -f -", &lines(objects)).ok()
    }

    /// `what` is such as `pod a`, or `pod a --subresource status`.
    #[track_caller]
    pub fn patch(&self, what: &str, patch: Value) {
        self.kubectl_with(
            &format!(
                "patch {what} --patch-file /dev/stdin --type {}",
                if what.starts_with("pod ") { "strategic" } else { "merge" }
            ),
            &patch.to_string(),
        )
        .ok();
    }

    /// Reports a pod's phase, as a kubelet would.
    #[track_caller]
    pub fn set_phase(&self, pod: &str, phase: &str) {
        let ready =
            json!({"type": "Ready", "status": if phase == "Running" { "True" } else { "False" }});
        self.patch(
            &format!("pod {pod} --subresource status"),
            json!({"status": {"phase": phase, "conditions": [ready]}}),
        );
    }

    /// Removes pods, as a kubelet would once they have stopped.
    #[track_caller]
    pub fn remove(&self, pods: &str) {
        self.kubectl(&format!("delete pod {pods} --force --grace-period 0")).ok();
    }

    pub fn send(&self, call: Call) -> Result<Value, ApiError> {
        self.runtime.block_on(self.api.send(&call))
    }

    /// Quicker than kubectl, for many objects.
    #[track_caller]
    pub fn create_quickly(&self, objects: &[Value]) {
        for object in objects {
            self.send(creation_of(object)).unwrap_or_else(|error| panic!("{error}: {object}"));
        }
    }

    /// Does for the pods that have been told to stop what their kubelets would.
    pub fn stop_terminating(&self, pods: &Pods) {
        for name in pods.terminating() {
            let path = POD.path(pods.get(name)["metadata"]["namespace"].as_str().unwrap(), name);
            self.send(Call::merge(
                format!("{path}/status"),
                json!({"status": {"phase": "Failed"}}),
            ))
            .ok();
            self.send(Call::delete(path, json!({"gracePeriodSeconds": 0}))).ok();
        }
    }

    /// Stops each terminating pod while it waits.
    #[track_caller]
    pub fn until_settled(&self, what: &str, is_done: impl Fn(&Pods) -> bool) -> Pods {
        self.until_pods(what, |pods| {
            self.stop_terminating(pods);
            pods.terminating().is_empty() && is_done(pods)
        })
    }

    /// Waits until the object has a condition of this type with this reason, and returns it.
    #[track_caller]
    pub fn until_condition(&self, what: &str, kind: &str, reason: &str) -> Value {
        eventually_every(POLL_INTERVAL, &format!("{what} is {kind}: {reason}"), || {
            let conditions = self.get(what)["status"]["conditions"].as_array()?.clone();
            conditions
                .into_iter()
                .find(|condition| condition["type"] == kind && condition["reason"] == reason)
        })
    }

    #[track_caller]
    pub fn define(&self, definitions: &[Value]) {
        self.create(definitions);
        self.kubectl("wait --for condition=Established crd --all").ok();
    }

    /// Null if the object does not exist.
    pub fn get(&self, what: &str) -> Value {
        serde_json::from_str(&self.kubectl(&format!("get {what} -o json")).stdout)
            .unwrap_or_default()
    }

    #[track_caller]
    pub fn until(&self, what: &str, mut is_done: impl FnMut() -> bool) {
        eventually_every(POLL_INTERVAL, what, || is_done().then_some(()));
    }

    #[track_caller]
    pub fn until_pods(&self, what: &str, is_done: impl Fn(&Pods) -> bool) -> Pods {
        let list = || {
            let mut list = self.send(Call::get(POD.path("", "")))?;
            Ok::<_, ApiError>(Pods(serde_json::from_value(list["items"].take()).unwrap()))
        };
        let Some(pods) = poll_every(POLL_INTERVAL, || list().ok().filter(&is_done)) else {
            panic!("gave up waiting until {what}: {:?}", list().map(|pods| pods.counts_by_state()))
        };
        pods
    }

    #[track_caller]
    pub fn pods(&self) -> Pods {
        self.until_pods("the pods are listed", |_| true)
    }

    #[track_caller]
    pub fn until_bound(&self, names: &[&str]) -> Pods {
        self.until_pods(&format!("just {names:?} are bound"), |pods| pods.bound() == names)
    }

    /// Waits until the pod's condition has each of `words`, and asserts that the pod has no node.
    #[track_caller]
    pub fn until_waits(&self, name: &str, words: &[&str]) -> Pods {
        self.until_pods(&format!("{name} waits with {words:?}"), |pods| {
            assert_eq!(pods.node(name), None, "{name} should wait");
            pods.why_waiting(name)
                .is_some_and(|message| words.iter().all(|word| message.contains(word)))
        })
    }

    #[track_caller]
    pub fn until_described(&self, what: &str, words: &[&str]) {
        self.until(&format!("{what} is described with {words:?}"), || {
            let described = self.kubectl(&format!("describe {what}")).stdout;
            words.iter().all(|word| described.contains(word))
        });
    }
}

impl Pods {
    /// The names of the pods that have a node, sorted.
    pub fn bound(&self) -> Vec<&str> {
        self.names_where(|pod| pod["spec"]["nodeName"].is_string())
    }

    pub fn terminating(&self) -> Vec<&str> {
        self.names_where(|pod| pod["metadata"]["deletionTimestamp"].is_string())
    }

    /// For a failure's message. A waiting pod's state is its reason.
    fn counts_by_state(&self) -> BTreeMap<String, usize> {
        let mut counts = BTreeMap::new();
        for pod in &self.0 {
            let state = if pod["metadata"]["deletionTimestamp"].is_string() {
                "terminating"
            } else if pod["spec"]["nodeName"].is_string() {
                "bound"
            } else {
                why_waiting(pod).unwrap_or("unbound, with no reason")
            };
            *counts.entry(state.to_owned()).or_default() += 1;
        }
        counts
    }

    fn names_where(&self, matches: impl Fn(&Value) -> bool) -> Vec<&str> {
        let mut names: Vec<&str> = self
            .0
            .iter()
            .filter(|pod| matches(pod))
            .map(|pod| pod["metadata"]["name"].as_str().unwrap())
            .collect();
        names.sort_unstable();
        names
    }

    pub fn why_waiting(&self, name: &str) -> Option<&str> {
        why_waiting(self.get(name))
    }
}

fn why_waiting(pod: &Value) -> Option<&str> {
    let mut conditions = pod["status"]["conditions"].as_array()?.iter();
    let unscheduled = conditions
        .find(|condition| condition["type"] == "PodScheduled" && condition["status"] == "False")?;
    unscheduled["message"].as_str()
}

impl Drop for Kube {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.kubectl("get gm --request-timeout 5s").stdout);
            eprintln!(
                "{}",
                self.kubectl("get pods,events -A --request-timeout 5s")
                    .stdout
                    .lines()
                    .take(60)
                    .collect::<Vec<_>>()
                    .join("\n")
            );
        }
        run(lab().arg("down").arg(self.path("lab")), "");
    }
}
