//! What keeps one person's work from another's, with no setting changed.

mod accounts;
mod bounds;
mod containers;
mod fence;
mod installs;
mod joining;
mod sign_in;
mod tenancy;

use crate::support::agent::Agent;
use crate::support::cluster::Cluster;

/// Prints, for each fake card, whether it is `fenced` or `open`. A card with no driver behind it
/// gives another error.
pub const TRY_CARDS: &str = r#"for card in "$BERTH_FAKE_GPU_DIR"/*; do
    if cat "$card" 2>&1 | grep -q 'not permitted'; then echo fenced; else echo open; fi
done | xargs"#;

/// What [`TRY_CARDS`] prints for a pod with the cards of these `ids`, on a node of four.
fn only_open(ids: &[&str]) -> String {
    let states =
        (0..4).map(
            |number| if ids.contains(&&*format!("fake-gpu-{number}")) { "open" } else { "fenced" },
        );
    states.collect::<Vec<_>>().join(" ")
}

/// An agent that finds in /sys/fs/cgroup only what the script `mount` puts there.
fn agent_with_cgroups(cluster: &Cluster, mount: &str, flags: &str) -> Agent {
    agent_in_cgroups(Agent::new(cluster, "n1", flags), mount)
}

/// Starts the agent, as [`agent_with_cgroups`] does.
pub fn agent_in_cgroups(mut agent: Agent, mount: &str) -> Agent {
    // The agent must not take systemd for the owner of these cgroups.
    let script = format!(
        r#"[ ! -d /run/systemd ] || mount -t tmpfs none /run/systemd
           mount -t tmpfs none /sys/fs/cgroup && {mount} && exec "$@""#
    );
    agent.wrap(&["unshare", "--mount", "sh", "-c", &script, "sh"]);
    agent.start();
    agent
}
