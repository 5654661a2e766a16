//! The gateway's tokens. Only their digests are stored; they are random, so need no salt.

use std::time::Duration;

use berth_model::{Caller, TokenRole};
use sha2::{Digest, Sha256};
use sqlx::Row;
use sqlx::postgres::PgRow;

use crate::changes::{self, Deed};
use crate::error::Step;
use crate::{Ledger, Result};

/// The tokens that the gateway's settings give.
pub const ADMIN_TOKEN_NAME: &str = "admin";
const AGENTS_TOKEN_NAME: &str = "all-agents";

pub struct Token {
    pub caller: Caller,
    /// RFC 3339.
    pub created: String,
    pub expires: Option<String>,
    pub is_expired: bool,
    pub is_revoked: bool,
}

/// What [`token`] reads.
macro_rules! columns {
    () => {
        concat!(
            "name, role, namespaces, queues, node, ",
            rfc3339!("created_at"),
            ", ",
            rfc3339!("expires_at"),
            ", (expires_at <= now()) IS TRUE, revoked_at IS NOT NULL"
        )
    };
}

fn token(row: &PgRow) -> Result<Token> {
    let role = serde_json::from_value(row.get::<&str, _>(1).into())?;
    let caller = Caller {
        name: row.get(0),
        role,
        namespaces: row.get(2),
        queues: row.get(3),
        node: row.get(4),
    };
    Ok(Token {
        caller,
        created: row.get(5),
        expires: row.get(6),
        is_expired: row.get(7),
        is_revoked: row.get(8),
    })
}

impl Ledger {
    /// Makes `secret` the token named admin, in place of the one that was set before.
    pub async fn set_admin_token(&self, secret: &str) -> Result<()> {
        self.set_token(ADMIN_TOKEN_NAME, TokenRole::Administrator, secret).await
    }

    /// The same, for the token that may speak for any node.
    pub async fn set_agents_token(&self, secret: &str) -> Result<()> {
        self.set_token(AGENTS_TOKEN_NAME, TokenRole::Node, secret).await
    }

    async fn set_token(&self, name: &str, role: TokenRole, secret: &str) -> Result<()> {
        let mut tx = self.pool.begin().await.step("beginning to store a token")?;
        let upsert = sqlx::query(
            "INSERT INTO tokens (name, sha256, role) VALUES ($1, $2, $3)
             ON CONFLICT (name) DO UPDATE
             SET (sha256, role, namespaces, queues, node, created_at, expires_at, revoked_at) = ($2, $3, '{}', '{}', NULL, now(), NULL, NULL)
             WHERE tokens.sha256 <> excluded.sha256",
        );
        let upsert = upsert.bind(name).bind(Sha256::digest(secret).to_vec()).bind(role.name());
        if upsert.execute(&mut *tx).await.step("storing a token from the settings")?.rows_affected()
            > 0
        {
            changes::record(&mut tx, "(settings)", &[Deed::new("created", "Token", "", name)])
                .await?;
        }
        tx.commit().await.step("committing a token")
    }

    pub async fn find_token(&self, secret: &str) -> Result<Option<Token>> {
        let find = sqlx::query(concat!("SELECT ", columns!(), " FROM tokens WHERE sha256 = $1"));
        let row = find.bind(&Sha256::digest(secret)[..]).fetch_optional(&self.pool).await;
        row.step("checking a token")?.as_ref().map(token).transpose()
    }

    pub async fn token_of_session(&self, secret: &str) -> Result<Option<Token>> {
        let find = sqlx::query(concat!(
            "SELECT ",
            columns!(),
            " FROM tokens WHERE sha256 = (SELECT token FROM sessions s WHERE s.sha256 = $1 AND NOT is_link AND s.expires_at > now())"
        ));
        let row = find.bind(&Sha256::digest(secret)[..]).fetch_optional(&self.pool).await;
        row.step("checking a session")?.as_ref().map(token).transpose()
    }

    pub async fn tokens(&self) -> Result<Vec<Token>> {
        let rows = sqlx::query(concat!("SELECT ", columns!(), " FROM tokens ORDER BY name"));
        rows.fetch_all(&self.pool).await.step("listing tokens")?.iter().map(token).collect()
    }

    /// `None` if a token that still works has the name.
    pub async fn create_token(
        &self,
        actor: &str,
        holder: &Caller,
        secret: &str,
        lifetime: Option<Duration>,
    ) -> Result<Option<Token>> {
        let mut tx = self.pool.begin().await.step("beginning to store a token")?;
        let row = sqlx::query(concat!(
            "INSERT INTO tokens (name, sha256, role, namespaces, queues, node, expires_at)
             VALUES ($1, $2, $3, $4, $5, $6, now() + make_interval(secs => $7))
             ON CONFLICT (name) DO UPDATE
             SET (sha256, role, namespaces, queues, node, expires_at, created_at, revoked_at) =
                 (excluded.sha256, excluded.role, excluded.namespaces, excluded.queues, excluded.node, excluded.expires_at, now(), NULL)
             WHERE tokens.revoked_at IS NOT NULL OR tokens.expires_at <= now() RETURNING ",
            columns!()
        ))
        .bind(&holder.name)
        .bind(&Sha256::digest(secret)[..])
        .bind(holder.role.name())
        .bind(&holder.namespaces)
        .bind(&holder.queues)
        .bind(&holder.node)
        .bind(lifetime.map(|lifetime| lifetime.as_secs_f64()))
        .fetch_optional(&mut *tx)
        .await;
        let Some(row) = row.step("storing a token")? else { return Ok(None) };
        changes::record(&mut tx, actor, &[Deed::new("created", "Token", "", &holder.name)]).await?;
        tx.commit().await.step("committing a token")?;
        token(&row).map(Some)
    }

    /// `None` if there is no such token.
    pub async fn revoke_token(&self, actor: &str, name: &str) -> Result<Option<Token>> {
        let mut tx = self.pool.begin().await.step("beginning to revoke a token")?;
        let revoke = sqlx::query(
            "UPDATE tokens SET revoked_at = now() WHERE name = $1 AND revoked_at IS NULL",
        );
        if revoke.bind(name).execute(&mut *tx).await.step("revoking a token")?.rows_affected() > 0 {
            changes::record(&mut tx, actor, &[Deed::new("revoked", "Token", "", name)]).await?;
        }
        let row = sqlx::query(concat!("SELECT ", columns!(), " FROM tokens WHERE name = $1"));
        let row = row.bind(name).fetch_optional(&mut *tx).await.step("reading a token")?;
        tx.commit().await.step("committing a revocation")?;
        row.as_ref().map(token).transpose()
    }
}
