//! `up`, `down` and `serve`.

use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::process::Signal;

use crate::support::cluster::{Cluster, is_alive, send};
use crate::support::objects::*;
use crate::support::{assert_mentions, berth, berth_binary, eventually, run};

#[test]
fn up_writes_its_files_and_down_keeps_the_data() {
    let cluster = Cluster::start_with(2, &[]);
    let names = [
        "allocator-0",
        "allocator-1",
        "device-registry",
        "gateway",
        "nats",
        "pod-assignment",
        "postgres",
        "queue-binding",
    ];
    assert_eq!(cluster.processes(), names);
    assert_eq!(cluster.dir().join("env").metadata().unwrap().permissions().mode() & 0o777, 0o600);
    assert_mentions(&cluster.up().ok().stdout, &["already up"]);
    run(berth().args(["up", "--detach", "--dir"]).arg(cluster.dir()), "")
        .refused(&["other options"]);
    let mut configured = berth();
    configured.args("up --detach --no-agent --allocators 2 --config berth.toml --dir".split(' '));
    std::fs::write(cluster.scratch().join("berth.toml"), "policy = 'spread'").unwrap();
    run(configured.arg(cluster.dir()).current_dir(cluster.scratch()), "")
        .refused(&["other options"]);
    cluster.apply(&[node("n", "gpu: 1"), pod("p", "gpu: 1")]);
    let before = cluster.until_running(&["p"]);
    let token = cluster.variable("BERTH_TOKEN");

    let pids = names.map(|name| cluster.pid(name));
    cluster.down().ok();
    assert!(!pids.into_iter().any(is_alive) && cluster.processes().is_empty());
    assert_mentions(&cluster.down().ok().stdout, &["not running"]);
    cluster.up().ok();
    assert_eq!((cluster.pods(), cluster.variable("BERTH_TOKEN")), (before, token));

    let pids = names.map(|name| cluster.pid(name));
    cluster.signal("supervisor", Signal::KILL);
    cluster.down().ok();
    assert!(!pids.into_iter().any(is_alive));
}

/// Stops what a test started in the default folder, also if the test fails.
struct Stop<F: Fn(&str) -> Command>(F);

impl<F: Fn(&str) -> Command> Drop for Stop<F> {
    fn drop(&mut self) {
        run(&mut self.0("down"), "");
    }
}

#[test]
fn a_plain_user_needs_no_set_up() {
    const NOBODY: u32 = 65534;
    let home = tempfile::tempdir().unwrap();
    let is_root = rustix::process::geteuid().is_root();
    let program = home.path().join("berth");
    // Copied by another process, since a file that this process has open for writing cannot be run.
    run(Command::new("cp").arg(berth_binary()).arg(&program), "").ok();
    if is_root {
        chown(home.path(), Some(NOBODY), Some(NOBODY)).unwrap();
    }
    let user = Stop(|arguments: &str| {
        let mut command = Command::new(&program);
        command
            .args(arguments.split(' '))
            .current_dir("/")
            .env_clear()
            .env("HOME", home.path())
            .env("PATH", "/usr/local/bin:/usr/bin:/bin");
        if is_root {
            command.uid(NOBODY).gid(NOBODY);
        }
        command
    });
    run(&mut user.0("status"), "").refused(&["berth up"]);
    run(&mut user.0("up --detach"), "").ok();
    run(&mut user.0("apply -f -"), lines(&[node("n", "cpu: 1")])).ok();
    assert_mentions(&run(&mut user.0("get nodes"), "").ok().stdout, &["Ready"]);
}

#[test]
fn up_says_what_to_install_or_correct() {
    let dir = tempfile::tempdir().unwrap();
    let up = |variable, value| {
        run(berth().args(["up", "--detach", "--dir"]).arg(dir.path()).env(variable, value), "")
    };
    up("BERTH_NATS_SERVER", "/nowhere").refused(&["apt-get install -y nats-server"]);
    up("BERTH_POSTGRES_BIN", "/nowhere").refused(&["apt-get install -y postgresql"]);
    up("BERTH_POLICY", "tightest").refused(&["BERTH_POLICY", "room, best-fit, spread, fgd"]);
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = taken.local_addr().unwrap().to_string();
    up("BERTH_LISTEN", &address).refused(&["cannot listen on"]);
    up("BERTH_NATS_SERVER", "/bin/false").refused(&["nats does not start"]);
}

#[test]
fn services_that_start_together_migrate_once_and_stop_cleanly() {
    let cluster = Cluster::start();
    let mut admin = cluster.open_transaction("COMMIT");
    cluster.runtime.block_on(sqlx::query("CREATE DATABASE empty").execute(&mut admin)).unwrap();
    let database =
        cluster.variable("BERTH_DATABASE_URL").strip_suffix("postgres").unwrap().to_owned()
            + "empty";

    let listen = format!("127.0.0.1:{}", crate::support::tools::free_port());
    let services = ["pod-assignment", "queue-binding", "allocator", "device-registry", "gateway"];
    let started = services.map(|service| {
        let mut command = cluster.command(&format!("serve {service}"));
        command
            .env("BERTH_DATABASE_URL", &database)
            .env("BERTH_LISTEN", &listen)
            .env("BERTH_ADMIN_TOKEN", cluster.admin());
        crate::support::cluster::Spawned(
            command.stderr(std::process::Stdio::null()).spawn().unwrap(),
        )
    });
    for mut service in started {
        eventually("the service is ready", || {
            let mut status = cluster.command("status -o json");
            let output = run(status.env("BERTH_SERVER", format!("http://{listen}")), "");
            let status = (output.code == Some(0)).then(|| output.json())?;
            let mut listed = status["services"].as_array()?.iter();
            listed.any(|entry| entry["pid"] == service.0.id()).then_some(())
        });
        send(service.0.id(), Signal::TERM);
        assert!(service.0.wait().unwrap().success());
    }
}
