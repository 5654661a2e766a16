//! The gateway's tokens. Only their digests are stored; they are random, so need no salt.

use sha2::{Digest, Sha256};

use crate::error::Step;
use crate::{Ledger, Result};

impl Ledger {
    /// Makes `token` the administrator's token, in place of the one that was set before.
    pub async fn set_admin_token(&self, token: &str) -> Result<()> {
        sqlx::query(
            "INSERT INTO tokens (name, sha256, role) VALUES ('admin', $1, 'administrator')
             ON CONFLICT (name) DO UPDATE SET sha256 = excluded.sha256",
        )
        .bind(&Sha256::digest(token)[..])
        .execute(&self.pool)
        .await
        .map(drop)
        .step("storing the administrator's token")
    }

    pub async fn has_tokens(&self) -> Result<bool> {
        sqlx::query_scalar("SELECT EXISTS (SELECT FROM tokens)")
            .fetch_one(&self.pool)
            .await
            .step("reading tokens")
    }

    /// The name that `token` goes by, if it is valid.
    pub async fn token_name(&self, token: &str) -> Result<Option<String>> {
        sqlx::query_scalar("SELECT name FROM tokens WHERE sha256 = $1")
            .bind(&Sha256::digest(token)[..])
            .fetch_optional(&self.pool)
            .await
            .step("checking a token")
    }
}
