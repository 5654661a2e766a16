//! Berth set up for high availability, with each part in a container, on a network of their own:
//! Postgres with a synchronous standby, three NATS servers, and two of each deciding service.

use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use tempfile::TempDir;

use super::FaultTarget;
use crate::support::cluster::last_text;
use crate::support::{CommandOutput, berth, berth_binary, eventually, run, tools};

const IMAGE: &str = "berth-stand-in-debian";
const TOKEN: &str = "a-token-for-this-test";
const NATS: [&str; 3] = ["nats-0", "nats-1", "nats-2"];
const SERVICES: [&str; 7] = [
    "gateway-0",
    "pod-assignment-0",
    "device-registry-0",
    "queue-binding-0",
    "queue-binding-1",
    "allocator-0",
    "allocator-1",
];
const FIRST_DATABASE: &str = "initdb --username berth --auth trust --wal-segsize 1 --no-sync && \
    echo 'host all,replication all all trust' >>$PGDATA/pg_hba.conf && \
    echo \"listen_addresses = '*'\nmax_connections = 200\nsynchronous_standby_names = '*'\nwal_keep_size = 64\" >>$PGDATA/postgresql.conf";
const NATS_SETTINGS: &str = r#"echo 'ping_interval: "1s"' >/tmp/nats.conf"#;
const STANDBY: &str = "until pg_basebackup --host db --username berth --checkpoint fast --write-recovery-conf --pgdata $PGDATA; do sleep 0.1; done";

#[derive(Debug)]
pub enum Fault {
    /// The container's packets are silently dropped.
    Partition(&'static str),
    /// The container reaches NATS, but not the database.
    PartitionFromDatabase(&'static str),
    /// The container's packets queue for up to a second.
    Delay(&'static str),
    /// A NATS server is cut off and killed, and returns only once placement has gone on without it.
    LoseNats(&'static str),
    RestartPostgres,
    FillDisk,
    /// The primary's machine vanishes. The standby is promoted, takes its name, and gets a standby.
    FailOver,
    RollingRestart,
}

pub struct Containers {
    network: String,
    home: TempDir,
    runtime: tokio::runtime::Runtime,
    /// The primary is `db-N`, and its standby the next.
    primary: AtomicUsize,
    server: String,
}

fn docker(arguments: &[&str]) -> CommandOutput {
    run(Command::new("docker").args(arguments), "")
}

impl Containers {
    pub fn start() -> Option<Self> {
        tools::stand_ins().and(tools::find("tc")).and(tools::find("iptables"))?;
        let network = format!("berthsite{}", std::process::id());
        let home = TempDir::new().unwrap();
        docker(&["network", "create", "--internal", &network]).ok();
        let runtime = tokio::runtime::Runtime::new().unwrap();
        let mut target = Self { network, home, runtime, primary: 0.into(), server: String::new() };
        std::fs::write(target.home.path().join("hosts"), "").unwrap();
        target.start_database("db-0", FIRST_DATABASE);
        target.name_primary();
        target.add_standby();
        let routes = NATS.map(|name| format!("nats://{name}:6222")).join(",");
        for name in NATS {
            let cluster =
                format!("--cluster_name test --cluster nats://0.0.0.0:6222 --routes {routes}");
            let server = format!("/usr/sbin/nats-server --config /tmp/nats.conf {cluster}");
            target.start_container(name, NATS_SETTINGS, &server);
        }
        for name in SERVICES {
            let service = name.rsplit_once('-').unwrap().0;
            target.start_container(
                name,
                "true",
                &format!("/berth serve {service} --instance {name}"),
            );
        }
        target.server = format!("http://{}:7420", target.address("gateway-0"));
        target.until_all_services_report();
        Some(target)
    }

    fn container(&self, name: &str) -> String {
        format!("{}-{name}", self.network)
    }

    /// `program` is restarted whenever it ends, and its pid is in /tmp/pid.
    fn start_container(&self, name: &str, set_up: &str, program: &str) {
        let script = format!(
            "PATH=$(echo /usr/lib/postgresql/*/bin):$PATH; {set_up} && while :; do {program} & echo $! >/tmp/pid; wait; sleep 0.1; [ -e /tmp/retired ] && sleep 1d; done"
        );
        let mut command = Command::new("docker");
        command.args(
            "run --detach --init --user postgres --tmpfs /data:size=400m,mode=1777".split(' '),
        );
        command.args([
            "--name",
            &self.container(name),
            "--network",
            &self.network,
            "--network-alias",
            name,
        ]);
        for (from, to) in
            [(berth_binary().into(), "/berth"), (self.home.path().join("hosts"), "/etc/hosts")]
        {
            command.arg(format!("--volume={}:{to}:ro", from.display()));
        }
        let variables = [
            "PGDATA=/data/db".to_owned(),
            "BERTH_DATABASE_URL=postgres://berth@db/postgres".to_owned(),
            format!("BERTH_NATS_URL={}", NATS.map(|name| format!("nats://{name}:4222")).join(",")),
            format!("BERTH_ADMIN_TOKEN={TOKEN}"),
            "BERTH_LISTEN=0.0.0.0:7420".to_owned(),
            "BERTH_ALLOW_PLAIN_HTTP=true".to_owned(),
        ];
        command.args(variables.map(|variable| format!("--env={variable}")));
        run(command.args([IMAGE, "sh", "-c", &script]), "").ok();
    }

    fn start_database(&self, name: &str, set_up: &str) {
        self.start_container(name, set_up, "postgres");
    }

    fn database(&self, after_primary: usize) -> String {
        format!("db-{}", self.primary.load(Ordering::Relaxed) + after_primary)
    }

    fn name_primary(&self) {
        let line = format!("127.0.0.1 localhost\n{} db\n", self.address(&self.database(0)));
        std::fs::write(self.home.path().join("hosts"), line).unwrap();
    }

    fn add_standby(&self) {
        self.start_database(&self.database(1), STANDBY);
        self.until_database_is_whole();
    }

    fn until_database_is_whole(&self) {
        let standbys = "SELECT count(*) FROM pg_stat_replication WHERE sync_state = 'sync' AND state = 'streaming'";
        eventually("a standby follows", || (self.number(standbys) == 1).then_some(()));
    }

    fn until_all_services_report(&self) {
        eventually("every service has sent a heartbeat", || {
            let status: serde_json::Value =
                serde_json::from_str(&self.berth("status -o json", "").stdout).ok()?;
            (status["services"].as_array()?.len() == SERVICES.len()).then_some(())
        });
    }

    fn inspect(&self, name: &str, template: &str) -> String {
        docker(&["inspect", "--format", template, &self.container(name)])
            .ok()
            .stdout
            .trim()
            .to_owned()
    }

    fn address(&self, name: &str) -> String {
        self.inspect(name, "{{range .NetworkSettings.Networks}}{{.IPAddress}}{{end}}")
    }

    fn shell(&self, name: &str, script: &str) -> CommandOutput {
        docker(&["exec", &self.container(name), "sh", "-c", script])
    }

    /// Runs one of this machine's programs in the container's network.
    fn on_link(&self, name: &str, line: &str) {
        let pid = self.inspect(name, "{{.State.Pid}}");
        let (program, arguments) = line.split_once(' ').unwrap();
        let mut command = Command::new("nsenter");
        command.args(["--net", "--target", &pid]).arg(tools::find(program).unwrap());
        run(command.args(arguments.split(' ')), "").ok();
    }

    /// `change` is `-A` to begin dropping packets, and `-D` to end.
    fn drop_packets(&self, name: &str, change: &str, peers: &str) {
        self.on_link(name, &format!("iptables {change} INPUT -i eth0 -s {peers} -j DROP"));
        self.on_link(name, &format!("iptables {change} OUTPUT -o eth0 -d {peers} -j DROP"));
    }

    fn partition(&self, name: &str, peers: &str, meanwhile: impl FnOnce()) {
        self.drop_packets(name, "-A", peers);
        meanwhile();
        self.drop_packets(name, "-D", peers);
    }

    fn restart(&self, name: &str, signal: &str) {
        let script = format!(
            "old=$(cat /tmp/pid); kill -{signal} $old; while [ \"$(cat /tmp/pid)\" = $old ]; do sleep 0.05; done"
        );
        self.shell(name, &script).ok();
    }

    fn logs(&self, name: &str) -> String {
        docker(&["logs", &self.container(name)]).stderr
    }

    fn until_more_is_placed(&self) {
        let placed = || self.number("SELECT count(pod) FROM witness");
        let before = placed();
        eventually("placement goes on", || (placed() > before).then_some(()));
    }

    fn fill_disk(&self, outage: Duration) {
        let primary = self.database(0);
        let disk_full_errors = || self.logs(&primary).matches("No space left on device").count();
        let before = disk_full_errors();
        eventually("Postgres finds its disk full", || {
            self.shell(&primary, "cat /dev/zero >>/data/ballast");
            (disk_full_errors() > before).then_some(())
        });
        std::thread::sleep(outage);
        self.shell(&primary, "rm /data/ballast").ok();
        self.until_database_is_whole();
    }

    fn fail_over(&self) {
        let lost = self.database(0);
        self.drop_packets(&lost, "-A", EVERYONE);
        self.primary.fetch_add(1, Ordering::Relaxed);
        assert_eq!(self.query("SELECT pg_promote()::text"), "true");
        self.name_primary();
        self.add_standby();
        // The container stays, so that nothing takes its address and answers for it.
        self.shell(&lost, "touch /tmp/retired; kill -QUIT $(cat /tmp/pid); rm -r $PGDATA");
    }
}

const EVERYONE: &str = "0.0.0.0/0";

impl FaultTarget for Containers {
    type Fault = Fault;

    fn faults(&self) -> Vec<Fault> {
        use Fault::*;
        let deciders = ["queue-binding-0", "queue-binding-1", "allocator-0"];
        let partitions =
            ["gateway-0", "pod-assignment-0", "queue-binding-0", "allocator-1"].map(Partition);
        let faults = partitions.into_iter().chain(deciders.map(PartitionFromDatabase));
        let faults = faults
            .chain(["queue-binding-1", "allocator-0", "nats-1"].map(Delay))
            .chain(NATS.map(LoseNats));
        faults.chain([RestartPostgres, FillDisk, FailOver, RollingRestart]).collect()
    }

    fn inject(&self, fault: &Fault, outage: Duration) {
        // Doubled, to outlast the timeouts that only a silent peer triggers.
        let wait = || std::thread::sleep(2 * outage);
        match *fault {
            Fault::Partition(name) => self.partition(name, EVERYONE, wait),
            Fault::PartitionFromDatabase(name) => {
                self.partition(name, &self.address(&self.database(0)), wait)
            }
            Fault::Delay(name) => {
                self.on_link(
                    name,
                    "tc qdisc add dev eth0 root tbf rate 32kbit burst 2k latency 1s",
                );
                wait();
                self.on_link(name, "tc qdisc del dev eth0 root");
            }
            Fault::LoseNats(name) => self.partition(name, EVERYONE, || {
                self.restart(name, "KILL");
                self.until_more_is_placed();
            }),
            Fault::RestartPostgres => {
                self.restart(&self.database(0), "INT");
                self.until_database_is_whole();
            }
            Fault::FillDisk => self.fill_disk(outage),
            Fault::FailOver => self.fail_over(),
            Fault::RollingRestart => {
                for nth in [1, 0] {
                    self.restart(&self.database(nth), "INT");
                }
                for name in NATS.into_iter().chain(SERVICES) {
                    self.restart(name, "TERM");
                }
                self.until_database_is_whole();
            }
        }
    }

    fn berth(&self, arguments: &str, input: &str) -> CommandOutput {
        let access = [
            ("BERTH_SERVER", self.server.as_str()),
            ("BERTH_TOKEN", TOKEN),
            ("BERTH_ALLOW_PLAIN_HTTP", "true"),
        ];
        run(berth().args(arguments.split(' ')).envs(access), input)
    }

    fn query(&self, statements: &str) -> String {
        let url = format!("postgres://berth@{}/postgres", self.address(&self.database(0)));
        last_text(&self.runtime, &url, statements)
    }
}

impl Drop for Containers {
    fn drop(&mut self) {
        let listed = docker(&[
            "ps",
            "--all",
            "--format",
            "{{.Names}}",
            "--filter",
            &format!("network={}", self.network),
        ]);
        let names: Vec<&str> = listed.stdout.lines().collect();
        if std::thread::panicking() {
            for name in &names {
                eprintln!("--- {name}\n{}", docker(&["logs", "--tail", "12", name]).stderr);
            }
        }
        docker(&[&["rm", "--force"], &names[..]].concat());
        docker(&["network", "rm", &self.network]);
    }
}
