//! The formats of tables: `-o` and `-O` of `squeue` and `sinfo`, and the fields of `sacct`.

use crate::digits;

const WIDTH_MAX: usize = 10_000;
const LONG_WIDTH: usize = 20;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Column {
    /// A letter, or a name in lower case.
    pub field: String,
    /// `None` for as wide as each value.
    pub width: Option<usize>,
    pub is_right_aligned: bool,
    /// The text that follows it.
    pub suffix: String,
}

#[derive(Debug, Default, PartialEq)]
pub struct Format {
    pub prefix: String,
    pub columns: Vec<Column>,
}

fn parse_width(text: &str) -> Result<usize, String> {
    let width = digits(text).filter(|width| *width <= WIDTH_MAX);
    width.ok_or_else(|| format!("{text:.40?} is not a width up to {WIDTH_MAX}"))
}

/// `[.][WIDTH]` at the start of `text`, and what follows it.
fn layout(text: &str) -> Result<(Column, &str), String> {
    let is_right_aligned = text.starts_with('.');
    let text = text.strip_prefix('.').unwrap_or(text);
    let rest = text.trim_start_matches(|c: char| c.is_ascii_digit());
    let width = Some(&text[..text.len() - rest.len()]).filter(|digits| !digits.is_empty());
    let width = width.map(parse_width).transpose()?;
    Ok((Column { width, is_right_aligned, ..Column::default() }, rest))
}

impl Format {
    /// `%.18i %j`
    pub fn parse(text: &str) -> Result<Self, String> {
        let mut parts = text.split('%');
        let prefix = parts.next().unwrap_or_default().to_owned();
        let column = |part| {
            let (column, rest) = layout(part)?;
            let letter = rest.chars().next().filter(char::is_ascii_alphabetic);
            let letter =
                letter.ok_or_else(|| format!("a letter must follow the % of %{part:.40}"))?;
            let width = column.width.filter(|width| *width > 0);
            Ok(Column { field: letter.to_string(), suffix: rest[1..].to_owned(), width, ..column })
        };
        Ok(Self { prefix, columns: parts.map(column).collect::<Result<_, String>>()? })
    }

    /// `JobID:.18,Name:|`
    pub fn parse_long(text: &str) -> Result<Self, String> {
        let column = |part: &str| {
            let (name, rest) =
                part.split_once(':').map_or((part, None), |(name, rest)| (name, Some(rest)));
            let (column, suffix) = layout(rest.unwrap_or_default())?;
            let width = if rest.is_some() {
                column.width.filter(|width| *width > 0)
            } else {
                Some(LONG_WIDTH)
            };
            Ok(Column {
                field: name.trim().to_lowercase(),
                suffix: suffix.to_owned(),
                width,
                ..column
            })
        };
        let columns = text.split(',').filter(|part| !part.is_empty()).map(column);
        Ok(Self { prefix: String::new(), columns: columns.collect::<Result<_, String>>()? })
    }

    /// `JobID,State%20,NodeList%-256`. A column with no width is to have its field's.
    pub fn parse_fields(text: &str) -> Result<Self, String> {
        let column = |part: &str| {
            let (name, width) =
                part.split_once('%').map_or((part, None), |(name, width)| (name, Some(width)));
            Ok(Column {
                field: name.to_lowercase(),
                width: width
                    .map(|width| parse_width(width.strip_prefix('-').unwrap_or(width)))
                    .transpose()?,
                is_right_aligned: !width.is_some_and(|width| width.starts_with('-')),
                suffix: String::new(),
            })
        };
        let columns = text.split(',').map(str::trim).filter(|part| !part.is_empty()).map(column);
        Ok(Self { prefix: String::new(), columns: columns.collect::<Result<_, String>>()? })
    }
}

impl Column {
    /// Adds `value` and the suffix to `line`. What is too wide is cut, and ends in `cut_mark`.
    ///
    /// A control character would let a job's name forge a row, or drive a terminal.
    pub fn write(&self, line: &mut String, value: &str, cut_mark: Option<char>) {
        let length = value.chars().count();
        let width = self.width.unwrap_or(length);
        let padding = std::iter::repeat_n(' ', width.saturating_sub(length));
        let mark = cut_mark.filter(|_| length > width && width > 0);
        let shown = value.chars().take(width - usize::from(mark.is_some())).chain(mark);
        let shown = shown.map(|c| if c.is_control() { ' ' } else { c });
        if self.is_right_aligned {
            line.extend(padding.chain(shown));
        } else {
            line.extend(shown.chain(padding));
        }
        line.push_str(&self.suffix);
    }
}
