//! Real agents, and pods for them to run.

use std::fs::{File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use berth_runtime::Process;
use rustix::process::Signal;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::cluster::{Cluster, Spawned};
use super::objects::{Edit, pod};
use super::{CommandOutput, eventually, run};

pub struct Agent {
    pub name: String,
    command: Command,
    process: Option<Spawned>,
    home: TempDir,
}

impl Agent {
    /// An agent that is not started yet. It has a new token, and sees none of the machine's GPUs.
    pub fn new(cluster: &Cluster, name: &str, flags: &str) -> Self {
        let home = TempDir::new().unwrap();
        let mut command = cluster.command(&format!("serve agent --node-name {name}"));
        command.args(flags.split_whitespace()).env(
            "BERTH_TOKEN",
            cluster.token(&format!("{name}-{} --role node --node {name}", rand::random::<u32>())),
        );
        command.envs([
            ("BERTH_NODE_CPU", "64"),
            ("BERTH_NVML_LIBRARY", "/nonexistent"),
            ("BERTH_MONITOR_LISTEN", "127.0.0.1:0"),
        ]);
        command
            .env("BERTH_STATE_DIR", home.path().join("state"))
            .env("BERTH_PLUGIN_DIR", home.path().join("plugins"));
        Self { name: name.to_owned(), command, process: None, home }
    }

    pub fn joined(cluster: &Cluster, name: &str, flags: &str) -> Self {
        let mut agent = Self::new(cluster, name, flags);
        agent.start();
        agent
    }

    pub fn command(&mut self) -> &mut Command {
        &mut self.command
    }

    pub fn wrap(&mut self, words: &[&str]) {
        self.command = super::wrapped(words, &self.command);
    }

    pub fn spawn(&mut self) {
        let log =
            File::options().create(true).append(true).open(self.home.path().join("log")).unwrap();
        self.process =
            Some(Spawned(self.command.stdin(Stdio::null()).stderr(log).spawn().unwrap()));
    }

    /// Returns once the agent has received its desired state.
    pub fn start(&mut self) {
        self.spawn();
        let file = self.state().join(berth_agent::JOINED_FILE);
        let pid = self.pid().to_string();
        eventually(&format!("{} has joined", self.name), || {
            assert!(self.exit_code().is_none(), "the agent has ended:\n{}", self.log());
            (std::fs::read_to_string(&file).ok()? == pid).then_some(())
        });
    }

    pub fn exit_code(&mut self) -> Option<i32> {
        self.process.as_mut()?.0.try_wait().unwrap()?.code()
    }

    pub fn pid(&self) -> u32 {
        self.process.as_ref().unwrap().0.id()
    }

    /// Ends the agent with SIGKILL.
    pub fn kill(&mut self) {
        self.process = None;
    }

    pub fn state(&self) -> PathBuf {
        self.home.path().join("state")
    }

    pub fn plugins(&self) -> PathBuf {
        self.home.path().join("plugins")
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(self.home.path().join("log")).unwrap_or_default()
    }

    pub fn supervisors(&self) -> Vec<Process> {
        supervisors_under(self.home.path())
    }
}

/// The pod supervisors whose folders are under `dir`.
pub fn supervisors_under(dir: &Path) -> Vec<Process> {
    let arguments = format!("\0{}\0{}/", berth_agent::SUPERVISE_COMMAND, dir.display());
    let matching = |entry: std::fs::DirEntry| {
        std::fs::read_to_string(entry.path().join("cmdline"))
            .ok()
            .filter(|words| words.contains(&arguments))?;
        Process::of(entry.file_name().to_str()?.parse().ok()?)
    };
    std::fs::read_dir("/proc").unwrap().flatten().filter_map(matching).collect()
}

impl Drop for Agent {
    fn drop(&mut self) {
        self.kill();
        for supervisor in self.supervisors() {
            let _ = supervisor.signal(Signal::TERM);
        }
        if std::thread::panicking() {
            eprintln!("--- agent {}\n{}", self.name, self.log());
        } else {
            eventually("its pods have stopped", || self.supervisors().is_empty().then_some(()));
        }
    }
}

/// A folder that pods can write in, whomever they run as.
pub struct SharedDir(TempDir);

impl SharedDir {
    pub fn new() -> Self {
        let dir = TempDir::new().unwrap();
        std::fs::set_permissions(dir.path(), Permissions::from_mode(0o777)).unwrap();
        Self(dir)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    /// Writes atomically, so that no reader sees part of the file.
    pub fn write(&self, name: &str, text: &str) {
        std::fs::write(self.path("draft"), text).unwrap();
        std::fs::rename(self.path("draft"), self.path(name)).unwrap();
    }

    /// Waits until the file has `count` lines.
    #[track_caller]
    pub fn lines(&self, name: &str, count: usize) -> Vec<String> {
        let lines = || {
            self.read(name)
                .split_inclusive('\n')
                .filter_map(|line| line.strip_suffix('\n'))
                .map(str::to_owned)
                .collect::<Vec<_>>()
        };
        eventually(&format!("{name} has {count} lines"), || {
            Some(lines()).filter(|lines| lines.len() >= count)
        })
    }

    /// A plain process that starts in this folder.
    pub fn container(&self, name: &str, limits: &str, script: &str) -> Value {
        let given = json!({"image": null, "command": ["sh", "-c", script.replace('$', "$$")], "workingDir": self.0.path()});
        super::objects::container(name, limits).with(given)
    }

    /// A pod that runs once, with a short grace period.
    pub fn pod(&self, name: &str, limits: &str, script: &str) -> Value {
        pod(name, "")
            .containers(&[self.container("main", limits, script)])
            .spec("restartPolicy: Never")
            .grace(1)
    }
}

/// A script that runs until a file appears.
pub fn until_file(name: &str) -> String {
    format!("until [ -e {name} ]; do sleep 0.05; done")
}

impl Cluster {
    /// `berth run FLAGS -- sh -c SCRIPT`.
    pub fn script(&self, flags: &str, script: &str) -> Command {
        let mut command = self.command("run");
        command.args(flags.split_whitespace()).args(["--", "sh", "-c", script]).current_dir("/");
        command
    }

    pub fn run_script(&self, flags: &str, script: &str) -> CommandOutput {
        run(&mut self.script(flags, script), "")
    }

    pub fn run_script_as(&self, token: &str, flags: &str, script: &str) -> CommandOutput {
        run(self.script(flags, script).env("BERTH_TOKEN", token), "")
    }

    /// Waits until the node's status shows this (capacity, allocatable) of a resource.
    #[track_caller]
    pub fn until_offered(&self, node: &str, resource: &str, (all, healthy): (u32, u32)) {
        eventually(&format!("{node} has {healthy} of {all} {resource}"), || {
            let status = &self.get(&format!("node {node}"))[0]["status"];
            (status["capacity"][resource] == *all.to_string()
                && status["allocatable"][resource] == *healthy.to_string())
            .then_some(())
        });
    }

    #[track_caller]
    pub fn until_phase(&self, pod: &str, phase: &str) -> Value {
        self.until(&format!("{pod} is {phase}"), |pods| pods.get(pod)["status"]["phase"] == phase)
            .get(pod)
            .clone()
    }
}
