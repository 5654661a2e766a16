//! `slurm.conf`, `gres.conf`, and what `sacctmgr` dumps or lists, as entries of keys and values.

use super::table::Header;
use super::{Origin, ReadError};

const DUMPED: [&str; 5] = ["Cluster", "Parent", "Account", "User", "QOS"];

/// One line. Its first key says what it is, such as `PartitionName` or `Account`.
#[derive(Clone)]
pub struct Entry {
    pub origin: Origin,
    pub fields: Vec<(String, String)>,
}

fn dumped(line: &str) -> Option<(&str, &str)> {
    let (kind, rest) = line.split_once('-')?;
    DUMPED
        .into_iter()
        .find(|known| known.eq_ignore_ascii_case(kind.trim()))
        .map(|kind| (kind, rest.trim()))
}

pub fn is_config(text: &str) -> bool {
    let first = text.lines().map(str::trim).find(|line| !line.is_empty() && !line.starts_with('#'));
    let first = first.unwrap_or_default();
    let key = first.split_once('=').map(|(key, _)| key.trim());
    key.is_some_and(|key| !key.is_empty() && key.chars().all(|c| c.is_ascii_alphanumeric()))
        || dumped(first).is_some_and(|_| first.contains(" - "))
        || first.to_lowercase().starts_with("include ")
}

/// Splits at `is_separator` outside quotes, which are dropped, up to any comment.
fn words(line: &str, is_separator: fn(char) -> bool) -> Result<Vec<String>, String> {
    let mut words = vec![String::new()];
    let mut quote = None;
    for c in line.chars() {
        let word = words.last_mut().expect("there is always a word");
        match quote {
            Some(open) if c == open => quote = None,
            None if c == '"' || c == '\'' => quote = Some(c),
            None if c == '#' => break,
            None if is_separator(c) => words.push(String::new()),
            _ => word.push(c),
        }
    }
    words.retain(|word| !word.trim().is_empty());
    quote.map_or(Ok(words), |open| Err(format!("a {open} is not closed")))
}

fn fields_of(line: &str) -> Result<Vec<(String, String)>, String> {
    let mut fields: Vec<(String, String)> = Vec::new();
    if let Some((kind, rest)) = dumped(line) {
        for word in words(rest, |c| c == ':')? {
            match (fields.last_mut(), word.split_once('=')) {
                (None, _) => fields.push((kind.to_owned(), word.trim().to_owned())),
                // A time has colons, and so has a typed GPU: `GrpTRES=gres/gpu:a100=2`.
                (Some((_, value)), pair)
                    if pair.is_none()
                        || value.rsplit(',').next().is_some_and(|last| {
                            last.starts_with("gres/") && !last.contains('=')
                        }) =>
                {
                    *value += &format!(":{word}");
                }
                (_, pair) => fields.extend(
                    pair.map(|(key, value)| (key.trim().to_owned(), value.trim().to_owned())),
                ),
            }
        }
        return Ok(fields);
    }
    if let Some((word, file)) = line
        .split_once(char::is_whitespace)
        .filter(|(word, _)| word.eq_ignore_ascii_case("include"))
    {
        return Ok(vec![(word.to_owned(), file.trim().to_owned())]);
    }
    let joined = Vec::from_iter(line.split('=').map(str::trim_end)).join("=");
    for word in words(&joined, char::is_whitespace)? {
        match (word.split_once('='), fields.last_mut()) {
            (None, Some((_, value))) if value.is_empty() => *value = word,
            (Some((key, value)), _) => fields.push((key.to_owned(), value.to_owned())),
            (None, _) => return Err(format!("{word:.40?} is not KEY=VALUE")),
        }
    }
    Ok(fields)
}

pub fn read(origin: &Origin, text: &str, entries: &mut Vec<Entry>) -> Result<(), ReadError> {
    let mut lines = text.lines().map(str::trim).zip(1..);
    while let Some((line, number)) = lines.next() {
        let mut line = line.to_owned();
        while line.ends_with('\\') && !line.starts_with('#') {
            line.pop();
            line += lines.next().map_or("", |(next, _)| next);
        }
        let origin = origin.at(number);
        match fields_of(&line) {
            Ok(fields) if fields.is_empty() => {}
            Ok(fields) => entries.push(Entry { origin, fields }),
            Err(cause) => return Err(ReadError { origin, cause }),
        }
    }
    Ok(())
}

/// Of `sacctmgr --parsable2 show qos`, or `show associations`.
pub fn is_table_header(columns: &[String]) -> bool {
    let has = |name: &str| columns.iter().any(|column| column == name);
    (has("name") && has("priority")) || (has("account") && has("user") && has("share"))
}

/// Gives each row the entries that a dump would have for it.
pub fn read_table(
    origin: &Origin,
    header: &Header,
    entries: &mut Vec<Entry>,
) -> Result<(), ReadError> {
    const NAMING: [&str; 5] = ["name", "cluster", "account", "user", "par_name"];
    header.each_row(origin, |origin, row| {
        let mut add = |kind: &str, name: &str, others: Vec<(String, String)>| {
            let fields = [(kind.to_owned(), name.to_owned())].into_iter().chain(others).collect();
            entries.push(Entry { origin: origin.clone(), fields });
        };
        let others = header
            .columns()
            .filter(|column| !NAMING.contains(column) && !row.text(column).is_empty());
        let others =
            others.map(|column| (column.replace('_', ""), row.text(column).to_owned())).collect();
        match (row.text("account"), row.text("user")) {
            ("", _) => add("QOS", row.text("name"), others),
            (account, "") => {
                add("Parent", row.text("par_name"), Vec::new());
                add("Account", account, others);
            }
            (account, user) => {
                add("Parent", account, Vec::new());
                add("User", user, others);
            }
        }
        Ok(())
    })
}
