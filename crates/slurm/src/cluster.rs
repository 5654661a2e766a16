//! Nodes, queues and priority classes, as far as Slurm's commands show them.

use std::collections::BTreeMap;

use berth_api::{self as api, Resource};
use berth_client::Client;
use berth_model::labels::Labels;
use berth_model::names;
use berth_model::quantity::Quantity;
use berth_slurm_syntax::host_list;
use berth_slurm_syntax::names::object_name;
use serde::Deserialize;
use serde_json::Value;

pub fn items(client: &Client, resource: Resource) -> anyhow::Result<Vec<Value>> {
    #[derive(Deserialize)]
    struct List {
        items: Vec<Value>,
    }
    Ok(serde_json::from_slice::<List>(&client.list(resource, &[])?)?.items)
}

pub fn name_of(object: &Value) -> &str {
    object["metadata"]["name"].as_str().unwrap_or_default()
}

fn quantity(value: &Value) -> Option<Quantity> {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned).parse().ok()
}

#[derive(Clone, Copy, Default)]
pub struct Amounts {
    pub cpus: u64,
    pub memory_mib: u64,
    pub gpu_milli: u64,
}

impl Amounts {
    fn of(list: &Value, round_cpus: fn(u64) -> u64) -> Self {
        let milli = |resource: &str| quantity(&list[resource]).map_or(0, Quantity::millis);
        Self {
            cpus: round_cpus(milli(names::CPU) as u64),
            memory_mib: ((milli(names::MEMORY) / 1000) >> 20) as u64,
            gpu_milli: milli(names::GPU) as u64,
        }
    }

    pub fn holds(self, other: Self) -> bool {
        self.cpus >= other.cpus
            && self.memory_mib >= other.memory_mib
            && self.gpu_milli >= other.gpu_milli
    }
}

pub struct Node {
    pub name: String,
    pub labels: Labels,
    pub address: Option<String>,
    pub size: Amounts,
    pub allocated: Amounts,
    pub is_cordoned: bool,
    pub is_down: bool,
    /// Why it is cordoned or down.
    pub reason: Option<String>,
    pub stopped_by: Option<String>,
}

impl Node {
    fn of(node: &Value) -> Self {
        let status = &node["status"];
        let text = |value: &Value| value.as_str().map(str::to_owned);
        let annotation = |key: &str| text(&node["metadata"]["annotations"][key]);
        let mut conditions = status["conditions"].as_array().into_iter().flatten();
        let unready = conditions
            .find(|condition| condition["type"] == "Ready" && condition["status"] != "True");
        Self {
            name: name_of(node).to_owned(),
            labels: Labels::deserialize(&node["metadata"]["labels"]).unwrap_or_default(),
            address: text(&status["addresses"][0]["address"]),
            size: Amounts::of(&status["allocatable"], |milli| milli / 1000),
            allocated: Amounts::of(&status["allocated"], |milli| milli.div_ceil(1000)),
            is_cordoned: node["spec"]["unschedulable"] == true,
            is_down: unready.is_some(),
            reason: annotation(names::CORDON_REASON)
                .or(unready.and_then(|unready| text(&unready["message"]))),
            stopped_by: annotation(names::STOPPED_BY),
        }
    }

    pub fn model(&self) -> &str {
        names::label(&self.labels, names::GPU_PRODUCT_LABEL).unwrap_or_default()
    }

    /// `feature` is a label's key, or `KEY=VALUE`.
    pub fn has_feature(&self, feature: &str) -> bool {
        match feature.split_once('=') {
            Some((key, value)) => self.labels.get(key).is_some_and(|actual| actual == value),
            None => self.labels.contains_key(feature),
        }
    }

    /// Its labels, but for those that Berth or Kubernetes sets.
    pub fn features(&self) -> Option<String> {
        let unprefixed = self.labels.iter().filter(|(key, _)| !key.contains('/'));
        let feature = |(key, value): (&String, &String)| match value.as_str() {
            "" | "true" => key.clone(),
            _ => format!("{key}={value}"),
        };
        Some(Vec::from_iter(unprefixed.map(feature)).join(","))
            .filter(|features| !features.is_empty())
    }

    /// `gpu:a100:2`, for that many thousandths of its cards.
    pub fn gres(&self, gpu_milli: u64) -> Option<String> {
        let model = self.model().to_lowercase();
        let word = model.split(['-', ' ']).find(|word| word.contains(|c: char| c.is_ascii_digit()));
        let count = gpu_milli as f64 / 1000.0;
        (self.size.gpu_milli > 0).then(|| match word.unwrap_or(&model) {
            "" => format!("gpu:{count}"),
            word => format!("gpu:{word}:{count}"),
        })
    }

    pub fn is_busy(&self) -> bool {
        self.allocated.cpus > 0 || self.allocated.gpu_milli > 0
    }

    /// Short and long.
    pub fn state(&self) -> (&'static str, &'static str) {
        match (self.is_down, self.is_cordoned, self.is_busy()) {
            (true, ..) => ("down*", "down*"),
            (_, true, true) => ("drng", "draining"),
            (_, true, false) => ("drain", "drained"),
            (.., false) => ("idle", "idle"),
            _ if self.allocated.cpus >= self.size.cpus => ("alloc", "allocated"),
            _ => ("mix", "mixed"),
        }
    }
}

/// In Slurm's order.
pub fn nodes(client: &Client) -> anyhow::Result<Vec<Node>> {
    let mut nodes = Vec::from_iter(items(client, Resource::Nodes)?.iter().map(Node::of));
    nodes.sort_by_cached_key(|node| host_list::sort_key(&node.name));
    Ok(nodes)
}

pub struct Queues(BTreeMap<String, Value>);

impl Queues {
    pub fn read(client: &Client) -> anyhow::Result<Self> {
        let all = items(client, Resource::Queues)?;
        let mut queues =
            BTreeMap::from_iter(all.into_iter().map(|queue| (name_of(&queue).to_owned(), queue)));
        queues.entry(names::DEFAULT_QUEUE.to_owned()).or_default();
        Ok(Self(queues))
    }

    /// The queue of a partition or an account.
    pub fn find(&self, name: &str) -> Option<&str> {
        self.0.get_key_value(&object_name(name)).map(|(name, _)| name.as_str())
    }

    /// Those that can have pods, which a parent cannot.
    pub fn leaves(&self) -> impl Iterator<Item = &str> {
        let parents: berth_model::HashSet<&str> =
            self.0.values().filter_map(|queue| queue["spec"]["parent"].as_str()).collect();
        self.0.keys().map(String::as_str).filter(move |name| !parents.contains(name))
    }

    /// The value at `pointer` of the queue, or of the nearest ancestor that has one.
    pub fn inherited(&self, name: &str, pointer: &str) -> Option<&Value> {
        let parent = |queue: &&Value| self.0.get(queue["spec"]["parent"].as_str()?);
        let line = std::iter::successors(self.0.get(name), parent);
        line.take(berth_model::limits::NESTING).find_map(|queue| queue.pointer(pointer))
    }

    pub fn annotation(&self, name: &str, key: &str) -> Option<&str> {
        self.inherited(name, &format!("/metadata/annotations/{}", key.replace('/', "~1")))?.as_str()
    }

    /// The name that it had in Slurm, if it was imported under another.
    pub fn slurm_name<'a>(&'a self, name: &'a str) -> &'a str {
        self.0
            .get(name)
            .and_then(|queue| queue["metadata"]["annotations"][names::SLURM_NAME].as_str())
            .unwrap_or(name)
    }

    pub fn cpus_per_gpu(&self, name: &str) -> Option<u32> {
        quantity(self.inherited(name, "/spec/defaultPerGpu/cpu")?)?.units().try_into().ok()
    }

    /// `field` is `maxTime` or `defaultTime`.
    pub fn seconds(&self, name: &str, field: &str) -> Option<u64> {
        let span = berth_manifest::parse_duration(
            self.inherited(name, &format!("/spec/{field}"))?.as_str()?,
        );
        Some(span.ok()?.as_secs())
    }

    /// As Slurm has it for a partition.
    pub fn availability(&self, name: &str) -> &'static str {
        match self.0.get(name).and_then(|queue| queue["status"]["state"].as_str()) {
            Some("Closed") => "inact",
            Some("Paused" | "Draining") => "down",
            _ => "up",
        }
    }

    /// The nodes of a partition that was imported. `None` for all.
    pub fn node_names(&self, name: &str) -> Option<berth_model::HashSet<String>> {
        Some(
            host_list::expand(self.annotation(name, names::PARTITION_NODES)?)
                .ok()?
                .into_iter()
                .collect(),
        )
    }
}

pub fn caller(client: &Client) -> anyhow::Result<berth_model::access::Caller> {
    Ok(client.get::<api::Token>(api::WHOAMI)?.caller)
}

/// The queue of a job that names none.
pub fn default_queue(client: &Client) -> anyhow::Result<String> {
    Ok(match &caller(client)?.queues[..] {
        [only] => only.clone(),
        _ => names::DEFAULT_QUEUE.to_owned(),
    })
}
