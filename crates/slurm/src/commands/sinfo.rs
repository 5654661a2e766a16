//! `sinfo`. Each queue is a partition, with every node unless it was imported with fewer.

use std::rc::Rc;

use berth_model::HashMap;
use berth_slurm_syntax::flags::{Flags, Parsed};
use berth_slurm_syntax::names::object_name;
use berth_slurm_syntax::{host_list, times};
use serde_json::{Value, json};

use crate::cluster::{self, Node, Queues};
use crate::output::{self, COMMON_FLAGS, Context, Operands};
use crate::table::{self, Field, Table, or_null};

const FLAGS: &str = "all/a clusters/M= exact/e format/o= Format/O= json list-reasons/R local long/l noconvert \
    Node/N nodes/n= noheader/h partition/p= sort/S= states/t= summarize/s verbose/v";
const REFUSED: &str = "dead/d federation hide iterate/i= reservation/T responding/r yaml";

const DEFAULT_FORMAT: &str = "%9P %.5a %.10l %.6D %.6t %N";
const LONG_FORMAT: &str = "%9P %.5a %.10l %.6D %.11T %N";
const NODE_FORMAT: &str = "%9N %.6D %.9P %6t";
const LONG_NODE_FORMAT: &str = "%9N %.6D %.9P %.11T %.4c %.6m %.8f %20E";
const SUMMARY_FORMAT: &str = "%9P %.5a %.10l %.16F %N";
const REASONS_FORMAT: &str = "%20E %9u %N";
/// The columns that add nodes up. Nodes share a row if they are alike in all the others.
const SUMS: [&str; 5] = ["N", "D", "C", "F", "A"];

struct Partition {
    name: String,
    is_default: bool,
    availability: &'static str,
    max_time: Option<u64>,
    default_time: Option<u64>,
}

/// Its nodes are alike in every column that is shown.
struct Row {
    partition: Rc<Partition>,
    nodes: Vec<Rc<Node>>,
}

impl Row {
    fn of_node(&self, value: impl FnOnce(&Node) -> String) -> String {
        self.nodes.first().map_or("n/a".to_owned(), |node| value(node))
    }

    /// Allocated, idle, other and total, where `split` gives a node's allocated and total.
    fn counts(&self, split: fn(&Node) -> (u64, u64)) -> [u64; 4] {
        let mut counts = [0; 4];
        for node in &self.nodes {
            let (allocated, total) = split(node);
            counts[0] += allocated;
            counts[if node.is_down || node.is_cordoned { 2 } else { 1 }] +=
                total.saturating_sub(allocated);
            counts[3] += total;
        }
        counts
    }

    fn node_counts(&self) -> [u64; 4] {
        self.counts(|node| (node.is_busy().into(), 1))
    }
}

fn with_slashes(counts: &[u64]) -> String {
    Vec::from_iter(counts.iter().map(u64::to_string)).join("/")
}

static FIELDS: [Field<Row>; 23] = [
    ("P", "partition", "PARTITION", |row| {
        format!("{}{}", row.partition.name, if row.partition.is_default { "*" } else { "" })
    }),
    ("R", "partitionname", "PARTITION", |row| row.partition.name.clone()),
    ("a", "available", "AVAIL", |row| row.partition.availability.to_owned()),
    ("l", "time", "TIMELIMIT", |row| {
        row.partition.max_time.map_or("infinite".to_owned(), times::short)
    }),
    ("L", "defaulttime", "DEFAULTTIME", |row| {
        row.partition.default_time.map_or("n/a".to_owned(), times::short)
    }),
    ("D", "nodes", "NODES", |row| row.nodes.len().to_string()),
    ("N", "nodelist", "NODELIST", |row| {
        host_list::compress(&Vec::from_iter(row.nodes.iter().map(|node| &node.name)))
    }),
    ("n", "nodehost", "HOSTNAMES", |row| row.of_node(|node| node.name.clone())),
    ("o", "nodeaddr", "NODE_ADDR", |row| {
        row.of_node(|node| node.address.as_ref().unwrap_or(&node.name).clone())
    }),
    ("t", "statecompact", "STATE", |row| row.of_node(|node| node.state().0.to_owned())),
    ("T", "statelong", "STATE", |row| row.of_node(|node| node.state().1.to_owned())),
    ("c", "cpus", "CPUS", |row| row.of_node(|node| node.size.cpus.to_string())),
    ("m", "memory", "MEMORY", |row| row.of_node(|node| node.size.memory_mib.to_string())),
    ("e", "freemem", "FREE_MEM", |row| {
        row.of_node(|node| {
            node.size.memory_mib.saturating_sub(node.allocated.memory_mib).to_string()
        })
    }),
    ("", "allocmem", "ALLOCMEM", |row| row.of_node(|node| node.allocated.memory_mib.to_string())),
    ("G", "gres", "GRES", |row| row.of_node(|node| or_null(node.gres(node.size.gpu_milli)))),
    ("", "gresused", "GRES_USED", |row| {
        row.of_node(|node| or_null(node.gres(node.allocated.gpu_milli)))
    }),
    ("f", "features", "AVAIL_FEATURES", |row| row.of_node(|node| or_null(node.features()))),
    ("E", "reason", "REASON", |row| {
        row.of_node(|node| node.reason.clone().unwrap_or("none".to_owned()))
    }),
    ("u", "user", "USER", |row| {
        row.of_node(|node| node.stopped_by.clone().unwrap_or("Unknown".to_owned()))
    }),
    ("C", "cpusstate", "CPUS(A/I/O/T)", |row| {
        with_slashes(&row.counts(|node| (node.allocated.cpus, node.size.cpus)))
    }),
    ("F", "nodeaiot", "NODES(A/I/O/T)", |row| with_slashes(&row.node_counts())),
    ("A", "nodeai", "NODES(A/I)", |row| with_slashes(&row.node_counts()[..2])),
];

fn to_json(node: &Node) -> Value {
    json!({
        "name": node.name,
        "hostname": node.name,
        "address": node.address.as_ref().unwrap_or(&node.name),
        "state": node.state().1.trim_end_matches('*'),
        "reason": node.reason.as_deref().unwrap_or_default(),
        "cpus": node.size.cpus,
        "alloc_cpus": node.allocated.cpus,
        "idle_cpus": node.size.cpus.saturating_sub(node.allocated.cpus),
        "real_memory": node.size.memory_mib,
        "alloc_memory": node.allocated.memory_mib,
        "features": node.features().unwrap_or_default(),
        "gres": node.gres(node.size.gpu_milli).unwrap_or_default(),
        "gres_used": node.gres(node.allocated.gpu_milli).unwrap_or_default(),
    })
}

fn default_format(parsed: &Parsed) -> &'static str {
    match (parsed.has("Node"), parsed.has("long")) {
        _ if parsed.has("list-reasons") => REASONS_FORMAT,
        _ if parsed.has("summarize") => SUMMARY_FORMAT,
        (true, true) => LONG_NODE_FORMAT,
        (true, false) => NODE_FORMAT,
        (false, true) => LONG_FORMAT,
        (false, false) => DEFAULT_FORMAT,
    }
}

/// `None` if the flags leave no node out.
fn node_filter(parsed: &Parsed) -> anyhow::Result<Option<impl Fn(&Node) -> bool>> {
    let names = host_list::expand(parsed.get("nodes").unwrap_or_default())
        .map_err(|cause| anyhow::anyhow!("--nodes: {cause}"))?;
    let names = berth_model::HashSet::from_iter(names);
    let states = Vec::from_iter(
        parsed.list("states").into_iter().map(str::to_lowercase).filter(|state| state != "all"),
    );
    let wants_reason = parsed.has("list-reasons");
    let is_narrowed = wants_reason || !names.is_empty() || !states.is_empty();
    Ok(is_narrowed.then_some(move |node: &Node| {
        let (short, long) = node.state();
        (names.is_empty() || names.contains(&node.name))
            && (states.is_empty()
                || states.iter().any(|state| short == state || long.starts_with(state.as_str())))
            && (!wants_reason || node.is_down || node.is_cordoned)
    }))
}

pub fn run(context: Context, words: &[String]) -> anyhow::Result<u8> {
    let flags = Flags::new(&[COMMON_FLAGS, FLAGS], &[REFUSED]);
    let Some(parsed) = context.parse(&flags, words, Operands::None)? else { return Ok(0) };
    let default = default_format(&parsed);
    let mut table = Table::new(
        table::chosen_format(
            &parsed,
            (default == DEFAULT_FORMAT).then_some("SINFO_FORMAT"),
            default,
        )?,
        &FIELDS,
    )?;
    let filter = node_filter(&parsed)?;
    let client = context.client()?;
    let nodes = cluster::nodes(&client)?
        .into_iter()
        .filter(|node| filter.as_ref().is_none_or(|matches| matches(node)));
    let nodes = Vec::from_iter(nodes.map(Rc::new));
    if parsed.has("json") {
        return table::print_json("nodes", nodes.iter().map(|node| to_json(node)).collect())
            .map(|()| 0);
    }

    let queues = Queues::read(&client)?;
    let default_queue = cluster::default_queue(&client)?;
    let wanted = Vec::from_iter(parsed.list("partition").into_iter().map(object_name));
    let mut rows: Vec<Row> = Vec::new();
    let mut row_of: HashMap<Vec<String>, usize> = HashMap::default();
    let mut listed = berth_model::HashSet::default();
    for name in
        queues.leaves().filter(|name| wanted.is_empty() || wanted.iter().any(|other| other == name))
    {
        let partition = Rc::new(Partition {
            name: queues.slurm_name(name).to_owned(),
            is_default: name == default_queue,
            availability: queues.availability(name),
            max_time: queues.seconds(name, "maxTime"),
            default_time: queues.seconds(name, "defaultTime"),
        });
        let named = queues.node_names(name);
        let members = Vec::from_iter(
            nodes
                .iter()
                .filter(|node| named.as_ref().is_none_or(|named| named.contains(&node.name))),
        );
        if members.is_empty() && filter.is_none() && !parsed.has("Node") {
            rows.push(Row { partition: partition.clone(), nodes: Vec::new() });
        }
        for node in members {
            let row = Row { partition: partition.clone(), nodes: vec![node.clone()] };
            let shown = table
                .letters()
                .zip(table.values(&row))
                .filter(|(letter, _)| !SUMS.contains(letter));
            let mut key = Vec::from_iter(shown.map(|(_, value)| value));
            key.extend(
                parsed
                    .has("Node")
                    .then(|| [node.name.clone(), name.to_owned()])
                    .into_iter()
                    .flatten(),
            );
            let position = *row_of.entry(key).or_insert(rows.len());
            // With no partition shown, a node would otherwise count once for each.
            match (listed.insert((position, &node.name)), rows.get_mut(position)) {
                (true, Some(alike)) => alike.nodes.push(node.clone()),
                (true, None) => rows.push(row),
                (false, _) => {}
            }
        }
    }
    if parsed.has("Node") {
        rows.sort_by_cached_key(|row| host_list::sort_key(&row.nodes[0].name));
    }
    table::sort(&mut rows, &parsed.get("sort").unwrap_or_default().replace('#', ""), &FIELDS)?;
    if !parsed.has("format") && !parsed.has("Format") {
        table.widen("P", &rows);
        table.widen("N", &rows);
    }
    if parsed.has("long") && !parsed.has("noheader") {
        output::print_time_of_day()?;
    }
    table.print(&rows, !parsed.has("noheader"))?;
    Ok(0)
}
