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
    parse_env_file(&text)
}

/// Nothing is expanded, since passwords hold `$` and `\`. For the same reason no error shows a line.
fn parse_env_file(text: &str) -> anyhow::Result<Vec<(String, String)>> {
    let lines = (1..).zip(text.trim_start_matches('\u{feff}').lines().map(str::trim));
    lines
        .filter(|(_, line)| !line.is_empty() && !line.starts_with('#'))
        .map(|(number, line)| parse_assignment(line).with_context(|| format!("line {number}")))
        .collect()
}

fn parse_assignment(line: &str) -> anyhow::Result<(String, String)> {
    let assignment = line.strip_prefix("export ").unwrap_or(line).split_once('=');
    let (name, rest) = assignment.context("write NAME=VALUE")?;
    let name = name.trim();
    ensure!(!name.is_empty() && !name.contains(char::is_whitespace), "write NAME=VALUE");

    let quoted = rest.trim_start();
    let value = match quoted.chars().next() {
        Some(quote @ ('"' | '\'')) => {
            let (value, after) =
                quoted[1..].split_once(quote).context("the quote is not closed on this line")?;
            let after = after.trim_start();
            ensure!(after.is_empty() || after.starts_with('#'), "text follows the closing quote");
            value
        }
        _ => rest.split_once(" #").map_or(rest, |(value, _comment)| value).trim(),
    };
    Ok((name.to_owned(), value.to_owned()))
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

#[cfg(test)]
mod tests {
    use super::parse_env_file;

    #[test]
    fn a_value_in_an_env_file_arrives_as_it_is_written() {
        let cases = [
            ("A=pa$word${HOME}\\n", "pa$word${HOME}\\n"),
            ("export A = two words # a remark", "two words"),
            ("A=\"it's # $1\" # a remark", "it's # $1"),
            ("A=' \"b\" '", " \"b\" "),
            ("A=#b==", "#b=="),
            ("A= # a remark", ""),
        ];
        for (line, value) in cases {
            let text = format!("\u{feff}# a remark\r\n\r\n{line}\r\n");
            assert_eq!(parse_env_file(&text).unwrap(), [("A".to_owned(), value.to_owned())]);
        }
    }

    #[test]
    fn an_error_in_an_env_file_names_the_line_and_shows_no_value() {
        for line in ["hunter2", "=hunter2", "A B=hunter2", "A=\"hunter2", "A='hunter2'x"] {
            let error = format!("{:#}", parse_env_file(&format!("GOOD=1\n{line}")).unwrap_err());
            assert!(error.starts_with("line 2: ") && !error.contains("hunter2"), "{error}");
        }
    }
}
