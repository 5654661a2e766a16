//! A running pod, with all that a resize must know of it.

use berth_model::error::FieldError;
use berth_model::placement::Placement;
use serde_json::{Value, json};
use uuid::Uuid;

use super::{ResizeTicket, Resizing};
use crate::claims::ClaimRow;
use crate::error::{Step, from_json};
use crate::write::Write;
use crate::{Error, Result};

#[derive(sqlx::FromRow)]
pub(super) struct Running {
    #[sqlx(flatten)]
    pub claim: ClaimRow,
    pub attempt: i32,
    pub grants: String,
    pub plugins: Option<String>,
    pub resize: Option<String>,
    pub has_agent: bool,
    pub is_heard: bool,
    pub node_name: String,
    pub namespace: String,
    pub manifest: String,
    pub patch: Option<String>,
    pub shape: String,
    pub labelled_queue: String,
    pub binding: Option<String>,
}

impl Running {
    pub fn resizing(&self) -> Result<Resizing> {
        from_json(self.resize.as_deref().unwrap_or("{}"))
    }

    pub fn booked(&self) -> Result<Placement> {
        Ok(Placement { grants: from_json(&self.grants)?, ..self.claim.placement()? })
    }

    pub fn patch(&self) -> Result<Vec<Value>> {
        from_json(self.patch.as_deref().unwrap_or("[]"))
    }

    pub fn patched(&self, patch: &[Value]) -> Result<Value> {
        let (mut pod, patch): (Value, json_patch::Patch) =
            (from_json(&self.manifest)?, serde_json::from_value(json!(patch))?);
        json_patch::patch(&mut pod, &patch).expect("a pod's patch only adds fields to the spec");
        Ok(pod)
    }

    pub fn ticket(&self, number: u32, is_change: bool) -> ResizeTicket {
        ResizeTicket { pod: self.claim.pod, attempt: self.attempt, number, is_change }
    }
}

impl Write<'_> {
    pub(super) async fn lock_running(
        &mut self,
        (namespace, name): (&str, &str),
    ) -> Result<Running> {
        let lock = sqlx::query_as(
            "SELECT uid, mirror_digest IS NOT NULL FROM pods WHERE namespace = $1 AND name = $2 FOR UPDATE",
        );
        let uid = lock
            .bind(namespace)
            .bind(name)
            .fetch_optional(&mut *self.connection)
            .await
            .step("locking a pod")?;
        let (uid, is_mirrored): (Uuid, bool) = uid.ok_or_else(|| {
            Error::NotFound(format!("pod {name:?} was not found in namespace {namespace:?}"))
        })?;
        if is_mirrored {
            return Err(crate::mirror::belongs_to_kubernetes()
                .of(0, format!("Pod {namespace}/{name}"))
                .into());
        }
        let refusal = || {
            FieldError::new("", "is not running, or is leaving").of(0, format!("Pod {namespace}/{name}"))
        };
        Ok(self.read_running(uid).await?.ok_or_else(refusal)?)
    }

    pub(super) async fn read_running(&mut self, pod: Uuid) -> Result<Option<Running>> {
        let running = sqlx::query_as(concat!(
            "SELECT ", claim_columns!(), ", c.attempt, grants, plugins, resize, has_agent, a.state IS NOT DISTINCT FROM 'ready' AS is_heard,
                    n.name AS node_name, namespace, manifest, patch, shape, p.queue AS labelled_queue, binding
             FROM claims c JOIN pods p ON p.uid = c.pod JOIN node_books n ON n.id = c.node LEFT JOIN agents a ON a.node = n.name
             WHERE pod = $1 AND c.state = 'placed'",
        ));
        running.bind(pod).fetch_optional(&mut *self.connection).await.step("reading a running pod")
    }
}
