//! Adds up a trace's placements from the CSV and the pods' JSON alone, with none of Berth's code.

use std::collections::{HashMap, HashSet};

use serde_json::Value;

type Row<'a> = HashMap<&'a str, &'a str>;

fn rows<'a>(csv: &'a str, key: &str) -> HashMap<&'a str, Row<'a>> {
    let mut lines = csv.lines().map(|line| line.split(','));
    let header = lines.next().unwrap();
    lines
        .map(|cells| header.clone().zip(cells).collect::<Row>())
        .map(|row| (row[key], row))
        .collect()
}

fn number(row: &Row, column: &str) -> u64 {
    row[column].parse().unwrap()
}

/// The share of the GPUs that is allocated. Panics if a pod is missing, has other cards than it
/// asked for or is on a model that it refuses, or if any node or card is overcommitted.
pub fn recount(nodes_csv: &str, pods_csv: &str, pods: &[Value]) -> f64 {
    let nodes = rows(nodes_csv, "sn");
    let requests = rows(pods_csv, "name");
    assert_eq!(pods.len(), requests.len(), "pods were lost or invented");
    let mut used: HashMap<(&str, String), u64> = HashMap::new();
    let mut allocated = 0;
    for pod in pods {
        let Some(name) = pod["spec"]["nodeName"].as_str() else { continue };
        let node = &nodes[name];
        let request = &requests[pod["metadata"]["name"].as_str().unwrap()];
        let mut allocate = |what: &str, amount: u64, size: u64| {
            let total = used.entry((name, what.to_owned())).or_default();
            *total += amount;
            assert!(*total <= size, "{what} of {name} is overcommitted: {total} of {size}");
        };
        for column in ["cpu_milli", "memory_mib"] {
            allocate(column, number(request, column), number(node, column));
        }
        let models = request.get("gpu_spec").copied().unwrap_or("");
        assert!(
            models.is_empty() || models.split('|').any(|model| model == node["model"]),
            "{pod}"
        );

        let cards: Vec<Value> = serde_json::from_str(
            pod["metadata"]["annotations"]["berth.dev/devices"].as_str().unwrap_or("[]"),
        )
        .unwrap();
        let ids: HashSet<&str> = cards.iter().map(|card| card["id"].as_str().unwrap()).collect();
        assert_eq!(
            [ids.len() as u64, cards.len() as u64],
            [number(request, "num_gpu"); 2],
            "{pod}"
        );
        assert!(cards.iter().all(|card| card["milli"] == number(request, "gpu_milli")), "{pod}");
        for id in ids {
            assert!(
                id.strip_prefix("gpu-").unwrap().parse::<u64>().unwrap() < number(node, "gpu"),
                "{pod}"
            );
            allocate(id, number(request, "gpu_milli"), 1000);
            allocated += number(request, "gpu_milli");
        }
    }
    allocated as f64 / 1000.0 / nodes.values().map(|node| number(node, "gpu")).sum::<u64>() as f64
}
