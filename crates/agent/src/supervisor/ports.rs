//! Connects to a port of the pod, for a client or a probe.
//!
//! The supervisor may be root, and the pod may share the node's network. So it connects only where
//! the listener is the pod's, or for a plain process its account's.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::AsFd;

use anyhow::{Context, ensure};
use berth_model::HashSet;
use procfs::net::{TcpNetEntry, TcpState};
use procfs::process::{FDTarget, Process};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use tokio::net::{TcpSocket, TcpStream};

use super::Supervisor;
use super::resize::process_tree;
use crate::host;

fn new_socket(address: SocketAddr) -> std::io::Result<TcpSocket> {
    if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }
}

/// A socket stays in the network namespace that it was made in, so only a short-lived thread enters that.
fn new_socket_beside(pid: u32, address: SocketAddr) -> std::io::Result<TcpSocket> {
    let namespace = std::fs::File::open(format!("/proc/{pid}/ns/net"))?;
    let make = move || {
        move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))?;
        new_socket(address)
    };
    std::thread::spawn(make).join().expect("making a socket does not panic")
}

impl Supervisor {
    /// The inodes of the sockets that the processes of the pod's containers have open.
    fn socket_inodes(&self) -> HashSet<u64> {
        let record = &self.state.borrow().record;
        let stats =
            record.main_processes.values().chain(&record.docker_execs).flat_map(process_tree);
        let files =
            stats.filter_map(|stat| Process::new(stat.pid).ok()?.fd().ok()).flatten().flatten();
        files
            .filter_map(
                |file| if let FDTarget::Socket(inode) = file.target { Some(inode) } else { None },
            )
            .collect()
    }

    pub(super) async fn connect(&self, index: usize, port: u16) -> anyhow::Result<TcpStream> {
        let container = &self.spec.containers[index];
        ensure!(
            container.image.is_none() || host::is_root(),
            "only a root agent can reach a container's ports"
        );
        let main = self
            .state
            .borrow()
            .record
            .main_processes
            .get(&container.name)
            .map(|process| process.pid());
        let pid = main.context("its container is not running")?;
        let process = Process::new(pid as i32)?;
        let mut listeners: Vec<TcpNetEntry> =
            [process.tcp(), process.tcp6()].into_iter().flatten().flatten().collect();
        listeners.retain(|socket| {
            socket.state == TcpState::Listen && socket.local_address.port() == port
        });

        let has_own_network = container.image.is_some() && !self.spec.network.is_host();
        if container.image.is_none() {
            listeners.retain(|socket| {
                self.spec.account.as_ref().is_some_and(|account| account.uid == socket.uid)
            });
        } else if !has_own_network {
            let inodes = self.socket_inodes();
            listeners.retain(|socket| inodes.contains(&socket.inode));
        }
        let mut address = listeners
            .first()
            .with_context(|| format!("nothing of its own listens on port {port}"))?
            .local_address;
        if address.ip().is_unspecified() {
            address.set_ip(if address.is_ipv4() {
                Ipv4Addr::LOCALHOST.into()
            } else {
                Ipv6Addr::LOCALHOST.into()
            });
        }
        let socket =
            if has_own_network { new_socket_beside(pid, address) } else { new_socket(address) };
        let connection =
            socket?.connect(address).await.with_context(|| format!("connecting to port {port}"))?;
        connection.set_nodelay(true)?;
        Ok(connection)
    }
}
