//! Text that the binary carries: the example, the CRDs, and shell completions.

use crate::output;

pub fn example() -> anyhow::Result<()> {
    output::emit(|out| out.write_all(include_bytes!("../../../../examples/lab.yaml")))
}

pub fn crds() -> anyhow::Result<()> {
    output::emit(|out| out.write_all(berth_kube::crds().as_bytes()))
}

pub fn completions(shell: clap_complete::Shell, mut command: clap::Command) -> anyhow::Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command, "berth", &mut script);
    output::emit(|out| out.write_all(&script))
}
