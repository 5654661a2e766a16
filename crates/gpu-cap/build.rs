//! Compiles this crate a second time, as the shared library that `LIBRARY` embeds. Cargo cannot
//! make one crate's shared library an input of another.

use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=src");
    let variable = |name: &str| std::env::var(name).expect("Cargo sets it for build scripts");
    let mut rustc = Command::new(variable("RUSTC"));
    rustc.args(["src/lib.rs", "--edition=2024", "--crate-type=cdylib", "--cfg=preload"]);
    rustc.args(["--crate-name=berth_gpu_cap", "--target", &variable("TARGET")]);
    rustc.args(["--out-dir", &variable("OUT_DIR")]);
    rustc.args(["-Copt-level=2", "-Cpanic=abort", "-Clto", "-Cstrip=symbols"]);
    // The library takes the C library that its process has. Linking to this machine's would tie
    // each symbol to a version that old images lack.
    rustc.arg("-Clink-arg=-nostdlib");
    // A hook's address must be this library's own, whatever else exports the name.
    rustc.arg("-Clink-arg=-Wl,-Bsymbolic");
    if let Ok(linker) = std::env::var("RUSTC_LINKER") {
        rustc.arg(format!("-Clinker={linker}"));
    }
    assert!(rustc.status().expect("running rustc").success(), "the library does not compile");
}
