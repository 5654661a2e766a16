//! Signs in people on the gateway's machine, by the uid that connects to the Unix socket.

use std::ffi::CString;

use berth_ledger::Token;
use nix::unistd::{Group, User, getgrouplist};

use super::{Person, UNIX_PREFIX};
use crate::Gateway;
use crate::error::ApiError;

/// The groups are read afresh, and not taken from the calling process, so a change counts at once.
fn person_of(user: User) -> anyhow::Result<Person> {
    let mut groups = Vec::new();
    for gid in getgrouplist(&CString::new(user.name.as_str())?, user.gid)? {
        groups.extend(Group::from_gid(gid)?.map(|group| group.name));
    }
    Ok(Person {
        source: UNIX_PREFIX,
        subject: user.name.clone(),
        account: (!user.uid.is_root()).then(|| user.name.clone()),
        username: user.name,
        groups,
    })
}

impl Gateway {
    pub async fn log_in_peer(&self, uid: u32) -> Result<Token, ApiError> {
        self.log_in_account(&format!("uid {uid}"), move || User::from_uid(uid.into())).await
    }

    /// A browser's session must not keep the rights of a group that its owner has left.
    pub async fn with_current_groups(&self, token: Token) -> Result<Token, ApiError> {
        let username = token.caller.name.strip_prefix(UNIX_PREFIX).filter(|_| token.is_active());
        let Some(username) = username else { return Ok(token) };
        let wanted = username.to_owned();
        self.log_in_account(username, move || User::from_name(&wanted)).await
    }

    async fn log_in_account(
        &self,
        who: &str,
        find: impl FnOnce() -> nix::Result<Option<User>> + Send + 'static,
    ) -> Result<Token, ApiError> {
        // The accounts may be on a directory server.
        let found = tokio::task::spawn_blocking(|| find()?.map(person_of).transpose()).await;
        let person = found
            .expect("a look-up does not panic")
            .map_err(|error| ApiError::unavailable(format!("looking up {who}: {error}")))?
            .ok_or_else(|| ApiError::forbidden(format!("{who} has no account here")))?;
        self.log_in(person).await
    }
}
