//! Labels of objects.

use std::collections::BTreeMap;

pub type Labels = BTreeMap<String, String>;

/// A selector as kubectl's `-l` takes it: `KEY=VALUE`, `KEY!=VALUE`, `KEY` or `!KEY`, with commas.
#[derive(Clone, Debug, Default)]
pub struct LabelFilter(Vec<LabelTest>);

#[derive(Clone, Debug)]
struct LabelTest {
    key: String,
    /// `None` for any value.
    value: Option<String>,
    is_negated: bool,
}

impl LabelFilter {
    pub fn matches(&self, labels: &Labels) -> bool {
        self.0.iter().all(|LabelTest { key, value, is_negated }| {
            let has_it = labels
                .get(key)
                .is_some_and(|actual| value.as_ref().is_none_or(|value| actual == value));
            has_it != *is_negated
        })
    }
}

impl std::str::FromStr for LabelFilter {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let test = |term: &str| {
            let (key, value, is_negated) = match term.split_once('=') {
                Some((key, value)) => (
                    key.trim_end_matches('!'),
                    Some(value.trim_start_matches('=')),
                    key.ends_with('!'),
                ),
                None => (term.trim_start_matches('!'), None, term.starts_with('!')),
            };
            let (key, value) = (key.trim(), value.map(str::trim));
            let is_word =
                |word: &str| word.chars().all(|c| c.is_ascii_alphanumeric() || "-_./".contains(c));
            if key.is_empty() || !is_word(key) || !value.is_none_or(is_word) {
                return Err(
                    "write KEY=VALUE, KEY!=VALUE, KEY or !KEY, with commas between several",
                );
            }
            Ok(LabelTest { key: key.to_owned(), value: value.map(str::to_owned), is_negated })
        };
        text.split_terminator(',').map(str::trim).map(test).collect::<Result<_, _>>().map(Self)
    }
}

/// How the operators `Gt` and `Lt` compare two values. `None` unless both are integers.
pub(crate) fn compare_numbers(left: &str, right: &str) -> Option<std::cmp::Ordering> {
    Some(left.parse::<i64>().ok()?.cmp(&right.parse().ok()?))
}
