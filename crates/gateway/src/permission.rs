//! What a token may read and write. A token's queues are checked later, in the ledger's
//! transaction.

use berth_api::Resource;
use berth_ledger::Filter;
use berth_model::access::{Caller, TokenRole, only_administrators};
use berth_model::error::{FieldError, Refusal};
use berth_model::object::{Kind, Object, ObjectKey};

use crate::error::ApiError;

/// Narrows a listing to what `caller` may see. Asking for anything else by name is refused.
pub fn visible(
    caller: &Caller,
    resource: Resource,
    namespace: Option<String>,
    name: Option<String>,
) -> Result<Filter, ApiError> {
    if let Some(namespace) = &namespace {
        caller.check_namespace(namespace).map_err(ApiError::forbidden)?;
    }
    let allowed = Some(caller.namespaces.clone()).filter(|namespaces| !namespaces.is_empty());
    let mut filter = Filter {
        namespaces: namespace.map(|one| vec![one]).or(allowed.clone()),
        visible: allowed,
        name,
        ..Filter::default()
    };
    if caller.role == TokenRole::Node {
        let node = caller.node.clone().unwrap_or_default();
        match resource {
            Resource::Pods | Resource::Devices => filter.node = Some(node),
            Resource::Nodes if filter.name.as_ref().is_none_or(|name| *name == node) => {
                filter.name = Some(node)
            }
            _ => {
                let message = format!(
                    "token {:?} may read only node {node:?}, its devices and its pods",
                    caller.name
                );
                return Err(ApiError::forbidden(message));
            }
        }
    }
    Ok(filter)
}

pub struct Writer<'a> {
    pub caller: &'a Caller,
    pub enforce_rules: bool,
}

impl Writer<'_> {
    pub fn check_key(&self, index: usize, key: &ObjectKey) -> Result<(), Refusal> {
        // A namespace's rules run after the cluster's, and so could undo them.
        if self.is_subject_to_rules() && key.kind == Kind::PodAssignmentRule {
            return Err(only_administrators(key.kind).in_object(index, key));
        }
        self.caller.check_write(key).map_err(|error| error.in_object(index, key))
    }

    pub fn check_object(&self, object: &Object) -> Result<(), Refusal> {
        self.check_key(object.index, &object.key)?;
        let Some((pod, _)) = object.pod() else { return Ok(()) };
        let refuse = |field: String, why: &str| {
            Err(object.pod_error(FieldError::forbidden(
                field,
                format!("only an administrator may set it, since {why}"),
            )))
        };
        if pod.node.is_some() && !self.caller.is_administrator() {
            return refuse(
                "spec.nodeName".into(),
                "such a pod skips the rules and its queue's limits",
            );
        }
        if self.is_subject_to_rules() && berth_rules::is_protected(&pod.labels) {
            return refuse(
                format!("metadata.labels[{}]", berth_rules::PROTECTED_LABEL_KEY),
                "such a pod skips the rules",
            );
        }
        Ok(())
    }

    fn is_subject_to_rules(&self) -> bool {
        self.enforce_rules && !self.caller.is_administrator()
    }
}
