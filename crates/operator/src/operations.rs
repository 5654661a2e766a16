//! Operations on one object of one GPUManager. Each is idempotent, and none touches
//! an object that belongs to anyone else.

use std::collections::BTreeMap;

use berth_kube::ApiError;
use serde_json::Value;

use crate::Cluster;
use crate::compare::{Difference, differences, keep_added_terms};
use crate::names::{MANAGED_BY_LABEL, OPERATOR, OWNER_ANNOTATION};
use crate::object::{annotation, label, metadata, title};

#[derive(Clone, Debug)]
pub struct Failure {
    pub message: String,
    pub is_unreachable: bool,
}

impl Failure {
    pub fn new(message: String) -> Self {
        Self { message, is_unreachable: false }
    }

    pub(crate) fn from_api(action: &str, object: &Value) -> impl FnOnce(ApiError) -> Self + use<> {
        let what = format!("{action} {}", title(object));
        move |error| match error.code {
            0 | 401 => Self {
                message: format!("the cluster cannot be reached: {error}"),
                is_unreachable: true,
            },
            _ => Self::new(format!("{what}: {error}")),
        }
    }
}

/// By object: the differences that remained right after the last apply. The platform has made them,
/// so applying again would only start a fight.
pub type PlatformOverrides = BTreeMap<String, Vec<Difference>>;

pub struct Operations<'a> {
    pub cluster: &'a dyn Cluster,
    pub gpu_manager_name: &'a str,
}

impl Operations<'_> {
    fn owns(&self, live: &Value) -> bool {
        let was_applied = metadata(live)
            .managed_fields
            .iter()
            .flatten()
            .any(|entry| entry.manager.as_deref() == Some(OPERATOR));
        let is_ours =
            annotation(live, OWNER_ANNOTATION).is_none_or(|owner| owner == self.gpu_manager_name);
        (was_applied || label(live, MANAGED_BY_LABEL) == Some(OPERATOR)) && is_ours
    }

    /// Finds the object, whoever owns it.
    pub async fn find(&self, object: &Value) -> Result<Option<Value>, Failure> {
        self.cluster.get(object).await.map_err(Failure::from_api("reading", object))
    }

    /// Fails if the object is missing, as do `diff` and `update`.
    pub async fn get(&self, object: &Value) -> Result<Value, Failure> {
        self.find(object)
            .await?
            .ok_or_else(|| Failure::new(format!("{} was not found", title(object))))
    }

    pub async fn diff(&self, wanted: &Value) -> Result<Vec<Difference>, Failure> {
        Ok(differences(&self.get(wanted).await?, wanted))
    }

    pub async fn update(&self, wanted: &Value) -> Result<Value, Failure> {
        self.apply(Some(&self.get(wanted).await?), wanted).await
    }

    async fn apply(&self, live: Option<&Value>, wanted: &Value) -> Result<Value, Failure> {
        // A volume that an earlier GPUManager left behind is adopted.
        let is_kept_data = |live: &Value| {
            live["kind"] == "PersistentVolumeClaim"
                && label(live, MANAGED_BY_LABEL) == Some(OPERATOR)
        };
        if live.is_some_and(|live| !self.owns(live) && !is_kept_data(live)) {
            return Err(Failure::new(format!(
                "{} exists and is not this GPUManager's, so it is left alone",
                title(wanted)
            )));
        }
        let mut object = wanted.clone();
        if let Some(live) = live {
            keep_added_terms(live, &mut object);
        }
        tracing::info!(manager = self.gpu_manager_name, "applying {}", title(wanted));
        self.cluster.apply(&object).await.map_err(Failure::from_api("applying", wanted))
    }

    /// Creates the object, or updates it if it differs. Returns the live object.
    pub async fn ensure(
        &self,
        wanted: &Value,
        overrides: &mut PlatformOverrides,
    ) -> Result<Value, Failure> {
        let live = self.find(wanted).await?;
        if let Some(live) = live.as_ref().filter(|live| self.owns(live)) {
            let found = differences(live, wanted);
            if found.is_empty() || overrides.get(&title(wanted)) == Some(&found) {
                return Ok(live.clone());
            }
        }
        let applied = self.apply(live.as_ref(), wanted).await?;
        overrides.insert(title(wanted), differences(&applied, wanted));
        Ok(applied)
    }

    /// Returns whether the object is gone, or never was this GPUManager's. A volume claim that only
    /// waits for its pod to stop counts as gone.
    pub async fn delete(&self, object: &Value) -> Result<bool, Failure> {
        let Some(live) = self.find(object).await?.filter(|live| self.owns(live)) else {
            return Ok(true);
        };
        let metadata = metadata(&live);
        if metadata.deletion_timestamp.is_none() {
            tracing::info!(manager = self.gpu_manager_name, "deleting {}", title(object));
            self.cluster.delete(&live).await.map_err(Failure::from_api("deleting", object))?;
        }
        Ok(metadata
            .finalizers
            .iter()
            .flatten()
            .all(|finalizer| finalizer == "kubernetes.io/pvc-protection"))
    }
}
