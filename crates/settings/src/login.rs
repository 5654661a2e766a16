//! The settings by which people sign in to the gateway, with no token handed to them.

use std::path::PathBuf;
use std::time::Duration;

use crate::{Secret, SettingsError, Sources};

/// Prefixes a sign-on provider's groups, so that none is mistaken for a Unix group.
pub const SSO_PREFIX: &str = "sso:";

#[derive(Clone, Debug)]
pub struct LoginSettings {
    pub admin_groups: Vec<String>,
    pub user_groups: Vec<String>,
    pub viewer_groups: Vec<String>,
    pub socket: PathBuf,
    /// The setting `login_lasts`.
    pub session_ttl: Duration,
    pub oidc: Option<OidcSettings>,
}

#[derive(Clone, Debug)]
pub struct OidcSettings {
    pub issuer: String,
    pub client_id: String,
    pub client_secret: Option<Secret>,
    pub ca_file: Option<PathBuf>,
    pub scopes: Vec<String>,
    pub name_claim: String,
    pub groups_claim: String,
    pub account_claim: Option<String>,
}

impl LoginSettings {
    pub fn has_unix_group(&self) -> bool {
        let mut groups =
            self.admin_groups.iter().chain(&self.user_groups).chain(&self.viewer_groups);
        groups.any(|group| !group.starts_with(SSO_PREFIX))
    }
}

impl Sources {
    pub(crate) fn login_settings(&self) -> Result<LoginSettings, SettingsError> {
        let session_ttl = self.duration("login_lasts")?;
        if session_ttl.is_zero() {
            return Err(self.invalid("login_lasts", "is zero"));
        }
        let issuer = self.optional("oidc_issuer")?;
        Ok(LoginSettings {
            admin_groups: self.list("admin_groups")?,
            user_groups: self.list("user_groups")?,
            viewer_groups: self.list("viewer_groups")?,
            socket: self.get("login_socket")?,
            session_ttl,
            oidc: issuer.map(|issuer| self.oidc_settings(issuer)).transpose()?,
        })
    }

    fn oidc_settings(&self, issuer: String) -> Result<OidcSettings, SettingsError> {
        Ok(OidcSettings {
            issuer,
            client_id: self.get("oidc_client_id")?,
            client_secret: self.secret_from_file("oidc_client_secret_file")?,
            ca_file: self.readable_file("oidc_ca_file")?,
            scopes: self.list("oidc_scopes")?,
            name_claim: self.get("oidc_name_claim")?,
            groups_claim: self.get("oidc_groups_claim")?,
            account_claim: self.optional("oidc_account_claim")?,
        })
    }
}
