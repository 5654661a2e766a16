//! Which devices there are, and which pod has each.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use berth_model::node_info::{Health, is_device_id};
use berth_model::run::{DeviceAllocation, RunId, RunOptions};
use berth_model::{limits, names};
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::watch;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::plugin::Plugin;
use crate::{HEALTHY, pb};

/// How long a resource outlives its plugin.
const GRACE_PERIOD: Duration = Duration::from_secs(300);
const RESOURCES_MAX: usize = 64;
/// A plugin that floods is read no faster than this, and the rest waits in its own buffers.
const LIST_INTERVAL_MIN: Duration = Duration::from_millis(1);

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Device {
    pub health: Health,
    pub numa: BTreeSet<i64>,
}

/// A resource's count of devices, allocated or not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capacity {
    pub total: usize,
    pub healthy: usize,
}

/// A pod, and the devices that are allocated to its containers.
#[derive(Clone, Debug, Default)]
pub struct PodDevices {
    pub namespace: String,
    pub name: String,
    /// Every container but the init containers.
    pub containers: Vec<String>,
    pub allocations: Vec<DeviceAllocation>,
}

pub(crate) struct Resource {
    pub devices: BTreeMap<String, Device>,
    pub plugin: Option<Plugin>,
    /// Dropping this guard ends the plugin's stream or its grace period, so that an old registration
    /// never outlives a newer one.
    _registration: DropGuard,
}

#[derive(Default)]
pub(crate) struct State {
    pub resources: BTreeMap<String, Resource>,
    /// By resource, the devices that the agent found with no plugin. A plugin for the same resource wins.
    pub builtin: BTreeMap<String, BTreeMap<String, Device>>,
    pub pods: BTreeMap<RunId, PodDevices>,
    resource_locks: BTreeMap<String, Arc<tokio::sync::Mutex<()>>>,
}

impl State {
    pub fn devices_of(&self, resource: &str) -> Option<&BTreeMap<String, Device>> {
        self.resources.get(resource).map(|known| &known.devices).or(self.builtin.get(resource))
    }

    pub fn allocations_of(&self, id: RunId) -> &[DeviceAllocation] {
        self.pods.get(&id).map_or(&[], |pod| &pod.allocations)
    }

    /// Each resource has a lock, so a plugin that hangs delays only the pods that ask for its devices.
    pub fn resource_lock(&mut self, resource: &str) -> Arc<tokio::sync::Mutex<()>> {
        self.resource_locks.retain(|_, lock| Arc::strong_count(lock) > 1);
        self.resource_locks.entry(resource.to_owned()).or_default().clone()
    }
}

#[derive(Clone)]
pub struct Manager {
    state: Arc<Mutex<State>>,
    changes: watch::Sender<()>,
    pub(crate) timeout: Duration,
    grace_period: Duration,
}

impl Manager {
    /// `timeout` is for each call to a plugin.
    pub fn new(timeout: Duration) -> Self {
        Self {
            state: Arc::default(),
            changes: watch::Sender::default(),
            timeout,
            grace_period: GRACE_PERIOD,
        }
    }

    pub fn with_grace_period(self, grace_period: Duration) -> Self {
        Self { grace_period, ..self }
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// Marked whenever devices, their health or their allocations change.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    pub(crate) fn notify_change(&self) {
        self.changes.send_replace(());
    }

    /// By resource and id, the unhealthy ones too.
    pub fn devices(&self) -> BTreeMap<String, BTreeMap<String, Device>> {
        let state = self.state();
        let mut all = state.builtin.clone();
        all.extend(
            state.resources.iter().map(|(name, known)| (name.clone(), known.devices.clone())),
        );
        all
    }

    pub fn capacity(&self) -> BTreeMap<String, Capacity> {
        let count = |(name, devices): (_, BTreeMap<_, Device>)| {
            let healthy =
                devices.values().filter(|device| device.health == Health::Healthy).count();
            (name, Capacity { total: devices.len(), healthy })
        };
        self.devices().into_iter().map(count).collect()
    }

    /// The resources whose plugins are connected, or have been lately.
    pub fn plugin_resources(&self) -> Vec<String> {
        self.state().resources.keys().cloned().collect()
    }

    /// Devices with no plugin. A container gets their ids in `NVIDIA_VISIBLE_DEVICES`.
    pub fn set_builtin_devices(&self, devices: BTreeMap<String, BTreeMap<String, Device>>) {
        self.state().builtin = devices;
        self.notify_change();
    }

    /// After a restart, a resource counts 0 until its plugin returns.
    pub fn expect_plugin(&self, resource: &str) {
        let registration = self.replace(resource, None);
        tokio::spawn(self.clone().expire_resource(resource.to_owned(), registration));
    }

    pub fn pods(&self) -> BTreeMap<RunId, PodDevices> {
        self.state().pods.clone()
    }

    /// Records a pod's devices, as from a checkpoint. No plugin is asked.
    pub fn restore(&self, id: RunId, pod: PodDevices) {
        self.state().pods.insert(id, pod);
        self.notify_change();
    }

    pub fn release(&self, id: RunId) {
        self.state().pods.remove(&id);
        self.notify_change();
    }

    /// Frees the devices of every other pod, so `live` must be known to be complete.
    pub fn retain_pods(&self, live: &BTreeSet<RunId>) {
        self.state().pods.retain(|id, _| live.contains(id));
        self.notify_change();
    }

    /// `None` if the container has no devices.
    pub fn run_options(&self, id: RunId, container: &str) -> Result<Option<RunOptions>, String> {
        crate::options::merge(self.state().allocations_of(id), container)
    }

    /// Whether to call [`Self::pre_start`] for the container. True too if a plugin is disconnected,
    /// and so cannot say.
    pub fn needs_pre_start(&self, id: RunId, container: &str) -> bool {
        let state = self.state();
        let allocations = state.allocations_of(id).iter();
        let mut resources = allocations
            .filter(|allocation| allocation.container == container)
            .filter_map(|allocation| state.resources.get(&allocation.resource));
        resources.any(|resource| resource.plugin.as_ref().is_none_or(Plugin::needs_pre_start))
    }

    /// Calls `PreStartContainer` on the plugins that require the call before each start.
    pub async fn pre_start(&self, id: RunId, container: &str) -> Result<(), String> {
        let allocations = self.state().allocations_of(id).to_vec();
        for allocation in allocations.iter().filter(|allocation| allocation.container == container)
        {
            let plugin_error = |cause| format!("the plugin of {}: {cause}", allocation.resource);
            let plugin =
                tokio::time::timeout(self.timeout, self.wait_for_plugin(&allocation.resource))
                    .await
                    .map_err(|_| plugin_error("it is not running".into()))?;
            if let Some(mut plugin) = plugin {
                plugin.pre_start(&allocation.ids).await.map_err(plugin_error)?;
            }
        }
        Ok(())
    }

    /// Waits while the resource's plugin is disconnected. `None` if the resource has no plugin.
    async fn wait_for_plugin(&self, resource: &str) -> Option<Plugin> {
        let mut changes = self.changes();
        loop {
            let plugin = self.state().resources.get(resource)?.plugin.clone();
            if plugin.is_some() {
                return plugin;
            }
            changes.changed().await.ok()?;
        }
    }

    /// Returns once the plugin has been dialled and has given its options. The newest registration wins.
    pub(crate) async fn register(&self, resource: &str, socket: &Path) -> Result<(), String> {
        let plugin = Plugin::connect(socket, self.timeout).await?;
        let known = self.plugin_resources();
        if known.len() >= RESOURCES_MAX && !known.iter().any(|name| name == resource) {
            return Err(format!("a node takes at most {RESOURCES_MAX} resources"));
        }
        let registration = self.replace(resource, Some(plugin.clone()));
        let manager = self.clone();
        let resource = resource.to_owned();
        tracing::info!(resource, "a device plugin has registered");
        tokio::spawn(async move {
            if let Some(Err(why)) = registration
                .run_until_cancelled(manager.list_and_watch(&resource, plugin, &registration))
                .await
            {
                tracing::warn!(resource, "a device plugin has gone: {why}");
                manager.expire_resource(resource, registration).await;
            }
        });
        Ok(())
    }

    /// The resource keeps its devices until the new plugin sends a list.
    fn replace(&self, resource: &str, plugin: Option<Plugin>) -> CancellationToken {
        let mut state = self.state();
        let registration = CancellationToken::new();
        let devices = state.resources.remove(resource).map(|old| old.devices).unwrap_or_default();
        let _registration = registration.clone().drop_guard();
        state.resources.insert(resource.to_owned(), Resource { devices, plugin, _registration });
        self.notify_change();
        registration
    }

    /// Does nothing once a newer registration has replaced `registration`.
    fn update_resources(
        &self,
        registration: &CancellationToken,
        change: impl FnOnce(&mut BTreeMap<String, Resource>),
    ) {
        let mut state = self.state();
        if !registration.is_cancelled() {
            change(&mut state.resources);
            self.notify_change();
        }
    }

    async fn list_and_watch(
        &self,
        resource: &str,
        plugin: Plugin,
        registration: &CancellationToken,
    ) -> Result<std::convert::Infallible, String> {
        let failed = |status: tonic::Status| berth_model::text::sanitize(status.message());
        let mut lists = plugin.watch().await.map_err(failed)?;
        loop {
            let list = lists.message().await.map_err(failed)?.ok_or("it ended its list")?;
            let others: usize = self
                .state()
                .resources
                .iter()
                .filter(|(name, _)| *name != resource)
                .map(|(_, other)| other.devices.len())
                .sum();
            let count_max = if resource == names::GPU {
                limits::CARDS_PER_NODE as usize
            } else {
                limits::DEVICES_PER_PLUGIN
            };
            let node_max = limits::DEVICES_PER_NODE - limits::CARDS_PER_NODE as usize;
            let devices = parse_devices(list, count_max.min(node_max.saturating_sub(others)))?;
            self.update_resources(registration, |all| {
                if let Some(known) = all.get_mut(resource) {
                    known.devices = devices;
                }
            });
            tokio::time::sleep(LIST_INTERVAL_MIN).await;
        }
    }

    /// Marks the resource's devices unreachable, and removes the resource after the grace period.
    async fn expire_resource(self, resource: String, registration: CancellationToken) {
        self.update_resources(&registration, |all| {
            if let Some(known) = all.get_mut(&resource) {
                known.plugin = None;
                for device in known.devices.values_mut() {
                    device.health = Health::Unreachable;
                }
            }
        });
        registration.run_until_cancelled(tokio::time::sleep(self.grace_period)).await;
        self.update_resources(&registration, |all| {
            all.remove(&resource);
        });
    }

    /// Closes every plugin's connection.
    pub(crate) fn disconnect(&self) {
        self.state().resources.clear();
    }
}

fn parse_devices(
    list: pb::plugin::ListAndWatchResponse,
    count_max: usize,
) -> Result<BTreeMap<String, Device>, String> {
    if list.devices.len() > count_max {
        return Err(format!(
            "it lists {} devices, and there is room for {count_max}",
            list.devices.len()
        ));
    }
    let mut devices = BTreeMap::new();
    for listed in list.devices {
        if !is_device_id(&listed.id) {
            return Err(format!(
                "a device's id is not 1 to {} visible ASCII characters",
                limits::DEVICE_ID_BYTES
            ));
        }
        let health = if listed.health == HEALTHY {
            Health::Healthy
        } else {
            Health::Failed("its plugin says so".into())
        };
        let numa = listed
            .topology
            .into_iter()
            .flat_map(|topology| topology.nodes)
            .map(|node| node.id)
            .take(64)
            .collect();
        // A device that is listed twice is healthy only if both entries say so.
        if health != Health::Healthy || !devices.contains_key(&listed.id) {
            devices.insert(listed.id, Device { health, numa });
        }
    }
    Ok(devices)
}
