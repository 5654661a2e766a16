//! Gathers settings from a TOML file, then `BERTH_*` variables, then flags. The last wins.
//!
//! Everything is kept as text until its type is known: a password such as `007` is not a number.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::Path;
use std::str::FromStr;

use super::table::{SETTINGS, Setting};
use super::{Secret, SettingsError};

/// The `BERTH_*` variables that are not settings of a service.
const OTHER_VARIABLES: [&str; 8] = [
    "config",
    "dir",
    "fake_gpu_dir",
    "gpu_memory_mib",
    "gpu_milli",
    "image",
    "nats_server",
    "postgres_bin",
];
/// A variable this close to a setting's name is a slip. Others may belong to someone else.
const SLIP_EDITS_MAX: usize = 2;

#[derive(Clone)]
struct Given {
    text: String,
    /// Where it was given, as a person would look for it.
    origin: String,
}

#[derive(Clone, Default)]
pub struct Sources {
    given: BTreeMap<&'static str, Given>,
    /// `BERTH_*` variables that mean nothing to Berth.
    pub ignored: Vec<String>,
}

fn read(
    source: impl config::Source + Send + Sync + 'static,
) -> Result<BTreeMap<String, String>, config::ConfigError> {
    config::Config::builder().add_source(source).build()?.try_deserialize()
}

fn closest(key: &str) -> (usize, &'static Setting) {
    let distances =
        SETTINGS.iter().map(|setting| (strsim::osa_distance(key, setting.key), setting));
    distances.min_by_key(|(edits, _)| *edits).expect("there are settings")
}

/// The parser's message quotes the line, which may hold a secret, so only the place is kept.
fn unreadable(file: &Path, error: &config::ConfigError) -> SettingsError {
    let message = error.to_string();
    let lines = message.lines().filter(|line| {
        !line.trim_start_matches(|c: char| c.is_ascii_digit() || c == ' ').starts_with('|')
    });
    SettingsError::Read {
        origin: file.display().to_string(),
        cause: lines.take(2).collect::<Vec<_>>().join(": "),
    }
}

impl Sources {
    pub fn read(
        file: Option<&Path>,
        flags: &[(&'static Setting, String)],
    ) -> Result<Self, SettingsError> {
        let mut sources = Self::default();
        if let Some(path) = file {
            let texts = read(config::File::from(path).format(config::FileFormat::Toml));
            for (key, text) in texts.map_err(|error| unreadable(path, &error))? {
                match closest(&key) {
                    (0, setting) => sources.set(setting.key, text, path.display()),
                    (_, setting) => {
                        let name = format!("{}: {key:?}", path.display());
                        return Err(SettingsError::Unknown {
                            name,
                            closest: format!("{:?}", setting.key),
                        });
                    }
                }
            }
        }
        let variables = read(config::Environment::with_prefix("BERTH").ignore_empty(true));
        let variables = variables.map_err(|error| SettingsError::Read {
            origin: "BERTH_* variables".into(),
            cause: error.to_string(),
        })?;
        for (key, text) in
            variables.into_iter().filter(|(key, _)| !OTHER_VARIABLES.contains(&key.as_str()))
        {
            let name = format!("BERTH_{}", key.to_uppercase());
            match closest(&key) {
                (0, setting) => sources.set(setting.key, text, name),
                (edits, setting) if edits <= SLIP_EDITS_MAX.min(key.len() / 3) => {
                    return Err(SettingsError::Unknown { name, closest: setting.variable() });
                }
                _ => sources.ignored.push(name),
            }
        }
        for (setting, text) in flags {
            sources.set(setting.key, text.clone(), format_args!("--{}", setting.flag()));
        }
        Ok(sources)
    }

    pub fn set(&mut self, key: &'static str, text: String, origin: impl Display) {
        self.given.insert(key, Given { text, origin: origin.to_string() });
    }

    pub fn is_given(&self, key: &str) -> bool {
        self.given.contains_key(key)
    }

    /// A setting's text, fit to print, and where it came from.
    pub fn shown(&self, setting: &Setting) -> Option<(String, &str)> {
        match self.given.get(setting.key) {
            Some(given) if setting.is_secret => Some((without_secrets(&given.text), &given.origin)),
            Some(given) => Some((given.text.clone(), &given.origin)),
            None => Some((setting.default?.to_owned(), "default")),
        }
    }

    pub(super) fn bad(&self, key: &'static str, cause: impl Display) -> SettingsError {
        let origin = self
            .given
            .get(key)
            .map_or_else(|| closest(key).1.variable(), |given| given.origin.clone());
        SettingsError::Bad { key, origin, cause: cause.to_string() }
    }

    pub(super) fn optional<T: FromStr<Err: Display>>(
        &self,
        key: &'static str,
    ) -> Result<Option<T>, SettingsError> {
        let text = self.given.get(key).map(|given| given.text.as_str()).or(closest(key).1.default);
        text.map(|text| text.parse().map_err(|error| self.bad(key, format!("{text:?}: {error}"))))
            .transpose()
    }

    pub(super) fn get<T: FromStr<Err: Display>>(
        &self,
        key: &'static str,
    ) -> Result<T, SettingsError> {
        self.optional(key)?.ok_or_else(|| self.bad(key, "is required"))
    }

    /// The items between its commas.
    pub(super) fn list(&self, key: &'static str) -> Result<Vec<String>, SettingsError> {
        let text: String = self.optional(key)?.unwrap_or_default();
        let items = text.split(',').map(str::trim).filter(|item| !item.is_empty());
        Ok(items.map(str::to_owned).collect())
    }

    /// What is in the file that `key` names, less its line end.
    pub(super) fn secret_in(&self, key: &'static str) -> Result<Option<Secret>, SettingsError> {
        let read = |given: &Given| match std::fs::read_to_string(&given.text) {
            Ok(text) => Ok(Secret(text.trim_end_matches(['\r', '\n']).to_owned())),
            Err(error) => Err(self.bad(key, format!("reading {}: {error}", given.text))),
        };
        self.given.get(key).map(read).transpose()
    }
}

/// Of URLs, where they lead; of anything else, nothing.
fn without_secrets(text: &str) -> String {
    let place = |text: &str| {
        let url = url::Url::parse(text.trim()).ok()?;
        let port = url.port().map(|port| format!(":{port}")).unwrap_or_default();
        // A password that was not escaped can pass for a host, a path or a query.
        let is_clear = !url[url::Position::BeforeHost..].contains('@');
        let credentials =
            if url.username().is_empty() && url.password().is_none() { "" } else { "(hidden)@" };
        let query = if url.query().is_some() { "?(hidden)" } else { "" };
        is_clear.then(|| {
            Some(format!(
                "{}://{credentials}{}{port}{}{query}",
                url.scheme(),
                url.host_str()?,
                url.path()
            ))
        })?
    };
    let places: Option<Vec<String>> = text.split(',').map(place).collect();
    places.map_or_else(|| "(hidden)".to_owned(), |places| places.join(","))
}
