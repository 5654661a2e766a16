//! The gateway's tokens. Only digests are stored. Secrets are random, so they need no salt.
//!
//! A person who signs in gets a token too. Nobody knows its secret, so only sessions can use it.

use std::time::Duration;

use berth_model::access::Caller;
use berth_model::pod::PodUid;
use berth_model::run::RunId;
use sha2::{Digest, Sha256};
use sqlx::PgConnection;

use crate::audit_log::{self, AuditEvent};
use crate::error::Step;
use crate::sql::column;
use crate::{Ledger, Result};

pub const ADMIN_TOKEN_NAME: &str = "admin";

/// The SHA-256 of a token's secret.
pub type TokenDigest = [u8; 32];

pub struct Token {
    pub caller: Caller,
    pub digest: TokenDigest,
    /// RFC 3339.
    pub created: String,
    pub expires: Option<String>,
    pub is_expired: bool,
    pub is_revoked: bool,
    /// The token comes from a backup, and may have been revoked since.
    pub is_suspended: bool,
    /// The database has just been restored, so the other fields cannot be trusted yet.
    pub is_unchecked: bool,
    /// Set if a job's credential stood for the token.
    pub run: Option<RunId>,
}

impl Token {
    pub fn is_active(&self) -> bool {
        !(self.is_expired || self.is_revoked || self.is_suspended)
    }
}

/// A token from a gateway's settings.
pub struct ConfiguredToken {
    pub holder: Caller,
    pub secret: berth_settings::Secret,
}

struct TokenRow {
    name: String,
    role: String,
    namespaces: Vec<String>,
    queues: Vec<String>,
    node: Option<String>,
    account: Option<String>,
    digest: TokenDigest,
    created: String,
    expires: Option<String>,
    is_expired: bool,
    is_revoked: bool,
    is_suspended: bool,
    is_unchecked: bool,
}

/// `sqlx::query_as!` for a [`TokenRow`], whose columns go between the two pieces of SQL.
macro_rules! query_tokens {
    ($before:literal, $after:literal $(, $argument:expr)* $(,)?) => {
        sqlx::query_as!(
            TokenRow,
            $before
                + r#" name, role, namespaces, queues, node, account, sha256 AS "digest: TokenDigest", is_suspended,
                      rfc3339(created_at) AS "created!", rfc3339(expires_at) AS expires,
                      (expires_at <= now()) IS TRUE AS "is_expired!", revoked_at IS NOT NULL AS "is_revoked!",
                      (SELECT table_oid <> c.tableoid FROM revocations_checked c) AS "is_unchecked!" "#
                + $after
            $(, $argument)*
        )
    };
}

impl TokenRow {
    fn parse(self) -> Result<Token> {
        let caller = Caller {
            name: self.name,
            role: serde_json::from_value(self.role.into())?,
            namespaces: self.namespaces,
            queues: self.queues,
            node: self.node,
            account: self.account,
        };
        Ok(Token {
            caller,
            digest: self.digest,
            created: self.created,
            expires: self.expires,
            is_expired: self.is_expired,
            is_revoked: self.is_revoked,
            is_suspended: self.is_suspended,
            is_unchecked: self.is_unchecked,
            run: None,
        })
    }
}

/// Stores each token, replacing any token of the same name.
pub async fn configure(connection: &mut PgConnection, tokens: &[ConfiguredToken]) -> Result<()> {
    for ConfiguredToken { holder, secret } in tokens {
        let stored = sqlx::query!(
            "INSERT INTO tokens (name, sha256, role, node, uid) VALUES ($1, $2, $3, $4, free_uid())
             ON CONFLICT (name) DO UPDATE
             SET (sha256, role, node, namespaces, queues, account, created_at, expires_at, revoked_at, is_suspended) =
                 ($2, $3, $4, '{}', '{}', NULL, now(), NULL, NULL, false)
             WHERE (tokens.sha256, tokens.node, tokens.is_suspended) IS DISTINCT FROM ($2, $4, false)",
            holder.name,
            &Sha256::digest(secret.expose())[..],
            holder.role.name(),
            holder.node,
        )
        .execute(&mut *connection)
        .await
        .step("storing a token from the settings")?;
        if stored.rows_affected() > 0 {
            let event = AuditEvent::new("created", "Token", "", &holder.name);
            audit_log::record(connection, "(settings)", &[event]).await?;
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
        let row =
            query_tokens!("SELECT", "FROM tokens WHERE sha256 = $1", &Sha256::digest(secret)[..])
                .fetch_optional(&self.pool)
                .await
                .step("checking a token")?;
        row.map(TokenRow::parse).transpose()
    }

    pub async fn token_of_session(&self, secret: &str) -> Result<Option<Token>> {
        let row = query_tokens!(
            "SELECT",
            "FROM tokens
             WHERE sha256 = (SELECT token FROM sessions s WHERE s.sha256 = $1 AND NOT is_link AND s.expires_at > now())",
            &Sha256::digest(secret)[..],
        )
        .fetch_optional(&self.pool)
        .await
        .step("checking a session")?;
        row.map(TokenRow::parse).transpose()
    }

    /// Makes `secret` stand for the run's submitter, for as long as the run has its allocation.
    pub async fn add_job_credential(&self, run: RunId, secret: &str) -> Result<()> {
        let added = sqlx::query!(
            "INSERT INTO job_credentials VALUES ($1, $2, $3) ON CONFLICT (pod) DO UPDATE SET attempt = $2, sha256 = $3",
            run.pod.0,
            run.attempt,
            &Sha256::digest(secret)[..],
        );
        added.execute(&self.pool).await.map(drop).step("making a job's credential")
    }

    pub async fn token_of_job(&self, secret: &str) -> Result<Option<Token>> {
        let run = sqlx::query!(
            r#"SELECT pod AS "pod!", j.attempt, p.submitted_by FROM job_credentials j JOIN claims USING (pod, attempt)
               JOIN pods p ON uid = pod WHERE sha256 = $1"#,
            &Sha256::digest(secret)[..],
        );
        let Some(run) = run.fetch_optional(&self.pool).await.step("checking a job's credential")?
        else {
            return Ok(None);
        };
        let row = query_tokens!("SELECT", "FROM tokens WHERE name = $1", run.submitted_by)
            .fetch_optional(&self.pool)
            .await
            .step("checking a job's token")?;
        let run = Some(RunId { pod: PodUid(run.pod), attempt: run.attempt });
        row.map(|row| Ok(Token { run, ..row.parse()? })).transpose()
    }

    pub async fn tokens(&self) -> Result<Vec<Token>> {
        let rows = query_tokens!("SELECT", "FROM tokens ORDER BY name")
            .fetch_all(&self.pool)
            .await
            .step("listing tokens")?;
        rows.into_iter().map(TokenRow::parse).collect()
    }

    /// `None` if the name belongs to a token that is neither revoked nor expired.
    pub async fn create_token(
        &self,
        actor: &str,
        holder: &Caller,
        secret: &str,
        lifetime: Option<Duration>,
    ) -> Result<Option<Token>> {
        let mut tx = self.pool.begin().await.step("beginning to store a token")?;
        let row = query_tokens!(
            "INSERT INTO tokens (name, sha256, role, namespaces, queues, node, account, expires_at, uid)
             VALUES ($1, $2, $3, $4, $5, $6, $7, now() + make_interval(secs => $8), free_uid())
             ON CONFLICT (name) DO UPDATE
             SET (sha256, role, namespaces, queues, node, account, expires_at, uid, created_at, revoked_at, is_suspended) =
                 ($2, $3, $4, $5, $6, $7, excluded.expires_at, coalesce(tokens.uid, excluded.uid), now(), NULL, false)
             WHERE tokens.revoked_at IS NOT NULL OR tokens.expires_at <= now() RETURNING",
            "",
            holder.name,
            &Sha256::digest(secret)[..],
            holder.role.name(),
            &holder.namespaces,
            &holder.queues,
            holder.node,
            holder.account,
            lifetime.map(|lifetime| lifetime.as_secs_f64()),
        )
        .fetch_optional(&mut *tx)
        .await
        .step("storing a token")?;
        let Some(row) = row else { return Ok(None) };
        let event = AuditEvent::new("created", "Token", "", &holder.name);
        audit_log::record(&mut tx, actor, &[event]).await?;
        tx.commit().await.step("committing a token")?;
        row.parse().map(Some)
    }

    /// Gives a person's token the rights of `holder`, for `lifetime` from now. `None` if the name
    /// belongs to another subject. A revoked or expired token gets a new digest, so that its old
    /// sessions stay invalid.
    pub async fn sign_in(
        &self,
        holder: &Caller,
        subject: &str,
        lifetime: Duration,
    ) -> Result<Option<Token>> {
        // A local caller signs in with each request, which must not cost a write.
        let recent = query_tokens!(
            "SELECT",
            "FROM tokens WHERE name = $1 AND subject = $2 AND expires_at > now() + make_interval(secs => $3::float8 * 0.99)",
            holder.name,
            subject,
            lifetime.as_secs_f64(),
        )
        .fetch_optional(&self.pool)
        .await
        .step("looking for a person")?;
        let recent = recent.map(TokenRow::parse).transpose()?;
        if let Some(token) = recent.filter(|token| token.is_active() && token.caller == *holder) {
            return Ok(Some(token));
        }
        let row = query_tokens!(
            "INSERT INTO tokens (name, subject, role, namespaces, queues, account, expires_at, sha256, uid)
             VALUES ($1, $2, $3, $4, $5, $6, now() + make_interval(secs => $7), sha256(uuid_send(gen_random_uuid())), free_uid())
             ON CONFLICT (name) DO UPDATE
             SET (subject, role, namespaces, queues, account, expires_at, revoked_at, is_suspended) =
                 ($2, $3, $4, $5, $6, excluded.expires_at, NULL, false),
                 sha256 = CASE WHEN tokens.revoked_at IS NULL AND tokens.expires_at > now() THEN tokens.sha256 ELSE excluded.sha256 END
             WHERE tokens.subject = $2 OR tokens.subject IS NULL RETURNING",
            "",
            holder.name,
            subject,
            holder.role.name(),
            &holder.namespaces,
            &holder.queues,
            holder.account,
            lifetime.as_secs_f64(),
        )
        .fetch_optional(&self.pool)
        .await
        .step("signing a person in")?;
        row.map(TokenRow::parse).transpose()
    }

    /// The queues that name any group, each with its groups.
    pub async fn queues_of_groups(&self) -> Result<Vec<(String, Vec<String>)>> {
        let rows = sqlx::query!(
            r#"SELECT name, ARRAY(SELECT jsonb_array_elements_text(lenient_jsonb(spec)->'groups')) AS "groups!" FROM objects
               WHERE kind = 'Queue' AND strpos(spec, '"groups":[') > 0 ORDER BY name"#,
        )
        .fetch_all(&self.pool)
        .await
        .step("finding groups' queues")?;
        Ok(rows.into_iter().map(|row| (row.name, row.groups)).collect())
    }

    /// `None` if there is no such token.
    pub async fn revoke_token(&self, actor: &str, name: &str) -> Result<Option<Token>> {
        let mut tx = self.pool.begin().await.step("beginning to revoke a token")?;
        let revoked = sqlx::query!(
            "WITH revoked AS (UPDATE tokens SET revoked_at = now() WHERE name = $1 AND revoked_at IS NULL RETURNING sha256)
             INSERT INTO revocations SELECT sha256 FROM revoked ON CONFLICT (sha256) DO UPDATE SET at = now()",
            name,
        )
        .execute(&mut *tx)
        .await
        .step("revoking a token")?;
        if revoked.rows_affected() > 0 {
            audit_log::record(&mut tx, actor, &[AuditEvent::new("revoked", "Token", "", name)])
                .await?;
        }
        let row = query_tokens!("SELECT", "FROM tokens WHERE name = $1", name)
            .fetch_optional(&mut *tx)
            .await
            .step("reading a token")?;
        tx.commit().await.step("committing a revocation")?;
        row.map(TokenRow::parse).transpose()
    }

    /// Lets another person sign in under a revoked token's name.
    pub async fn release_name(&self, name: &str) -> Result<()> {
        sqlx::query!(
            "UPDATE tokens SET subject = NULL WHERE name = $1 AND revoked_at IS NOT NULL",
            name
        )
        .execute(&self.pool)
        .await
        .step("releasing a name")?;
        Ok(())
    }

    /// Reactivates and returns the tokens that a restore suspended.
    pub async fn resume_tokens(&self, actor: &str) -> Result<Vec<Token>> {
        let mut tx = self.pool.begin().await.step("beginning to resume tokens")?;
        let rows = query_tokens!(
            "UPDATE tokens SET is_suspended = false WHERE is_suspended AND revoked_at IS NULL RETURNING",
            "",
        )
        .fetch_all(&mut *tx)
        .await
        .step("resuming tokens")?;
        let tokens = rows.into_iter().map(TokenRow::parse).collect::<Result<Vec<Token>>>()?;
        let events =
            column(&tokens, |token| AuditEvent::new("resumed", "Token", "", &token.caller.name));
        audit_log::record(&mut tx, actor, &events).await?;
        tx.commit().await.step("committing resumed tokens")?;
        Ok(tokens)
    }
}
