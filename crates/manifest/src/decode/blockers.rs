//! What keeps a pod waiting whatever room there is: a gate, or a hard constraint that Berth cannot
//! honour and so must not ignore.

use berth_model::{Cause, Reason, counted};
use k8s_openapi::api::core::v1::PodSpec;
use serde_json::Value;

use super::resources::containers;
use super::syntax::quoted;

/// `raw_spec` is for fields that the typed spec no longer has.
pub fn blocker(spec: &PodSpec, raw_spec: &Value) -> Option<Reason> {
    if let Some(gates @ [first, ..]) = spec.scheduling_gates.as_deref() {
        let message = format!(
            "it has {} (spec.schedulingGates), such as {}",
            counted(gates.len(), "scheduling gate"),
            quoted(&first.name)
        );
        return Some(Reason::new(Cause::SchedulingGated, message));
    }
    let found = unsupported(spec, raw_spec);
    let count = counted(found.len(), "hard constraint");
    let message = || {
        format!(
            "it has {count} that Berth does not support yet and will not ignore: {}",
            found.join(", ")
        )
    };
    (!found.is_empty()).then(|| Reason::new(Cause::UnsupportedConstraint, message()))
}

pub fn repels_other_pods(spec: &PodSpec) -> bool {
    let anti = spec.affinity.as_ref().and_then(|affinity| affinity.pod_anti_affinity.as_ref());
    anti.is_some_and(|anti| has_items(&anti.required_during_scheduling_ignored_during_execution))
}

fn has_items<T>(list: &Option<Vec<T>>) -> bool {
    list.as_ref().is_some_and(|list| !list.is_empty())
}

fn unsupported(spec: &PodSpec, raw_spec: &Value) -> Vec<&'static str> {
    let pod_affinity = spec.affinity.as_ref().and_then(|affinity| affinity.pod_affinity.as_ref());
    let mut ports = containers(spec).flat_map(|(_, container, _)| container.ports.iter().flatten());
    let on_host_network = spec.host_network == Some(true);
    let mut spreads = spec.topology_spread_constraints.iter().flatten();
    let volumes = || spec.volumes.iter().flatten();
    let checks = [
        (
            "required pod affinity (podAffinity)",
            pod_affinity
                .is_some_and(|a| has_items(&a.required_during_scheduling_ignored_during_execution)),
        ),
        ("required pod anti-affinity (podAntiAffinity)", repels_other_pods(spec)),
        (
            "topology spread (topologySpreadConstraints)",
            spreads.any(|s| s.when_unsatisfiable != "ScheduleAnyway"),
        ),
        (
            "a host port (hostPort)",
            ports.any(|port| on_host_network || port.host_port.is_some_and(|n| n > 0)),
        ),
        (
            "a volume claim (persistentVolumeClaim)",
            volumes().any(|volume| {
                volume.persistent_volume_claim.is_some() || volume.ephemeral.is_some()
            }),
        ),
        (
            "a disk that attaches to one node (volumes)",
            volumes().any(|v| {
                let is_cloud_disk = v.gce_persistent_disk.is_some()
                    || v.aws_elastic_block_store.is_some()
                    || v.azure_disk.is_some();
                is_cloud_disk || v.iscsi.is_some() || v.rbd.is_some()
            }),
        ),
        ("a resource claim (resourceClaims)", has_items(&spec.resource_claims)),
        (
            "a Kubernetes pod group (schedulingGroup)",
            spec.scheduling_group.is_some() || !raw_spec["workloadRef"].is_null(),
        ),
    ];
    checks.into_iter().filter(|(_, is_used)| *is_used).map(|(name, _)| name).collect()
}
