//! `berth cp`.

use std::fs::{File, Permissions};
use std::io::{self, BufRead, BufWriter, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, bail};

use crate::job::{Job, Scope};
use crate::streams::remote_command::RemoteCommand;
use crate::streams::script;
use crate::usage_error;

const CHUNK_BYTES: usize = 256 << 10;

/// Prints a line that says what `$1` is, and then its content.
const READ: &str = r#"
if [ -d "$1" ]; then cd "$1" && echo folder && exec tar -cf - .; exit; fi
exec <"$1"
if [ -x "$1" ]; then echo program; else echo file; fi
exec cat"#;

/// Takes the destination, the source's name, its size and its mode. The file appears whole or not at all.
const WRITE_FILE: &str = r#"
to=$1; [ -d "$to" ] && to=$to/$2
if [ -L "$to" ] || { [ -e "$to" ] && [ ! -f "$to" ]; }; then exec cat >"$to"; fi
part=$to.part$$
trap 'rm -f "$part"' EXIT; trap 'exit 1' HUP TERM
umask 077
cat >"$part" && [ "$(wc -c <"$part")" -eq "$3" ] && chmod "$4" "$part" && mv -f "$part" "$to""#;

const WRITE_FOLDER: &str = r#"
to=$1; [ -d "$to" ] && to=$to/$2
mkdir -p "$to" && cd "$to" && exec tar -xof -"#;

/// Copy a file or a folder to or from a running pod
///
/// A relative path in the pod begins at its working folder. The pod needs sh, and tar for a folder.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  berth cp train:checkpoints/last.pt .
  berth cp data train:/tmp")]
pub struct Cp {
    /// PATH or POD:PATH
    source: String,
    /// The same. If it is a folder, the copy is put in it
    destination: String,
    /// [default: the first]
    #[arg(short, long)]
    container: Option<String>,
    #[command(flatten)]
    scope: Scope,
}

/// The pod and the path of `POD:PATH`. As with scp, a colon after a slash is part of a local name.
fn split_remote(text: &str) -> Option<(&str, String)> {
    let (pod, path) =
        text.split_once(':').filter(|(pod, _)| !pod.is_empty() && !pod.contains('/'))?;
    // No program may take the path for an option.
    Some((pod, if path.starts_with('/') { path.to_owned() } else { format!("./{path}") }))
}

fn last_component(path: &str) -> &str {
    let name = Path::new(path).file_name().and_then(|name| name.to_str());
    name.filter(|_| !path.ends_with("/.")).unwrap_or(".")
}

fn copy(mut reader: impl BufRead, mut writer: impl Write) -> io::Result<()> {
    while let chunk @ [_, ..] = reader.fill_buf()? {
        let count = chunk.len();
        writer.write_all(chunk)?;
        reader.consume(count);
    }
    Ok(())
}

impl Cp {
    pub fn run(self) -> anyhow::Result<()> {
        let copied = match (split_remote(&self.source), split_remote(&self.destination)) {
            (Some((pod, path)), None) => self.download(&self.scope.job(pod)?.running_pod()?, &path),
            (None, Some((pod, path))) => self.upload(&self.scope.job(pod)?.running_pod()?, &path),
            _ => return Err(usage_error("write one of the two paths, and only one, as POD:PATH")),
        };
        copied.with_context(|| format!("copying {} to {}", self.source, self.destination))
    }

    fn download(&self, pod: &Job, source: &str) -> anyhow::Result<()> {
        let mut remote =
            RemoteCommand::start(pod, self.container.clone(), script(READ, &[source]))?;
        let mut kind = String::new();
        (&mut remote).take(16).read_line(&mut kind)?;
        let destination = Path::new(&self.destination);
        let is_into_folder = destination.is_dir() || self.destination.ends_with('/');
        let path = if is_into_folder {
            destination.join(last_component(source))
        } else {
            destination.to_owned()
        };
        let mode = match kind.trim_end() {
            "folder" => {
                tar::Archive::new(&mut remote).unpack(path)?;
                return Ok(remote.finish()?);
            }
            "program" => 0o777,
            "file" => 0o666,
            _ => bail!("the pod's sh gave an unexpected answer"),
        };
        // A link or a device is written through, since a rename would replace it.
        let existing = path.symlink_metadata().ok();
        if existing.as_ref().is_some_and(|existing| !existing.is_file()) {
            return Ok(copy(remote, File::create(path)?)?);
        }
        let permissions =
            existing.map_or(Permissions::from_mode(mode), |existing| existing.permissions());
        let folder = path.parent().unwrap_or(Path::new("."));
        let part = tempfile::Builder::new().permissions(permissions).tempfile_in(folder)?;
        copy(remote, part.as_file())?;
        part.persist(path)?;
        Ok(())
    }

    fn upload(&self, pod: &Job, destination: &str) -> anyhow::Result<()> {
        let name = last_component(&self.source);
        let start = |command| RemoteCommand::start(pod, self.container.clone(), command);
        let metadata = std::fs::metadata(&self.source)?;
        if metadata.is_dir() {
            let mut remote = start(script(WRITE_FOLDER, &[destination, name]))?;
            let mut archive = tar::Builder::new(BufWriter::with_capacity(CHUNK_BYTES, &mut remote));
            archive.follow_symlinks(false);
            archive.append_dir_all(".", &self.source)?;
            archive.into_inner()?.flush()?;
            return Ok(remote.finish()?);
        }
        anyhow::ensure!(metadata.is_file(), "it is neither a file nor a folder");
        let file = File::open(&self.source)?;
        let (size, mode) =
            (metadata.len().to_string(), format!("{:o}", metadata.permissions().mode() & 0o777));
        let mut remote = start(script(WRITE_FILE, &[destination, name, &size, &mode]))?;
        remote.send_file(&file, metadata.len().try_into()?)?;
        Ok(remote.finish()?)
    }
}
