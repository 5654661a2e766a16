//! The bodies of the routes for tokens, signing in and the gateway's address.

use berth_model::access::{Caller, TokenRole};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::model_schemas::{CallerSchema, TokenRoleSchema};

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct NewToken {
    #[schema(example = "vision-team", max_length = 253)]
    pub name: String,
    #[schema(value_type = TokenRoleSchema)]
    pub role: TokenRole,
    /// Required for a user. A viewer with none sees all.
    #[serde(default)]
    pub namespaces: Vec<String>,
    /// For a user. With none, it may use every queue that is open to its namespaces.
    #[serde(default)]
    pub queues: Vec<String>,
    /// Required for the role `node`.
    pub node: Option<String>,
    /// The Unix account that its plain processes run as. Without it, they get a uid of their own.
    pub user: Option<String>,
    /// Without it, the token never expires.
    #[schema(minimum = 1, maximum = 3162240000_u64)]
    pub expires_in_seconds: Option<u64>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Token {
    #[serde(flatten)]
    #[schema(value_type = CallerSchema)]
    pub caller: Caller,
    /// active, expired, revoked or suspended.
    pub state: String,
    /// RFC 3339.
    pub created: String,
    pub expires: Option<String>,
    /// The token itself, given once, when it is created.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secret: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = SignInLink)]
pub struct LoginLink {
    /// To follow the gateway's address. It works once, within an hour.
    pub path: String,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct DeviceLogin {
    /// Where the person approves it, in any browser.
    pub url: String,
    pub user_code: String,
    /// How long to wait before each poll.
    pub interval_seconds: u64,
    pub expires_in_seconds: u64,
    /// To poll with. Whoever has it gets the login.
    pub grant: String,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct DeviceGrant {
    pub grant: String,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct DevicePoll {
    /// It serves as a token. Null until the person has approved.
    pub secret: Option<String>,
    pub interval_seconds: u64,
}

#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewAddress {
    /// A name or an address for the certificate, beside the machine's own.
    pub host: Option<String>,
    /// The port to listen on, if it does not listen yet and that port is free. Default: 7443.
    #[schema(maximum = 65535)]
    pub port: Option<u16>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Address {
    /// The URL of the setting `listen`.
    pub local: String,
    /// Where other machines reach it under its own authority. Null until it has been opened.
    pub url: Option<String>,
    /// That authority's certificate: DER, in URL-safe base64.
    pub ca: Option<String>,
}
