//! Whether a workload is suspended, or has ended.

use serde_json::{Value, json};

use super::kinds::{Pointer, WorkloadKind};
use super::pod_sets::Scope;
use crate::json::{items, text};

impl WorkloadKind {
    pub fn can_suspend(&self, object: &Value) -> bool {
        self.suspend.is_some() && Scope::of(object).all(&self.suspend_if)
    }

    pub fn is_suspended(&self, object: &Value) -> bool {
        let field = self.suspend.as_ref().and_then(|Pointer(path)| object.pointer(path));
        field == Some(&Value::Bool(true))
    }

    /// A merge patch of the suspend field.
    pub fn suspend_patch(&self, is_suspended: bool) -> Value {
        let path = self.suspend.as_ref().map_or("", |Pointer(path)| path);
        let keys = path.rsplit('/').filter(|key| !key.is_empty());
        keys.fold(is_suspended.into(), |value: Value, key| json!({key: value}))
    }

    pub fn has_ended(&self, object: &Value) -> bool {
        let is_final = |condition: &Value| {
            condition["status"] == "True"
                && ["Complete", "Completed", "Succeeded", "Failed"]
                    .contains(&text(&condition["type"]))
        };
        items(&object["status"]["conditions"]).iter().any(is_final)
            || Scope::of(object).any(&self.ends_if).is_some()
            || object["metadata"]["deletionTimestamp"].is_string()
    }

    /// The keys of a workload's status that its pod sets are counted by.
    pub fn counts_by_status(&self, key: &str) -> bool {
        let mut pointers = self.pod_sets.iter().filter_map(|set| set.completed.as_ref());
        pointers.any(|Pointer(path)| {
            path.strip_prefix("/status/").and_then(|rest| rest.split('/').next()) == Some(key)
        })
    }
}
