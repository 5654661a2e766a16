//! The two device plugins, for whole cards and for share slots, and keeping them registered.
//!
//! A share slot is a placeholder device. A container with a share of a card asks for one, so that
//! the kubelet calls the agent, which then gives the container its card.

use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::Duration;

use berth_devices::PluginServer;
use berth_devices::pb::plugin::Device;
use berth_model::names;
use futures_util::StreamExt;
use futures_util::future::try_join_all;
use inotify::{Inotify, WatchMask};
use tokio::time::{sleep, timeout};

use super::KubeletAgent;

pub const PLUGIN_DIR: &str = "device-plugins";
const PLUGINS: [(&str, &str); 2] =
    [(names::GPU, "berth-gpus.sock"), (names::GPU_SLOT, "berth-slots.sock")];
/// Each container with a share takes a share slot, so these must not run out before the cards do.
const SHARE_SLOTS_PER_POD: u32 = 2;
const REGISTER_TIMEOUT: Duration = Duration::from_secs(3);
const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// Time for a kubelet that is starting to finish deleting the old sockets.
const CLEANUP_DELAY: Duration = Duration::from_millis(5);

impl KubeletAgent {
    fn devices(&self) -> [Vec<Device>; 2] {
        let device = |id, is_healthy| Device {
            id,
            health: if is_healthy { "Healthy" } else { "Unhealthy" }.into(),
            topology: None,
        };
        let sample = self.gpus.latest();
        let cards = sample.cards();
        let share_slots = if cards.is_empty() {
            0
        } else {
            self.settings.node_pods.saturating_mul(SHARE_SLOTS_PER_POD).min(8000)
        };
        [
            cards.iter().map(|card| device(card.id.clone(), card.is_healthy())).collect(),
            (0..share_slots).map(|number| device(format!("slot-{number}"), true)).collect(),
        ]
    }

    /// For whole cards, and for share slots.
    pub(super) fn plugins(self: &Arc<Self>) -> [PluginServer; 2] {
        PLUGINS.map(|(resource, socket)| {
            let plugin =
                PluginServer::new(Vec::new(), self.kubelet_dir.join(PLUGIN_DIR).join(socket));
            let agent = self.clone();
            plugin.on_allocate_async(move |_| agent.clone().allocate(resource));
            plugin
        })
    }

    /// A kubelet that has restarted fails the pods whose plugin is late, so its folder is watched.
    pub(super) async fn serve_kubelet(
        &self,
        plugins: &mut [PluginServer; 2],
    ) -> anyhow::Result<std::convert::Infallible> {
        let folder = self.kubelet_dir.join(PLUGIN_DIR);
        let kubelet = folder.join(berth_devices::SOCKET);
        let mut events = Inotify::init()?.into_event_stream(vec![0; 4096])?;
        events.watches().add(&folder, WatchMask::CREATE | WatchMask::DELETE)?;
        let mut registered_with = None;
        let mut offered = None;
        loop {
            let devices = self.devices();
            if offered.replace(devices.clone()).as_ref() != Some(&devices) {
                for (plugin, devices) in plugins.iter().zip(devices) {
                    plugin.update(devices);
                }
            }
            // A kubelet that restarts makes a new socket under the same name.
            let kubelet_socket_id =
                kubelet.metadata().ok().map(|file| (file.ino(), file.mtime(), file.mtime_nsec()));
            registered_with.take_if(|known| {
                Some(*known) != kubelet_socket_id || !plugins.iter().all(PluginServer::has_socket)
            });
            self.is_registered.send_replace(registered_with.is_some());
            if registered_with.is_none() && kubelet_socket_id.is_some() {
                for plugin in plugins.iter_mut().filter(|plugin| !plugin.has_socket()) {
                    plugin.start()?;
                }
                let registering = plugins
                    .iter()
                    .zip(PLUGINS)
                    .map(|(plugin, (resource, _))| plugin.register(&kubelet, resource));
                match timeout(REGISTER_TIMEOUT, try_join_all(registering))
                    .await
                    .unwrap_or(Err("it does not answer".into()))
                {
                    Ok(_) => {
                        tracing::info!("registered with the kubelet");
                        registered_with = kubelet_socket_id;
                        continue;
                    }
                    Err(why) => tracing::warn!("registering with the kubelet: {why}"),
                }
            }
            if timeout(POLL_INTERVAL, events.next()).await.is_ok() && kubelet_socket_id.is_some() {
                sleep(CLEANUP_DELAY).await;
            }
        }
    }
}
