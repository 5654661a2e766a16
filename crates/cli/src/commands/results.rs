//! What an apply or a delete did.

use std::collections::BTreeMap;

use berth_api::Changed;
use berth_manifest::Document;
use serde::{Deserialize, Serialize};

use crate::output;

/// Up to this many objects each get a line; more are counted by kind.
const LINES_MAX: usize = 50;

/// Enough of an object to name it.
#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Head {
    pub api_version: String,
    pub kind: String,
    pub metadata: Names,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Names {
    pub name: String,
    pub namespace: Option<String>,
}

impl Head {
    pub fn of(json: &str) -> Self {
        serde_json::from_str(json).unwrap_or_default()
    }

    /// As in `pod/train-0`.
    pub fn reference(&self) -> String {
        format!("{}/{}", self.kind.to_lowercase(), self.metadata.name.escape_debug())
    }
}

/// Leaves out the objects that were not found.
pub fn print(documents: &[Document], changed: &Changed) -> anyhow::Result<()> {
    let found = documents
        .iter()
        .zip(&changed.results)
        .filter(|(_, result)| *result != berth_model::request::Change::NotFound.word());
    let mut results = found.map(|(document, result)| (Head::of(&document.json), result));
    let suffix = if changed.forecast.is_some() { " (dry run)" } else { "" };
    if documents.len() <= LINES_MAX {
        return output::emit(|out| {
            results.try_for_each(|(head, result)| {
                writeln!(out, "{} {result}{suffix}", head.reference())
            })
        });
    }
    let mut counts: BTreeMap<_, usize> = BTreeMap::new();
    results.for_each(|(head, result)| {
        *counts.entry((head.kind.to_lowercase(), result)).or_default() += 1
    });
    output::emit(|out| {
        counts.into_iter().try_for_each(|((kind, result), count)| {
            let plural = if count == 1 {
                ""
            } else if kind.ends_with('s') {
                "es"
            } else {
                "s"
            };
            writeln!(out, "{count} {kind}{plural} {result}{suffix}")
        })
    })
}
