//! Limits how many requests each caller may make in a second.

use std::net::IpAddr;
use std::num::NonZeroU32;

use berth_model::HashMap;
use berth_model::access::Caller;
use governor::{DefaultKeyedRateLimiter, Quota, RateLimiter};
use parking_lot::Mutex;

use crate::error::ApiError;

pub const AGENT_ROUTES: &str = "/v1/agents/";
/// Past this many senders, those that have gone quiet are forgotten.
const SENDERS_KEPT: usize = 10_000;
/// More than the largest cluster has nodes. Past this many, a sixteenth of the tokens are
/// forgotten.
const TOKENS_KEPT: usize = 500_000;

pub type Fingerprint = [u8; 32];

#[derive(Clone, PartialEq, Eq, Hash)]
enum Sender {
    Token(Fingerprint),
    /// One node's output. Any number of agents may share an administrator's token.
    Agent(Fingerprint, String),
    /// Tokens that have not worked yet share their address's allowance.
    Address(IpAddr),
}

/// The nodes that a token may act as.
enum NodeScope {
    NoNode,
    Node(String),
    AnyNode,
}

/// Checked before Postgres is, so that no flood of requests, valid or not, gets that far.
pub struct RateLimits {
    per_second: NonZeroU32,
    limiter: DefaultKeyedRateLimiter<Sender>,
    known: Mutex<HashMap<Fingerprint, NodeScope>>,
}

impl RateLimits {
    pub fn new(per_second: NonZeroU32) -> Self {
        Self {
            per_second,
            limiter: RateLimiter::keyed(Quota::per_second(per_second)),
            known: Mutex::default(),
        }
    }

    /// Records a valid token. A token that was forgotten shares its address's allowance for one
    /// request.
    pub fn remember(&self, token: Fingerprint, caller: &Caller) {
        let scope = match caller.node.clone() {
            _ if caller.may_act_as_any_node() => NodeScope::AnyNode,
            Some(node) => NodeScope::Node(node),
            None => NodeScope::NoNode,
        };
        let mut known = self.known.lock();
        if known.len() >= TOKENS_KEPT {
            known.retain(|other, _| !(other[0] ^ token[0]).is_multiple_of(16));
        }
        known.insert(token, scope);
    }

    /// A token that has been revoked is exempt from no limit.
    pub fn distrust(&self, token: Fingerprint) {
        self.known.lock().entry(token).and_modify(|known| *known = NodeScope::NoNode);
    }

    pub fn admit(&self, token: Fingerprint, address: IpAddr, path: &str) -> Result<(), ApiError> {
        if self.limiter.len() > SENDERS_KEPT {
            self.limiter.retain_recent();
        }
        let agent_route = path.strip_prefix(AGENT_ROUTES).and_then(|rest| rest.split_once('/'));
        let covers = |scope: &NodeScope, node: &str| match scope {
            NodeScope::NoNode => false,
            NodeScope::Node(allowed) => allowed == node,
            NodeScope::AnyNode => true,
        };
        let sender = match (self.known.lock().get(&token), agent_route) {
            (Some(scope), Some((node, route))) if covers(scope, node) => match route {
                // An agent makes one of each at a time, and its lease and its pods' exits depend on
                // them.
                "orders" | "report" => return Ok(()),
                _ => Sender::Agent(token, node.to_owned()),
            },
            (Some(_), _) => Sender::Token(token),
            (None, _) => Sender::Address(address),
        };
        self.limiter.check_key(&sender).map_err(|_| {
            ApiError::too_many(format!(
                "a token may make {} calls a second; slow down",
                self.per_second
            ))
        })
    }
}
