//! Every setting. `docs/settings.md` is checked against this.

pub struct Setting {
    pub key: &'static str,
    pub default: Option<&'static str>,
    pub help: &'static str,
    /// It is never printed, and has no flag, since any user can read a process's arguments.
    pub is_secret: bool,
}

const fn plain(key: &'static str, default: &'static str, help: &'static str) -> Setting {
    Setting { key, default: Some(default), help, is_secret: false }
}

const fn optional(key: &'static str, help: &'static str) -> Setting {
    Setting { key, default: None, help, is_secret: false }
}

const fn secret(key: &'static str, help: &'static str) -> Setting {
    Setting { key, default: None, help, is_secret: true }
}

pub const SETTINGS: &[Setting] = &[
    secret("database_url", "Postgres, as postgres://USER:PASSWORD@HOST:PORT/DATABASE"),
    optional("database_password_file", "A file with the password, in place of the URL's"),
    secret(
        "nats_url",
        "NATS, as nats://USER:PASSWORD@HOST:PORT; several, with commas, for a cluster",
    ),
    optional("nats_password_file", "A file with the password, in place of the URL's"),
    optional("nats_credentials_file", "A NATS .creds file"),
    optional("nats_ca_file", "The authorities to trust for NATS; makes TLS required"),
    optional("nats_cert_file", "A client certificate for NATS"),
    optional("nats_key_file", "The key of that certificate"),
    optional("instance", "This process's name, which no other may share"),
    plain("log", "info", "A level, or a filter such as info,berth_allocator=debug"),
    plain("log_format", "text", "text or json"),
    optional("monitor_listen", "The address of /metrics, /healthz and /readyz"),
    plain("listen", "127.0.0.1:7420", "The gateway's address"),
    optional("tls_cert_file", "The gateway's certificate chain, as PEM"),
    optional("tls_key_file", "The key of that certificate"),
    optional("tls_listen", "Serve HTTPS here, and leave `listen` as plain HTTP"),
    secret("admin_token", "The token named admin"),
    optional("admin_token_file", "A file with that token"),
    plain("calls_per_second", "100", "How often one token may call a gateway"),
    plain(
        "enforce_rules",
        "false",
        "Only administrators may set the protection label or write rules",
    ),
    plain("policy", "room", "How allocators pack: room, best-fit, spread or fgd"),
    plain("batch_size", "1024", "The most pods in one commit, unless a gang is larger"),
    plain(
        "hold_percent",
        "2",
        "How much of the cluster may be held for groups that have waited long",
    ),
    plain("usage_history", "100d", "How long GPU use is kept, for `berth usage` and budgets"),
    plain("history", "7d", "How long finished pods and their allocations are kept"),
    plain("change_history", "90d", "How long the record of who changed what is kept"),
];

impl Setting {
    pub fn variable(&self) -> String {
        format!("BERTH_{}", self.key.to_uppercase())
    }

    pub fn flag(&self) -> String {
        self.key.replace('_', "-")
    }
}
