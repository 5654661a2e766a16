//! Who is calling, and what they may touch.

use serde::{Deserialize, Serialize};

use crate::{Catalog, Fault, Kind, ObjectKey};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum TokenRole {
    Administrator,
    /// Submits work in its own namespaces, to its permitted queues.
    User,
    Viewer,
    /// Reads one node, and the pods on it.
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

/// What a token stands for.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Caller {
    pub name: String,
    pub role: TokenRole,
    /// All, if empty.
    #[serde(default)]
    pub namespaces: Vec<String>,
    /// If empty, every queue that is open to the namespace.
    #[serde(default)]
    pub queues: Vec<String>,
    #[serde(default)]
    pub node: Option<String>,
}

impl Caller {
    pub fn administrator(name: &str) -> Self {
        let role = TokenRole::Administrator;
        Self { name: name.to_owned(), role, namespaces: Vec::new(), queues: Vec::new(), node: None }
    }

    pub fn is_administrator(&self) -> bool {
        self.role == TokenRole::Administrator
    }

    pub fn speaks_for_any_node(&self) -> bool {
        self.is_administrator() || (self.role == TokenRole::Node && self.node.is_none())
    }

    pub fn check_namespace(&self, namespace: &str) -> Result<(), String> {
        if self.namespaces.is_empty() || self.namespaces.iter().any(|own| own == namespace) {
            return Ok(());
        }
        Err(format!(
            "token {:?} has no access to namespace {namespace:?}; it has {}",
            self.name,
            self.namespaces.join(", ")
        ))
    }

    pub fn check_write(&self, key: &ObjectKey) -> Result<(), Fault> {
        match self.role {
            TokenRole::Administrator => Ok(()),
            TokenRole::User if key.kind.is_namespaced() => self
                .check_namespace(&key.namespace)
                .map_err(|cause| Fault::forbidden("metadata.namespace", cause)),
            _ => Err(only_administrators(key.kind)),
        }
    }

    /// An administrator's work is accepted whatever its queue, and waits if it must.
    pub fn check_queue(
        &self,
        catalog: &Catalog,
        namespace: &str,
        queue: &str,
    ) -> Result<(), String> {
        if self.is_administrator() {
            return Ok(());
        }
        if !self.queues.is_empty() && !self.queues.iter().any(|own| own == queue) {
            return Err(format!(
                "token {:?} may not use queue {queue:?}; it may use {}",
                self.name,
                self.queues.join(", ")
            ));
        }
        catalog.bar(namespace, queue).map_or(Ok(()), Err)
    }
}

pub fn only_administrators(kind: Kind) -> Fault {
    Fault::forbidden("", format!("only an administrator may write a {}", kind.name()))
}
