//! Short ways to write manifests. Fragments are YAML, usually in flow style.

use serde_json::{Value, json};

pub fn yaml(text: &str) -> Value {
    serde_saphyr::from_str_with_options(text, serde_saphyr::options! { strict_booleans: true })
        .unwrap()
}

pub fn lines(objects: &[Value]) -> String {
    objects.iter().map(|object| format!("{object}\n")).collect()
}

/// `name` may be `NAMESPACE/NAME`.
pub fn object(api_version: &str, kind: &str, name: &str) -> Value {
    let metadata = match name.split_once('/') {
        Some((namespace, name)) => json!({"namespace": namespace, "name": name}),
        None => json!({"name": name}),
    };
    json!({"apiVersion": api_version, "kind": kind, "metadata": metadata})
}

/// `gpu`, `milli` and `mib` stand for the three GPU resources.
pub fn resources(list: &str) -> Value {
    let full_name = |name: String| match name.as_str() {
        "gpu" => "nvidia.com/gpu".to_owned(),
        "milli" => "berth.dev/gpu-milli".to_owned(),
        "mib" => "berth.dev/gpu-memory".to_owned(),
        _ => name,
    };
    let Value::Object(list) = yaml(&format!("{{{list}}}")) else { unreachable!() };
    list.into_iter().map(|(name, amount)| (full_name(name), amount)).collect()
}

pub fn node(name: &str, allocatable: &str) -> Value {
    object("v1", "Node", name).with(json!({"status": {"allocatable": resources(allocatable)}}))
}

pub fn container(name: &str, limits: &str) -> Value {
    json!({"name": name, "image": "example.com/work", "resources": {"limits": resources(limits)}})
}

pub fn sidecar(name: &str, limits: &str) -> Value {
    container(name, limits).with(json!({"restartPolicy": "Always"}))
}

pub fn pod(name: &str, limits: &str) -> Value {
    object("v1", "Pod", name).with(json!({"spec": {"containers": [container("main", limits)]}}))
}

/// `PREFIX-0`, `PREFIX-1` and so on.
pub fn pods(prefix: &str, count: usize, make: impl Fn(&str) -> Value) -> Vec<Value> {
    (0..count).map(|number| make(&format!("{prefix}-{number}"))).collect()
}

pub fn job(name: &str, spec: &str, template: Value) -> Value {
    let template = json!({"metadata": {"annotations": template["metadata"]["annotations"]}, "spec": template["spec"]});
    object("batch/v1", "Job", name).spec(spec).with(json!({"spec": {"template": template}}))
}

pub fn queue(name: &str, limit: &str) -> Value {
    object("berth.dev/v1alpha1", "Queue", name).with(json!({"spec": {"limit": resources(limit)}}))
}

/// A queue with a guarantee. `spec` has any further fields.
pub fn guaranteed_queue(name: &str, guaranteed: &str, spec: &str) -> Value {
    queue(name, "").with(json!({"spec": {"guaranteed": resources(guaranteed)}})).spec(spec)
}

/// A binding that needs all of its `size` members, followed by the members: `NAME-0` and so on.
pub fn gang(name: &str, size: usize, spec: &str, member: impl Fn(&str) -> Value) -> Vec<Value> {
    let binding = binding(name, &format!("minMember: {size}")).spec(spec);
    [vec![binding], pods(name, size, |pod| member(pod).in_gang(name))].concat()
}

/// Pods of one GPU each, named after their queue.
pub fn one_gpu_pods(queue: &str, count: usize, at: &str) -> Vec<Value> {
    pods(queue, count, |name| pod(name, "gpu: 1").in_queue(queue).at(at))
}

pub fn binding(name: &str, spec: &str) -> Value {
    object("berth.dev/v1alpha1", "QueueBinding", name).spec(spec)
}

pub fn reservation(name: &str, spec: &str) -> Value {
    object("berth.dev/v1alpha1", "Reservation", name).spec(spec)
}

pub fn priority_class(name: &str, value: i32) -> Value {
    object("scheduling.k8s.io/v1", "PriorityClass", name).with(json!({"value": value}))
}

/// A cluster rule, unless `name` has a namespace.
pub fn rule(name: &str, spec: &str) -> Value {
    let kind = if name.contains('/') { "PodAssignmentRule" } else { "ClusterPodAssignmentRule" };
    object("berth.dev/v1alpha1", kind, name).spec(spec)
}

/// A volume of 1Gi that only nodes with the label `key=value` can reach.
pub fn volume(name: &str, class: &str, key: &str, value: &str) -> Value {
    object("v1", "PersistentVolume", name).spec(&format!(
        "storageClassName: '{class}', capacity: {{storage: 1Gi}}, accessModes: [ReadWriteOnce], csi: {{driver: example.com, volumeHandle: {name}}},
         nodeAffinity: {{required: {{nodeSelectorTerms: [{{matchExpressions: [{{key: {key}, operator: In, values: [{value}]}}]}}]}}}}"
    ))
}

pub fn volume_claim(name: &str, class: &str) -> Value {
    object("v1", "PersistentVolumeClaim", name)
        .spec(&format!("storageClassName: '{class}', accessModes: [ReadWriteOnce], resources: {{requests: {{storage: 1Gi}}}}"))
}

pub trait Edit: Sized {
    /// Applies a JSON merge patch.
    fn with(self, patch: Value) -> Self;

    fn spec(self, fields: &str) -> Self {
        self.with(json!({"spec": yaml(&format!("{{{fields}}}"))}))
    }

    fn label(self, key: &str, value: &str) -> Self {
        self.with(json!({"metadata": {"labels": {key: value}}}))
    }

    fn annotate(self, key: &str, value: &str) -> Self {
        self.with(json!({"metadata": {"annotations": {key: value}}}))
    }

    fn in_queue(self, queue: &str) -> Self {
        self.label("berth.dev/queue", queue)
    }

    fn in_gang(self, binding: &str) -> Self {
        self.label("berth.dev/queue-binding", binding)
    }

    fn lasting(self, duration: &str) -> Self {
        self.annotate("berth.dev/duration", duration)
    }

    fn at(self, time: &str) -> Self {
        self.annotate("berth.dev/submit-at", time)
    }

    fn priority(self, priority: i32) -> Self {
        self.with(json!({"spec": {"priority": priority}}))
    }

    fn grace(self, seconds: u32) -> Self {
        self.with(json!({"spec": {"terminationGracePeriodSeconds": seconds}}))
    }

    fn never_preempting(self) -> Self {
        self.spec("preemptionPolicy: Never")
    }

    fn non_preemptible(self) -> Self {
        self.label("berth.dev/preemptible", "false")
    }

    fn movable(self) -> Self {
        self.label("berth.dev/movable", "true")
    }

    fn in_reservation(self, name: &str) -> Self {
        self.label("berth.dev/reservation", name)
    }

    fn idle_after(self, time: &str) -> Self {
        self.annotate("berth.dev/idle-after", time)
    }

    /// It runs for `time`, and does not tell the scheduler.
    fn running_for(self, time: &str) -> Self {
        self.annotate("berth.dev/runs-for", time)
    }

    /// Prebinds the pod to `node`.
    fn on(self, node: &str) -> Self {
        self.with(json!({"spec": {"nodeName": node}}))
    }

    fn pinned(self) -> Self {
        self.annotate("berth.dev/cpu-bind", "true")
    }

    /// The licence seats that a pod requests from `plugin`, or that a node has.
    fn seats(self, plugin: &str, seats: u32) -> Self {
        self.annotate(
            &format!("resources.berth.dev/{plugin}"),
            &json!({"seats": seats}).to_string(),
        )
    }

    fn card_mib(self, mib: u32) -> Self {
        self.label("nvidia.com/gpu.memory", &mib.to_string())
    }

    fn inits(self, containers: &[Value]) -> Self {
        self.with(json!({"spec": {"initContainers": containers}}))
    }

    fn containers(self, containers: &[Value]) -> Self {
        self.with(json!({"spec": {"containers": containers}}))
    }
}

impl Edit for Value {
    fn with(mut self, patch: Value) -> Self {
        json_patch::merge(&mut self, &patch);
        self
    }
}
