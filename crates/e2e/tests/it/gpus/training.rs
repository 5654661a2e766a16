//! What a training job finds around it: limits, ranks and ports.

use std::collections::BTreeSet;
use std::net::TcpListener;

use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capability_is_in_bounding_set};

use crate::node::containers::{IMAGE, has_image};
use crate::support::agent::{Agent, SharedDir};
use crate::support::cluster::Cluster;
use crate::support::objects::*;
use crate::support::{assert_mentions, tools};

#[test]
fn a_pod_with_a_card_may_lock_as_much_memory_and_open_as_many_files_as_the_machine_allows() {
    if !(has_image() && tools::is_root("raise limits")) {
        return;
    }
    let cluster = Cluster::start();
    let mut agent = Agent::new(&cluster, "n1", "--fake-gpus 1xA100 --container-network none");
    agent.wrap(&["prlimit", "--nofile=1024:", "--memlock=65536:"]);
    agent.start();
    let limits = |flags: &str| cluster.run_script(flags, "ulimit -l; ulimit -n").ok().stdout;
    let hard = |resource| getrlimit(resource).maximum;
    let most = if capability_is_in_bounding_set(CapabilitySet::SYS_RESOURCE).unwrap() {
        "unlimited\n1048576\n".to_owned()
    } else {
        let locked =
            hard(Resource::Memlock).map_or("unlimited".into(), |bytes| (bytes >> 10).to_string());
        format!("{locked}\n{}\n", hard(Resource::Nofile).unwrap().min(1 << 20))
    };
    assert_eq!(limits(""), "64\n1024\n");
    assert_eq!(limits("--gpus 0.5"), most);
    assert_eq!(limits(&format!("--image {IMAGE} --gpus 1")), most);
}

#[test]
fn only_a_member_with_one_card_is_told_its_local_rank() {
    let cluster = Cluster::start();
    let _agent = Agent::joined(&cluster, "n1", "--fake-gpus 4xA100");
    let told = |flags: &str| {
        let output = cluster
            .run_script(flags, "echo \"<$WORLD_SIZE $LOCAL_RANK $LOCAL_WORLD_SIZE>\"")
            .ok()
            .stdout;
        BTreeSet::from_iter(output.lines().map(|line| line[line.find('<').unwrap()..].to_owned()))
    };
    for (flags, expected) in [
        ("--nodes 2 --gpus 1", "<2 0 1>"),
        ("--nodes 2 --gpus 0.5", "<2 0 1>"),
        ("--nodes 2 --gpus 2", "<2  >"),
        ("--gpus 1", "<  >"),
    ] {
        assert_eq!(told(flags), [expected.to_owned()].into(), "{flags}");
    }
}

#[test]
fn a_hundred_gangs_and_every_lone_pod_with_a_card_have_a_port_each() {
    let cluster = Cluster::start();
    let shared = SharedDir::new();
    let mut agent = Agent::joined(&cluster, "n1", "--fake-gpus 1xA100");
    let script = "echo ${POD_NAME%-*} $MASTER_PORT $PET_MASTER_PORT >>ports";
    // Above the ports of other tests' gangs, which may be listening.
    cluster.sql("SELECT setval('rendezvous_ports', 31500)");
    let gangs = (0..100)
        .flat_map(|number| gang(&format!("g{number}"), 2, "", |name| shared.pod(name, "", script)));
    cluster.apply(&Vec::from_iter(gangs));
    let by_gang = BTreeSet::from_iter(shared.lines("ports", 200));
    let ports = BTreeSet::from_iter(by_gang.iter().map(|line| line.split_once(' ').unwrap().1));
    assert_eq!((by_gang.len(), ports.len()), (100, 100));

    let lone = |name: &str| {
        shared.pod(name, "milli: 10", "echo $MASTER_PORT $PET_MASTER_PORT >>lone; sleep 600")
    };
    cluster.apply(&pods("before", 30, lone));
    shared.lines("lone", 30);
    agent.kill();
    agent.start();
    cluster.apply(&pods("after", 30, lone));
    let ports = BTreeSet::from_iter(shared.lines("lone", 60));
    assert_eq!(ports.len(), 60);
    assert!(ports.iter().all(|line| line.split_once(' ').is_some_and(|(one, other)| one == other)));
    assert_eq!(cluster.run_script("", "echo \"<$MASTER_PORT>\"").ok().stdout, "<>\n");
}

#[test]
fn a_gang_whose_port_is_in_use_gets_another_and_a_late_member_gets_the_same() {
    let cluster = Cluster::start();
    let shared = SharedDir::new();
    let _agent = Agent::joined(&cluster, "n1", "");
    // Above the ports of other tests' gangs.
    let listener =
        (32_100..32_700).find_map(|port| TcpListener::bind(("0.0.0.0", port)).ok()).unwrap();
    let taken = listener.local_addr().unwrap().port();
    cluster.sql(&format!("SELECT setval('rendezvous_ports', {taken}, false)"));
    let member = |name: &str| shared.pod(name, "", "echo $MASTER_PORT >>$POD_NAME; sleep 600");
    cluster.apply(&gang("g", 2, "", member));
    let port = shared.lines("g-0", 1).remove(0);
    assert!(port.parse::<u16>().unwrap() > taken, "{port}");
    assert_mentions(
        &cluster.run("get events g-0").ok().stdout,
        &[&format!("port {taken} is in use")],
    );

    cluster.apply(&[member("late").in_gang("g")]);
    assert_eq!(shared.lines("late", 1), [port]);
}
