//! Berth behind a real PgBouncer, which has its default settings.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Command, Stdio};

use sqlx::{Connection, PgConnection};
use tempfile::TempDir;

use crate::support::cluster::{Cluster, Spawned, last_text};
use crate::support::objects::*;
use crate::support::{eventually, run, tools};

const RECORD_SETTINGS: &str = "
    CREATE TABLE seen (settings text);
    CREATE FUNCTION record() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        INSERT INTO seen VALUES (concat_ws(' ', current_setting('synchronous_commit'),
            current_setting('idle_in_transaction_session_timeout'), current_setting('jit')));
        RETURN NULL;
    END $$;
    CREATE TRIGGER record AFTER INSERT ON claims FOR EACH ROW EXECUTE FUNCTION record();
    SELECT 'done'";

/// Serves the database `pooled` under the name of each pool mode. Returns the URL before that name.
fn start_pgbouncer(program: &Path, dir: &Path, postgres: &str) -> (Spawned, String) {
    let (credentials, address) = postgres.rsplit_once('@').unwrap();
    let password = credentials.rsplit(':').next().unwrap();
    let postgres_port = address.split([':', '/']).nth(1).unwrap();
    let target = format!("host=127.0.0.1 port={postgres_port} dbname=pooled");
    let port = tools::free_port();
    let config = format!(
        "[databases]\nsession = {target} pool_size=55\ntransaction = {target} pool_mode=transaction\n\
         [pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n\
         auth_type = scram-sha-256\nauth_file = users\n"
    );
    std::fs::write(dir.join("config"), config).unwrap();
    std::fs::write(dir.join("users"), format!("\"berth\" \"{password}\"\n")).unwrap();
    let mut command = Command::new(program);
    // PgBouncer refuses to run as root.
    if rustix::process::geteuid().is_root() {
        std::fs::set_permissions(dir, PermissionsExt::from_mode(0o755)).unwrap();
        command.args(["--user", "nobody"]);
    }
    let child = command.arg("config").current_dir(dir).stderr(Stdio::null()).spawn();
    let pgbouncer = Spawned(child.unwrap());
    eventually("PgBouncer listens", || std::net::TcpStream::connect(("127.0.0.1", port)).ok());
    (pgbouncer, format!("{credentials}@127.0.0.1:{port}"))
}

#[test]
fn pgbouncer_keeps_berths_settings_in_session_mode_and_is_refused_in_transaction_mode() {
    let Some(program) = tools::find("pgbouncer") else { return };
    let cluster = Cluster::start();
    let postgres = cluster.variable("BERTH_DATABASE_URL");
    cluster.runtime.block_on(async {
        let mut connection = PgConnection::connect(&postgres).await.unwrap();
        for statement in
            ["CREATE DATABASE pooled", "ALTER DATABASE pooled SET synchronous_commit = off"]
        {
            sqlx::raw_sql(statement).execute(&mut connection).await.unwrap();
        }
    });
    let dir = TempDir::new().unwrap();
    let (_pgbouncer, pooler) = start_pgbouncer(&program, dir.path(), &postgres);
    let gateway = format!("127.0.0.1:{}", tools::free_port());
    let through = |mode: &str, arguments: &str| {
        let mut command = cluster.command(arguments);
        command.env("BERTH_DATABASE_URL", format!("{pooler}/{mode}"));
        command.env("BERTH_SERVER", format!("http://{gateway}"));
        command
    };
    let direct = format!("{}/pooled", postgres.rsplit_once('/').unwrap().0);
    let sql = |statements| last_text(&cluster.runtime, &direct, statements);

    run(&mut through("transaction", "migrate"), "").refused(&["pool_mode = session"]);
    run(&mut through("session", "migrate"), "").ok();
    sql(RECORD_SETTINGS);
    let services = ["gateway", "pod-assignment", "queue-binding", "allocator", "device-registry"];
    let _services = services.map(|service| {
        let mut serve = through("session", &format!("serve {service}"));
        serve.env("BERTH_LISTEN", &gateway).env("BERTH_MONITOR_LISTEN", "127.0.0.1:0");
        serve.env("BERTH_ADMIN_TOKEN", cluster.admin());
        serve.env("BERTH_GATEWAY_DIR", cluster.scratch().join("pooled"));
        Spawned(serve.stderr(Stdio::null()).spawn().unwrap())
    });
    let objects = lines(&[node("n", "gpu: 1"), pod("p", "gpu: 1")]);
    eventually("a pod is applied", || {
        (run(&mut through("session", "apply -f -"), &objects).code == Some(0)).then_some(())
    });
    let settings = eventually("it is placed", || {
        Some(sql("SELECT coalesce(max(settings), '') FROM seen")).filter(|seen| !seen.is_empty())
    });
    assert_eq!(settings, "on 5s off");
    run(&mut through("session", "audit"), "").ok();
}
