//! The same random nodes and pods for Berth and for the real kube-scheduler.
//!
//! kube-scheduler shows an extender the nodes that have passed its filters. That extender refuses
//! them all, so every probe is judged against the same cluster.

use std::collections::{BTreeMap, BTreeSet};
use std::process::Stdio;
use std::sync::{Arc, Mutex};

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
const RESIDENTS: usize = 14;
const VOLUMES: usize = 6;
const PROBES: usize = 300;
const LIVE_PROBES: usize = 40;

struct Dice(ChaCha8Rng);

impl Dice {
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
        let labels = json!({"zone": self.sometimes(0.9, |dice| dice.pick(&["a", "b", "c"]).into()), "rank": self.pick(&["1", "2", "3"])});
        let taints = self.sometimes(0.25, |dice| json!([{"key": "t", "value": dice.pick(&["x", "y"]), "effect": dice.pick(&["NoSchedule", "PreferNoSchedule"])}]));
        node.with(json!({"metadata": {"labels": labels}, "spec": {"taints": taints, "unschedulable": self.sometimes(0.1, |_| true.into())}}))
    }

    fn selector(&mut self) -> Value {
        match self.0.random_range(0..10) {
            0 => json!({}),
            1..=3 => json!({"matchExpressions": [self.requirement("app", &["web", "db", "job"])]}),
            _ => json!({"matchLabels": {"app": self.pick(&["web", "db", "job", "new"])}}),
        }
    }

    fn peers(&mut self) -> Value {
        let term = |dice: &mut Self| {
            let keys = dice.pick(&["matchLabelKeys", "mismatchLabelKeys"]);
            json!({"topologyKey": dice.pick(&["zone", "kubernetes.io/hostname"]), "labelSelector": dice.selector()}).with(json!({
                keys: dice.sometimes(0.3, |_| json!(["release"])),
                "namespaces": dice.sometimes(0.2, |dice| json!([dice.pick(&["default", "other"])])),
                "namespaceSelector": dice.sometimes(0.2, |dice| json!({}).with(json!({"matchLabels": dice.sometimes(0.6, |_| json!({"team": "x"}))}))),
            }))
        };
        let terms: Vec<Value> =
            (0..*[1, 1, 1, 2].choose(&mut self.0).unwrap()).map(|_| term(self)).collect();
        json!({"requiredDuringSchedulingIgnoredDuringExecution": terms})
    }

    fn spread(&mut self, key: &str) -> Value {
        json!({"topologyKey": key, "maxSkew": self.0.random_range(1..=2), "whenUnsatisfiable": "DoNotSchedule", "labelSelector": self.selector()}).with(json!({
            "minDomains": self.sometimes(0.25, |dice| dice.0.random_range(2..=5).into()),
            "nodeAffinityPolicy": self.sometimes(0.4, |dice| dice.pick(&["Honor", "Ignore"]).into()),
            "nodeTaintsPolicy": self.sometimes(0.4, |dice| dice.pick(&["Honor", "Ignore"]).into()),
            "matchLabelKeys": self.sometimes(0.3, |_| json!(["release"])),
        }))
    }

    /// What a pod that runs already can have too.
    fn resident(&mut self, name: &str, shuns: f64) -> Value {
        let limits = format!(
            "cpu: {}, gpu: {}",
            self.pick(&["100m", "500m", "1"]),
            self.pick(&["0", "0", "0", "1"])
        );
        let port = |dice: &mut Self| json!([{"containerPort": 80, "hostPort": 80, "protocol": dice.pick(&["TCP", "TCP", "UDP"]), "hostIP": dice.pick(&["", "10.0.0.1", "10.0.0.2"])}]);
        let main = container("main", &limits).with(json!({"ports": self.sometimes(0.25, port)}));
        let namespace = self.pick(&["default", "default", "other"]);
        let claim = |dice: &mut Self| json!([{"name": "data", "persistentVolumeClaim": {"claimName": format!("c-{}", dice.0.random_range(0..VOLUMES))}}]);
        pod(&format!("{namespace}/{name}"), "")
            .containers(&[main])
            .label("app", self.pick(&["web", "db", "job"]))
            .label("release", self.pick(&["1", "2"]))
            .with(json!({"spec": {
                "automountServiceAccountToken": false,
                "affinity": self.sometimes(shuns, |dice| json!({"podAntiAffinity": dice.peers()})),
                "volumes": self.sometimes(if namespace == "default" { 0.3 } else { 0.0 }, claim),
            }}))
    }

    fn probe(&mut self, name: &str) -> Value {
        let on_nodes = |dice: &mut Self| {
            let ranked =
                json!({"key": "rank", "operator": dice.pick(&["Gt", "Lt"]), "values": ["2"]});
            let terms = [
                json!({"matchExpressions": [dice.requirement("zone", &["a", "b", "c"])]}),
                json!({"matchExpressions": [ranked]}),
            ];
            json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms[..dice.0.random_range(1..=2)]}})
        };
        let spreads = |dice: &mut Self| {
            let both = [dice.spread("zone"), dice.spread("kubernetes.io/hostname")];
            json!(both[[0..1, 1..2, 0..2].choose(&mut dice.0).unwrap().clone()])
        };
        let mut probe = self.resident(name, 0.25);
        if self.0.random_bool(0.1) {
            probe["spec"]["volumes"] = json!([{"name": "data", "persistentVolumeClaim": {"claimName": self.pick(&["late", "late", "absent"])}}]);
        }
        probe.with(json!({
            "metadata": {"labels": {"app": self.pick(&["web", "db", "job", "new"])}},
            "spec": {
                "affinity": {"nodeAffinity": self.sometimes(0.25, on_nodes), "podAffinity": self.sometimes(0.3, Self::peers)},
                "topologySpreadConstraints": self.sometimes(0.4, spreads),
                "tolerations": self.sometimes(0.4, |dice| json!([{"key": "t", "value": dice.pick(&["x", "y"])}])),
            },
        }))
    }
}

fn storage(dice: &mut Dice) -> Vec<Value> {
    let mut objects = vec![object("storage.k8s.io/v1", "StorageClass", "local").with(json!({"provisioner": "kubernetes.io/no-provisioner", "volumeBindingMode": "WaitForFirstConsumer"}))];
    objects
        .extend([volume("free", "local", "zone", dice.pick(&["a", "b"])), claim("late", "local")]);
    for at in 0..VOLUMES {
        let modes = json!({"spec": {"accessModes": [if at == 0 { "ReadWriteOncePod" } else { "ReadWriteOnce" }]}});
        objects.push(
            volume(&format!("v-{at}"), "", "zone", dice.pick(&["a", "b, c", "a, b, c"]))
                .with(modes.clone()),
        );
        objects
            .push(claim(&format!("c-{at}"), "").spec(&format!("volumeName: v-{at}")).with(modes));
    }
    let limited = |name: &str| {
        object("storage.k8s.io/v1", "CSINode", name)
            .spec("drivers: [{name: example.com, nodeID: n, allocatable: {count: 1}}]")
    };
    [objects, pods("n", NODES, limited)].concat()
}

type Verdicts = BTreeMap<String, BTreeSet<String>>;

fn name_of(object: &Value) -> String {
    object["metadata"]["name"].as_str().unwrap().to_owned()
}

fn verdicts_of_kube_scheduler(kube: &Kube) -> Verdicts {
    let verdicts = Arc::new(Mutex::new(Verdicts::new()));
    let noted = verdicts.clone();
    let filter = async move |Json(asked): Json<Value>| {
        noted.lock().unwrap().insert(
            name_of(&asked["Pod"]),
            serde_json::from_value(asked["NodeNames"].clone()).unwrap(),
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
    verdicts.lock().unwrap().clone()
}

/// The probe is held to each node in turn by a resource that only that node has, which leaves the
/// domains of its constraints as they are.
fn verdict_of_berth(cluster: &[Value], probe: &Value) -> BTreeSet<String> {
    let mut intake = berth_manifest::Intake::default();
    let standing: Vec<_> = cluster
        .iter()
        .filter_map(|own| intake.admit(own.to_string().as_bytes()).unwrap())
        .collect();
    let mut fits = |node: &String| {
        let mut held = probe.clone().with(json!({"metadata": {"name": format!("on-{node}")}}));
        held["spec"]["containers"][0]["resources"]["limits"][format!("example.com/{node}")] =
            1.into();
        let held = intake.admit(held.to_string().as_bytes()).unwrap();
        let scenario = Scenario::new(standing.iter().cloned().chain(held).collect()).unwrap();
        World::new(&scenario, Default::default()).run(Some(0), |_| {}).report().waiting == 0
    };
    (0..NODES).map(|at| format!("n-{at}")).filter(|node| fits(node)).collect()
}

#[test]
fn berth_and_kube_scheduler_agree_on_where_each_pod_may_go() {
    let Some(kube) = Kube::start("--controllers") else { return };
    let seed = std::env::var("SEED").map_or(1, |seed| seed.parse().unwrap());
    let mut dice = Dice(ChaCha8Rng::seed_from_u64(seed));
    let nodes: Vec<Value> = (0..NODES).map(|at| dice.node(&format!("n-{at}"))).collect();
    kube.create(
        &[
            vec![object("v1", "Namespace", "other").label("team", "x")],
            nodes.clone(),
            storage(&mut dice),
        ]
        .concat(),
    );
    kube.until("claims are bound", || {
        kube.kubectl("get pvc").stdout.matches("Bound").count() == VOLUMES
            && !kube.get("sa default -n other").is_null()
    });
    for at in 0..RESIDENTS {
        // Berth closes a node that is over its capacity, which no kubelet would let happen.
        let mut resident = dice.resident(&format!("r-{at}"), 0.15).on(&format!("n-{}", at % NODES));
        if nodes[at % NODES]["status"]["allocatable"]["nvidia.com/gpu"] == 0 {
            resident["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] = 0.into();
        }
        kube.create_quickly(&[resident]);
    }
    let cluster =
        kube.kubectl("get namespaces,storageclasses,pv,pvc,csinodes,nodes,pods -A -o json").items();
    let probes: Vec<Value> = (0..PROBES).map(|at| dice.probe(&format!("p-{at}"))).collect();
    kube.create_quickly(&probes);
    let (expected, nowhere) = (verdicts_of_kube_scheduler(&kube), BTreeSet::new());
    let pods = kube.pods();
    for probe in &probes {
        let (name, theirs) = (name_of(probe), expected.get(&name_of(probe)).unwrap_or(&nowhere));
        assert_eq!(
            verdict_of_berth(&cluster, probe),
            *theirs,
            "seed {seed}: {}\n{probe}",
            pods.why_waiting(&name).unwrap()
        );
    }
    let kinds: BTreeSet<_> = expected.values().collect();
    assert!(
        kinds.len() > 20 && expected.len() < PROBES,
        "the probes tell too little: {} kinds of verdict",
        kinds.len()
    );

    let _berth = kube.berth(&[]);
    // One that binds a volume would change the cluster for the rest.
    for probe in
        probes.iter().filter(|probe| !probe.to_string().contains("\"late\"")).take(LIVE_PROBES)
    {
        let (name, theirs) =
            (format!("live-{}", name_of(probe)), expected.get(&name_of(probe)).unwrap_or(&nowhere));
        let path = POD.path(probe["metadata"]["namespace"].as_str().unwrap(), &name);
        kube.create_quickly(&[probe
            .clone()
            .spec("schedulerName: berth")
            .with(json!({"metadata": {"name": name}}))]);
        let decided = crate::support::eventually("it is decided", || {
            kube.send(Call::get(path.clone()))
                .ok()
                .filter(|pod| pod["status"]["conditions"][0].is_object())
        });
        let node = decided["spec"]["nodeName"].as_str();
        assert!(
            node.map_or(theirs.is_empty(), |node| theirs.contains(node)),
            "seed {seed}: {theirs:?}\n{decided}"
        );
        kube.send(Call::delete(path, json!({"gracePeriodSeconds": 0}))).unwrap();
    }
}
