//! Berth's domain types, with their units. No I/O, no clock.
//!
//! Types that derive `Serialize` are stored in Postgres as JSON: add fields with a default, and
//! never rename one.

mod access;
mod accounts;
mod adjustments;
mod amounts;
mod batch;
mod books;
mod call;
mod cards;
mod catalog;
mod changes;
mod claims;
mod constraints;
mod copies;
mod cores;
mod facts;
mod fitting;
mod job;
pub mod limits;
mod machine;
pub mod names;
mod node;
mod object;
mod plugins;
mod pod;
mod presence;
mod quantity;
mod queue;
mod reason;
mod records;
mod refusal;
mod resize;
mod rule;
mod runs;
mod scene;
mod shape;
mod snapshot;
mod strategy;
mod time;
mod wiring;

pub use access::{Caller, TokenRole, only_administrators};
pub use accounts::{NodeAccounts, RunsAs, check_account, check_login};
pub use adjustments::{Adjustments, Setting, Settings};
pub use amounts::{Amounts, MICROS_PER_GPU, format_amount};
pub use batch::{
    Batch, Group, HoldOutlook, MayHold, Member, Order, Plan, PlannedGroup, Verdict, WaitFor,
};
pub use books::{Books, CardCharge, Grant, NodeBook, Placement, QueueBook};
pub use call::{Answer, Assigned, Change, Publication, Removal};
pub use cards::{Card, CardAsk, CardRoom, CardUse, Portion, Role, Share, WHOLE_MILLI};
pub use catalog::{Catalog, PriorityClass, queue_label_field};
pub use changes::{Changes, NodeState, QueueState, Turnover};
pub use claims::{Claim, Entry, Eviction, EvictionCause, Hold, Terms};
pub use constraints::{
    Constraints, Mismatch, Models, Operator, Preference, Realm, Requirement, Term, Toleration,
    TolerationOperator,
};
pub use copies::{CORES, Prospect, UNBOUNDED, total_copies};
pub use cores::{CORES_MAX, Pins, core_list};
pub use facts::{NamedCard, place_fact};
pub use fitting::{CardFit, any_fit, each_fit};
pub use job::{JobBinding, JobProgress, JobSpec, job_pod_name};
pub use machine::{CardLoad, DeviceFacts, Health, Lease, NodeFacts, NodeUse, PodUse, is_device_id};
pub use node::{Capacity, CardSpec, Inventory, NodeDraft, NodeId, NodeSpec, Taint, TaintEffect};
pub use object::{Kind, Labels, Object, ObjectKey, Spec};
pub use plugins::{PluginPart, PluginParts, PluginRequests};
pub use pod::{Assignment, Lane, LaneId, Outcome, PodDraft, PodUid, QueuedPod, Stage};
pub use presence::{
    Badge, Guard, Manners, Neighbours, Peers, Port, Presence, Selector, Spread, Storage, Supply,
    Unbound, selects,
};
pub use quantity::{Quantity, QuantityError};
pub use queue::{
    Binding, BindingKey, BindingPhase, BindingSpec, Budget, QueueBar, QueueMode, QueueSpec,
    Topology, queue_to_charge,
};
pub use reason::{Cause, Reason, counted};
pub use records::{
    BindingRecord, ChangeRecord, DeviceRecord, EventRecord, JobRecord, NodeRecord, PodRecord,
    QueueRecord, RuleRecord, Stored, TerminatingPod, UsageRecord,
};
pub use refusal::{Fault, Refusal, Warning};
pub use resize::{Limits, ResizeAnswer, ResizeOrder};
pub use rule::{MergeStrategy, Rule, Scheduling};
pub use runs::{
    Allocation, ContainerState, ContainerStatus, Exit, GangPlace, HostDevice, HostMount, Orders,
    Printed, Report, ReportAnswer, RunId, RunNews, RunOptions, RunOrder, RunStatus, Submitter,
    Wishes, tidy,
};
pub use scene::{CardFault, CardShares, QueueStanding, Sample};
pub use shape::{Shape, Tenure};
pub use snapshot::{Snapshot, SnapshotJob, SnapshotNode, SnapshotPod};
pub use strategy::{Deployment, Shortfall, Site, Strategy, StrategyKind};
pub use time::{Millis, format_span};
pub use wiring::{CardWiring, Wiring};

/// Hash collections with a fixed seed, so that a simulation replays exactly.
pub type HashMap<K, V> = std::collections::HashMap<K, V, foldhash::fast::FixedState>;
pub type HashSet<T> = std::collections::HashSet<T, foldhash::fast::FixedState>;

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
