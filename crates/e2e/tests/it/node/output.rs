//! Pods that print without end.

use std::time::Duration;

use crate::support::agent::{Agent, SharedDir, until_file};
use crate::support::cluster::Cluster;
use crate::support::{assert_mentions, eventually, eventually_every};

const MIB: i64 = 1 << 20;

/// A script that prints `mib` MiB that do not compress, and then a last line.
fn printing(mib: u32) -> String {
    format!("base64 -w 1023 /dev/urandom | head -n {}; echo the end", mib * 1024)
}

#[test]
#[ignore = "it takes minutes; scripts/test-long runs it"]
fn a_flood_of_output_takes_a_bounded_part_of_the_disk_and_keeps_its_end() {
    let settings = [("BERTH_OUTPUT_OVERFLOW_MIB", "16"), ("BERTH_OUTPUT_KEPT_MIB", "8")];
    let cluster = Cluster::start_with(1, &settings);
    let shared = SharedDir::new();
    let _agent = Agent::joined(&cluster, "n1", "");
    let wal = || cluster.count("SELECT (pg_current_wal_lsn() - '0/0')::bigint");
    let before = wal();
    // The pod prints in steps, since a node drops output that it could not send in time.
    let steps = (0..8).map(|step| {
        format!("{}; echo step {step}; {}", printing(15), until_file(&format!("step-{step}")))
    });
    cluster.apply(&[shared.pod("loud", "", &Vec::from_iter(steps).join("; "))]);
    for step in 0..8 {
        eventually_every(Duration::from_millis(300), "the end of a step can be read", || {
            cluster.run("logs loud").stdout.ends_with(&format!("step {step}\n")).then_some(())
        });
        shared.write(&format!("step-{step}"), "");
    }
    cluster.until_phase("loud", "Succeeded");
    let tables = cluster.count("SELECT sum(pg_total_relation_size(relid))::bigint FROM pg_stat_user_tables WHERE relname LIKE 'output%'");
    assert!(
        wal() - before < 50 * MIB && tables < 80 * MIB,
        "{} of WAL, {tables} in tables",
        wal() - before
    );
}

#[test]
fn past_the_total_output_goes_from_the_namespace_that_has_most_and_from_finished_pods_first() {
    let cluster = Cluster::start_with(1, &[("BERTH_OUTPUT_TOTAL_MIB", "8")]);
    let shared = SharedDir::new();
    let _agent = Agent::joined(&cluster, "n1", "");
    cluster.apply(&[
        shared.pod("quiet/early", "", "echo result"),
        shared.pod("loud/running", "", "echo progress; sleep 600"),
    ]);
    cluster.until_phase("early", "Succeeded");
    for number in 0..10 {
        cluster.apply(&[shared.pod(&format!("loud/p-{number}"), "", &printing(3))]);
        cluster.until_phase(&format!("p-{number}"), "Succeeded");
    }
    let stored = || cluster.count("SELECT sum(finish - start)::bigint FROM output");
    eventually("stored output is within the total, and an eighth", || {
        (stored() <= 9 * MIB).then_some(())
    });
    assert_eq!(cluster.run("logs early -n quiet").ok().stdout, "result\n");
    assert_eq!(cluster.run("logs running -n loud").ok().stdout, "progress\n");
    assert_mentions(&cluster.run("logs p-9 -n loud").ok().stdout, &["the end"]);
}

#[test]
fn a_node_that_has_used_up_its_rate_on_output_can_still_report_and_fetch_its_desired_state() {
    let cluster = Cluster::start_with(1, &[("BERTH_CALLS_PER_SECOND", "1")]);
    let token = cluster.token("n --role node --node n");
    let status = |route: &str| cluster.request_as(&token, route, "{}").status;
    let output = format!("POST /v1/agents/n/output?run={}-0&start=0", uuid::Uuid::nil());
    for route in ["POST /v1/agents/n/report", "GET /v1/agents/n/orders"] {
        eventually("the node's output is throttled", || (status(&output) == 429).then_some(()));
        assert!((0..5).all(|_| status(route) != 429), "{route}");
    }
}
