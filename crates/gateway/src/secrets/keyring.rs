//! The keys that this gateway has, and how gateways come to share them.
//!
//! Postgres lists the keys' ids. A gateway that lacks one asks the others, and keeps it in its folder.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use axum::http::StatusCode;
use berth_bus::{Bus, Failure, pb};
use berth_ledger::Ledger;
use berth_runtime::files;
use berth_settings::GatewaySettings;
use parking_lot::Mutex;
use ring::agreement::{EphemeralPrivateKey, UnparsedPublicKey, X25519, agree_ephemeral};
use ring::rand::SystemRandom;
use tokio::sync::OnceCell;

use super::key::{Key, KeyId};
use crate::error::ApiError;

/// One key on each line, in hexadecimal.
const FILE: &str = "secrets.key";
const SYNC_EVERY: Duration = Duration::from_secs(30);
/// Any one gateway answers a request, perhaps the one that asks.
const REQUESTS_MAX: usize = 32;
const REPLY_TIMEOUT: Duration = Duration::from_secs(2);
const HANDOVER_CONTEXT: &str = "a key for another gateway";

pub struct Keyring {
    ledger: Ledger,
    bus: Bus,
    file: Option<PathBuf>,
    /// From the setting `secrets_key`. It is not copied to the file.
    configured: Option<Key>,
    /// For a gateway that has neither that setting nor a folder.
    of_admin_token: Option<Key>,
    /// The keys of the file.
    kept: Mutex<BTreeMap<KeyId, Key>>,
    sealing: OnceCell<Key>,
}

/// Half of a key exchange: a private key for one use, and its public key.
fn new_key_pair() -> Option<(EphemeralPrivateKey, Vec<u8>)> {
    let private = EphemeralPrivateKey::generate(&X25519, &SystemRandom::new()).ok()?;
    let public = private.compute_public_key().ok()?.as_ref().to_vec();
    Some((private, public))
}

fn agreed_key(private: EphemeralPrivateKey, other: &[u8]) -> Option<Key> {
    agree_ephemeral(private, &UnparsedPublicKey::new(&X25519, other), Key::derived_from).ok()
}

fn read_keys(file: &std::path::Path) -> anyhow::Result<BTreeMap<KeyId, Key>> {
    let mut keys = BTreeMap::new();
    for line in std::fs::read_to_string(file)?.split_whitespace() {
        let key = Key(hex::FromHex::from_hex(line)
            .ok()
            .context("a line is not 64 hexadecimal digits")?);
        keys.insert(key.id(), key);
    }
    Ok(keys)
}

impl Keyring {
    pub fn new(
        ledger: &Ledger,
        bus: &Bus,
        settings: &GatewaySettings,
    ) -> anyhow::Result<Arc<Self>> {
        let file = settings.dir.as_ref().map(|dir| dir.join(FILE));
        let kept = match file.as_ref().filter(|file| file.exists()) {
            Some(file) => read_keys(file).with_context(|| format!("reading {}", file.display()))?,
            None => BTreeMap::new(),
        };
        let derive =
            |secret: &berth_settings::Secret| Key::derived_from(secret.expose().as_bytes());
        Ok(Arc::new(Self {
            ledger: ledger.clone(),
            bus: bus.clone(),
            file,
            configured: settings.secrets_key.as_ref().map(derive),
            of_admin_token: settings.admin_token.as_ref().map(derive),
            kept: kept.into(),
            sealing: OnceCell::new(),
        }))
    }

    fn local(&self, id: &[u8]) -> Option<Key> {
        let kept = self.kept.lock().get(id).copied();
        kept.or_else(|| {
            self.configured.into_iter().chain(self.of_admin_token).find(|key| key.id() == id)
        })
    }

    /// The file is written before the key is used, so that nothing is sealed with a key that a crash would lose.
    fn keep(&self, key: Key) -> Result<(), ApiError> {
        let mut kept = self.kept.lock();
        if kept.contains_key(&key.id())
            || self.configured.is_some_and(|other| other.id() == key.id())
        {
            return Ok(());
        }
        if let Some(file) = &self.file {
            let lines: String =
                kept.values().chain([&key]).map(|key| hex::encode(key.0) + "\n").collect();
            let failed =
                |error| ApiError::unavailable(format!("gateway_dir: writing {FILE}: {error}"));
            files::replace(file, lines.as_bytes(), true).map_err(failed)?;
        }
        kept.insert(key.id(), key);
        Ok(())
    }

    async fn ask_others(&self, id: &[u8]) -> Result<Option<Key>, ApiError> {
        for _ in 0..REQUESTS_MAX {
            let Some((private, public_key)) = new_key_pair() else { continue };
            let reply = self
                .bus
                .call(&pb::GetSecretsKey { id: id.to_vec(), public_key }, REPLY_TIMEOUT)
                .await?;
            let opened = agreed_key(private, &reply.public_key)
                .and_then(|agreed| agreed.open(HANDOVER_CONTEXT, reply.sealed));
            if let Some(key) =
                opened.and_then(|bytes| bytes.try_into().ok()).map(Key).filter(|key| key.id() == id)
            {
                return Ok(Some(key));
            }
        }
        Ok(None)
    }

    pub async fn answer(
        self: Arc<Self>,
        request: pb::GetSecretsKey,
    ) -> Result<pb::SecretsKey, Failure> {
        let reply = || {
            let key = self.local(&request.id)?;
            let (private, public_key) = new_key_pair()?;
            let sealed =
                agreed_key(private, &request.public_key)?.seal(HANDOVER_CONTEXT, key.0.to_vec());
            Some(pb::SecretsKey { public_key, sealed: sealed.bytes })
        };
        Ok(reply().unwrap_or_default())
    }

    async fn find(&self, id: &[u8]) -> Result<Option<Key>, ApiError> {
        let found = match self.local(id) {
            Some(key) => Some(key),
            None => self.ask_others(id).await?,
        };
        found.map(|key| self.keep(key).map(|()| key)).transpose()
    }

    /// The configured key, or else the oldest that any gateway has, or else a new one.
    pub async fn sealing_key(&self) -> Result<&Key, ApiError> {
        let choose = || async {
            let key = match (self.configured, self.oldest_key().await?) {
                (Some(key), _) | (None, Some(key)) => key,
                (None, None) if self.file.is_some() => Key(rand::random()),
                (None, None) => self.of_admin_token.ok_or_else(|| {
                    let message = "this gateway has no key to encrypt with: give it secrets_key or gateway_dir (`berth run --export none` needs neither)";
                    ApiError::new(StatusCode::UNPROCESSABLE_ENTITY, message)
                })?,
            };
            self.keep(key)?;
            self.ledger.add_secret_key_id(&key.id()).await?;
            Ok(key)
        };
        self.sealing.get_or_try_init(choose).await
    }

    async fn oldest_key(&self) -> Result<Option<Key>, ApiError> {
        for id in self.ledger.secret_key_ids().await? {
            if let Some(key) = self.find(&id).await? {
                return Ok(Some(key));
            }
        }
        Ok(self.kept.lock().values().next().copied())
    }

    pub async fn open(&self, context: &str, sealed: Vec<u8>) -> Result<Vec<u8>, ApiError> {
        let key = self.find(&Key::id_in(&sealed).unwrap_or_default()).await?;
        key.and_then(|key| key.open(context, sealed)).ok_or_else(|| {
            let message = format!("{context} was encrypted with a key that no gateway has; restore the key, or store it again");
            ApiError::new(StatusCode::UNPROCESSABLE_ENTITY, message)
        })
    }

    /// Makes a key at the start, so that any later backup of the folder has it, and then collects the
    /// other gateways' keys while those gateways are up.
    pub async fn sync_forever(&self) {
        loop {
            let _ = self.sealing_key().await;
            for id in self.ledger.secret_key_ids().await.unwrap_or_default() {
                let _ = self.find(&id).await;
            }
            tokio::time::sleep(SYNC_EVERY).await;
        }
    }
}
