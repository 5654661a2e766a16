//! Pausing a queue and cordoning a node by a command, and keeping that when the manifest is applied again.

use berth_ledger::{AuditEvent, CatalogLock, Ledger, ObjectRow, RequestId, Result, Transaction};
use berth_lifecycle::mirrored_from_kubernetes;
use berth_model::error::{FieldError, Warning};
use berth_model::node::NodeSpec;
use berth_model::object::{Kind, Object, Spec};
use berth_model::queue::{QueueMode, QueueSpec};
use berth_model::request::Change;
use berth_model::{HashMap, names};
use serde_json::Value;

use crate::to_json;

/// Changes nothing else of the queue.
pub async fn set_queue_mode(
    ledger: &Ledger,
    name: &str,
    mode: QueueMode,
    request: RequestId<'_>,
) -> Result<Change> {
    let change = |has_changed| if has_changed { Change::Configured } else { Change::Unchanged };
    let mut tx = ledger.begin_unlocked().await?;
    if let Some(has_changed) = tx.earlier_response(request.id).await? {
        return Ok(change(has_changed));
    }
    tx.lock_catalog(CatalogLock::Exclusive).await?;
    let Some(row) = editable_object(&mut tx, Kind::Queue, name).await? else {
        return Ok(Change::NotFound);
    };
    let mut spec: QueueSpec = serde_json::from_str(&row.spec)?;
    let has_changed = spec.mode != mode;
    if has_changed {
        spec.mode = mode;
        let mut manifest: Value = serde_json::from_str(&row.manifest)?;
        if mode == QueueMode::Active {
            remove_field(&mut manifest, "/spec", "mode");
            set_stopped_by(&mut manifest, None);
        } else {
            manifest["spec"]["mode"] = serde_json::to_value(mode)?;
            set_stopped_by(&mut manifest, Some(request.actor));
        }
        let row = ObjectRow { manifest: manifest.to_string(), spec: to_json(&spec), ..row };
        tx.store_objects(Kind::Queue, &[row]).await?;
        tx.update_queue(name, spec);
        tx.log_changes(
            request.actor,
            &[AuditEvent::new(Change::Configured.word(), "Queue", "", name)],
        )
        .await?;
    }
    tx.store_response(request.id, &has_changed).await?;
    tx.commit().await?;
    Ok(change(has_changed))
}

/// Changes nothing else of the node. An empty `reason` keeps the one that it has. The
/// transaction must have the exclusive catalog lock.
pub async fn set_cordoned(
    tx: &mut Transaction,
    name: &str,
    cordoned: bool,
    reason: &str,
    actor: &str,
) -> Result<Change> {
    let Some(row) = editable_object(tx, Kind::Node, name).await? else {
        return Ok(Change::NotFound);
    };
    let mut spec: NodeSpec = serde_json::from_str(&row.spec)?;
    let mut manifest: Value = serde_json::from_str(&row.manifest)?;
    let has_new_reason =
        !reason.is_empty() && manifest["metadata"]["annotations"][names::CORDON_REASON] != reason;
    if spec.cordoned == cordoned && !has_new_reason {
        return Ok(Change::Unchanged);
    }
    spec.cordoned = cordoned;
    remove_field(&mut manifest, "/metadata/annotations", names::CORDON_REASON);
    if cordoned && !reason.is_empty() {
        manifest["metadata"]["annotations"][names::CORDON_REASON] = reason.into();
    }
    manifest["spec"]["unschedulable"] = cordoned.into();
    set_stopped_by(&mut manifest, cordoned.then_some(actor));
    let row = ObjectRow { manifest: manifest.to_string(), spec: to_json(&spec), ..row };
    tx.store_objects(Kind::Node, &[row]).await?;
    tx.update_node(name, None);
    let action = if cordoned { "cordoned" } else { "uncordoned" };
    tx.log_changes(actor, &[AuditEvent::new(action, "Node", "", name)]).await?;
    Ok(Change::Configured)
}

async fn editable_object(
    tx: &mut Transaction,
    kind: Kind,
    name: &str,
) -> Result<Option<ObjectRow>> {
    let row = tx.object(kind, "", name).await?;
    if row.as_ref().is_some_and(|row| row.is_mirrored) {
        return Err(mirrored_from_kubernetes()
            .in_object(0, format!("{} {name}", kind.name()))
            .into());
    }
    Ok(row)
}

/// A queue or a node that a command has stopped stays so, unless its new manifest has the field.
/// Gives a warning for each.
pub async fn keep_cordons_and_pauses(
    tx: &mut Transaction,
    kind: Kind,
    objects: &mut [Object],
) -> Result<Vec<Warning>> {
    let (field, state) = match kind {
        Kind::Queue => ("mode", "paused, until `berth queue resume`"),
        _ => ("unschedulable", "cordoned, until `berth uncordon`"),
    };
    let of_kind = objects.iter().filter(|object| object.key.kind == kind);
    let applied: Vec<&str> = of_kind.map(|object| object.key.name.as_str()).collect();
    if applied.is_empty() {
        return Ok(Vec::new());
    }
    let stopped =
        HashMap::from_iter(tx.manifests_containing(kind, &applied, names::STOPPED_BY).await?);

    let mut warnings = Vec::new();
    for object in objects.iter_mut().filter(|object| object.key.kind == kind) {
        let Some(stored) = stopped.get(&object.key.name) else { continue };
        let stored: Value = serde_json::from_str(stored)?;
        let mut manifest: Value = serde_json::from_str(object.manifest.get())?;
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
        if let Some(reason) = stored["metadata"]["annotations"].get(names::CORDON_REASON) {
            manifest["metadata"]["annotations"][names::CORDON_REASON] = reason.clone();
        }
        set_stopped_by(&mut manifest, actor);
        object.manifest = serde_json::value::to_raw_value(&manifest)?;
        warnings.push(
            FieldError::new("", format!("stays {state}")).in_object(object.index, &object.key),
        );
    }
    Ok(warnings)
}

/// Records who has stopped the object, or with `None` that it is not stopped.
fn set_stopped_by(manifest: &mut Value, actor: Option<&str>) {
    match actor {
        Some(actor) => manifest["metadata"]["annotations"][names::STOPPED_BY] = actor.into(),
        None => remove_field(manifest, "/metadata/annotations", names::STOPPED_BY),
    }
    if manifest["metadata"]["annotations"].as_object().is_some_and(|all| all.is_empty()) {
        remove_field(manifest, "/metadata", "annotations");
    }
}

fn remove_field(manifest: &mut Value, parent: &str, field: &str) {
    if let Some(fields) = manifest.pointer_mut(parent).and_then(Value::as_object_mut) {
        fields.remove(field);
    }
}
