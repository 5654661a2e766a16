//! The names by which `get` and `delete` know each kind.

use berth_api::Resource;
use berth_client::Client;
use berth_model::labels::LabelFilter;
use berth_model::object::Kind;
use serde_json::value::RawValue;

use crate::header::ObjectHeader;

fn aliases(resource: Resource) -> &'static [&'static str] {
    match resource {
        Resource::Nodes => &["node", "no"],
        Resource::Devices => &["device", "gpus", "gpu"],
        Resource::Pods => &["pod", "po"],
        Resource::Jobs => &["job"],
        Resource::Queues => &["queue", "q"],
        Resource::QueueBindings => &["queuebinding", "qb"],
        Resource::Reservations => &["reservation", "resv"],
        Resource::Rules => &[
            "rule",
            "par",
            "cpar",
            "podassignmentrule",
            "podassignmentrules",
            "clusterpodassignmentrule",
            "clusterpodassignmentrules",
        ],
        Resource::PriorityClasses => &["priorityclass", "pc"],
        Resource::Secrets => &["secret"],
        Resource::ConfigMaps => &["configmap", "cm"],
        Resource::Events => &["event", "ev"],
        Resource::Changes => &["change"],
    }
}

pub fn singular(resource: Resource) -> &'static str {
    aliases(resource)[0]
}

pub fn is_namespaced(resource: Resource) -> bool {
    matches!(
        resource,
        Resource::Pods
            | Resource::Jobs
            | Resource::QueueBindings
            | Resource::Secrets
            | Resource::ConfigMaps
            | Resource::Rules
            | Resource::Events
            | Resource::Changes
    )
}

/// `KIND`, or `KIND/NAME`.
#[derive(Clone)]
pub struct Target {
    pub resource: Resource,
    pub name: Option<String>,
    /// For rules, if the word used says which of their two kinds is meant.
    pub rule_kind: Option<Kind>,
}

impl std::str::FromStr for Target {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (word, name) =
            text.split_once('/').map_or((text, None), |(word, name)| (word, Some(name.to_owned())));
        let word = word.to_lowercase();
        let resource = Resource::ALL
            .into_iter()
            .find(|resource| resource.plural() == word || aliases(*resource).contains(&&*word));
        let resource = resource.ok_or_else(|| {
            format!("choose from {}", Resource::ALL.map(Resource::plural).join(", "))
        })?;
        let rule_kind = match word.as_bytes() {
            _ if resource != Resource::Rules => None,
            [b'c', ..] => Some(Kind::ClusterPodAssignmentRule),
            [b'p', ..] => Some(Kind::PodAssignmentRule),
            _ => None,
        };
        Ok(Self { resource, name, rule_kind })
    }
}

pub fn items_in(list: &[u8]) -> anyhow::Result<Vec<Box<RawValue>>> {
    #[derive(serde::Deserialize)]
    struct List {
        items: Vec<Box<RawValue>>,
    }
    Ok(serde_json::from_slice::<List>(list)?.items)
}

/// Keeps the objects whose labels match.
pub fn retain_matching(items: &mut Vec<Box<RawValue>>, selector: &LabelFilter) {
    items.retain(|item| {
        matches_labels(&serde_json::from_str(item.get()).unwrap_or_default(), selector)
    });
}

pub fn matches_labels(object: &serde_json::Value, selector: &LabelFilter) -> bool {
    selector.matches(
        &serde::Deserialize::deserialize(&object["metadata"]["labels"]).unwrap_or_default(),
    )
}

pub fn query<'a>(
    namespace: Option<&'a str>,
    name: Option<&'a str>,
) -> Vec<(&'static str, &'a str)> {
    let parameters = [("namespace", namespace), ("name", name)];
    parameters.into_iter().filter_map(|(key, value)| Some((key, value?))).collect()
}

impl Target {
    pub fn of(resource: Resource) -> Self {
        Self { resource, name: None, rule_kind: None }
    }

    /// The objects of this kind in `namespace`, or in all, each as JSON.
    pub fn fetch(
        &self,
        client: &Client,
        namespace: Option<&str>,
        name: Option<&str>,
    ) -> anyhow::Result<Vec<Box<RawValue>>> {
        let mut items = items_in(&client.list(self.resource, &query(namespace, name))?)?;
        if let Some(kind) = self.rule_kind {
            items.retain(|item| ObjectHeader::parse(item.get()).kind == kind.name());
        }
        if self.resource == Resource::Rules {
            // Rules are listed in the order in which they apply. Ties keep the gateway's order.
            items.sort_by_cached_key(|item| {
                serde_json::from_str::<serde_json::Value>(item.get())
                    .ok()
                    .and_then(|rule| rule["spec"]["order"].as_i64())
                    .unwrap_or(0)
            });
        }
        Ok(items)
    }
}
