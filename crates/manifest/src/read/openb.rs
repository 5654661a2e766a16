//! The CSV files of Alibaba's openb trace, also as a spreadsheet saves them.

use berth_model::{WHOLE_MILLI, names};
use csv::StringRecord;
use serde_json::{Value, json};

use super::{Input, Origin, ReadError, ReadOptions};

const SEPARATORS: [u8; 4] = [b',', b';', b'\t', b'|'];
/// Titles and blank rows may come before the header.
const HEADER_WITHIN_LINES: usize = 50;
const HEADER_BYTES_MAX: usize = 1 << 16;
const NODE_COLUMNS: [&str; 4] = ["sn", "cpu_milli", "memory_mib", "gpu"];
const POD_COLUMNS: [&str; 5] = ["name", "cpu_milli", "memory_mib", "num_gpu", "gpu_milli"];
const TIME_COLUMNS: [&str; 2] = ["creation_time", "deletion_time"];
const OTHER_COLUMNS: [&str; 5] = ["model", "gpu_spec", "qos", "pod_phase", "scheduled_time"];

pub struct Header<'a> {
    columns: Vec<String>,
    separator: u8,
    line: u64,
    /// The header and all that follows it.
    table: &'a str,
}

fn reader(text: &str, separator: u8) -> csv::Reader<&[u8]> {
    let mut builder = csv::ReaderBuilder::new();
    builder.delimiter(separator).has_headers(false).flexible(true).trim(csv::Trim::All);
    builder.from_reader(text.as_bytes())
}

/// A space after the separator hides the quotes from the CSV parser.
fn unquoted(cell: &str) -> &str {
    cell.trim_matches(['"', '\u{feff}']).trim()
}

fn column_name(cell: &str) -> String {
    unquoted(cell).to_lowercase().replace([' ', '-'], "_")
}

pub fn find_header(text: &str) -> Option<Header<'_>> {
    let (mut offset, mut line) = (0, 1);
    for row in text.split_inclusive(['\n', '\r']).take(2 * HEADER_WITHIN_LINES) {
        let begins_manifest = ["apiVersion", "kind:", "{", "- "]
            .iter()
            .any(|start| row.trim_start().starts_with(start));
        if begins_manifest || row.len() > HEADER_BYTES_MAX {
            return None;
        }
        for separator in SEPARATORS.into_iter().filter(|_| !row.starts_with('#')) {
            let cells = reader(row, separator)
                .into_records()
                .next()
                .and_then(Result::ok)
                .unwrap_or_default();
            let columns: Vec<String> = cells.iter().map(column_name).collect();
            let is_known = |column: &&String| {
                NODE_COLUMNS.iter().chain(&POD_COLUMNS).any(|known| known == column)
            };
            if columns.iter().filter(is_known).count() >= 3 {
                return Some(Header { columns, separator, line, table: &text[offset..] });
            }
        }
        offset += row.len();
        line += u64::from(row.ends_with('\n'));
    }
    None
}

pub fn read(
    origin: &Origin,
    header: Header,
    options: ReadOptions,
    input: &mut Input,
) -> Result<(), ReadError> {
    let lists_nodes = header.has("sn")
        || !(header.has("num_gpu") || header.has("gpu_milli") || header.has("name"));
    let at_header = origin.at(header.line);
    header
        .check(lists_nodes, options)
        .map_err(|cause| ReadError { origin: at_header.clone(), cause })?;
    let known =
        || NODE_COLUMNS.iter().chain(&POD_COLUMNS).chain(&TIME_COLUMNS).chain(&OTHER_COLUMNS);
    for column in
        header.columns.iter().filter(|column| !column.is_empty() && !known().any(|k| k == column))
    {
        let hint = crate::decode::suggestion(column, known().copied());
        input.warnings.push(format!("{at_header}: the column {column:?} is ignored{hint}"));
    }

    let mut records = reader(header.table, header.separator).into_records().skip(1);
    records.try_for_each(|record| {
        let cells = record
            .map_err(|error| ReadError { origin: origin.clone(), cause: error.to_string() })?;
        let origin = origin.at(header.line_of(&cells));
        let is_blank = cells.iter().all(str::is_empty);
        let is_comment = cells.get(0).is_some_and(|first| first.starts_with('#'));
        let repeats_header =
            cells.iter().zip(&header.columns).all(|(cell, column)| column_name(cell) == *column);
        if is_blank || is_comment || repeats_header {
            return Ok(());
        }
        let row = Row { columns: &header.columns, cells: &cells };
        let object = row
            .check_width()
            .and_then(|()| if lists_nodes { row.node() } else { row.pod(options) });
        match object {
            Ok(object) => input.push(origin, object.to_string()),
            Err(cause) => {
                let (kind, name) =
                    if lists_nodes { ("Node", row.text("sn")) } else { ("Pod", row.text("name")) };
                Err(ReadError { origin, cause: format!("{kind} {name:.80?}: {cause}") })
            }
        }
    })
}

impl Header<'_> {
    fn has(&self, column: &str) -> bool {
        self.columns.iter().any(|own| own == column)
    }

    /// The parser dates a record from the end of the one before, ahead of any blank lines.
    fn line_of(&self, cells: &StringRecord) -> u64 {
        let Some(position) = cells.position() else { return self.line };
        let gap = self.table.as_bytes()[position.byte() as usize..]
            .iter()
            .take_while(|b| b"\r\n".contains(b));
        self.line + position.line() - 1 + gap.filter(|byte| **byte == b'\n').count() as u64
    }

    fn check(&self, lists_nodes: bool, options: ReadOptions) -> Result<(), String> {
        let (what, required) =
            if lists_nodes { ("nodes", &NODE_COLUMNS[..]) } else { ("pods", &POD_COLUMNS[..]) };
        if let Some(missing) = required.iter().find(|column| !self.has(column)) {
            return Err(format!(
                "the column {missing} is missing; a list of {what} has {}",
                required.join(", ")
            ));
        }
        if let Some(missing) =
            TIME_COLUMNS.iter().find(|column| options.replay && !lists_nodes && !self.has(column))
        {
            return Err(format!(
                "--replay needs the column {missing}, which this list does not have"
            ));
        }
        let mut seen = berth_model::HashSet::default();
        match self.columns.iter().find(|column| !column.is_empty() && !seen.insert(*column)) {
            Some(column) => Err(format!("the column {column:?} is given twice")),
            None => Ok(()),
        }
    }
}

struct Row<'a> {
    columns: &'a [String],
    cells: &'a StringRecord,
}

impl Row<'_> {
    fn check_width(&self) -> Result<(), String> {
        match self.cells.iter().skip(self.columns.len()).all(str::is_empty) {
            true => Ok(()),
            false => Err(format!(
                "has {} cells, but the header has {}",
                self.cells.len(),
                self.columns.len()
            )),
        }
    }

    fn text(&self, column: &str) -> &str {
        let position = self.columns.iter().position(|own| own == column);
        position.and_then(|position| self.cells.get(position)).map_or("", unquoted)
    }

    /// `4000.0` is 4000, but `4.000` and `4,000` are refused: they are 4 in some countries.
    fn number(&self, column: &str) -> Result<u64, String> {
        let text = self.text(column);
        let digits = match text.split_once(['.', ',']) {
            Some((whole, "0" | "00")) => whole,
            _ => text,
        };
        digits.parse().map_err(|error: std::num::ParseIntError| match error.kind() {
            std::num::IntErrorKind::Empty => format!("{column}: is empty"),
            std::num::IntErrorKind::PosOverflow => format!("{column}: {text:.40} is too large"),
            _ => format!("{column}: {text:.40?} is not a whole number of 0 or more in plain digits, such as 4000"),
        })
    }

    fn cpu_and_memory(&self) -> Result<Value, String> {
        let (cpu, memory) = (self.number("cpu_milli")?, self.number("memory_mib")?);
        Ok(json!({"cpu": format!("{cpu}m"), "memory": format!("{memory}Mi")}))
    }

    fn node(&self) -> Result<Value, String> {
        let mut resources = self.cpu_and_memory()?;
        let gpus = self.number("gpu")?;
        if gpus > 0 {
            resources[names::GPU] = gpus.to_string().into();
        }
        let mut node =
            json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": self.text("sn")}});
        node["status"] = json!({"capacity": resources, "allocatable": resources});
        if !self.text("model").is_empty() {
            node["metadata"]["labels"][names::GPU_PRODUCT_LABEL] = self.text("model").into();
        }
        Ok(node)
    }

    fn pod(&self, options: ReadOptions) -> Result<Value, String> {
        let mut pod = json!({"apiVersion": "v1", "kind": "Pod"});
        pod["metadata"] = json!({"name": self.text("name"), "namespace": names::DEFAULT_NAMESPACE});
        let mut container = json!({"name": "main"});
        container["resources"] = self.pod_resources()?;
        pod["spec"]["containers"] = vec![container].into();

        let models: Vec<&str> =
            self.text("gpu_spec").split('|').map(str::trim).filter(|m| !m.is_empty()).collect();
        if !models.is_empty() {
            let wanted =
                json!({"key": names::GPU_PRODUCT_LABEL, "operator": "In", "values": models});
            pod["spec"]["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"] =
                json!({"nodeSelectorTerms": [{"matchExpressions": [wanted]}]});
        }
        if options.replay {
            let created = self.number("creation_time")?;
            pod["metadata"]["annotations"][names::SUBMIT_AT] = format!("{created}s").into();
            if !self.text("deletion_time").is_empty() {
                let lived = self.number("deletion_time")?.checked_sub(created);
                let lived = lived.ok_or("deletion_time: is before creation_time")?;
                pod["metadata"]["annotations"][names::DURATION] = format!("{lived}s").into();
            }
        }
        Ok(pod)
    }

    fn pod_resources(&self) -> Result<Value, String> {
        let mut resources = json!({});
        resources["requests"] = self.cpu_and_memory()?;
        let whole = u64::from(WHOLE_MILLI);
        match (self.number("num_gpu")?, self.number("gpu_milli")?) {
            (0, 0) => {}
            (0, milli) => return Err(format!("gpu_milli: is {milli}, but num_gpu is 0")),
            (_, milli) if milli == 0 || milli > whole => {
                return Err(format!("gpu_milli: is {milli}, not 1 to {whole}"));
            }
            (cards, milli) => {
                resources["limits"][names::GPU] = cards.to_string().into();
                if milli < whole {
                    resources["limits"][names::GPU_MILLI] = milli.to_string().into();
                }
            }
        }
        Ok(resources)
    }
}
