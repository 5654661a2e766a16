//! Machines with cards, made of the stand-ins in `crates/e2e/gpu`.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};

use super::agent::{Agent, SharedDir};
use super::cluster::Cluster;
use super::{run, tools};

/// A folder with the stand-ins for the CUDA driver and NVML, which NVML also reads its state from.
pub fn driver() -> Option<SharedDir> {
    tools::find("cc")?;
    let shared = SharedDir::new();
    let script = tools::project_file("crates/e2e/gpu/build-stand-ins");
    run(Command::new(script).arg(shared.path("")), "").ok();
    Some(shared)
}

/// [`driver`], with NVIDIA's `cuda-bindings` beside it.
pub fn driver_with_bindings() -> Option<SharedDir> {
    let bindings = tools::project_file("target/tools/cuda-bindings/cuda");
    if !bindings.exists() {
        tools::cannot_run("cuda-bindings is not installed; see scripts/setup-tests");
        return None;
    }
    let shared = driver()?;
    run(Command::new("cp").arg("-r").arg(bindings).arg(shared.path("")), "").ok();
    Some(shared)
}

/// A script that runs these functions of `cap_probe.py`.
pub fn probe(shared: &SharedDir, functions: &str) -> String {
    let dir = shared.path("");
    // cuda-bindings needs a temporary folder, which a bare image lacks.
    format!(
        "TMPDIR=/dev/shm LD_LIBRARY_PATH={0} /usr/bin/python3 -u {0}cap_probe.py {functions}",
        dir.display()
    )
}

/// An agent that is not started yet, whose NVML is the stand-in. Its machine's /dev and /sys are
/// those in the folder `host`.
pub fn nvml_agent(cluster: &Cluster, name: &str, shared: &SharedDir, flags: &str) -> Agent {
    let mut agent = Agent::new(cluster, name, flags);
    agent.command().env("BERTH_NVML_LIBRARY", shared.path("libnvidia-ml.so.1"));
    agent.command().env("NVML_STATE", shared.path("")).env("BERTH_HOST_ROOT", shared.path("host"));
    agent
}

/// A node with eight whole cards, and one that is split.
pub fn with_nvml(settings: &[(&str, &str)], flags: &str) -> Option<(Agent, Cluster, SharedDir)> {
    let shared = driver()?;
    shared.write("mig", "");
    let cluster = Cluster::start_with(1, settings);
    let mut agent = nvml_agent(&cluster, "n1", &shared, flags);
    agent.start();
    Some((agent, cluster, shared))
}

/// Writes a file, and makes its folders.
pub fn put(path: &Path, text: &str) {
    std::fs::create_dir_all(path.parent().unwrap()).unwrap();
    std::fs::write(path, text).unwrap();
}

/// Makes a character device that anyone may open, which takes root.
pub fn make_device(path: &Path, (major, minor): (u32, u32)) {
    std::fs::create_dir_all(path.parent().unwrap()).unwrap();
    mknodat(CWD, path, FileType::CharacterDevice, Mode::empty(), makedev(major, minor)).unwrap();
    std::fs::set_permissions(path, PermissionsExt::from_mode(0o666)).unwrap();
}

/// Makes the stand-in's device files in `dir`, with a number that no driver has. Card N has the
/// minor 8 - N.
pub fn make_nvidia_devices(shared: &SharedDir, dir: &Path) {
    shared.write("minors", "");
    for minor in 0..9 {
        make_device(&dir.join(format!("nvidia{minor}")), (121, minor));
    }
    make_device(&dir.join("nvidiactl"), (121, 255));
    make_device(&dir.join("nvidia-uvm"), (121, 256));
}

/// Makes a root folder for an image whose programs are this machine's, once /usr is mounted in it.
pub fn make_root_without_usr(root: &Path) {
    std::fs::create_dir_all(root.join("usr")).unwrap();
    for name in ["bin", "lib", "lib64"] {
        std::os::unix::fs::symlink(format!("usr/{name}"), root.join(name)).unwrap();
    }
}
