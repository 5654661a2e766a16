//! The Reservation CRD.

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::common::{Condition, DurationText, Labels, NameOrEmpty, ResourceList};

#[derive(CustomResource, Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[kube(group = "berth.dev", version = "v1alpha1", kind = "Reservation")]
#[kube(plural = "reservations", shortname = "resv", category = "berth")]
#[kube(status = "ReservationStatus")]
#[kube(doc = "Books room for a future window. The room is lent until it is needed.")]
#[kube(printcolumn(name = "State", type_ = "string", json_path = ".status.state"))]
#[kube(printcolumn(name = "Queue", type_ = "string", json_path = ".spec.queue"))]
#[kube(printcolumn(name = "Start", type_ = "string", json_path = ".spec.start"))]
#[kube(printcolumn(name = "End", type_ = "string", json_path = ".status.end"))]
#[kube(printcolumn(name = "Running", type_ = "integer", json_path = ".status.running"))]
#[kube(printcolumn(name = "Refused", type_ = "string", json_path = ".status.refused"))]
#[serde(rename_all = "camelCase")]
pub struct ReservationSpec {
    /// Who may use it, and who is charged.
    pub queue: Option<NameOrEmpty>,
    /// Such as 2027-01-11T09:00:00Z.
    pub start: Option<String>,
    pub duration: Option<DurationText>,
    /// How many members it has. Each is on one node.
    #[schemars(range(min = 1))]
    pub count: Option<i64>,
    /// For each member.
    pub resources: Option<ResourceList>,
    /// Its nodes must have these labels.
    pub node_selector: Option<Labels>,
    /// The nodes that it may be on; all if empty.
    pub nodes: Option<Vec<String>>,
    /// Nobody may use its nodes.
    pub maintenance: Option<bool>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ReservationStatus {
    /// Booked, Active, Short, Ended or Refused.
    pub state: Option<String>,
    pub end: Option<String>,
    pub members: Option<i64>,
    /// How many members have no node.
    pub missing: Option<i64>,
    /// Where it would be if it were needed now.
    pub nodes: Option<Vec<String>>,
    pub running: Option<i64>,
    /// Why Berth does not take the spec as it stands.
    pub refused: Option<String>,
    pub observed_generation: Option<i64>,
    pub conditions: Option<Vec<Condition>>,
}
