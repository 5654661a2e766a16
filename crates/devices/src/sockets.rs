//! The sockets by which plugins register, and monitoring tools ask.

use std::fs::DirBuilder;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use tokio::task::JoinSet;
use tonic::service::Routes;
use tonic::{Request, Response, Status};

use crate::pb::plugin::registration_server::{Registration, RegistrationServer};
use crate::pb::plugin::{Empty, RegisterRequest};
use crate::pb::resources::pod_resources_lister_server::PodResourcesListerServer;
use crate::{Manager, SOCKET, VERSION, transport, watcher};

#[derive(Clone, Debug)]
pub struct Dirs {
    pub plugins: PathBuf,
    pub registry: PathBuf,
    pub pod_resources: PathBuf,
}

impl Dirs {
    /// The others are beside a folder that is named as the kubelet's is, and inside any other.
    pub fn around(plugins: PathBuf) -> Self {
        let root =
            plugins.parent().filter(|_| plugins.ends_with("device-plugins")).unwrap_or(&plugins);
        Self {
            registry: root.join("plugins_registry"),
            pod_resources: root.join("pod-resources"),
            plugins,
        }
    }
}

/// Dropping it stops the servers, and closes every plugin's connection.
pub struct Sockets {
    manager: Manager,
    paths: [PathBuf; 2],
    _tasks: JoinSet<()>,
}

impl Sockets {
    /// Removes the plugins' sockets, which is their cue to register again. Other files stay.
    pub async fn open(manager: &Manager, dirs: &Dirs) -> anyhow::Result<Self> {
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
        tasks.spawn(watcher::watch(manager.clone(), dirs.clone()));
        Ok(Self { manager: manager.clone(), paths, _tasks: tasks })
    }
}

impl Drop for Sockets {
    fn drop(&mut self) {
        self.manager.disconnect();
        self.paths.iter().for_each(|path| drop(std::fs::remove_file(path)));
    }
}

pub fn sockets_in(dir: &Path) -> Vec<PathBuf> {
    let entries = dir.read_dir().into_iter().flatten().flatten();
    entries
        .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_socket()))
        .map(|entry| entry.path())
        .collect()
}

pub fn check_offer(versions: &[String], resource: &str) -> Result<(), String> {
    if !versions.iter().any(|version| version == VERSION) {
        return Err(berth_model::run::sanitize(&format!(
            "version {versions:?} is not supported; only {VERSION} is"
        )));
    }
    let is_reserved = resource.contains("kubernetes.io/")
        || resource.starts_with("requests.")
        || resource.contains("berth.dev/");
    match resource.contains('/')
        && !is_reserved
        && berth_manifest::check_key("", &format!("requests.{resource}")).is_ok()
    {
        true => Ok(()),
        false => Err(berth_model::run::sanitize(&format!(
            "the resource name {resource:?} is invalid; write it as vendor.example/device"
        ))),
    }
}

struct Registrar {
    manager: Manager,
    dir: PathBuf,
}

#[tonic::async_trait]
impl Registration for Registrar {
    async fn register(&self, request: Request<RegisterRequest>) -> Result<Response<Empty>, Status> {
        let RegisterRequest { version, endpoint, resource_name, .. } = request.into_inner();
        check_offer(&[version], &resource_name).map_err(Status::invalid_argument)?;
        if Path::new(&endpoint).file_name().is_none_or(|name| *name != *endpoint)
            || endpoint == SOCKET
        {
            return Err(Status::invalid_argument(
                "the endpoint must be the bare name of the plugin's own socket",
            ));
        }
        self.manager
            .register(&resource_name, &self.dir.join(endpoint))
            .await
            .map_err(Status::unavailable)?;
        Ok(Response::new(Empty {}))
    }
}
