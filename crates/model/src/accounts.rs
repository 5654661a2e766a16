//! The Unix account that a pod's plain processes run as, and the nodes that have the account.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

const LOGIN_BYTES_MAX: usize = 128;

/// The identity of the token that submitted a pod, as of that moment.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct RunsAs {
    /// A Unix login. Without one, the processes run under the token's uid.
    pub account: Option<String>,
    pub is_administrator: bool,
}

/// The accounts that a node's agent can use.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeAccounts {
    /// The agent's account, if the agent is not root and so cannot switch to another.
    pub only: Option<String>,
    /// Accounts that pods have asked for, and that the machine does not have.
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

/// Checks a person's login, from a machine or from a sign-on provider.
pub fn check_login(login: &str) -> Result<(), String> {
    let has_valid_characters =
        login.chars().all(|c| c.is_ascii_alphanumeric() || "._-@+".contains(c));
    if has_valid_characters
        && (1..=LOGIN_BYTES_MAX).contains(&login.len())
        && !login.starts_with('-')
    {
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
