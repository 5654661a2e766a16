//! The settings of logs.

use std::str::FromStr;

use tracing::level_filters::LevelFilter;
use tracing_subscriber::EnvFilter;

use crate::{SettingsError, Sources};

#[derive(Clone, Copy, Debug)]
pub enum LogFormat {
    Text,
    Json,
}

impl FromStr for LogFormat {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match name {
            "text" => Ok(Self::Text),
            "json" => Ok(Self::Json),
            _ => Err("choose text or json"),
        }
    }
}

impl Sources {
    pub(crate) fn check_log_filter(&self, filter: &str) -> Result<(), SettingsError> {
        // `EnvFilter` would take a misspelt level for the name of a module, and log nothing.
        let mut bare_words = filter.split(',').filter(|directive| !directive.contains('='));
        if let Some(word) = bare_words.find(|word| word.parse::<LevelFilter>().is_err()) {
            return Err(self.invalid(
                "log",
                format!("{word:?} is not a level; choose error, warn, info, debug or trace"),
            ));
        }
        EnvFilter::try_new(filter).map_err(|error| self.invalid("log", error))?;
        Ok(())
    }
}
