//! Unpacks a pod's attachments where its containers find them, and takes its result from there.

use std::fs::{self, File, Permissions};
use std::io::Read;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use berth_model::inputs::Attachment;
use berth_model::limits;
use rustix::fs::OFlags;

use super::Supervisor;
use super::as_account::as_account;
use crate::host::accounts::Account;
use crate::run_spec::ContainerSpec;
use crate::run_spec::files::{EXCHANGE_DIR, INPUT_FILE, RESULT_FILE, UPLOAD_DIR};

/// The folder that holds the attachments' folders, and whose it is. That of containers is the
/// supervisor's, and is closed to everyone else from outside.
type Workspace<'a> = (PathBuf, Option<&'a Account>);

/// The archive is a user's: `unpack_in` keeps every entry inside `dir`, and sets no owner or special bit.
fn unpack(archive: File, dir: &Path) -> anyhow::Result<()> {
    let mut archive = tar::Archive::new(
        flate2::read::GzDecoder::new(archive).take(2 * limits::UNPACKED_UPLOAD_BYTES),
    );
    let mut bytes: u64 = 0;
    for (position, entry) in archive.entries()?.enumerate() {
        let mut entry = entry?;
        bytes = bytes.saturating_add(entry.size());
        ensure!(position < limits::UPLOAD_FILES, "it has more than {} files", limits::UPLOAD_FILES);
        ensure!(
            bytes <= limits::UNPACKED_UPLOAD_BYTES,
            "it holds more than {} GiB",
            limits::UNPACKED_UPLOAD_BYTES >> 30
        );
        let kind = entry.header().entry_type();
        ensure!(
            kind.is_file() || kind.is_dir() || kind.is_symlink(),
            "it holds something other than files, folders and symbolic links"
        );
        ensure!(entry.unpack_in(dir)?, "it has a path that leads out of its folder");
    }
    Ok(())
}

/// A container's user is not known here.
fn open_to_all(dir: &Path) -> std::io::Result<()> {
    let mut pending = vec![dir.to_owned()];
    while let Some(path) = pending.pop() {
        let metadata = path.symlink_metadata()?;
        if metadata.is_symlink() {
            continue;
        }
        let is_searchable = metadata.is_dir() || metadata.mode() & 0o100 != 0;
        fs::set_permissions(
            &path,
            Permissions::from_mode(if is_searchable { 0o777 } else { 0o666 }),
        )?;
        if metadata.is_dir() {
            for entry in path.read_dir()? {
                pending.push(entry?.path());
            }
        }
    }
    Ok(())
}

/// `None` unless the pod has left a plain file.
fn read_result(path: &Path) -> anyhow::Result<Option<Vec<u8>>> {
    if !path.symlink_metadata().is_ok_and(|metadata| metadata.is_file()) {
        return Ok(None);
    }
    let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK;
    let file = File::options().read(true).custom_flags(flags.bits() as i32).open(path)?;
    let mut result = Vec::new();
    file.take(limits::ATTACHMENT_BYTES as u64 + 1).read_to_end(&mut result)?;
    ensure!(
        result.len() <= limits::ATTACHMENT_BYTES,
        "it is larger than the limit of {} MiB",
        limits::ATTACHMENT_BYTES >> 20
    );
    Ok(Some(result))
}

impl Supervisor {
    fn workspaces(&self) -> anyhow::Result<Vec<Workspace<'_>>> {
        let has = |has_image: bool| {
            self.spec.containers.iter().any(|container| container.image.is_some() == has_image)
        };
        let mut all = Vec::new();
        if let Some(account) = self.spec.account.as_ref().filter(|_| has(false)) {
            all.push((self.scratch(account)?, Some(account)));
        }
        all.extend(has(true).then(|| (self.dir.volumes(), None)));
        Ok(all)
    }

    pub(super) async fn unpack_attachments(&self) -> anyhow::Result<()> {
        for &kind in &self.spec.attachments {
            let path = self.dir.attachment(kind);
            for (root, account) in self.workspaces()? {
                let mut file = File::open(&path)?;
                let is_for_containers = account.is_none();
                let work = move || {
                    let dir = root.join(if kind == Attachment::Upload {
                        UPLOAD_DIR
                    } else {
                        EXCHANGE_DIR
                    });
                    fs::create_dir_all(&dir)?;
                    match kind {
                        Attachment::Upload => unpack(file, &dir)?,
                        _ => drop(std::io::copy(
                            &mut file,
                            &mut File::create(dir.join(INPUT_FILE))?,
                        )?),
                    }
                    if is_for_containers {
                        open_to_all(&dir)?;
                    }
                    Ok(())
                };
                as_account(account, work)
                    .await
                    .with_context(|| format!("unpacking its {}", kind.name()))?;
            }
            fs::remove_file(path)?;
        }
        Ok(())
    }

    /// Points a plain process at the attachments in `scratch`.
    pub(super) fn add_attachments(&self, container: &mut ContainerSpec, scratch: &Path) {
        for kind in &self.spec.attachments {
            match kind {
                Attachment::Upload => container.start_in_upload(&scratch.join(UPLOAD_DIR)),
                _ => container.set_exchange_dir(&scratch.join(EXCHANGE_DIR)),
            }
        }
    }

    /// Moves the result to the run's folder, for the agent to send. The pod's processes must have ended.
    pub(super) async fn collect_result(&self) -> anyhow::Result<()> {
        if !self.spec.attachments.contains(&Attachment::Input) {
            return Ok(());
        }
        for (root, account) in self.workspaces()? {
            let path = root.join(EXCHANGE_DIR).join(RESULT_FILE);
            if let Some(result) = as_account(account, move || read_result(&path)).await? {
                return Ok(berth_runtime::files::replace(&self.dir.result(), &result, false)?);
            }
        }
        Ok(())
    }
}
