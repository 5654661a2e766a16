//! The kinds that an apply simply replaces: all but pods and Jobs.

use berth_ledger::{ObjectRow, Result};
use berth_lifecycle::mirrored_from_kubernetes;
use berth_model::HashSet;
use berth_model::error::FieldError;
use berth_model::node::Inventory;
use berth_model::object::{Kind, Object, Spec};
use berth_model::request::Change;

use super::publisher::{Publisher, name_of};
use crate::cordon_and_pause::keep_cordons_and_pauses;
use crate::to_json;

impl Publisher<'_> {
    pub async fn declare(&mut self, objects: &mut [Object]) -> Result<()> {
        for warning in keep_cordons_and_pauses(self.tx, Kind::Queue, objects).await? {
            self.warn(warning);
        }
        self.catalog.extend(objects)?;
        for object in objects.iter_mut() {
            self.catalog.resolve_local_queue(object);
            self.catalog.apply_preemption_policy(object);
        }
        self.check_queues(objects).await?;
        for kind in Kind::ALL {
            let of_kind = objects.iter().filter(|object| object.key.kind == kind).collect();
            let changed = self.changed_among(kind, of_kind).await?;
            let mut rows = Vec::new();
            for object in changed {
                self.check_binding_move(object).await?;
                rows.push(self.row_for(object)?);
                self.tx.object_changed(object);
                if kind == Kind::Reservation {
                    self.changed_reservations.push(object.clone());
                }
            }
            self.store_in_order(kind, rows).await?;
        }
        Ok(())
    }

    /// What a node's agent reports wins over its manifest.
    pub async fn declare_nodes(
        &mut self,
        nodes: &mut [Object],
        inventories: Vec<Inventory>,
    ) -> Result<()> {
        let names = Vec::from_iter(nodes.iter().map(|node| node.key.name.clone()));
        let agents = self.tx.lock_agents(&names).await?;
        for warning in keep_cordons_and_pauses(self.tx, Kind::Node, nodes).await? {
            self.warn(warning);
        }
        let changed = self.changed_among(Kind::Node, nodes.iter().collect()).await?;
        let changed: HashSet<usize> = changed.into_iter().map(|node| node.index).collect();
        let mut rows = Vec::new();
        for (node, mut inventory) in nodes.iter().zip(inventories) {
            if !changed.contains(&node.index) {
                continue;
            }
            let mut row = ObjectRow::of(node);
            if let (Some(agent), Spec::Node(draft)) = (agents.get(&node.key.name), &node.spec) {
                let spec = agent.applied_to(draft.spec.clone());
                inventory = agent.inventory_of(&spec);
                row.spec = to_json(&spec);
            }
            rows.push(row);
            self.tx.update_node(&node.key.name, Some(inventory));
        }
        self.store_in_order(Kind::Node, rows).await
    }

    /// Records what becomes of each object, and gives those that are new or differ.
    async fn changed_among<'a>(
        &mut self,
        kind: Kind,
        objects: Vec<&'a Object>,
    ) -> Result<Vec<&'a Object>> {
        let names = Vec::from_iter(objects.iter().map(|object| name_of(&object.key)));
        let stored = self.tx.objects(kind, &names).await?;
        let mut changed = Vec::new();
        for object in objects {
            let change = match stored.get(&object.key.namespace, &object.key.name) {
                None => Change::Created,
                Some(row) if row.is_mirrored => {
                    return Err(mirrored_from_kubernetes()
                        .in_object(object.index, &object.key)
                        .into());
                }
                Some(row) if is_unchanged(object, row) => Change::Unchanged,
                Some(_) => Change::Configured,
            };
            self.record(object.index, &object.key, change);
            if change != Change::Unchanged {
                changed.push(object);
            }
        }
        Ok(changed)
    }

    /// Two requests that store the same objects then queue, and do not deadlock.
    async fn store_in_order(&mut self, kind: Kind, mut rows: Vec<ObjectRow>) -> Result<()> {
        rows.sort_by(|a, b| (&a.namespace, &a.name).cmp(&(&b.namespace, &b.name)));
        self.tx.store_objects(kind, &rows).await
    }

    fn row_for(&self, object: &Object) -> Result<ObjectRow> {
        let mut row = ObjectRow::of(object);
        let refuse = |error: FieldError| error.in_object(object.index, &object.key);
        if let Spec::Binding(binding) = &object.spec
            && let Some(wanted) = self.catalog.binding_priority(binding).map_err(refuse)?
        {
            let granted =
                self.origin.caller.granted_priority(&self.catalog, Some(&binding.queue), wanted);
            row.priority = Some(granted.map_err(refuse)?);
        }
        Ok(row)
    }
}

/// A Secret's values are not in its manifest. The same values are always sealed alike.
fn is_unchanged(object: &Object, stored: &ObjectRow) -> bool {
    let has_same_values = match &object.spec {
        Spec::Data(data) => to_json(data) == stored.spec,
        _ => true,
    };
    has_same_values && stored.manifest == object.manifest.get()
}
