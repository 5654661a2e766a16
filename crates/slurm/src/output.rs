//! What every command has: its name, its messages, and its way to the cluster.

use std::fmt::Display;
use std::io::Write;
use std::sync::LazyLock;

use berth_client::Client;
use berth_slurm_syntax::dates;
use berth_slurm_syntax::flags::{Flags, Parsed};
use jiff::tz::TimeZone;

use crate::Connect;

/// As for a program that SIGPIPE has ended.
pub const BROKEN_PIPE: u8 = 141;
pub const CLUSTER: &str = "berth";
/// The release whose answers these commands give.
pub const SLURM_VERSION: &str = "22.05.8";
/// The flags that [`Context::parse`] answers itself.
pub const COMMON_FLAGS: &str = "help usage version/V";

static ZONE: LazyLock<TimeZone> = LazyLock::new(TimeZone::system);

/// A flag that cannot be read.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct UsageError(pub String);

#[derive(Clone, Copy)]
pub struct Context {
    pub command: &'static str,
    pub connect: Connect,
}

impl Context {
    pub fn client(self) -> anyhow::Result<Client> {
        (self.connect)()
    }

    pub fn note(self, message: impl Display) {
        let name = if self.command.starts_with("slurm-") { "berth" } else { self.command };
        let _ = std::io::stderr().write_all(format!("{name}: {message}\n").as_bytes());
    }

    pub fn error(self, message: impl Display) {
        self.note(format_args!("error: {message}"));
    }

    pub fn warn(self, message: impl Display) {
        self.note(format_args!("warning: {message}"));
    }

    /// `None` if the command has been asked for its help or its version, and has given it.
    pub fn parse(
        self,
        flags: &Flags,
        words: &[String],
        operands: Operands,
    ) -> anyhow::Result<Option<Parsed>> {
        let parsed =
            flags.parse(words, matches!(operands, Operands::Command(_))).map_err(UsageError)?;
        let usage = match operands {
            Operands::None if !parsed.operands.is_empty() => {
                return Err(
                    UsageError(format!("unrecognized argument {:?}", parsed.operands[0])).into()
                );
            }
            Operands::None => "",
            Operands::Command(usage) | Operands::Any(usage) => usage,
        };
        if parsed.has("version") {
            print(format_args!("slurm {SLURM_VERSION}"))?;
        } else if parsed.has("help") || parsed.has("usage") {
            print(format_args!(
                "Usage: {} [OPTIONS] {usage}\n\nBerth's front end for Slurm's command. Options:\n  {}",
                self.command,
                flags.usage().join("\n  ")
            ))?;
        } else {
            check_clusters(&parsed)?;
            return Ok(Some(parsed));
        }
        Ok(None)
    }
}

/// Each with its usage.
#[derive(Clone, Copy)]
pub enum Operands {
    None,
    /// The first ends the flags.
    Command(&'static str),
    Any(&'static str),
}

pub fn check_clusters(parsed: &Parsed) -> anyhow::Result<()> {
    match parsed.list("clusters").into_iter().find(|name| !["all", CLUSTER].contains(name)) {
        Some(other) => {
            anyhow::bail!("--clusters: there is no cluster {other:?}; this one is {CLUSTER}")
        }
        None => Ok(()),
    }
}

pub fn print(line: impl Display) -> std::io::Result<()> {
    writeln!(std::io::stdout(), "{line}")
}

pub fn now() -> jiff::Zoned {
    jiff::Timestamp::now().to_zoned(ZONE.clone())
}

pub fn unix_now() -> i64 {
    jiff::Timestamp::now().as_second()
}

/// In local time.
pub fn date(seconds: i64) -> String {
    dates::format(seconds, &ZONE)
}

/// The line that `--long` begins with.
pub fn print_time_of_day() -> std::io::Result<()> {
    print(now().strftime("%a %b %d %H:%M:%S %Y"))
}

pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// Every variable that is text.
pub fn environment() -> std::collections::BTreeMap<String, String> {
    let as_text = |(name, value): (std::ffi::OsString, std::ffi::OsString)| {
        Some((name.into_string().ok()?, value.into_string().ok()?))
    };
    std::env::vars_os().filter_map(as_text).collect()
}

/// The caller's login. A job may run under a uid that has none.
pub fn login() -> String {
    let of_job = variable("POD_RUN_ID").and(variable("SLURM_JOB_USER"));
    let uid = nix::unistd::getuid();
    let of_uid = || Some(nix::unistd::User::from_uid(uid).ok()??.name);
    of_job.or_else(of_uid).or_else(|| variable("USER")).unwrap_or_else(|| uid.to_string())
}
