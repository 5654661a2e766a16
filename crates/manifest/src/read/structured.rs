//! YAML and JSON: several documents, Lists, or both.

use berth_model::limits;
use serde_json::Value;
use serde_saphyr::Spanned;

use super::bounded::TopLevel;
use super::{Input, Origin, ReadError};

pub fn read(origin: &Origin, text: &str, input: &mut Input) -> Result<(), ReadError> {
    if !text.trim_start().starts_with(['{', '[']) {
        return read_yaml(origin, text, input);
    }
    let documents = input.documents.len();
    let json_bytes = input.json_bytes;
    match read_json(origin, text, input) {
        // YAML in flow style begins the same way.
        Err(JsonError::Syntax(as_json)) => {
            input.documents.truncate(documents);
            input.json_bytes = json_bytes;
            let is_json = origin.file.ends_with(".json");
            read_yaml(origin, text, input)
                .map_err(|as_yaml| if is_json { as_json } else { as_yaml })
        }
        Err(JsonError::Content(error)) => Err(error),
        Ok(()) => Ok(()),
    }
}

enum JsonError {
    Syntax(ReadError),
    Content(ReadError),
}

fn read_json(origin: &Origin, text: &str, input: &mut Input) -> Result<(), JsonError> {
    for (number, document) in serde_json::Deserializer::from_str(text).into_iter().enumerate() {
        let document = document.map_err(|error| {
            let described =
                ReadError { origin: origin.at(error.line() as u64), cause: error.to_string() };
            if error.is_data() {
                JsonError::Content(described)
            } else {
                JsonError::Syntax(described)
            }
        })?;
        let item = (number > 0).then_some(number + 1);
        add(Origin { item, ..origin.clone() }, document, input).map_err(JsonError::Content)?;
    }
    Ok(())
}

fn read_yaml(origin: &Origin, text: &str, input: &mut Input) -> Result<(), ReadError> {
    // The parser's own budgets are sized for settings files; `bounded` enforces Berth's limits.
    let options = serde_saphyr::options! {
        strict_booleans: true,
        legacy_octal_numbers: true,
        with_snippet: false,
        emit_comments: false,
        alias_limits: serde_saphyr::alias_limits! { max_total_replayed_events: limits::EXPANDED_BYTES / 4 },
        budget: serde_saphyr::budget! {
            max_depth: limits::NESTING + 4,
            max_reader_input_bytes: None,
            max_events: usize::MAX,
            max_nodes: usize::MAX,
            max_documents: usize::MAX,
            max_aliases: usize::MAX,
            max_anchors: limits::OBJECTS * 4,
            max_merge_keys: usize::MAX,
            max_total_scalar_bytes: usize::MAX,
            max_recorded_anchor_events: limits::OBJECTS * 20,
            enforce_alias_anchor_ratio: false,
        },
    };
    let mut bytes = text.as_bytes();
    for document in serde_saphyr::read_with_options::<_, Spanned<TopLevel>>(&mut bytes, options) {
        let document = document.map_err(|error| {
            let line = error.location().map(|location| location.line());
            let cause = error.render_with_formatter(&serde_saphyr::UserMessageFormatter);
            ReadError { origin: Origin { line, ..origin.clone() }, cause }
        })?;
        add(origin.at(document.referenced.line()), document.value, input)?;
    }
    Ok(())
}

fn add(
    origin: Origin,
    TopLevel { value, items }: TopLevel,
    input: &mut Input,
) -> Result<(), ReadError> {
    let kind = value["kind"].as_str();
    let item_kind = kind.and_then(|kind| kind.strip_suffix("List"));
    if item_kind.is_none() && (kind.is_some() || items.is_none()) {
        return match value {
            Value::Null => Ok(()),
            Value::Object(_) => input.push(origin, value.to_string()),
            _ => {
                let cause = "is not a Kubernetes object in YAML or JSON, nor a trace in CSV (whose header has \
                             the columns cpu_milli and memory_mib)";
                Err(ReadError { origin, cause: cause.to_owned() })
            }
        };
    }
    if items.is_none() && value.get("items").is_none_or(|items| !items.is_null()) {
        return Err(ReadError {
            origin,
            cause: "a List needs `items`, a list of objects".to_owned(),
        });
    }
    for (number, mut json) in items.into_iter().flatten().enumerate() {
        // The API server's own lists, such as a PodList, do not repeat the kind in each item.
        if let Some(kind) = item_kind.filter(|kind| !kind.is_empty())
            && let Ok(Value::Object(mut item)) = serde_json::from_str(&json)
        {
            item.entry("kind").or_insert(kind.into());
            item.entry("apiVersion").or_insert(value["apiVersion"].clone());
            json = Value::Object(item).to_string();
        }
        input.push(Origin { line: None, item: Some(number + 1), ..origin.clone() }, json)?;
    }
    Ok(())
}
