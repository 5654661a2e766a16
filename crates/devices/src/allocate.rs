//! Chooses a pod's devices, and has their plugins expose them: for all its containers, or for none.

use std::collections::{BTreeMap, BTreeSet};

use berth_model::cards::ContainerRole;
use berth_model::node_info::Health;
use berth_model::run::{DeviceAllocation, RunId, RunOptions};
use berth_model::names;

use crate::manager::{Device, Holder, Manager};
use crate::plugin::Plugin;

#[derive(Clone, Debug)]
pub struct PodAsk {
    pub id: RunId,
    pub namespace: String,
    pub name: String,
    /// In the order in which they start.
    pub containers: Vec<ContainerAsk>,
    /// The NUMA nodes on which it would rather have its devices.
    pub numa: BTreeSet<i64>,
}

#[derive(Clone, Debug)]
pub struct ContainerAsk {
    pub name: String,
    pub role: ContainerRole,
    /// Counts of the resources whose devices are chosen here.
    pub limits: BTreeMap<String, usize>,
    /// The allocator chose these, so no preference is asked for.
    pub cards: Vec<String>,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum AllocationError {
    /// The pod may yet run, here or elsewhere.
    #[error("{resource}: requested {requested}, available {available}")]
    Unavailable { resource: String, requested: usize, available: usize },
    #[error("{resource}: changed request, from {from} to {to}")]
    Changed { resource: String, from: usize, to: usize },
    #[error("the plugin of {resource}: {cause}")]
    Plugin { resource: String, cause: String },
    #[error("the plugins of container {container}: {cause}")]
    Conflict { container: String, cause: String },
}

type Ids = BTreeSet<String>;

impl PodAsk {
    pub fn holding(&self, allocations: Vec<DeviceAllocation>) -> Holder {
        let lasting = self.containers.iter().filter(|own| own.role != ContainerRole::Init);
        let containers = lasting.map(|own| own.name.clone()).collect();
        Holder {
            namespace: self.namespace.clone(),
            name: self.name.clone(),
            containers,
            allocations,
        }
    }
}

impl Manager {
    /// Asking again gives the same devices, and calls no plugin.
    pub async fn allocate(&self, pod: &PodAsk) -> Result<Vec<DeviceAllocation>, AllocationError> {
        let counted =
            pod.containers.iter().flat_map(|own| &own.limits).filter(|(_, count)| **count > 0);
        let resources: BTreeSet<&String> = counted.map(|(resource, _)| resource).collect();
        let mut turns = Vec::new();
        for resource in resources {
            let turn = self.state().turn_at(resource);
            turns.push(turn.lock_owned().await);
        }
        let mut all = self
            .state()
            .holders
            .get(&pod.id)
            .map(|own| own.allocations.clone())
            .unwrap_or_default();
        let mut reusable: BTreeMap<&str, Ids> = BTreeMap::new();
        for container in &pod.containers {
            let cards = Some((names::GPU, container.cards.len()));
            let limits = container
                .limits
                .iter()
                .map(|(resource, count)| (resource.as_str(), *count))
                .chain(cards);
            for (resource, count) in limits.collect::<BTreeMap<_, _>>() {
                let pool = reusable.entry(resource).or_default();
                let ids = match all
                    .iter()
                    .find(|own| own.container == container.name && own.resource == resource)
                {
                    Some(known) if known.ids.len() == count => known.ids.clone(),
                    Some(known) => {
                        return Err(AllocationError::Changed {
                            resource: resource.into(),
                            from: known.ids.len(),
                            to: count,
                        });
                    }
                    None if count == 0 => continue,
                    None => {
                        let made = self
                            .allocate_one((pod, &all), container, (resource, count), pool)
                            .await?;
                        all.push(made.clone());
                        made.ids
                    }
                };
                match container.role {
                    ContainerRole::Init => pool.extend(ids),
                    _ => pool.retain(|id| !ids.contains(id)),
                }
            }
            let own =
                all.iter().filter(|own| own.container == container.name).map(|own| &own.options);
            crate::options::merged(own).map_err(|cause| AllocationError::Conflict {
                container: container.name.clone(),
                cause,
            })?;
        }
        // Nothing was marked until now, so a failure or a cancellation leaves nothing behind.
        self.restore(pod.id, pod.holding(all.clone()));
        Ok(all)
    }

    async fn allocate_one(
        &self,
        (pod, so_far): (&PodAsk, &[DeviceAllocation]),
        container: &ContainerAsk,
        (resource, count): (&str, usize),
        pool: &Ids,
    ) -> Result<DeviceAllocation, AllocationError> {
        let (mut free, mut plugin) = {
            let state = self.state();
            let mut free = state.devices_of(resource).cloned().unwrap_or_default();
            free.retain(|_, device| device.health == Health::Healthy);
            let held = state.holders.values().flat_map(|holder| &holder.allocations).chain(so_far);
            let held = held.filter(|own| own.resource == resource && resource != names::GPU);
            held.flat_map(|own| &own.ids).for_each(|id| drop(free.remove(id)));
            (free, state.resources.get(resource).and_then(|known| known.plugin.clone()))
        };
        let of_plugin = |cause| AllocationError::Plugin { resource: resource.to_owned(), cause };
        let mut taken = Ids::new();
        match resource {
            names::GPU => free.retain(|id, _| container.cards.contains(id)),
            _ => taken.extend(pool.iter().take(count).cloned()),
        }
        let requested = count - taken.len();
        if free.len() < requested {
            return Err(AllocationError::Unavailable {
                resource: resource.to_owned(),
                requested,
                available: free.len(),
            });
        }
        let ids: Vec<String> = match resource {
            names::GPU => container.cards.clone(),
            _ => choose(taken, &free, count, &pod.numa, plugin.as_mut())
                .await
                .map_err(of_plugin)?
                .into_iter()
                .collect(),
        };
        let options = match &mut plugin {
            Some(plugin) => plugin.allocate(&ids).await.map_err(of_plugin)?,
            None if resource == names::GPU => RunOptions::default(),
            None => RunOptions {
                envs: [("NVIDIA_VISIBLE_DEVICES".to_owned(), ids.join(","))].into(),
                ..RunOptions::default()
            },
        };
        Ok(DeviceAllocation {
            container: container.name.clone(),
            resource: resource.to_owned(),
            ids,
            options,
        })
    }
}

/// Adds to `taken`: devices on the `hint`ed NUMA nodes first, then the plugin's preference, then the lowest ids.
async fn choose(
    mut taken: Ids,
    free: &BTreeMap<String, Device>,
    size: usize,
    hint: &BTreeSet<i64>,
    plugin: Option<&mut Plugin>,
) -> Result<Ids, String> {
    let those = |is_wanted: &dyn Fn(&Device) -> bool| -> Ids {
        free.iter().filter(|(_, device)| is_wanted(device)).map(|(id, _)| id.clone()).collect()
    };
    let aligned = those(&|device| !device.numa.is_disjoint(hint));
    let candidates: Vec<String> = if size - taken.len() < aligned.len() {
        aligned.into_iter().collect()
    } else {
        taken.extend(aligned);
        let unaligned = those(&|device| !device.numa.is_empty() && device.numa.is_disjoint(hint));
        unaligned.into_iter().chain(those(&|device| device.numa.is_empty())).collect()
    };
    let available: Ids = candidates.iter().cloned().collect();
    let mut preferred = match plugin.filter(|_| taken.len() < size) {
        Some(plugin) => plugin.preferred(available.clone(), &taken, size).await?,
        None => Vec::new(),
    };
    preferred.retain(|id| available.contains(id));
    for id in preferred.into_iter().chain(candidates) {
        if taken.len() < size {
            taken.insert(id);
        }
    }
    Ok(taken)
}
