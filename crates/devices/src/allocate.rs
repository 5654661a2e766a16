//! Chooses a pod's devices, and has their plugins expose them: for all its containers, or for none.

use std::collections::{BTreeMap, BTreeSet};

use berth_model::cards::ContainerRole;
use berth_model::names;
use berth_model::node_info::Health;
use berth_model::run::{DeviceAllocation, RunId, RunOptions};

use crate::manager::{Device, Manager, PodDevices};
use crate::plugin::Plugin;

#[derive(Clone, Debug)]
pub struct PodRequest {
    pub id: RunId,
    pub namespace: String,
    pub name: String,
    /// In start order.
    pub containers: Vec<ContainerRequest>,
    /// The NUMA nodes on which the pod prefers to have its devices.
    pub numa: BTreeSet<i64>,
}

#[derive(Clone, Debug)]
pub struct ContainerRequest {
    pub name: String,
    pub role: ContainerRole,
    /// Counts of the resources whose devices the manager chooses.
    pub limits: BTreeMap<String, usize>,
    /// The cards that the allocator chose, so no plugin is asked for a preference.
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

impl PodRequest {
    pub fn with_allocations(&self, allocations: Vec<DeviceAllocation>) -> PodDevices {
        let long_running =
            self.containers.iter().filter(|container| container.role != ContainerRole::Init);
        PodDevices {
            namespace: self.namespace.clone(),
            name: self.name.clone(),
            containers: long_running.map(|container| container.name.clone()).collect(),
            allocations,
        }
    }
}

/// One container's request for one resource.
struct ResourceRequest<'a> {
    pod: &'a PodRequest,
    container: &'a ContainerRequest,
    resource: &'a str,
    count: usize,
}

impl Manager {
    /// Asking again gives the same devices, and calls no plugin.
    pub async fn allocate(
        &self,
        pod: &PodRequest,
    ) -> Result<Vec<DeviceAllocation>, AllocationError> {
        let limits = pod.containers.iter().flat_map(|container| &container.limits);
        let resources: BTreeSet<&String> =
            limits.filter(|(_, count)| **count > 0).map(|(resource, _)| resource).collect();
        let mut locks = Vec::new();
        for resource in resources {
            let lock = self.state().resource_lock(resource);
            locks.push(lock.lock_owned().await);
        }
        let mut allocations = self.state().allocations_of(pod.id).to_vec();
        // By resource, the devices of init containers, which later containers may use again.
        let mut reusable: BTreeMap<&str, Ids> = BTreeMap::new();
        for container in &pod.containers {
            let limits = container.limits.iter().map(|(name, count)| (name.as_str(), *count));
            let mut counts: BTreeMap<&str, usize> = limits.collect();
            counts.insert(names::GPU, container.cards.len());
            for (resource, count) in counts {
                let reusable = reusable.entry(resource).or_default();
                let existing = allocations.iter().find(|allocation| {
                    allocation.container == container.name && allocation.resource == resource
                });
                let ids = match existing {
                    Some(existing) if existing.ids.len() == count => existing.ids.clone(),
                    Some(existing) => {
                        return Err(AllocationError::Changed {
                            resource: resource.into(),
                            from: existing.ids.len(),
                            to: count,
                        });
                    }
                    None if count == 0 => continue,
                    None => {
                        let request = ResourceRequest { pod, container, resource, count };
                        let allocation = self.allocate_one(request, &allocations, reusable).await?;
                        allocations.push(allocation.clone());
                        allocation.ids
                    }
                };
                match container.role {
                    ContainerRole::Init => reusable.extend(ids),
                    _ => reusable.retain(|id| !ids.contains(id)),
                }
            }
            crate::options::merge(&allocations, &container.name).map_err(|cause| {
                AllocationError::Conflict { container: container.name.clone(), cause }
            })?;
        }
        // Nothing was recorded until now, so a failure or a cancellation leaves nothing behind.
        self.restore(pod.id, pod.with_allocations(allocations.clone()));
        Ok(allocations)
    }

    /// `pending` has the pod's allocations so far, which the manager has yet to record.
    async fn allocate_one(
        &self,
        ResourceRequest { pod, container, resource, count }: ResourceRequest<'_>,
        pending: &[DeviceAllocation],
        reusable: &Ids,
    ) -> Result<DeviceAllocation, AllocationError> {
        let mut free;
        let mut plugin;
        {
            let state = self.state();
            free = state.devices_of(resource).cloned().unwrap_or_default();
            free.retain(|_, device| device.health == Health::Healthy);
            for allocation in state.pods.values().flat_map(|pod| &pod.allocations).chain(pending) {
                // Pods may share a card.
                if allocation.resource == resource && resource != names::GPU {
                    for id in &allocation.ids {
                        free.remove(id);
                    }
                }
            }
            plugin = state.resources.get(resource).and_then(|known| known.plugin.clone());
        }
        let plugin_error = |cause| AllocationError::Plugin { resource: resource.to_owned(), cause };
        let mut chosen = Ids::new();
        match resource {
            names::GPU => free.retain(|id, _| container.cards.contains(id)),
            _ => chosen.extend(reusable.iter().take(count).cloned()),
        }
        let requested = count - chosen.len();
        if free.len() < requested {
            return Err(AllocationError::Unavailable {
                resource: resource.to_owned(),
                requested,
                available: free.len(),
            });
        }
        let ids: Vec<String> = match resource {
            names::GPU => container.cards.clone(),
            _ => choose(chosen, &free, count, &pod.numa, plugin.as_mut())
                .await
                .map_err(plugin_error)?
                .into_iter()
                .collect(),
        };
        let options = match &mut plugin {
            Some(plugin) => plugin.allocate(&ids).await.map_err(plugin_error)?,
            None if !resource.starts_with(names::MIG_PREFIX) => RunOptions::default(),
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

/// Adds to `chosen` until there are `count`: devices on the NUMA nodes of `numa_hint` first, then the
/// plugin's preference, then the lowest ids.
async fn choose(
    mut chosen: Ids,
    free: &BTreeMap<String, Device>,
    count: usize,
    numa_hint: &BTreeSet<i64>,
    plugin: Option<&mut Plugin>,
) -> Result<Ids, String> {
    let ids_where = |is_wanted: &dyn Fn(&Device) -> bool| -> Ids {
        free.iter().filter(|(_, device)| is_wanted(device)).map(|(id, _)| id.clone()).collect()
    };
    let aligned = ids_where(&|device| !device.numa.is_disjoint(numa_hint));
    let candidates: Vec<String> = if count - chosen.len() < aligned.len() {
        aligned.into_iter().collect()
    } else {
        chosen.extend(aligned);
        let unaligned =
            ids_where(&|device| !device.numa.is_empty() && device.numa.is_disjoint(numa_hint));
        unaligned.into_iter().chain(ids_where(&|device| device.numa.is_empty())).collect()
    };
    let available: Ids = candidates.iter().cloned().collect();
    let mut preferred = match plugin.filter(|_| chosen.len() < count) {
        Some(plugin) => plugin.preferred(available.clone(), &chosen, count).await?,
        None => Vec::new(),
    };
    preferred.retain(|id| available.contains(id));
    for id in preferred.into_iter().chain(candidates) {
        if chosen.len() < count {
            chosen.insert(id);
        }
    }
    Ok(chosen)
}
