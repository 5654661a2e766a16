//! A container's network and security fields, on a real Docker.

use std::net::{Ipv4Addr, TcpListener};

use serde_json::{Value, json};

use crate::node::containers::{IMAGE, contained, has_image};
use crate::support::agent::Agent;
use crate::support::cluster::Cluster;
use crate::support::objects::*;
use crate::support::{assert_mentions, eventually, tools};

const LOOPBACK: &str = "127.0.0.1";

/// A command that runs the Perl code `then` with a TCP socket `S`, the packed address `$to`, and the
/// host in `$ARGV[0]`. The image has no Perl modules.
fn with_socket(host: &str, port: &str, then: &str) -> String {
    format!(
        "perl -e 'socket(S, 2, 1, 0); $to = pack(\"SnC4x8\", 2, $ARGV[1], split(/\\./, $ARGV[0])); {then}' {host} {port}"
    )
}

fn connect_to_loopback(port: &str) -> String {
    with_socket(LOOPBACK, port, "exit !connect(S, $to)")
}

fn can_test() -> bool {
    has_image() && tools::is_root("set rules of nftables") && tools::find("nft").is_some()
}

#[test]
fn a_container_has_no_raw_sockets_and_reaches_loopback_services_only_if_the_node_allows() {
    if !can_test() {
        return;
    }
    let cluster = Cluster::start();
    let mut agent = Agent::joined(&cluster, "n1", "");
    let token = cluster.token("u --role user -n default");
    let service = TcpListener::bind("127.0.0.1:0").unwrap();
    let script = format!(
        "perl -e 'exit !socket(S, 2, 3, 1)' && echo raw; {} && echo reached; echo tried",
        connect_to_loopback(&service.local_addr().unwrap().port().to_string())
    );
    let tried = |flags: &str| {
        cluster.run_script_as(&token, &format!("--image {IMAGE} {flags}"), &script).ok().stdout
    };
    assert_eq!(tried(""), "tried\n");
    assert_eq!(tried("--host-network"), "tried\n");
    assert_eq!(tried("--nodes 2"), "tried\ntried\n");

    agent.kill();
    agent.command().args(["--container-network", "host"]);
    agent.start();
    assert_eq!(tried(""), "reached\ntried\n");
}

#[test]
fn a_gangs_containers_meet_where_another_persons_cannot_call() {
    if !can_test() {
        return;
    }
    let cluster = Cluster::start();
    let _agent = Agent::joined(&cluster, "n1", "--node-address 127.0.0.1");
    let owner = cluster.token("owner --role user -n default");
    let stranger = cluster.token("stranger --role user -n default");
    let listening = with_socket(LOOPBACK, "$MASTER_PORT", "bind(S, $to); listen(S, 9); sleep 600");
    let script = format!(
        "[ $RANK = 0 ] && exec {listening}; until {}; do sleep 0.1; done; echo $MASTER_PORT",
        connect_to_loopback("$MASTER_PORT")
    );
    let flags = format!("--detach --name g --nodes 2 --image {IMAGE}");
    cluster.run_script_as(&owner, &flags, &script).ok();
    cluster.until_phase("g-1", "Succeeded");

    let call = connect_to_loopback(cluster.run("logs g-1").ok().stdout.trim());
    let flags = format!("--host-network --image {IMAGE}");
    let codes = [owner, stranger].map(|token| cluster.run_script_as(&token, &flags, &call).code);
    assert_eq!(codes, [Some(0), Some(1)]);
}

#[test]
fn a_lone_container_cannot_call_another() {
    if !has_image() {
        return;
    }
    let cluster = Cluster::start();
    let _agent = Agent::joined(&cluster, "n1", "");
    let at = |host: &str, then: &str| with_socket(host, "8888", then);
    let serve = "bind(S, $to); listen(S, 9); socket(C, 2, 1, 0); connect(C, $to) and warn \"$ARGV[0]\\n\"; sleep 600";
    let script = at("$(grep -w $(cat /etc/hostname) /etc/hosts | grep -o '^[0-9.]*')", serve);
    cluster.run_script(&format!("--detach --name server --image {IMAGE}"), &script).ok();
    let address = eventually("the server can call itself", || {
        let output = cluster.run("logs server");
        (output.stdout + &output.stderr).trim().parse::<Ipv4Addr>().ok()
    });
    let call =
        at(&address.to_string(), "$SIG{ALRM} = sub { exit 1 }; alarm 2; exit !connect(S, $to)");
    assert_eq!(cluster.run_script(&format!("--image {IMAGE}"), &call).code, Some(1));
}

fn secured(name: &str, script: &str, context: &str) -> Value {
    contained(name, script, json!({"securityContext": yaml(&format!("{{{context}}}"))}))
}

#[test]
fn each_security_field_is_honoured_or_refused_by_name() {
    if !has_image() {
        return;
    }
    let cluster = Cluster::start();
    let _agent = Agent::joined(&cluster, "n1", "--container-network none");
    let in_volume = |name: &str, script: &str, empty_dir: &str| {
        contained(name, script, json!({"volumeMounts": [{"name": "v", "mountPath": "/v"}]}))
            .spec(&format!("volumes: [{{name: v, emptyDir: {{{empty_dir}}}}}]"))
    };
    let status = |field: &str| format!("grep {field} /proc/self/status");
    let honoured = [
        (
            secured("ids", "id -u; id -g", "runAsUser: 7, runAsGroup: 8, runAsNonRoot: true"),
            "7\n8\n",
        ),
        (secured("lone-group", "id -u; id -g", "runAsGroup: 8"), "0\n8\n"),
        (
            secured("groups", "id -G", "")
                .spec("securityContext: {fsGroup: 5, supplementalGroups: [6]}"),
            "0 5 6\n",
        ),
        (
            secured("read-only", "touch /new 2>&- || echo no", "readOnlyRootFilesystem: true"),
            "no\n",
        ),
        (
            secured("dropped", &status("CapEff"), "capabilities: {drop: [ALL]}"),
            "CapEff:\t0000000000000000\n",
        ),
        (
            secured("filtered", &status("Seccomp:"), "seccompProfile: {type: RuntimeDefault}"),
            "Seccomp:\t2\n",
        ),
        (secured("plain", &status("NoNewPrivs"), ""), "NoNewPrivs:\t1\n"),
        (
            in_volume(
                "sized",
                "dd if=/dev/zero of=/v/big bs=2M count=1 2>&- || echo full",
                "medium: Memory, sizeLimit: 1Mi",
            ),
            "full\n",
        ),
    ];
    let refused = [
        (secured("root", "true", "runAsNonRoot: true"), "runAsNonRoot"),
        (
            secured("profile", "true", "seccompProfile: {type: Localhost, localhostProfile: p}"),
            "seccompProfile",
        ),
        (secured("unfiltered", "true", "seccompProfile: {type: Unconfined}"), "allow_privileged"),
        (secured("labelled", "true", "seLinuxOptions: {level: s0}"), "seLinuxOptions"),
        (secured("pids", "true", "").spec("hostPID: true"), "hostPID"),
        (secured("sandboxed", "true", "").spec("runtimeClassName: gvisor"), "runtimeClassName"),
        (in_volume("disk", "true", "sizeLimit: 1Mi"), "sizeLimit"),
    ];
    cluster.apply(&Vec::from_iter(honoured.iter().chain(&refused).map(|(pod, _)| pod.clone())));
    let name = |pod: &Value| pod["metadata"]["name"].as_str().unwrap().to_owned();
    for (pod, output) in honoured {
        assert_eq!(cluster.run(&format!("logs -f {}", name(&pod))).ok().stdout, output, "{pod}");
    }
    for (pod, field) in refused {
        let status = cluster.until_phase(&name(&pod), "Failed")["status"].to_string();
        let output = cluster.run(&format!("logs {}", name(&pod)));
        assert_mentions(&format!("{status}{}{}", output.stdout, output.stderr), &[field]);
    }
}
