//! Slurm's partitions and accounts as queues, and its QOS as priority classes.

mod entry;
mod nodes;

use std::collections::BTreeMap;

use berth_model::{limits, names};
use berth_slurm_syntax::names::object_name;
use berth_slurm_syntax::{host_list, sizes};
use serde_json::{Value, json};

use self::entry::{Source, asks_for_something};
use self::nodes::Nodes;
use crate::{Input, Intake, Origin, ReadError};

/// Begin the settings that are about Slurm's own daemons and plugins, and so mean nothing elsewhere.
const OF_THE_DAEMONS: &str = "accountingst acctgather auth autodetect backup clustername communication control \
    cred debug grestypes inactivelimit jobacctgather jobcomp launch mailprog maxarraysize maxjobcount message \
    minjobage plug proctrack returntoservice schedulertype selecttype slurm statesave switchtype taskplugin \
    tmpfs treewidth unkillable waittime";
/// What a dump has for `Fairshare=parent`.
const SHARES_OF_PARENT: [&str; 2] = ["parent", "2147483647"];

#[derive(Default)]
struct Cluster {
    nodes: Nodes,
    /// By Berth's name, each with where it came from and its name in Slurm.
    queues: BTreeMap<String, (Origin, String, Value)>,
    classes: Vec<(Origin, Value)>,
    /// By account, who may use it.
    members: BTreeMap<String, Vec<String>>,
    enforces_accounts: bool,
    /// The settings of `slurm.conf` that partitions inherit.
    partition_defaults: Vec<(String, String)>,
    warnings: Vec<String>,
}

impl Cluster {
    fn add_queue(
        &mut self,
        source: &Source,
        mut spec: Value,
        mut annotations: Value,
    ) -> Result<(), ReadError> {
        let name = object_name(&source.name);
        if let Some((origin, other, _)) = self.queues.get(&name) {
            let cause = format!(
                "would be the queue {name:?}, as would {other:?} of {origin}; rename one in the file"
            );
            return Err(source.refuse("its name", cause));
        }
        annotations[names::SLURM_NAME] = json!((name != source.name).then_some(&source.name));
        for fields in [&mut spec, &mut annotations].into_iter().filter_map(Value::as_object_mut) {
            fields.retain(|_, value| !value.is_null() && *value != json!({}));
        }
        let mut queue = json!({"apiVersion": names::API_VERSION, "kind": "Queue", "metadata": {"name": name}, "spec": spec});
        if annotations != json!({}) {
            queue["metadata"]["annotations"] = annotations;
        }
        self.queues.insert(name, (source.origin.clone(), source.name.clone(), queue));
        Ok(())
    }

    fn add_partition(&mut self, source: &mut Source) -> Result<(), ReadError> {
        let list = source.take(&["Nodes"]).unwrap_or("ALL".to_owned());
        let members = self.nodes.resolve(source, "Nodes", &list)?;
        let mut annotations = json!({names::SHARDS_PER_GPU: self.nodes.shards_per_gpu(members.iter()).map(|shards| shards.to_string())});
        let has_all = list.eq_ignore_ascii_case("all")
            || (!members.is_empty() && members.len() == self.nodes.by_name.len());
        if !has_all {
            annotations[names::PARTITION_NODES] =
                host_list::compress(&members).to_lowercase().into();
            let label = format!("{}{}", names::PARTITION_LABEL_PREFIX, object_name(&source.name));
            for name in &members {
                self.nodes
                    .by_name
                    .entry(name.clone())
                    .and_modify(|node| drop(node.labels.insert(label.clone(), true.to_string())));
            }
        }

        let mut spec = json!({"maxTime": source.take_time(&["MaxTime"])?, "defaultTime": source.take_time(&["DefaultTime"])?});
        if let Some(cpus) = source.take_number(&["DefCpuPerGPU"])?.filter(|cpus| *cpus > 0) {
            spec["defaultPerGpu"]["cpu"] = cpus.into();
        }
        if let Some(mib) = source.take_number(&["DefMemPerGPU"])?.filter(|mib| *mib > 0) {
            spec["defaultPerGpu"]["memory"] = format!("{mib}Mi").into();
        }
        match source.take(&["State"]).map(|state| state.to_lowercase()).as_deref() {
            None | Some("up") => {}
            Some("down") => spec["mode"] = "Paused".into(),
            Some("drain" | "inactive") => spec["closed"] = true.into(),
            Some(other) => {
                return Err(source
                    .refuse("State", format!("{other:.40?} is not UP, DOWN, DRAIN or INACTIVE")));
            }
        }
        if let Some(groups) =
            source.take(&["AllowGroups"]).filter(|groups| asks_for_something("", groups))
        {
            spec["groups"] = json!(Vec::from_iter(groups.split(',')));
        }
        if source.take(&["Default"]).is_some_and(|default| default.eq_ignore_ascii_case("yes"))
            && source.name != names::DEFAULT_QUEUE
        {
            self.warnings.push(source.warning(format_args!(
                "a job that names no partition goes to the queue \"default\"; to keep Default=YES, set SBATCH_PARTITION, SALLOC_PARTITION and SLURM_PARTITION to {} for every user",
                source.name
            )));
        }
        self.add_queue(source, spec, annotations)
    }

    /// `GrpTRES`, as a queue's limit.
    fn limit(&mut self, source: &mut Source) -> Result<Value, ReadError> {
        let mut limit = json!({});
        for part in
            source.take(&["GrpTRES"]).unwrap_or_default().split(',').filter(|part| !part.is_empty())
        {
            let (resource, amount) = part.split_once('=').unwrap_or((part, ""));
            let invalid = |cause: &str| source.refuse("GrpTRES", format!("{part:.40?}: {cause}"));
            let count = || amount.parse::<u32>().map_err(|_| invalid("write a whole number"));
            match resource {
                _ if amount == "-1" => {}
                "cpu" => limit[names::CPU] = count()?.into(),
                "gres/gpu" => limit[names::GPU] = count()?.into(),
                "mem" => limit[names::MEMORY] = format!("{}Mi", sizes::parse_mib(amount).map_err(invalid)?).into(),
                _ if resource.starts_with("gres/gpu:") => self.warnings.push(source.warning(format_args!(
                    "GrpTRES has {part:.40?}, which is ignored; add {}MODEL to its limit, with the model as `berth get nodes` names it",
                    names::GPU_MODEL_PREFIX
                ))),
                _ => self.warnings.push(source.warning(format_args!("GrpTRES has {part:.40?}, but Berth has no such limit and ignores it"))),
            }
        }
        if let Some(jobs) = source.take_number(&["GrpJobs"])?.filter(|jobs| *jobs > 0) {
            limit[names::PODS] = jobs.into();
            self.warnings.push(
                source.warning(
                    "GrpJobs becomes a limit on pods, of which a job has one for each node",
                ),
            );
        }
        Ok(limit)
    }

    fn add_account(&mut self, source: &mut Source, parent: &str) -> Result<(), ReadError> {
        source.take(&["Description", "Organization"]);
        let shares = source
            .take(&["Fairshare", "Share", "Shares"])
            .filter(|shares| !SHARES_OF_PARENT.contains(&shares.as_str()));
        let weight = shares.map(|shares| {
            shares.parse::<u32>().map_err(|_| {
                source.refuse("Fairshare", format!("{shares:.40?} is not a whole number"))
            })
        });
        if source.name == "root" {
            return Ok(());
        }
        let spec = json!({
            "parent": (!["", "root"].contains(&parent)).then(|| object_name(parent)),
            "weight": weight.transpose()?,
            "limit": self.limit(source)?,
            "maxTime": source.take_time(&["MaxWallDurationPerJob", "MaxWall"])?,
            "groups": self.enforces_accounts.then_some([&source.name]),
        });
        let shards = self.nodes.shards_per_gpu(self.nodes.by_name.keys());
        self.add_queue(
            source,
            spec,
            json!({names::SHARDS_PER_GPU: shards.map(|shards| shards.to_string())}),
        )
    }

    fn add_qos(&mut self, source: &mut Source) -> Result<(), ReadError> {
        source.take(&["Description"]);
        let priority = source.take_number(&["Priority"])?.unwrap_or(0);
        let victims = source.take(&["Preempt"]).filter(|victims| !victims.is_empty());
        if let Some(victims) = &victims {
            self.warnings.push(source.warning(format_args!(
                "it preempts any lower priority in its own queue, and not {victims:.80} in any"
            )));
        }
        let name = object_name(&source.name);
        let class = json!({
            "apiVersion": "scheduling.k8s.io/v1",
            "kind": "PriorityClass",
            "metadata": {"name": name},
            "value": priority.min(limits::USER_PRIORITY_MAX as u64),
            "globalDefault": name == "normal",
            "preemptionPolicy": if victims.is_some() { "PreemptLowerPriority" } else { "Never" },
        });
        self.classes.push((source.origin.clone(), class));
        Ok(())
    }

    fn add_setting(&mut self, origin: &Origin, key: &str, value: &str) {
        let lower = key.to_lowercase();
        let advice = match lower.as_str() {
            "defcpupergpu" | "defmempergpu" => {
                self.partition_defaults.push((key.to_owned(), value.to_owned()));
                return;
            }
            "accountingstorageenforce" => {
                self.enforces_accounts = asks_for_something(key, value);
                return;
            }
            "killwait" if value == limits::DEFAULT_GRACE_SECONDS.to_string() => return,
            _ if OF_THE_DAEMONS.split_whitespace().any(|prefix| lower.starts_with(prefix))
                || !asks_for_something(key, value) =>
            {
                return;
            }
            "include" => "is not followed; give that file with -f too",
            _ => "is ignored, since Berth does not support it",
        };
        self.warnings.push(format!("{origin}: {key} {value:.80?} {advice}"));
    }

    /// Nodes come first, then their devices, and then what refers to them, whatever the order of the files.
    fn convert(&mut self, input: &mut Input) -> Result<(), ReadError> {
        let mut defaults: BTreeMap<String, Vec<(String, String)>> = BTreeMap::new();
        let mut sources = Vec::new();
        for entry in std::mem::take(&mut input.slurm) {
            let kind = entry.fields[0].0.to_lowercase();
            let is_of_gres = |(key, _): &(String, String)| {
                ["name", "autodetect"].contains(&&*key.to_lowercase())
            };
            let stage = match kind.as_str() {
                "nodename" | "name" if entry.fields.iter().any(is_of_gres) => 1,
                "nodename" => 0,
                "nodeset" => 2,
                "partitionname" | "cluster" | "parent" | "account" | "user" | "qos" => 3,
                _ => {
                    for (key, value) in &entry.fields {
                        self.add_setting(&entry.origin, key, value);
                    }
                    continue;
                }
            };
            let inherited =
                defaults.get(&kind).filter(|_| stage != 1).map_or(&[][..], Vec::as_slice);
            let source = Source::new(entry, inherited);
            if source.name == "DEFAULT" {
                defaults.insert(kind, source.fields().to_vec());
            } else {
                sources.push((stage, source));
            }
        }
        sources.sort_by_key(|(stage, _)| *stage);

        let mut parent = String::new();
        for (stage, mut source) in sources {
            match (stage, source.kind.as_str()) {
                (0, _) => self.nodes.add(&mut source, &mut self.warnings)?,
                (1, _) => self.nodes.add_devices(&mut source)?,
                (2, _) => self.nodes.add_set(&mut source)?,
                (_, "partitionname") => {
                    source.inherit(&self.partition_defaults);
                    self.add_partition(&mut source)?;
                }
                (_, "account") => self.add_account(&mut source, &parent)?,
                (_, "qos") => self.add_qos(&mut source)?,
                (_, "parent") => parent.clone_from(&source.name),
                (_, kind) => {
                    if kind == "user" && parent != "root" {
                        self.members
                            .entry(object_name(&parent))
                            .or_default()
                            .push(source.name.clone());
                    }
                    source.take(&["DefaultAccount", "AdminLevel"]);
                    source.take_if(&["Fairshare", "Share"], |shares| {
                        shares == "1" || SHARES_OF_PARENT.contains(&shares)
                    });
                }
            }
            self.warnings.extend(source.leftovers());
        }
        Ok(())
    }
}

/// Converts those of `input`'s files that are Slurm's, and adds to its warnings. Nodes are only for a
/// simulation, since agents bring their own.
pub fn import_slurm(input: &mut Input, with_nodes: bool) -> Result<Vec<Value>, ReadError> {
    let Some(first) = input.slurm.first().map(|entry| entry.origin.clone()) else {
        return Ok(Vec::new());
    };
    let mut cluster = Cluster::default();
    cluster.convert(input)?;
    input.warnings.append(&mut cluster.warnings);
    for (queue, users) in &cluster.members {
        let until = if cluster.enforces_accounts {
            "nobody can use it until then"
        } else {
            "until its `groups` are set, anyone can use it"
        };
        input.warnings.push(format!("users are not imported: give {:.200} tokens for the queue {queue:?}, or put them in its group; {until}", users.join(", ")));
    }
    if !cluster.queues.is_empty() {
        input.notes.push("Unlike Slurm by default, Berth may evict and requeue a job so that another queue gets its share. A queue's minRunTime limits that.".to_owned());
    }

    let queues = cluster.queues.into_values().map(|(origin, _, queue)| (origin, queue));
    let nodes = cluster
        .nodes
        .by_name
        .iter()
        .filter(|_| with_nodes)
        .map(|(name, node)| (Origin { line: None, ..first.clone() }, node.manifest(name)));
    let mut intake = Intake::default();
    let check =
        |(origin, manifest): (Origin, Value)| match intake.admit(manifest.to_string().as_bytes()) {
            Ok(_) => Ok(manifest),
            Err(refusal) => Err(ReadError { origin, cause: refusal.to_string() }),
        };
    queues.chain(cluster.classes).chain(nodes).map(check).collect()
}
