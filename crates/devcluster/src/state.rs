//! The passwords and ports of one `berth up`, kept so that its env file stays valid.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::{self, net::UnixListener};

use anyhow::Context;
use serde::{Deserialize, Serialize};

use crate::dir::{DataDir, write_private};

const GATEWAY_PORT: u16 = 7420;
/// Below the ports that Linux gives to outgoing connections, one of which could otherwise take a
/// server's port while that server restarts, and below those of training jobs.
const PORTS: std::ops::Range<u16> = 10_000..28_500;
const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);

#[derive(Serialize, Deserialize)]
pub struct State {
    /// The administrator's token.
    pub token: String,
    /// The local agent's token, which may act for that one node.
    #[serde(default = "secret")]
    pub node_token: String,
    pub postgres_password: String,
    pub nats_password: String,
    pub gateway: SocketAddr,
    pub postgres_port: u16,
    pub nats_port: u16,
}

fn secret() -> String {
    hex::encode(rand::random::<[u8; 24]>())
}

/// Marks the port as chosen until this process ends, unless another `berth up` has. A server binds
/// its port only seconds after the choice, and again after each restart.
fn reserve(port: u16) -> bool {
    let name = unix::net::SocketAddr::from_abstract_name(format!("berth-port-{port}"));
    name.and_then(|name| UnixListener::bind_addr(&name)).map(std::mem::forget).is_ok()
}

/// Keeps the port's listener in `bound`, so that the next choice differs.
fn bind_free_port(ip: IpAddr, preferred: u16, bound: &mut Vec<TcpListener>) -> anyhow::Result<u16> {
    let others = std::iter::repeat_with(|| rand::random_range(PORTS)).take(200);
    let preferred = Some(preferred).filter(|port| *port != 0).inspect(|port| _ = reserve(*port));
    let mut ports = preferred.into_iter().chain(others.filter(|port| reserve(*port)));
    let listener = ports
        .find_map(|port| TcpListener::bind((ip, port)).ok())
        .with_context(|| format!("cannot listen on any port of {ip}"))?;
    let port = listener.local_addr()?.port();
    bound.push(listener);
    Ok(port)
}

impl State {
    /// The state of the last run, with any port that has been taken since replaced.
    pub fn prepare(dir: &DataDir, listen: Option<SocketAddr>) -> anyhow::Result<Self> {
        let path = dir.path().join("state.json");
        let mut state = match std::fs::read(&path) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Self::generate(),
            read => read
                .and_then(|bytes| Ok(serde_json::from_slice(&bytes)?))
                .with_context(|| format!("reading {}", path.display()))?,
        };

        let mut bound = Vec::new();
        let last_port = state.gateway.port();
        state.gateway = match listen {
            Some(address) if address.port() != 0 => {
                bound.push(
                    TcpListener::bind(address)
                        .with_context(|| format!("cannot listen on {address}"))?,
                );
                address
            }
            Some(address) => {
                SocketAddr::new(address.ip(), bind_free_port(address.ip(), last_port, &mut bound)?)
            }
            None => {
                let preferred = if last_port == 0 { GATEWAY_PORT } else { last_port };
                SocketAddr::new(LOOPBACK, bind_free_port(LOOPBACK, preferred, &mut bound)?)
            }
        };
        state.postgres_port = bind_free_port(LOOPBACK, state.postgres_port, &mut bound)?;
        state.nats_port = bind_free_port(LOOPBACK, state.nats_port, &mut bound)?;
        write_private(&path, &serde_json::to_string_pretty(&state)?)?;
        Ok(state)
    }

    fn generate() -> Self {
        let gateway = SocketAddr::new(LOOPBACK, 0);
        Self {
            token: secret(),
            node_token: secret(),
            postgres_password: secret(),
            nats_password: secret(),
            gateway,
            postgres_port: 0,
            nats_port: 0,
        }
    }

    pub fn server(&self) -> String {
        let ip = match self.gateway.ip() {
            IpAddr::V4(Ipv4Addr::UNSPECIFIED) => LOOPBACK,
            IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
            ip => ip,
        };
        format!("http://{}", SocketAddr::new(ip, self.gateway.port()))
    }

    pub fn database_url(&self) -> String {
        format!(
            "postgres://berth:{}@{LOOPBACK}:{}/postgres",
            self.postgres_password, self.postgres_port
        )
    }

    pub fn nats_url(&self) -> String {
        format!("nats://berth:{}@{LOOPBACK}:{}", self.nats_password, self.nats_port)
    }
}
