//! Reads Rust source, just well enough to find its identifiers and paths.

use std::path::{Path, PathBuf};

/// At any depth.
pub fn rust_files(dir: &Path) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for entry in dir.read_dir().unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            files.extend(rust_files(&path));
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            files.push(path);
        }
    }
    files
}

pub fn is_word(c: char) -> bool {
    c.is_alphanumeric() || c == '_'
}

/// Words, `::` and single marks. Comments, strings and character literals are left out.
pub fn tokens(source: &str) -> Vec<&str> {
    let mut tokens = Vec::new();
    let mut rest = source.trim_start();
    while let Some(first) = rest.chars().next() {
        if let Some(after) = skip_comment_or_literal(rest) {
            rest = after.trim_start();
            continue;
        }
        let length = if is_word(first) {
            rest.find(|c| !is_word(c)).unwrap_or(rest.len())
        } else if rest.starts_with("::") {
            2
        } else {
            first.len_utf8()
        };
        tokens.push(&rest[..length]);
        rest = rest[length..].trim_start();
    }
    tokens
}

/// What follows the comment or literal that `text` starts with, if it starts with one.
fn skip_comment_or_literal(text: &str) -> Option<&str> {
    let after =
        |start: usize, end: &str| Some(text[start..].split_once(end).map_or("", |(_, rest)| rest));
    if text.starts_with("//") {
        return after(2, "\n");
    }
    if text.starts_with("/*") {
        return after(2, "*/");
    }
    if let Some(raw) = text.strip_prefix('r').or_else(|| text.strip_prefix("br")) {
        let quoted = raw.trim_start_matches('#');
        let end = format!("\"{}", &raw[..raw.len() - quoted.len()]);
        return Some(quoted.strip_prefix('"')?.split_once(&end)?.1);
    }
    let mut chars = text.chars();
    let quote = chars.next().filter(|first| ['"', '\''].contains(first))?;
    let is_lifetime =
        quote == '\'' && !text.starts_with("'\\") && text.chars().nth(2) != Some('\'');
    if is_lifetime {
        return None;
    }
    while let Some(c) = chars.next() {
        if c == quote {
            break;
        }
        if c == '\\' {
            chars.next();
        }
    }
    Some(chars.as_str())
}

#[test]
fn comments_and_literals_are_not_tokens() {
    let source = r##"a::b("x\"", r#"y""#, '"', '\'', &'c run) // z"##;
    assert_eq!(tokens(source).concat(), "a::b(,,,,&'crun)");
}
