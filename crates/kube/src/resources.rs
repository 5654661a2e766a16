//! Where each kind is served.

use berth_manifest::WorkloadKind;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

const UNSAFE_IN_PATHS: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b':');

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Resource<'a> {
    pub api_version: &'a str,
    pub kind: &'a str,
    pub plural: &'a str,
}

pub const fn resource<'a>(api_version: &'a str, kind: &'a str, plural: &'a str) -> Resource<'a> {
    Resource { api_version, kind, plural }
}

const BERTH: &str = berth_model::names::API_VERSION;
pub const DRA: &str = "resource.k8s.io/v1";

pub const POD: Resource = resource("v1", "Pod", "pods");
pub const NODE: Resource = resource("v1", "Node", "nodes");
pub const EVENT: Resource = resource("v1", "Event", "events");
pub const NAMESPACE: Resource = resource("v1", "Namespace", "namespaces");
pub const VOLUME: Resource = resource("v1", "PersistentVolume", "persistentvolumes");
pub const VOLUME_CLAIM: Resource =
    resource("v1", "PersistentVolumeClaim", "persistentvolumeclaims");
pub const RESOURCE_CLAIM: Resource = resource(DRA, "ResourceClaim", "resourceclaims");
pub const POD_TEMPLATE: Resource = resource("v1", "PodTemplate", "podtemplates");
pub const PROVISIONING_REQUEST: Resource =
    resource("autoscaling.x-k8s.io/v1", "ProvisioningRequest", "provisioningrequests");
pub const VOLCANO_POD_GROUP: Resource =
    resource("scheduling.volcano.sh/v1beta1", "PodGroup", "podgroups");
pub const JOB: Resource = resource("batch/v1", "Job", "jobs");
pub const QUEUE: Resource = resource(BERTH, "Queue", "queues");
pub const BINDING: Resource = resource(BERTH, "QueueBinding", "queuebindings");
pub const RULE: Resource = resource(BERTH, "PodAssignmentRule", "podassignmentrules");
pub const CLUSTER_RULE: Resource =
    resource(BERTH, "ClusterPodAssignmentRule", "clusterpodassignmentrules");
pub const RESERVATION: Resource = resource(BERTH, "Reservation", "reservations");
pub const NODE_GROUP: Resource = resource(BERTH, "NodeAssignmentGroup", "nodeassignmentgroups");

pub const TOKEN_REVIEW: Resource =
    resource("authentication.k8s.io/v1", "TokenReview", "tokenreviews");
pub const WEBHOOKS: Resource = resource(
    "admissionregistration.k8s.io/v1",
    "MutatingWebhookConfiguration",
    "mutatingwebhookconfigurations",
);

pub const MANAGER: Resource = resource(BERTH, "GPUManager", "gpumanagers");

fn segment(text: &str) -> String {
    format!("/{}", utf8_percent_encode(text, UNSAFE_IN_PATHS))
}

impl<'a> From<&'a WorkloadKind> for Resource<'a> {
    fn from(kind: &'a WorkloadKind) -> Self {
        resource(&kind.api_version, &kind.kind, &kind.resource)
    }
}

impl<'a> Resource<'a> {
    pub fn group(&self) -> &'a str {
        self.api_version.split_once('/').map_or("", |(group, _)| group)
    }

    /// An empty namespace or name is left out.
    pub fn path(&self, namespace: &str, name: &str) -> String {
        let root = if self.group().is_empty() { "api" } else { "apis" };
        let within = ["namespaces", namespace].into_iter().filter(|_| !namespace.is_empty());
        let segments = [root]
            .into_iter()
            .chain(self.api_version.splitn(2, '/'))
            .chain(within)
            .chain([self.plural, name]);
        segments.filter(|part| !part.is_empty()).map(segment).collect()
    }
}

impl std::fmt::Display for Resource<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "{}{}{}",
            self.plural,
            if self.group().is_empty() { "" } else { "." },
            self.group()
        )
    }
}
