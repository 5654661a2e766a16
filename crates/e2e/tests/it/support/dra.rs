//! Short ways to write the objects of Dynamic Resource Allocation, as NVIDIA's driver has them.

use berth_kube::Call;
use berth_kube::resources::{DRA, RESOURCE_CLAIM};
use serde_json::{Value, json};

use super::Pods;
use super::kube::{Kube, berth_pod, fake_node};
use super::objects::{Edit, object, yaml};

/// The name of the driver, and of its class for whole GPUs.
pub const NVIDIA: &str = "gpu.nvidia.com";
pub const GATES: &str = "--feature-gates=DRAConsumableCapacity=true,DRAPartitionableDevices=true,DRADeviceTaints=true,DRAExtendedResource=true";

pub fn class(name: &str, expression: &str) -> Value {
    object(DRA, "DeviceClass", name).with(json!({"spec": {"selectors": [selector(expression)]}}))
}

/// It has all the driver's devices.
pub fn gpu_class() -> Value {
    class(NVIDIA, "device.driver == 'gpu.nvidia.com'")
}

pub fn selector(expression: &str) -> Value {
    json!({"cel": {"expression": expression}})
}

pub fn gpu(name: &str, product: &str, gib: u32, capability: &str) -> Value {
    let attributes = json!({
        "type": {"string": "gpu"},
        "productName": {"string": product},
        "cudaComputeCapability": {"version": capability},
    });
    json!({"name": name, "attributes": attributes, "capacity": {"memory": {"value": format!("{gib}Gi")}}})
}

pub fn l4(name: &str) -> Value {
    gpu(name, "L4", 24, "8.9.0")
}

pub fn h100(name: &str) -> Value {
    gpu(name, "H100", 80, "9.0.0")
}

/// The one slice of a pool that is named after its node.
pub fn slice(node: &str, devices: &[Value]) -> Value {
    let pool = json!({"name": node, "generation": 1, "resourceSliceCount": 1});
    let spec = json!({"driver": NVIDIA, "nodeName": node, "pool": pool, "devices": devices});
    object(DRA, "ResourceSlice", node).with(json!({"spec": spec}))
}

/// A node, and a slice with the H100s `g0`, `g1` and so on.
pub fn node_with_gpus(name: &str, count: usize) -> Vec<Value> {
    let gpus: Vec<Value> = (0..count).map(|at| h100(&format!("g{at}"))).collect();
    vec![fake_node(name, "cpu: 96, memory: 768Gi"), slice(name, &gpus)]
}

/// A request, or with `fields` empty one for any GPU.
pub fn request(name: &str, fields: &str) -> Value {
    let exactly = json!({"deviceClassName": NVIDIA}).with(yaml(&format!("{{{fields}}}")));
    json!({"name": name, "exactly": exactly})
}

/// A claim's `spec.devices`, with one request.
pub fn asking(fields: &str) -> Value {
    json!({"requests": [request("gpu", fields)]})
}

pub fn claim(name: &str, devices: Value) -> Value {
    object(DRA, "ResourceClaim", name).with(json!({"spec": {"devices": devices}}))
}

pub fn template(name: &str, devices: Value) -> Value {
    object(DRA, "ResourceClaimTemplate", name).with(json!({"spec": {"spec": {"devices": devices}}}))
}

pub fn pod_from_template(name: &str, template: &str) -> Value {
    berth_pod(name, "")
        .spec(&format!("resourceClaims: [{{name: gpus, resourceClaimTemplateName: {template}}}]"))
}

pub fn pod_with_claim(name: &str, claim: &str) -> Value {
    berth_pod(name, "")
        .spec(&format!("resourceClaims: [{{name: gpus, resourceClaimName: {claim}}}]"))
}

pub fn only_on(pod: Value, node: &str) -> Value {
    pod.spec(&format!("nodeSelector: {{kubernetes.io/hostname: {node}}}"))
}

/// The status of a claim whose `results` are reserved for something that is no pod.
pub fn status_of_another(node: &str, results: &[Value]) -> Value {
    let known = json!({"request": "gpu", "driver": NVIDIA, "pool": node});
    let results: Vec<Value> = results.iter().map(|it| known.clone().with(it.clone())).collect();
    let name = json!({"key": "metadata.name", "operator": "In", "values": [node]});
    let nodes = json!({"nodeSelectorTerms": [{"matchFields": [name]}]});
    let consumer =
        json!({"apiGroup": "example.com", "resource": "machines", "name": "m", "uid": "m"});
    json!({"allocation": {"devices": {"results": results}, "nodeSelector": nodes}, "reservedFor": [consumer]})
}

pub fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

pub fn results_of(claim: &Value) -> &[Value] {
    list(&claim["status"]["allocation"]["devices"]["results"])
}

pub fn is_reserved_for(claim: &Value, pod: &str) -> bool {
    list(&claim["status"]["reservedFor"]).iter().any(|consumer| consumer["name"] == pod)
}

impl Pods {
    /// What the ledger or a simulation has given the pod's claims, each as `REQUEST=DEVICE`.
    pub fn claimed(&self, pod: &str) -> Vec<String> {
        let describe = |grant: &Value| {
            let (_, request) = grant["claim"].as_str()?.split_once('/')?;
            Some(format!("{request}={}", grant["id"].as_str()?.rsplit('/').next()?))
        };
        let mut all: Vec<String> = self.devices(pod).iter().filter_map(describe).collect();
        all.sort();
        all
    }
}

impl Kube {
    pub fn claims(&self) -> Vec<Value> {
        list(&self.send(Call::get(RESOURCE_CLAIM.path("", ""))).unwrap()["items"]).to_vec()
    }

    /// What the claims that are reserved for the pod have, each as `REQUEST=DEVICE`.
    pub fn claimed(&self, pod: &str) -> Vec<String> {
        let claims = self.claims();
        let results =
            claims.iter().filter(|claim| is_reserved_for(claim, pod)).flat_map(results_of);
        let describe = |result: &Value| {
            format!(
                "{}={}",
                result["request"].as_str().unwrap(),
                result["device"].as_str().unwrap()
            )
        };
        let mut all: Vec<String> = results.map(describe).collect();
        all.sort();
        all
    }

    pub fn set_claim_status(&self, name: &str, status: Value) {
        self.send(Call::set_status(RESOURCE_CLAIM.path("default", name), status)).unwrap();
    }

    /// Lets the claims in the default namespace have `adminAccess`.
    pub fn allow_admin_access(&self) {
        self.kubectl("label namespace default resource.kubernetes.io/admin-access=true").ok();
    }
}
