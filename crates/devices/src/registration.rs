//! The `Registration` service, and the checks on what a plugin registers.

use std::path::{Path, PathBuf};

use berth_model::text::sanitize;
use tonic::{Request, Response, Status};

use crate::manager::Manager;
use crate::pb::plugin::registration_server::Registration;
use crate::pb::plugin::{Empty, RegisterRequest};
use crate::{SOCKET, VERSION};

pub fn check_registration(versions: &[String], resource: &str) -> Result<(), String> {
    if !versions.iter().any(|version| version == VERSION) {
        return Err(sanitize(&format!("version {versions:?} is not supported; only {VERSION} is")));
    }
    let is_reserved = resource.contains("kubernetes.io/")
        || resource.starts_with("requests.")
        || resource.contains("berth.dev/");
    let is_valid = resource.contains('/')
        && !is_reserved
        && berth_manifest::check_key("", &format!("requests.{resource}")).is_ok();
    if !is_valid {
        return Err(sanitize(&format!(
            "the resource name {resource:?} is invalid; write it as vendor.example/device"
        )));
    }
    Ok(())
}

pub struct Registrar {
    pub manager: Manager,
    /// The folder of the plugins' sockets.
    pub dir: PathBuf,
}

#[tonic::async_trait]
impl Registration for Registrar {
    async fn register(&self, request: Request<RegisterRequest>) -> Result<Response<Empty>, Status> {
        let RegisterRequest { version, endpoint, resource_name, .. } = request.into_inner();
        check_registration(&[version], &resource_name).map_err(Status::invalid_argument)?;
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
