//! The Unix account that a pod's plain processes run as.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::{Context, ensure};
use berth_model::accounts::NodeAccounts;
use berth_model::run::Submitter;
use nix::unistd::{Gid, Uid, User};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::is_root;

const NOBODY: u32 = 65_534;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Account {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    /// `None` unless the home folder exists.
    pub home: Option<PathBuf>,
}

impl From<User> for Account {
    fn from(user: User) -> Self {
        let home = Some(user.dir).filter(|dir| dir.is_dir());
        Self { name: user.name, uid: user.uid.as_raw(), gid: user.gid.as_raw(), home }
    }
}

impl Account {
    /// For a uid that the machine has no account for.
    fn without_passwd_entry(uid: u32, gid: u32) -> Self {
        Self { name: uid.to_string(), uid, gid, home: None }
    }

    fn of_uid(uid: u32, gid: u32) -> Self {
        User::from_uid(uid.into())
            .ok()
            .flatten()
            .map_or_else(|| Self::without_passwd_entry(uid, gid), Self::from)
    }
}

pub enum AccountError {
    /// The pod may yet run: another node may have the account, or this node may get it later.
    Missing(String),
    Forbidden(String),
}

pub struct Accounts {
    agent: Account,
    pod_user: Option<Account>,
    missing: Mutex<BTreeSet<String>>,
}

/// The accounts may be on a directory server, whose delays must not block the agent.
async fn look_up(
    find: impl FnOnce() -> nix::Result<Option<User>> + Send + 'static,
) -> Option<Account> {
    let found = tokio::task::spawn_blocking(|| find().ok().flatten().map(Account::from));
    found.await.expect("a look-up does not panic")
}

async fn find_by_name(name: &str) -> Option<Account> {
    let name = name.to_owned();
    look_up(move || User::from_name(&name)).await
}

impl Accounts {
    pub fn new(pod_user: Option<&str>) -> anyhow::Result<Self> {
        let agent = Account::of_uid(Uid::effective().as_raw(), Gid::effective().as_raw());
        let find = |name: &str| match name.parse() {
            Ok(uid) => anyhow::Ok(Account::of_uid(uid, uid)),
            Err(_) => {
                let user = User::from_name(name)?;
                Ok(user.with_context(|| format!("pod_user: there is no user {name:?}"))?.into())
            }
        };
        let pod_user = pod_user.map(find).transpose()?;
        if let Some(other) = pod_user.as_ref().filter(|account| account.uid != agent.uid) {
            ensure!(is_root(), "pod_user: only root can run pods as {}", other.name);
        }
        Ok(Self { agent, pod_user, missing: Mutex::default() })
    }

    /// What the allocator needs to know, to place no pod here that would be refused.
    pub fn info(&self) -> NodeAccounts {
        NodeAccounts {
            only: (!is_root()).then(|| self.agent.name.clone()),
            missing: self.missing.lock().clone(),
        }
    }

    /// Forgets the missing accounts that have since been created.
    pub async fn recheck_missing(&self) {
        let missing = self.missing.lock().clone();
        for name in missing {
            if find_by_name(&name).await.is_some() {
                self.missing.lock().remove(&name);
            }
        }
    }

    /// A pod with no `submitter` came over the bus, whose callers are administrators.
    pub async fn resolve(&self, submitter: Option<&Submitter>) -> Result<Account, AccountError> {
        if !is_root() {
            if submitter.is_some_and(|submitter| self.info().lacks_root_for(&submitter.runs_as)) {
                return Err(AccountError::Forbidden(format!(
                    "this node's agent is not root, so it runs plain processes only for administrators, and for tokens with --user {}",
                    self.agent.name
                )));
            }
            return Ok(self.agent.clone());
        }
        let Some(Submitter { uid, runs_as }) = submitter else {
            return Ok(self.pod_user.clone().unwrap_or_else(|| Account::of_uid(NOBODY, NOBODY)));
        };
        match (&runs_as.account, &self.pod_user) {
            (Some(name), _) => self.resolve_login(name).await,
            (None, Some(pod_user)) if runs_as.is_administrator => Ok(pod_user.clone()),
            (None, _) => {
                let uid = *uid;
                match look_up(move || User::from_uid(uid.into())).await {
                    None => Ok(Account::without_passwd_entry(uid, uid)),
                    Some(Account { name, .. }) => Err(AccountError::Forbidden(format!(
                        "its token's uid, {uid}, is that of the account {name} on this node; make a token with another name"
                    ))),
                }
            }
        }
    }

    async fn resolve_login(&self, name: &str) -> Result<Account, AccountError> {
        match find_by_name(name).await {
            Some(Account { uid: 0, .. }) => Err(AccountError::Forbidden(format!(
                "the account {name} is root on this node, which no work may run as"
            ))),
            Some(account) => Ok(account),
            None => {
                self.missing.lock().insert(name.to_owned());
                Err(AccountError::Missing(format!("it has no account {name}")))
            }
        }
    }
}
