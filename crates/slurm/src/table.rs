//! Tables, whose columns a format chooses from a command's fields.

use std::io::{BufWriter, Write};

use anyhow::Context;
use berth_slurm_syntax::flags::Parsed;
use berth_slurm_syntax::formats::{Column, Format};

use crate::output::UsageError;

/// A column of `squeue` or `sinfo`: its letter for `-o`, its names for `-O`, its heading, and its value.
pub type Field<T> = (&'static str, &'static str, &'static str, fn(&T) -> String);

pub struct Table<T: 'static> {
    format: Format,
    fields: Vec<&'static Field<T>>,
}

fn find<T>(fields: &'static [Field<T>], wanted: &str) -> anyhow::Result<&'static Field<T>> {
    let found = fields.iter().find(|(letter, names, ..)| {
        *letter == wanted || names.split_whitespace().any(|name| name == wanted)
    });
    found.with_context(|| format!("Berth does not support the field {wanted:?} in a format"))
}

/// The format of `-O`, or of `-o`, or of that variable, or else `default`.
pub fn chosen_format(
    parsed: &Parsed,
    variable: Option<&str>,
    default: &str,
) -> anyhow::Result<Format> {
    let of_variable = |suffix: &str| {
        variable.and_then(|name| crate::output::variable(&format!("{name}{suffix}")))
    };
    let format =
        match (parsed.get("Format"), parsed.get("format"), of_variable("2"), of_variable("")) {
            (Some(long), ..) => Format::parse_long(long),
            (_, Some(short), ..) => Format::parse(short),
            (_, _, Some(long), _) => Format::parse_long(&long),
            (.., short) => Format::parse(short.as_deref().unwrap_or(default)),
        };
    Ok(format.map_err(|cause| UsageError(format!("Invalid format specification: {cause}")))?)
}

impl<T> Table<T> {
    pub fn new(format: Format, all: &'static [Field<T>]) -> anyhow::Result<Self> {
        let fields = format.columns.iter().map(|column| find(all, &column.field));
        Ok(Self { fields: fields.collect::<anyhow::Result<_>>()?, format })
    }

    /// The letters of its columns, even of those that were chosen by name.
    pub fn letters(&self) -> impl Iterator<Item = &'static str> {
        self.fields.iter().map(|(letter, ..)| *letter)
    }

    pub fn values(&self, row: &T) -> impl Iterator<Item = String> {
        self.fields.iter().map(move |(.., value)| value(row))
    }

    /// Widens the columns of that letter to hold each of `rows`.
    pub fn widen(&mut self, letter: &str, rows: &[T]) {
        for (column, (_, _, _, value)) in self
            .format
            .columns
            .iter_mut()
            .zip(&self.fields)
            .filter(|(column, _)| column.field == letter)
        {
            let widest = rows.iter().map(|row| value(row).len()).max();
            column.width = column.width.map(|width| width.max(widest.unwrap_or(0)));
        }
    }

    pub fn print(&self, rows: &[T], has_heading: bool) -> std::io::Result<()> {
        let mut out = BufWriter::with_capacity(64 << 10, std::io::stdout().lock());
        let mut line = String::new();
        let mut print = |values: &mut dyn Iterator<Item = String>| {
            line.clone_from(&self.format.prefix);
            for (column, value) in self.format.columns.iter().zip(values) {
                column.write(&mut line, &value, None);
            }
            writeln!(out, "{line}")
        };
        if has_heading {
            print(&mut self.fields.iter().map(|(_, _, heading, _)| (*heading).to_owned()))?;
        }
        for row in rows {
            print(&mut self.values(row))?;
        }
        out.flush()
    }
}

/// `keys` is as for `--sort`: letters with commas, each perhaps after `+` or `-`.
pub fn sort<T>(rows: &mut [T], keys: &str, all: &'static [Field<T>]) -> anyhow::Result<()> {
    for key in keys.rsplit(',').filter(|key| !key.is_empty()) {
        let (.., value) = find(all, key.trim_start_matches(['+', '-']))?;
        // Among values that begin with digits, a longer one is a larger one.
        let order = |row: &T| {
            let value = value(row);
            let is_number = value.starts_with(|c: char| c.is_ascii_digit());
            (!is_number, if is_number { value.len() } else { 0 }, value)
        };
        if key.starts_with('-') {
            rows.sort_by_cached_key(|row| std::cmp::Reverse(order(row)));
        } else {
            rows.sort_by_cached_key(order);
        }
    }
    Ok(())
}

/// A column of `sacct` or `sacctmgr`: its heading, which is its name, its width, and its value. A
/// negative width aligns it to the left.
pub type RuledField<T> = (&'static str, i32, fn(&T) -> String);

/// Prints as `sacct` and `sacctmgr` do. A field may be named by a prefix, and the first that fits is meant.
pub fn print_ruled<T>(
    parsed: &Parsed,
    fields: &str,
    all: &[RuledField<T>],
    rows: impl FnOnce() -> anyhow::Result<Vec<T>>,
) -> anyhow::Result<()> {
    let is_parsable = parsed.has("parsable") || parsed.has("parsable2");
    let delimiter = parsed.get("delimiter").unwrap_or("|");
    let mut columns = Vec::new();
    for mut column in Format::parse_fields(fields).map_err(UsageError)?.columns {
        let exact = all.iter().find(|(name, ..)| name.eq_ignore_ascii_case(&column.field));
        let found =
            exact.or(all.iter().find(|(name, ..)| name.to_lowercase().starts_with(&column.field)));
        let field @ (_, width, _) =
            found.with_context(|| format!("Invalid field requested: {:?}", column.field))?;
        if column.width.is_none() {
            (column.width, column.is_right_aligned) =
                (Some(width.unsigned_abs() as usize), *width > 0);
        }
        column.width = column.width.filter(|width| !is_parsable && *width > 0);
        column.suffix = if is_parsable { delimiter } else { " " }.to_owned();
        columns.push((column, field));
    }
    if let Some((last, _)) = columns.last_mut().filter(|_| parsed.has("parsable2")) {
        last.suffix.clear();
    }

    let rows = rows()?;
    let mut out = BufWriter::new(std::io::stdout().lock());
    let mut print = |mark: Option<char>, value: &dyn Fn(&Column, &RuledField<T>) -> String| {
        let mut line = String::new();
        for (column, field) in &columns {
            column.write(&mut line, &value(column, field), mark);
        }
        writeln!(out, "{line}")
    };
    if !parsed.has("noheader") {
        print(None, &|_, (name, ..)| (*name).to_owned())?;
        if !is_parsable {
            print(None, &|column, _| "-".repeat(column.width.unwrap_or(0)))?;
        }
    }
    for row in &rows {
        print(Some('+'), &|_, (.., value)| value(row))?;
    }
    Ok(out.flush()?)
}

/// As `scontrol show` prints one thing: lines of `Key=Value`, and then an empty one.
pub fn print_entity(lines: &[String], is_one_line: bool) -> std::io::Result<()> {
    let lines = Vec::from_iter(lines.iter().map(|line| line.replace(char::is_control, " ")));
    if is_one_line {
        crate::output::print(lines.join(" "))
    } else {
        crate::output::print(format_args!("{}\n", lines.join("\n   ")))
    }
}

/// What `--json` prints: the items under `key`, beside what says who answered.
pub fn print_json(key: &str, items: Vec<serde_json::Value>) -> anyhow::Result<()> {
    let meta = serde_json::json!({"Slurm": {"release": crate::output::SLURM_VERSION}});
    let document = serde_json::json!({"meta": meta, "errors": [], key: items});
    Ok(crate::output::print(serde_json::to_string_pretty(&document)?)?)
}

pub fn or_null(value: Option<impl ToString>) -> String {
    value.map_or("(null)".to_owned(), |value| value.to_string())
}
