//! Sessions of browsers and of signed-in people. As with tokens, only digests are stored.

use std::time::Duration;

use sha2::{Digest, Sha256};

use crate::error::Step;
use crate::{Ledger, Result, TokenDigest};

impl Ledger {
    /// Makes `secret` stand for `token`: as a session, or as a link that can be exchanged for one.
    pub async fn open_session(
        &self,
        secret: &str,
        token: &TokenDigest,
        is_link: bool,
        lifetime: Duration,
    ) -> Result<()> {
        sqlx::query!(
            "WITH old AS (DELETE FROM sessions WHERE expires_at < now())
             INSERT INTO sessions VALUES ($1, $2, $3, now() + make_interval(secs => $4))",
            &Sha256::digest(secret)[..],
            token.as_slice(),
            is_link,
            lifetime.as_secs_f64(),
        )
        .execute(&self.pool)
        .await
        .step("opening a session")?;
        Ok(())
    }

    /// False if the link is unknown, already used or expired.
    pub async fn exchange_link(
        &self,
        link: &str,
        secret: &str,
        lifetime: Duration,
    ) -> Result<bool> {
        let exchanged = sqlx::query!(
            "UPDATE sessions SET sha256 = $2, is_link = false, expires_at = now() + make_interval(secs => $3)
             WHERE sha256 = $1 AND is_link AND expires_at > now()",
            &Sha256::digest(link)[..],
            &Sha256::digest(secret)[..],
            lifetime.as_secs_f64(),
        )
        .execute(&self.pool)
        .await
        .step("signing in")?;
        Ok(exchanged.rows_affected() == 1)
    }

    pub async fn close_session(&self, secret: &str) -> Result<()> {
        sqlx::query!("DELETE FROM sessions WHERE sha256 = $1", &Sha256::digest(secret)[..])
            .execute(&self.pool)
            .await
            .step("signing out")?;
        Ok(())
    }
}
