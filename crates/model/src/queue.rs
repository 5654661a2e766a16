//! Queues, and the bindings that tie gangs to them.

use serde::{Deserialize, Serialize};

use crate::Amounts;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct QueueSpec {
    pub parent: Option<String>,
    pub limit: Amounts,
    /// Who may use it; everyone if empty.
    pub namespaces: Vec<String>,
    /// Nothing more starts in it.
    pub closed: bool,
    /// A higher priority counts as this.
    pub max_priority: Option<i32>,
}

impl QueueSpec {
    pub fn allows(&self, namespace: &str) -> bool {
        self.namespaces.is_empty() || self.namespaces.iter().any(|allowed| allowed == namespace)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct BindingKey {
    pub namespace: String,
    pub name: String,
}

impl BindingKey {
    pub fn new(namespace: &str, name: &str) -> Self {
        Self { namespace: namespace.to_owned(), name: name.to_owned() }
    }
}

impl std::fmt::Display for BindingKey {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BindingSpec {
    pub queue: String,
    pub min_member: u32,
    #[serde(default)]
    pub priority_class: Option<String>,
    /// A node label key.
    #[serde(default)]
    pub required_topology: Option<String>,
}

/// A binding as the queues see it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Binding {
    pub key: BindingKey,
    pub spec: BindingSpec,
    /// Its class's. Without one, its members' highest counts.
    pub priority: Option<i32>,
    /// Pods of its Job that have succeeded, even if they have since been deleted.
    pub job_succeeded: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BindingPhase {
    /// No member is placed.
    Ready,
    /// Some are.
    Pending,
    /// All are.
    Scheduled,
}

impl BindingPhase {
    pub fn of(scheduled: i64, pending: i64) -> Self {
        match (scheduled, pending) {
            (0, _) => Self::Ready,
            (_, 0) => Self::Scheduled,
            _ => Self::Pending,
        }
    }
}
