//! Other projects' annotations, gates and finalizers that kube-bridge writes or removes.

/// Keep Cluster Autoscaler and Karpenter from draining a pod's node.
pub const KEEP_POD: [(&str, &str); 2] =
    [("cluster-autoscaler.kubernetes.io/safe-to-evict", "false"), (DO_NOT_DISRUPT, "true")];
/// Keep them from removing a node.
pub const KEEP_NODE: [&str; 2] =
    ["cluster-autoscaler.kubernetes.io/scale-down-disabled", DO_NOT_DISRUPT];
const DO_NOT_DISRUPT: &str = "karpenter.sh/do-not-disrupt";
/// On a node: which of [`KEEP_NODE`] Berth has set, with commas.
pub const ROOM_HELD: &str = "berth.dev/room-held";
/// On a pod for the default scheduler, which Berth has taken over from Kueue.
pub const ADOPTED: &str = "berth.dev/adopted";

pub const KUEUE_GATES: [&str; 2] = ["kueue.x-k8s.io/admission", "kueue.x-k8s.io/topology"];
pub const KUEUE_FINALIZER: &str = "kueue.x-k8s.io/managed";
/// The Job controller counts only the pods that have this.
pub const JOB_TRACKING_FINALIZER: &str = "batch.kubernetes.io/job-tracking";

/// Has Kubernetes free a ResourceClaim's devices once its last pod has ended.
pub const CLAIM_FINALIZER: &str = "resource.kubernetes.io/delete-protection";
/// On a ResourceClaim: the last version for which a write may still be on its way.
pub const VOIDED_VERSION: &str = "berth.dev/voided-version";
