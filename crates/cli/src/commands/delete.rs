//! `berth delete`.

use std::path::PathBuf;

use anyhow::ensure;
use berth_api::{self as api, Resource};
use berth_manifest::{Document, Origin, ReadOptions};
use berth_model::object::Kind;
use berth_model::request::Change;
use berth_model::names;
use serde_json::value::RawValue;

use super::kinds::{Target, singular};
use super::results::{self, Head, Names};
use crate::client::{Client, Connection};
use crate::{input, output, wrong_call};

const MISSING_NAMED: usize = 10;

/// Delete objects and free what they hold
///
/// A queue, binding or node that is in use is refused, and then nothing is deleted. Deleting a Job
/// deletes its pods and its binding.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  berth delete pod notebook -n speech
  berth delete -f examples/lab.yaml
  berth delete pods --all -A
  berth delete node gpu-3 --force")]
pub struct Delete {
    /// pods, jobs, nodes, queues, queuebindings, rules or priorityclasses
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
    #[arg(long, conflicts_with_all = ["names", "files"])]
    all: bool,
    /// With --all, whoever submitted them
    #[arg(long, requires = "all")]
    everyone: bool,
    /// With --all, in every namespace. From an administrator, it implies --everyone
    #[arg(short = 'A', long, requires = "all", conflicts_with = "namespace")]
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
                    return Err(wrong_call(
                        "a device cannot be deleted; apply its node with fewer GPUs",
                    ));
                }
                if matches!(target.resource, Resource::Changes | Resource::Events) {
                    return Err(wrong_call("the record of what has happened cannot be deleted"));
                }
                if names.is_empty() != self.all {
                    return Err(wrong_call(format!(
                        "name the {} to delete, or pass --all",
                        target.resource.plural()
                    )));
                }
                let client = self.connection.client()?;
                let heads = self.heads(&client, target, &names)?;
                let origin = Origin { file: "".into(), line: None, item: None };
                let documents = heads.iter().map(|head| {
                    Ok(Document { origin: origin.clone(), json: serde_json::to_string(head)? })
                });
                (client, documents.collect::<anyhow::Result<Vec<_>>>()?)
            }
            None => {
                let mut documents = input::read(&self.files, ReadOptions::default())?;
                let client = self.connection.client()?;
                input::set_namespace(
                    &mut documents,
                    self.namespace.as_deref(),
                    client.namespace.as_deref(),
                )?;
                (client, documents)
            }
        };
        if documents.is_empty() {
            output::note("There is nothing to delete.");
            return Ok(());
        }

        let changed =
            client.change(&format!("{}?force={}", api::DELETE, self.force), &documents)?;
        results::print(&documents, &changed)?;
        let missing = documents
            .iter()
            .zip(&changed.results)
            .filter(|(_, result)| *result == Change::NotFound.word());
        let missing: Vec<String> = missing
            .take(MISSING_NAMED + 1)
            .map(|(document, _)| Head::of(&document.json).reference())
            .collect();
        let more = if missing.len() > MISSING_NAMED { " and more" } else { "" };
        ensure!(
            missing.is_empty() || self.ignore_not_found || self.all,
            "not found: {}{more}",
            missing[..missing.len().min(MISSING_NAMED)].join(", ")
        );
        Ok(())
    }

    fn keep_own_work(&self, client: &Client, items: &mut Vec<Box<RawValue>>) -> anyhow::Result<()> {
        let api::Token { holder, .. } = client.get(api::WHOAMI)?;
        if self.everyone || (self.all_namespaces && holder.is_administrator()) {
            return Ok(());
        }
        let listed = items.len();
        items.retain(|item| {
            let object: serde_json::Value = serde_json::from_str(item.get()).unwrap_or_default();
            let submitter = match object["kind"].as_str() {
                Some("Job") => &object["status"]["submittedBy"],
                _ => &object["metadata"]["annotations"][names::SUBMITTED_BY],
            };
            *submitter == *holder.name
        });
        if items.len() < listed {
            output::note(format_args!(
                "Leaving the {} that others submitted; --everyone deletes those too.",
                listed - items.len()
            ));
        }
        Ok(())
    }

    fn heads(
        &self,
        client: &Client,
        target: &Target,
        names: &[&String],
    ) -> anyhow::Result<Vec<Head>> {
        let namespace = client.namespace_or(&self.namespace);
        let fetch = || target.fetch(client, Some(namespace).filter(|_| !self.all_namespaces), None);
        let heads_of = |items: Vec<Box<RawValue>>| {
            Vec::from_iter(items.iter().map(|item| Head::of(item.get())))
        };
        if self.all {
            let mut items = fetch()?;
            if matches!(target.resource, Resource::Pods | Resource::Jobs) {
                self.keep_own_work(client, &mut items)?;
            }
            let mut heads = heads_of(items);
            heads.retain(|head| {
                !(head.kind == Kind::Queue.name() && head.metadata.name == names::DEFAULT_QUEUE)
            });
            // Rules of the whole cluster are not "all" of one namespace.
            heads.retain(|head| {
                head.kind != Kind::ClusterPodAssignmentRule.name()
                    || self.all_namespaces
                    || target.rule_kind.is_some()
            });
            return Ok(heads);
        }
        let rules =
            if target.resource == Resource::Rules { heads_of(fetch()?) } else { Vec::new() };
        let head = |name: &&String| {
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
            let metadata = Names { name: (*name).clone(), namespace: Some(namespace.to_owned()) };
            Head {
                api_version: berth_manifest::api_versions(kind)[0].to_owned(),
                kind: kind.name().to_owned(),
                metadata,
            }
        };
        Ok(names.iter().map(head).collect())
    }
}
