//! `berth token`.

use berth_api::{self as api, NewToken};
use berth_model::access::TokenRole;

use super::JsonOutput;
use crate::connection::Connection;
use crate::{output, usage_error};

/// Create, list and revoke the tokens that let people in
#[derive(clap::Subcommand)]
#[command(after_help = "Examples:
  berth token create vision-1 --role user --user vision-1 --namespace user-vision-1 --queue vision
  berth token create prometheus --role viewer --expires never
  berth token list
  berth token revoke vision-1")]
pub enum Token {
    /// Make a token and print it. It cannot be shown again
    Create(Create),
    /// Show every token, without its secret
    List {
        #[arg(short, long, value_name = "FORMAT")]
        output: Option<JsonOutput>,
        #[command(flatten)]
        connection: Connection,
    },
    /// Stop a token from working, at once
    Revoke {
        name: String,
        /// For single sign-on: let another person take this name, with its namespace and its files
        #[arg(long)]
        release: bool,
        #[command(flatten)]
        connection: Connection,
    },
    /// Let the tokens that a restore has suspended work again. Revoke those that should not, first
    Resume {
        #[command(flatten)]
        connection: Connection,
    },
}

#[derive(clap::Args)]
pub struct Create {
    /// Whose it is. Changes are recorded under this name
    name: String,
    /// administrator, user, viewer or node
    #[arg(long, value_parser = parse_role)]
    role: TokenRole,
    /// For a user, its namespaces; for a viewer, the only ones that it sees
    #[arg(short, long = "namespace", value_name = "NAMESPACE", value_delimiter = ',')]
    namespaces: Vec<String>,
    /// For a user, the only queues that it may use [default: all that are open to its namespaces]
    #[arg(long = "queue", value_name = "QUEUE", value_delimiter = ',')]
    queues: Vec<String>,
    /// The Unix account that its plain processes run as [default: a uid of its own]
    #[arg(long, value_name = "LOGIN")]
    user: Option<String>,
    /// For the role node, its node
    #[arg(long)]
    node: Option<String>,
    /// How long it works, such as 12h, or never
    #[arg(long, value_name = "TIME", default_value = "90d")]
    expires: String,
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<JsonOutput>,
    #[command(flatten)]
    connection: Connection,
}

fn parse_role(text: &str) -> Result<TokenRole, String> {
    let name = if text == "admin" { TokenRole::Administrator.name() } else { text };
    let role = TokenRole::ALL.into_iter().find(|role| role.name() == name);
    role.ok_or_else(|| format!("choose from {}", TokenRole::ALL.map(TokenRole::name).join(", ")))
}

impl Token {
    pub fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Create(create) => create.run(),
            Self::List { output: format, connection } => {
                let tokens: Vec<api::Token> = connection.client()?.get(api::TOKENS)?;
                if format.is_some() {
                    return output::print_json(&tokens);
                }
                let header = [
                    "NAME",
                    "ROLE",
                    "STATE",
                    "NAMESPACES",
                    "QUEUES",
                    "NODE",
                    "CREATED",
                    "EXPIRES",
                    "USER",
                ];
                output::print(output::table(&header, tokens.into_iter().map(row)))
            }
            Self::Revoke { name, release, connection } => {
                // The name of a person's token begins with how they signed in, as in `unix:LOGIN`.
                berth_model::accounts::check_login(&name.replacen(':', "-", 1))
                    .or_else(|_| berth_manifest::check_name("the token's name", &name))?;
                let _: api::Token = connection
                    .client()?
                    .delete(&format!("{}/{name}?release={release}", api::TOKENS))?;
                output::print(format_args!("token/{name} revoked"))
            }
            Self::Resume { connection } => {
                let resumed: Vec<api::Token> =
                    connection.client()?.post(api::RESUMED_TOKENS, &())?;
                output::print(format_args!(
                    "{} resumed",
                    berth_model::reason::counted(resumed.len(), "token")
                ))
            }
        }
    }
}

fn row(api::Token { caller, state, created, expires, .. }: api::Token) -> [String; 9] {
    let list = |names: Vec<String>| if names.is_empty() { "-".to_owned() } else { names.join(",") };
    let node = list(Vec::from_iter(caller.node));
    let expires = expires.unwrap_or_else(|| "never".to_owned());
    [
        caller.name,
        caller.role.name().to_owned(),
        state,
        list(caller.namespaces),
        list(caller.queues),
        node,
        created,
        expires,
        list(Vec::from_iter(caller.account)),
    ]
}

impl Create {
    fn run(self) -> anyhow::Result<()> {
        let Self {
            name,
            role,
            namespaces,
            queues,
            user,
            node,
            expires,
            output: format,
            connection,
        } = self;
        let lifetime =
            (expires != "never").then(|| humantime::parse_duration(&expires)).transpose();
        let lifetime =
            lifetime.map_err(|error| usage_error(format!("--expires {expires:?}: {error}")))?;
        let new = NewToken {
            name,
            role,
            namespaces,
            queues,
            node,
            user,
            expires_in_seconds: lifetime.map(|time| time.as_secs()),
        };
        let token: api::Token = connection.client()?.post(api::TOKENS, &new)?;
        if format.is_some() {
            return output::print_json(&token);
        }
        let expiry =
            token.expires.map_or("never expires".to_owned(), |time| format!("expires at {time}"));
        output::note(format_args!(
            "Token {:?} {expiry}. Its holder passes it to `berth login`; it cannot be shown again.",
            new.name
        ));
        output::print(token.secret.unwrap_or_default())
    }
}
