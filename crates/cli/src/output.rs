//! Results to stdout; progress and notes to stderr.

use std::fmt::Display;
use std::io::{self, BufWriter, Write};
use std::time::Duration;

use berth_manifest::render::{LIST_END, LIST_START};
pub use berth_model::time::format_span as span;
use comfy_table::{Table, presets};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;

/// Writes to stdout. A reader that has seen enough, such as `head`, is no error.
pub fn emit(write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> anyhow::Result<()> {
    let mut stdout = BufWriter::new(io::stdout().lock());
    match write(&mut stdout).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(anyhow::Error::new(error).context("writing the output"))
        }
        _ => Ok(()),
    }
}

pub fn print(text: impl Display) -> anyhow::Result<()> {
    emit(|out| writeln!(out, "{text}"))
}

/// Writes and flushes one piece of a stream. Returns false once stdout has no reader.
pub fn print_now(text: impl AsRef<[u8]>) -> anyhow::Result<bool> {
    let mut is_read = false;
    emit(|out| {
        out.write_all(text.as_ref())?;
        out.flush()?;
        is_read = true;
        Ok(())
    })?;
    Ok(is_read)
}

pub fn print_lines(lines: impl IntoIterator<Item = impl Display>) -> anyhow::Result<()> {
    emit(|out| {
        for line in lines {
            writeln!(out, "{line}")?;
        }
        Ok(())
    })
}

pub fn print_json(value: &impl Serialize) -> anyhow::Result<()> {
    print(serde_json::to_string_pretty(value)?)
}

/// A `List`, an item at a time.
pub fn print_json_list(items: impl Iterator<Item = impl Serialize>) -> anyhow::Result<()> {
    emit(|out| {
        out.write_all(LIST_START.as_bytes())?;
        for (position, item) in items.enumerate() {
            out.write_all(if position == 0 { b"\n" } else { b",\n" })?;
            serde_json::to_writer_pretty(&mut *out, &item)?;
        }
        writeln!(out, "\n{LIST_END}")
    })
}

pub fn note(text: impl Display) {
    let _ = writeln!(io::stderr(), "{text}");
}

/// Aligned columns with no rules, like kubectl's.
pub fn table<C: Display>(
    header: &[&str],
    rows: impl IntoIterator<Item = impl IntoIterator<Item = C>>,
) -> String {
    let printable = |cell: C| cell.to_string().replace(char::is_control, " ");
    let mut table = Table::new();
    table.load_style(presets::NOTHING);
    if !header.is_empty() {
        table.set_header(header);
    }
    for row in rows {
        table.add_row(row.into_iter().map(printable));
    }
    for column in table.column_iter_mut() {
        column.set_padding((0, 3));
    }
    table.trim_fmt()
}

/// A table that is printed a few rows at a time. Its columns never narrow.
pub struct GrowingTable {
    header: Vec<&'static str>,
    /// A row of the widest cell of each column, once the header has been printed.
    widest: Option<Vec<String>>,
}

impl GrowingTable {
    pub fn new(header: Vec<&'static str>) -> Self {
        Self { header, widest: None }
    }

    pub fn lines(&mut self, rows: Vec<Vec<String>>) -> String {
        let skipped = usize::from(self.widest.is_some());
        let widest = self
            .widest
            .get_or_insert_with(|| self.header.iter().map(ToString::to_string).collect());
        let text = table(&[], std::iter::once(&*widest).chain(&rows));
        for row in rows {
            for (widest, cell) in widest.iter_mut().zip(row) {
                if cell.len() > widest.len() {
                    *widest = cell;
                }
            }
        }
        text.lines().skip(skipped).map(|line| format!("{line}\n")).collect()
    }
}

/// A bar that is drawn only on a terminal, and cleared when dropped.
pub fn progress(label: &'static str, total: u64) -> ProgressBar {
    let style =
        ProgressStyle::with_template("{spinner} {msg:12} {wide_bar} {percent:>3}% {elapsed}")
            .expect("a valid template");
    let bar = ProgressBar::new(total)
        .with_style(style)
        .with_message(label)
        .with_finish(ProgressFinish::AndClear);
    if !bar.is_hidden() {
        bar.enable_steady_tick(Duration::from_millis(100));
    }
    bar
}

pub fn percent(part: f64, whole: f64) -> String {
    if whole > 0.0 { format!("{:.1}%", 100.0 * part / whole) } else { "-".to_owned() }
}

/// `value` with up to two decimals.
pub fn number(value: f64) -> String {
    ((value * 100.0).round() / 100.0 + 0.0).to_string()
}

pub fn yaml(value: &impl Serialize) -> io::Result<String> {
    serde_saphyr::to_string_with_options(
        value,
        serde_saphyr::ser_options! { prefer_block_scalars: false },
    )
    .map_err(io::Error::other)
}

/// Several documents, as `kubectl apply -f -` takes them.
pub fn print_manifests<'a>(
    objects: impl IntoIterator<Item = &'a serde_json::Value>,
) -> anyhow::Result<()> {
    emit(|out| {
        for object in objects {
            write!(out, "---\n{}", yaml(object)?)?;
        }
        Ok(())
    })
}
