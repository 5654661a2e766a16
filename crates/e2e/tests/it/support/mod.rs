//! Runs the binary, and reads what it prints.

pub mod accounts;
pub mod agent;
pub mod browser;
pub mod capped;
pub mod cluster;
pub mod collector;
pub mod dra;
pub mod faults;
pub mod gpus;
pub mod http;
pub mod kube;
pub mod network;
pub mod objects;
pub mod plugins;
pub mod provider;
pub mod reader;
pub mod recount;
#[path = "../../otlp-relay/relay.rs"]
mod relay;
pub mod slurm;
pub mod terminal;
pub mod tools;
pub mod trace;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use serde_json::Value;

/// Generous, since only a failing test waits this long.
const WAIT_TIMEOUT: Duration = Duration::from_secs(90);
const POLL_PAUSE_MAX: Duration = Duration::from_millis(250);

#[derive(Debug)]
pub struct CommandOutput {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl CommandOutput {
    #[track_caller]
    pub fn ok(self) -> Self {
        assert_eq!(self.code, Some(0), "{self:#?}");
        self
    }

    /// Asserts exit code 1, with each of `words` in the message.
    #[track_caller]
    pub fn refused(self, words: &[&str]) {
        assert_eq!(self.code, Some(1), "{self:#?}");
        assert_mentions(&self.stderr, words);
    }

    #[track_caller]
    pub fn json(self) -> Value {
        serde_json::from_str(&self.ok().stdout).unwrap()
    }

    #[track_caller]
    pub fn items(self) -> Vec<Value> {
        serde_json::from_value(self.json()["items"].take()).unwrap()
    }
}

#[track_caller]
pub fn assert_mentions(text: &str, words: &[&str]) {
    for word in words {
        assert!(text.contains(word), "{word:?} is not in:\n{text}");
    }
}

/// The binary under test: `BERTH_TEST_BINARY` if that is set, else `berth` of this build's profile.
pub fn berth_binary() -> &'static Path {
    static BINARY: LazyLock<PathBuf> = LazyLock::new(|| {
        let path = std::env::var_os("BERTH_TEST_BINARY")
            .map_or_else(|| profile_dir().join("berth"), PathBuf::from);
        assert!(
            path.is_file(),
            "{} does not exist: run `cargo build -p berth-cli` in the tests' profile, or set BERTH_TEST_BINARY",
            path.display()
        );
        std::path::absolute(path).unwrap()
    });
    &BINARY
}

/// Such as `target/debug`. Cargo puts tests and benchmarks in its subfolder `deps`.
fn profile_dir() -> PathBuf {
    std::env::current_exe().unwrap().ancestors().nth(2).unwrap().to_owned()
}

pub fn berth() -> Command {
    berth_within(None)
}

/// Limits on one process, which ends if it exceeds either.
#[derive(Clone, Copy)]
pub struct Cap {
    pub gib: u64,
    pub cpu_seconds: u32,
}

/// The binary, without the settings or the saved login of whoever runs the tests.
pub fn berth_within(cap: Option<Cap>) -> Command {
    let mut command = match cap {
        None => Command::new(berth_binary()),
        Some(Cap { gib, cpu_seconds }) => {
            let mut prlimit = Command::new("prlimit");
            prlimit.args([format!("--data={}", gib << 30), format!("--cpu={cpu_seconds}")]);
            prlimit.arg(berth_binary());
            prlimit
        }
    };
    without_settings(&mut command).env("XDG_CONFIG_HOME", "/dev/null").env("NO_PROXY", "*");
    command
}

/// Keeps the test's `BERTH_*` and `OTEL_*` variables, such as `BERTH_TEST_BINARY`, from `command`.
pub fn without_settings(command: &mut Command) -> &mut Command {
    for (name, _) in std::env::vars() {
        if name.starts_with("BERTH_") || name.starts_with("OTEL_") {
            command.env_remove(name);
        }
    }
    command
}

/// `command`, started under another program, such as `nsenter`.
pub fn wrapped(words: &[&str], command: &Command) -> Command {
    let mut wrapped = Command::new(words[0]);
    wrapped.args(&words[1..]).arg(command.get_program()).args(command.get_args());
    for (name, value) in command.get_envs() {
        match value {
            Some(value) => wrapped.env(name, value),
            None => wrapped.env_remove(name),
        };
    }
    wrapped
}

pub fn run(command: &mut Command, stdin: impl AsRef<[u8]>) -> CommandOutput {
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut pipe = child.stdin.take().unwrap();
    let bytes = stdin.as_ref();
    let output = std::thread::scope(|scope| {
        // A command that refuses its input may not read all of it.
        scope.spawn(move || pipe.write_all(bytes).ok());
        child.wait_with_output().unwrap()
    });
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    CommandOutput {
        code: output.status.code(),
        stdout: text(&output.stdout),
        stderr: text(&output.stderr),
    }
}

pub fn simulate_within(cap: Cap, flags: &[&str], input: &str) -> CommandOutput {
    run(berth_within(Some(cap)).args(["simulate", "-f", "-"]).args(flags), input)
}

pub fn try_simulate(input: impl AsRef<[u8]>, flags: &[&str]) -> CommandOutput {
    run(berth().args(["simulate", "-f", "-", "-o", "json"]).args(flags), input)
}

#[track_caller]
pub fn simulate(objects: &[Value]) -> Pods {
    Pods(try_simulate(objects::lines(objects), &[]).items())
}

#[track_caller]
pub fn simulate_until(time: &str, objects: &[Value]) -> Pods {
    Pods(try_simulate(objects::lines(objects), &["--until", time]).items())
}

#[track_caller]
pub fn eventually<T>(what: &str, poll: impl FnMut() -> Option<T>) -> T {
    eventually_every(Duration::from_millis(15), what, poll)
}

#[track_caller]
pub fn eventually_every<T>(pause: Duration, what: &str, poll: impl FnMut() -> Option<T>) -> T {
    let Some(found) = poll_every(pause, poll) else { panic!("gave up waiting until {what}") };
    found
}

/// `None` once the wait has timed out.
pub fn poll_every<T>(pause: Duration, mut poll: impl FnMut() -> Option<T>) -> Option<T> {
    let started = Instant::now();
    loop {
        let polled_at = Instant::now();
        let found = poll();
        if found.is_some() || started.elapsed() > WAIT_TIMEOUT {
            return found;
        }
        // A poll that starts a program would otherwise take the CPU from what it waits for.
        std::thread::sleep(pause.max((2 * polled_at.elapsed()).min(POLL_PAUSE_MAX)));
    }
}

#[derive(Debug, PartialEq)]
pub struct Pods(pub Vec<Value>);

impl Pods {
    #[track_caller]
    pub fn get(&self, name: &str) -> &Value {
        self.0
            .iter()
            .find(|pod| pod["metadata"]["name"] == name)
            .unwrap_or_else(|| panic!("there is no pod {name}"))
    }

    /// The names of the pods in `phase`, sorted.
    pub fn in_phase(&self, phase: &str) -> Vec<&str> {
        let in_phase = self.0.iter().filter(|pod| pod["status"]["phase"] == phase);
        let mut names: Vec<&str> =
            in_phase.map(|pod| pod["metadata"]["name"].as_str().unwrap()).collect();
        names.sort_unstable();
        names
    }

    pub fn running(&self) -> Vec<&str> {
        self.in_phase("Running")
    }

    /// How many pods named `PREFIX-…` run.
    pub fn running_of(&self, prefix: &str) -> usize {
        self.running().iter().filter(|name| name.starts_with(&format!("{prefix}-"))).count()
    }

    /// Each pod as often as it was evicted, sorted.
    pub fn evicted(&self) -> Vec<&str> {
        let each = self.0.iter().flat_map(|pod| {
            let times = pod["metadata"]["annotations"]["berth.dev/preemptions"].as_str();
            let name = pod["metadata"]["name"].as_str().unwrap();
            std::iter::repeat_n(name, times.map_or(0, |times| times.parse().unwrap()))
        });
        let mut names: Vec<&str> = each.collect();
        names.sort_unstable();
        names
    }

    #[track_caller]
    pub fn node(&self, name: &str) -> Option<&str> {
        self.get(name)["spec"]["nodeName"].as_str()
    }

    #[track_caller]
    pub fn annotation(&self, name: &str, key: &str) -> Option<&str> {
        self.get(name)["metadata"]["annotations"][key].as_str()
    }

    #[track_caller]
    pub fn placed_at(&self, name: &str) -> Option<&str> {
        self.annotation(name, "berth.dev/placed-at")
    }

    #[track_caller]
    pub fn devices(&self, name: &str) -> Vec<Value> {
        serde_json::from_str(self.annotation(name, "berth.dev/devices").unwrap_or("[]")).unwrap()
    }

    #[track_caller]
    pub fn assert_waits(&self, name: &str, words: &[&str]) {
        let pod = self.get(name);
        let status = &self.get(name)["status"];
        assert_eq!(
            (&status["phase"], &status["conditions"][0]["status"]),
            (&"Pending".into(), &"False".into()),
            "{pod:#}"
        );
        assert!(self.node(name).is_none() && self.devices(name).is_empty(), "{pod:#}");
        assert_mentions(status["conditions"][0]["message"].as_str().unwrap(), words);
    }
}
