//! The same random nodes and pods for Berth and for the real kube-scheduler.
//!
//! kube-scheduler shows an extender the nodes that have passed its filters. The test's extender refuses
//! them all, so every probe is judged against the same cluster.

use std::collections::{BTreeMap, BTreeSet};
use std::process::Stdio;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::{Json, Router};
use berth_kube::Call;
use berth_kube::resources::POD;
use berth_simulator::{Scenario, World};
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};

use crate::support::cluster::Spawned;
use crate::support::kube::{Kube, fake_node};
use crate::support::objects::*;

const NODES: usize = 9;
const BOUND_PODS: usize = 14;
const VOLUMES: usize = 6;
const PROBES: usize = 300;
const LIVE_PROBES: usize = 40;

struct Generator(ChaCha8Rng);

impl Generator {
    fn pick<'a>(&mut self, among: &[&'a str]) -> &'a str {
        among.choose(&mut self.0).unwrap()
    }

    fn sometimes(&mut self, chance: f64, make: impl FnOnce(&mut Self) -> Value) -> Value {
        if self.0.random_bool(chance) { make(self) } else { Value::Null }
    }

    fn requirement(&mut self, key: &str, values: &[&str]) -> Value {
        match self.pick(&["In", "In", "NotIn", "Exists", "DoesNotExist"]) {
            operator @ ("In" | "NotIn") => {
                json!({"key": key, "operator": operator, "values": [self.pick(values), self.pick(values)]})
            }
            operator => json!({"key": key, "operator": operator}),
        }
    }

    fn node(&mut self, name: &str) -> Value {
        let mut node = fake_node(
            name,
            &format!("cpu: {}, gpu: {}", self.pick(&["4", "8"]), self.pick(&["0", "2", "4"])),
        );
        node["status"]["allocatable"][format!("example.com/{name}")] = 1.into();
        let labels = json!({"zone": self.sometimes(0.9, |rng| rng.pick(&["a", "b", "c"]).into()), "rank": self.pick(&["1", "2", "3"])});
        let taints = self.sometimes(0.25, |rng| json!([{"key": "t", "value": rng.pick(&["x", "y"]), "effect": rng.pick(&["NoSchedule", "PreferNoSchedule"])}]));
        node.with(json!({"metadata": {"labels": labels}, "spec": {"taints": taints, "unschedulable": self.sometimes(0.1, |_| true.into())}}))
    }

    fn selector(&mut self) -> Value {
        match self.0.random_range(0..10) {
            0 => json!({}),
            1..=3 => json!({"matchExpressions": [self.requirement("app", &["web", "db", "job"])]}),
            _ => json!({"matchLabels": {"app": self.pick(&["web", "db", "job", "new"])}}),
        }
    }

    fn affinity_terms(&mut self) -> Value {
        let term = |rng: &mut Self| {
            let keys = rng.pick(&["matchLabelKeys", "mismatchLabelKeys"]);
            json!({"topologyKey": rng.pick(&["zone", "kubernetes.io/hostname"]), "labelSelector": rng.selector()}).with(json!({
                keys: rng.sometimes(0.3, |_| json!(["release"])),
                "namespaces": rng.sometimes(0.2, |rng| json!([rng.pick(&["default", "other"])])),
                "namespaceSelector": rng.sometimes(0.2, |rng| json!({}).with(json!({"matchLabels": rng.sometimes(0.6, |_| json!({"team": "x"}))}))),
            }))
        };
        let terms: Vec<Value> =
            (0..*[1, 1, 1, 2].choose(&mut self.0).unwrap()).map(|_| term(self)).collect();
        json!({"requiredDuringSchedulingIgnoredDuringExecution": terms})
    }

    fn spread(&mut self, key: &str) -> Value {
        json!({"topologyKey": key, "maxSkew": self.0.random_range(1..=2), "whenUnsatisfiable": "DoNotSchedule", "labelSelector": self.selector()}).with(json!({
            "minDomains": self.sometimes(0.25, |rng| rng.0.random_range(2..=5).into()),
            "nodeAffinityPolicy": self.sometimes(0.4, |rng| rng.pick(&["Honor", "Ignore"]).into()),
            "nodeTaintsPolicy": self.sometimes(0.4, |rng| rng.pick(&["Honor", "Ignore"]).into()),
            "matchLabelKeys": self.sometimes(0.3, |_| json!(["release"])),
        }))
    }

    /// A pod with only the fields that also matter once it is bound.
    fn bound_pod(&mut self, name: &str, anti_affinity_chance: f64) -> Value {
        let limits = format!(
            "cpu: {}, gpu: {}",
            self.pick(&["100m", "500m", "1"]),
            self.pick(&["0", "0", "0", "1"])
        );
        let port = |rng: &mut Self| json!([{"containerPort": 80, "hostPort": 80, "protocol": rng.pick(&["TCP", "TCP", "UDP"]), "hostIP": rng.pick(&["", "10.0.0.1", "10.0.0.2"])}]);
        let main = container("main", &limits).with(json!({"ports": self.sometimes(0.25, port)}));
        let namespace = self.pick(&["default", "default", "other"]);
        let volumes = |rng: &mut Self| json!([{"name": "data", "persistentVolumeClaim": {"claimName": format!("c-{}", rng.0.random_range(0..VOLUMES))}}]);
        pod(&format!("{namespace}/{name}"), "")
            .containers(&[main])
            .label("app", self.pick(&["web", "db", "job"]))
            .label("release", self.pick(&["1", "2"]))
            .with(json!({"spec": {
                "automountServiceAccountToken": false,
                "affinity": self.sometimes(anti_affinity_chance, |rng| json!({"podAntiAffinity": rng.affinity_terms()})),
                "volumes": self.sometimes(if namespace == "default" { 0.3 } else { 0.0 }, volumes),
            }}))
    }

    fn probe(&mut self, name: &str) -> Value {
        let on_nodes = |rng: &mut Self| {
            let ranked =
                json!({"key": "rank", "operator": rng.pick(&["Gt", "Lt"]), "values": ["2"]});
            let terms = [
                json!({"matchExpressions": [rng.requirement("zone", &["a", "b", "c"])]}),
                json!({"matchExpressions": [ranked]}),
            ];
            json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms[..rng.0.random_range(1..=2)]}})
        };
        let spreads = |rng: &mut Self| {
            let both = [rng.spread("zone"), rng.spread("kubernetes.io/hostname")];
            json!(both[[0..1, 1..2, 0..2].choose(&mut rng.0).unwrap().clone()])
        };
        let mut probe = self.bound_pod(name, 0.25);
        if self.0.random_bool(0.1) {
            probe["spec"]["volumes"] = json!([{"name": "data", "persistentVolumeClaim": {"claimName": self.pick(&["late", "late", "absent"])}}]);
        }
        probe.with(json!({
            "metadata": {"labels": {"app": self.pick(&["web", "db", "job", "new"])}},
            "spec": {
                "affinity": {"nodeAffinity": self.sometimes(0.25, on_nodes), "podAffinity": self.sometimes(0.3, Self::affinity_terms)},
                "topologySpreadConstraints": self.sometimes(0.4, spreads),
                "tolerations": self.sometimes(0.4, |rng| json!([{"key": "t", "value": rng.pick(&["x", "y"])}])),
            },
        }))
    }
}

fn storage(rng: &mut Generator) -> Vec<Value> {
    let mut objects = vec![object("storage.k8s.io/v1", "StorageClass", "local").with(json!({"provisioner": "kubernetes.io/no-provisioner", "volumeBindingMode": "WaitForFirstConsumer"}))];
    objects.extend([
        volume("free", "local", "zone", rng.pick(&["a", "b"])),
        volume_claim("late", "local"),
    ]);
    for at in 0..VOLUMES {
        let modes = json!({"spec": {"accessModes": [if at == 0 { "ReadWriteOncePod" } else { "ReadWriteOnce" }]}});
        objects.push(
            volume(&format!("v-{at}"), "", "zone", rng.pick(&["a", "b, c", "a, b, c"]))
                .with(modes.clone()),
        );
        objects.push(
            volume_claim(&format!("c-{at}"), "").spec(&format!("volumeName: v-{at}")).with(modes),
        );
    }
    let limited = |name: &str| {
        object("storage.k8s.io/v1", "CSINode", name)
            .spec("drivers: [{name: example.com, nodeID: n, allocatable: {count: 1}}]")
    };
    [objects, pods("n", NODES, limited)].concat()
}

/// For each probe, the nodes that pass every filter.
type FeasibleNodes = BTreeMap<String, BTreeSet<String>>;

fn name_of(object: &Value) -> String {
    object["metadata"]["name"].as_str().unwrap().to_owned()
}

fn feasible_by_kube_scheduler(kube: &Kube) -> FeasibleNodes {
    let feasible = Arc::new(Mutex::new(FeasibleNodes::new()));
    let recorded = feasible.clone();
    let filter = async move |Json(request): Json<Value>| {
        recorded.lock().unwrap().insert(
            name_of(&request["Pod"]),
            serde_json::from_value(request["NodeNames"].clone()).unwrap(),
        );
        Json(json!({"NodeNames": []}))
    };
    let listener = kube.runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
    let config = json!({
        "apiVersion": "kubescheduler.config.k8s.io/v1",
        "kind": "KubeSchedulerConfiguration",
        "leaderElection": {"leaderElect": false},
        "clientConnection": {"kubeconfig": kube.variable("KUBECONFIG"), "qps": 1000, "burst": 1000},
        "extenders": [{"urlPrefix": format!("http://{}", listener.local_addr().unwrap()), "filterVerb": "filter", "nodeCacheCapable": true}],
    });
    kube.runtime.spawn(
        axum::serve(listener, Router::new().route("/filter", axum::routing::post(filter)))
            .into_future(),
    );
    std::fs::write(kube.path("scheduler.json"), config.to_string()).unwrap();
    let mut scheduler = kube.program("kube-scheduler");
    let _scheduler = Spawned(
        scheduler
            .args(["--secure-port=0", "--config"])
            .arg(kube.path("scheduler.json"))
            .stderr(Stdio::null())
            .spawn()
            .unwrap(),
    );
    kube.until_pods("each probe is judged", |pods| {
        (0..PROBES).all(|at| pods.why_waiting(&format!("p-{at}")).is_some())
    });
    feasible.lock().unwrap().clone()
}

/// The probe is pinned to each node in turn by a resource that only that node has, which leaves the
/// domains of its constraints as they are.
fn feasible_by_berth(cluster: &[Value], probe: &Value) -> BTreeSet<String> {
    let mut intake = berth_manifest::Intake::default();
    let existing: Vec<_> = cluster
        .iter()
        .filter_map(|object| intake.admit(object.to_string().as_bytes()).unwrap())
        .collect();
    let mut fits = |node: &String| {
        let mut pinned = probe.clone().with(json!({"metadata": {"name": format!("on-{node}")}}));
        pinned["spec"]["containers"][0]["resources"]["limits"][format!("example.com/{node}")] =
            1.into();
        let pinned = intake.admit(pinned.to_string().as_bytes()).unwrap();
        let scenario = Scenario::new(existing.iter().cloned().chain(pinned).collect()).unwrap();
        World::new(&scenario, Default::default()).run(Some(Duration::ZERO), |_| {}).report().waiting
            == 0
    };
    (0..NODES).map(|at| format!("n-{at}")).filter(|node| fits(node)).collect()
}

#[test]
fn berth_and_kube_scheduler_agree_on_where_each_pod_may_go() {
    let Some(kube) = Kube::start("--controllers") else { return };
    let seed = std::env::var("SEED").map_or(1, |seed| seed.parse().unwrap());
    let mut rng = Generator(ChaCha8Rng::seed_from_u64(seed));
    let nodes: Vec<Value> = (0..NODES).map(|at| rng.node(&format!("n-{at}"))).collect();
    kube.create(
        &[
            vec![object("v1", "Namespace", "other").label("team", "x")],
            nodes.clone(),
            storage(&mut rng),
        ]
        .concat(),
    );
    kube.until("claims are bound", || {
        kube.kubectl("get pvc").stdout.matches("Bound").count() == VOLUMES
            && !kube.get("sa default -n other").is_null()
    });
    for at in 0..BOUND_PODS {
        // Berth closes a node that is over its capacity, which no kubelet would let happen.
        let mut bound_pod =
            rng.bound_pod(&format!("r-{at}"), 0.15).on(&format!("n-{}", at % NODES));
        if nodes[at % NODES]["status"]["allocatable"]["nvidia.com/gpu"] == 0 {
            bound_pod["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] = 0.into();
        }
        kube.create_quickly(&[bound_pod]);
    }
    let cluster =
        kube.kubectl("get namespaces,storageclasses,pv,pvc,csinodes,nodes,pods -A -o json").items();
    let probes: Vec<Value> = (0..PROBES).map(|at| rng.probe(&format!("p-{at}"))).collect();
    kube.create_quickly(&probes);
    let expected = feasible_by_kube_scheduler(&kube);
    let nowhere = BTreeSet::new();
    let pods = kube.pods();
    for probe in &probes {
        let name = name_of(probe);
        let feasible = expected.get(&name_of(probe)).unwrap_or(&nowhere);
        assert_eq!(
            feasible_by_berth(&cluster, probe),
            *feasible,
            "seed {seed}: {}\n{probe}",
            pods.why_waiting(&name).unwrap()
        );
    }
    let kinds: BTreeSet<_> = expected.values().collect();
    assert!(
        kinds.len() > 20 && expected.len() < PROBES,
        "the probes tell too little: {} distinct sets of nodes",
        kinds.len()
    );

    let _berth = kube.berth(&[]);
    // A probe that binds a volume would change the cluster for the rest.
    for probe in
        probes.iter().filter(|probe| !probe.to_string().contains("\"late\"")).take(LIVE_PROBES)
    {
        let name = format!("live-{}", name_of(probe));
        let feasible = expected.get(&name_of(probe)).unwrap_or(&nowhere);
        let path = POD.path(probe["metadata"]["namespace"].as_str().unwrap(), &name);
        kube.create_quickly(&[probe
            .clone()
            .spec("schedulerName: berth")
            .with(json!({"metadata": {"name": name}}))]);
        let decided = crate::support::eventually("the probe is decided", || {
            kube.send(Call::get(path.clone()))
                .ok()
                .filter(|pod| pod["status"]["conditions"][0].is_object())
        });
        let node = decided["spec"]["nodeName"].as_str();
        assert!(
            node.map_or(feasible.is_empty(), |node| feasible.contains(node)),
            "seed {seed}: {feasible:?}\n{decided}"
        );
        kube.send(Call::delete(path, json!({"gracePeriodSeconds": 0}))).unwrap();
    }
}
