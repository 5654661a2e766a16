//! Pulls a container's image, and keeps an image that took a password from pods that have none.

use std::path::PathBuf;

use anyhow::bail;
use berth_model::run::ContainerState;
use bollard::Docker;
use bollard::auth::DockerCredentials;
use bollard::errors::Error;
use bollard::models::ImageInspect;
use bollard::query_parameters::{CreateImageOptions, ListImagesOptions};
use futures_util::TryStreamExt;
use sha2::{Digest, Sha256};

use super::Supervisor;
use crate::run_spec::{Image, RegistryLogin};
use crate::store::create_dir;

/// The logins with which an image has been pulled, as empty files. Only an image that first came to
/// the node with a login has such a folder.
struct PullRecords {
    dir: PathBuf,
    /// The file of this pod's login, or of having none.
    file: PathBuf,
}

impl PullRecords {
    fn admit_pod(&self) -> bool {
        !self.dir.exists() || self.file.exists()
    }
}

impl Supervisor {
    fn pull_records(&self, found: &ImageInspect, image: &Image) -> PullRecords {
        let id = found.id.as_deref().unwrap_or_default();
        let dir = self.dir.private_images().join(id);
        let login = Sha256::digest(serde_json::json!([id, image.login]).to_string());
        PullRecords { file: dir.join(hex::encode(login)), dir }
    }

    /// As on Kubernetes, `latest` is looked up afresh for each start. Unlike there, the node's copy
    /// serves if the registry does not answer, and an image that was built here is left alone.
    pub(super) async fn pull(
        &self,
        index: usize,
        docker: &Docker,
        image: &Image,
    ) -> anyhow::Result<ImageInspect> {
        let has_tag = image.name.rsplit('/').next().is_some_and(|last| last.contains([':', '@']));
        let is_latest = !has_tag || image.name.ends_with(":latest");
        let is_from_registry =
            |found: &ImageInspect| found.repo_digests.as_ref().is_some_and(|all| !all.is_empty());
        let found = docker.inspect_image(&image.name).await.ok();
        let found = found.filter(|found| self.pull_records(found, image).admit_pod());
        let fallback = match (image.pull_policy.as_deref().unwrap_or_default(), found) {
            ("Never", None) => {
                bail!("it is not on this node or needs a password, and imagePullPolicy is Never")
            }
            ("Always", _) | (_, None) => None,
            ("", Some(found)) if is_latest && is_from_registry(&found) => Some(found),
            (_, Some(found)) => return Ok(found),
        };
        self.set_state(index, ContainerState::Waiting("PullingImage".into()));
        // With no tag, Docker would pull every tag.
        let options = CreateImageOptions {
            from_image: Some(image.name.clone()),
            tag: (!has_tag).then(|| "latest".into()),
            ..Default::default()
        };
        let credentials =
            image.login.clone().map(|RegistryLogin { username, password }| DockerCredentials {
                username: Some(username),
                password: Some(password),
                ..Default::default()
            });
        let pulling = async {
            let mut progress =
                std::pin::pin!(docker.create_image(Some(options), None, credentials));
            while progress.try_next().await?.is_some() {}
            Ok::<_, Error>(())
        };
        let present_before = match image.login {
            Some(_) => Some(docker.list_images(None::<ListImagesOptions>).await?),
            None => None,
        };
        if let Err(error) = pulling.await {
            return fallback.ok_or(error.into());
        }
        let pulled = docker.inspect_image(&image.name).await?;
        let records = self.pull_records(&pulled, image);
        let came_with_login = present_before
            .is_some_and(|all| all.iter().all(|other| Some(&other.id) != pulled.id.as_ref()));
        if came_with_login || records.dir.exists() {
            create_dir(&records.dir)?;
            std::fs::write(&records.file, "")?;
        }
        Ok(pulled)
    }
}
