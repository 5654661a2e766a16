//! What is done to one object of one GPUManager. Each operation may be repeated, and none touches
//! an object that belongs to anyone else.

use std::collections::BTreeMap;

use berth_kube::ApiError;
use berth_manifest::{items, text};
use serde_json::Value;

use crate::compare::{Difference, differences, keep_added_terms};
use crate::{Cluster, MANAGED_BY, OPERATOR, OWNER};

#[derive(Clone, Debug)]
pub struct Failure {
    pub message: String,
    pub is_unreachable: bool,
}

impl Failure {
    pub fn new(message: String) -> Self {
        Self { message, is_unreachable: false }
    }

    pub(crate) fn of(doing: &str, object: &Value) -> impl FnOnce(ApiError) -> Self + use<> {
        let what = format!("{doing} {}", title(object));
        move |error| match error.code {
            0 | 401 => Self {
                message: format!("the cluster cannot be reached: {error}"),
                is_unreachable: true,
            },
            _ => Self::new(format!("{what}: {error}")),
        }
    }
}

pub fn title(object: &Value) -> String {
    format!("{} {}", text(&object["kind"]), text(&object["metadata"]["name"]))
}

/// What the platform changed straight back when each object was last applied. It is not fought over.
pub type Overruled = BTreeMap<String, Vec<Difference>>;

pub struct Operations<'a> {
    pub cluster: &'a dyn Cluster,
    /// The GPUManager's name.
    pub owner: &'a str,
}

impl Operations<'_> {
    fn owns(&self, live: &Value) -> bool {
        let metadata = &live["metadata"];
        let was_applied =
            items(&metadata["managedFields"]).iter().any(|own| own["manager"] == OPERATOR);
        let is_ours = metadata["annotations"][OWNER].as_str().is_none_or(|own| own == self.owner);
        (was_applied || metadata["labels"][MANAGED_BY] == OPERATOR) && is_ours
    }

    /// Whoever owns it.
    pub async fn find(&self, object: &Value) -> Result<Option<Value>, Failure> {
        self.cluster.get(object).await.map_err(Failure::of("reading", object))
    }

    /// A missing one is a failure, here and in the next two.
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
        // The data that an earlier GPUManager has left is taken over.
        let is_kept_data = |live: &Value| {
            live["kind"] == "PersistentVolumeClaim"
                && live["metadata"]["labels"][MANAGED_BY] == OPERATOR
        };
        if live.is_some_and(|live| !self.owns(live) && !is_kept_data(live)) {
            return Err(Failure::new(format!(
                "{} exists and is not this GPUManager's, so it is left alone",
                title(wanted)
            )));
        }
        let mut object = wanted.clone();
        live.into_iter().for_each(|live| keep_added_terms(live, &mut object));
        tracing::info!(manager = self.owner, "applying {}", title(wanted));
        self.cluster.apply(&object).await.map_err(Failure::of("applying", wanted))
    }

    /// Creates it, or updates it if it differs. Gives it as it then is.
    pub async fn ensure(
        &self,
        wanted: &Value,
        overruled: &mut Overruled,
    ) -> Result<Value, Failure> {
        let live = self.find(wanted).await?;
        if let Some(live) = live.as_ref().filter(|live| self.owns(live)) {
            let found = differences(live, wanted);
            if found.is_empty() || overruled.get(&title(wanted)) == Some(&found) {
                return Ok(live.clone());
            }
        }
        let applied = self.apply(live.as_ref(), wanted).await?;
        overruled.insert(title(wanted), differences(&applied, wanted));
        Ok(applied)
    }

    /// Whether it has gone, or never was this GPUManager's. A volume claim that only waits for its
    /// pod to stop counts as gone.
    pub async fn delete(&self, object: &Value) -> Result<bool, Failure> {
        let Some(live) = self.find(object).await?.filter(|live| self.owns(live)) else {
            return Ok(true);
        };
        if live["metadata"]["deletionTimestamp"].is_null() {
            tracing::info!(manager = self.owner, "deleting {}", title(object));
            self.cluster.delete(&live).await.map_err(Failure::of("deleting", object))?;
        }
        Ok(items(&live["metadata"]["finalizers"])
            .iter()
            .all(|own| own == "kubernetes.io/pvc-protection"))
    }
}
