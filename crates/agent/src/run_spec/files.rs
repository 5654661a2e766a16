//! A pod's own files: its uploaded folder, its input and result, and the file that its output is copied to.

use std::path::{Path, PathBuf};

use berth_manifest::text;
use berth_model::error::FieldError;
use berth_model::inputs::Attachment;
use berth_model::names;
use berth_model::run::DesiredRun;

use super::{ContainerSpec, Resolver, Volume, not_allowed};

/// Folders in a plain process's scratch folder, and a container's volumes. No pod can give a volume such a name.
pub const UPLOAD_DIR: &str = "berth.upload";
pub const EXCHANGE_DIR: &str = "berth.exchange";
/// In [`EXCHANGE_DIR`].
pub const INPUT_FILE: &str = "input";
pub const RESULT_FILE: &str = "result";

const UPLOAD_MOUNT: &str = "/workspace";
const EXCHANGE_MOUNT: &str = "/run/berth";

pub fn has_attachment(desired: &DesiredRun, kind: Attachment) -> bool {
    desired.pod["metadata"]["annotations"][kind.annotation()].is_string()
}

impl ContainerSpec {
    /// `dir` is where the container finds the upload, if there is one.
    pub fn start_in_upload(&mut self, dir: &Path) {
        let start = self.working_dir.as_ref().map_or(dir.to_owned(), |given| dir.join(given));
        self.working_dir = Some(start.display().to_string());
    }

    pub fn set_exchange_dir(&mut self, dir: &Path) {
        for (variable, file) in [("POD_INPUT_FILE", INPUT_FILE), ("POD_RESULT_FILE", RESULT_FILE)] {
            self.env.insert(variable.to_owned(), dir.join(file).display().to_string());
        }
    }

    /// A plain process gets its folders from the supervisor, which makes its scratch folder.
    pub(super) fn mount_attachments(&mut self, desired: &DesiredRun) {
        let mounts = [
            (Attachment::Upload, UPLOAD_DIR, UPLOAD_MOUNT),
            (Attachment::Input, EXCHANGE_DIR, EXCHANGE_MOUNT),
        ];
        for (kind, volume, target) in mounts {
            let Some(image) = self.image.as_mut().filter(|_| has_attachment(desired, kind)) else {
                continue;
            };
            image.volumes.insert(target.to_owned(), (Volume::Empty(volume.to_owned()), false));
            match kind {
                Attachment::Upload => self.start_in_upload(Path::new(target)),
                _ => self.set_exchange_dir(Path::new(target)),
            }
        }
    }
}

/// The name of the pod's job, and the pod's index or rank there.
fn job_and_index(desired: &DesiredRun) -> (&str, String) {
    let metadata = &desired.pod["metadata"];
    let label = |key: &str| metadata["labels"][key].as_str();
    let (name, index) =
        match (metadata["annotations"][names::COMPLETION_INDEX].as_str(), &desired.gang) {
            (Some(index), _) => (label(names::JOB_NAME_LABEL), index.to_owned()),
            (None, Some(gang)) => (label(names::BINDING_LABEL), gang.rank.to_string()),
            (None, None) => (None, "0".to_owned()),
        };
    (name.unwrap_or(text(&metadata["name"])), index)
}

impl Resolver<'_> {
    /// A relative path is from the folder that the first container starts in.
    pub(super) fn output_file(
        &self,
        desired: &DesiredRun,
        first: Option<&ContainerSpec>,
    ) -> Result<Option<PathBuf>, FieldError> {
        let Some(pattern) = desired.pod["metadata"]["annotations"][names::OUTPUT].as_str() else {
            return Ok(None);
        };
        let field = format!("metadata.annotations[{}]", names::OUTPUT);
        if !self.settings.allow.processes {
            return Err(not_allowed(&field, "pods to write its files", "allow_processes"));
        }
        let (job, index) = job_and_index(desired);
        let fill = |part: &str| {
            part.replace("%j", job).replace("%a", &index).replace("%N", self.node_name)
        };
        let path = PathBuf::from(Vec::from_iter(pattern.split("%%").map(fill)).join("%"));
        let start = first
            .filter(|container| container.image.is_none())
            .and_then(|container| container.working_dir.as_ref());
        let path = start.map_or(path.clone(), |dir| Path::new(dir).join(&path));
        if path.is_relative() {
            return Err(FieldError::new(
                field,
                "is relative, and the pod starts in no folder that outlasts it",
            ));
        }
        Ok(Some(path))
    }
}
