//! What a scheduler writes: a claim's allocation, and the claim and status of extended resources.

use berth_model::dra::{DeviceCount, DeviceResult, ExtendedRequest, format_quantity};
use serde_json::{Map, Value, json};
use uuid::Uuid;

use super::claims::request_in;
use super::{DeviceObjects, ResourceClaim};
use crate::json::{items, text};

impl DeviceObjects {
    /// `status.allocation`, for devices of `node`. Each share gets an id from `new_id`.
    pub fn allocation_status(
        &self,
        claim: &ResourceClaim,
        results: &[DeviceResult],
        node: &str,
        new_id: impl Fn() -> Uuid,
    ) -> Value {
        let entries = results.iter().map(|result| {
            let mut entry = json!({
                "request": result.request,
                "driver": result.device.driver(),
                "pool": result.device.pool(),
                "device": result.device.name(),
            });
            if result.has_admin_access {
                entry["adminAccess"] = true.into();
            }
            // Without them, Kubernetes would evict the pod for a taint that it tolerates.
            let tolerations = &request_in(&claim.spec, &result.request)["tolerations"];
            if tolerations.is_array() {
                entry["tolerations"] = tolerations.clone();
            }
            if let Some(share) = &result.share {
                let consumed =
                    share.iter().map(|(name, it)| (name.into(), format_quantity(it).into()));
                entry["shareID"] = json!(new_id());
                entry["consumedCapacity"] = Map::from_iter(consumed).into();
            }
            entry
        });
        let mut allocation = json!({"devices": {"results": Vec::from_iter(entries)}});
        let config = self.config(claim, results);
        if !config.is_empty() {
            allocation["devices"]["config"] = config.into();
        }
        if !results.is_empty() {
            let name = json!({"key": "metadata.name", "operator": "In", "values": [node]});
            allocation["nodeSelector"] = json!({"nodeSelectorTerms": [{"matchFields": [name]}]});
        }
        allocation
    }

    /// The classes' entries, and then the claim's, which a driver lets override them.
    fn config(&self, claim: &ResourceClaim, results: &[DeviceResult]) -> Vec<Value> {
        let mut used: Vec<(&str, &str)> =
            results.iter().map(|it| (&*it.class, &*it.request)).collect();
        used.sort_unstable();
        used.dedup();
        let mut config = Vec::new();
        for of_class in used.chunk_by(|a, b| a.0 == b.0) {
            let requests: Vec<&str> = of_class.iter().map(|(_, request)| *request).collect();
            let class = self.classes.get(of_class[0].0).and_then(|class| class.as_ref().ok());
            for entry in class.iter().flat_map(|class| &class.config) {
                config.push(
                    json!({"source": "FromClass", "requests": requests, "opaque": entry["opaque"]}),
                );
            }
        }
        let is_used = |name: &Value| {
            !text(name).contains('/') || used.iter().any(|(_, request)| name == request)
        };
        for entry in items(&claim.spec["devices"]["config"]) {
            let requests = items(&entry["requests"]);
            if requests.is_empty() || requests.iter().any(is_used) {
                let mut entry = entry.clone();
                entry["source"] = "FromClaim".into();
                config.push(entry);
            }
        }
        config
    }
}

/// The spec of the claim that stands for `requests`.
pub fn extended_claim_spec(requests: &[&ExtendedRequest]) -> Value {
    let alternatives = requests.iter().flat_map(|extended| &extended.request.alternatives);
    let requests = alternatives.map(|alternative| {
        let mut exactly = json!({"deviceClassName": alternative.class});
        if let DeviceCount::Exactly(count) = alternative.count {
            exactly["count"] = count.into();
        }
        json!({"name": alternative.name, "exactly": exactly})
    });
    json!({"devices": {"requests": Vec::from_iter(requests)}})
}

/// A pod's `status.extendedResourceClaimStatus`.
pub fn extended_claim_status(claim: &str, requests: &[&ExtendedRequest]) -> Value {
    let mappings = requests.iter().flat_map(|extended| {
        let ExtendedRequest { container, resource, request, reused_by } = extended;
        reused_by.iter().chain([container]).map(move |container| {
            json!({"containerName": container, "resourceName": resource, "requestName": request.name})
        })
    });
    json!({"resourceClaimName": claim, "requestMappings": Vec::from_iter(mappings)})
}
