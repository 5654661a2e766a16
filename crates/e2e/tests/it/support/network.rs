//! Network namespaces, on a bridge that the test makes.

use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};

use super::{run, tools};

pub const NODES: [usize; 3] = [0, 1, 2];

pub struct Network {
    name: String,
    /// The first three numbers of each address. The test's own ends in 9, and those of the nodes in 1 and up.
    pub prefix: String,
}

fn ip(arguments: &str) -> bool {
    run(Command::new("ip").args(arguments.split(' ')), "").code == Some(0)
}

impl Network {
    pub fn make() -> Option<Self> {
        tools::find("ip").and(tools::find("nsenter"))?;
        static MADE: AtomicU32 = AtomicU32::new(0);
        let number = std::process::id() + MADE.fetch_add(1, Ordering::Relaxed);
        // 198.18.0.0/15 is set aside for tests of networks.
        let network =
            Self { name: format!("bt{number}"), prefix: format!("198.18.{}", number % 256) };
        let Self { name, prefix } = &network;
        let bridge = [
            format!("link add {name} type bridge"),
            format!("address add {prefix}.9/24 dev {name}"),
            format!("link set {name} up"),
        ];
        let hosts = NODES.into_iter().flat_map(|n| {
            [
                format!("netns add {name}-{n}"),
                format!(
                    "link add {name}-{n} master {name} up type veth peer name eth0 netns {name}-{n}"
                ),
                format!("-n {name}-{n} address add {prefix}.{}/24 dev eth0", n + 1),
                format!("-n {name}-{n} link set eth0 up"),
                format!("-n {name}-{n} link set lo up"),
            ]
        });
        if !bridge.into_iter().chain(hosts).all(|step| ip(&step)) {
            tools::cannot_run("network namespaces cannot be made; that takes root");
            return None;
        }
        Some(network)
    }

    /// The option with which `nsenter` runs a command on the node.
    pub fn entering(&self, node: usize) -> String {
        format!("--net=/run/netns/{}-{node}", self.name)
    }

    /// While a node is off the bridge, its packets are silently dropped.
    pub fn connect(&self, node: usize, is_connected: bool) {
        let place = if is_connected { format!("master {}", self.name) } else { "nomaster".into() };
        assert!(ip(&format!("link set {}-{node} {place}", self.name)));
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        for node in NODES {
            ip(&format!("netns delete {}-{node}", self.name));
        }
        ip(&format!("link delete {}", self.name));
    }
}
