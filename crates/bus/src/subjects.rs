//! Every subject. Subjects are constants, so no user's text can end up in one.

use std::time::Duration;

use prost::Message;

use crate::pb;

pub const LEDGER_CHANGED: &str = "berth.v1.news";
pub const OUTPUT_STORED: &str = "berth.v1.printed";
pub const STREAM_AWAITED: &str = "berth.v1.stream-awaited";
pub const HEARTBEAT: &str = "berth.v1.heartbeat";
pub const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);
/// Names the install that a message is from, or for.
pub const INSTALL_HEADER: &str = "Berth-Install";
/// Marks a reply whose payload is a `Failure`.
pub const FAILURE_HEADER: &str = "Berth-Failure";

/// A request, which one replica of a service answers.
pub trait Call: Message + Default + 'static {
    const SUBJECT: &'static str;
    type Reply: Message + Default;

    /// The name of the service that answers the request.
    fn service() -> &'static str {
        Self::SUBJECT.split('.').nth(2).unwrap_or_default()
    }

    fn name() -> &'static str {
        Self::SUBJECT.rsplit('.').next().unwrap_or_default()
    }
}

macro_rules! calls {
    ($($service:literal { $($request:ident -> $reply:ident,)* })*) => {
        /// Every subject, with the name of a request's reply message.
        pub const SUBJECTS: &[(&str, &str)] =
            &[(LEDGER_CHANGED, ""), (OUTPUT_STORED, ""), (STREAM_AWAITED, ""), (HEARTBEAT, ""), $($((pb::$request::SUBJECT, stringify!($reply)),)*)*];
    $($(
        impl Call for pb::$request {
            const SUBJECT: &'static str = concat!("berth.v1.", $service, ".", stringify!($request));
            type Reply = pb::$reply;
        }
    )*)*};
}

calls! {
    "allocator" {
        PlaceBatch -> BatchAnswer,
        GetDeployCapacity -> DeployCapacity,
        Resize -> Resized,
        RollBackResize -> Resized,
        Remap -> Remapped,
        SetNodeCapacity -> Adjusted,
        SetNodeUsage -> Adjusted,
        GetNodeResources -> NodeResourceList,
        GetMostIdleNode -> MostIdleNode,
        GetMetricsDescription -> MetricDescriptions,
        GetNodesMetrics -> NodeMetrics,
    }
    "gateway" {
        AddNode -> NodeResources,
        RemoveNode -> Removed,
        Allocate -> Allocated,
        RollBackAllocation -> Removed,
        GetSecretsKey -> SecretsKey,
    }
    "device-registry" {
        TakeInventory -> Prepared,
        PublishNodes -> Published,
        ReportNode -> ReportTaken,
        RenewLeases -> LeasesRenewed,
        MaintainNode -> NodeMaintained,
    }
    "pod-assignment" {
        AssignPods -> Prepared,
        PodIsProtected -> Protection,
        GetPodAssignmentsScheduling -> SchedulingBlocks,
        GetPodSchedulingPatches -> SchedulingPatches,
    }
    "queue-binding" {
        Publish -> Published,
        GetQueueBinding -> QueueBinding,
        GetQueueBindingByName -> QueueBinding,
        GetQueueBindingListFromQueue -> QueueBindingList,
        AnnotatePod -> Annotated,
        GetNodeAvailableResource -> Resources,
        GetAvailableNodeResources -> Resources,
        CheckResources -> ResourceCheck,
    }
}
