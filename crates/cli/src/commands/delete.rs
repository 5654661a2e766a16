//! `berth delete`.

use std::path::PathBuf;

use anyhow::ensure;
use berth_api::{self as api, JobReport, Resource};
use berth_client::Client;
use berth_manifest::ReadOptions;
use berth_model::labels::LabelFilter;
use berth_model::names;
use berth_model::object::Kind;
use berth_model::request::Change;
use berth_model::workload::WorkloadKind;
use serde_json::value::RawValue;

use crate::connection::Connection;
use crate::header::{ObjectHeader, ObjectName};
use crate::job::Job;
use crate::kinds::{Target, retain_matching, singular};
use crate::{input, output, usage_error, write};

const MISSING_SHOWN: usize = 10;

/// Delete objects and free what they hold
///
/// A queue, binding or node that is in use is refused, and then nothing is deleted. Deleting a Job
/// deletes its pods and its binding. `berth cancel` stops a job and keeps its record and output.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  berth delete pod notebook -n speech
  berth delete job 412
  berth delete -f examples/lab.yaml
  berth delete pods --all -A
  berth delete node gpu-3 --force")]
pub struct Delete {
    /// pods, jobs, nodes, queues, queuebindings, rules, priorityclasses, secrets or configmaps.
    /// `job` takes a pod or a gang too, by name or number
    #[arg(value_name = "KIND", required_unless_present = "files", conflicts_with = "files")]
    target: Option<Target>,
    #[arg(value_name = "NAME")]
    names: Vec<String>,
    /// Delete the objects that this file names; - for standard input
    #[arg(short = 'f', long = "filename", value_name = "FILE")]
    files: Vec<PathBuf>,
    /// [default: the login's, or default]
    #[arg(short, long)]
    namespace: Option<String>,
    /// Delete every object of the kind; of pods and Jobs, those that you submitted
    #[arg(long, group = "many", conflicts_with_all = ["names", "files"])]
    all: bool,
    /// As --all, but only those with these labels, such as sweep=lr
    #[arg(short = 'l', long, value_name = "LABELS", group = "many", conflicts_with_all = ["names", "files"])]
    selector: Option<LabelFilter>,
    /// With --all, whoever submitted them
    #[arg(long, requires = "many")]
    everyone: bool,
    /// With --all, in every namespace. From an administrator, it implies --everyone
    #[arg(short = 'A', long, requires = "many", conflicts_with = "namespace")]
    all_namespaces: bool,
    /// Delete a node that has pods; they end as Failed, and Jobs replace theirs
    #[arg(long)]
    force: bool,
    /// Succeed even if some of the objects do not exist
    #[arg(long)]
    ignore_not_found: bool,
    #[command(flatten)]
    connection: Connection,
}

impl Delete {
    pub fn run(self) -> anyhow::Result<()> {
        let (client, documents) = match &self.target {
            Some(target) => {
                let names: Vec<&String> = target.name.iter().chain(&self.names).collect();
                if target.resource == Resource::Devices {
                    return Err(usage_error(
                        "a device cannot be deleted; apply its node with fewer GPUs",
                    ));
                }
                if matches!(target.resource, Resource::Changes | Resource::Events) {
                    return Err(usage_error("the record of what has happened cannot be deleted"));
                }
                if names.is_empty() != self.selects_many() {
                    return Err(usage_error(format!(
                        "name the {} to delete, or pass --all",
                        target.resource.plural()
                    )));
                }
                let client = self.connection.client()?;
                let headers = self.headers(&client, target, &names)?;
                let documents = headers
                    .iter()
                    .map(|header| Ok(write::document(serde_json::to_string(header)?)));
                (client, documents.collect::<anyhow::Result<Vec<_>>>()?)
            }
            None => {
                let mut documents = input::read(&self.files, ReadOptions::default())?;
                let client = self.connection.client()?;
                input::set_namespace(
                    &mut documents,
                    self.namespace.as_deref(),
                    client.default_namespace(),
                )?;
                (client, documents)
            }
        };
        if documents.is_empty() {
            output::note("There is nothing to delete.");
            return Ok(());
        }

        let response =
            write::send(&client, &format!("{}?force={}", api::DELETE, self.force), &documents)?;
        write::print_results(&documents, &response)?;
        let missing = documents
            .iter()
            .zip(&response.results)
            .filter(|(_, result)| *result == Change::NotFound.word());
        let missing: Vec<String> = missing
            .take(MISSING_SHOWN + 1)
            .map(|(document, _)| ObjectHeader::parse(&document.json).reference())
            .collect();
        let more = if missing.len() > MISSING_SHOWN { " and more" } else { "" };
        ensure!(
            missing.is_empty() || self.ignore_not_found || self.selects_many(),
            "not found: {}{more}",
            missing[..missing.len().min(MISSING_SHOWN)].join(", ")
        );
        Ok(())
    }

    fn selects_many(&self) -> bool {
        self.all || self.selector.is_some()
    }

    fn retain_callers_objects(
        &self,
        client: &Client,
        items: &mut Vec<Box<RawValue>>,
    ) -> anyhow::Result<()> {
        let api::Token { caller, .. } = client.get(api::WHOAMI)?;
        if self.everyone || (self.all_namespaces && caller.is_administrator()) {
            return Ok(());
        }
        let listed = items.len();
        items.retain(|item| {
            let object: serde_json::Value = serde_json::from_str(item.get()).unwrap_or_default();
            let submitter = match object["kind"].as_str() {
                Some("Job") => &object["status"]["submittedBy"],
                _ => &object["metadata"]["annotations"][names::SUBMITTED_BY],
            };
            *submitter == *caller.name
        });
        if items.len() < listed {
            output::note(format_args!(
                "Leaving the {} that others submitted; --everyone deletes those too.",
                listed - items.len()
            ));
        }
        Ok(())
    }

    fn headers(
        &self,
        client: &Client,
        target: &Target,
        names: &[&String],
    ) -> anyhow::Result<Vec<ObjectHeader>> {
        let namespace = client.namespace_or_default(&self.namespace);
        let fetch = || target.fetch(client, Some(namespace).filter(|_| !self.all_namespaces), None);
        let headers_of = |items: Vec<Box<RawValue>>| {
            Vec::from_iter(items.iter().map(|item| ObjectHeader::parse(item.get())))
        };
        if self.selects_many() {
            let mut items = fetch()?;
            if let Some(selector) = &self.selector {
                retain_matching(&mut items, selector);
            }
            if matches!(target.resource, Resource::Pods | Resource::Jobs) {
                self.retain_callers_objects(client, &mut items)?;
            }
            let mut headers = headers_of(items);
            headers.retain(|header| {
                !(header.kind == Kind::Queue.name() && header.metadata.name == names::DEFAULT_QUEUE)
            });
            // Rules of the whole cluster are not "all" of one namespace.
            headers.retain(|header| {
                header.kind != Kind::ClusterPodAssignmentRule.name()
                    || self.all_namespaces
                    || target.rule_kind.is_some()
            });
            return Ok(headers);
        }
        let rules =
            if target.resource == Resource::Rules { headers_of(fetch()?) } else { Vec::new() };
        let header = |name: &&String| {
            let is_namespaced_rule = rules
                .iter()
                .any(|rule| rule.metadata.name == **name && rule.metadata.namespace.is_some());
            let kind = target.rule_kind.unwrap_or(match target.resource {
                Resource::Rules if is_namespaced_rule || self.namespace.is_some() => {
                    Kind::PodAssignmentRule
                }
                Resource::Rules => Kind::ClusterPodAssignmentRule,
                other => Kind::ALL
                    .into_iter()
                    .find(|kind| kind.name().eq_ignore_ascii_case(singular(other)))
                    .unwrap_or(Kind::Pod),
            });
            let metadata =
                ObjectName { name: (*name).clone(), namespace: Some(namespace.to_owned()) };
            ObjectHeader {
                api_version: berth_manifest::api_versions(kind)[0].to_owned(),
                kind: kind.name().to_owned(),
                metadata,
            }
        };
        // Pods may be named by the thousand, which is no time to look each one up.
        if target.resource == Resource::Pods && names.len() > 1 {
            return Ok(names.iter().map(header).collect());
        }
        let mut headers = Vec::new();
        for name in names {
            match objects_of_job(client, namespace, target.resource, name)? {
                Some(objects) => headers.extend(objects),
                None => headers.push(header(name)),
            }
        }
        Ok(headers)
    }
}

/// What a job's name or number stands for, if no object has it: a Job, a gang's pods or a lone pod.
fn objects_of_job(
    client: &Client,
    namespace: &str,
    resource: Resource,
    name: &str,
) -> anyhow::Result<Option<Vec<ObjectHeader>>> {
    let Ok(job) = Job::new(client, namespace, name) else { return Ok(None) };
    let Some(JobReport { summary, pods, .. }) = job.in_place_of(resource)? else { return Ok(None) };
    let header = |kind: Kind, name: String| ObjectHeader {
        api_version: berth_manifest::api_versions(kind)[0].to_owned(),
        kind: kind.name().to_owned(),
        metadata: ObjectName { name, namespace: Some(namespace.to_owned()) },
    };
    Ok(match (resource, summary.kind) {
        // `pod NAME` never reaches further than pods of that name.
        (Resource::Pods, kind) if kind == WorkloadKind::Job || summary.name != name => None,
        (_, WorkloadKind::Job) => Some(vec![header(Kind::Job, summary.name)]),
        _ => Some(pods.into_iter().map(|pod| header(Kind::Pod, pod.summary.name)).collect()),
    })
}
