//! Pausing a queue and cordoning a node by a command, and keeping that when its manifest is applied again.

use berth_model::error::{FieldError, Warning};
use berth_model::object::{Kind, Object, Spec};
use berth_model::queue::{QueueMode, QueueSpec};
use berth_model::request::Change;
use berth_model::names;
use serde_json::Value;

use crate::changes::{self, Deed};
use crate::error::{Step, from_json, to_json};
use crate::mirror::belongs_to_kubernetes;
use crate::objects::ObjectRow;
use crate::write::{References, Write};
use crate::{Asker, Ledger, Result, calls};

/// Records who has stopped the object, or with `None` that it is not stopped.
pub fn mark_stopped(manifest: &mut Value, actor: Option<&str>) {
    match actor {
        Some(actor) => manifest["metadata"]["annotations"][names::STOPPED_BY] = actor.into(),
        None => remove(manifest, "/metadata/annotations", names::STOPPED_BY),
    }
    if manifest["metadata"]["annotations"].as_object().is_some_and(|all| all.is_empty()) {
        remove(manifest, "/metadata", "annotations");
    }
}

fn remove(manifest: &mut Value, parent: &str, field: &str) {
    if let Some(fields) = manifest.pointer_mut(parent).and_then(Value::as_object_mut) {
        fields.remove(field);
    }
}

impl Ledger {
    /// Changes nothing else of the queue.
    pub async fn set_queue_mode(
        &self,
        name: &str,
        mode: QueueMode,
        Asker { actor, call }: Asker<'_>,
    ) -> Result<Change> {
        let mut tx = self.pool.begin().await.step("beginning to change a queue")?;
        if let Some(has_changed) = calls::recall(&mut tx, call).await? {
            return Ok(if has_changed { Change::Configured } else { Change::Unchanged });
        }
        let mut write = Write::begin(&mut tx, References::Changes).await?;
        let Some(row) = write.existing(Kind::Queue, &[("", name)]).await?.get("", name).cloned()
        else {
            return Ok(Change::NotFound);
        };
        if row.is_mirrored {
            return Err(belongs_to_kubernetes().of(0, format!("Queue {name}")).into());
        }
        let mut spec: QueueSpec = from_json(&row.spec)?;
        let has_changed = std::mem::replace(&mut spec.mode, mode) != mode;
        if has_changed {
            let mut manifest: Value = from_json(&row.manifest)?;
            match mode {
                QueueMode::Active => remove(&mut manifest, "/spec", "mode"),
                _ => manifest["spec"]["mode"] = serde_json::to_value(mode)?,
            }
            mark_stopped(&mut manifest, (mode != QueueMode::Active).then_some(actor));
            let row = ObjectRow { manifest: manifest.to_string(), spec: to_json(&spec), ..row };
            write.store_objects(Kind::Queue, &[row]).await?;
            write.limits.push((name.to_owned(), spec));
            let deed = Deed::new(Change::Configured.word(), "Queue", "", name);
            changes::record(write.connection, actor, &[deed]).await?;
            write.finish().await?;
        }
        calls::remember(&mut tx, call, &has_changed).await?;
        tx.commit().await.step("committing a queue's mode")?;
        Ok(if has_changed { Change::Configured } else { Change::Unchanged })
    }
}

impl Write<'_> {
    /// A queue or a node that a command has stopped stays so, unless its new manifest has the field.
    /// Gives a warning for each.
    pub async fn keep_stops(&mut self, kind: Kind, objects: &mut [Object]) -> Result<Vec<Warning>> {
        let (field, state) = match kind {
            Kind::Queue => ("mode", "paused, until `berth queue resume`"),
            _ => ("unschedulable", "cordoned, until `berth uncordon`"),
        };
        let of_kind = objects.iter().filter(|object| object.key.kind == kind);
        let applied: Vec<&str> = of_kind.map(|object| object.key.name.as_str()).collect();
        if applied.is_empty() {
            return Ok(Vec::new());
        }
        let stopped = sqlx::query_as(
            "SELECT name, manifest FROM objects WHERE kind = $1 AND namespace = '' AND name = ANY ($2) AND strpos(manifest, $3) > 0",
        );
        let stopped = stopped.bind(kind.name()).bind(applied).bind(names::STOPPED_BY);
        let stopped: Vec<(String, String)> =
            stopped.fetch_all(&mut *self.connection).await.step("looking for stopped objects")?;
        let stopped = berth_model::HashMap::from_iter(stopped);

        let mut warnings = Vec::new();
        for object in objects.iter_mut().filter(|object| object.key.kind == kind) {
            let Some(stored) = stopped.get(&object.key.name) else { continue };
            let stored: Value = from_json(stored)?;
            let mut manifest: Value = from_json(object.manifest.get())?;
            let actor = stored["metadata"]["annotations"][names::STOPPED_BY].as_str();
            let value = &stored["spec"][field];
            if actor.is_none() || value.is_null() || !manifest["spec"][field].is_null() {
                continue;
            }
            match &mut object.spec {
                Spec::Queue(queue) => queue.mode = serde_json::from_value(value.clone())?,
                Spec::Node(node) => node.spec.cordoned = *value == true,
                _ => {}
            }
            manifest["spec"][field] = value.clone();
            mark_stopped(&mut manifest, actor);
            object.manifest = serde_json::value::to_raw_value(&manifest)?;
            warnings.push(FieldError::new("", format!("stays {state}")).of(object.index, &object.key));
        }
        Ok(warnings)
    }
}
