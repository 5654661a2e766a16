//! What must not be readable in Postgres: Secrets, submitters' variables, uploads and results.

pub mod attachments;
pub mod inputs;
mod key;
mod keyring;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use berth_model::inputs::{Data, Entries};
use berth_model::object::{Kind, Object, Spec};
pub use key::Sealed;
pub use keyring::Keyring;

use crate::Gateway;
use crate::error::ApiError;

/// Ties a sealed value to its Secret, so that it cannot be moved to another.
fn context(namespace: &str, name: &str) -> String {
    format!("Secret {namespace}/{name}")
}

impl Gateway {
    /// Must come before the object is staged, which is in Postgres too.
    pub async fn seal_if_secret(&self, object: &mut Object) -> Result<(), ApiError> {
        if let (Kind::Secret, Spec::Data(Data::Plain(entries))) = (object.key.kind, &object.spec) {
            let json = serde_json::to_vec(entries).map_err(berth_ledger::Error::from)?;
            let context = context(&object.key.namespace, &object.key.name);
            let sealed = self.keyring.sealing_key().await?.seal(&context, json);
            object.spec = Spec::Data(Data::Sealed(BASE64_STANDARD.encode(sealed.bytes)));
        }
        Ok(())
    }

    async fn entries_of(
        &self,
        namespace: &str,
        name: &str,
        data: Data,
    ) -> Result<Entries, ApiError> {
        match data {
            Data::Plain(entries) => Ok(entries),
            Data::Sealed(text) => {
                let sealed = BASE64_STANDARD.decode(text).unwrap_or_default();
                let json = self.keyring.open(&context(namespace, name), sealed).await?;
                Ok(serde_json::from_slice(&json).map_err(berth_ledger::Error::from)?)
            }
        }
    }
}
