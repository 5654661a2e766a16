//! The JSON in the ledger, as stored text. Another release must be able to read it, and a lane's id
//! is a digest of the text.

use serde_json::json;

use super::assert_pinned;
use super::redact::redact;
use crate::support::cluster::Cluster;
use crate::support::eventually;
use crate::support::objects::*;
use crate::support::plugins::Plugins;

/// A lane's id has no dashes here, so that it is not redacted as a UID.
const PODS: &str = "SELECT namespace || '/' || name AS pod, replace(lane::text, '-', '') AS lane,
                           shape, labels, patch, applied_rules, annotations, last_grants
                    FROM pods ORDER BY namespace, name";
const OBJECTS: &str = "SELECT concat(kind, ' ', namespace || '/', name) AS object, spec
                       FROM objects ORDER BY kind, namespace, name";
/// Releases differ in which Jobs have `started_at`.
const JOBS: &str = "SELECT name AS job, progress - 'started_at' AS progress, template
                    FROM jobs JOIN objects USING (uid) ORDER BY name";
const ALLOCATIONS: &str = "SELECT pod, state, c.resources, c.cards, c.grants, c.terms, c.eviction,
                                  c.cores, c.plugins, c.resize
                           FROM claims c JOIN pods ON uid = pod ORDER BY name";
const RESERVATIONS: &str = "SELECT pods, is_preemption, content FROM holds ORDER BY is_preemption";
const NODE_USAGE: &str =
    "SELECT name AS node, capacity, used, pinned FROM node_books ORDER BY name";
const QUEUE_USAGE: &str = "SELECT name AS queue, limits, used FROM queue_books ORDER BY name";
/// Only some releases write `jobs`.
const JOURNAL_KEYS: &str = r#"SELECT DISTINCT key COLLATE "C" AS journal_key
                              FROM journal, json_object_keys(touched::json) AS key
                              WHERE key <> 'jobs' ORDER BY 1"#;

/// A paragraph for each row, with a line for each column that has a value.
fn rows_as_text(cluster: &Cluster, query: &str) -> String {
    cluster.value(&format!(
        r"SELECT string_agg((SELECT string_agg(key || ': ' || value, E'\n')
                             FROM json_each_text(row_to_json(found)) WHERE value <> ''), E'\n\n')
          FROM ({query}) AS found"
    ))
}

fn dump(cluster: &Cluster, queries: &[&str]) -> String {
    let mut text =
        Vec::from_iter(queries.iter().map(|query| rows_as_text(cluster, query))).join("\n\n");
    for pod in cluster.pods().0 {
        let field = |key: &str| pod["metadata"][key].as_str().unwrap();
        text = text.replace(field("uid"), &format!("<uid of {}>", field("name")));
    }
    redact(&text)
}

#[test]
fn specs_shapes_and_lane_ids() {
    let plugins = Plugins::new(&["licences"], 4);
    let cluster = plugins.cluster(1, &[]);
    cluster.apply_text(include_str!("inputs/objects.yaml")).ok();
    // The account that a plain process runs as comes from the token, not from the manifest.
    let token = cluster.token("ada --role user -n default --user ada");
    let process = container("main", "").with(json!({"image": null, "command": ["true"]}));
    cluster.run_as(&token, "apply -f -", &[pod("process", "").containers(&[process])]).ok();

    assert_pinned("ledger_waiting_pods", &dump(&cluster, &[PODS]));
    assert_pinned("ledger_objects", &dump(&cluster, &[OBJECTS, JOBS]));
}

#[test]
fn allocations_and_reservations() {
    let plugins = Plugins::new(&["licences"], 4);
    let cluster = plugins.cluster(1, &[]);
    cluster.apply_text(include_str!("inputs/running.yaml")).ok();
    cluster.until_running(&["prebound", "resized", "retried-0", "victim"]);
    cluster.run("resize resized --cpu 3 --gpu-milli 250").ok();
    cluster.run("delete node lost --force").ok();

    let preempts = pod("urgent", "gpu: 2").priority(5).spec("nodeSelector: {host: full}");
    let waits = pod("large", "gpu: 2")
        .in_queue("impatient")
        .never_preempting()
        .spec("nodeSelector: {host: busy}");
    for (reservations, pod) in [(1, preempts), (2, waits)] {
        cluster.apply(&[pod]);
        eventually("capacity is reserved", || {
            (cluster.count("SELECT count(*) FROM holds") == reservations).then_some(())
        });
    }

    let queries = [ALLOCATIONS, RESERVATIONS, PODS, JOBS, NODE_USAGE, QUEUE_USAGE, JOURNAL_KEYS];
    assert_pinned("ledger_running_pods", &dump(&cluster, &queries));
}
