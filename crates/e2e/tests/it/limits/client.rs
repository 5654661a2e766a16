//! An HTTP client that can misbehave.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use crate::support::cluster::Cluster;

/// Sends and reads only when the test calls it.
pub struct Client {
    pub socket: TcpStream,
    pub since: Instant,
}

impl Client {
    pub fn connect(cluster: &Cluster) -> Self {
        let address = cluster.variable("BERTH_SERVER");
        let since = Instant::now();
        let socket = TcpStream::connect(address.strip_prefix("http://").unwrap()).unwrap();
        socket.set_read_timeout(Some(Duration::from_secs(110))).unwrap();
        Self { socket, since }
    }

    pub fn send(mut self, text: &str) -> Self {
        self.socket.write_all(text.as_bytes()).unwrap();
        self
    }

    pub fn request(self, token: &str, route: &str, headers: &str) -> Self {
        self.send(&format!(
            "{route} HTTP/1.1\r\nhost: berth\r\nauthorization: Bearer {token}\r\n{headers}\r\n"
        ))
    }

    /// None if the gateway has hung up.
    pub fn status(&self) -> Option<u16> {
        let mut line = String::new();
        BufReader::new(&self.socket).read_line(&mut line).unwrap();
        line.split(' ').nth(1).map(|status| status.parse().unwrap())
    }
}
