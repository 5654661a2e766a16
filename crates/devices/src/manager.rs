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
const FORGET_AFTER: Duration = Duration::from_secs(300);
const RESOURCES_MAX: usize = 64;
/// A plugin that floods is read no faster than this, and the rest waits in its own buffers.
const LIST_PAUSE: Duration = Duration::from_millis(1);

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Device {
    pub health: Health,
    pub numa: BTreeSet<i64>,
}

/// Allocations never lower these.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capacity {
    pub all: usize,
    pub healthy: usize,
}

/// A pod, and what it has.
#[derive(Clone, Debug, Default)]
pub struct Holder {
    pub namespace: String,
    pub name: String,
    /// Those that keep running.
    pub containers: Vec<String>,
    pub allocations: Vec<DeviceAllocation>,
}

pub(crate) struct Resource {
    pub devices: BTreeMap<String, Device>,
    pub plugin: Option<Plugin>,
    /// Dropping it ends the stream, or the wait to be forgotten. So an old one never outlives a newer.
    _registration: DropGuard,
}

#[derive(Default)]
pub(crate) struct State {
    pub resources: BTreeMap<String, Resource>,
    /// What the agent offers by itself. A plugin for the same resource wins.
    pub own: BTreeMap<String, BTreeMap<String, Device>>,
    pub holders: BTreeMap<RunId, Holder>,
    turns: BTreeMap<String, Arc<tokio::sync::Mutex<()>>>,
}

impl State {
    pub fn devices_of(&self, resource: &str) -> Option<&BTreeMap<String, Device>> {
        self.resources.get(resource).map(|known| &known.devices).or(self.own.get(resource))
    }

    /// Pods take turns at a resource, so a plugin that hangs holds up only its own.
    pub fn turn_at(&mut self, resource: &str) -> Arc<tokio::sync::Mutex<()>> {
        self.turns.retain(|_, turn| Arc::strong_count(turn) > 1);
        self.turns.entry(resource.to_owned()).or_default().clone()
    }
}

#[derive(Clone)]
pub struct Manager {
    state: Arc<Mutex<State>>,
    changes: watch::Sender<()>,
    pub(crate) timeout: Duration,
    forget_after: Duration,
}

impl Manager {
    /// `timeout` is for each call to a plugin.
    pub fn new(timeout: Duration) -> Self {
        Self {
            state: Arc::default(),
            changes: watch::Sender::default(),
            timeout,
            forget_after: FORGET_AFTER,
        }
    }

    pub fn forgetting_after(self, forget_after: Duration) -> Self {
        Self { forget_after, ..self }
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// Marked whenever devices, their health or their holders change.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    pub(crate) fn announce(&self) {
        self.changes.send_replace(());
    }

    /// By resource and id, the unhealthy ones too.
    pub fn devices(&self) -> BTreeMap<String, BTreeMap<String, Device>> {
        let state = self.state();
        let mut all = state.own.clone();
        all.extend(
            state.resources.iter().map(|(name, known)| (name.clone(), known.devices.clone())),
        );
        all
    }

    pub fn capacity(&self) -> BTreeMap<String, Capacity> {
        let count = |(name, devices): (_, BTreeMap<_, Device>)| {
            let healthy =
                devices.values().filter(|device| device.health == Health::Healthy).count();
            (name, Capacity { all: devices.len(), healthy })
        };
        self.devices().into_iter().map(count).collect()
    }

    /// Those whose plugins are connected, or have been lately.
    pub fn plugin_resources(&self) -> Vec<String> {
        self.state().resources.keys().cloned().collect()
    }

    /// Devices with no plugin. A container gets their ids in `NVIDIA_VISIBLE_DEVICES`.
    pub fn offer(&self, own: BTreeMap<String, BTreeMap<String, Device>>) {
        self.state().own = own;
        self.announce();
    }

    /// After a restart, a resource counts 0 until its plugin returns.
    pub fn expect(&self, resource: &str) {
        let registration = self.replace(resource, None);
        tokio::spawn(self.clone().outlive_plugin(resource.to_owned(), registration));
    }

    pub fn holders(&self) -> BTreeMap<RunId, Holder> {
        self.state().holders.clone()
    }

    /// From a checkpoint. No plugin is asked.
    pub fn restore(&self, id: RunId, holder: Holder) {
        self.state().holders.insert(id, holder);
        self.announce();
    }

    pub fn release(&self, id: RunId) {
        self.state().holders.remove(&id);
        self.announce();
    }

    /// The sweep: frees whatever other pods have. Call it only when `live` is known to be whole.
    pub fn keep_only(&self, live: &BTreeSet<RunId>) {
        self.state().holders.retain(|id, _| live.contains(id));
        self.announce();
    }

    /// `None` if the container has no devices.
    pub fn run_options(&self, id: RunId, container: &str) -> Result<Option<RunOptions>, String> {
        let state = self.state();
        let allocations = state.holders.get(&id).into_iter().flat_map(|holder| &holder.allocations);
        crate::options::merged(
            allocations.filter(|own| own.container == container).map(|own| &own.options),
        )
    }

    /// Also if a plugin is away, and so cannot say.
    pub fn needs_pre_start(&self, id: RunId, container: &str) -> bool {
        let state = self.state();
        let allocations = state.holders.get(&id).into_iter().flat_map(|holder| &holder.allocations);
        let mut known = allocations
            .filter(|own| own.container == container)
            .filter_map(|own| state.resources.get(&own.resource));
        known.any(|known| known.plugin.as_ref().is_none_or(Plugin::needs_pre_start))
    }

    /// Before each start of a container, for the plugins that ask for it.
    pub async fn pre_start(&self, id: RunId, container: &str) -> Result<(), String> {
        let holder = self.state().holders.get(&id).cloned().unwrap_or_default();
        for own in holder.allocations.iter().filter(|own| own.container == container) {
            let mut changes = self.changes();
            let returned = async {
                loop {
                    match self
                        .state()
                        .resources
                        .get(&own.resource)
                        .map(|known| known.plugin.clone())
                    {
                        Some(None) => {}
                        found => return found.flatten(),
                    }
                    changes.changed().await.ok()?;
                }
            };
            let of_plugin = |cause| format!("the plugin of {}: {cause}", own.resource);
            let plugin = tokio::time::timeout(self.timeout, returned)
                .await
                .map_err(|_| of_plugin("it is not running".into()))?;
            if let Some(mut plugin) = plugin {
                plugin.pre_start(&own.ids).await.map_err(of_plugin)?;
            }
        }
        Ok(())
    }

    /// Dials the plugin and asks for its options before it answers. The newest registration wins.
    pub(crate) async fn register(&self, resource: &str, socket: &Path) -> Result<(), String> {
        let plugin = Plugin::connect(socket, self.timeout).await?;
        let known = self.plugin_resources();
        if known.len() >= RESOURCES_MAX && !known.iter().any(|name| name == resource) {
            return Err(format!("a node takes at most {RESOURCES_MAX} resources"));
        }
        let (manager, resource, registration) =
            (self.clone(), resource.to_owned(), self.replace(resource, Some(plugin.clone())));
        tracing::info!(resource, "a device plugin has registered");
        tokio::spawn(async move {
            if let Some(Err(why)) = registration
                .run_until_cancelled(manager.follow(&resource, plugin, &registration))
                .await
            {
                tracing::warn!(resource, "a device plugin has gone: {why}");
                manager.outlive_plugin(resource, registration).await;
            }
        });
        Ok(())
    }

    /// Its devices stand until the new plugin lists its own.
    fn replace(&self, resource: &str, plugin: Option<Plugin>) -> CancellationToken {
        let (mut state, registration) = (self.state(), CancellationToken::new());
        let devices = state.resources.remove(resource).map(|old| old.devices).unwrap_or_default();
        let _registration = registration.clone().drop_guard();
        state.resources.insert(resource.to_owned(), Resource { devices, plugin, _registration });
        self.announce();
        registration
    }

    /// Does nothing once a newer registration has taken its place.
    fn change(
        &self,
        registration: &CancellationToken,
        change: impl FnOnce(&mut BTreeMap<String, Resource>),
    ) {
        let mut state = self.state();
        if !registration.is_cancelled() {
            change(&mut state.resources);
            self.announce();
        }
    }

    async fn follow(
        &self,
        resource: &str,
        plugin: Plugin,
        registration: &CancellationToken,
    ) -> Result<std::convert::Infallible, String> {
        let failed = |status: tonic::Status| berth_model::run::sanitize(status.message());
        let mut lists = plugin.watch().await.map_err(failed)?;
        loop {
            let list = lists.message().await.map_err(failed)?.ok_or("it ended its list")?;
            let others: usize = self
                .state()
                .resources
                .iter()
                .filter(|(name, _)| *name != resource)
                .map(|(_, own)| own.devices.len())
                .sum();
            let most = if resource == names::GPU {
                limits::CARDS_PER_NODE as usize
            } else {
                limits::DEVICES_PER_PLUGIN
            };
            let devices = devices_of(
                list,
                most.min(
                    (limits::DEVICES_PER_NODE - limits::CARDS_PER_NODE as usize)
                        .saturating_sub(others),
                ),
            )?;
            self.change(registration, |all| {
                all.get_mut(resource).into_iter().for_each(|own| own.devices.clone_from(&devices))
            });
            tokio::time::sleep(LIST_PAUSE).await;
        }
    }

    async fn outlive_plugin(self, resource: String, registration: CancellationToken) {
        self.change(&registration, |all| {
            if let Some(known) = all.get_mut(&resource) {
                known.plugin = None;
                known.devices.values_mut().for_each(|device| device.health = Health::Unreachable);
            }
        });
        registration.run_until_cancelled(tokio::time::sleep(self.forget_after)).await;
        self.change(&registration, |all| drop(all.remove(&resource)));
    }

    /// Closes every plugin's connection.
    pub(crate) fn disconnect(&self) {
        self.state().resources.clear();
    }
}

fn devices_of(
    list: pb::plugin::ListAndWatchResponse,
    most: usize,
) -> Result<BTreeMap<String, Device>, String> {
    if list.devices.len() > most {
        return Err(format!(
            "it lists {} devices, and there is room for {most}",
            list.devices.len()
        ));
    }
    let mut devices = BTreeMap::new();
    for given in list.devices {
        if !is_device_id(&given.id) {
            return Err(format!(
                "a device's id is not 1 to {} visible ASCII characters",
                limits::DEVICE_ID_BYTES
            ));
        }
        let health = if given.health == HEALTHY {
            Health::Healthy
        } else {
            Health::Failed("its plugin says so".into())
        };
        let numa = given
            .topology
            .into_iter()
            .flat_map(|topology| topology.nodes)
            .map(|node| node.id)
            .take(64)
            .collect();
        // One that is listed twice is healthy only if both say so.
        if health != Health::Healthy || !devices.contains_key(&given.id) {
            devices.insert(given.id, Device { health, numa });
        }
    }
    Ok(devices)
}
