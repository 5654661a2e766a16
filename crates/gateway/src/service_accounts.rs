//! Authenticates agents on Kubernetes. Each agent sends its pod's token, which names the pod's
//! node.

use std::time::{Duration, Instant};

use anyhow::Context;
use berth_kube::resources::TOKEN_REVIEW;
use berth_kube::{Api, Call};
use berth_ledger::{Token, TokenDigest};
use berth_model::access::{Caller, TokenRole};
use berth_model::{HashMap, names};
use berth_settings::Settings;
use parking_lot::Mutex;
use serde_json::json;
use sha2::{Digest, Sha256};

use crate::error::ApiError;

const NODE_NAME: &str = "authentication.kubernetes.io/node-name";
/// A pod's token works for this long after the pod has gone.
const REVIEW_LASTS: Duration = Duration::from_secs(60);

pub struct ServiceAccounts {
    api: Api,
    /// The user name that Kubernetes gives the agents' service account.
    user: String,
    /// The node of each token, and when Kubernetes confirmed it.
    reviewed: Mutex<HashMap<TokenDigest, (String, Instant)>>,
}

impl ServiceAccounts {
    pub async fn connect(settings: &Settings) -> anyhow::Result<Option<Self>> {
        let Some(account) = &settings.gateway.agents_service_account else { return Ok(None) };
        let (namespace, name) = account
            .split_once('/')
            .context("agents_service_account: write it as NAMESPACE/NAME")?;
        Ok(Some(Self {
            api: Api::connect(settings.kubernetes.kubeconfig.as_deref()).await?,
            user: format!("system:serviceaccount:{namespace}:{name}"),
            reviewed: Mutex::default(),
        }))
    }

    /// Whether `secret` has the form of a JSON Web Token. No other secret is sent to Kubernetes.
    pub fn may_have_issued(&self, secret: &str) -> bool {
        secret.starts_with("eyJ") && secret.matches('.').count() == 2
    }

    pub async fn review(&self, secret: &str) -> Result<Option<Token>, ApiError> {
        let digest: TokenDigest = Sha256::digest(secret).into();
        let known = self.reviewed.lock().get(&digest).cloned();
        let node = match known.filter(|(_, at)| at.elapsed() < REVIEW_LASTS) {
            Some((node, _)) => node,
            None => {
                let Some(node) = self.ask_for_node(secret).await? else { return Ok(None) };
                let mut reviewed = self.reviewed.lock();
                reviewed.retain(|_, (_, at)| at.elapsed() < REVIEW_LASTS);
                reviewed.insert(digest, (node.clone(), Instant::now()));
                node
            }
        };
        let name = format!("agent:{node}");
        Ok(Some(Token {
            run: None,
            caller: Caller { node: Some(node), ..Caller::new(&name, TokenRole::Node) },
            digest,
            created: String::new(),
            expires: None,
            is_expired: false,
            is_revoked: false,
            is_suspended: false,
            is_unchecked: false,
        }))
    }

    async fn ask_for_node(&self, secret: &str) -> Result<Option<String>, ApiError> {
        let review = json!({
            "apiVersion": TOKEN_REVIEW.api_version,
            "kind": TOKEN_REVIEW.kind,
            "spec": {"token": secret, "audiences": [names::TOKEN_AUDIENCE]},
        });
        let answer = self.api.send_once(&Call::create(TOKEN_REVIEW.path("", ""), review)).await;
        let answer = answer.map_err(|error| {
            ApiError::unavailable(format!("asking Kubernetes whose token this is: {error}"))
        })?;
        let status = &answer["status"];
        let is_agent = status["authenticated"] == true && status["user"]["username"] == *self.user;
        let node = status["user"]["extra"][NODE_NAME][0].as_str();
        Ok(node.filter(|_| is_agent).map(str::to_owned))
    }
}
