//! `berth ssh-config`, and the proxy command that it names.
//!
//! The proxy is an SSH server on its own standard input and output, which turns each of its client's
//! channels into a stream to the pod. So a pod needs no sshd, and the token is the only credential.

mod channels;
mod server;

use anyhow::Context;
use berth_model::shell::shell_word;

use crate::connection::Connection;
use crate::job::{Job, Scope};
use crate::output;
use crate::streams::block_on;

pub const PROXY_COMMAND: &str = "ssh-proxy";
const DOMAIN: &str = ".berth";

/// Print the lines for ~/.ssh/config with which ssh, rsync and editors reach a pod as POD.berth
///
/// In another namespace than the default, a pod is POD.NAMESPACE.berth.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  berth ssh-config >> ~/.ssh/config
  ssh train.berth
  rsync -a train.berth:checkpoints .")]
pub struct SshConfig {
    /// Print a host for each of these pods instead, under its own name
    #[arg(value_name = "POD")]
    names: Vec<String>,
    #[command(flatten)]
    scope: Scope,
}

impl SshConfig {
    pub fn run(self) -> anyhow::Result<()> {
        let program = std::env::current_exe().context("finding this program")?;
        let mut words = vec![program.display().to_string(), PROXY_COMMAND.to_owned()];
        words.extend(self.scope.connection.flags()?);
        if let Some(namespace) = &self.scope.namespace {
            words.extend(["--namespace".to_owned(), namespace.clone()]);
        }
        let proxy = words
            .iter()
            .map(|word| shell_word(word).replace('%', "%%"))
            .collect::<Vec<_>>()
            .join(" ");
        for name in &self.names {
            berth_manifest::check_name("the pod's name", name)?;
        }
        let hosts = self
            .names
            .iter()
            .map(|name| format!("{name} {name}{DOMAIN}"))
            .collect::<Vec<_>>()
            .join(" ");
        let hosts = if hosts.is_empty() { format!("*{DOMAIN}") } else { hosts };
        // The SSH session never leaves this machine, so a host key would prove nothing.
        output::print(format_args!(
            "Host {hosts}\n  ProxyCommand {proxy} -- '%h'\n  StrictHostKeyChecking no\n  UserKnownHostsFile /dev/null\n  LogLevel ERROR"
        ))
    }
}

#[derive(clap::Args)]
pub struct SshProxy {
    host: String,
    #[arg(short, long)]
    namespace: Option<String>,
    #[command(flatten)]
    connection: Connection,
}

impl SshProxy {
    /// A pod's name may have dots, so the whole is tried as a name first.
    fn find_job(&self) -> anyhow::Result<Job> {
        let client = self.connection.client()?;
        let name = self.host.strip_suffix(DOMAIN).unwrap_or(&self.host);
        let job = Job::new(&client, client.namespace_or_default(&self.namespace), name)?;
        match name.rsplit_once('.') {
            Some((name, namespace)) if job.summary().is_err() => Job::new(&client, namespace, name),
            _ => Ok(job),
        }
    }

    pub fn run(self) -> anyhow::Result<()> {
        let pod = self.find_job()?.running_pod()?;
        block_on(server::serve(pod))
    }
}
