//! Three agents, each in a network namespace, on a bridge that the test makes.

use rustix::process::Signal;

use crate::support::agent::{Agent, SharedDir};
use crate::support::cluster::{Cluster, is_alive};
use crate::support::network::{NODES, Network};
use crate::support::objects::*;
use crate::support::{assert_mentions, eventually};

fn until_node(cluster: &Cluster, node: &str, reason: &str) {
    eventually(&format!("{node} is {reason}"), || {
        (cluster.get(&format!("node {node}"))[0]["status"]["conditions"][0]["reason"] == reason)
            .then_some(())
    });
}

#[test]
fn kills_partitions_and_outages_leave_pods_running_and_give_no_card_to_two() {
    let Some(network) = Network::make() else { return };
    let shared = SharedDir::new();
    let listen = format!("{}.9:0", network.prefix);
    let cluster = Cluster::start_with(
        1,
        &[
            ("BERTH_LISTEN", &listen),
            ("BERTH_ALLOW_PLAIN_HTTP", "true"),
            ("BERTH_NODE_SILENT_AFTER", "4s"),
            ("BERTH_NODE_LOST_AFTER", "16s"),
        ],
    );
    let mut agents = NODES.map(|n| {
        let mut agent = Agent::new(&cluster, &format!("n{n}"), "--fake-gpus 2xT4");
        agent.wrap(&["nsenter", &network.entering(n)]);
        agent.start();
        agent
    });
    assert_eq!(
        cluster.get("node n1")[0]["status"]["addresses"][0]["address"],
        format!("{}.2", network.prefix)
    );
    // Each pod holds a lock on its card for as long as it lives, and is slow to stop.
    let script = "exec 9>>$NODE_NAME.$NVIDIA_VISIBLE_DEVICES; flock -n 9 || echo $POD_NAME >>shared-a-card; \
                  echo $NODE_NAME $$ >>starts; trap '' TERM; while :; do sleep 1 9>&-; done";
    let locker = |name: &str| shared.pod(name, "gpu: 1", script).grace(2);
    cluster.apply(&pods("p", 6, locker));
    let first = shared.lines("starts", 6);
    let alive = |node: &str| {
        first
            .iter()
            .filter(|line| line.starts_with(node) && is_alive(line[3..].parse().unwrap()))
            .count()
    };
    let assert_undisturbed = || {
        assert_eq!((alive("n"), shared.lines("starts", 6).len()), (6, 6));
        assert_eq!((cluster.pods().running().len(), cluster.pods().evicted().len()), (6, 0));
    };

    agents[0].kill();
    network.connect(1, false);
    until_node(&cluster, "n0", "AgentSilent");
    until_node(&cluster, "n1", "AgentSilent");
    cluster
        .apply(&[shared.pod("new", "", "true").spec("nodeSelector: {kubernetes.io/hostname: n1}")]);
    cluster.settled().assert_waits("new", &["its agent is silent"]);
    agents[0].start();
    network.connect(1, true);
    cluster.until_phase("new", "Succeeded");
    assert_undisturbed();

    // With the supervisor stopped, Postgres stays down for longer than any lease.
    cluster.sql("CREATE TABLE seen (state text); CREATE FUNCTION see() RETURNS trigger LANGUAGE plpgsql AS \
                 'BEGIN INSERT INTO seen VALUES (NEW.state); RETURN NEW; END'; \
                 CREATE TRIGGER see AFTER UPDATE ON agents FOR EACH ROW WHEN (NEW.state <> 'ready') EXECUTE FUNCTION see()");
    cluster.signal("supervisor", Signal::STOP);
    let postgres = cluster.signal("postgres", Signal::INT);
    eventually("Postgres has stopped", || (!is_alive(postgres)).then_some(()));
    let stopped = std::time::Instant::now();
    eventually("every lease would have run out", || {
        (stopped.elapsed().as_secs() > 17).then_some(())
    });
    cluster.signal("supervisor", Signal::CONT);
    eventually("every agent has reported again", || {
        (cluster.count("SELECT count(*) FROM agents, listening WHERE heard_at > since AND since > pg_postmaster_start_time()") == 3).then_some(())
    });
    assert_eq!(cluster.count("SELECT count(*) FROM seen"), 0);
    assert_undisturbed();

    network.connect(2, false);
    until_node(&cluster, "n2", "AgentLost");
    let pods = cluster.settled();
    assert_eq!((alive("n2"), pods.running().len(), pods.evicted().len()), (2, 4, 2));
    assert_mentions(
        &cluster.run("get events").ok().stdout,
        &["NodeLost", "node n2 has been silent"],
    );
    network.connect(2, true);
    shared.lines("starts", 8);
    assert_eq!((alive("n2"), alive("n"), shared.read("shared-a-card")), (0, 4, String::new()));
    cluster.assert_audit_is_clean();
}
