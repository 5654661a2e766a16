//! The two device plugins, for whole cards and for slots, and keeping them registered.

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

pub const FOLDER: &str = "device-plugins";
const PLUGINS: [(&str, &str); 2] =
    [(names::GPU, "berth-gpus.sock"), (names::GPU_SLOT, "berth-slots.sock")];
/// Each container with a share takes a slot, so they must not run out before the cards do.
const SLOTS_PER_POD: u32 = 2;
const REGISTER_WITHIN: Duration = Duration::from_secs(3);
const LOOK_EVERY: Duration = Duration::from_secs(1);
/// For a kubelet that is starting to finish deleting the old sockets.
const SETTLE: Duration = Duration::from_millis(5);

impl KubeletAgent {
    fn devices(&self) -> [Vec<Device>; 2] {
        let device = |id, is_healthy| Device {
            id,
            health: if is_healthy { "Healthy" } else { "Unhealthy" }.into(),
            topology: None,
        };
        let survey = self.gpus.latest();
        let cards = survey.cards();
        let slots = if cards.is_empty() {
            0
        } else {
            self.settings.node_pods.saturating_mul(SLOTS_PER_POD).min(8000)
        };
        [
            cards.iter().map(|card| device(card.id.clone(), card.is_healthy())).collect(),
            (0..slots).map(|number| device(format!("slot-{number}"), true)).collect(),
        ]
    }

    /// A kubelet that has restarted fails the pods whose plugin is late, so its folder is watched.
    pub(super) async fn serve_kubelet(
        self: &Arc<Self>,
    ) -> anyhow::Result<std::convert::Infallible> {
        let folder = self.kubelet_dir.join(FOLDER);
        let (kubelet, mut events) = (
            folder.join(berth_devices::SOCKET),
            Inotify::init()?.into_event_stream(vec![0; 4096])?,
        );
        events.watches().add(&folder, WatchMask::CREATE | WatchMask::DELETE)?;
        let mut plugins = PLUGINS.map(|(resource, socket)| {
            let (plugin, agent) =
                (PluginServer::new(Vec::new(), folder.join(socket)), self.clone());
            plugin.on_allocate_await(move |_| agent.clone().allocate(resource));
            plugin
        });
        let (mut registered_with, mut offered) = (None, None);
        loop {
            let devices = self.devices();
            if offered.replace(devices.clone()).as_ref() != Some(&devices) {
                plugins.iter().zip(devices).for_each(|(plugin, devices)| plugin.update(devices));
            }
            let present =
                kubelet.metadata().ok().map(|own| (own.ino(), own.mtime(), own.mtime_nsec()));
            registered_with.take_if(|known| {
                Some(*known) != present || !plugins.iter().all(PluginServer::has_socket)
            });
            self.is_registered.send_replace(registered_with.is_some());
            if registered_with.is_none() && present.is_some() {
                plugins
                    .iter_mut()
                    .filter(|plugin| !plugin.has_socket())
                    .try_for_each(PluginServer::start)?;
                let registering = plugins
                    .iter()
                    .zip(PLUGINS)
                    .map(|(plugin, (resource, _))| plugin.register(&kubelet, resource));
                match timeout(REGISTER_WITHIN, try_join_all(registering))
                    .await
                    .unwrap_or(Err("it does not answer".into()))
                {
                    Ok(_) => {
                        tracing::info!("registered with the kubelet");
                        registered_with = present;
                        continue;
                    }
                    Err(why) => tracing::warn!("registering with the kubelet: {why}"),
                }
            }
            if timeout(LOOK_EVERY, events.next()).await.is_ok() && present.is_some() {
                sleep(SETTLE).await;
            }
        }
    }
}
