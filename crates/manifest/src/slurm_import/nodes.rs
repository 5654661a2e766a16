//! The nodes of `slurm.conf`, with what `gres.conf` adds.

use std::collections::BTreeMap;

use berth_model::labels::Labels;
use berth_model::names;
use berth_slurm_syntax::host_list;
use serde_json::{Value, json};

use super::entry::Source;
use crate::ReadError;

#[derive(Clone, Default)]
pub struct Node {
    cpus: u64,
    memory_mib: Option<u64>,
    cards: u64,
    shards: u64,
    model: Option<String>,
    pub labels: Labels,
    /// The cards that `gres.conf` has listed so far.
    listed_cards: u64,
}

#[derive(Default)]
pub struct Nodes {
    pub by_name: BTreeMap<String, Node>,
    pub sets: BTreeMap<String, Vec<String>>,
}

impl Node {
    fn add_gres(
        &mut self,
        source: &Source,
        gres: &str,
        warnings: &mut Vec<String>,
    ) -> Result<(), ReadError> {
        // `(S:0-1)` says which sockets the cards are near.
        let parts = Vec::from_iter(gres.split('(').next().unwrap_or_default().split(':'));
        let count = parts.last().and_then(|count| count.parse::<u32>().ok()).map(u64::from);
        let model = parts.get(1).filter(|_| parts.len() > 2 || count.is_none());
        match parts[0] {
            "gpu" => {
                if self.cards > 0 && self.model.as_deref() != model.copied() {
                    warnings.push(
                        source.warning("has several types of GPU, and a node of Berth's has one"),
                    );
                }
                self.cards += count.unwrap_or(1);
                self.model = self.model.take().or(model.map(|model| (*model).to_owned()));
            }
            "shard" => {
                self.shards +=
                    count.ok_or_else(|| source.refuse("Gres", "a shard needs a count"))?
            }
            "" | "mps" => {}
            _ => warnings.push(source.warning(format_args!(
                "Berth ignores the resource {gres:.40?}; a device plugin can offer it"
            ))),
        }
        Ok(())
    }

    pub fn manifest(&self, name: &str) -> Value {
        let mut labels = self.labels.clone();
        labels.extend(
            self.model.iter().map(|model| (names::GPU_PRODUCT_LABEL.to_owned(), model.clone())),
        );
        let mut capacity =
            json!({names::CPU: self.cpus.to_string(), names::GPU: self.cards.to_string()});
        if let Some(mib) = self.memory_mib {
            capacity[names::MEMORY] = format!("{mib}Mi").into();
        }
        json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name.to_lowercase(), "labels": labels}, "status": {"capacity": capacity}})
    }
}

impl Nodes {
    pub fn add(
        &mut self,
        source: &mut Source,
        warnings: &mut Vec<String>,
    ) -> Result<(), ReadError> {
        let mut threads = 1_u64;
        for keys in [
            &["Boards"][..],
            &["Sockets", "SocketsPerBoard"],
            &["CoresPerSocket"],
            &["ThreadsPerCore"],
        ] {
            threads = threads.saturating_mul(source.take_number(keys)?.unwrap_or(1));
        }
        let mut node = Node {
            cpus: source.take_number(&["CPUs", "Procs"])?.unwrap_or(threads),
            memory_mib: source.take_number(&["RealMemory"])?,
            ..Node::default()
        };
        for gres in source.take(&["Gres"]).unwrap_or_default().split(',') {
            node.add_gres(source, gres, warnings)?;
        }
        let features = source.take(&["Features", "Feature"]).unwrap_or_default();
        node.labels.extend(
            features
                .split(',')
                .filter(|name| !name.is_empty())
                .map(|name| (name.to_owned(), true.to_string())),
        );
        if !node.labels.is_empty() {
            warnings.push(source.warning(format_args!("for --constraint to find {features:.200}, give each feature to these nodes as a label")));
        }
        // An agent finds these out by itself.
        source.take(&["NodeAddr", "NodeHostname", "Port", "State", "TmpDisk"]);
        for name in
            host_list::expand(&source.name).map_err(|cause| source.refuse("its name", cause))?
        {
            self.by_name.insert(name, node.clone());
        }
        if self.by_name.len() > host_list::HOSTS_MAX {
            return Err(source
                .refuse("its name", format!("makes more than {} nodes", host_list::HOSTS_MAX)));
        }
        Ok(())
    }

    /// A line of `gres.conf`. One that names no node is for all that have cards.
    pub fn add_devices(&mut self, source: &mut Source) -> Result<(), ReadError> {
        let is_for_all = source.kind == "name";
        let resource = if is_for_all {
            source.name.clone()
        } else {
            source.take(&["Name"]).unwrap_or_default()
        };
        let files = source.take(&["File"]).map(|files| host_list::expand(&files)).transpose();
        let files =
            files.map_err(|cause| source.refuse("File", cause))?.map(|files| files.len() as u64);
        source.take(&["AutoDetect", "Cores", "CPUs", "Flags", "Links"]);
        if !["gpu", "shard"].contains(&resource.as_str()) {
            return Ok(());
        }
        let model = source.take(&["Type"]);
        let count = source.take_number(&["Count"])?.or(files).unwrap_or(1);
        let names = match is_for_all {
            true => self
                .by_name
                .iter()
                .filter(|(_, node)| node.cards > 0)
                .map(|(name, _)| name.clone())
                .collect(),
            false => self.resolve(source, "NodeName", &source.name)?,
        };
        for name in names {
            let node = self.by_name.entry(name).or_default();
            if resource == "shard" {
                node.shards = node.shards.max(count);
                continue;
            }
            node.model = node.model.take().or(model.clone());
            if !is_for_all {
                node.listed_cards += count;
                node.cards = node.cards.max(node.listed_cards);
            }
        }
        Ok(())
    }

    pub fn add_set(&mut self, source: &mut Source) -> Result<(), ReadError> {
        let list = source.take(&["Nodes"]).unwrap_or_default();
        let mut names = self.resolve(source, "Nodes", &list)?;
        if let Some(feature) = source.take(&["Feature"]) {
            names.extend(
                self.by_name
                    .iter()
                    .filter(|(_, node)| node.labels.contains_key(&feature))
                    .map(|(name, _)| name.clone()),
            );
        }
        self.sets.insert(source.name.clone(), names);
        Ok(())
    }

    /// `list` may name sets, or be `ALL`. The names are in order, each once.
    pub fn resolve(
        &self,
        source: &Source,
        field: &str,
        list: &str,
    ) -> Result<Vec<String>, ReadError> {
        let mut names = std::collections::BTreeSet::new();
        for name in host_list::expand(list).map_err(|cause| source.refuse(field, cause))? {
            match self.sets.get(&name) {
                _ if name.eq_ignore_ascii_case("all") => names.extend(self.by_name.keys().cloned()),
                Some(set) => names.extend(set.iter().cloned()),
                None => drop(names.insert(name)),
            }
        }
        let mut names = Vec::from_iter(names);
        names.sort_by_cached_key(|name| host_list::sort_key(name));
        Ok(names)
    }

    /// Of the nodes that have shards, the fewest that make a card, so that no job gets less than it had.
    pub fn shards_per_gpu<'a>(&self, names: impl Iterator<Item = &'a String>) -> Option<u64> {
        let nodes = names.filter_map(|name| self.by_name.get(name));
        nodes
            .filter_map(|node| node.shards.checked_div(node.cards))
            .filter(|shards| *shards > 0)
            .min()
    }
}
