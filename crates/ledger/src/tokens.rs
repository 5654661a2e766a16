//! The gateway's tokens. Only their digests are stored; they are random, so need no salt.
//!
//! A person who signs in has a row too. Nobody knows its secret, and only sessions stand for it.

use std::time::Duration;

use berth_model::access::Caller;
use sha2::{Digest, Sha256};
use sqlx::postgres::PgRow;
use sqlx::{PgConnection, Row};

use crate::changes::{self, Deed};
use crate::error::Step;
use crate::{Ledger, Result, TokenDigest};

pub const ADMIN_TOKEN_NAME: &str = "admin";

pub struct Token {
    pub caller: Caller,
    pub digest: TokenDigest,
    /// RFC 3339.
    pub created: String,
    pub expires: Option<String>,
    pub is_expired: bool,
    pub is_revoked: bool,
    /// It comes from a backup, and may have been revoked since.
    pub is_suspended: bool,
    /// The database has just been restored, so none of the above can be trusted yet.
    pub is_unchecked: bool,
}

impl Token {
    pub fn is_active(&self) -> bool {
        !(self.is_expired || self.is_revoked || self.is_suspended)
    }
}

/// One that a gateway's settings give.
pub struct ConfiguredToken {
    pub holder: Caller,
    pub secret: berth_settings::Secret,
}

/// What [`token`] reads.
macro_rules! columns {
    () => {
        concat!(
            "name, role, namespaces, queues, node, account, sha256, is_suspended, ",
            rfc3339!("created_at"),
            " AS created, ",
            rfc3339!("expires_at"),
            " AS expires, (expires_at <= now()) IS TRUE AS is_expired, revoked_at IS NOT NULL AS is_revoked,
             (SELECT table_oid <> c.tableoid FROM revocations_checked c) AS is_unchecked"
        )
    };
}

fn token(row: &PgRow) -> Result<Token> {
    let caller = Caller {
        name: row.get("name"),
        role: serde_json::from_value(row.get::<&str, _>("role").into())?,
        namespaces: row.get("namespaces"),
        queues: row.get("queues"),
        node: row.get("node"),
        account: row.get("account"),
    };
    Ok(Token {
        caller,
        digest: row.get("sha256"),
        created: row.get("created"),
        expires: row.get("expires"),
        is_expired: row.get("is_expired"),
        is_revoked: row.get("is_revoked"),
        is_suspended: row.get("is_suspended"),
        is_unchecked: row.get("is_unchecked"),
    })
}

/// Each takes the place of the token that had its name.
pub async fn configure(connection: &mut PgConnection, tokens: &[ConfiguredToken]) -> Result<()> {
    for ConfiguredToken { holder, secret } in tokens {
        let stored = sqlx::query(
            "INSERT INTO tokens (name, sha256, role, node, uid) VALUES ($1, $2, $3, $4, free_uid())
             ON CONFLICT (name) DO UPDATE
             SET (sha256, role, node, namespaces, queues, account, created_at, expires_at, revoked_at, is_suspended) =
                 ($2, $3, $4, '{}', '{}', NULL, now(), NULL, NULL, false)
             WHERE (tokens.sha256, tokens.node, tokens.is_suspended) IS DISTINCT FROM ($2, $4, false)",
        )
        .bind(&holder.name)
        .bind(&Sha256::digest(secret.expose())[..])
        .bind(holder.role.name())
        .bind(&holder.node)
        .execute(&mut *connection)
        .await
        .step("storing a token from the settings")?;
        if stored.rows_affected() > 0 {
            let deed = Deed::new("created", "Token", "", &holder.name);
            changes::record(connection, "(settings)", &[deed]).await?;
        }
    }
    Ok(())
}

impl Ledger {
    pub async fn configure_tokens(&self, tokens: &[ConfiguredToken]) -> Result<()> {
        let mut tx = self.pool.begin().await.step("beginning to store a token")?;
        configure(&mut tx, tokens).await?;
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
            "INSERT INTO tokens (name, sha256, role, namespaces, queues, node, account, expires_at, uid)
             VALUES ($1, $2, $3, $4, $5, $6, $7, now() + make_interval(secs => $8), free_uid())
             ON CONFLICT (name) DO UPDATE
             SET (sha256, role, namespaces, queues, node, account, expires_at, uid, created_at, revoked_at, is_suspended) =
                 ($2, $3, $4, $5, $6, $7, excluded.expires_at, coalesce(tokens.uid, excluded.uid), now(), NULL, false)
             WHERE tokens.revoked_at IS NOT NULL OR tokens.expires_at <= now() RETURNING ",
            columns!()
        ))
        .bind(&holder.name)
        .bind(&Sha256::digest(secret)[..])
        .bind(holder.role.name())
        .bind(&holder.namespaces)
        .bind(&holder.queues)
        .bind(&holder.node)
        .bind(&holder.account)
        .bind(lifetime.map(|lifetime| lifetime.as_secs_f64()))
        .fetch_optional(&mut *tx)
        .await;
        let Some(row) = row.step("storing a token")? else { return Ok(None) };
        changes::record(&mut tx, actor, &[Deed::new("created", "Token", "", &holder.name)]).await?;
        tx.commit().await.step("committing a token")?;
        token(&row).map(Some)
    }

    /// Gives a person's token the rights of `holder`, for `lifetime` from now. `None` if the name is
    /// another `subject`'s. A token that had ended gets a new digest, so that its sessions stay ended.
    pub async fn sign_in(
        &self,
        holder: &Caller,
        subject: &str,
        lifetime: Duration,
    ) -> Result<Option<Token>> {
        // A local caller signs in with each call, and that must not cost a write.
        let fresh = sqlx::query(concat!(
            "SELECT ",
            columns!(),
            " FROM tokens WHERE name = $1 AND subject = $2 AND expires_at > now() + make_interval(secs => $3 * 0.99)"
        ));
        let fresh = fresh.bind(&holder.name).bind(subject).bind(lifetime.as_secs_f64());
        let fresh = fresh.fetch_optional(&self.pool).await.step("looking for a person")?;
        let fresh = fresh.as_ref().map(token).transpose()?;
        if let Some(token) = fresh.filter(|token| token.is_active() && token.caller == *holder) {
            return Ok(Some(token));
        }
        let row = sqlx::query(concat!(
            "INSERT INTO tokens (name, subject, role, namespaces, queues, account, expires_at, sha256, uid)
             VALUES ($1, $2, $3, $4, $5, $6, now() + make_interval(secs => $7), sha256(uuid_send(gen_random_uuid())), free_uid())
             ON CONFLICT (name) DO UPDATE
             SET (subject, role, namespaces, queues, account, expires_at, revoked_at, is_suspended) =
                 ($2, $3, $4, $5, $6, excluded.expires_at, NULL, false),
                 sha256 = CASE WHEN tokens.revoked_at IS NULL AND tokens.expires_at > now() THEN tokens.sha256 ELSE excluded.sha256 END
             WHERE tokens.subject = $2 OR tokens.subject IS NULL RETURNING ",
            columns!()
        ))
        .bind(&holder.name)
        .bind(subject)
        .bind(holder.role.name())
        .bind(&holder.namespaces)
        .bind(&holder.queues)
        .bind(&holder.account)
        .bind(lifetime.as_secs_f64())
        .fetch_optional(&self.pool)
        .await;
        row.step("signing a person in")?.as_ref().map(token).transpose()
    }

    /// The queues that name any group, each with its groups.
    pub async fn queues_of_groups(&self) -> Result<Vec<(String, Vec<String>)>> {
        let rows = sqlx::query_as(
            r#"SELECT name, ARRAY(SELECT jsonb_array_elements_text(lenient_jsonb(spec)->'groups')) FROM objects
               WHERE kind = 'Queue' AND strpos(spec, '"groups":[') > 0 ORDER BY name"#,
        );
        rows.fetch_all(&self.pool).await.step("finding groups' queues")
    }

    /// `None` if there is no such token.
    pub async fn revoke_token(&self, actor: &str, name: &str) -> Result<Option<Token>> {
        let mut tx = self.pool.begin().await.step("beginning to revoke a token")?;
        let revoke = sqlx::query(
            "WITH revoked AS (UPDATE tokens SET revoked_at = now() WHERE name = $1 AND revoked_at IS NULL RETURNING sha256)
             INSERT INTO revocations SELECT sha256 FROM revoked ON CONFLICT (sha256) DO UPDATE SET at = now()",
        );
        if revoke.bind(name).execute(&mut *tx).await.step("revoking a token")?.rows_affected() > 0 {
            changes::record(&mut tx, actor, &[Deed::new("revoked", "Token", "", name)]).await?;
        }
        let row = sqlx::query(concat!("SELECT ", columns!(), " FROM tokens WHERE name = $1"));
        let row = row.bind(name).fetch_optional(&mut *tx).await.step("reading a token")?;
        tx.commit().await.step("committing a revocation")?;
        row.as_ref().map(token).transpose()
    }

    /// Lets another person sign in under a revoked token's name.
    pub async fn release_name(&self, name: &str) -> Result<()> {
        let release = sqlx::query(
            "UPDATE tokens SET subject = NULL WHERE name = $1 AND revoked_at IS NOT NULL",
        );
        release.bind(name).execute(&self.pool).await.map(drop).step("releasing a name")
    }

    /// Lets the tokens that a restore suspended work again, and gives them.
    pub async fn resume_tokens(&self, actor: &str) -> Result<Vec<Token>> {
        let mut tx = self.pool.begin().await.step("beginning to resume tokens")?;
        let rows = sqlx::query(concat!(
            "UPDATE tokens SET is_suspended = false WHERE is_suspended AND revoked_at IS NULL RETURNING ",
            columns!()
        ));
        let rows = rows.fetch_all(&mut *tx).await.step("resuming tokens")?;
        let tokens = rows.iter().map(token).collect::<Result<Vec<Token>>>()?;
        let deed = |token: &Token| Deed::new("resumed", "Token", "", &token.caller.name);
        changes::record(&mut tx, actor, &tokens.iter().map(deed).collect::<Vec<_>>()).await?;
        tx.commit().await.step("committing resumed tokens").map(|()| tokens)
    }
}
