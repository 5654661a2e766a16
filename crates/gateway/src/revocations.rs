//! Remembers which tokens are revoked outside Postgres too, so that a restore cannot revive one.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::{Duration, UNIX_EPOCH};

use berth_ledger::{ADMIN_TOKEN_NAME, ConfiguredToken, Ledger, RevocationState, TokenDigest};
use berth_model::access::{Caller, TokenRole};
use berth_runtime::{describe, files};
use berth_settings::GatewaySettings;
use tokio::sync::Mutex;
use uuid::Uuid;

pub const AGENTS_TOKEN_NAME: &str = "all-agents";
const LOCAL_NODE_TOKEN_NAME: &str = "local-node";
const SYNC_INTERVAL: Duration = Duration::from_secs(1);
const WRITTEN_WITHIN_SECONDS: u64 = 2;

pub struct Revocations {
    /// Without a directory, revocations are remembered only while this gateway runs.
    dir: Option<PathBuf>,
    pub configured: Vec<ConfiguredToken>,
    last_seen: Mutex<Option<(RevocationState, Vec<TokenDigest>)>>,
}

fn configured_tokens(settings: &GatewaySettings) -> Vec<ConfiguredToken> {
    let of_node = |name, node| Caller { node, ..Caller::new(name, TokenRole::Node) };
    let (local_node, local_secret) =
        settings.local_node.clone().map(|node| (node.name, node.token)).unzip();
    let tokens = [
        (Caller::administrator(ADMIN_TOKEN_NAME), settings.admin_token.clone()),
        (of_node(AGENTS_TOKEN_NAME, None), settings.agents_token.clone()),
        (of_node(LOCAL_NODE_TOKEN_NAME, local_node), local_secret),
    ];
    let given = tokens.into_iter();
    given.filter_map(|(holder, secret)| Some(ConfiguredToken { holder, secret: secret? })).collect()
}

impl Revocations {
    pub fn new(settings: &GatewaySettings) -> Self {
        Self {
            dir: settings.dir.clone(),
            configured: configured_tokens(settings),
            last_seen: Mutex::default(),
        }
    }

    /// The file has the Unix time at which it was written, and then one digest a line.
    fn file_of(&self, ledger_id: Uuid) -> Option<PathBuf> {
        Some(self.dir.as_ref()?.join(format!("revoked-{ledger_id}")))
    }

    /// `None` if the file is missing, is damaged, or was itself restored from a backup. No copy can
    /// keep a file's ctime, so a restored file's differs from the time written in it.
    fn read(&self, ledger_id: Uuid) -> Option<Vec<TokenDigest>> {
        let file = self.file_of(ledger_id)?;
        let text = std::fs::read_to_string(&file).ok()?;
        let mut lines = text.lines();
        let written: u64 = lines.next()?.parse().ok()?;
        if written.abs_diff(file.metadata().ok()?.ctime().try_into().ok()?) > WRITTEN_WITHIN_SECONDS
        {
            return None;
        }
        lines.map(|line| hex::decode(line).ok()?.try_into().ok()).collect()
    }

    fn write(&self, ledger_id: Uuid, digests: &[TokenDigest]) -> std::io::Result<()> {
        let Some(file) = self.file_of(ledger_id) else { return Ok(()) };
        let mut text = format!("{}\n", UNIX_EPOCH.elapsed().unwrap_or_default().as_secs());
        text.extend(digests.iter().map(|digest| hex::encode(digest) + "\n"));
        files::replace(&file, text.as_bytes(), true)
    }

    /// Brings the ledger and this gateway's memory to the union of both.
    pub async fn sync(&self, ledger: &Ledger) -> berth_ledger::Result<()> {
        let state = ledger.revocation_state().await?;
        let mut last_seen = self.last_seen.lock().await;
        let remembered = match &*last_seen {
            Some((seen, _)) if *seen == state && !state.is_restored => return Ok(()),
            Some((seen, digests)) if seen.ledger == state.ledger => Some(digests.clone()),
            _ => self.read(state.ledger),
        };
        let all = ledger.merge_revocations(remembered.as_deref(), &self.configured).await?;
        if let Err(error) = self.write(state.ledger, &all) {
            tracing::warn!("gateway_dir: writing down the revoked tokens: {error}");
        }
        *last_seen = Some((state, all));
        Ok(())
    }

    /// Learns of the tokens that other gateways revoke.
    pub async fn follow(&self, ledger: &Ledger) {
        loop {
            tokio::time::sleep(SYNC_INTERVAL).await;
            if let Err(error) = self.sync(ledger).await {
                tracing::debug!("{}", describe(&error));
            }
        }
    }
}
