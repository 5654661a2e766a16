//! Services against a Postgres and a NATS cluster of someone else's, with TLS on every hop.

use std::os::unix::fs::{MetadataExt, chown};
use std::path::Path;
use std::process::{Command, Stdio};

use crate::support::cluster::{Cluster, Spawned};
use crate::support::objects::*;
use crate::support::{berth, eventually, run, tools};

const TOKEN: &str = "a-token-for-this-test";

/// Writes `ca.crt`, and `host.crt` and `host.key` for localhost.
fn make_certificates(openssl: &Path, dir: &Path) {
    let common = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2";
    let authority = "-subj /CN=authority -keyout ca.key -out ca.crt";
    let host = "-subj /CN=localhost -keyout host.key -out host.crt -CA ca.crt -CAkey ca.key \
                -addext subjectAltName=DNS:localhost,IP:127.0.0.1 -addext basicConstraints=CA:FALSE";
    for arguments in [authority, host] {
        run(
            Command::new(openssl)
                .current_dir(dir)
                .args(common.split(' '))
                .args(arguments.split_whitespace()),
            "",
        )
        .ok();
    }
}

/// Gives the URL, without a password, of a new database that takes only TLS.
fn secure_database(host: &Cluster) -> String {
    let data = host.dir().join("postgres/data");
    let owner = data.metadata().unwrap();
    for (from, to) in [("host.crt", "server.crt"), ("host.key", "server.key")] {
        std::fs::copy(host.scratch().join(from), data.join(to)).unwrap();
        chown(data.join(to), Some(owner.uid()), Some(owner.gid())).unwrap();
    }
    std::fs::write(
        data.join("pg_hba.conf"),
        "host postgres all all scram-sha-256\nhostssl secure all all scram-sha-256\n",
    )
    .unwrap();
    let mut admin = host.open_transaction("COMMIT");
    for statement in [
        "CREATE USER team PASSWORD '007 p@ss/word'",
        "CREATE DATABASE secure OWNER team",
        "ALTER SYSTEM SET ssl = on",
        "SELECT pg_reload_conf()",
    ] {
        host.runtime.block_on(sqlx::query(statement).execute(&mut admin)).unwrap();
    }
    eventually("Postgres has TLS", || {
        (host.count("SELECT count(*) FROM pg_settings WHERE name = 'ssl' AND setting = 'on'") == 1)
            .then_some(())
    });
    let url = host.variable("BERTH_DATABASE_URL");
    let port = url.rsplit(':').next().unwrap().trim_end_matches("/postgres");
    format!("postgres://team@localhost:{port}/secure?sslmode=verify-full&sslrootcert=ca.crt")
}

/// Three servers that want a password and a client certificate, with their URLs.
fn nats_cluster(program: &Path, dir: &Path) -> (Vec<Spawned>, String) {
    let ports = [(); 3].map(|()| (tools::free_port(), tools::free_port()));
    let routes = ports.map(|(_, route)| format!("nats://127.0.0.1:{route}")).join(", ");
    let servers = ports.map(|(port, route)| {
        let config = format!(
            "listen: 127.0.0.1:{port}
             authorization {{ user: team, password: '007 p@ss/word' }}
             tls {{ cert_file: host.crt, key_file: host.key, ca_file: ca.crt, verify: true }}
             cluster {{ name: test, listen: 127.0.0.1:{route}, routes: [{routes}] }}"
        );
        std::fs::write(dir.join(port.to_string()), config).unwrap();
        Spawned(
            Command::new(program)
                .current_dir(dir)
                .args(["--config", &port.to_string()])
                .stderr(Stdio::null())
                .spawn()
                .unwrap(),
        )
    });
    (servers.into(), ports.map(|(port, _)| format!("tls://team@localhost:{port}")).join(","))
}

#[test]
fn every_hop_takes_tls_and_a_nats_cluster_may_lose_servers() {
    let Some((openssl, nats_server)) = tools::find("openssl").zip(tools::find("nats-server"))
    else {
        return;
    };
    let host = Cluster::start();
    let dir = host.scratch();
    make_certificates(&openssl, dir);
    let database = secure_database(&host);
    let (mut nats, nats_urls) = nats_cluster(&nats_server, dir);
    let port = tools::free_port();
    std::fs::write(dir.join("password"), "007 p@ss/word\n").unwrap();
    let settings = format!(
        "database_url = '{database}'\ndatabase_password_file = 'password'
         nats_url = '{nats_urls}'\nnats_password_file = 'password'
         nats_ca_file = 'ca.crt'\nnats_cert_file = 'host.crt'\nnats_key_file = 'host.key'
         listen = '127.0.0.1:{port}'\ntls_cert_file = 'host.crt'\ntls_key_file = 'host.key'\nadmin_token = '{TOKEN}'"
    );
    std::fs::write(dir.join("berth.toml"), settings).unwrap();
    let command = |arguments: &str| {
        let mut command = berth();
        command.current_dir(dir).env("XDG_CONFIG_HOME", dir).args(arguments.split(' '));
        command
    };
    let _services = ["gateway", "pod-assignment", "queue-binding", "allocator", "device-registry"]
        .map(|service| {
            Spawned(
                command(&format!("serve {service} --config berth.toml --log error"))
                    .spawn()
                    .unwrap(),
            )
        });

    let login = format!("login https://localhost:{port}");
    eventually("the gateway is up", || {
        (run(&mut command(&format!("{login} --ca-file ca.crt")), TOKEN).code == Some(0))
            .then_some(())
    });
    run(&mut command(&login), TOKEN).refused(&["no secure connection", "--ca-file"]);
    for round in 0..3 {
        let name = format!("round-{round}");
        run(&mut command("apply -f -"), lines(&[node(&name, "gpu: 1"), pod(&name, "gpu: 1")])).ok();
        run(&mut command(&format!("wait pod {name} --timeout 90s")), "").ok();
        nats.pop();
    }
}
