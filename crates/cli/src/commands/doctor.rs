//! `berth doctor`.

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use berth_agent::doctor::{Finding, Severity, check_machine};
use berth_model::reason::counted;
use berth_settings::{SETTINGS, Sources};

use super::JsonOutput;
use super::config::SettingsArgs;
use crate::output;

/// What the package's unit gives the agent.
const AGENT_ENV_FILE: &str = "/etc/berth/agent";

/// Check whether this machine is fit to be a node, and say what to mend
///
/// Run it as the agent's user, with the agent's settings. It exits with 1 if any check fails.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  sudo berth doctor
  berth doctor --fake-gpus 8xA100 -o json")]
pub struct Doctor {
    /// The agent's variables, a line each [default: /etc/berth/agent, if it can be read]
    #[arg(long, value_name = "FILE")]
    env_file: Option<PathBuf>,
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<JsonOutput>,
    #[command(flatten)]
    settings: SettingsArgs,
}

/// Flags and variables win over the file.
fn add_env_file(sources: &mut Sources, path: &Path, text: &str) {
    for (name, value) in
        text.trim_start_matches('\u{feff}').lines().filter_map(|line| line.split_once('='))
    {
        let setting = SETTINGS.iter().find(|setting| setting.variable() == name.trim());
        if let Some(setting) = setting.filter(|setting| !sources.is_given(setting.key)) {
            sources.set(
                setting.key,
                value.trim().trim_matches(['"', '\'']).to_owned(),
                path.display(),
            );
        }
    }
}

fn lines(Finding { check, severity, message, remedy }: &Finding) -> String {
    let word = match severity {
        Severity::Ok => return format!("ok    {check:<11} {message}"),
        Severity::Warning => "warn",
        Severity::Failure => "FAIL",
    };
    format!("{word}  {check:<11} {message}\n{:18}To mend: {remedy}", "")
}

impl Doctor {
    pub fn run(self) -> anyhow::Result<()> {
        let mut sources = self.settings.read()?;
        let path = self.env_file.as_deref().unwrap_or(Path::new(AGENT_ENV_FILE));
        match std::fs::read_to_string(path) {
            Ok(text) => add_env_file(&mut sources, path, &text),
            Err(error) if self.env_file.is_some() => {
                return Err(error).with_context(|| format!("reading {}", path.display()));
            }
            Err(_) => {}
        }
        let settings = sources.settings_without_servers()?;
        let findings = crate::current_thread_runtime()?.block_on(check_machine(&settings.agent))?;
        match self.output {
            Some(_) => output::print_json(&findings)?,
            None => output::print(Vec::from_iter(findings.iter().map(lines)).join("\n"))?,
        }
        let failures =
            findings.iter().filter(|finding| finding.severity == Severity::Failure).count();
        ensure!(failures == 0, "{} failed", counted(failures, "check"));
        Ok(())
    }
}
