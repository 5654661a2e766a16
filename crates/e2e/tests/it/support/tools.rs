//! Programs that some tests need, and the project's own files.

use std::io::Write;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use super::berth_binary;

pub fn project_file(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(path)
}

/// Fails the test under CI. Elsewhere prints a notice that bypasses the test runner's capture.
pub fn cannot_run(why: &str) {
    let test = std::thread::current().name().unwrap_or_default().to_owned();
    assert!(std::env::var_os("CI").is_none(), "{test} cannot run: {why}");
    let notice = format!("\n!!! SKIPPED {test}: {why}\n\n");
    std::io::stderr().write_all(notice.as_bytes()).unwrap();
}

/// For a test that needs root for `action`. Reports that the test cannot run if this is not root.
pub fn is_root(action: &str) -> bool {
    let is_root = rustix::process::geteuid().is_root();
    if !is_root {
        cannot_run(&format!("only root may {action}"));
    }
    is_root
}

/// Finds a program on the PATH, or where `scripts/setup-tests` puts it.
pub fn find(name: &str) -> Option<PathBuf> {
    let places = [
        name.into(),
        project_file("target/tools/bin").join(name),
        Path::new("/usr/sbin").join(name),
    ];
    let found = places.into_iter().find_map(|place| which::which(place).ok());
    if found.is_none() {
        cannot_run(&format!("{name} is not installed; see scripts/setup-tests"));
    }
    found
}

/// The folder of a Python that has PyTorch, JupyterLab and pytest.
pub fn researchers_programs() -> Option<PathBuf> {
    let found = project_file("target/tools/lab/bin").canonicalize().ok();
    if found.is_none() {
        cannot_run("PyTorch and JupyterLab are not installed; see scripts/setup-tests");
    }
    found
}

pub fn install_python_package(programs: &Path, target: &Path) {
    let mut pip = Command::new(programs.join("python"));
    pip.args([
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
        "--target",
    ]);
    super::run(pip.arg(target).arg(project_file("python")), "").ok();
}

/// A port below those of training jobs and Linux's ephemeral ones. It is reserved as `berth up`
/// reserves its own, so that it stays free.
pub fn free_port() -> u16 {
    let mut ports = std::iter::repeat_with(|| rand::random_range(10_000..28_500));
    let reserve = |port: u16| {
        let name = SocketAddr::from_abstract_name(format!("berth-port-{port}")).unwrap();
        UnixListener::bind_addr(&name).map(std::mem::forget).is_ok()
    };
    ports
        .find(|port| reserve(*port) && std::net::TcpListener::bind(("127.0.0.1", *port)).is_ok())
        .unwrap()
}

/// Builds the images of `scripts/stand-ins`, and returns the variables that select them.
pub fn stand_ins() -> Option<&'static str> {
    static BUILT: OnceLock<String> = OnceLock::new();
    let build = || {
        let built = berth_binary().parent().unwrap();
        super::run(Command::new(project_file("scripts/stand-ins")).arg(built), "").ok().stdout
    };
    can_build_stand_ins().then(|| BUILT.get_or_init(build).as_str())
}

fn can_build_stand_ins() -> bool {
    if !["docker", "debootstrap", "jaeger-all-in-one"].into_iter().all(|name| find(name).is_some())
    {
        return false;
    }
    let relay = berth_binary().with_file_name("examples/otlp-relay");
    let needs = [
        (rustix::process::geteuid().is_root(), "debootstrap needs root"),
        (
            super::run(Command::new("docker").arg("info"), "").code == Some(0),
            "Docker's daemon is not running",
        ),
        (relay.exists(), "the relay is not built; run scripts/test"),
    ];
    for (is_met, why) in needs {
        if !is_met {
            cannot_run(why);
            return false;
        }
    }
    true
}
