//! A CSV table, also as a spreadsheet saves it.

use std::time::Duration;

use csv::StringRecord;

use super::{Origin, ReadError};

const SEPARATORS: [u8; 4] = [b',', b';', b'\t', b'|'];
/// Titles and blank rows may come before the header.
const HEADER_WITHIN_LINES: usize = 50;
const HEADER_BYTES_MAX: usize = 1 << 16;

pub struct Header<'a> {
    columns: Vec<String>,
    separator: u8,
    has_quotes: bool,
    line: u64,
    /// The text from the header on.
    table: &'a str,
}

fn reader(text: &str, separator: u8, has_quotes: bool) -> csv::Reader<&[u8]> {
    let mut builder = csv::ReaderBuilder::new();
    builder
        .quoting(has_quotes)
        .delimiter(separator)
        .has_headers(false)
        .flexible(true)
        .trim(csv::Trim::All);
    builder.from_reader(text.as_bytes())
}

/// A space after the separator hides the quotes from the CSV parser.
fn unquoted(cell: &str) -> &str {
    cell.trim_matches(['"', '\u{feff}']).trim()
}

fn column_name(cell: &str) -> String {
    unquoted(cell).to_lowercase().replace([' ', '-'], "_")
}

/// The first row whose columns `is_known`.
pub fn find_header(text: &str, is_known: fn(&[String]) -> bool) -> Option<Header<'_>> {
    let mut offset = 0;
    let mut line = 1;
    for row in text.split_inclusive(['\n', '\r']).take(2 * HEADER_WITHIN_LINES) {
        let begins_manifest = ["apiVersion", "kind:", "{", "- "]
            .iter()
            .any(|start| row.trim_start().starts_with(start));
        if begins_manifest || row.len() > HEADER_BYTES_MAX {
            return None;
        }
        for separator in SEPARATORS.into_iter().filter(|_| !row.starts_with('#')) {
            let cells = reader(row, separator, true)
                .into_records()
                .next()
                .and_then(Result::ok)
                .unwrap_or_default();
            let columns: Vec<String> = cells.iter().map(column_name).collect();
            if is_known(&columns) {
                return Some(Header {
                    columns,
                    separator,
                    has_quotes: true,
                    line,
                    table: &text[offset..],
                });
            }
        }
        offset += row.len();
        line += u64::from(row.ends_with('\n'));
    }
    None
}

impl Header<'_> {
    pub fn has(&self, column: &str) -> bool {
        self.columns.iter().any(|name| name == column)
    }

    pub fn columns(&self) -> impl Iterator<Item = &str> {
        self.columns.iter().map(String::as_str)
    }

    /// Slurm quotes nothing, so a quote in a job's name is only a character. A spreadsheet that has saved
    /// the table again has chosen another separator.
    pub fn without_quotes(self) -> Self {
        Self { has_quotes: self.separator != b'|', ..self }
    }

    pub fn refuse(&self, origin: &Origin, cause: String) -> ReadError {
        ReadError { origin: origin.at(self.line), cause }
    }

    /// Refuses a column that is given twice, and gives a warning for each that is not `known`.
    pub fn check_columns(&self, origin: &Origin, known: &[&str]) -> Result<Vec<String>, ReadError> {
        let mut seen = berth_model::HashSet::default();
        let mut warnings = Vec::new();
        for column in self.columns.iter().filter(|column| !column.is_empty()) {
            if !seen.insert(column) {
                return Err(self.refuse(origin, format!("the column {column:?} is given twice")));
            }
            if !known.contains(&column.as_str()) {
                let hint = crate::typed::suggestion(column, known.iter().copied());
                warnings.push(format!(
                    "{}: the column {column:?} is ignored{hint}",
                    origin.at(self.line)
                ));
            }
        }
        Ok(warnings)
    }

    /// Gives `take` each row that is not blank, a comment or the header again.
    pub fn each_row(
        &self,
        origin: &Origin,
        mut take: impl FnMut(Origin, Row) -> Result<(), ReadError>,
    ) -> Result<(), ReadError> {
        for record in reader(self.table, self.separator, self.has_quotes).into_records().skip(1) {
            let cells = record
                .map_err(|error| ReadError { origin: origin.clone(), cause: error.to_string() })?;
            let is_blank = cells.iter().all(str::is_empty);
            let is_comment = cells.get(0).is_some_and(|first| first.starts_with('#'));
            let repeats_header =
                cells.iter().zip(&self.columns).all(|(cell, column)| column_name(cell) == *column);
            if !(is_blank || is_comment || repeats_header) {
                take(
                    origin.at(self.line_of(&cells)),
                    Row { columns: &self.columns, cells: &cells },
                )?;
            }
        }
        Ok(())
    }

    /// The parser positions a record at the end of the previous record, before any blank lines.
    fn line_of(&self, cells: &StringRecord) -> u64 {
        let Some(position) = cells.position() else { return self.line };
        let gap = self.table.as_bytes()[position.byte() as usize..]
            .iter()
            .take_while(|b| b"\r\n".contains(b));
        self.line + position.line() - 1 + gap.filter(|byte| **byte == b'\n').count() as u64
    }
}

pub struct Row<'a> {
    columns: &'a [String],
    cells: &'a StringRecord,
}

impl Row<'_> {
    pub fn check_width(&self) -> Result<(), String> {
        if self.cells.iter().skip(self.columns.len()).all(str::is_empty) {
            return Ok(());
        }
        Err(format!("has {} cells, but the header has {}", self.cells.len(), self.columns.len()))
    }

    pub fn text(&self, column: &str) -> &str {
        let position = self.columns.iter().position(|name| name == column);
        position.and_then(|position| self.cells.get(position)).map_or("", unquoted)
    }

    /// As [`Self::text`], where the column `free` may hold separators.
    pub fn text_beside(&self, free: &str, column: &str) -> &str {
        let position = |wanted: &str| self.columns.iter().position(|name| name == wanted);
        match position(free).zip(position(column)).filter(|(free, wanted)| free < wanted) {
            Some((_, wanted)) => self
                .cells
                .get(wanted + self.cells.len().saturating_sub(self.columns.len()))
                .map_or("", unquoted),
            None => self.text(column),
        }
    }

    /// `4000.0` and `4.0E+03` are 4000, but `4.000` and `4,000` are refused: they are 4 in some countries.
    pub fn number(&self, column: &str) -> Result<u64, String> {
        let text = self.text(column);
        let digits = match text.split_once(['.', ',']) {
            Some((whole, "0" | "00")) => whole,
            _ => text,
        };
        let scientific = || {
            let number = text.contains(['e', 'E']).then(|| decimal(text))??;
            (number.fract() == 0.0 && number < EXACT_MAX).then_some(number as u64)
        };
        digits.parse().or_else(|error: std::num::ParseIntError| match error.kind() {
            std::num::IntErrorKind::Empty => Err(format!("{column}: is empty")),
            std::num::IntErrorKind::PosOverflow => Err(format!("{column}: {text:.40} is too large")),
            _ => scientific().ok_or_else(|| {
                format!("{column}: {text:.40?} is not a whole number of 0 or more in plain digits, such as 4000")
            }),
        })
    }

    /// Rounds to milliseconds. `1,500` is refused, since it is either 1.5 or 1500.
    pub fn seconds(&self, column: &str) -> Result<Duration, String> {
        let text = self.text(column);
        let is_grouped = text.split_once(',').is_some_and(|(_, rest)| rest.len() == 3);
        match decimal(text).filter(|_| !is_grouped).map(|seconds| (seconds * 1000.0).round()) {
            Some(millis) if millis < EXACT_MAX => Ok(Duration::from_millis(millis as u64)),
            Some(_) => Err(format!("{column}: {text:.40} is too large")),
            None => {
                Err(format!("{column}: {text:.40?} is not a number of seconds, such as 90 or 0.5"))
            }
        }
    }
}

/// Below this, an `f64` holds every whole number.
const EXACT_MAX: f64 = (1_u64 << 53) as f64;

/// Parses a number of 0 or more, with a decimal point or a decimal comma.
fn decimal(text: &str) -> Option<f64> {
    text.replacen(',', ".", 1)
        .parse()
        .ok()
        .filter(|number: &f64| number.is_finite() && *number >= 0.0)
}
