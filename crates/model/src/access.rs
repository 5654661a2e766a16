//! Who is calling, and what they may touch.

use serde::{Deserialize, Serialize};

use crate::accounts::RunsAs;
use crate::catalog::Catalog;
use crate::error::FieldError;
use crate::limits;
use crate::object::{Kind, ObjectKey};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum TokenRole {
    Administrator,
    /// Submits work in the token's namespaces, to the token's queues.
    User,
    Viewer,
    /// Reads one node, and the pods on that node.
    Node,
}

impl TokenRole {
    pub const ALL: [Self; 4] = [Self::Administrator, Self::User, Self::Viewer, Self::Node];

    pub const PEOPLE: [Self; 3] = [Self::Administrator, Self::User, Self::Viewer];

    pub fn name(self) -> &'static str {
        match self {
            Self::Administrator => "administrator",
            Self::User => "user",
            Self::Viewer => "viewer",
            Self::Node => "node",
        }
    }
}

/// The identity and permissions of a token.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Caller {
    pub name: String,
    pub role: TokenRole,
    /// Empty means all namespaces.
    #[serde(default)]
    pub namespaces: Vec<String>,
    /// Empty means every queue that is open to the namespace.
    #[serde(default)]
    pub queues: Vec<String>,
    #[serde(default)]
    pub node: Option<String>,
    /// The Unix login that the caller's processes run as.
    #[serde(default, rename = "user")]
    pub account: Option<String>,
}

impl Caller {
    /// A caller that is restricted only by `role`.
    pub fn new(name: &str, role: TokenRole) -> Self {
        Self {
            name: name.to_owned(),
            role,
            namespaces: Vec::new(),
            queues: Vec::new(),
            node: None,
            account: None,
        }
    }

    pub fn administrator(name: &str) -> Self {
        Self::new(name, TokenRole::Administrator)
    }

    pub fn is_administrator(&self) -> bool {
        self.role == TokenRole::Administrator
    }

    pub fn may_act_as_any_node(&self) -> bool {
        self.is_administrator() || (self.role == TokenRole::Node && self.node.is_none())
    }

    /// The namespace that takes the place of `default`, for a caller who may not use that one.
    pub fn default_namespace(&self) -> Option<&str> {
        let first = self.namespaces.first().map(String::as_str);
        first.filter(|_| self.check_namespace(crate::names::DEFAULT_NAMESPACE).is_err())
    }

    pub fn check_namespace(&self, namespace: &str) -> Result<(), String> {
        if self.namespaces.is_empty() || self.namespaces.iter().any(|allowed| allowed == namespace)
        {
            return Ok(());
        }
        Err(format!(
            "token {:?} has no access to namespace {namespace:?}; it has {}",
            self.name,
            self.namespaces.join(", ")
        ))
    }

    pub fn check_write(&self, key: &ObjectKey) -> Result<(), FieldError> {
        match self.role {
            TokenRole::Administrator => Ok(()),
            TokenRole::User if key.kind.is_namespaced() => self
                .check_namespace(&key.namespace)
                .map_err(|cause| FieldError::forbidden("metadata.namespace", cause)),
            _ => Err(only_administrators(key.kind)),
        }
    }

    /// An administrator's work is accepted in any queue, and waits if the queue is blocked.
    pub fn check_queue(
        &self,
        catalog: &Catalog,
        namespace: &str,
        queue: &str,
    ) -> Result<(), String> {
        if self.is_administrator() {
            return Ok(());
        }
        if !self.queues.is_empty() && !self.queues.iter().any(|allowed| allowed == queue) {
            return Err(format!(
                "token {:?} may not use queue {queue:?}; it may use {}",
                self.name,
                self.queues.join(", ")
            ));
        }
        let groups = catalog.queues.get(queue).map_or(&[][..], |spec| &spec.groups);
        if self.queues.is_empty() && !groups.is_empty() {
            return Err(format!(
                "queue {queue:?} is for the members of {}, and for tokens that name it",
                groups.join(", ")
            ));
        }
        catalog.blocker(namespace, queue).map_or(Ok(()), Err)
    }

    /// The priority that this caller gets in `queue` by asking for `wanted`. A user gets no more
    /// than an administrator has offered, by a PriorityClass or by the queue's `maxPriority`.
    /// `queue` is `None` if the pod does not choose its queue.
    pub fn granted_priority(
        &self,
        catalog: &Catalog,
        queue: Option<&str>,
        wanted: i32,
    ) -> Result<i32, FieldError> {
        if self.is_administrator() || wanted == catalog.default_priority() {
            return Ok(wanted);
        }
        let cap = queue.and_then(|queue| catalog.max_priority(queue));
        if wanted > limits::USER_PRIORITY_MAX && cap.is_none() {
            let cause = format!(
                "a priority above {}, as of a system- class, is for administrators",
                limits::USER_PRIORITY_MAX
            );
            return Err(FieldError::forbidden("spec.priorityClassName", cause));
        }
        let offered = catalog.highest_offered_priority();
        Ok(wanted.min(cap.map_or(offered, |cap| cap.max(offered))))
    }
}

pub fn only_administrators(kind: Kind) -> FieldError {
    FieldError::forbidden("", format!("only an administrator may write a {}", kind.name()))
}

impl RunsAs {
    /// `None` if every node can run this caller's processes.
    pub fn of(caller: &Caller) -> Option<Self> {
        let runs_as =
            Self { account: caller.account.clone(), is_administrator: caller.is_administrator() };
        (runs_as.account.is_some() || !runs_as.is_administrator).then_some(runs_as)
    }
}
