//! A cluster in memory. No workload becomes ready unless a status is set for it.

use std::collections::BTreeMap;

use async_trait::async_trait;
use berth_kube::ApiError;
use parking_lot::{Mutex, MutexGuard};
use serde_json::Value;

use super::{Cluster, path_of};

#[derive(Default)]
struct Stored {
    object: Value,
    last_applied: Value,
    /// The object's position in the order of creation.
    number: u64,
}

#[derive(Default)]
struct State {
    /// By path.
    objects: BTreeMap<String, Stored>,
    version: u64,
}

#[derive(Default)]
pub struct FakeCluster(Mutex<State>);

fn api_error(code: u16, object: &Value, what: &str) -> ApiError {
    ApiError {
        code,
        message: format!(
            "{} {} {what}",
            berth_manifest::text(&object["kind"]),
            object["metadata"]["name"]
        ),
    }
}

/// Removes what `before` set and `now` does not.
fn prune(object: &mut Value, before: &Value, now: &Value) {
    let Some((fields, before)) = object.as_object_mut().zip(before.as_object()) else { return };
    for (key, before) in before {
        match (fields.get_mut(key), now.get(key)) {
            (Some(value), Some(now)) => prune(value, before, now),
            _ => {
                fields.remove(key);
            }
        }
    }
}

impl State {
    fn change(&mut self, named: &Value, change: impl FnOnce(&mut Stored)) -> Value {
        let path = path_of(named);
        let number = self.version;
        let stored = self
            .objects
            .entry(path.clone())
            .or_insert_with(|| Stored { number, ..Stored::default() });
        let before = stored.object.clone();
        change(stored);
        if stored.object != before {
            self.version += 1;
            let generation = before["metadata"]["generation"].as_u64().map_or(1, |generation| {
                generation + u64::from(before["spec"] != stored.object["spec"])
            });
            let metadata = &mut stored.object["metadata"];
            metadata["generation"] = generation.into();
            metadata["resourceVersion"] = self.version.to_string().into();
            metadata["uid"] = stored.number.to_string().into();
        }
        let object = stored.object.clone();
        if object["metadata"]["deletionTimestamp"].is_string()
            && berth_manifest::items(&object["metadata"]["finalizers"]).is_empty()
        {
            self.objects.remove(&path);
        }
        object
    }
}

impl FakeCluster {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock()
    }

    /// The objects as last applied, oldest first.
    pub fn applied(&self) -> Vec<Value> {
        let state = self.state();
        let by_age: BTreeMap<u64, &Value> =
            state.objects.values().map(|stored| (stored.number, &stored.last_applied)).collect();
        by_age.into_values().filter(|object| !object.is_null()).cloned().collect()
    }

    fn change_if_exists(&self, named: &Value, change: impl FnOnce(&mut Value)) {
        let mut state = self.state();
        if state.objects.contains_key(&path_of(named)) {
            state.change(named, |stored| change(&mut stored.object));
        }
    }
}

#[async_trait]
impl Cluster for FakeCluster {
    async fn get(&self, object: &Value) -> Result<Option<Value>, ApiError> {
        Ok(self.state().objects.get(&path_of(object)).map(|stored| stored.object.clone()))
    }

    async fn create(&self, object: &Value) -> Result<(), ApiError> {
        let mut state = self.state();
        if state.objects.contains_key(&path_of(object)) {
            return Err(api_error(409, object, "already exists"));
        }
        state.change(object, |stored| stored.object = object.clone());
        Ok(())
    }

    async fn apply(&self, object: &Value) -> Result<Value, ApiError> {
        Ok(self.state().change(object, |stored| {
            prune(&mut stored.object, &stored.last_applied, object);
            json_patch::merge(&mut stored.object, object);
            stored.last_applied = object.clone();
        }))
    }

    async fn merge(&self, object: &Value, patch: Value) -> Result<(), ApiError> {
        let live = self.get(object).await?.ok_or_else(|| api_error(404, object, "not found"))?;
        if patch["metadata"]
            .get("resourceVersion")
            .is_some_and(|version| *version != live["metadata"]["resourceVersion"])
        {
            return Err(api_error(409, object, "has been modified"));
        }
        self.change_if_exists(object, |live| json_patch::merge(live, &patch));
        Ok(())
    }

    async fn delete(&self, object: &Value) -> Result<(), ApiError> {
        let now = humantime::format_rfc3339_seconds(std::time::SystemTime::now()).to_string();
        self.change_if_exists(object, |live| live["metadata"]["deletionTimestamp"] = now.into());
        Ok(())
    }

    async fn set_status(&self, object: &Value, status: Value) -> Result<(), ApiError> {
        self.change_if_exists(object, |live| live["status"] = status);
        Ok(())
    }
}
