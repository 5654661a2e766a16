//! How often each caller may call.

use std::net::IpAddr;
use std::num::NonZeroU32;

use berth_model::access::Caller;
use berth_model::HashMap;
use governor::{DefaultKeyedRateLimiter, Quota, RateLimiter};
use parking_lot::Mutex;

use crate::error::ApiError;

pub const AGENT_ROUTES: &str = "/v1/agents/";
/// Past this many, the senders that have gone quiet are forgotten.
const SENDERS_KEPT: usize = 10_000;
/// More than the largest cluster has nodes. Past it, a sixteenth of them are forgotten.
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

enum SpeaksFor {
    NoNode,
    Node(String),
    AnyNode,
}

/// Asked before Postgres is, so that no flood of calls, valid or not, gets that far.
pub struct Rates {
    per_second: NonZeroU32,
    limiter: DefaultKeyedRateLimiter<Sender>,
    known: Mutex<HashMap<Fingerprint, SpeaksFor>>,
}

impl Rates {
    pub fn new(per_second: NonZeroU32) -> Self {
        Self {
            per_second,
            limiter: RateLimiter::keyed(Quota::per_second(per_second)),
            known: Mutex::default(),
        }
    }

    /// One that is forgotten shares its address's allowance for one call.
    pub fn remember(&self, token: Fingerprint, caller: &Caller) {
        let speaks_for = match caller.node.clone() {
            _ if caller.may_act_as_any_node() => SpeaksFor::AnyNode,
            Some(node) => SpeaksFor::Node(node),
            None => SpeaksFor::NoNode,
        };
        let mut known = self.known.lock();
        if known.len() >= TOKENS_KEPT {
            known.retain(|other, _| !(other[0] ^ token[0]).is_multiple_of(16));
        }
        known.insert(token, speaks_for);
    }

    /// One that has been revoked is exempt from no limit.
    pub fn distrust(&self, token: Fingerprint) {
        self.known.lock().entry(token).and_modify(|known| *known = SpeaksFor::NoNode);
    }

    pub fn admit(&self, token: Fingerprint, address: IpAddr, path: &str) -> Result<(), ApiError> {
        if self.limiter.len() > SENDERS_KEPT {
            self.limiter.retain_recent();
        }
        let of_agent = path.strip_prefix(AGENT_ROUTES).and_then(|rest| rest.split_once('/'));
        let is_its_node = |speaks_for: &SpeaksFor, node: &str| match speaks_for {
            SpeaksFor::NoNode => false,
            SpeaksFor::Node(allowed) => allowed == node,
            SpeaksFor::AnyNode => true,
        };
        let sender = match (self.known.lock().get(&token), of_agent) {
            (Some(speaks_for), Some((node, route))) if is_its_node(speaks_for, node) => match route
            {
                // An agent makes one of each at a time, and its lease and its pods' ends hang on them.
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
