//! Kubernetes' nodes, queues, bindings, classes and rules.

use berth_ledger::{CatalogLock, Error, ObjectRow, Result};
use berth_lifecycle::Command;
use berth_model::catalog::Catalog;
use berth_model::error::FieldError;
use berth_model::names;
use berth_model::node::{Inventory, NodeDraft, NodeSpec};
use berth_model::node_info::Lease;
use berth_model::object::{Kind, Object, ObjectKey, Spec};
use berth_model::queue::QueueSpec;

use super::Mirror;
use crate::publish::remove_mirrored;
use crate::{advance_reservations, to_json};

impl Mirror {
    /// Stores anything but nodes and pods. Gives what is wrong with each that refers to something
    /// missing. Such a binding is stored all the same, so that its pods say what they wait for.
    pub async fn store_catalog(
        &self,
        mut objects: Vec<Object>,
    ) -> Result<Vec<(ObjectKey, FieldError)>> {
        let are_bindings = objects.iter().all(|object| object.key.kind == Kind::QueueBinding);
        let mut tx = self
            .begin(if are_bindings { CatalogLock::Shared } else { CatalogLock::Exclusive })
            .await?;
        let mut catalog = tx.catalog().await?;
        let mut errors = admit_queues(&mut catalog, &mut objects);
        for object in &mut objects {
            catalog.resolve_local_queue(object);
            catalog.apply_preemption_policy(object);
        }
        for kind in Kind::ALL {
            let of_kind = Vec::from_iter(objects.iter().filter(|object| object.key.kind == kind));
            let names = of_kind
                .iter()
                .map(|object| (object.key.namespace.as_str(), object.key.name.as_str()));
            let stored = tx.objects(kind, &Vec::from_iter(names)).await?;
            let mut rows = Vec::new();
            let mut reservations = Vec::new();
            for object in of_kind {
                let mut row = ObjectRow { is_mirrored: true, ..ObjectRow::of(object) };
                if let Spec::Binding(binding) = &object.spec {
                    let class =
                        binding.priority_class.as_ref().and_then(|name| catalog.classes.get(name));
                    row.priority = class.map(|class| class.value).or(binding.built_in_priority);
                    if let Err(error) = catalog.binding_priority(binding) {
                        errors.push((object.key.clone(), error));
                    }
                }
                if !is_up_to_date(stored.get(&row.namespace, &row.name), &row) {
                    tx.object_changed(object);
                    rows.push(row);
                    reservations.extend((kind == Kind::Reservation).then(|| object.clone()));
                }
            }
            for (object, error) in
                advance_reservations::refusals(&mut tx, &catalog, &reservations).await?
            {
                rows.retain(|row| row.name != object.key.name);
                errors.push((object.key.clone(), error));
            }
            tx.store_objects(kind, &rows).await?;
        }
        tx.commit().await?;
        Ok(errors)
    }

    pub async fn store_nodes(&self, nodes: &[Object]) -> Result<()> {
        let mut tx = self.begin(CatalogLock::Shared).await?;
        let names = Vec::from_iter(nodes.iter().map(|node| node.key.name.clone()));
        let agents = tx.lock_agents(&names).await?;
        let keys = Vec::from_iter(names.iter().map(|name| ("", name.as_str())));
        let stored = tx.objects(Kind::Node, &keys).await?;
        let mut rows = Vec::new();
        for node in nodes {
            let Spec::Node(draft) = &node.spec else { continue };
            let name = &node.key.name;
            let mut agent = agents.get(name);
            let is_agent_replaced =
                agent.is_some_and(|agent| agent.lease != Lease::Ready) && has_vendors_plugin(draft);
            if is_agent_replaced {
                tx.run(Command::RemoveAgents(vec![name.clone()])).await?;
                agent = None;
            }
            let mut spec = draft.spec.clone();
            spec.is_not_ready |= match agent {
                Some(agent) => !agent.can_run_pods(&spec),
                // An agent serves the kubelet, but has yet to say which cards it has.
                None => draft.capacity.get(names::GPU_SLOT) > 0,
            };
            let row = ObjectRow::new("", name, node.manifest.get(), to_json(&spec));
            let row = ObjectRow { is_mirrored: true, ..row };
            if is_agent_replaced || !is_up_to_date(stored.get("", name), &row) {
                let inventory =
                    agent.map_or_else(|| draft.inventory(), |agent| agent.inventory_of(&spec));
                let inventory = Inventory { devices: Some(draft.devices.clone()), ..inventory };
                tx.update_node(name, Some(inventory));
                rows.push(row);
            }
        }
        tx.store_objects(Kind::Node, &rows).await?;
        tx.commit().await
    }

    /// False while something uses the object. A node or a queue then takes no more pods.
    pub async fn remove(&self, key: &ObjectKey) -> Result<bool> {
        let mut tx = self.begin(CatalogLock::Exclusive).await?;
        match remove_mirrored(&mut tx, key).await {
            Ok(()) => tx.commit().await.map(|()| true),
            Err(Error::Refused(_)) => {
                tx.rollback().await?;
                match key.kind {
                    Kind::Node => self.close_node(&key.name).await?,
                    Kind::Queue => self.close_queue(&key.name).await?,
                    _ => {}
                }
                Ok(false)
            }
            Err(error) => Err(error),
        }
    }

    /// The queue gives up its guarantee and its other names, so that a successor can have them.
    async fn close_queue(&self, name: &str) -> Result<()> {
        let mut tx = self.begin(CatalogLock::Exclusive).await?;
        let Some(row) = tx.object(Kind::Queue, "", name).await? else { return Ok(()) };
        let spec: QueueSpec = serde_json::from_str(&row.spec)?;
        if !spec.is_terminating {
            let spec = QueueSpec {
                is_terminating: true,
                guaranteed: Default::default(),
                lending_limit: Default::default(),
                local_queues: Default::default(),
                ..spec
            };
            tx.store_objects(Kind::Queue, &[ObjectRow { spec: to_json(&spec), ..row }]).await?;
            tx.update_queue(name, spec);
        }
        tx.commit().await
    }

    async fn close_node(&self, name: &str) -> Result<()> {
        let mut tx = self.begin(CatalogLock::Shared).await?;
        tx.lock_agents(&[name.to_owned()]).await?;
        let Some(row) = tx.object(Kind::Node, "", name).await? else { return Ok(()) };
        let spec: NodeSpec = serde_json::from_str(&row.spec)?;
        if !spec.is_not_ready {
            let spec = to_json(&NodeSpec { is_not_ready: true, ..spec });
            tx.store_objects(Kind::Node, &[ObjectRow { spec, ..row }]).await?;
            tx.update_node(name, None);
        }
        tx.commit().await
    }
}

/// A queue that does not fit the tree is left out, and stays as it was.
fn admit_queues(catalog: &mut Catalog, objects: &mut Vec<Object>) -> Vec<(ObjectKey, FieldError)> {
    for (index, object) in objects.iter_mut().enumerate() {
        object.index = index;
        if let Spec::PriorityClass(class) = &object.spec {
            catalog.classes.insert(object.key.name.clone(), *class);
        }
    }
    let mut queues: Vec<Object> =
        objects.extract_if(.., |object| object.key.kind == Kind::Queue).collect();
    let mut errors = Vec::new();
    loop {
        let mut extended = catalog.clone();
        let Err(refusal) = extended.extend(&queues) else {
            *catalog = extended;
            objects.append(&mut queues);
            return errors;
        };
        let refused = queues.extract_if(.., |queue| queue.index == refusal.index);
        errors.extend(refused.map(|queue| (queue.key, refusal.error.clone())));
    }
}

fn has_vendors_plugin(node: &NodeDraft) -> bool {
    node.card_count > 0 && node.capacity.get(names::GPU_SLOT) == 0
}

fn is_up_to_date(stored: Option<&ObjectRow>, new: &ObjectRow) -> bool {
    stored.is_some_and(|stored| {
        stored.is_mirrored
            && stored.manifest == new.manifest
            && stored.spec == new.spec
            && stored.priority == new.priority
    })
}
