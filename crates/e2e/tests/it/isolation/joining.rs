//! What crosses the network between machines.

use std::collections::BTreeMap;

use crate::support::agent::Agent;
use crate::support::cluster::Cluster;
use crate::support::reader::Reader;
use crate::support::{assert_mentions, berth, run};

fn join_variables(cluster: &Cluster, node: &str) -> BTreeMap<String, String> {
    let output = cluster.run(&format!("join {node} --env-file")).ok().stdout;
    let pairs = output.lines().map(|line| line.split_once('=').unwrap());
    pairs.map(|(name, value)| (name.to_owned(), value.to_owned())).collect()
}

#[test]
fn a_join_line_has_tls_that_trusts_only_its_own_gateway_through_restarts() {
    let cluster = Cluster::start();
    let other = Cluster::start();
    let variables = join_variables(&cluster, "n1");
    assert!(variables["BERTH_SERVER"].starts_with("https://"), "{variables:?}");
    let status = |variables: &BTreeMap<_, _>| run(berth().arg("status").envs(variables), "");
    status(&variables).ok();

    let mut misled = variables.clone();
    misled.insert("BERTH_SERVER".into(), join_variables(&other, "n1")["BERTH_SERVER"].clone());
    status(&misled).refused(&["no secure connection"]);
    let mut unpinned = variables.clone();
    unpinned.remove("BERTH_CA");
    status(&unpinned).refused(&["no secure connection"]);

    cluster.down().ok();
    cluster.up().ok();
    let mut later = join_variables(&cluster, "n1");
    assert_eq!(later["BERTH_CA"], variables["BERTH_CA"]);
    later.insert("BERTH_TOKEN".into(), variables["BERTH_TOKEN"].clone());
    let mut agent = Agent::new(&cluster, "n1", "");
    agent.command().envs(later);
    agent.start();
    cluster.run_script("", "true").ok();
}

#[test]
fn a_person_logs_in_from_another_machine_with_the_printed_command() {
    let cluster = Cluster::start();
    let reader = Reader::new();
    let login = cluster.run("address").ok().stdout;
    reader.write("token", &cluster.token("u --role user -n team"));
    assert_mentions(&reader.follow(&format!("{} <token", login.trim())), &["https://", "team"]);
    reader.follow("berth get pods");

    reader.write("berth.crt", &cluster.run("address --pem").ok().stdout);
    let url = login.split(' ').nth(2).unwrap();
    let call = format!(
        r#"curl -fsS --cacert berth.crt -H "Authorization: Bearer $(cat token)" {url}/v1/whoami"#
    );
    assert_mentions(&reader.follow(&call), &["team"]);
}

/// Each command is refused before anything is sent, or listened on.
#[test]
fn plain_http_between_machines_is_refused_unless_it_is_allowed() {
    let cluster = Cluster::start();
    let join = "join n1 --address http://head.invalid:7420";
    cluster.run(join).refused(&["allow_plain_http"]);
    assert!(!cluster.run("token list").ok().stdout.contains("n1"));
    let allowed = cluster.run(&format!("{join} --allow-plain-http")).ok();
    assert_mentions(&allowed.stdout, &["BERTH_ALLOW_PLAIN_HTTP=true"]);

    for command in ["status", "serve agent"] {
        let mut command = cluster.command(command);
        command.env("BERTH_STATE_DIR", cluster.scratch().join("state"));
        run(command.env("BERTH_SERVER", "http://head.invalid:7420"), "")
            .refused(&["allow_plain_http"]);
    }
    cluster.run("serve gateway --listen 0.0.0.0:0").refused(&["allow_plain_http"]);
}

#[test]
fn the_agent_of_up_has_a_token_for_its_node_alone_and_an_address_that_others_reach() {
    let reader = Reader::new();
    reader.follow("berth up --detach");
    let pid = reader.follow("cut -d' ' -f1 .local/share/berth/run/agent.pid");
    let variables = std::fs::read_to_string(format!("/proc/{}/environ", pid.trim())).unwrap();
    let admin = reader.follow(". .local/share/berth/env; echo $BERTH_TOKEN");
    assert!(!variables.contains(admin.trim()));
    let token = variables.split('\0').find(|pair| pair.starts_with("BERTH_TOKEN=")).unwrap();
    reader.shell(&format!("{token} berth token list")).refused(&["may not"]);
    reader
        .shell(&format!("{token} berth serve agent --server http://{} --node-name other --state-dir state --device-plugins false", reader.address))
        .refused(&["is not that of node \"other\""]);

    let given = reader.follow("berth run --nodes 2 -- printenv MASTER_ADDR");
    let outward = berth_runtime::network::outward_address();
    let expected = outward.map_or("127.0.0.1".to_owned(), |address| address.to_string());
    assert_eq!(Vec::from_iter(given.lines()), [&expected; 2]);
}
