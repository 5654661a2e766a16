//! The values of Secrets and ConfigMaps, and which keys have been used to encrypt.

use berth_model::inputs::Data;
use berth_model::object::Kind;

use crate::error::Step;
use crate::json::from_json;
use crate::{Ledger, Result};

pub struct StoredData {
    pub name: String,
    pub data: Data,
}

impl Ledger {
    /// Those of `names` that exist.
    pub async fn data_objects(
        &self,
        kind: Kind,
        namespace: &str,
        names: &[&str],
    ) -> Result<Vec<StoredData>> {
        if names.is_empty() {
            return Ok(Vec::new());
        }
        let rows = sqlx::query!(
            "SELECT name, spec FROM objects WHERE kind = $1 AND namespace = $2 AND name = ANY ($3)",
            kind.name(),
            namespace,
            names as &[&str],
        );
        let rows = rows.fetch_all(&self.pool).await.step("reading Secrets or ConfigMaps")?;
        rows.into_iter()
            .map(|row| Ok(StoredData { name: row.name, data: from_json(&row.spec)? }))
            .collect()
    }

    /// Oldest first.
    pub async fn secret_key_ids(&self) -> Result<Vec<Vec<u8>>> {
        let ids = sqlx::query_scalar!("SELECT id FROM secret_keys ORDER BY created_at, id");
        ids.fetch_all(&self.pool).await.step("listing the keys of secrets")
    }

    pub async fn add_secret_key_id(&self, id: &[u8]) -> Result<()> {
        let insert =
            sqlx::query!("INSERT INTO secret_keys (id) VALUES ($1) ON CONFLICT DO NOTHING", id);
        insert.execute(&self.pool).await.map(drop).step("recording a key of secrets")
    }
}
