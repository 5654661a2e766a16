//! The paths and headers that clients and the gateway share.

pub const APPLY: &str = "/v1/apply";
pub const DELETE: &str = "/v1/delete";
pub const STATUS: &str = "/v1/status";
pub const AUDIT: &str = "/v1/audit";
pub const TOKENS: &str = "/v1/tokens";
pub const EXPLAIN: &str = "/v1/explain";
pub const DEFRAG: &str = "/v1/defrag";
pub const USAGE: &str = "/v1/usage";
pub const SNAPSHOT: &str = "/v1/snapshot";
pub const TOP: &str = "/v1/top";
pub const LOGIN_LINKS: &str = "/v1/sign-in-links";
pub const RESUMED_TOKENS: &str = "/v1/resumed-tokens";
pub const ADDRESS: &str = "/v1/address";
pub const DEVICE_LOGINS: &str = "/v1/device-logins";
pub const DEVICE_LOGIN_POLLS: &str = "/v1/device-logins/polls";
pub const WORKLOADS: &str = "/v1/workloads";
pub const JOB_RECORDS: &str = "/v1/job-records";
pub const JOB_STEPS: &str = "/v1/job-steps";
pub const JOB_EDITS: &str = "/v1/job-edits";
pub const ATTACHMENTS: &str = "/v1/attachments";
pub const JOIN_STREAM: &str = "/v1/join-stream";
pub const WHOAMI: &str = "/v1/whoami";
/// Holds a UUID. A request that repeats an earlier one's key gets that one's response, and does not
/// run again.
pub const IDEMPOTENCY_KEY_HEADER: &str = "idempotency-key";
