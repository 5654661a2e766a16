//! Signs in people who were handed no token. A person's groups decide the role and the queues.

mod peer;
mod provider;
pub mod sso;

use berth_ledger::Token;
use berth_model::access::{Caller, TokenRole};
use berth_model::names;
use berth_settings::{LoginSettings, SSO_PREFIX};
use sha2::{Digest, Sha256};

pub use self::provider::{Attempt, Provider};
use crate::Gateway;
use crate::error::ApiError;

/// The prefix of the secret that `berth login` gets by single sign-on. That secret names a session,
/// not a token.
pub const SECRET_PREFIX: &str = "berth_login_";
const UNIX_PREFIX: &str = "unix:";
/// How much of a username goes in a namespace's name, whose 63 characters must also fit a prefix and a
/// digest.
const USERNAME_CHARACTERS_MAX: usize = 40;

pub struct Person {
    /// [`UNIX_PREFIX`] or [`SSO_PREFIX`].
    source: &'static str,
    username: String,
    /// The source's stable id for the person, which survives a change of username.
    subject: String,
    account: Option<String>,
    groups: Vec<String>,
}

pub fn new_secret() -> String {
    hex::encode(rand::random::<[u8; 24]>())
}

/// The person's username, if `token` is the name of a person's token.
pub fn username_in(token: &str) -> Option<&str> {
    token.strip_prefix(UNIX_PREFIX).or(token.strip_prefix(SSO_PREFIX))
}

/// No two logins get the same namespace: only a name that had to be respelt has `--` in it, before
/// a digest.
fn namespace_for(prefix: &str, username: &str) -> String {
    let plain = format!("{prefix}-{username}");
    if berth_manifest::check_short_name("", &plain).is_ok() && !plain.contains("--") {
        return plain;
    }
    let respelt_username =
        username.to_lowercase().replace(|c: char| !c.is_ascii_alphanumeric(), "-");
    let digest = hex::encode(&Sha256::digest(username)[..8]);
    format!("{prefix}-{respelt_username:.USERNAME_CHARACTERS_MAX$}--{digest}")
}

impl Person {
    fn is_in(&self, groups: &[String]) -> bool {
        groups.iter().any(|group| self.groups.contains(group))
    }

    fn role(&self, settings: &LoginSettings) -> Option<TokenRole> {
        let is_root = self.source == UNIX_PREFIX && self.account.is_none();
        let roles = [
            (TokenRole::Administrator, is_root || self.is_in(&settings.admin_groups)),
            (TokenRole::User, self.is_in(&settings.user_groups)),
            (TokenRole::Viewer, self.is_in(&settings.viewer_groups)),
        ];
        roles.into_iter().find(|(_, is_granted)| *is_granted).map(|(role, _)| role)
    }

    fn namespace(&self) -> String {
        match &self.account {
            Some(account) => namespace_for("user", account),
            None => namespace_for("sso", &self.username),
        }
    }
}

impl Gateway {
    async fn log_in(&self, person: Person) -> Result<Token, ApiError> {
        let username = &person.username;
        berth_model::accounts::check_login(username)
            .map_err(|cause| ApiError::forbidden(format!("the name {username:?} {cause}")))?;
        let role = person.role(&self.login).ok_or_else(|| {
            ApiError::forbidden(format!(
                "{username} is in no group that may use Berth; the gateway's setting user_groups names those"
            ))
        })?;
        let name = format!("{}{username}", person.source);
        let mut caller = Caller { account: person.account.clone(), ..Caller::new(&name, role) };
        if role == TokenRole::User {
            caller.namespaces = vec![person.namespace()];
            caller.queues = self.queues_of(&person).await?;
            // A user's token that names no queue would be open to all of them.
            if caller.queues.is_empty() {
                caller.role = TokenRole::Viewer;
            }
        }
        let token = self.ledger.sign_in(&caller, &person.subject, self.login.session_ttl).await?;
        token.ok_or_else(|| {
            ApiError::forbidden(format!(
                "somebody else has signed in as {username} before; an administrator can pass the name on with `berth token revoke --release {name}`"
            ))
        })
    }

    /// The queues of the person's groups. With none it is the default queue, unless that belongs to
    /// a group.
    async fn queues_of(&self, person: &Person) -> Result<Vec<String>, ApiError> {
        let mut teams = self.ledger.queues_of_groups().await?;
        let is_default_taken = teams.iter().any(|(queue, _)| queue == names::DEFAULT_QUEUE);
        teams.retain(|(_, groups)| person.is_in(groups));
        if teams.is_empty() && !is_default_taken {
            return Ok(vec![names::DEFAULT_QUEUE.to_owned()]);
        }
        Ok(teams.into_iter().map(|(queue, _)| queue).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_username_gets_a_valid_namespace_that_no_other_gets() {
        let respelt = namespace_for("user", "j.doe");
        let imitation = respelt.trim_start_matches("user-");
        let long = "x".repeat(128);
        let logins = ["j-doe", "j.doe", "J.Doe", "j_doe", "j-doe-", imitation, &long];
        let namespaces = std::collections::BTreeSet::from(logins.map(|l| namespace_for("user", l)));
        assert_eq!(namespaces.len(), logins.len());
        assert!(namespaces.contains("user-j-doe"));
        for namespace in &namespaces {
            berth_manifest::check_short_name("", namespace).unwrap();
        }
    }
}
