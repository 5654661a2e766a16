//! A cluster with little memory and CPU time to spare.

use std::ops::Deref;

use super::Cap;
use super::cluster::{Cluster, is_alive};

/// Asserts on drop that no process has ended, since a restart would hide that one exceeded the cap.
pub struct Capped {
    cluster: Cluster,
    pids: Vec<(u32, String)>,
}

impl Capped {
    pub fn start(cap: Cap, settings: &[(&str, &str)]) -> Self {
        let cluster = Cluster::start_within(Some(cap), 1, settings);
        let pids = cluster.processes().into_iter().map(|name| (cluster.pid(&name), name)).collect();
        Self { cluster, pids }
    }
}

impl Deref for Capped {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        &self.cluster
    }
}

impl Drop for Capped {
    fn drop(&mut self) {
        for (pid, name) in &self.pids {
            assert!(is_alive(*pid) || std::thread::panicking(), "{name} has ended");
        }
    }
}
