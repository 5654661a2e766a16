//! A small cluster and its work, made from a seed. Every group fits the cluster when that is empty.

use berth_model::node_info::{DeviceInfo, NodeInfo};
use berth_model::time::Timestamp;
use berth_model::names;
use rand::RngExt;
use rand::seq::IndexedRandom;
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};

use crate::support::objects::*;

pub const CARDS: usize = 4;
pub const CORES: u32 = 16;
/// The queues that each limit counts, and its thousandths of a GPU.
pub const LIMITS: [(&[&str], u32); 2] = [(&["left", "right"], 8000), (&["apart"], 6000)];
/// Of the queues that take pods, in thousandths of a GPU.
pub const GUARANTEES: [(&str, u32); 3] = [("left", 3000), ("right", 2000), ("apart", 2000)];
pub const LAST_ARRIVAL: Millis = 25_000;
const GROUPS: usize = 14;

/// What a pod asks of where the others with the same rule run.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rule {
    HostPort,
    AntiAffinity,
    Spread,
}

impl Rule {
    fn put_on(self, pod: Value) -> Value {
        let (key, selector) =
            ("kubernetes.io/hostname", format!("{{matchLabels: {{rule: {self:?}}}}}"));
        let pod = pod.label("rule", &format!("{self:?}"));
        match self {
            Self::HostPort => {
                let ports = json!({"ports": [{"containerPort": 80, "hostPort": 8080}]});
                let container = pod["spec"]["containers"][0].clone().with(ports);
                pod.containers(&[container])
            }
            Self::AntiAffinity => pod.spec(&format!(
                "affinity: {{podAntiAffinity: {{requiredDuringSchedulingIgnoredDuringExecution: [{{topologyKey: {key}, labelSelector: {selector}}}]}}}}"
            )),
            Self::Spread => pod.spec(&format!(
                "topologySpreadConstraints: [{{maxSkew: 1, topologyKey: {key}, whenUnsatisfiable: DoNotSchedule, labelSelector: {selector}}}]"
            )),
        }
    }
}

/// Its pods are alike, and are named `gNUMBER-0` and so on.
pub struct Group {
    pub queue: &'static str,
    pub size: usize,
    pub minimum: usize,
    pub cards: usize,
    pub milli_of_each: u32,
    pub cores: u32,
    pub only_on: Option<usize>,
    pub rule: Option<Rule>,
    pub non_preemptible: bool,
    pub arrives: Millis,
    pub runs_for: Millis,
    pub objects: Vec<Value>,
}

pub struct Workload {
    pub nodes: usize,
    pub groups: Vec<Group>,
}

impl Workload {
    pub fn new(random: &mut ChaCha8Rng) -> Self {
        let nodes = random.random_range(2..=3);
        Self {
            nodes,
            groups: (0..GROUPS).map(|number| Group::new(number, nodes, random)).collect(),
        }
    }

    pub fn group_of(&self, pod: &str) -> &Group {
        &self.groups[number_in(pod)]
    }
}

/// That of the pod's group.
pub fn number_in(pod: &str) -> usize {
    pod[1..].split('-').next().unwrap().parse().unwrap()
}

pub fn queues() -> Vec<Value> {
    vec![
        owner("lab", "gpu: 5", "limit: {nvidia.com/gpu: 8}, reserveAfter: 2s"),
        owner("left", "gpu: 3", "parent: lab"),
        owner("right", "gpu: 2", "parent: lab, minRunTime: 1s"),
        owner("apart", "gpu: 2", "limit: {nvidia.com/gpu: 6}, reserveAfter: 4s"),
    ]
}

pub fn node_name(node: usize) -> String {
    format!("n{node}")
}

pub fn facts() -> NodeInfo {
    let card = |slot| DeviceInfo {
        id: format!("card-{slot}"),
        model: "A100".into(),
        memory_mib: 40_000,
        ..DeviceInfo::default()
    };
    NodeInfo {
        capacity: [("cpu", i128::from(CORES) * 1000)].into_iter().collect(),
        runs_processes: true,
        runs_containers: true,
        devices: [(names::GPU.to_owned(), (0..CARDS).map(card).collect())].into(),
        ..NodeInfo::default()
    }
}

impl Group {
    fn new(number: usize, nodes: usize, random: &mut ChaCha8Rng) -> Self {
        let size: usize = *[1, 1, 2, 3, 3].choose(random).unwrap();
        let (cards, milli_of_each) =
            *[(1, 300), (1, 600), (1, 1000), (1, 1000), (2, 1000)].choose(random).unwrap();
        let non_preemptible = size == 1 && random.random_bool(0.3);
        let mut group = Self {
            queue: ["left", "right", "apart"].choose(random).unwrap(),
            size,
            minimum: if random.random() { random.random_range(1..=size) } else { size },
            cards,
            milli_of_each,
            cores: random.random_range(1..=5),
            only_on: (size == 1 && random.random_bool(0.3)).then(|| random.random_range(0..nodes)),
            rule: [Rule::HostPort, Rule::AntiAffinity, Rule::Spread]
                .choose(random)
                .copied()
                .filter(|_| size <= nodes && random.random()),
            non_preemptible,
            arrives: random.random_range(0..LAST_ARRIVAL),
            runs_for: random.random_range(1000..15_000),
            objects: Vec::new(),
        };
        group.objects = group.manifests(&format!("g{number}"), random);
        group
    }

    fn manifests(&self, name: &str, random: &mut ChaCha8Rng) -> Vec<Value> {
        let gpus = match self.milli_of_each {
            1000 => format!("gpu: {}", self.cards),
            milli => format!("milli: {milli}"),
        };
        let (priority, grace) = (random.random_range(0..3), random.random_range(0..3));
        // What it declares may be less than it takes.
        let declared = random.random_bool(0.4).then(|| random.random_range(1..15));
        let member = |name: &str| {
            let mut pod = pod(name, &format!("{gpus}, cpu: {}", self.cores));
            pod = pod.in_queue(self.queue).priority(priority).grace(grace);
            if let Some(seconds) = declared {
                pod = pod.lasting(&format!("{seconds}s"));
            }
            if let Some(node) = self.only_on.map(node_name) {
                pod = pod.spec(&format!("nodeSelector: {{kubernetes.io/hostname: {node}}}"));
            }
            if let Some(rule) = self.rule {
                pod = rule.put_on(pod);
            }
            if self.non_preemptible { pod.fixed() } else { pod }
        };
        let spec = format!("queue: {}, minMember: {}, replaceWithin: 3s", self.queue, self.minimum);
        if self.size == 1 { pods(name, 1, member) } else { gang(name, self.size, &spec, member) }
    }
}
