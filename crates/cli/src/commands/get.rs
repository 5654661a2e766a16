//! `berth get`.

use std::ops::ControlFlow;

use anyhow::ensure;
use berth_api::{Event, Resource};
use berth_client::Client;
use berth_model::labels::LabelFilter;
use serde_json::Value;

use crate::columns::Layout;
use crate::connection::Connection;
use crate::header::ObjectHeader;
use crate::kinds::{
    Target, is_namespaced, items_in, matches_labels, query, retain_matching, singular,
};
use crate::output;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Format {
    Json,
    Yaml,
    Wide,
    Name,
}

/// Show objects as they are now
#[derive(clap::Args)]
#[command(after_help = "Examples:
  berth get pods -A -o wide          Every pod, with its cards or why it waits
  berth get pod train-0 -n vision -o yaml
  berth get devices a100-1           The cards of one node, and who is on them
  berth get pods -w                  Keep showing each pod that changes
  berth get changes                  Who changed what
  berth get events train-0           One pod's story
  berth get queues                   The tree, with each queue's GPUs")]
pub struct Get {
    /// nodes, devices, pods, jobs, queues, queuebindings, rules, priorityclasses, secrets, configmaps, events or changes
    #[arg(value_name = "KIND")]
    target: Target,
    name: Option<String>,
    /// [default: the login's, or default; for changes, all]
    #[arg(short, long)]
    namespace: Option<String>,
    #[arg(short = 'A', long)]
    all_namespaces: bool,
    /// Only those with these labels, such as sweep=lr,stage!=test
    #[arg(short = 'l', long, value_name = "LABELS")]
    selector: Option<LabelFilter>,
    /// json and yaml always give a List
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Format>,
    /// After the list, show each change as it comes; with json or yaml, as events
    #[arg(short, long)]
    watch: bool,
    #[command(flatten)]
    connection: Connection,
}

impl Get {
    pub fn run(self) -> anyhow::Result<()> {
        let resource = self.target.resource;
        let name = self.name.as_deref().or(self.target.name.as_deref());
        let client = self.connection.client()?;
        let is_everywhere =
            self.all_namespaces || (resource == Resource::Changes && self.namespace.is_none());
        let namespace = Some(client.namespace_or_default(&self.namespace))
            .filter(|_| is_namespaced(resource) && !is_everywhere);
        let layout = Layout::new(resource, self.all_namespaces, self.output == Some(Format::Wide));
        if self.watch {
            return self.follow(&client, &query(namespace, name), &layout);
        }
        let mut items = self.target.fetch(&client, namespace, name)?;
        // Only a table shows terminating pods: to a script, a pod that has been deleted is gone.
        let is_table = matches!(self.output, None | Some(Format::Wide));
        if resource == Resource::Pods && is_table && name.is_none() {
            let query = [query(namespace, None), vec![("terminating", "true")]].concat();
            items.extend(items_in(&client.list(resource, &query)?)?);
        }
        let place =
            namespace.map(|namespace| format!(" in namespace {namespace:?}")).unwrap_or_default();
        ensure!(
            name.is_none() || !items.is_empty(),
            "{} {:?} was not found{place}",
            if resource == Resource::Events {
                "the event history of pod"
            } else {
                singular(resource)
            },
            name.unwrap_or_default()
        );

        if let Some(selector) = &self.selector {
            retain_matching(&mut items, selector);
        }
        let objects =
            items.iter().map(|item| serde_json::from_str::<Value>(item.get()).unwrap_or_default());
        match self.output {
            Some(Format::Json) => output::print_json_list(objects),
            Some(Format::Yaml) => print_yaml_list(objects),
            Some(Format::Name) => output::print_lines(
                items.iter().map(|item| ObjectHeader::parse(item.get()).reference()),
            ),
            _ if items.is_empty() => {
                let hint = if namespace.is_some() { " (-A looks in all)" } else { "" };
                output::note(format_args!("No {} found{place}{hint}.", resource.plural()));
                Ok(())
            }
            _ if resource == Resource::Queues => {
                let rows = as_tree(objects.collect()).into_iter().map(|(branch, queue)| {
                    let mut row = layout.row(&queue);
                    row[0].insert_str(0, &branch);
                    row
                });
                output::print(output::table(&layout.header(), rows))
            }
            _ => output::print(output::table(
                &layout.header(),
                objects.map(|object| layout.row(&object)),
            )),
        }
    }

    fn follow(
        &self,
        client: &Client,
        query: &[(&str, &str)],
        layout: &Layout,
    ) -> anyhow::Result<()> {
        let mut table = output::GrowingTable::new([vec!["EVENT"], layout.header()].concat());
        let row = |event: &Event| {
            [vec![format!("{:?}", event.kind).to_uppercase()], layout.row(&event.object)].concat()
        };
        client.watch(self.target.resource, query, |_, mut events| {
            events.retain(|event| {
                self.target.rule_kind.is_none_or(|kind| event.object["kind"] == kind.name())
                    && self
                        .selector
                        .as_ref()
                        .is_none_or(|selector| matches_labels(&event.object, selector))
            });
            let text: anyhow::Result<String> = match self.output {
                Some(Format::Json) => {
                    events.iter().map(|event| Ok(serde_json::to_string(event)? + "\n")).collect()
                }
                Some(Format::Yaml) => events
                    .iter()
                    .map(|event| Ok(format!("---\n{}", output::yaml(event)?)))
                    .collect(),
                Some(Format::Name) => Ok(events
                    .iter()
                    .map(|event| ObjectHeader::parse(&event.object.to_string()).reference() + "\n")
                    .collect()),
                _ => Ok(table.lines(events.iter().map(row).collect())),
            };
            Ok(if output::print_now(&text?)? {
                ControlFlow::Continue(())
            } else {
                ControlFlow::Break(())
            })
        })
    }
}

/// Each queue under its parent, with the lines to draw before its name.
fn as_tree(queues: Vec<Value>) -> Vec<(String, Value)> {
    let name_of = |queue: &Value| queue["metadata"]["name"].as_str().unwrap_or_default().to_owned();
    let listed: berth_model::HashSet<String> = queues.iter().map(name_of).collect();
    let mut children: berth_model::HashMap<Option<String>, Vec<Value>> = Default::default();
    for queue in queues {
        let parent = queue["spec"]["parent"].as_str().filter(|parent| listed.contains(*parent));
        children.entry(parent.map(str::to_owned)).or_default().push(queue);
    }
    let roots = children.remove(&None).unwrap_or_default().into_iter().rev();
    let mut undrawn: Vec<_> = roots.map(|queue| (String::new(), String::new(), queue)).collect();
    let mut rows = Vec::new();
    while let Some((branch, indent, queue)) = undrawn.pop() {
        let subqueues = children.remove(&Some(name_of(&queue))).unwrap_or_default();
        for (from_last, child) in subqueues.into_iter().rev().enumerate() {
            let branch = if from_last == 0 { "└─" } else { "├─" };
            let below = if from_last == 0 { "  " } else { "│ " };
            undrawn.push((indent.clone() + branch, indent.clone() + below, child));
        }
        rows.push((branch, queue));
    }
    rows
}

fn print_yaml_list(objects: impl ExactSizeIterator<Item = Value>) -> anyhow::Result<()> {
    output::emit(|out| {
        writeln!(
            out,
            "apiVersion: v1\nkind: List\nitems:{}",
            if objects.len() == 0 { " []" } else { "" }
        )?;
        for object in objects {
            out.write_all(output::yaml(&[object])?.as_bytes())?;
        }
        Ok(())
    })
}
