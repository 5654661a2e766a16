//! The workload as manifests. Berth sees only these, and the checkers never do.

use serde_json::{Value, json};

use super::nodes;
use super::workload::{Domain, Gang, Gpus, Group, Job, Layout, NodeRule, PodRule, Workload};
use crate::support::objects::*;

const HOSTNAME: &str = "kubernetes.io/hostname";
const ZONE: &str = "topology.kubernetes.io/zone";
const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";
const REPLACE_WITHIN: &str = "3s";

pub fn of_queues() -> Vec<Value> {
    vec![
        guaranteed_queue("lab", "gpu: 5", "limit: {nvidia.com/gpu: 8}, reserveAfter: 2s"),
        guaranteed_queue("left", "gpu: 3", "parent: lab"),
        guaranteed_queue("right", "gpu: 2", "parent: lab, minRunTime: 1s"),
        guaranteed_queue("apart", "gpu: 2", "limit: {nvidia.com/gpu: 6}, reserveAfter: 4s"),
    ]
}

/// Only labels and taints. The node's agent reports the rest.
pub fn of_node(workload: &Workload, number: usize) -> Value {
    let manifest = node(&nodes::name(number), "").label(ZONE, &zone_name(nodes::zone(number)));
    if workload.tainted_node == Some(number) {
        manifest.spec("taints: [{key: pool, value: reserved, effect: NoSchedule}]")
    } else {
        manifest
    }
}

pub fn of_group(group: &Group) -> Vec<Value> {
    let name = group.name();
    let volumes = volumes(group);
    let mut manifests = Vec::from_iter(volumes.iter().flat_map(|(_, objects)| objects.clone()));
    let mounts = Vec::from_iter(volumes.into_iter().map(|(mount, _)| mount));
    let member = |name: &str| member(name, group).with(json!({"spec": {"volumes": mounts}}));
    manifests.extend(match (group.job, group.gang) {
        (Some(job), _) => vec![of_job(group, job, member(&name))],
        (None, Some(spec)) => gang(&name, group.size, &binding_spec(group, spec), member),
        (None, None) => pods(&name, group.size, member),
    });
    manifests
}

fn zone_name(zone: usize) -> String {
    format!("zone-{zone}")
}

fn topology_key(domain: Domain) -> &'static str {
    match domain {
        Domain::Node => HOSTNAME,
        Domain::Zone => ZONE,
    }
}

fn binding_spec(group: &Group, gang: Gang) -> String {
    let mut spec = format!("queue: {}, minMember: {}", group.queue, gang.min_member);
    if gang.has_replace_within {
        spec += &format!(", replaceWithin: {REPLACE_WITHIN}");
    }
    spec + &match gang.layout {
        None => String::new(),
        Some(Layout::Within(domain)) => {
            format!(", topology: {{required: {}}}", topology_key(domain))
        }
        Some(Layout::Strategy { kind: "AUTO", per_node }) => {
            format!(", strategy: {{type: AUTO, perNode: {per_node}}}")
        }
        Some(Layout::Strategy { kind, per_node }) => {
            let nodes = group.size.div_ceil(per_node);
            format!(", strategy: {{type: {kind}, perNode: {per_node}, nodes: {nodes}}}")
        }
    }
}

fn of_job(group: &Group, job: Job, pod: Value) -> Value {
    let metadata = pod["metadata"].clone().with(json!({"name": null}));
    let mut manifest = object("batch/v1", "Job", &group.name()).with(json!({"spec": {
        "parallelism": group.size,
        "completions": job.completions,
        "backoffLimit": job.backoff_limit,
        "activeDeadlineSeconds": job.deadline.map(|deadline| deadline.as_secs()),
        "template": {"metadata": metadata, "spec": pod["spec"]},
    }}));
    let Some(gang) = group.gang else { return manifest };
    manifest = manifest
        .in_queue(group.queue)
        .annotate("berth.dev/min-member", &gang.min_member.to_string());
    if gang.has_replace_within {
        manifest = manifest.annotate("berth.dev/replace-within", REPLACE_WITHIN);
    }
    match gang.layout {
        None => manifest,
        Some(Layout::Within(domain)) => {
            manifest.annotate("berth.dev/required-topology", topology_key(domain))
        }
        Some(Layout::Strategy { kind, per_node }) => {
            if kind != "AUTO" {
                let nodes = group.size.div_ceil(per_node);
                manifest = manifest.annotate("berth.dev/strategy-nodes", &nodes.to_string());
            }
            manifest
                .annotate("berth.dev/strategy", kind)
                .annotate("berth.dev/strategy-per-node", &per_node.to_string())
        }
    }
}

fn member(name: &str, group: &Group) -> Value {
    let gpus = match group.gpus {
        Gpus::Whole(cards) => format!("gpu: {cards}"),
        Gpus::Milli(milli) => format!("milli: {milli}"),
        Gpus::Mib(mib) => format!("mib: {mib}"),
        Gpus::MilliAndMib(milli, mib) => format!("milli: {milli}, mib: {mib}"),
    };
    let mut pod =
        pod(name, &format!("{gpus}, cpu: {}, memory: {}Gi", group.cores, group.memory_gib))
            .in_queue(group.queue)
            .priority(group.priority)
            .grace(group.grace_seconds);
    if let Some(seconds) = group.declared_seconds {
        pod = pod.lasting(&format!("{seconds}s"));
    }
    if group.pins_cores {
        pod = pod.pinned();
    }
    if group.non_preemptible {
        pod = pod.non_preemptible();
    }
    if group.tolerates_taint {
        pod = pod.spec("tolerations: [{key: pool, value: reserved}]");
    }
    with_pod_rule(with_node_rule(pod, group), group)
}

fn with_node_rule(pod: Value, group: &Group) -> Value {
    match group.node_rule {
        Some(NodeRule::Selector(node)) => {
            pod.with(json!({"spec": {"nodeSelector": {HOSTNAME: nodes::name(node)}}}))
        }
        Some(NodeRule::NotOn(node)) => {
            let expression =
                json!({"key": HOSTNAME, "operator": "NotIn", "values": [nodes::name(node)]});
            let terms = json!({"nodeSelectorTerms": [{"matchExpressions": [expression]}]});
            pod.with(json!({"spec": {"affinity": {"nodeAffinity": {REQUIRED: terms}}}}))
        }
        Some(NodeRule::GpuModel(model)) => pod.annotate("berth.dev/gpu-models", model),
        Some(NodeRule::NotGpuModel(model)) => pod.annotate("berth.dev/not-gpu-models", model),
        Some(NodeRule::VolumeInZone(_)) | None => pod,
    }
}

fn with_pod_rule(pod: Value, group: &Group) -> Value {
    let Some(rule) = group.pod_rule else { return pod };
    let label = if rule == PodRule::Affinity { group.name() } else { format!("{rule:?}") };
    let term =
        |key: &str| json!({"topologyKey": key, "labelSelector": {"matchLabels": {"rule": label}}});
    let spec = match rule {
        PodRule::HostPort => {
            let ports = json!({"ports": [{"containerPort": 80, "hostPort": 8080}]});
            json!({"containers": [pod["spec"]["containers"][0].clone().with(ports)]})
        }
        PodRule::AntiAffinity => {
            json!({"affinity": {"podAntiAffinity": {REQUIRED: [term(HOSTNAME)]}}})
        }
        PodRule::Affinity => json!({"affinity": {"podAffinity": {REQUIRED: [term(ZONE)]}}}),
        PodRule::Spread => {
            let skew = json!({"maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"});
            json!({"topologySpreadConstraints": [term(HOSTNAME).with(skew)]})
        }
        PodRule::Disk | PodRule::ExclusiveVolume => json!({}),
    };
    pod.label("rule", &label).with(json!({"spec": spec}))
}

/// Each entry of a pod's `volumes`, with the objects that the entry refers to.
fn volumes(group: &Group) -> Vec<(Value, Vec<Value>)> {
    let bound_claim = |name: &str, access_mode: &str, key: &str, value: &str| {
        let claim = object("v1", "PersistentVolumeClaim", name)
            .spec(&format!("volumeName: {name}, accessModes: [{access_mode}]"));
        let entry = json!({"name": name, "persistentVolumeClaim": {"claimName": name}});
        (entry, vec![volume(name, "", key, value), claim])
    };
    let mut volumes = Vec::new();
    if let Some(NodeRule::VolumeInZone(zone)) = group.node_rule {
        volumes.push(bound_claim("zonal", "ReadWriteMany", ZONE, &zone_name(zone)));
    }
    if group.pod_rule == Some(PodRule::ExclusiveVolume) {
        volumes.push(bound_claim("exclusive", "ReadWriteOncePod", "kubernetes.io/os", "linux"));
    }
    if group.pod_rule == Some(PodRule::Disk) {
        volumes
            .push((json!({"name": "disk", "gcePersistentDisk": {"pdName": "disk"}}), Vec::new()));
    }
    volumes
}
