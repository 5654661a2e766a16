//! Sends an apply or a delete, and shows what it did.

use std::collections::BTreeMap;

use anyhow::anyhow;
use berth_api::WriteResponse;
use berth_client::{Client, WriteError};
use berth_manifest::{Document, Origin};
use berth_model::request::Change;

use crate::header::ObjectHeader;
use crate::{input, output};

/// Up to this many objects each get a line; more are counted by kind.
const LINES_MAX: usize = 50;

/// A document that comes from no file.
pub fn document(json: String) -> Document {
    Document { origin: Origin { file: "".into(), line: None, item: None }, json }
}

/// Shows progress and warnings, and gives a refusal its file and line.
pub fn send(client: &Client, path: &str, documents: &[Document]) -> anyhow::Result<WriteResponse> {
    let objects: Vec<&str> = documents.iter().map(|document| document.json.as_str()).collect();
    let bar = output::progress("sending", objects.iter().map(|json| json.len() as u64 + 1).sum());
    let result = client.write(path, &objects, &|bytes| bar.set_position(bytes));
    drop(bar);
    let response = result.map_err(|error| match error {
        WriteError::Refused(refusal) => anyhow!(input::locate(documents, &refusal)),
        WriteError::Other(error) => error,
    })?;
    input::warn(documents, &response.warnings);
    Ok(response)
}

/// Like [`send`], for objects that come from no file.
pub fn send_objects(
    client: &Client,
    path: &str,
    objects: &[serde_json::Value],
) -> anyhow::Result<()> {
    let documents: Vec<_> = objects.iter().map(|object| document(object.to_string())).collect();
    send(client, path, &documents)?;
    Ok(())
}

/// Leaves out the objects that were not found.
pub fn print_results(documents: &[Document], response: &WriteResponse) -> anyhow::Result<()> {
    let results = documents
        .iter()
        .zip(&response.results)
        .filter(|(_, result)| *result != Change::NotFound.word())
        .map(|(document, result)| (ObjectHeader::parse(&document.json), result));
    let suffix = if response.forecast.is_some() { " (dry run)" } else { "" };
    if documents.len() <= LINES_MAX {
        return output::print_lines(
            results.map(|(header, result)| format!("{} {result}{suffix}", header.reference())),
        );
    }
    let mut counts: BTreeMap<_, usize> = BTreeMap::new();
    for (header, result) in results {
        *counts.entry((header.kind.to_lowercase(), result)).or_default() += 1;
    }
    output::print_lines(counts.into_iter().map(|((kind, result), count)| {
        let plural = if count == 1 {
            ""
        } else if kind.ends_with('s') {
            "es"
        } else {
            "s"
        };
        format!("{count} {kind}{plural} {result}{suffix}")
    }))
}
