//! Files, as people save them, to JSON documents.

mod bounded;
mod documents;
mod job_trace;
mod openb;
mod sacct;
pub(crate) mod slurm_config;
mod structured;
mod table;

pub use documents::{locate, set_namespace};
use std::borrow::Cow;
use std::io::Read;
use std::sync::Arc;

use berth_model::limits;

const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];

/// Where a document came from.
#[derive(Clone, Debug)]
pub struct Origin {
    pub file: Arc<str>,
    pub line: Option<u64>,
    /// The document's position in a List or in a JSON file, from 1.
    pub item: Option<usize>,
}

impl std::fmt::Display for Origin {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.file)?;
        if let Some(line) = self.line {
            write!(f, ":{line}")?;
        }
        if let Some(item) = self.item {
            write!(f, " (item {item})")?;
        }
        Ok(())
    }
}

#[derive(Clone, Debug)]
pub struct Document {
    pub origin: Origin,
    /// The document as one line of JSON.
    pub json: String,
}

#[derive(Debug, thiserror::Error)]
#[error("{origin}: {cause}")]
pub struct ReadError {
    pub origin: Origin,
    pub cause: String,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct ReadOptions {
    /// Give a trace's pods their times.
    pub replay: bool,
    /// Take the files that configure Slurm.
    pub import: bool,
}

/// The documents of one request, from any number of files.
#[derive(Default)]
pub struct Input {
    pub documents: Vec<Document>,
    pub warnings: Vec<String>,
    /// What is worth knowing of the input, and is no fault of it.
    pub notes: Vec<String>,
    /// For [`crate::import_slurm`].
    pub(crate) slurm: Vec<slurm_config::Entry>,
    /// Jobs from traces that [`Self::expand_trace`] has yet to turn into documents.
    trace: Vec<job_trace::TraceJob>,
    file_bytes: usize,
    json_bytes: usize,
}

impl Input {
    fn count(&self) -> usize {
        self.documents.len() + self.trace.len() + self.slurm.len()
    }

    pub(crate) fn push(&mut self, origin: Origin, json: String) -> Result<(), ReadError> {
        self.json_bytes += json.len() + 1;
        if let Err(cause) = check_totals(self.documents.len() + 1, self.json_bytes) {
            return Err(ReadError { origin, cause });
        }
        self.documents.push(Document { origin, json });
        Ok(())
    }
}

fn check_totals(objects: usize, json_bytes: usize) -> Result<(), String> {
    if objects > limits::OBJECTS {
        return Err(limits::too_many_objects());
    }
    if json_bytes > limits::EXPANDED_BYTES {
        return Err(format!(
            "the input expands to over {} MiB of JSON; split it",
            limits::EXPANDED_BYTES >> 20
        ));
    }
    Ok(())
}

/// Adds the documents of one file to `input`. The format is detected from the content.
pub fn read(
    file: &str,
    bytes: &[u8],
    options: ReadOptions,
    input: &mut Input,
) -> Result<(), ReadError> {
    let origin = Origin { file: file.into(), line: None, item: None };
    let mut unpacked = Vec::new();
    let mut bytes = bytes;
    if bytes.starts_with(&GZIP_MAGIC) {
        let mut bounded =
            flate2::read::MultiGzDecoder::new(bytes).take(limits::INPUT_BYTES as u64 + 1);
        let damaged = |error| ReadError {
            origin: origin.clone(),
            cause: format!("cannot be unpacked: {error}"),
        };
        bounded.read_to_end(&mut unpacked).map_err(damaged)?;
        bytes = &unpacked;
    }
    input.file_bytes += bytes.len();
    if input.file_bytes > limits::INPUT_BYTES {
        return Err(ReadError { origin, cause: limits::too_many_bytes() });
    }
    let before = input.count();
    match decode_text(bytes) {
        Ok(text) => read_table(&origin, &text, options, input)
            .unwrap_or_else(|| structured::read(&origin, &text, input))?,
        Err(line) => {
            // Spreadsheets on Windows save CSV in the system's code page.
            let (text, _) = encoding_rs::WINDOWS_1252.decode_without_bom_handling(bytes);
            let cause = "is not UTF-8 or UTF-16 text; save it as UTF-8".to_owned();
            read_table(&origin, &text, options, input)
                .ok_or(ReadError { origin: origin.at(line), cause })??;
        }
    }
    if input.count() == before {
        input.warnings.push(format!("{origin}: has no objects"));
    }
    Ok(())
}

/// `None` if the text is neither a table that Berth knows, nor one of Slurm's files.
fn read_table(
    origin: &Origin,
    text: &str,
    options: ReadOptions,
    input: &mut Input,
) -> Option<Result<(), ReadError>> {
    if let Some(header) = table::find_header(text, openb::is_header) {
        return Some(openb::read(origin, &header, options, input));
    }
    if let Some(header) = table::find_header(text, job_trace::is_header) {
        return Some(job_trace::read(origin, &header, options, input));
    }
    if let Some(header) = table::find_header(text, sacct::is_header) {
        return Some(sacct::read(origin, header, options, input));
    }
    let header = table::find_header(text, slurm_config::is_table_header);
    match header {
        None if !slurm_config::is_config(text) => None,
        _ if !options.import => {
            let cause = "is no manifest; if it is one of Slurm's files, `berth import` converts it"
                .to_owned();
            Some(Err(ReadError { origin: origin.clone(), cause }))
        }
        None => Some(slurm_config::read(origin, text, &mut input.slurm)),
        Some(header) => {
            Some(slurm_config::read_table(origin, &header.without_quotes(), &mut input.slurm))
        }
    }
}

impl Origin {
    fn at(&self, line: u64) -> Self {
        Self { line: Some(line), ..self.clone() }
    }
}

/// The text, or the line of the first byte that is not text.
fn decode_text(bytes: &[u8]) -> Result<Cow<'_, str>, u64> {
    let (encoding, mark) = encoding_rs::Encoding::for_bom(bytes).unwrap_or((encoding_rs::UTF_8, 0));
    encoding.decode_without_bom_handling_and_without_replacement(&bytes[mark..]).ok_or_else(|| {
        let valid = &bytes[..encoding_rs::Encoding::utf8_valid_up_to(bytes)];
        1 + valid.iter().filter(|byte| **byte == b'\n').count() as u64
    })
}
