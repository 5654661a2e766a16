//! `berth get`.

use anyhow::ensure;
use berth_model::names;
use serde_json::Value;
use serde_json::value::RawValue;

use super::columns;
use super::kinds::{Target, is_namespaced, singular};
use crate::client::Connection;
use crate::output;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Format {
    Json,
    Yaml,
    Wide,
}

/// Show objects as they are now
#[derive(clap::Args)]
#[command(after_help = "Examples:
  berth get pods -A -o wide          Every pod, with its cards or why it waits
  berth get pod train-0 -n vision -o yaml
  berth get devices a100-1           The cards of one node, and who is on them
  berth get queues")]
pub struct Get {
    /// nodes, devices, pods, jobs, queues, queuebindings, rules or priorityclasses
    #[arg(value_name = "KIND")]
    target: Target,
    name: Option<String>,
    #[arg(short, long, default_value = names::DEFAULT_NAMESPACE)]
    namespace: String,
    #[arg(short = 'A', long)]
    all_namespaces: bool,
    /// json and yaml always give a List
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Format>,
    #[command(flatten)]
    connection: Connection,
}

impl Get {
    pub fn run(self) -> anyhow::Result<()> {
        let (resource, name) =
            (self.target.resource, self.name.as_deref().or(self.target.name.as_deref()));
        let namespace = Some(self.namespace.as_str())
            .filter(|_| is_namespaced(resource) && !self.all_namespaces);
        let items = self.target.fetch(&self.connection.client()?, namespace, name)?;
        let place =
            namespace.map(|namespace| format!(" in namespace {namespace:?}")).unwrap_or_default();
        ensure!(
            name.is_none() || !items.is_empty(),
            "{} {:?} was not found{place}",
            singular(resource),
            name.unwrap_or_default()
        );

        let objects = items.iter().map(|item: &Box<RawValue>| {
            serde_json::from_str::<Value>(item.get()).unwrap_or_default()
        });
        match self.output {
            Some(Format::Json) => output::print_json_list(objects),
            Some(Format::Yaml) => print_yaml_list(objects),
            _ if items.is_empty() => {
                let hint = if namespace.is_some() { " (-A looks in all)" } else { "" };
                output::note(format_args!("No {} found{place}{hint}.", resource.plural()));
                Ok(())
            }
            format => output::print(columns::table(
                resource,
                objects,
                self.all_namespaces,
                format == Some(Format::Wide),
            )),
        }
    }
}

fn print_yaml_list(objects: impl ExactSizeIterator<Item = Value>) -> anyhow::Result<()> {
    output::emit(|out| {
        writeln!(
            out,
            "apiVersion: v1\nkind: List\nitems:{}",
            if objects.len() == 0 { " []" } else { "" }
        )?;
        for object in objects {
            let options = serde_saphyr::ser_options! { prefer_block_scalars: false };
            out.write_all(
                serde_saphyr::to_string_with_options(&[object], options)
                    .map_err(std::io::Error::other)?
                    .as_bytes(),
            )?;
        }
        Ok(())
    })
}
