//! The columns of `berth get`'s tables.

use std::time::SystemTime;

use berth_api::Resource;
use berth_model::amounts::{Amounts, format_amount};
use berth_model::cards::WHOLE_MILLI;
use berth_model::names;
use berth_model::placement::Grant;
use berth_model::quantity::Quantity;
use serde_json::Value;

use crate::output;

const NONE: &str = "<none>";

type Column = (&'static str, fn(&Value) -> String);

const NAMESPACE: Column = ("NAMESPACE", |o| text(&o["metadata"]["namespace"]));
const NAME: Column = ("NAME", |o| text(&o["metadata"]["name"]));
const AGE: Column = ("AGE", age);

struct Columns {
    usual: &'static [Column],
    /// The columns that `-o wide` adds.
    wide: &'static [Column],
}

fn columns(resource: Resource) -> Columns {
    match resource {
        Resource::Nodes => NODES,
        Resource::Devices => DEVICES,
        Resource::Pods => PODS,
        Resource::Jobs => JOBS,
        Resource::Queues => QUEUES,
        Resource::QueueBindings => BINDINGS,
        Resource::Reservations => RESERVATIONS,
        Resource::Rules => RULES,
        Resource::PriorityClasses => CLASSES,
        Resource::Secrets | Resource::ConfigMaps => DATA,
        Resource::Events => EVENTS,
        Resource::Changes => CHANGES,
    }
}

pub struct Layout(Vec<Column>);

impl Layout {
    pub fn new(resource: Resource, all_namespaces: bool, wide: bool) -> Self {
        let Columns { usual, wide: more } = columns(resource);
        let shows_namespace = match resource {
            Resource::Rules => true,
            Resource::Changes => false,
            _ => all_namespaces && crate::kinds::is_namespaced(resource),
        };
        let namespace = shows_namespace.then_some(&NAMESPACE).into_iter();
        Self(namespace.chain(usual).chain(more.iter().filter(|_| wide)).copied().collect())
    }

    pub fn header(&self) -> Vec<&'static str> {
        self.0.iter().map(|(title, _)| *title).collect()
    }

    pub fn row(&self, object: &Value) -> Vec<String> {
        self.0.iter().map(|(_, cell)| cell(object)).collect()
    }
}

const NODES: Columns = Columns {
    usual: &[
        NAME,
        ("STATUS", |o| {
            match (
                o["status"]["conditions"][0]["reason"].as_str(),
                o["spec"]["unschedulable"] == true,
            ) {
                (Some("AgentSilent"), _) => "Silent",
                (Some("AgentLost"), _) => "Lost",
                (Some("CannotStartPods"), _) => "NotReady",
                (_, true) => "Cordoned",
                (_, false) => "Ready",
            }
            .to_owned()
        }),
        ("MODEL", |o| {
            if let Some(models) = o["status"][berth_manifest::render::NODE_GPU_MODELS].as_array() {
                return joined(models.iter().map(text));
            }
            let labels = &o["metadata"]["labels"];
            text(&labels[names::GPU_PRODUCT_LABEL])
                + if labels[names::FAKE_GPUS_LABEL] == "true" { " (fake)" } else { "" }
        }),
        ("GPUS", |o| match items(&o["status"]["failedCards"]).count() {
            0 => allocated(o, names::GPU),
            failed => format!("{} ({failed} failed)", allocated(o, names::GPU)),
        }),
        ("CPU", |o| allocated(o, names::CPU)),
        ("MEMORY", |o| allocated(o, names::MEMORY)),
        ("PODS", |o| allocated(o, names::PODS)),
        AGE,
    ],
    wide: &[
        ("ADDRESS", |o| text(&o["status"]["addresses"][0]["address"])),
        ("TAINTS", |o| {
            joined(
                items(&o["spec"]["taints"])
                    .map(|taint| format!("{}:{}", text(&taint["key"]), text(&taint["effect"]))),
            )
        }),
        ("LABELS", |o| pairs(&o["metadata"]["labels"])),
        ("MESSAGE", |o| {
            let conditions = items(&o["status"]["conditions"])
                .filter(|condition| condition["status"] == "False");
            let cards = items(&o["status"]["failedCards"]).map(|card| {
                format!("card {} has failed: {}", text(&card["id"]), text(&card["message"]))
            });
            let cordon = o["metadata"]["annotations"][names::CORDON_REASON]
                .as_str()
                .map(|reason| format!("cordoned: {reason}"));
            joined(
                conditions.map(|condition| text(&condition["message"])).chain(cards).chain(cordon),
            )
        }),
    ],
};

const DEVICES: Columns = Columns {
    usual: &[
        ("NODE", |o| text(&o["spec"]["nodeName"])),
        ("RESOURCE", |o| text(&o["spec"]["resource"])),
        ("ID", |o| text(&o["spec"]["id"])),
        ("MODEL", |o| text(&o["spec"]["model"])),
        ("STATUS", |o| {
            let fallback = if o["status"]["present"] == true { "Healthy" } else { "Gone" };
            o["status"]["health"].as_str().unwrap_or(fallback).to_owned()
        }),
        ("COMPUTE", |o| format!("{}/{WHOLE_MILLI}", o["status"]["milli"])),
        ("MEMORY", |o| match o["spec"]["memoryMiB"].as_u64() {
            Some(total @ 1..) => format!("{}/{total}Mi", o["status"]["memoryMiB"]),
            _ => "<unknown>".to_owned(),
        }),
        ("PODS", |o| joined(items(&o["status"]["pods"]).map(text))),
    ],
    wide: &[
        ("NUMA", |o| text(&o["spec"]["numaNode"])),
        ("LINKS", |o| pairs(&o["spec"]["links"])),
        ("MESSAGE", |o| text(&o["status"]["message"])),
    ],
};

const PODS: Columns = Columns {
    usual: &[
        NAME,
        ("STATUS", |o| {
            if o["metadata"]["deletionTimestamp"].is_string() {
                "Terminating".to_owned()
            } else {
                text(&o["status"]["phase"])
            }
        }),
        ("QUEUE", |o| text(&o["metadata"]["annotations"][names::ASSIGNED_QUEUE])),
        ("NODE", |o| text(&o["spec"]["nodeName"])),
        ("DEVICES", devices),
        ("REASON", |o| text(&main_reason(o)["reason"])),
        AGE,
    ],
    wide: &[
        ("PRIORITY", |o| o["spec"]["priority"].as_i64().unwrap_or(0).to_string()),
        ("RULES", |o| text(&o["metadata"]["annotations"][names::APPLIED_RULES])),
        ("BY", |o| text(&o["metadata"]["annotations"][names::SUBMITTED_BY])),
        ("TRACE", |o| text(&o["metadata"]["annotations"][names::TRACE_ID])),
        ("EVICTIONS", |o| {
            o["metadata"]["annotations"][names::PREEMPTIONS].as_str().unwrap_or("0").to_owned()
        }),
        ("RESTARTS", |o| {
            containers(o)
                .filter_map(|container| container["restartCount"].as_u64())
                .sum::<u64>()
                .to_string()
        }),
        ("MESSAGE", |o| text(&main_reason(o)["message"])),
    ],
};

const JOBS: Columns = Columns {
    usual: &[
        NAME,
        ("STATUS", |o| match o["status"]["conditions"][0]["type"].as_str() {
            Some(outcome) => outcome.to_owned(),
            None if o["spec"]["suspend"] == true => "Suspended".to_owned(),
            None if o["status"]["retryTime"].is_string() => "BackOff".to_owned(),
            None => "Active".to_owned(),
        }),
        ("COMPLETIONS", |o| {
            let wanted = o["spec"]["completions"]
                .as_u64()
                .or(o["spec"]["parallelism"].as_u64())
                .unwrap_or(1);
            format!("{}/{wanted}", o["status"]["succeeded"])
        }),
        ("ACTIVE", |o| text(&o["status"]["active"])),
        ("FAILED", |o| text(&o["status"]["failed"])),
        AGE,
    ],
    wide: &[
        ("FAILED-INDEXES", |o| text(&o["status"]["failedIndexes"])),
        ("MESSAGE", |o| text(&o["status"]["message"])),
    ],
};

const QUEUES: Columns = Columns {
    usual: &[
        NAME,
        ("STATE", |o| text(&o["status"]["state"])),
        ("WEIGHT", |o| o["spec"]["weight"].as_f64().unwrap_or(1.0).to_string()),
        ("GUARANTEE", |o| gpus(&o["status"]["guaranteed"]).unwrap_or_else(|| "-".to_owned())),
        ("SHARE", |o| gpus(&o["status"]["share"]).unwrap_or_else(|| "0".to_owned())),
        ("USED", |o| gpus(&o["status"]["used"]).unwrap_or_else(|| "0".to_owned())),
        ("DEMAND", |o| gpus(&o["status"]["demand"]).unwrap_or_else(|| "0".to_owned())),
        ("LIMIT", |o| gpus(&o["spec"]["limit"]).unwrap_or_else(|| "-".to_owned())),
        ("RUNNING", |o| text(&o["status"]["running"])),
        ("PENDING", |o| text(&o["status"]["pending"])),
        AGE,
        ("STANDING", |o| {
            o["status"]["standing"]
                .as_f64()
                .map_or("-".to_owned(), |standing| format!("{standing:.2}"))
        }),
    ],
    wide: &[
        ("CPU", |o| within_limit(o, names::CPU)),
        ("MEMORY", |o| within_limit(o, names::MEMORY)),
        ("GPU-HOURS", |o| match o["status"]["gpuHoursSpent"].as_f64() {
            Some(spent) => {
                let budget = &o["spec"]["budget"];
                format!(
                    "{}/{} per {}",
                    output::number(spent),
                    text(&budget["gpuHours"]),
                    text(&budget["period"])
                )
            }
            None => NONE.to_owned(),
        }),
        ("NAMESPACES", |o| {
            if items(&o["spec"]["namespaces"]).count() == 0 {
                "<all>".to_owned()
            } else {
                joined(items(&o["spec"]["namespaces"]).map(text))
            }
        }),
        ("MAX-PRIORITY", |o| text(&o["spec"]["maxPriority"])),
        ("PARENT", |o| text(&o["spec"]["parent"])),
        ("GUARANTEES", |o| pairs(&o["status"]["guaranteed"])),
        ("LIMITS", |o| pairs(&o["spec"]["limit"])),
    ],
};

const BINDINGS: Columns = Columns {
    usual: &[
        NAME,
        ("QUEUE", |o| text(&o["spec"]["queue"])),
        ("MIN", |o| text(&o["spec"]["minMember"])),
        ("PHASE", |o| text(&o["status"]["phase"])),
        ("SCHEDULED", |o| text(&o["status"]["scheduled"])),
        ("PENDING", |o| text(&o["status"]["pending"])),
        AGE,
    ],
    wide: &[
        ("CLASS", |o| text(&o["spec"]["priorityClassName"])),
        ("JOB", |o| text(&o["spec"]["jobRef"]["name"])),
    ],
};

const RESERVATIONS: Columns = Columns {
    usual: &[
        NAME,
        ("STATE", |o| text(&o["status"]["state"])),
        ("QUEUE", |o| {
            if o["spec"]["maintenance"] == true {
                "<maintenance>".to_owned()
            } else {
                text(&o["spec"]["queue"])
            }
        }),
        ("START", |o| text(&o["spec"]["start"])),
        ("END", |o| text(&o["status"]["end"])),
        ("COUNT", |o| text(&o["status"]["members"])),
        ("EACH", |o| pairs(&o["spec"]["resources"])),
        ("RUNNING", |o| text(&o["status"]["running"])),
        AGE,
    ],
    wide: &[
        ("MISSING", |o| text(&o["status"]["missing"])),
        ("NODES", |o| joined(items(&o["status"]["nodes"]).map(text))),
    ],
};

const RULES: Columns = Columns {
    usual: &[
        NAME,
        ("ORDER", |o| o["spec"]["order"].as_i64().unwrap_or(0).to_string()),
        ("STRATEGY", |o| {
            o["spec"]["scheduling"]["mergeStrategy"]
                .as_str()
                .filter(|s| !s.is_empty())
                .unwrap_or("OverwriteAll")
                .to_owned()
        }),
        ("TARGETS", |o| pairs(&o["spec"]["targetLabels"]).replace(NONE, "<all>")),
        ("MATCHING", |o| text(&o["status"]["matchingPods"])),
        AGE,
    ],
    wide: &[("SELECTOR", |o| pairs(&o["spec"]["scheduling"]["nodeSelector"]))],
};

const CLASSES: Columns = Columns {
    usual: &[
        NAME,
        ("VALUE", |o| text(&o["value"])),
        ("GLOBAL-DEFAULT", |o| (o["globalDefault"] == true).to_string()),
        AGE,
    ],
    wide: &[],
};

const DATA: Columns = Columns {
    usual: &[
        NAME,
        ("KEYS", |o| {
            let keys = ["data", "binaryData"]
                .into_iter()
                .filter_map(|field| o[field].as_object())
                .flat_map(|map| map.keys());
            joined(
                keys.map(String::as_str)
                    .chain(o["metadata"]["annotations"][names::KEYS].as_str())
                    .map(str::to_owned),
            )
        }),
        AGE,
    ],
    wide: &[],
};

const EVENTS: Columns = Columns {
    usual: &[
        AGE,
        ("POD", |o| text(&o["involvedObject"]["name"])),
        ("REASON", |o| text(&o["reason"])),
        ("MESSAGE", |o| text(&o["message"])),
    ],
    wide: &[("TIME", |o| text(&o["metadata"]["creationTimestamp"]))],
};

const CHANGES: Columns = Columns {
    usual: &[
        ("TIME", |o| text(&o["metadata"]["creationTimestamp"])),
        ("BY", |o| text(&o["actor"])),
        ("ACTION", |o| text(&o["action"])),
        ("KIND", |o| text(&o["object"]["kind"])),
        ("NAMESPACE", |o| text(&o["object"]["namespace"])),
        ("NAME", |o| text(&o["object"]["name"])),
    ],
    wide: &[("TRACE", |o| text(&o["traceId"]))],
};

fn text(value: &Value) -> String {
    match value {
        Value::String(text) if !text.is_empty() => text.clone(),
        Value::Number(number) => number.to_string(),
        _ => NONE.to_owned(),
    }
}

fn containers(pod: &Value) -> impl Iterator<Item = &Value> {
    items(&pod["status"]["initContainerStatuses"]).chain(items(&pod["status"]["containerStatuses"]))
}

/// The part of a pod's status that has the most useful reason and message.
fn main_reason(pod: &Value) -> &Value {
    let states = containers(pod)
        .flat_map(|container| [&container["state"]["waiting"], &container["state"]["terminated"]]);
    let mut all = [&pod["status"]]
        .into_iter()
        .chain(items(&pod["status"]["conditions"]).last())
        .chain(states);
    all.find(|state| state["reason"].as_str().is_some_and(|reason| reason != "Completed"))
        .unwrap_or(&Value::Null)
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn joined(parts: impl Iterator<Item = String>) -> String {
    text(&parts.collect::<Vec<_>>().join(",").into())
}

fn pairs(map: &Value) -> String {
    joined(
        map.as_object()
            .into_iter()
            .flatten()
            .map(|(key, value)| format!("{key}={}", text(value).replace(NONE, ""))),
    )
}

fn age(object: &Value) -> String {
    let created = object["metadata"]["creationTimestamp"]
        .as_str()
        .and_then(|time| humantime::parse_rfc3339(time).ok());
    output::span(
        created
            .and_then(|created| SystemTime::now().duration_since(created).ok())
            .unwrap_or_default()
            .as_secs() as f64,
    )
}

/// Memory is rounded to GiB, which reads better than an exact count of KiB.
fn amount(list: &Value, resource: &str) -> Option<String> {
    let amount = Amounts::in_unit(resource, text(&list[resource]).parse::<Quantity>().ok()?);
    Some(match resource {
        names::MEMORY if amount >= 1 << 30 => {
            format!("{}Gi", (amount as f64 / f64::from(1 << 30) * 10.0).round() / 10.0)
        }
        names::GPU => output::number(amount as f64 / 1e6),
        _ => format_amount(resource, amount),
    })
}

/// The GPUs in `list`, or else the sum of the GPU models that it names.
fn gpus(list: &Value) -> Option<String> {
    amount(list, names::GPU).or_else(|| {
        let models = list.as_object()?.iter().filter(|(name, _)| names::is_model(name));
        let micros =
            models.filter_map(|(_, amount)| Some(text(amount).parse::<Quantity>().ok()?.micros()));
        Some(output::number(micros.reduce(|sum, amount| sum + amount)? as f64 / 1e6))
    })
}

/// `USED/TOTAL`, or `USED` if there is no total.
fn fraction(used: &Value, total: &Value, resource: &str) -> String {
    let used = amount(used, resource).unwrap_or_else(|| "0".to_owned());
    amount(total, resource).map_or(used.clone(), |total| format!("{used}/{total}"))
}

fn allocated(node: &Value, resource: &str) -> String {
    fraction(
        &node["status"][berth_manifest::render::NODE_ALLOCATED],
        &node["status"]["allocatable"],
        resource,
    )
}

fn within_limit(queue: &Value, resource: &str) -> String {
    fraction(&queue["status"]["used"], &queue["spec"]["limit"], resource)
}

fn devices(pod: &Value) -> String {
    let annotation = pod["metadata"]["annotations"][names::DEVICES].as_str().unwrap_or("[]");
    cards(&serde_json::from_str::<Vec<Grant>>(annotation).unwrap_or_default())
}

/// `gpu-0,gpu-1` for whole cards, and `gpu-0(25%)` or `gpu-0(8192Mi)` for a share.
pub fn cards(grants: &[Grant]) -> String {
    let mut seen_whole = berth_model::HashSet::default();
    joined(grants.iter().filter_map(|Grant { id, milli, memory_mib, claim, .. }| {
        // A claimed device's id begins with its driver and its pool.
        let name = id.rsplit('/').next().filter(|_| claim.is_some()).unwrap_or(id);
        match *milli {
            WHOLE_MILLI => seen_whole.insert(id).then(|| name.to_owned()),
            0 => Some(format!("{name}({memory_mib}Mi)")),
            _ => Some(format!("{name}({}%)", f64::from(*milli) / 10.0)),
        }
    }))
}
