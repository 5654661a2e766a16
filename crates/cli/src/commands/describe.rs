//! `berth describe`.

use anyhow::{Context, ensure};
use berth_api::Resource;
use serde_json::Value;

use crate::columns::Layout;
use crate::connection::Connection;
use crate::job::Job;
use crate::kinds::{Target, is_namespaced, singular};
use crate::{output, usage_error};

/// Show one object in full, and for a pod its story
#[derive(clap::Args)]
#[command(after_help = "Examples:
  berth describe pod train-0 -n vision
  berth describe sweep
  berth describe queue vision")]
pub struct Describe {
    /// pod, job, queue, queuebinding, node, rule or priorityclass; or a job's name alone
    #[arg(value_name = "KIND")]
    kind: String,
    name: Option<String>,
    /// [default: the login's, or default]
    #[arg(short, long)]
    namespace: Option<String>,
    #[command(flatten)]
    connection: Connection,
}

impl Describe {
    pub fn run(self) -> anyhow::Result<()> {
        let (target, name) = match (self.kind.parse::<Target>(), &self.name) {
            (Ok(target), name) => (target.clone(), name.clone().or(target.name)),
            (Err(_), None) => (Target::of(Resource::Pods), Some(self.kind.clone())),
            (Err(cause), Some(_)) => {
                return Err(usage_error(format!("{:?} is no kind; {cause}", self.kind)));
            }
        };
        let resource = target.resource;
        let name = &name
            .ok_or_else(|| usage_error(format!("name the {} to describe", singular(resource))))?;
        let client = self.connection.client()?;
        let namespace =
            Some(client.namespace_or_default(&self.namespace)).filter(|_| is_namespaced(resource));
        let fetch = |target: &Target| -> anyhow::Result<Vec<Value>> {
            let items = target.fetch(&client, namespace, Some(name))?;
            items
                .iter()
                .map(|item| serde_json::from_str(item.get()).context("reading the answer"))
                .collect()
        };
        let objects = fetch(&target)?;
        if objects.is_empty()
            && let Some(Ok(job)) = namespace.map(|namespace| Job::new(&client, namespace, name))
            && let Some(job) = job.in_place_of(resource)?
        {
            return output::print(super::report::text(&job));
        }
        let place =
            namespace.map(|namespace| format!(" in namespace {namespace:?}")).unwrap_or_default();
        ensure!(!objects.is_empty(), "{} {name:?} was not found{place}", singular(resource));

        let mut sections: Vec<String> =
            objects.iter().map(|object| fields(resource, object)).collect();
        if resource == Resource::Pods {
            let events = Target::of(Resource::Events);
            let layout = Layout::new(Resource::Events, false, false);
            let rows: Vec<_> = fetch(&events)?.iter().map(|event| layout.row(event)).collect();
            sections.push(format!("Events\n{}", output::table(&layout.header(), rows)));
        }
        output::print(sections.join("\n\n"))
    }
}

fn fields(resource: Resource, object: &Value) -> String {
    let layout = Layout::new(resource, true, true);
    let title = |header: &str| format!("{}{}:", &header[..1], header[1..].to_lowercase());
    let mut rows: Vec<[String; 2]> = layout
        .header()
        .into_iter()
        .zip(layout.row(object))
        .map(|(header, cell)| [title(header), cell])
        .collect();
    for (title, map) in [("Labels:", "labels"), ("Annotations:", "annotations")] {
        let is_shown = rows.iter().any(|[shown, _]| shown == title);
        let entries =
            object["metadata"][map].as_object().into_iter().flatten().filter(|_| !is_shown);
        for (at, (key, value)) in entries.enumerate() {
            let title = if at == 0 { title } else { "" };
            rows.push([title.to_owned(), format!("{key}={}", value.as_str().unwrap_or_default())]);
        }
    }
    output::table(&[], rows)
}
