//! A real `berth up` in a temporary folder.

use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use berth_bus::{Bus, Call, CallError};
use berth_ledger::{Epoch, LeaderRole, Ledger};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use sqlx::{AssertSqlSafe, Connection, PgConnection};
use tempfile::TempDir;

use super::http::{self, Reply};
use super::objects::lines;
use super::{Cap, CommandOutput, Pods, berth, berth_within, eventually, eventually_every, run};

pub struct Cluster {
    home: TempDir,
    allocators: u32,
    settings: Vec<(String, String)>,
    /// Applies to each of the cluster's processes, and to each command.
    cap: Option<Cap>,
    pub runtime: tokio::runtime::Runtime,
}

impl Cluster {
    pub fn start() -> Self {
        Self::start_with(1, &[])
    }

    pub fn start_with(allocators: u32, settings: &[(&str, &str)]) -> Self {
        Self::start_within(None, allocators, settings)
    }

    pub fn start_within(cap: Option<Cap>, allocators: u32, settings: &[(&str, &str)]) -> Self {
        let settings = settings
            .iter()
            .map(|(name, value)| ((*name).to_owned(), (*value).to_owned()))
            .collect();
        let cluster = Self {
            home: TempDir::new().unwrap(),
            allocators,
            settings,
            cap,
            runtime: tokio::runtime::Runtime::new().unwrap(),
        };
        cluster.up().ok();
        cluster
    }

    /// The data folder. Its name has a space and a quote, to catch bad quoting.
    pub fn dir(&self) -> PathBuf {
        self.home.path().join("berth's data")
    }

    pub fn scratch(&self) -> &Path {
        self.home.path()
    }

    pub fn up(&self) -> CommandOutput {
        let mut up = berth_within(self.cap);
        up.args(["up", "--detach", "--no-agent", "--allocators", &self.allocators.to_string()]);
        up.env("BERTH_LISTEN", "127.0.0.1:0").env("BERTH_TLS_LISTEN", "127.0.0.1:0");
        run(up.arg("--dir").arg(self.dir()).envs(self.settings.iter().cloned()), "")
    }

    pub fn down(&self) -> CommandOutput {
        run(berth().args(["down", "--dir"]).arg(self.dir()), "")
    }

    /// Reads a variable from the env file of `berth up`.
    pub fn variable(&self, name: &str) -> String {
        let env = std::fs::read_to_string(self.dir().join("env")).unwrap();
        env.lines()
            .find_map(|line| line.strip_prefix(&format!("export {name}=")))
            .unwrap()
            .to_owned()
    }

    pub fn command(&self, arguments: &str) -> Command {
        let mut command = berth_within(self.cap);
        let variables = ["BERTH_SERVER", "BERTH_TOKEN", "BERTH_DATABASE_URL", "BERTH_NATS_URL"];
        command.args(arguments.split(' ')).envs(variables.map(|name| (name, self.variable(name))));
        command.envs(
            self.settings.iter().filter(|(name, _)| name == "BERTH_ALLOW_PLAIN_HTTP").cloned(),
        );
        command
    }

    pub fn run(&self, arguments: &str) -> CommandOutput {
        run(&mut self.command(arguments), "")
    }

    /// `route` is a method and a path.
    #[track_caller]
    pub fn request(&self, route: &str, headers: &[(&str, &str)], body: &str) -> Reply {
        let (method, path) = route.split_once(' ').unwrap();
        http::try_request(method, &(self.variable("BERTH_SERVER") + path), headers, body).unwrap()
    }

    #[track_caller]
    pub fn request_as(&self, token: &str, route: &str, body: &str) -> Reply {
        self.request(
            route,
            &[("authorization", &format!("Bearer {token}")), ("content-type", "application/json")],
            body,
        )
    }

    pub fn admin(&self) -> String {
        self.variable("BERTH_TOKEN")
    }

    /// `arguments` are those of `berth token create`.
    #[track_caller]
    pub fn token(&self, arguments: &str) -> String {
        self.run(&format!("token create {arguments}")).ok().stdout.trim().to_owned()
    }

    pub fn run_as(&self, token: &str, arguments: &str, objects: &[Value]) -> CommandOutput {
        run(self.command(arguments).env("BERTH_TOKEN", token), lines(objects))
    }

    pub fn log(&self, name: &str) -> String {
        std::fs::read_to_string(self.dir().join(format!("log/{name}.log"))).unwrap()
    }

    pub fn apply_text(&self, text: &str) -> CommandOutput {
        run(&mut self.command("apply -f -"), text)
    }

    pub fn try_apply(&self, objects: &[Value]) -> CommandOutput {
        self.apply_text(&lines(objects))
    }

    #[track_caller]
    pub fn apply(&self, objects: &[Value]) -> CommandOutput {
        self.try_apply(objects).ok()
    }

    #[track_caller]
    pub fn get(&self, what: &str) -> Vec<Value> {
        self.run(&format!("get {what} -A -o json")).items()
    }

    #[track_caller]
    pub fn pods(&self) -> Pods {
        Pods(self.get("pods"))
    }

    #[track_caller]
    pub fn status(&self) -> Value {
        self.run("status -o json").json()
    }

    /// Waits until `is_done` accepts the pods, and returns them.
    #[track_caller]
    pub fn until(&self, what: &str, is_done: impl Fn(&Pods) -> bool) -> Pods {
        eventually(what, || {
            let output = self.run("get pods -A -o json");
            (output.code == Some(0)).then(|| Pods(output.items())).filter(&is_done)
        })
    }

    /// Waits until each pod is placed or has a reason to wait, and returns the pods.
    #[track_caller]
    pub fn settled(&self) -> Pods {
        self.until("every pod is decided", |pods| {
            pods.0.iter().all(|pod| pod["status"]["conditions"][0]["reason"] != "Queued")
        })
    }

    /// Like [`Self::settled`], but cheap with thousands of pods.
    #[track_caller]
    pub fn until_decided(&self) {
        let undecided = "SELECT count(*) FROM pods WHERE outcome IS NULL
                         AND uid NOT IN (SELECT pod FROM claims) AND lane NOT IN (SELECT lane FROM waits)";
        eventually_every(Duration::from_millis(400), "every pod is decided", || {
            (self.count(undecided) == 0).then_some(())
        });
    }

    #[track_caller]
    pub fn until_running(&self, names: &[&str]) -> Pods {
        self.until(&format!("just {names:?} run"), |pods| pods.running() == names)
    }

    #[track_caller]
    pub fn assert_audit_is_clean(&self) {
        self.run("audit").ok();
    }

    /// The names of the supervised processes.
    pub fn processes(&self) -> Vec<String> {
        let files = self
            .dir()
            .join("run")
            .read_dir()
            .unwrap()
            .map(|file| file.unwrap().file_name().into_string().unwrap());
        let mut names: Vec<String> =
            files.filter_map(|file| Some(file.strip_suffix(".pid")?.to_owned())).collect();
        names.sort();
        names
    }

    pub fn pid(&self, name: &str) -> u32 {
        let file = if name == "supervisor" {
            "supervisor.identity".to_owned()
        } else {
            format!("{name}.pid")
        };
        std::fs::read_to_string(self.dir().join("run").join(file))
            .unwrap()
            .split_whitespace()
            .next()
            .unwrap()
            .parse()
            .unwrap()
    }

    /// Returns the pid that was signalled.
    pub fn signal(&self, name: &str, signal: Signal) -> u32 {
        let pid = eventually(&format!("{name} runs"), || {
            Some(self.pid(name)).filter(|pid| is_alive(*pid))
        });
        send(pid, signal);
        pid
    }

    fn connect(&self) -> PgConnection {
        connect(&self.runtime, &self.variable("BERTH_DATABASE_URL"))
    }

    pub fn sql(&self, statements: &str) {
        self.open_transaction(&format!("{statements}; COMMIT"));
    }

    /// Runs `statements` in a transaction that stays open until the connection is dropped.
    pub fn open_transaction(&self, statements: &str) -> PgConnection {
        let mut connection = self.connect();
        self.runtime
            .block_on(
                sqlx::raw_sql(AssertSqlSafe(format!("BEGIN; {statements}")))
                    .execute(&mut connection),
            )
            .unwrap();
        connection
    }

    pub fn count(&self, query: &str) -> i64 {
        self.value(query)
    }

    pub fn value<T>(&self, query: &str) -> T
    where
        T: for<'r> sqlx::Decode<'r, sqlx::Postgres> + sqlx::Type<sqlx::Postgres> + Send + Unpin,
    {
        let mut connection = self.connect();
        self.runtime
            .block_on(sqlx::query_scalar(AssertSqlSafe(query)).fetch_one(&mut connection))
            .unwrap()
    }

    /// Starts a further service, outside the supervisor.
    pub fn spawn(&self, arguments: &str, instance: &str) -> Spawned {
        Spawned(
            self.command(arguments)
                .env("BERTH_INSTANCE", instance)
                .stderr(Stdio::null())
                .spawn()
                .unwrap(),
        )
    }

    pub fn ledger(&self) -> Ledger {
        self.runtime
            .block_on(Ledger::connect(&self.variable("BERTH_DATABASE_URL").as_str().into(), "test"))
            .unwrap()
    }

    /// Makes the test the leader, in place of queue-binding.
    pub fn acquire_leadership(&self, ledger: &Ledger) -> Epoch {
        eventually("the test leads", || {
            self.sql("UPDATE leadership SET holder = 'test'");
            let take = ledger.acquire_leadership(
                LeaderRole::QueueBinding,
                "test",
                Duration::from_secs(600),
                true,
            );
            self.runtime.block_on(take).ok()?
        })
    }

    pub fn call<C: Call>(&self, request: C) -> Result<C::Reply, CallError> {
        self.runtime.block_on(async {
            let bus = Bus::connect(
                &self.variable("BERTH_NATS_URL").as_str().into(),
                &Default::default(),
                "test",
            )
            .await
            .unwrap();
            bus.call(&request, Duration::from_secs(30)).await
        })
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        self.down();
        if !std::thread::panicking() {
            return;
        }
        for log in self.dir().join("log").read_dir().into_iter().flatten().flatten() {
            let text = std::fs::read_to_string(log.path()).unwrap_or_default();
            let tail: Vec<&str> = text.lines().rev().take(12).collect();
            eprintln!(
                "--- {}\n{}",
                log.path().display(),
                tail.into_iter().rev().collect::<Vec<_>>().join("\n")
            );
        }
    }
}

fn connect(runtime: &tokio::runtime::Runtime, url: &str) -> PgConnection {
    eventually("Postgres takes connections", || runtime.block_on(PgConnection::connect(url)).ok())
}

/// The first column of the last row that `statements` give, once Postgres takes a connection.
pub fn last_text(runtime: &tokio::runtime::Runtime, url: &str, statements: &str) -> String {
    let mut connection = connect(runtime, url);
    let rows =
        runtime.block_on(sqlx::raw_sql(AssertSqlSafe(statements)).fetch_all(&mut connection));
    sqlx::Row::get(rows.unwrap().last().unwrap(), 0)
}

/// A child process that is killed on drop.
pub struct Spawned(pub Child);

impl Drop for Spawned {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

pub fn send(pid: u32, signal: Signal) {
    kill_process(Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
}

pub fn is_alive(pid: u32) -> bool {
    std::fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}
