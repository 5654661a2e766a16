//! Registers the plugins that only put a socket in the registry folder.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tokio::task::JoinSet;

use crate::manager::Manager;
use crate::pb::registration::registration_client::RegistrationClient;
use crate::pb::registration::{InfoRequest, PluginInfo, RegistrationStatus};
use crate::registration::check_registration;
use crate::transport::{call_within, connect_within, sockets_in};

const POLL_INTERVAL: Duration = Duration::from_millis(500);
const RETRY_AFTER: Duration = Duration::from_secs(5);

pub async fn watch(manager: Manager, registry: PathBuf) {
    // A socket that is made anew under the same name is another plugin. Dropping a set ends its task.
    let mut known: BTreeMap<(PathBuf, [i64; 3]), JoinSet<()>> = BTreeMap::new();
    loop {
        let entries = registry.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
        let sockets = entries.chain([registry.clone()]).flat_map(|dir| sockets_in(&dir));
        let mut before = std::mem::take(&mut known);
        for socket in sockets {
            let Ok(metadata) = socket.metadata() else { continue };
            let key =
                (socket.clone(), [metadata.ino() as i64, metadata.mtime(), metadata.mtime_nsec()]);
            let task = before.remove(&key).unwrap_or_else(|| {
                JoinSet::from_iter([handshake_until_answered(manager.clone(), socket)])
            });
            known.insert(key, task);
        }
        drop(before);
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

async fn handshake_until_answered(manager: Manager, socket: PathBuf) {
    while let Err(why) = handshake(&manager, &socket).await {
        tracing::debug!("the plugin at {}: {why}", socket.display());
        tokio::time::sleep(RETRY_AFTER).await;
    }
}

/// Succeeds if the plugin answers, even if its registration is refused.
async fn handshake(manager: &Manager, socket: &Path) -> Result<(), String> {
    let mut client = RegistrationClient::new(connect_within(socket, manager.timeout).await?);
    let info = call_within(manager.timeout, "GetInfo", client.get_info(InfoRequest {})).await?;
    let error = register(manager, socket, info).await.err();
    if let Some(why) = &error {
        tracing::warn!("the plugin at {} is refused: {why}", socket.display());
    }
    let status =
        RegistrationStatus { plugin_registered: error.is_none(), error: error.unwrap_or_default() };
    let _ = call_within(
        manager.timeout,
        "NotifyRegistrationStatus",
        client.notify_registration_status(status),
    )
    .await;
    Ok(())
}

async fn register(manager: &Manager, socket: &Path, info: PluginInfo) -> Result<(), String> {
    if info.r#type != "DevicePlugin" {
        return Err("only plugins of the type DevicePlugin are supported".into());
    }
    check_registration(&info.supported_versions, &info.name)?;
    let endpoint = if info.endpoint.is_empty() {
        socket.to_owned()
    } else {
        socket.with_file_name("").join(info.endpoint)
    };
    manager.register(&info.name, &endpoint).await
}
