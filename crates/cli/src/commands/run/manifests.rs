//! The objects that `berth run` applies.

use std::collections::BTreeMap;

use anyhow::Context;
use berth_model::names;
use serde_json::{Value, json};

use super::{Gpus, Run};

pub struct Submission {
    pub namespace: String,
    /// The pods' names, by rank.
    pub pods: Vec<String>,
    /// The pods, and then a gang's binding.
    pub objects: Vec<Value>,
}

/// In a manifest, `$$` is one `$`, and a lone one may begin a reference.
fn escape_dollars(text: &str) -> String {
    text.replace('$', "$$")
}

fn entries_with_values<const N: usize>(
    entries: [(&str, Option<&String>); N],
) -> BTreeMap<String, String> {
    entries.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?.clone()))).collect()
}

fn current_dir() -> anyhow::Result<String> {
    let dir = std::env::current_dir().context("finding this folder; pass --workdir")?;
    let name = dir.to_str().map(str::to_owned);
    name.with_context(|| format!("the name of {} is not UTF-8; pass --workdir", dir.display()))
}

impl Run {
    pub(super) fn submission(&self, namespace: &str) -> anyhow::Result<Submission> {
        let name = self.name.clone().unwrap_or_else(|| self.generate_name());
        let gang = Some(&name).filter(|_| self.nodes > 1);
        let pods = match gang {
            Some(name) => (0..self.nodes).map(|rank| format!("{name}-{rank}")).collect(),
            None => vec![name.clone()],
        };
        let here =
            (self.image.is_none() && self.workdir.is_none()).then(current_dir).transpose()?;
        let mut annotations = entries_with_values([
            (names::DURATION, self.duration.as_ref()),
            (names::PREFERRED_DIR, here.as_ref()),
        ]);
        if self.cpu_bind {
            annotations.insert(names::CPU_BIND.to_owned(), "true".to_owned());
        }
        for (plugin, request) in &self.plugins {
            annotations.insert(format!("{}{plugin}", names::PLUGIN_PREFIX), request.text.clone());
        }
        let metadata = json!({
            "namespace": namespace,
            "labels": entries_with_values([(names::QUEUE_LABEL, self.queue.as_ref()), (names::BINDING_LABEL, gang)]),
            "annotations": annotations,
        });
        let template =
            json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": self.spec()?});
        let pod = |name: &String| {
            let mut pod = template.clone();
            pod["metadata"]["name"] = name.as_str().into();
            pod
        };
        let binding = gang.map(|name| {
            json!({
                "apiVersion": names::API_VERSION,
                "kind": "QueueBinding",
                "metadata": {"name": name, "namespace": namespace},
                "spec": {"queue": self.queue, "minMember": self.nodes},
            })
        });
        Ok(Submission {
            namespace: namespace.to_owned(),
            objects: pods.iter().map(pod).chain(binding).collect(),
            pods,
        })
    }

    fn generate_name(&self) -> String {
        let program = self
            .command
            .first()
            .or(self.image.as_ref())
            .and_then(|word| word.rsplit('/').next())
            .unwrap_or_default();
        let letters: String =
            program.chars().take_while(char::is_ascii_alphanumeric).take(20).collect();
        format!(
            "{}-{}",
            if letters.is_empty() { "run".into() } else { letters.to_lowercase() },
            hex::encode(rand::random::<[u8; 4]>())
        )
    }

    fn spec(&self) -> anyhow::Result<Value> {
        let runtime_label = if self.image.is_some() {
            names::RUNS_CONTAINERS_LABEL
        } else {
            names::RUNS_PROCESSES_LABEL
        };
        let selector: BTreeMap<String, String> =
            self.selectors.iter().cloned().chain([(runtime_label.into(), "true".into())]).collect();
        let mut spec = json!({"restartPolicy": "Never", "nodeSelector": selector, "containers": [self.container()?]});
        if let Some(class) = &self.priority_class {
            spec["priorityClassName"] = class.as_str().into();
        }
        if self.host_network {
            spec["hostNetwork"] = true.into();
        }
        // Not nodeName, which would skip the queue.
        if let Some(node) = &self.node {
            let term = json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]});
            spec["affinity"] = json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}});
        }
        Ok(spec)
    }

    fn container(&self) -> anyhow::Result<Value> {
        let mut limits = entries_with_values([
            (names::CPU, self.cpu.as_ref()),
            (names::MEMORY, self.memory.as_ref()),
            (names::GPU_MEMORY, self.gpu_memory.as_ref()),
        ]);
        if let Some(gpus) = self.gpus {
            let (resource, amount) = match gpus {
                Gpus::Whole(count) => (names::GPU, count),
                Gpus::Milli(milli) => (names::GPU_MILLI, milli),
            };
            limits.insert(resource.to_owned(), amount.to_string());
        }
        limits.extend(self.resources.iter().cloned());

        let mut variables = entries_with_values([(
            "PATH",
            std::env::var("PATH").ok().as_ref().filter(|_| self.image.is_none()),
        )]);
        for word in &self.environment {
            let inherited = || {
                std::env::var(word)
                    .map(|value| (word.clone(), value))
                    .with_context(|| format!("--env {word}"))
            };
            let (name, value) = super::parse_pair(word).or_else(|_| inherited())?;
            variables.insert(name, value);
        }
        let variables: Vec<Value> = variables
            .iter()
            .map(|(name, value)| json!({"name": name, "value": escape_dollars(value)}))
            .collect();
        let mut container =
            json!({"name": "main", "env": variables, "resources": {"limits": limits}});
        if !self.command.is_empty() {
            container["command"] = self.command.iter().map(|word| escape_dollars(word)).collect();
        }
        for (field, value) in entries_with_values([
            ("image", self.image.as_ref()),
            ("workingDir", self.workdir.as_ref()),
        ]) {
            container[field] = value.into();
        }
        Ok(container)
    }
}
