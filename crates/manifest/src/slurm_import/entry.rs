//! One line of Slurm's files while it is converted. What is not taken from it is reported.

use berth_slurm_syntax::times;

use crate::read::slurm_config::Entry;
use crate::{Origin, ReadError};

/// Values that ask for nothing.
const UNSET: [&str; 9] = ["", "all", "no", "none", "unlimited", "infinite", "-1", "0", "off"];
/// Values that say what Berth does anyway.
const USUAL: [(&str, &str); 9] = [
    ("gracetime", "00:00:00"),
    ("preemptmode", "cluster"),
    ("preemptmode", "requeue"),
    ("usagefactor", "1.000000"),
    ("qos", "normal"),
    ("minnodes", "1"),
    ("prioritytier", "1"),
    ("priorityjobfactor", "1"),
    ("weight", "1"),
];

pub struct Source {
    pub origin: Origin,
    /// In lower case, such as `partitionname`.
    pub kind: String,
    pub name: String,
    label: String,
    fields: Vec<(String, String)>,
}

impl Source {
    /// Its own fields override `defaults`.
    pub fn new(entry: Entry, defaults: &[(String, String)]) -> Self {
        let mut fields = entry.fields;
        let (kind, name) = fields.remove(0);
        let mut source = Self {
            origin: entry.origin,
            label: format!("{kind} {name:.80?}"),
            kind: kind.to_lowercase(),
            name,
            fields,
        };
        source.inherit(defaults);
        source
    }

    pub fn inherit(&mut self, defaults: &[(String, String)]) {
        let given: berth_model::HashSet<String> =
            self.fields.iter().map(|(key, _)| key.to_lowercase()).collect();
        self.fields.extend(
            defaults.iter().filter(|(key, _)| !given.contains(&key.to_lowercase())).cloned(),
        );
    }

    /// Takes any of `keys` whose value `is_usual`.
    pub fn take_if(&mut self, keys: &[&str], is_usual: impl Fn(&str) -> bool) {
        self.fields.retain(|(key, value)| {
            !(keys.iter().any(|wanted| key.eq_ignore_ascii_case(wanted)) && is_usual(value))
        });
    }

    pub fn fields(&self) -> &[(String, String)] {
        &self.fields
    }

    /// The value of any of `keys`.
    pub fn take(&mut self, keys: &[&str]) -> Option<String> {
        let taken = self
            .fields
            .extract_if(.., |(key, _)| keys.iter().any(|wanted| key.eq_ignore_ascii_case(wanted)));
        taken.last().map(|(_, value)| value)
    }

    pub fn refuse(&self, field: &str, cause: impl std::fmt::Display) -> ReadError {
        ReadError {
            origin: self.origin.clone(),
            cause: format!("{}: {field}: {cause}", self.label),
        }
    }

    pub fn take_number(&mut self, keys: &[&str]) -> Result<Option<u64>, ReadError> {
        let parse = |text: String| {
            text.parse::<u32>()
                .map(u64::from)
                .map_err(|_| format!("{text:.40?} is not a whole number"))
        };
        self.take(keys).map(parse).transpose().map_err(|cause| self.refuse(keys[0], cause))
    }

    /// As a Queue has it.
    pub fn take_time(&mut self, keys: &[&str]) -> Result<Option<String>, ReadError> {
        let Some(text) = self.take(keys).filter(|text| !text.eq_ignore_ascii_case("none")) else {
            return Ok(None);
        };
        let seconds = times::parse_limit(&text)
            .map_err(|cause| self.refuse(keys[0], format!("{text:.40?}: {cause}")))?;
        Ok(seconds.map(|seconds| {
            if seconds % 3600 == 0 {
                format!("{}h", seconds / 3600)
            } else {
                format!("{}m", seconds / 60)
            }
        }))
    }

    pub fn warning(&self, message: impl std::fmt::Display) -> String {
        format!("{}: {}: {message}", self.origin, self.label)
    }

    pub fn leftovers(&self) -> Vec<String> {
        let asks = |(key, value): &&(String, String)| asks_for_something(key, value);
        let ignored = |(key, value): &(String, String)| {
            self.warning(format_args!(
                "{key} is {value:.80?}, but Berth does not support it and ignores it"
            ))
        };
        self.fields.iter().filter(asks).map(ignored).collect()
    }
}

pub fn asks_for_something(key: &str, value: &str) -> bool {
    let key = key.to_lowercase();
    let value = value.to_lowercase();
    !UNSET.contains(&&*value) && !value.ends_with("/none") && !USUAL.contains(&(&*key, &*value))
}
