//! The workload as manifests. Berth sees only these, and the checkers never do.

use std::sync::Arc;

use berth_manifest::Intake;
use berth_model::accounts::RunsAs;
use berth_model::constraints::Platform;
use berth_model::object::{Object, Spec};
use berth_model::time::{Timestamp, format_moment};
use serde_json::{Value, json};

use super::nodes;
use super::workload::{
    Domain, Gang, Gpus, Group, Job, Layout, NodeRule, PodRule, RESERVED_FOR, Reservation,
    UnboundClaim, Workload,
};
use crate::support::objects::*;

const HOSTNAME: &str = "kubernetes.io/hostname";
const ZONE: &str = "topology.kubernetes.io/zone";
const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";
const LIMITED_DRIVER: &str = "limited.example.com";
const REPLACE_WITHIN: &str = "3s";

fn decoded(manifests: &[Value]) -> Vec<Object> {
    let mut intake = Intake::default();
    let admit = |manifest: &Value| intake.admit(manifest.to_string().as_bytes()).unwrap();
    manifests.iter().filter_map(admit).collect()
}

pub fn of_queues() -> Vec<Object> {
    decoded(&[
        guaranteed_queue("lab", "gpu: 5", "limit: {nvidia.com/gpu: 8}, reserveAfter: 2s"),
        guaranteed_queue("left", "gpu: 3", "parent: lab"),
        guaranteed_queue("right", "gpu: 2", "parent: lab, minRunTime: 1s"),
        guaranteed_queue("apart", "gpu: 2", "limit: {nvidia.com/gpu: 6}, reserveAfter: 4s"),
        queue(RESERVED_FOR, ""),
    ])
}

pub fn of_reservation(
    workload: &Workload,
    reservation: Reservation,
    clock: Timestamp,
) -> Vec<Object> {
    let spec = json!({
        "queue": RESERVED_FOR,
        "start": format_moment(clock + reservation.starts_after),
        "duration": format!("{}s", reservation.duration.as_secs()),
        "resources": {"nvidia.com/gpu": reservation.cards},
        "nodes": Vec::from_iter((0..workload.nodes).map(nodes::name)),
        "count": 1,
    });
    decoded(
        &[object("berth.dev/v1alpha1", "Reservation", RESERVED_FOR).with(json!({"spec": spec}))],
    )
}

/// Only labels, taints and the attach limit. The node's agent reports the rest.
pub fn of_node(workload: &Workload, number: usize) -> Vec<Object> {
    let name = nodes::name(number);
    let mut manifest = node(&name, "").label(ZONE, &zone_name(nodes::zone(number)));
    if workload.tainted_node == Some(number) {
        manifest = manifest.spec(if workload.taint_is_cordon {
            "unschedulable: true"
        } else {
            "taints: [{key: pool, value: reserved, effect: NoSchedule}]"
        });
    }
    let driver = json!({"name": LIMITED_DRIVER, "allocatable": {"count": nodes::ATTACH_LIMIT}});
    let csi_node =
        object("storage.k8s.io/v1", "CSINode", &name).with(json!({"spec": {"drivers": [driver]}}));
    decoded(&[csi_node, manifest])
}

/// With the mark that kube-bridge gives a node, which no manifest can.
pub fn of_kubernetes_node() -> Vec<Object> {
    let name = nodes::name(nodes::KUBERNETES_NODE);
    let manifest = node(&name, &format!("gpu: {}, cpu: 64, memory: 256Gi", nodes::CARDS))
        .label(HOSTNAME, &name);
    let mut objects = decoded(&[manifest.card_mib(nodes::CARD_MIB)]);
    let Spec::Node(draft) = &mut objects[0].spec else { unreachable!("it is a node") };
    draft.spec.kubelet_allocatable = Some(draft.capacity.clone());
    objects
}

/// With the account and the platform, which come from a pod's submitter and not from its manifest.
pub fn of_group(workload: &Workload, group: &Group) -> Vec<Object> {
    let mut objects = decoded(&documents_of_group(workload, group));
    for pod in objects.iter_mut().filter_map(Object::pod_mut) {
        let constraints = Arc::make_mut(&mut Arc::make_mut(&mut pod.shape).constraints);
        constraints.runs_as = group
            .account
            .map(|account| RunsAs { account: Some(account.to_owned()), is_administrator: false });
        if group.is_on_kubernetes {
            constraints.platform = Platform::Kubernetes;
        }
    }
    objects
}

fn documents_of_group(workload: &Workload, group: &Group) -> Vec<Value> {
    let name = group.name();
    let volumes = volumes(workload, group);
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
            .label("group", &group.name())
            .in_queue(group.queue)
            .priority(group.priority)
            .grace(group.grace_seconds);
    if let Some(seconds) = group.declared_seconds {
        pod = pod.lasting(&format!("{seconds}s"));
    }
    if group.needs_seat(name) {
        pod = pod.seats(nodes::PLUGIN, 1);
    }
    if group.pins_cores {
        pod = pod.pinned();
    }
    if group.non_preemptible {
        pod = pod.non_preemptible();
    }
    if group.is_movable {
        pod = pod.movable();
    }
    if group.queue == RESERVED_FOR {
        pod = pod.in_reservation(RESERVED_FOR);
    }
    if group.tolerates_taint {
        pod = pod.spec(
            "tolerations: [{key: pool, value: reserved}, {key: node.kubernetes.io/unschedulable}]",
        );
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
    // A label's value cannot have the brackets of a rule that names a group.
    let label = format!("{rule:?}").replace(['(', ')'], "");
    let selecting = |name: &str, value: &str, key: &str| json!({"topologyKey": key, "labelSelector": {"matchLabels": {name: value}}});
    let term = |key: &str| selecting("rule", &label, key);
    let term_for_group = |number: usize, key: &str| selecting("group", &format!("g{number}"), key);
    let spec = match rule {
        PodRule::HostPort => {
            let ports = json!({"ports": [{"containerPort": 80, "hostPort": 8080}]});
            json!({"containers": [pod["spec"]["containers"][0].clone().with(ports)]})
        }
        PodRule::AntiAffinity => {
            json!({"affinity": {"podAntiAffinity": {REQUIRED: [term(HOSTNAME)]}}})
        }
        PodRule::AwayFrom(other) => {
            json!({"affinity": {"podAntiAffinity": {REQUIRED: [term_for_group(other, ZONE)]}}})
        }
        PodRule::Affinity => {
            json!({"affinity": {"podAffinity": {REQUIRED: [term_for_group(group.number, ZONE)]}}})
        }
        PodRule::Beside(other) => {
            json!({"affinity": {"podAffinity": {REQUIRED: [term_for_group(other, HOSTNAME)]}}})
        }
        PodRule::Spread => {
            let skew = json!({"maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"});
            json!({"topologySpreadConstraints": [term(HOSTNAME).with(skew)]})
        }
        PodRule::Disk | PodRule::ExclusiveVolume => json!({}),
    };
    pod.label("rule", &label).with(json!({"spec": spec}))
}

/// Each entry of a pod's `volumes`, with the objects that the entry refers to.
fn volumes(workload: &Workload, group: &Group) -> Vec<(Value, Vec<Value>)> {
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
    for number in 0..group.attached_volumes {
        let name = format!("{}-attached-{number}", group.name());
        let (entry, mut objects) = bound_claim(&name, "ReadWriteOnce", "kubernetes.io/os", "linux");
        objects[0]["spec"]["csi"]["driver"] = LIMITED_DRIVER.into();
        volumes.push((entry, objects));
    }
    if let Some(claim) = group.unbound_claim {
        let name = format!("{}-unbound", group.name());
        let entry = json!({"name": name, "persistentVolumeClaim": {"claimName": name}});
        let mut objects = storage_class(workload, claim);
        objects.push(volume_claim(&name, "late"));
        volumes.push((entry, objects));
    }
    volumes
}

/// The class `late`, whose claims wait for their first pod, and its volumes.
fn storage_class(workload: &Workload, claim: UnboundClaim) -> Vec<Value> {
    let class = object("storage.k8s.io/v1", "StorageClass", "late")
        .with(json!({"volumeBindingMode": "WaitForFirstConsumer"}));
    match claim {
        UnboundClaim::ProvisionedIn(zone) => {
            let in_zone =
                json!({"matchLabelExpressions": [{"key": ZONE, "values": [zone_name(zone)]}]});
            vec![class.with(json!({"provisioner": "example.com", "allowedTopologies": [in_zone]}))]
        }
        UnboundClaim::Local => {
            let local =
                |node| volume(&format!("local-{node}"), "late", HOSTNAME, &nodes::name(node));
            let mut objects =
                vec![class.with(json!({"provisioner": "kubernetes.io/no-provisioner"}))];
            objects.extend((1..workload.nodes).map(local));
            objects
        }
    }
}
