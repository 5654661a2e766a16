//! The copy of a pod's output in a file of its user's.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::Context;
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use rustix::fs::OFlags;
use tokio::sync::{mpsc, oneshot};

use super::as_account::as_account;
use crate::host::accounts::Account;

const CHUNKS_QUEUED: usize = 16;

pub struct OutputFile {
    chunks: mpsc::Sender<Vec<u8>>,
    writer: LocalBoxFuture<'static, anyhow::Result<()>>,
}

/// It appends, since several pods, and a pod's several runs, may share the file.
fn open(path: &Path) -> std::io::Result<File> {
    path.parent().map_or(Ok(()), std::fs::create_dir_all)?;
    // A named pipe with no reader would block for ever.
    let flags = OFlags::NONBLOCK | OFlags::NOCTTY;
    File::options().append(true).create(true).custom_flags(flags.bits() as i32).open(path)
}

impl OutputFile {
    pub async fn open(path: PathBuf, account: &Account) -> anyhow::Result<Self> {
        let (chunks, mut queued) = mpsc::channel::<Vec<u8>>(CHUNKS_QUEUED);
        let (opened, has_opened) = oneshot::channel();
        let failure =
            format!("the user {} cannot write its output to {}", account.name, path.display());
        let writer = as_account(Some(account), move || {
            let mut file = open(&path).context(failure.clone())?;
            let _ = opened.send(());
            while let Some(chunk) = queued.blocking_recv() {
                file.write_all(&chunk).context(failure.clone())?;
            }
            // NFS reports a full quota only now.
            rustix::fs::fsync(&file)
                .or_else(
                    |error| if error == rustix::io::Errno::INVAL { Ok(()) } else { Err(error) },
                )
                .context(failure)
        });
        let file = Self { chunks, writer: writer.boxed_local() };
        match has_opened.await {
            Ok(()) => Ok(file),
            Err(_) => Err(file.close().await.expect_err("the writer ends early only by an error")),
        }
    }

    /// After a failure this does nothing, and [`Self::close`] gives the cause.
    pub async fn write(&self, bytes: &[u8]) {
        let _ = self.chunks.send(bytes.to_vec()).await;
    }

    pub async fn close(self) -> anyhow::Result<()> {
        drop(self.chunks);
        self.writer.await
    }
}
