//! Work on files with a pod's own rights, and not with the supervisor's.

use std::ffi::CString;

use anyhow::{Context, ensure};
use nix::unistd::{Gid, Uid, getgrouplist, setfsgid, setfsuid};
use tokio::sync::oneshot;

use crate::host::accounts::Account;

/// Changes only the calling thread, and only what it may do to files.
fn take_file_rights_of(account: &Account) -> anyhow::Result<()> {
    if Uid::effective().as_raw() == account.uid {
        return Ok(());
    }
    let (uid, gid) = (Uid::from_raw(account.uid), Gid::from_raw(account.gid));
    let groups = getgrouplist(&CString::new(account.name.as_str())?, gid)?;
    let groups =
        Vec::from_iter(groups.iter().map(|group| rustix::thread::Gid::from_raw(group.as_raw())));
    rustix::thread::set_thread_groups(&groups)?;
    setfsgid(gid);
    setfsuid(uid);
    // These calls report no error, but each gives the id that it found.
    ensure!(setfsuid(uid) == uid && setfsgid(gid) == gid, "the supervisor may not");
    Ok(())
}

/// Starts `work` at once, on a thread of its own, so that a slow file system holds up nothing else.
/// With no `account`, it has the supervisor's rights.
pub fn as_account<T, F>(
    account: Option<&Account>,
    work: F,
) -> impl Future<Output = anyhow::Result<T>> + use<T, F>
where
    T: Send + 'static,
    F: FnOnce() -> anyhow::Result<T> + Send + 'static,
{
    let account = account.cloned();
    let (sender, result) = oneshot::channel();
    std::thread::spawn(move || {
        let become_account = |account: Account| {
            take_file_rights_of(&account)
                .with_context(|| format!("becoming the user {}", account.name))
        };
        sender.send(account.map_or(Ok(()), become_account).and_then(|()| work()))
    });
    async { result.await? }
}
