//! The cap on a share's memory, for plain processes and in Docker.

use std::process::Command;

use serde_json::json;

use super::with_machines_programs;
use crate::isolation::agent_in_cgroups;
use crate::node::containers::{IMAGE, has_image};
use crate::support::agent::{Agent, SharedDir};
use crate::support::cluster::Cluster;
use crate::support::gpus::{
    driver, driver_with_bindings, make_root_without_usr, nvml_agent, probe,
};
use crate::support::objects::*;
use crate::support::{assert_mentions, eventually, run, tools};

const FAKE_CARDS: &str = "--fake-gpus 2xA100:4096";
const COUNT_LIBRARIES: &str = "grep -c berth-gpu-cap /proc/self/maps; true";

#[test]
fn a_process_is_refused_memory_past_its_share_by_every_call_and_lookup() {
    let Some(shared) = driver_with_bindings() else { return };
    let cluster = Cluster::start();
    let _agent = Agent::joined(&cluster, "n1", FAKE_CARDS);
    let output = cluster.run_script("--gpus 0.25", &probe(&shared, "every_check")).ok();
    assert_eq!((&*output.stdout, output.stderr.contains("ld.so")), ("the cap holds\n", false));
}

#[test]
fn a_docker_container_is_capped_whatever_its_user_and_variables() {
    let Some(shared) = driver_with_bindings().filter(|_| has_image()) else { return };
    let root = shared.path("root");
    make_root_without_usr(&root);
    let import = format!("tar -C {} -c . | docker import - berth-test-no-usr", root.display());
    run(Command::new("sh").args(["-c", &import]), "").ok();
    let cluster = Cluster::start();
    let _agent = Agent::joined(
        &cluster,
        "n1",
        &format!("{FAKE_CARDS} --allow-host-paths --container-network none"),
    );

    let mut pod =
        shared.pod("p", "milli: 250", &format!("LD_PRELOAD= {}", probe(&shared, "every_check")));
    pod["spec"]["containers"][0] = pod["spec"]["containers"][0].clone().with(json!({
        "image": "berth-test-no-usr",
        "imagePullPolicy": "Never",
        "securityContext": {"runAsUser": 1234, "readOnlyRootFilesystem": true},
    }));
    cluster.apply(&[with_machines_programs(pod, &shared.path(""))]);
    cluster.until("it has ended", |pods| {
        pods.get("p")["status"]["phase"].as_str().is_some_and(|phase| phase.ends_with("ed"))
    });
    let logs = cluster.run("logs p").ok();
    assert_eq!(logs.stdout, "the cap holds\n", "{logs:?}");

    // This image has libc alone.
    let loaded = |gpus: &str| {
        cluster.run_script(&format!("--image {IMAGE} --gpus {gpus}"), COUNT_LIBRARIES).ok().stdout
    };
    assert_ne!(loaded("0.5"), "0\n");
    assert_eq!(loaded("1"), "0\n");
    let limits = "/.berth-gpu-cap/limits";
    let written = cluster.run_script(
        &format!("--image {IMAGE} --gpus 0.5"),
        &format!("cat {limits} >/dev/null && echo >{limits}"),
    );
    assert_mentions(&written.stderr, &["Read-only"]);
}

#[test]
fn only_a_share_loads_the_library_and_its_files_go_with_the_pod() {
    let cluster = Cluster::start();
    let shared = SharedDir::new();
    let caps = shared.path("caps");
    let mut agent =
        Agent::joined(&cluster, "n1", &format!("{FAKE_CARDS} --gpu-cap-dir {}", caps.display()));
    let loaded = |flags: &str| cluster.run_script(flags, COUNT_LIBRARIES).ok().stdout != "0\n";
    assert_eq!(
        ["", "--gpus 1", "--gpus 2", "--gpus 0.5", "--gpu-memory 100"].map(loaded),
        [false, false, false, true, true]
    );
    let preloads =
        cluster.run_script("--gpus 0.5 --env LD_PRELOAD=libm.so.6", "echo $LD_PRELOAD").ok().stdout;
    assert!(preloads.ends_with("/libberth-gpu-cap.so:libm.so.6\n"), "{preloads}");
    assert_eq!(caps.read_dir().unwrap().count(), 0);

    agent.kill();
    agent.command().args(["--gpu-cap", "false"]);
    agent.start();
    assert!(!loaded("--gpus 0.5"));
}

#[test]
fn a_share_that_cannot_be_capped_does_not_run_and_a_damaged_cap_refuses_everything() {
    let Some(shared) = driver() else { return };
    let cluster = Cluster::start();
    let mut agent = Agent::joined(&cluster, "n1", FAKE_CARDS);
    let script = format!(": >${{LD_PRELOAD%/*}}/usage; echo 1 | {}", probe(&shared, "hold"));
    let output = cluster.run_script("--gpus 0.5", &script).ok();
    assert_eq!(output.stdout, "0\n");
    assert_mentions(&output.stderr, &["the GPU memory cap refuses all memory: its file of usage"]);

    agent.kill();
    agent.command().arg("--gpu-cap-dir").arg(shared.path("with space"));
    agent.start();
    let output = cluster.run_script("--gpus 0.5", "echo ran");
    assert_eq!((output.code, &*output.stdout), (Some(126), ""));
    assert_mentions(&output.stderr, &["cannot be capped", "has a space", "gpu_cap_dir"]);
}

#[test]
fn a_resize_changes_the_cap_of_a_running_process_even_under_the_next_agent() {
    let Some(shared) = driver() else { return };
    let cluster = Cluster::start();
    let mut agent = Agent::joined(&cluster, "n1", FAKE_CARDS);
    cluster.apply(&[shared.pod(
        "p",
        "milli: 250",
        &format!("{} >shares", probe(&shared, "follow")),
    )]);
    shared.lines("shares", 1);
    cluster.run("resize p --gpu-milli 500").ok();
    shared.lines("shares", 2);
    agent.kill();
    agent.start();
    cluster.run("resize p --gpu-milli 125").ok();
    assert_eq!(shared.lines("shares", 3), ["1024", "2048", "512"]);
}

#[test]
fn a_real_card_is_known_by_its_uuid_and_each_context_is_charged() {
    let Some(shared) = driver() else { return };
    shared.write("uuids", "");
    let cluster = Cluster::start();
    let mut agent = nvml_agent(&cluster, "n1", &shared, "");
    agent.start();
    let totals = |flags: &str, script: &str| cluster.run_script(flags, script).ok().stdout;
    let once = probe(&shared, "totals");
    assert_eq!(totals("--gpu-memory 2000", &once), "1488 2000\nerror 2\n");
    assert_eq!(
        totals("--gpu-memory 2000 --env CUDA_STAND_IN_REVERSED=1", &once),
        "error 2\n1488 2000\n"
    );
    assert_eq!(totals("--gpu-memory 400", &once), "200 400\nerror 2\n");
    // Each piece of 2.1 MiB takes two pages.
    assert_eq!(
        totals("--gpu-memory 400", &format!("echo 2202010 | {}", probe(&shared, "hold"))),
        "100\n"
    );
}

#[test]
fn a_driver_that_can_limit_a_cgroup_is_told_the_share_too() {
    let Some(shared) = driver().filter(|_| tools::is_root("mount cgroups")) else { return };
    let cluster = Cluster::start();
    shared.write("minors", "");
    let agent = nvml_agent(&cluster, "n1", &shared, "--host-root /");
    let _agent = agent_in_cgroups(agent, "mount -t cgroup2 none /sys/fs/cgroup");
    let cap_of = |pod: &str| {
        let top = cluster.run("top pods").ok().stdout;
        let line = top.lines().find(|line| line.contains(pod))?;
        line.split_whitespace().last().map(str::to_owned)
    };
    cluster.apply(&[shared.pod("refused", "mib: 30000", "sleep 600")]);
    assert_eq!(eventually("the first pod is measured", || cap_of("refused")), "library");
    cluster.run("delete pod refused").ok();
    eventually("the first pod is gone", || cap_of("refused").is_none().then_some(()));

    shared.write("limits", "");
    let script = "sed -n 's/^0:://p' /proc/self/cgroup >cgroup; sleep 600";
    cluster.apply(&[
        shared.pod("limited", "mib: 30000", script),
        shared.pod("whole", "gpu: 1", "sleep 600"),
    ]);
    let leaf = format!("/sys/fs/cgroup{}", shared.lines("cgroup", 1)[0]);
    let card = super::card(&cluster.pods(), "limited");
    shared.lines("limits", 1);
    cluster.run("resize limited --gpu-memory 20000").ok();
    let expected = [30_000_u64, 20_000].map(|mib| format!("{card} {leaf} 0 {}", mib << 20));
    assert_eq!(shared.lines("limits", 2), expected);
    eventually("top names the driver", || cap_of("limited").filter(|cap| cap == "driver"));
    assert_eq!(cap_of("whole").unwrap(), "-");
}

#[test]
fn a_program_that_is_built_with_address_sanitizer_runs_in_a_share() {
    let Some(compiler) = tools::find("cc") else { return };
    let shared = SharedDir::new();
    let flags = ["-fsanitize=address", "-x", "c", "-", "-o"];
    run(Command::new(compiler).args(flags).arg(shared.path("program")), "int main() { return 7; }")
        .ok();
    let cluster = Cluster::start();
    let _agent = Agent::joined(&cluster, "n1", FAKE_CARDS);
    let output = cluster.run_script("--gpus 0.5", shared.path("program").to_str().unwrap());
    assert_eq!(output.code, Some(7), "{output:?}");
}

#[test]
fn the_library_needs_nothing_that_an_old_or_a_small_image_lacks() {
    let Some(objdump) = tools::find("objdump") else { return };
    let shared = SharedDir::new();
    std::fs::write(shared.path("library"), berth_gpu_cap::LIBRARY).unwrap();
    let dump =
        run(Command::new(objdump).args(["-p", "-T"]).arg(shared.path("library")), "").ok().stdout;
    assert!(!dump.contains("NEEDED") && !dump.contains("GLIBC"), "{dump}");
    // Each of these is in libc itself in glibc 2.17. The weak symbols may be missing.
    let of_libc = "__register_atfork abort bcmp close dl_iterate_phdr fcntl free lseek madvise malloc memcmp \
                   memcpy memmove memset mmap open pthread_mutex_lock pthread_mutex_unlock pthread_self strlen write";
    let needed = dump.lines().filter(|line| line.contains("*UND*") && !line.contains(" w "));
    let needed: Vec<&str> = needed.filter_map(|line| line.split_whitespace().last()).collect();
    assert!(needed.contains(&"mmap"), "{dump}");
    for name in needed {
        assert!(of_libc.split_whitespace().any(|known| known == name), "{name} may be too new");
    }
}
