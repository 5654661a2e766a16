//! One tenant's objects cannot stop, or swell, what serves the others.

use serde_json::json;

use crate::support::agent::{Agent, SharedDir};
use crate::support::cluster::Cluster;
use crate::support::objects::*;
use crate::support::{Cap, assert_mentions, eventually, simulate_within};

#[test]
fn a_nul_is_refused_wherever_it_stands() {
    let cluster = Cluster::start();
    let with = |fields| pod("p", "").containers(&[container("main", "").with(fields)]);
    let cases = [
        (
            with(json!({"ports": [{"containerPort": 80, "hostPort": 1999, "hostIP": "a\0"}]})),
            "hostIP",
        ),
        (job("j", "", with(json!({"command": ["tr", "\0"]}))), "command[1]"),
        (pod("p", "").annotate("note", "a\0"), "note"),
        (pod("p", "").with(json!({"spec": {"nodeSelector": {"a\0": "b"}}})), "nodeSelector"),
        (queue("q", "").annotate("note", "\0"), "note"),
    ];
    for (object, field) in cases {
        cluster.try_apply(&[object]).refused(&[field, "NUL"]);
    }
    cluster.apply(&[with(json!({"command": ["tr", "\\0", "\\u0000"]}))]);
}

/// Earlier releases accepted NULs.
#[test]
fn a_nul_that_is_stored_stops_neither_a_node_nor_pruning() {
    let cluster = Cluster::start_with(1, &[("BERTH_HISTORY", "3s")]);
    let shared = SharedDir::new();
    let _agent = Agent::joined(&cluster, "n1", "");
    let ports = json!({"ports": [{"containerPort": 80, "hostPort": 1999, "hostIP": "127.0.0.77"}]});
    let porter = shared
        .pod("porter", "", "")
        .containers(&[shared.container("main", "", "echo >started; sleep 600").with(ports)]);
    cluster.apply(&[porter, job("spoilt", "suspend: true", shared.pod("", "", "echo MARK"))]);
    shared.lines("started", 1);
    // Locked as Berth's writes lock them, or the agent's report could write the old terms back.
    cluster.sql(
        r"SELECT FROM pods FOR NO KEY UPDATE;
          UPDATE claims SET terms = replace(terms, '127.0.0.77', 'a\u0000');
          UPDATE objects SET spec = replace(spec, 'MARK', '\u0000')",
    );
    assert_eq!(cluster.count(r"SELECT (SELECT count(*) FROM claims WHERE strpos(terms, '\u0000') > 0) + (SELECT count(*) FROM objects WHERE strpos(spec, '\u0000') > 0)"), 2);

    cluster.apply(&[job("other", "", shared.pod("", "", "echo >ran"))]);
    shared.lines("ran", 1);
    eventually("the Job that has ended is pruned", || {
        (cluster.get("jobs").len() == 1).then_some(())
    });
    cluster.run("delete pod porter").ok();
}

#[test]
fn a_jobs_template_is_stored_once_and_each_pod_has_all_of_it() {
    let cluster = Cluster::start();
    let shared = SharedDir::new();
    let value: String = (0..4000).map(|_| format!("{:08x}", rand::random::<u32>())).collect();
    let main = shared
        .container("main", "", "echo ${#LARGE} >>sizes")
        .with(json!({"env": [{"name": "LARGE", "value": value}]}));
    let template = shared.pod("", "", "").containers(&[main]);
    cluster.apply(&[job(
        "wide",
        "parallelism: 1000",
        template.clone().spec("nodeSelector: {no: where}"),
    )]);
    assert!(cluster.count("SELECT pg_total_relation_size('pods')") < 1000 * 32_000 / 8);
    assert_eq!(cluster.get("pod wide-999")[0]["spec"]["containers"][0]["env"][0]["value"], value);

    let _agent = Agent::joined(&cluster, "n1", "");
    cluster.apply(&[job("runs", "completions: 2", template)]);
    assert_eq!(shared.lines("sizes", 2), ["32000"; 2]);
}

#[test]
fn a_job_that_keeps_failing_backs_off_and_then_goes_on() {
    let cluster = Cluster::start();
    let shared = SharedDir::new();
    let _agent = Agent::joined(&cluster, "n1", "");
    let script = "echo >>tries; [ $(wc -l <tries) -gt 2 ]";
    cluster.apply(&[job("j", "backoffLimit: 1000000", shared.pod("", "", script))]);
    eventually("it backs off", || {
        cluster.run("get jobs").ok().stdout.contains("BackOff").then_some(())
    });
    assert_eq!(cluster.pods().0.len(), 2);
    cluster.until("its third pod succeeds", |pods| pods.in_phase("Succeeded") == ["j-0-r2"]);
}

#[test]
fn queues_without_budgets_are_not_read_while_nothing_happens() {
    let cluster = Cluster::start();
    cluster.apply(&pods("q", 2000, |name| queue(name, "")));
    cluster.sql("ANALYZE objects");
    let tally = |table: &str, what: &str| {
        cluster.count(&format!(
            "SELECT ({what})::bigint FROM pg_stat_user_tables WHERE relname = '{table}'"
        ))
    };
    let renewals = || tally("leadership", "n_tup_upd");
    let rows_read = || tally("objects", "seq_tup_read + idx_tup_fetch");
    eventually("the leader renews its lease ten times, and the queues are not read", || {
        let renewed = renewals();
        let read = rows_read();
        eventually("it has", || (renewals() > renewed + 10).then_some(()));
        (rows_read() < read + 2000).then_some(())
    });
}

#[test]
fn work_goes_to_the_only_queue_that_its_token_may_use() {
    let cluster = Cluster::start();
    cluster.apply(&[queue("vision", ""), node("n", "cpu: 8")]);
    let token = cluster.token("lone --role user -n default --queue vision");
    let work =
        [vec![pod("p", ""), job("j", "", pod("", ""))], gang("g", 2, "", |name| pod(name, ""))];
    cluster.run_as(&token, "apply -f -", &work.concat()).ok();
    let pods = cluster.until_running(&["g-0", "g-1", "j-0", "p"]);
    for name in pods.running() {
        assert_eq!(pods.annotation(name, "berth.dev/assigned-queue"), Some("vision"), "{name}");
    }
}

/// Several times what each test below needs, and far less than if its cost were quadratic.
const CAP: Cap = Cap { gib: 2, cpu_seconds: 60 };

#[test]
fn pods_that_wait_for_a_neighbour_cost_nothing_when_unrelated_pods_come_and_go() {
    let nodes = pods("n", 300, |name| node(name, "cpu: 8").label("host", name));
    let lonely = pods("lonely", 1000, |name| {
        let term =
            format!("{{topologyKey: host, labelSelector: {{matchLabels: {{wanted: {name}}}}}}}");
        pod(name, "").spec(&format!("affinity: {{podAffinity: {{requiredDuringSchedulingIgnoredDuringExecution: [{term}]}}}}"))
    });
    let passing =
        (1..=2000).map(|at| pod(&format!("p-{at}"), "cpu: 1").at(&format!("{at}m")).lasting("1s"));
    let output =
        simulate_within(CAP, &[], &lines(&[nodes, lonely, passing.collect()].concat())).ok();
    assert_mentions(&output.stdout, &["1000 waiting", "2000 finished"]);
}

#[test]
fn a_gang_whose_members_keep_apart_costs_little_more_than_a_plain_one() {
    let nodes = pods("n", 19_990, |name| node(name, "cpu: 8").label("host", name));
    let member = |name: &str| {
        let term = "{topologyKey: host, labelSelector: {matchLabels: {app: g}}}";
        let apart = format!(
            "affinity: {{podAntiAffinity: {{requiredDuringSchedulingIgnoredDuringExecution: [{term}]}}}}"
        );
        pod(name, "cpu: 1").label("app", "g").spec(&apart)
    };
    let output =
        simulate_within(CAP, &[], &lines(&[nodes, gang("g", 20_000, "", member)].concat())).ok();
    assert_mentions(&output.stdout, &["20000 waiting"]);
}

#[test]
fn rules_cost_in_proportion_to_their_number() {
    let rules = pods("default/r", 1000, |name| {
        rule(
            name,
            &format!(
                "scheduling: {{mergeStrategy: Merge, tolerations: [{{key: {name}, operator: Exists}}]}}"
            ),
        )
    });
    let objects = [vec![node("n", "cpu: 8")], rules, pods("p", 100, |name| pod(name, ""))];
    assert_mentions(
        &simulate_within(CAP, &[], &lines(&objects.concat())).ok().stdout,
        &["100 running"],
    );
}
