//! The sessions of browsers, and of people who have signed in. As with tokens, only digests are stored.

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
        lasts: Duration,
    ) -> Result<()> {
        let open = sqlx::query(
            "WITH old AS (DELETE FROM sessions WHERE expires_at < now())
             INSERT INTO sessions VALUES ($1, $2, $3, now() + make_interval(secs => $4))",
        );
        let open = open
            .bind(&Sha256::digest(secret)[..])
            .bind(token)
            .bind(is_link)
            .bind(lasts.as_secs_f64());
        open.execute(&self.pool).await.map(drop).step("opening a session")
    }

    /// False if the link is unknown, spent or too old.
    pub async fn exchange_link(&self, link: &str, secret: &str, lasts: Duration) -> Result<bool> {
        let exchange = sqlx::query(
            "UPDATE sessions SET sha256 = $2, is_link = false, expires_at = now() + make_interval(secs => $3)
             WHERE sha256 = $1 AND is_link AND expires_at > now()",
        );
        let exchange = exchange
            .bind(&Sha256::digest(link)[..])
            .bind(&Sha256::digest(secret)[..])
            .bind(lasts.as_secs_f64());
        Ok(exchange.execute(&self.pool).await.step("signing in")?.rows_affected() == 1)
    }

    pub async fn close_session(&self, secret: &str) -> Result<()> {
        let close =
            sqlx::query("DELETE FROM sessions WHERE sha256 = $1").bind(&Sha256::digest(secret)[..]);
        close.execute(&self.pool).await.map(drop).step("signing out")
    }
}
