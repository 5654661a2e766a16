//! Programs that some tests need, and the project's own files.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

pub fn project_file(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(path)
}

/// Fails under CI. Elsewhere it says so, past the test runner's capture of output.
pub fn cannot_run(why: &str) {
    let test = std::thread::current().name().unwrap_or_default().to_owned();
    assert!(std::env::var_os("CI").is_none(), "{test} cannot run: {why}");
    let notice = format!("\n!!! SKIPPED {test}: {why}\n\n");
    std::io::stderr().write_all(notice.as_bytes()).unwrap();
}

/// If not, the test cannot run, since it must do `deed`.
pub fn is_root(deed: &str) -> bool {
    let is_root = rustix::process::geteuid().is_root();
    if !is_root {
        cannot_run(&format!("only root may {deed}"));
    }
    is_root
}

/// On the PATH, or where `scripts/setup-tests` puts it.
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

/// Below the ports that Linux hands out by itself, so that it stays free for a moment.
pub fn free_port() -> u16 {
    let mut ports = std::iter::repeat_with(|| rand::random_range(10_000..32_000));
    ports.find(|port| std::net::TcpListener::bind(("127.0.0.1", *port)).is_ok()).unwrap()
}

/// Builds the images of `scripts/stand-ins`, and gives the variables that select them.
pub fn stand_ins() -> Option<&'static str> {
    static BUILT: OnceLock<String> = OnceLock::new();
    let build = || {
        let built = Path::new(env!("CARGO_BIN_EXE_berth")).parent().unwrap();
        super::run(Command::new(project_file("scripts/stand-ins")).arg(built), "").ok().stdout
    };
    can_build_stand_ins().then(|| BUILT.get_or_init(build).as_str())
}

fn can_build_stand_ins() -> bool {
    if !["docker", "debootstrap", "jaeger-all-in-one"].into_iter().all(|name| find(name).is_some())
    {
        return false;
    }
    let relay = Path::new(env!("CARGO_BIN_EXE_berth")).with_file_name("examples/otlp-relay");
    let needs = [
        (rustix::process::geteuid().is_root(), "debootstrap needs root"),
        (
            super::run(Command::new("docker").arg("info"), "").code == Some(0),
            "Docker's daemon is not running",
        ),
        (relay.exists(), "the relay is not built; run scripts/test"),
    ];
    needs.into_iter().find(|(is_met, _)| !is_met).map(|(_, why)| cannot_run(why)).is_none()
}
