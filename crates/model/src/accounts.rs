//! Whom a pod's plain processes run as, and which nodes can run them so.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::access::Caller;

const LOGIN_BYTES_MAX: usize = 128;

/// What a pod's token said when the pod was submitted.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct RunsAs {
    /// A Unix login. Without one, it is the token's own uid.
    pub account: Option<String>,
    pub is_administrator: bool,
}

impl RunsAs {
    /// `None` if every node can run this caller's processes.
    pub fn of(caller: &Caller) -> Option<Self> {
        let runs_as =
            Self { account: caller.account.clone(), is_administrator: caller.is_administrator() };
        (runs_as.account.is_some() || !runs_as.is_administrator).then_some(runs_as)
    }
}

/// What a node's agent says of the accounts that it can use.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeAccounts {
    /// The agent's own, if it is not root and so can become no other.
    pub only: Option<String>,
    /// Those that pods have asked for, and that the machine does not have.
    pub missing: BTreeSet<String>,
}

impl NodeAccounts {
    /// Whether the agent would have to be root.
    pub fn lacks_root_for(&self, runs_as: &RunsAs) -> bool {
        self.only.is_some() && !runs_as.is_administrator && runs_as.account != self.only
    }

    pub fn lacks_account_of(&self, runs_as: &RunsAs) -> bool {
        runs_as.account.as_ref().is_some_and(|account| self.missing.contains(account))
    }
}

/// Checks a person's name, as a machine or a sign-on provider gives it.
pub fn check_login(login: &str) -> Result<(), String> {
    let is_spelt_well = login.chars().all(|c| c.is_ascii_alphanumeric() || "._-@+".contains(c));
    if is_spelt_well && (1..=LOGIN_BYTES_MAX).contains(&login.len()) && !login.starts_with('-') {
        return Ok(());
    }
    Err(format!("is not 1 to {LOGIN_BYTES_MAX} letters, digits, and '.', '_', '-', '@' or '+'"))
}

/// Checks a login that processes are to run as.
pub fn check_account(account: &str) -> Result<(), String> {
    check_login(account)?;
    if account == "root" {
        return Err("is root, which no work may run as".into());
    }
    if account.bytes().all(|c| c.is_ascii_digit()) {
        return Err("is a number; give the account's name".into());
    }
    Ok(())
}
