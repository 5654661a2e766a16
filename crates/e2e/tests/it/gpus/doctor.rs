//! `berth doctor`.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::process::Command;

use crate::support::agent::{Agent, SharedDir};
use crate::support::cluster::Cluster;
use crate::support::gpus::{driver, put};
use crate::support::{assert_mentions, berth, run, tools, wrapped};

fn doctor(shared: &SharedDir) -> Command {
    let mut command = berth();
    command.args(["doctor", "--env-file"]).arg(shared.path("agent"));
    command
        .env("BERTH_NVML_LIBRARY", shared.path("libnvidia-ml.so.1"))
        .env("NVML_STATE", shared.path(""));
    command
        .env("BERTH_HOST_ROOT", shared.path("host"))
        .env("BERTH_STATE_DIR", shared.path("state"));
    command
}

#[test]
fn a_sound_machine_passes_and_its_running_agent_is_not_disturbed() {
    let Some(shared) = driver() else { return };
    put(&shared.path("host/usr/lib64/libnvidia-ml.so.1"), "");
    let cluster = Cluster::start();
    let mut agent = Agent::joined(&cluster, "n1", "");
    let token = cluster.token("of-n1 --role node --node n1");
    let server = cluster.variable("BERTH_SERVER");
    shared.write("agent", &format!("\u{feff}# Joined\r\nBERTH_SERVER=\"{server}\"\r\nBERTH_TOKEN={token}\r\nBERTH_NODE_NAME=n1\r\n"));
    let report = run(&mut doctor(&shared), "").ok().stdout;
    let lines = [
        "driver 0.stand-in has 9 cards",
        "9 healthy nvidia.com/gpu",
        "shares are capped by",
        "takes the token for the node n1",
        "clock agrees",
    ];
    assert_mentions(&report, &lines);
    assert!(!report.contains(&token) && !shared.path("state").exists());
    cluster.run_script("", "true").ok();
    assert_eq!(agent.exit_code(), None);

    let other = run(doctor(&shared).args(["--node-name", "n2", "-o", "json"]), "");
    let findings: Vec<serde_json::Value> = serde_json::from_str(&other.stdout).unwrap();
    let failed = findings.iter().filter(|finding| finding["severity"] == "failure");
    assert_eq!(
        (other.code, Vec::from_iter(failed.map(|finding| &finding["check"]))),
        (Some(1), vec![&"gateway".into()])
    );
}

#[test]
fn each_fault_of_a_machine_comes_with_what_to_mend() {
    let Some(shared) = driver() else { return };
    let closed = format!("http://127.0.0.1:{}", tools::free_port());
    shared
        .write("agent", &format!("BERTH_SERVER={closed}\nBERTH_TOKEN=t\nBERTH_GPU_CAP_DIR=/a:b\n"));
    for file in ["ecc-2", "hot-3", "host/dev/nvidiactl"] {
        put(&shared.path(file), "");
    }
    let mut command = doctor(&shared);
    command.args(["--docker-socket", "/nonexistent"]).env("PATH", "/usr/bin");
    let mut limited =
        wrapped(&["unshare", "--user", "prlimit", "--nofile=1024", "--memlock=65536"], &command);
    let output = run(&mut limited, "");
    let lines = [
        "FAIL  driver      CUDA needs /dev/nvidia-uvm",
        "To mend: install nvidia-modprobe",
        "warn  clocks      GPU-3 is slowed",
        "FAIL  cards       GPU-2 has failed",
        "FAIL  cap         pods with shares would fail",
        "warn  containers  Docker does not answer",
        "may lock only 64 KiB",
        "may open only 1024 files",
        "cannot be reached",
    ];
    assert_mentions(&output.stdout, &lines);
    output.refused(&["4 checks failed"]);

    put(&shared.path("host/sys/bus/pci/devices/0000:01:00.0/vendor"), "0x10de\n");
    put(&shared.path("host/sys/bus/pci/devices/0000:01:00.0/class"), "0x030200\n");
    let slow_clock = TcpListener::bind("127.0.0.1:0").unwrap();
    let server = format!("http://{}", slow_clock.local_addr().unwrap());
    std::thread::spawn(move || {
        let (mut stream, _) = slow_clock.accept().unwrap();
        assert!(stream.read(&mut [0; 4096]).unwrap() > 0);
        stream.write_all(b"HTTP/1.1 204 X\r\ndate: Sat, 01 Jan 2000 00:00:00 GMT\r\n\r\n").unwrap();
    });
    let output =
        run(doctor(&shared).args(["--nvml-library", "/nonexistent", "--server", &server]), "");
    assert_mentions(
        &output.stdout,
        &[
            "FAIL  driver      NVML does not start",
            "install NVIDIA's driver",
            "s from the gateway's",
        ],
    );
}
