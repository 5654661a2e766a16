//! The variables that go along with a command.

use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use berth_api::RunRequest;
use berth_model::limits;

#[derive(Clone, Copy, clap::ValueEnum)]
enum Export {
    All,
    None,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Environment")]
pub struct EnvironmentOptions {
    /// A variable. Without a value it has this shell's, which nobody is shown
    #[arg(short, long = "env", value_name = "NAME[=VALUE]")]
    environment: Vec<String>,
    /// A .env file of variables, which nobody is shown
    #[arg(long = "env-file", value_name = "FILE")]
    env_files: Vec<PathBuf>,
    /// The variable NAME holds the secret of that name
    #[arg(long = "secret", value_name = "NAME[=SECRET/KEY]")]
    secrets: Vec<String>,
    /// Which of this shell's variables a plain process gets. With none, only PATH
    #[arg(long, value_name = "WHICH", default_value = "all")]
    export: Export,
}

fn read_env_file(path: &Path) -> anyhow::Result<Vec<(String, String)>> {
    let mut text = String::new();
    std::fs::File::open(path)?.take(limits::DATA_BYTES as u64 + 1).read_to_string(&mut text)?;
    ensure!(
        text.len() <= limits::DATA_BYTES,
        "it holds more than {} MiB",
        limits::DATA_BYTES >> 20
    );
    Ok(dotenvy::from_read_iter(text.trim_start_matches('\u{feff}').as_bytes())
        .collect::<Result<_, _>>()?)
}

impl EnvironmentOptions {
    pub fn add_to(self, request: &mut RunRequest) -> anyhow::Result<()> {
        match self.export {
            _ if request.image.is_some() => {}
            Export::All => {
                let as_text = std::env::vars_os().filter_map(|(name, value)| {
                    name.into_string().ok().zip(value.into_string().ok())
                });
                request.inherited_env =
                    as_text.filter(|(name, _)| !name.starts_with("BERTH_")).collect();
            }
            Export::None => request
                .inherited_env
                .extend(std::env::var("PATH").map(|path| ("PATH".to_owned(), path))),
        }
        for path in &self.env_files {
            request.private_env.extend(
                read_env_file(path).with_context(|| format!("--env-file {}", path.display()))?,
            );
        }
        for word in self.environment {
            if let Some((name, value)) = word.split_once('=') {
                request.private_env.remove(name);
                request.env.insert(name.to_owned(), value.to_owned());
            } else {
                let value = std::env::var(&word).with_context(|| format!("--env {word}"))?;
                request.env.remove(&word);
                request.private_env.insert(word, value);
            }
        }
        request.secrets = self.secrets;
        Ok(())
    }
}
