//! The objects that a command stands for: a pod, a gang with its binding, one of those for each task,
//! or a Job for an array.

use std::collections::BTreeMap;
use std::path::Path;

use berth_api::{Gpus, Rank, RunRequest, Task};
use berth_manifest::parse_duration;
use berth_model::error::FieldError;
use berth_model::indexes::Indexes;
use berth_model::inputs::Attachment;
use berth_model::quantity::Quantity;
use berth_model::signals::WarningSignal;
use berth_model::{limits, names};
use serde_json::{Value, json};
use uuid::Uuid;

/// Nothing runs in less, so a smaller `memory` is a slip of its unit.
const MEMORY_BYTES_MIN: i128 = 1 << 20;

pub struct Manifests<'a> {
    pub request: &'a RunRequest,
    pub namespace: &'a str,
    pub name: &'a str,
    /// The id of the submitter's stored variables.
    pub environment: Option<Uuid>,
    /// The id of the stored `inputData`.
    pub input: Option<Uuid>,
}

/// In a manifest, `$$` is one `$`, and a lone one may begin a reference.
fn escape_dollars(text: &str) -> String {
    text.replace('$', "$$")
}

fn given<const N: usize>(entries: [(&str, Option<String>); N]) -> BTreeMap<String, String> {
    entries.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?))).collect()
}

fn with_commas(words: &[String]) -> Option<String> {
    (!words.is_empty()).then(|| words.join(","))
}

/// `path`, which starts at `dir` if it is relative.
fn resolve(dir: &str, path: &str) -> String {
    Path::new(dir).join(path).display().to_string()
}

/// Rounded up to whole seconds.
fn seconds(field: &str, text: &Option<String>) -> Result<Option<u64>, FieldError> {
    let time = text
        .as_deref()
        .map(parse_duration)
        .transpose()
        .map_err(|cause| FieldError::new(field, cause))?;
    Ok(time.map(|time| time.as_millis().div_ceil(1000) as u64))
}

/// Refuses what makes no sense together, or would fail later and less clearly.
pub fn check(request: &RunRequest) -> Result<(), FieldError> {
    let refuse = |field: &str, cause: &str| Err(FieldError::new(field, cause));
    let is_gang = request.nodes > Some(1);
    if request.command.is_empty() && request.image.is_none() {
        return refuse("command", "is needed, since there is no image");
    }
    if request.nodes.is_some_and(|nodes| !(1..=limits::GANG_MEMBERS).contains(&nodes)) {
        return refuse("nodes", &format!("must be 1 to {}", limits::GANG_MEMBERS));
    }
    if request.array.is_some() && is_gang {
        return refuse("array", "makes independent pods, so it cannot be combined with nodes");
    }
    if request.array.is_some() && !request.tasks.is_empty() {
        return refuse("tasks", "cannot be combined with array");
    }
    if request.tasks.len() > limits::ARRAY_TASKS {
        return refuse("tasks", &format!("are more than {}", limits::ARRAY_TASKS));
    }
    if !request.tasks.is_sorted_by(|one, next| one.index < next.index) {
        return refuse("tasks", "must be in order of index, with no index twice");
    }
    let is_object = |key| request.affinity.as_ref()?.get(key).map(Value::is_object);
    if is_object("podAntiAffinity") == Some(false) {
        return refuse("affinity.podAntiAffinity", "must be an object");
    }
    if request.affinity.is_some() && request.node.is_some() {
        return refuse("node", "cannot be combined with affinity");
    }
    if (request.stdin || request.tty)
        && (request.array.is_some()
            || !request.tasks.is_empty()
            || is_gang
            || request.retries > Some(0)
            || request.requeue == Some(true))
    {
        return refuse(
            "stdin",
            "goes to one run of one pod, so neither it nor tty can be combined with array, nodes, retries or requeue",
        );
    }
    if request.upload.is_some() && request.workdir.is_some() {
        return refuse(
            "workdir",
            "cannot be combined with upload, which is the folder that the command starts in",
        );
    }
    if seconds("time", &request.time)? == Some(0) {
        return refuse("time", "is zero; leave it out for no limit");
    }
    match (
        request.signal.as_deref().map(str::parse::<WarningSignal>),
        seconds("time", &request.time)?,
    ) {
        (Some(Err(cause)), _) => return refuse("signal", cause),
        (Some(Ok(WarningSignal { lead, .. })), Some(time)) if lead.as_secs() >= time => {
            return refuse(
                "signal",
                &format!(
                    "would come {} s before the end of a run of {time} s; write a smaller @SECONDS",
                    lead.as_secs()
                ),
            );
        }
        _ => {}
    }
    let memory = request
        .memory
        .as_deref()
        .and_then(|text| Some((text, text.parse::<Quantity>().ok()?.units())));
    match memory {
        Some((text, bytes @ ..MEMORY_BYTES_MIN)) => refuse(
            "memory",
            &format!(
                "{text} means {bytes} bytes, in which nothing can run; give it a unit, such as Mi or Gi"
            ),
        ),
        _ => Ok(()),
    }
}

/// `INDEXES[%THROTTLE]`.
fn parse_array(text: &str) -> Result<(Indexes, u32), String> {
    let (indexes, throttle) =
        text.split_once('%').map_or((text, None), |(all, most)| (all, Some(most)));
    let indexes: Indexes = indexes.parse()?;
    let throttle = match throttle.map(str::parse) {
        None => limits::JOB_PARALLELISM,
        Some(Ok(throttle @ 1..)) => throttle,
        Some(_) => {
            return Err("after the %, write how many may run at once, such as 0-29%4".to_owned());
        }
    };
    let parallelism = throttle.min(indexes.count());
    Ok((indexes, parallelism))
}

/// Adds `term` to the pod's required anti-affinity.
fn keep_apart(pod: &mut Value, term: Value) {
    let rules = &mut pod["spec"]["affinity"]["podAntiAffinity"];
    let key = "requiredDuringSchedulingIgnoredDuringExecution";
    let mut terms = berth_manifest::items(&rules[key]).to_vec();
    terms.push(term);
    *rules = json!({key: terms});
}

impl Manifests<'_> {
    /// By rank. Those of the last of several tasks, and none for an array.
    pub fn pod_names(&self) -> Vec<String> {
        match self.request.tasks.last() {
            _ if self.request.array.is_some() => Vec::new(),
            Some(task) => self.pod_names_of(&self.name_of(task)),
            None => self.pod_names_of(self.name),
        }
    }

    fn name_of(&self, task: &Task) -> String {
        format!("{}-{}", self.name, task.index)
    }

    fn pod_names_of(&self, job: &str) -> Vec<String> {
        match self.request.nodes {
            Some(nodes @ 2..) => (0..nodes).map(|rank| format!("{job}-{rank}")).collect(),
            _ => vec![job.to_owned()],
        }
    }

    pub fn is_gang(&self) -> bool {
        self.request.nodes > Some(1)
    }

    /// The template of every pod.
    pub fn pod(&self) -> Result<Value, FieldError> {
        let mut labels = self.request.labels.clone();
        labels.extend(given([
            (names::QUEUE_LABEL, self.request.queue.clone()),
            (names::ARRAY_LABEL, self.request.tasks.first().map(|_| self.name.to_owned())),
        ]));
        let metadata = json!({"namespace": self.namespace, "name": self.name, "labels": labels, "annotations": self.annotations()});
        Ok(json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": self.spec()?}))
    }

    pub fn check_size(&self, pod: &Value) -> Result<(), FieldError> {
        let pods = self.request.nodes.unwrap_or(1) as usize * self.request.tasks.len().max(1);
        if pods > 1 && pod.to_string().len().saturating_mul(pods) > limits::INPUT_BYTES {
            let field = if self.request.tasks.is_empty() { "nodes" } else { "tasks" };
            return Err(FieldError::new(field, limits::too_many_bytes()));
        }
        Ok(())
    }

    /// The pods of one job, by rank. With `is_spread`, no two of them share a node.
    pub fn members(&self, pod: &Value, job: &str, is_spread: bool) -> Vec<Value> {
        let member = |(rank, name): (usize, String)| {
            let mut member = pod.clone();
            member["metadata"]["name"] = name.into();
            if self.is_gang() {
                member["metadata"]["labels"][names::BINDING_LABEL] = job.into();
            }
            if self.is_gang() && self.request.has_leader && rank == 0 {
                member["metadata"]["annotations"][names::GANG_LEADER] = "true".into();
            }
            if is_spread {
                let term = json!({"topologyKey": names::HOSTNAME_LABEL, "labelSelector": {"matchLabels": {names::BINDING_LABEL: job}}});
                keep_apart(&mut member, term);
            }
            if let Some(Rank { resources, node }) = self.request.ranks.get(rank) {
                for (resource, amount) in resources {
                    member["spec"]["containers"][0]["resources"]["limits"][resource] =
                        amount.as_str().into();
                }
                if let Some(node) = node {
                    member["spec"]["nodeSelector"][names::HOSTNAME_LABEL] = node.as_str().into();
                }
            }
            member
        };
        self.pod_names_of(job).into_iter().enumerate().map(member).collect()
    }

    /// Every object, one on each line.
    pub fn lines(&self, pod: Value, is_spread: bool) -> Result<String, FieldError> {
        if let Some(array) = &self.request.array {
            let (indexes, parallelism) =
                parse_array(array).map_err(|cause| FieldError::new("array", cause))?;
            return Ok(format!("{}\n", self.job(pod, &indexes, parallelism)));
        }
        if self.request.tasks.is_empty() {
            return Ok(self.lines_of_job(&pod, self.name, is_spread));
        }
        let lines_of_task = |task: &Task| {
            let mut pod = pod.clone();
            let annotations = &mut pod["metadata"]["annotations"];
            annotations[names::ARRAY_INDEX] = task.index.to_string().into();
            if let Some(after) = with_commas(&[&self.request.after[..], &task.after].concat()) {
                annotations[names::AFTER] = after.into();
            }
            self.lines_of_job(&pod, &self.name_of(task), is_spread)
        };
        Ok(self.request.tasks.iter().map(lines_of_task).collect())
    }

    fn lines_of_job(&self, pod: &Value, job: &str, is_spread: bool) -> String {
        let mut objects = self.members(pod, job, is_spread);
        if self.is_gang() {
            objects.push(json!({
                "apiVersion": names::API_VERSION,
                "kind": "QueueBinding",
                "metadata": {"name": job, "namespace": self.namespace, "annotations": {names::ENDS_WITH_PODS: "true"}},
                "spec": {"queue": self.request.queue, "minMember": objects.len()},
            }));
        }
        objects.iter().map(|object| format!("{object}\n")).collect()
    }

    /// The queue's label stays on the template: on the Job it would make the pods a gang. Retries are
    /// the template's too, so that an index keeps one name and one log.
    fn job(&self, mut pod: Value, indexes: &Indexes, parallelism: u32) -> Value {
        let metadata = json!({"labels": pod["metadata"]["labels"].take(), "annotations": pod["metadata"]["annotations"].take()});
        json!({
            "apiVersion": "batch/v1",
            "kind": "Job",
            "metadata": {"name": self.name, "namespace": self.namespace, "annotations": {names::INDEXES: indexes.to_string()}},
            "spec": {
                "completionMode": "Indexed",
                "completions": indexes.count(),
                "parallelism": parallelism,
                "backoffLimitPerIndex": 0,
                "template": {"metadata": metadata, "spec": pod["spec"].take()},
            },
        })
    }

    fn annotations(&self) -> BTreeMap<String, String> {
        let request = self.request;
        let starts_in_submit_dir =
            request.image.is_none() && request.workdir.is_none() && request.upload.is_none();
        // An uploaded folder, and a container's, are gone once the pod has ended.
        let output = request.output.as_ref().map(|path| match &request.submit_dir {
            Some(dir) if request.workdir.is_none() || request.image.is_some() => {
                resolve(&dir.replace('%', "%%"), path)
            }
            _ => path.clone(),
        });
        // Input that has been read cannot be read again.
        let requeue = if request.stdin || request.tty { Some(false) } else { request.requeue };
        let mut annotations = request.annotations.clone();
        annotations.extend(given([
            (names::ARRAY_THROTTLE, request.throttle.map(|throttle| throttle.to_string())),
            (names::DURATION, request.duration.clone().or(request.time.clone())),
            (names::PREFERRED_DIR, request.submit_dir.clone().filter(|_| starts_in_submit_dir)),
            (names::CPU_BIND, request.cpu_bind.then(|| true.to_string())),
            (names::GPU_MODELS, with_commas(&request.models)),
            (names::AFTER, with_commas(&request.after)),
            (names::AFTER_ANY, with_commas(&request.after_any)),
            (names::HOLD, request.hold.then(|| true.to_string())),
            (names::RETRIES, request.retries.map(|retries| retries.to_string())),
            (names::REQUEUE, requeue.map(|requeue| requeue.to_string())),
            (names::SIGNAL, request.signal.clone()),
            (names::OUTPUT, output),
            (Attachment::Environment.annotation(), self.environment.map(|id| id.to_string())),
            (Attachment::Upload.annotation(), request.upload.clone()),
            (
                Attachment::Input.annotation(),
                self.input.map(|id| id.to_string()).or(request.input.clone()),
            ),
        ]));
        for (plugin, json) in &request.plugins {
            annotations.insert(format!("{}{plugin}", names::PLUGIN_PREFIX), json.clone());
        }
        annotations
    }

    fn spec(&self) -> Result<Value, FieldError> {
        let request = self.request;
        let mut selector = request.selector.clone();
        let runtime = if request.image.is_some() {
            names::RUNS_CONTAINERS_LABEL
        } else {
            names::RUNS_PROCESSES_LABEL
        };
        selector.insert(runtime.into(), "true".into());
        let mut spec = json!({"restartPolicy": "Never", "nodeSelector": selector, "containers": [self.container()?]});
        if let Some(class) = &request.priority_class {
            spec["priorityClassName"] = class.as_str().into();
        }
        if request.host_network {
            spec["hostNetwork"] = true.into();
        }
        if let Some(seconds) = seconds("time", &request.time)? {
            spec["activeDeadlineSeconds"] = seconds.into();
        }
        if let Some(seconds) = seconds("grace", &request.grace)? {
            spec["terminationGracePeriodSeconds"] = seconds.into();
        }
        if !request.pull_secrets.is_empty() {
            spec["imagePullSecrets"] =
                request.pull_secrets.iter().map(|name| json!({"name": name})).collect();
        }
        if let Some(affinity) = &request.affinity {
            spec["affinity"] = affinity.clone().into();
        }
        // Not nodeName, which would skip the queue.
        if let Some(node) = &request.node {
            let term = json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]});
            spec["affinity"] = json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}});
        }
        Ok(spec)
    }

    fn container(&self) -> Result<Value, FieldError> {
        let request = self.request;
        let mut limits = given([
            (names::CPU, request.cpu.clone()),
            (names::MEMORY, request.memory.clone()),
            (names::GPU_MEMORY, request.gpu_memory.clone()),
        ]);
        if let Some(gpus) = &request.gpus {
            let (resource, amount) =
                match gpus.parse().map_err(|cause: String| FieldError::new("gpus", cause))? {
                    Gpus::Whole(count) => (names::GPU, count),
                    Gpus::Milli(milli) => (names::GPU_MILLI, milli),
                };
            limits.insert(resource.to_owned(), amount.to_string());
        }
        limits.extend(request.resources.clone());

        let mut variables = Vec::from_iter(
            request
                .env
                .iter()
                .map(|(name, value)| json!({"name": name, "value": escape_dollars(value)})),
        );
        for secret in &request.secrets {
            let (variable, source) = secret.split_once('=').unwrap_or((secret, secret));
            let (name, key) = source.split_once('/').unwrap_or((source, source));
            variables.push(json!({"name": variable, "valueFrom": {"secretKeyRef": {"name": name, "key": key}}}));
        }

        let mut container =
            json!({"name": "main", "env": variables, "resources": {"limits": limits}});
        if !request.command.is_empty() {
            container["command"] =
                request.command.iter().map(|word| escape_dollars(word)).collect();
        }
        let workdir = request.workdir.as_ref().map(|path| match &request.submit_dir {
            Some(dir) if request.image.is_none() => resolve(dir, path),
            _ => path.clone(),
        });
        for (field, value) in given([("image", request.image.clone()), ("workingDir", workdir)]) {
            container[field] = value.into();
        }
        if request.stdin || request.tty {
            container["stdin"] = true.into();
            container["stdinOnce"] = true.into();
            container["tty"] = request.tty.into();
        }
        Ok(container)
    }
}
