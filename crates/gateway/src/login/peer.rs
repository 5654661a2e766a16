//! People on the gateway's own machine, who are known by the uid that calls its socket.

use std::ffi::CString;

use berth_ledger::Token;
use nix::unistd::{Group, Uid, User, getgrouplist};

use super::{Person, UNIX_PREFIX};
use crate::Gateway;
use crate::error::ApiError;

/// The groups are read afresh, and not taken from the calling process, so a change counts at once.
fn look_up(uid: Uid) -> anyhow::Result<Option<Person>> {
    let Some(user) = User::from_uid(uid)? else { return Ok(None) };
    let mut groups = Vec::new();
    for gid in getgrouplist(&CString::new(user.name.as_str())?, user.gid)? {
        groups.extend(Group::from_gid(gid)?.map(|group| group.name));
    }
    Ok(Some(Person {
        source: UNIX_PREFIX,
        subject: user.name.clone(),
        account: (!uid.is_root()).then(|| user.name.clone()),
        login: user.name,
        groups,
    }))
}

impl Gateway {
    pub async fn sign_in_peer(&self, uid: u32) -> Result<Token, ApiError> {
        // The accounts may be on a directory server.
        let found = tokio::task::spawn_blocking(move || look_up(uid.into())).await;
        let person = found
            .expect("a look-up does not panic")
            .map_err(|error| ApiError::unavailable(format!("looking up uid {uid}: {error}")))?
            .ok_or_else(|| ApiError::forbidden(format!("uid {uid} has no account here")))?;
        self.sign_in(person).await
    }
}
