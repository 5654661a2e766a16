//! The settings by which people sign in to the gateway, with no token handed to them.

use std::path::PathBuf;
use std::time::Duration;

use super::{Secret, SettingsError, Sources};

/// Before the name of a sign-on provider's group, so that it is never taken for a Unix group.
pub const SSO_PREFIX: &str = "sso:";
pub const DEFAULT_LOGIN_SOCKET: &str = "/run/berth/socket";

/// [`super::SETTINGS`] describes each.
#[derive(Clone, Debug)]
pub struct LoginSettings {
    pub admin_groups: Vec<String>,
    pub user_groups: Vec<String>,
    pub viewer_groups: Vec<String>,
    pub socket: PathBuf,
    pub lasts: Duration,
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
    pub fn names_a_unix_group(&self) -> bool {
        let mut groups =
            self.admin_groups.iter().chain(&self.user_groups).chain(&self.viewer_groups);
        groups.any(|group| !group.starts_with(SSO_PREFIX))
    }
}

impl Sources {
    pub(super) fn login_settings(&self) -> Result<LoginSettings, SettingsError> {
        let lasts = self.period("login_lasts")?;
        if lasts.is_zero() {
            return Err(self.bad("login_lasts", "is zero"));
        }
        let issuer = self.optional("oidc_issuer")?;
        Ok(LoginSettings {
            admin_groups: self.list("admin_groups")?,
            user_groups: self.list("user_groups")?,
            viewer_groups: self.list("viewer_groups")?,
            socket: self.get("login_socket")?,
            lasts,
            oidc: issuer.map(|issuer| self.oidc_settings(issuer)).transpose()?,
        })
    }

    fn oidc_settings(&self, issuer: String) -> Result<OidcSettings, SettingsError> {
        Ok(OidcSettings {
            issuer,
            client_id: self.get("oidc_client_id")?,
            client_secret: self.secret_in("oidc_client_secret_file")?,
            ca_file: self.file("oidc_ca_file")?,
            scopes: self.list("oidc_scopes")?,
            name_claim: self.get("oidc_name_claim")?,
            groups_claim: self.get("oidc_groups_claim")?,
            account_claim: self.optional("oidc_account_claim")?,
        })
    }
}
