//! The agent's folder, which the next release takes over with its pods running, and what the ledger
//! stores of the agent's reports.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::assert_pinned;
use super::redact::redact;
use crate::support::agent::{Agent, SharedDir, until_file};
use crate::support::cluster::Cluster;
use crate::support::{eventually, tools};

/// JSON pointers, in any of the agent's files, to values that depend on the machine or the run.
const VARYING: [&str; 21] = [
    "/order/pod/spec/containers/0/workingDir",
    "/order/submitter/uid",
    "/account",
    "/containers/0/bounds/memory_bytes",
    "/containers/0/fence/denied",
    "/containers/0/fence/probe",
    "/containers/0/variables/BERTH_FAKE_GPU_DIR",
    "/containers/0/variables/LOGNAME",
    "/containers/0/variables/MASTER_PORT",
    "/containers/0/variables/PATH",
    "/containers/0/variables/PET_MASTER_PORT",
    "/containers/0/variables/USER",
    "/containers/0/working_dir",
    "/docker_socket",
    "/temp_dir",
    "/rendezvous_port",
    "/roots",
    "/scratch",
    "/supervisor",
    "/peaks",
    "/status/usage",
];

/// Keeps the keys and the types.
fn hide_values(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            for field in fields.values_mut() {
                hide_values(field);
            }
        }
        Value::Array(items) => {
            for item in items {
                hide_values(item);
            }
        }
        Value::String(_) => *value = "<string>".into(),
        Value::Number(_) => *value = "<number>".into(),
        Value::Null | Value::Bool(_) => {}
    }
}

/// A line of JSON is laid out with sorted keys. Any other line, such as a checksum, stays as it is.
fn readable(line: &str) -> String {
    let mut value = match serde_json::from_str(line) {
        Ok(Value::Number(_)) => return "<number>".to_owned(),
        Ok(value) => value,
        Err(_) => return line.to_owned(),
    };
    for pointer in VARYING {
        if let Some(varying) = value.pointer_mut(pointer) {
            hide_values(varying);
        }
    }
    value.sort_all_objects();
    format!("{value:#}")
}

/// Sorted, which puts older pods first, since a UID begins with its time.
fn files_under(dir: &Path) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for entry in dir.read_dir().unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            files.extend(files_under(&path));
        } else {
            files.push(path);
        }
    }
    files.sort();
    files
}

fn dump_folder(dir: &Path) -> String {
    let mut lines = Vec::new();
    for file in files_under(dir) {
        let is_private = file.metadata().unwrap().permissions().mode() & 0o077 == 0;
        let name = file.strip_prefix(dir).unwrap().display();
        lines.push(format!("=== {name}{}", if is_private { " (private)" } else { "" }));
        lines.extend(std::fs::read_to_string(&file).unwrap().lines().map(readable));
    }
    redact(&lines.join("\n"))
}

fn dump_rows(cluster: &Cluster) -> String {
    let info: Value =
        serde_json::from_str(&cluster.value::<String>("SELECT facts FROM agents")).unwrap();
    let mut keys = Vec::from_iter(info.as_object().unwrap().keys().map(String::as_str));
    keys.sort_unstable();
    let device: String = cluster.value("SELECT facts FROM agent_devices ORDER BY id LIMIT 1");
    let status: String = cluster.value("SELECT status FROM claims LIMIT 1");
    redact(&format!(
        "keys of agents.facts: {}\nagent_devices.facts: {device}\nclaims.status: {status}",
        keys.join(", ")
    ))
}

#[test]
fn the_folder_and_the_rows_of_an_agent_with_a_running_and_a_finished_pod() {
    if !tools::is_root("run pods under other accounts") {
        return;
    }
    let cluster = Cluster::start();
    let shared = SharedDir::new();
    let mut agent = Agent::joined(&cluster, "n1", "--fake-gpus 2xT4");
    let scripts = [
        ("running", "echo started; sleep 600".to_owned()),
        ("finished", format!("echo started; {}; exit 3", until_file("go"))),
    ];
    // One at a time, so that each pod gets the same card in every run.
    for (name, script) in scripts {
        cluster.apply(&[shared.pod(name, "gpu: 1", &script)]);
        cluster.until("the pod has started", |pods| {
            pods.get(name)["status"]["containerStatuses"][0]["state"]["running"].is_object()
        });
        eventually("its output has arrived", || {
            cluster.run(&format!("logs {name}")).stdout.find("started")
        });
    }
    eventually("both have been measured", || {
        (files_under(&agent.state()).iter().filter(|file| file.ends_with("usage")).count() == 2)
            .then_some(())
    });
    let rows = dump_rows(&cluster);

    // A live agent would remove the finished pod's folder as soon as the ledger knew of its end.
    agent.kill();
    shared.write("go", "");
    eventually("one pod has ended", || (agent.supervisors().len() == 1).then_some(()));
    assert_pinned("agent_folder", &dump_folder(&agent.state()));
    assert_pinned("agent_rows", &rows);
}
