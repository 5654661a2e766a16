//! The sockets by which plugins register, and monitoring tools ask.

use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;

use anyhow::{Context, ensure};
use tokio::task::JoinSet;
use tonic::service::Routes;

use crate::manager::Manager;
use crate::pb::plugin::registration_server::RegistrationServer;
use crate::pb::resources::pod_resources_lister_server::PodResourcesListerServer;
use crate::registration::Registrar;
use crate::transport::{self, sockets_in};
use crate::{SOCKET, watcher};

#[derive(Clone, Debug)]
pub struct SocketDirs {
    pub plugins: PathBuf,
    pub registry: PathBuf,
    pub pod_resources: PathBuf,
}

impl SocketDirs {
    /// The other folders are beside `plugins` if its name is the kubelet's, and otherwise inside.
    pub fn from_plugin_dir(plugins: PathBuf) -> Self {
        let root =
            plugins.parent().filter(|_| plugins.ends_with("device-plugins")).unwrap_or(&plugins);
        Self {
            registry: root.join("plugins_registry"),
            pod_resources: root.join("pod-resources"),
            plugins,
        }
    }
}

/// The manager's gRPC servers. Dropping this value stops the servers, and closes every plugin's connection.
pub struct Sockets {
    manager: Manager,
    paths: [PathBuf; 2],
    _tasks: JoinSet<()>,
}

impl Sockets {
    /// Removes the plugins' sockets, which makes the plugins register again. Other files stay.
    pub async fn open(manager: &Manager, dirs: &SocketDirs) -> anyhow::Result<Self> {
        for dir in [&dirs.plugins, &dirs.registry, &dirs.pod_resources] {
            ensure!(dir.is_absolute(), "the folder {dir:?} is not an absolute path");
            DirBuilder::new()
                .recursive(true)
                .mode(0o750)
                .create(dir)
                .with_context(|| format!("creating {}", dir.display()))?;
        }
        let paths = [dirs.plugins.join(SOCKET), dirs.pod_resources.join(SOCKET)];
        for path in &paths {
            let is_free = transport::dial(path).await.is_err();
            ensure!(
                is_free,
                "a kubelet, or another agent, already listens on {}; give this one its own --plugin-dir",
                path.display()
            );
        }
        for socket in sockets_in(&dirs.plugins) {
            std::fs::remove_file(&socket)
                .with_context(|| format!("removing {}", socket.display()))?;
        }
        let registrar = RegistrationServer::new(Registrar {
            manager: manager.clone(),
            dir: dirs.plugins.clone(),
        });
        let mut tasks = JoinSet::new();
        tasks.spawn(transport::serve(transport::listen(&paths[0])?, Routes::new(registrar)));
        tasks.spawn(transport::serve(
            transport::listen(&paths[1])?,
            Routes::new(PodResourcesListerServer::new(manager.clone())),
        ));
        tasks.spawn(watcher::watch(manager.clone(), dirs.registry.clone()));
        Ok(Self { manager: manager.clone(), paths, _tasks: tasks })
    }
}

impl Drop for Sockets {
    fn drop(&mut self) {
        self.manager.disconnect();
        for path in &self.paths {
            let _ = std::fs::remove_file(path);
        }
    }
}
