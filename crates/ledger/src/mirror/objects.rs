//! Kubernetes' nodes, queues, bindings, classes and rules.

use berth_model::catalog::Catalog;
use berth_model::error::FieldError;
use berth_model::node::NodeDraft;
use berth_model::node_info::Lease;
use berth_model::object::{Kind, Object, ObjectKey, Spec};
use berth_model::queue::BindingKey;
use berth_model::names;

use super::{Mirror, commit};
use crate::books::column;
use crate::error::Step;
use crate::objects::{ObjectRow, read_catalog};
use crate::publish::remove_mirrored;
use crate::write::{References, Write};
use crate::{Error, Result};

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
    let mut faults = Vec::new();
    loop {
        let mut extended = catalog.clone();
        let Err(refusal) = extended.extend(&queues) else {
            *catalog = extended;
            objects.append(&mut queues);
            return faults;
        };
        let refused = queues.extract_if(.., |queue| queue.index == refusal.index);
        faults.extend(refused.map(|queue| (queue.key, refusal.fault.clone())));
    }
}

impl Mirror {
    /// Anything but nodes and pods. Gives what is wrong with each that refers to something that is
    /// missing. Such a binding is stored all the same, so that its pods say what they wait for.
    pub async fn store_catalog(&self, mut objects: Vec<Object>) -> Result<Vec<(ObjectKey, FieldError)>> {
        let are_bindings = objects.iter().all(|object| object.key.kind == Kind::QueueBinding);
        let mut tx = self.begin().await?;
        let references = if are_bindings { References::Uses } else { References::Changes };
        let mut write = Write::begin(&mut tx, references).await?;
        let mut catalog = read_catalog(write.connection).await?;
        let mut faults = admit_queues(&mut catalog, &mut objects);
        objects.iter_mut().for_each(|object| catalog.settle(object));
        for kind in Kind::ALL {
            let mut rows = Vec::new();
            for object in objects.iter().filter(|object| object.key.kind == kind) {
                let mut row = ObjectRow::of(object);
                if let Spec::Binding(binding) = &object.spec {
                    row.priority = binding
                        .priority_class
                        .as_ref()
                        .and_then(|name| Some(catalog.classes.get(name)?.value));
                    faults.extend(
                        catalog
                            .binding_priority(binding)
                            .err()
                            .map(|fault| (object.key.clone(), fault)),
                    );
                }
                rows.push((object, row));
            }
            for Object { key, spec, .. } in write.store_mirrored(kind, rows).await? {
                match spec {
                    Spec::Queue(queue) => write.limits.push((key.name.clone(), queue.clone())),
                    Spec::Binding(_) => drop(
                        write
                            .entry
                            .touched
                            .bindings
                            .insert(BindingKey::new(&key.namespace, &key.name)),
                    ),
                    Spec::Rule(_) => write.entry.touched.rules = true,
                    _ => {}
                }
            }
        }
        write.finish().await?;
        commit(tx).await.map(|()| faults)
    }

    pub async fn store_nodes(&self, nodes: &[Object]) -> Result<()> {
        let mut tx = self.begin().await?;
        let mut write = Write::begin(&mut tx, References::Uses).await?;
        let names = column(nodes, |node| node.key.name.as_str());
        let (agents, stored) = (
            write.lock_agents(&names).await?,
            write.existing(Kind::Node, &column(&names, |name| ("", *name))).await?,
        );
        let mut rows = Vec::new();
        for node in nodes {
            let Spec::Node(draft) = &node.spec else { continue };
            let (mut draft, mut agent) = (draft.clone(), agents.get(&node.key.name));
            let is_gone = agent
                .take_if(|agent| agent.lease != Lease::Ready && has_vendors_plugin(&draft))
                .is_some();
            if is_gone {
                write.forget_agents(&[&node.key.name]).await?;
            }
            draft.spec.is_silent |= match agent {
                Some(agent) => !agent.serves(&draft.spec),
                // Its agent serves the kubelet, but has yet to say which cards it has.
                None => draft.capacity.get(names::GPU_SLOT) > 0,
            };
            let row = ObjectRow::of(&Object { spec: Spec::Node(draft.clone()), ..node.clone() });
            if is_gone || stored.get("", &node.key.name).is_none_or(|stored| !stored.mirrors(&row))
            {
                let inventory = agent
                    .map_or_else(|| draft.inventory(), |agent| agent.inventory_of(&draft.spec));
                write.inventories.push((node.key.name.clone(), Some(inventory)));
                rows.push(ObjectRow { is_mirrored: true, ..row });
            }
        }
        write.store_objects(Kind::Node, &rows).await?;
        write.finish().await?;
        commit(tx).await
    }

    /// False while something uses it. A node then takes no more pods.
    pub async fn remove(&self, key: &ObjectKey) -> Result<bool> {
        let mut tx = self.begin().await?;
        let removed = match remove_mirrored(&mut tx, key).await {
            Ok(()) => commit(tx).await,
            Err(error) => tx.rollback().await.step("rolling back").and(Err(error)),
        };
        match removed {
            Err(Error::Refused(_)) if key.kind == Kind::Node => {
                self.close_node(&key.name).await.map(|()| false)
            }
            Err(Error::Refused(_)) => Ok(false),
            removed => removed.map(|()| true),
        }
    }

    async fn close_node(&self, name: &str) -> Result<()> {
        let mut tx = self.begin().await?;
        let mut write = Write::begin(&mut tx, References::Uses).await?;
        write.lock_agents(&[name]).await?;
        let close = sqlx::query(
                "UPDATE objects SET spec = jsonb_set(spec::jsonb, '{is_silent}', 'true')::text
                 WHERE kind = 'Node' AND namespace = '' AND name = $1 AND spec::jsonb->'is_silent' <> 'true'",
            );
        if close
            .bind(name)
            .execute(&mut *write.connection)
            .await
            .step("closing a node")?
            .rows_affected()
            == 0
        {
            return Ok(());
        }
        write.inventories.push((name.to_owned(), None));
        write.finish().await?;
        commit(tx).await
    }
}

fn has_vendors_plugin(node: &NodeDraft) -> bool {
    node.card_count > 0 && node.capacity.get(names::GPU_SLOT) == 0
}

impl ObjectRow {
    fn mirrors(&self, new: &Self) -> bool {
        self.is_mirrored
            && (&self.manifest, &self.spec, self.priority)
                == (&new.manifest, &new.spec, new.priority)
    }
}

impl Write<'_> {
    /// Gives those that were new or differed.
    async fn store_mirrored<'a>(
        &mut self,
        kind: Kind,
        mut rows: Vec<(&'a Object, ObjectRow)>,
    ) -> Result<Vec<&'a Object>> {
        let stored = self
            .existing(kind, &column(&rows, |(_, row)| (row.namespace.as_str(), row.name.as_str())))
            .await?;
        rows.retain(|(_, row)| {
            stored.get(&row.namespace, &row.name).is_none_or(|stored| !stored.mirrors(row))
        });
        let (objects, rows): (_, Vec<_>) = rows
            .into_iter()
            .map(|(object, row)| (object, ObjectRow { is_mirrored: true, ..row }))
            .unzip();
        self.store_objects(kind, &rows).await.map(|()| objects)
    }
}
