//! The NUL character, which neither Postgres nor a process's arguments can hold.

use serde_json::Value;

use crate::typed::entry;

pub const CAUSE: &str = r#"holds a NUL character; in YAML's double quotes, write "\\0" for \0"#;

fn contains_nul(value: &Value) -> bool {
    match value {
        Value::String(text) => text.contains('\0'),
        Value::Array(items) => items.iter().any(contains_nul),
        Value::Object(fields) => {
            fields.iter().any(|(key, field)| key.contains('\0') || contains_nul(field))
        }
        _ => false,
    }
}

/// Turns every NUL into a space, and returns the path of the first field that had a NUL.
pub fn replace(manifest: &mut Value) -> Option<String> {
    contains_nul(manifest).then(|| replace_under(String::new(), manifest))?
}

fn replace_under(path: String, value: &mut Value) -> Option<String> {
    let mut first = None;
    match value {
        Value::String(text) if text.contains('\0') => {
            *text = text.replace('\0', " ");
            first = Some(path);
        }
        Value::Array(items) => {
            for (at, item) in items.iter_mut().enumerate() {
                first = first.or(replace_under(format!("{path}[{at}]"), item));
            }
        }
        Value::Object(fields) => {
            for (key, mut field) in std::mem::take(fields) {
                let path = entry(&path, &key);
                first = first.or(key.contains('\0').then(|| path.clone()));
                first = first.or(replace_under(path, &mut field));
                fields.insert(key.replace('\0', " "), field);
            }
        }
        _ => {}
    }
    first
}
