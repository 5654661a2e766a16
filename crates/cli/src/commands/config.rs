//! `berth config`, and the flags that it shares with `berth serve`.

use std::path::PathBuf;

use berth_settings::{SETTINGS, Setting, SettingsError, Sources};
use clap::{Arg, ArgMatches, Command};

use crate::output;

/// A flag for each setting that is no secret.
struct Flags(Vec<(&'static Setting, String)>);

fn settings_with_flags() -> impl Iterator<Item = &'static Setting> {
    SETTINGS.iter().filter(|setting| !setting.is_secret)
}

impl clap::FromArgMatches for Flags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        Ok(Self(
            settings_with_flags()
                .filter_map(|setting| {
                    Some((setting, matches.get_one::<String>(setting.key)?.clone()))
                })
                .collect(),
        ))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        self.0.extend(Self::from_arg_matches(matches)?.0);
        Ok(())
    }
}

impl clap::Args for Flags {
    fn augment_args(command: Command) -> Command {
        command.args(settings_with_flags().map(|setting| {
            let default =
                setting.default.map(|default| format!(" [default: {default}]")).unwrap_or_default();
            let flag = Arg::new(setting.key)
                .long(setting.flag())
                .help(format!("{}{default}", setting.help));
            let flag = flag
                .value_name(if setting.key.ends_with("_file") { "FILE" } else { "VALUE" })
                .help_heading("Settings");
            if setting.default == Some("false") {
                flag.num_args(0..=1).require_equals(true).default_missing_value("true")
            } else {
                flag
            }
        }))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

#[derive(clap::Args)]
pub struct SettingsArgs {
    /// A TOML file of settings. BERTH_* variables win over it, and flags over them
    #[arg(long, env = "BERTH_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    flags: Flags,
}

impl SettingsArgs {
    pub fn read(&self) -> Result<Sources, SettingsError> {
        Sources::read(self.config.as_deref(), &self.flags.0)
    }
}

/// Print the settings that a service would run with, and where each comes from. Secrets are hidden
#[derive(clap::Args)]
#[command(after_help = "Examples:
  berth config
  berth config --config /etc/berth/berth.toml")]
pub struct Config {
    #[command(flatten)]
    settings: SettingsArgs,
}

impl Config {
    pub fn run(self) -> anyhow::Result<()> {
        let sources = self.settings.read()?;
        sources.settings_without_servers()?;
        for name in &sources.ignored {
            output::note(format_args!("warning: {name} is not a setting, and is ignored"));
        }
        let rows = SETTINGS.iter().map(|setting| match sources.display_value(setting) {
            Some((text, origin)) => [
                format!("{} = {}", setting.key, serde_json::Value::from(text)),
                format!("# {origin}"),
            ],
            None => [format!("# {} is not set", setting.key), String::new()],
        });
        output::print(output::table(&[], rows))
    }
}
