//! The kinds that an apply simply replaces: queues, bindings, classes, rules and nodes.

use berth_model::error::FieldError;
use berth_model::node::Inventory;
use berth_model::object::{Kind, Object, Spec};
use berth_model::queue::BindingKey;
use berth_model::request::Change;

use super::{Publisher, names_of};
use crate::Result;
use crate::books::column;
use crate::mirror::belongs_to_kubernetes;
use crate::objects::ObjectRow;

impl Publisher<'_> {
    pub(super) async fn declare(&mut self, objects: &mut [Object]) -> Result<()> {
        for warning in self.write.keep_stops(Kind::Queue, objects).await? {
            self.warn(warning);
        }
        self.catalog.extend(objects)?;
        objects.iter_mut().for_each(|object| self.catalog.settle(object));
        for kind in Kind::ALL {
            let of_kind: Vec<&Object> =
                objects.iter().filter(|object| object.key.kind == kind).collect();
            for object in self.replace(kind, of_kind).await? {
                let (key, touched) = (&object.key, &mut self.write.entry.touched);
                match &object.spec {
                    Spec::Queue(queue) => self.write.limits.push((key.name.clone(), queue.clone())),
                    Spec::Binding(_) => {
                        touched.bindings.insert(BindingKey::new(&key.namespace, &key.name));
                    }
                    Spec::Rule(_) => touched.rules = true,
                    _ => {}
                }
            }
        }
        Ok(())
    }

    pub(super) async fn declare_nodes(
        &mut self,
        nodes: &mut [Object],
        inventories: Vec<Inventory>,
    ) -> Result<()> {
        let agents = self.write.lock_agents(&column(nodes, |node| node.key.name.as_str())).await?;
        for warning in self.write.keep_stops(Kind::Node, nodes).await? {
            self.warn(warning);
        }
        let changed = self.replace(Kind::Node, nodes.iter().collect()).await?;
        let changed: berth_model::HashSet<usize> =
            changed.into_iter().map(|node| node.index).collect();
        for (node, inventory) in
            nodes.iter().zip(inventories).filter(|(node, _)| changed.contains(&node.index))
        {
            match (agents.get(&node.key.name), &node.spec) {
                (Some(agent), Spec::Node(draft)) => {
                    self.write.restate_with_agent(draft.spec.clone(), agent).await?
                }
                _ => self.write.inventories.push((node.key.name.clone(), Some(inventory))),
            }
        }
        Ok(())
    }

    /// Stores the objects that are new or differ, and gives those.
    async fn replace<'a>(
        &mut self,
        kind: Kind,
        mut objects: Vec<&'a Object>,
    ) -> Result<Vec<&'a Object>> {
        let stored = self.write.existing(kind, &names_of(objects.iter().copied())).await?;
        let is_mirrored = |object: &&&Object| {
            stored.get(&object.key.namespace, &object.key.name).is_some_and(|row| row.is_mirrored)
        };
        if let Some(object) = objects.iter().find(is_mirrored) {
            return Err(belongs_to_kubernetes().of(object.index, &object.key).into());
        }
        objects.retain(|object| {
            let change = match stored.get(&object.key.namespace, &object.key.name) {
                None => Change::Created,
                Some(row) if row.manifest == object.manifest.get() => Change::Unchanged,
                Some(_) => Change::Configured,
            };
            self.record(object.index, &object.key, change);
            change != Change::Unchanged
        });
        let mut rows =
            objects.iter().map(|object| self.row_for(object)).collect::<Result<Vec<_>>>()?;
        rows.sort_by(|a, b| (&a.namespace, &a.name).cmp(&(&b.namespace, &b.name)));
        self.write.store_objects(kind, &rows).await?;
        Ok(objects)
    }

    fn row_for(&self, object: &Object) -> Result<ObjectRow> {
        let Spec::Binding(binding) = &object.spec else { return Ok(ObjectRow::of(object)) };
        let refuse = |fault: FieldError| fault.of(object.index, &object.key);
        let grant = |wanted| {
            self.origin.caller.granted_priority(&self.catalog, Some(&binding.queue), wanted)
        };
        let wanted = self.catalog.binding_priority(binding).map_err(refuse)?;
        let priority = wanted.map(grant).transpose().map_err(refuse)?;
        Ok(ObjectRow { priority, ..ObjectRow::of(object) })
    }
}
