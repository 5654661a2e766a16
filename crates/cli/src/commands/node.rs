//! `berth node`: what nodes have and use, and setting that by hand.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::ensure;
use berth_bus::pb;
use berth_client::Client;
use berth_model::reason::counted;
use serde_json::Value;

use super::{JsonOutput, new_request_id, plugin_json};
use crate::connection::Connection;
use crate::output;

/// Show nodes' resources, and set their capacity or usage by hand
#[derive(clap::Args)]
#[command(after_help = "Examples:
  berth node info gpu-1
  berth node set-capacity gpu-1 cpu=60 memory=-16Gi
  berth node set-usage gpu-1 --name backups cpu=+4 nvidia.com/gpu=+1
  berth node set-usage gpu-1 --name backups --remove
  berth node idlest")]
pub struct Node {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Args)]
struct CommonArgs {
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<JsonOutput>,
    #[command(flatten)]
    connection: Connection,
}

#[derive(clap::Args)]
struct NodeSelection {
    /// [default: all]
    #[arg(value_name = "NODE")]
    nodes: Vec<String>,
    #[command(flatten)]
    common: CommonArgs,
}

#[derive(clap::Args)]
struct AdjustArgs {
    node: String,
    /// With a sign, an amount is added to the present one
    #[arg(value_name = "RESOURCE=AMOUNT", value_parser = amount)]
    amounts: Vec<(String, String)>,
    #[command(flatten)]
    common: CommonArgs,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Capacity and usage, plugins' included, and how they differ from the allocations; exit 1 if they do
    Info {
        #[command(flatten)]
        selection: NodeSelection,
        /// Set usage to what the allocations add up to
        #[arg(long)]
        fix: bool,
    },
    /// Set capacity, which then wins over the node's manifest or agent
    SetCapacity {
        #[command(flatten)]
        change: AdjustArgs,
        /// Forget what was set by hand
        #[arg(long)]
        reset: bool,
        /// A resource plugin, and its own kind of request; += adds that, and -= subtracts it
        #[arg(long, value_name = "PLUGIN=JSON", value_parser = plugin_json)]
        plugin: Option<(String, pb::Json)>,
    },
    /// Record usage that no pod accounts for, as a named adjustment
    SetUsage {
        #[command(flatten)]
        change: AdjustArgs,
        #[arg(long, default_value = "by-hand")]
        name: String,
        /// Remove the adjustment; a plugin's is named PLUGIN/NAME
        #[arg(long)]
        remove: bool,
        /// A resource plugin, and the adjustment as one of its workloads
        #[arg(long, value_name = "PLUGIN=JSON", value_parser = plugin_json)]
        plugin: Option<(String, pb::Json)>,
    },
    /// Print the name of the node with the least in use
    Idlest(NodeSelection),
}

fn amount(text: &str) -> Result<(String, String), &'static str> {
    let (resource, amount) =
        text.split_once('=').ok_or("write it as RESOURCE=AMOUNT, such as cpu=+2")?;
    Ok((resource.to_owned(), amount.to_owned()))
}

/// A flat object as `a=1, b=2`.
fn format_json(json: Option<&pb::Json>) -> String {
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    match json.and_then(|json| json.value("").ok()).unwrap_or_default() {
        Value::Object(all) if !all.is_empty() => {
            Vec::from_iter(all.iter().map(|(key, value)| format!("{key}={}", text(value))))
                .join(", ")
        }
        Value::Object(_) | Value::Null => "-".to_owned(),
        other => text(&other),
    }
}

impl Node {
    pub fn run(self) -> anyhow::Result<()> {
        match self.action {
            Action::Info { selection, fix } => info(selection, fix),
            Action::Idlest(NodeSelection { nodes, common }) => {
                let found: pb::MostIdleNode = common
                    .connection
                    .client()?
                    .post("/v1/resources/most-idle-node", &pb::GetMostIdleNode { nodes })?;
                if common.output.is_some() {
                    output::print_json(&found)
                } else {
                    output::print(found.node)
                }
            }
            Action::SetCapacity { change: AdjustArgs { node, amounts, common }, reset, plugin } => {
                let (plugin, request) = plugin.unzip();
                let plugin = plugin.unwrap_or_default();
                let request = pb::SetNodeCapacity {
                    node,
                    resources: amounts.into_iter().collect(),
                    reset,
                    request,
                    delta: plugin.ends_with(['+', '-']),
                    decrease: plugin.ends_with('-'),
                    plugin: plugin.trim_end_matches(['+', '-']).to_owned(),
                    call: new_request_id(),
                    ..Default::default()
                };
                common.adjust("/v1/resources/set-capacity", &request)
            }
            Action::SetUsage {
                change: AdjustArgs { node, amounts, common },
                name,
                remove,
                plugin,
            } => {
                let (plugin, workload) = plugin.unzip();
                let (owner, name) = name.split_once('/').unwrap_or(("", &name));
                let request = pb::SetNodeUsage {
                    node,
                    name: name.to_owned(),
                    resources: amounts.into_iter().collect(),
                    remove,
                    plugin: plugin.unwrap_or_else(|| owner.to_owned()),
                    workload,
                    call: new_request_id(),
                    ..Default::default()
                };
                common.adjust("/v1/resources/set-usage", &request)
            }
        }
    }
}

impl CommonArgs {
    fn adjust(self, route: &str, request: &impl serde::Serialize) -> anyhow::Result<()> {
        let adjusted: pb::Adjusted = self.connection.client()?.post(route, request)?;
        if self.output.is_some() {
            return output::print_json(&adjusted);
        }
        let rows = [("Before:", &adjusted.before), ("After:", &adjusted.after)];
        output::print(output::table(
            &[],
            rows.map(|(when, amounts)| [when.to_owned(), format_json(amounts.as_ref())]),
        ))
    }
}

fn all_pages(
    client: &Client,
    mut request: pb::GetNodeResources,
) -> anyhow::Result<pb::NodeResourceList> {
    let mut all = pb::NodeResourceList::default();
    loop {
        let page: pb::NodeResourceList = client.post("/v1/resources/nodes", &request)?;
        all.nodes.extend(page.nodes);
        all.unchecked.extend(page.unchecked);
        if page.next.is_empty() {
            return Ok(all);
        }
        request.after = page.next;
    }
}

fn rows(node: &pb::NodeResources) -> Vec<[String; 4]> {
    let row = |resource: &str, capacity: String, used: String| {
        [node.name.clone(), resource.to_owned(), capacity, used]
    };
    let amount_of = |amounts: &BTreeMap<String, String>, resource: &String, none: &str| {
        amounts.get(resource).map_or(none, String::as_str).to_owned()
    };
    let resources: BTreeSet<&String> = node.capacity.keys().chain(node.usage.keys()).collect();
    let builtin = resources.into_iter().map(|resource| {
        let by_hand = if node.capacity_by_hand.contains(resource) { " (by hand)" } else { "" };
        row(
            resource,
            amount_of(&node.capacity, resource, "-") + by_hand,
            amount_of(&node.usage, resource, "0"),
        )
    });
    let pinned = (!node.pinned.is_empty()).then(|| {
        row(
            "pinned cores",
            "-".to_owned(),
            format_json(Some(&(&serde_json::json!(node.pinned)).into())),
        )
    });
    let plugins = node.plugins.iter().map(|(name, plugin)| {
        row(name, format_json(plugin.capacity.as_ref()), format_json(plugin.usage.as_ref()))
    });
    let adjustments = node.adjustments.iter().map(|(name, amounts)| {
        row(&format!("adjustment {name}"), "-".to_owned(), format_json(amounts.into()))
    });
    builtin.chain(pinned).chain(plugins).chain(adjustments).collect()
}

fn info(NodeSelection { nodes, common }: NodeSelection, fix: bool) -> anyhow::Result<()> {
    let list = all_pages(
        &common.connection.client()?,
        pb::GetNodeResources { nodes, fix, ..Default::default() },
    )?;
    for why in list.unchecked.values() {
        output::note(format_args!("warning: {why}"));
    }
    let differences: Vec<&String> = list.nodes.iter().flat_map(|node| &node.differences).collect();
    if common.output.is_some() {
        output::print_json(&list)?;
    } else {
        output::print(output::table(
            &["NODE", "RESOURCE", "CAPACITY", "USED"],
            list.nodes.iter().flat_map(rows),
        ))?;
        output::print_lines(&differences)?;
    }
    let count = counted(differences.len(), "difference");
    ensure!(fix || differences.is_empty(), "found {count}; --fix mends them");
    if !differences.is_empty() {
        output::note(format_args!("Fixed {count}."));
    }
    Ok(())
}
