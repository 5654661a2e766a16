//! Command lines, by the rules of `getopt_long`.
//!
//! A table lists flags with spaces between them. Each is its long name, then `/` and its letter if it
//! has one, then `=` if it takes a value or `?` if it may: `account/A= hold/H exclusive?`.

#[derive(Clone, Copy, PartialEq)]
enum Value {
    None,
    Required,
    Optional,
}

#[derive(Clone, Copy)]
struct Flag {
    name: &'static str,
    letter: Option<char>,
    value: Value,
    is_refused: bool,
}

/// The flags of one command. Those that Berth refuses are known too, so that they are refused by name,
/// and so that a prefix is as ambiguous as in Slurm.
pub struct Flags(Vec<Flag>);

#[derive(Debug, Default, PartialEq)]
pub struct Parsed {
    /// In order, each by its long name. One with no value has an empty one.
    pub flags: Vec<(&'static str, String)>,
    pub operands: Vec<String>,
}

impl Parsed {
    /// The last wins.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.flags.iter().rev().find(|(flag, _)| *flag == name).map(|(_, value)| value.as_str())
    }

    pub fn has(&self, name: &str) -> bool {
        self.get(name).is_some()
    }

    /// The items, between commas, of every use of the flag.
    pub fn list(&self, name: &str) -> Vec<&str> {
        let values = self.flags.iter().filter(|(flag, _)| *flag == name);
        values
            .flat_map(|(_, value)| value.split(','))
            .map(str::trim)
            .filter(|item| !item.is_empty())
            .collect()
    }
}

fn flag(entry: &'static str, is_refused: bool) -> Flag {
    let value = match entry.chars().last() {
        Some('=') => Value::Required,
        Some('?') => Value::Optional,
        _ => Value::None,
    };
    let entry = entry.trim_end_matches(['=', '?']);
    let (name, letter) = entry.split_once('/').unwrap_or((entry, ""));
    Flag { name, letter: letter.chars().next(), value, is_refused }
}

impl Flags {
    pub fn new(accepted: &[&'static str], refused: &[&'static str]) -> Self {
        let of = |tables: &[&'static str], is_refused| {
            let entries = tables.iter().flat_map(|table| table.split_whitespace());
            Vec::from_iter(entries.map(|entry| flag(entry, is_refused)))
        };
        Self([of(accepted, false), of(refused, true)].concat())
    }

    /// The flags that are accepted, as `--help` lists them.
    pub fn usage(&self) -> Vec<String> {
        let mut accepted = Vec::from_iter(self.0.iter().filter(|flag| !flag.is_refused));
        accepted.sort_by_key(|flag| flag.name);
        let describe = |flag: &Flag| {
            let letter = flag.letter.map_or("   ".to_owned(), |letter| format!("-{letter},"));
            let value = match flag.value {
                Value::None => "",
                Value::Required => "=VALUE",
                Value::Optional => "[=VALUE]",
            };
            format!("{letter} --{}{value}", flag.name)
        };
        accepted.into_iter().map(describe).collect()
    }

    /// The long name of the flag that a variable such as `SBATCH_JOB_NAME` would set, if there is one.
    pub fn named(&self, name: &str) -> Option<Result<&'static str, String>> {
        let flag = self.0.iter().find(|flag| flag.name == name)?;
        Some(check(*flag).map(|flag| flag.name))
    }

    fn by_prefix(&self, prefix: &str) -> Result<Flag, String> {
        let exact = self.0.iter().find(|flag| flag.name == prefix);
        let begun = Vec::from_iter(self.0.iter().filter(|flag| flag.name.starts_with(prefix)));
        match (exact, &begun[..]) {
            (Some(flag), _) | (None, &[flag]) => check(*flag),
            (None, []) => Err(format!("unrecognized option '--{prefix}'")),
            (None, all) => {
                let names = Vec::from_iter(all.iter().map(|flag| format!("--{}", flag.name)));
                Err(format!("option '--{prefix}' is ambiguous: it could be {}", names.join(", ")))
            }
        }
    }

    /// With `ends_at_operand`, the first operand is a command, and the rest are its own arguments.
    pub fn parse(&self, words: &[String], ends_at_operand: bool) -> Result<Parsed, String> {
        let mut parsed = Parsed::default();
        let mut words = words.iter();
        while let Some(word) = words.next() {
            let mut next = |flag: Flag| {
                words
                    .next()
                    .cloned()
                    .ok_or(format!("option '--{}' requires an argument", flag.name))
            };
            if word == "--" {
                break;
            } else if let Some(long) = word.strip_prefix("--") {
                let (name, given) =
                    long.split_once('=').map_or((long, None), |(name, value)| (name, Some(value)));
                let flag = self.by_prefix(name)?;
                let value = match (flag.value, given) {
                    (Value::None, Some(_)) => {
                        return Err(format!("option '--{}' doesn't allow an argument", flag.name));
                    }
                    (Value::Required, None) => next(flag)?,
                    (_, given) => given.unwrap_or_default().to_owned(),
                };
                parsed.flags.push((flag.name, value));
            } else if let Some(letters) =
                word.strip_prefix('-').filter(|letters| !letters.is_empty())
            {
                for (at, letter) in letters.char_indices() {
                    let flag = self.0.iter().find(|flag| flag.letter == Some(letter));
                    let flag = check(*flag.ok_or(format!("invalid option -- '{letter}'"))?)?;
                    let value = match (flag.value, &letters[at + letter.len_utf8()..]) {
                        (Value::None, _) => String::new(),
                        (Value::Required, "") => next(flag)?,
                        (_, rest) => rest.to_owned(),
                    };
                    parsed.flags.push((flag.name, value));
                    if flag.value != Value::None {
                        break;
                    }
                }
            } else {
                parsed.operands.push(word.clone());
                if ends_at_operand {
                    break;
                }
            }
        }
        parsed.operands.extend(words.cloned());
        Ok(parsed)
    }
}

fn check(flag: Flag) -> Result<Flag, String> {
    if flag.is_refused {
        return Err(format!("Berth does not support --{}", flag.name));
    }
    Ok(flag)
}
