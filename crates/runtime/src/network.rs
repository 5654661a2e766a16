//! This machine's addresses, and the options of its connections.

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};

use tokio::net::TcpListener;

/// Addresses from the ranges reserved for documentation. Only their routes are looked up.
const ROUTE_PROBES: [&str; 2] = ["203.0.113.1:9", "[2001:db8::1]:9"];
const UNSENT_BYTES_MAX: u32 = 128 << 10;

/// For a connection that may carry a stream: a key press is sent at once, and little waits ahead of it.
pub fn set_low_latency(socket: &tokio::net::TcpStream) -> std::io::Result<()> {
    socket.set_nodelay(true)?;
    // A kernel that lacks this option only queues more.
    let _ = socket2::SockRef::from(socket).set_tcp_notsent_lowat(UNSENT_BYTES_MAX);
    Ok(())
}

/// This machine's address on the way to `destination`. Nothing is sent.
pub fn address_toward(destination: SocketAddr) -> Option<IpAddr> {
    let socket =
        UdpSocket::bind(if destination.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" }).ok()?;
    socket.connect(destination).ok()?;
    Some(socket.local_addr().ok()?.ip())
}

/// The addresses of every interface, IPv4 first. IPv6 link-local addresses are left out.
pub fn addresses() -> Vec<IpAddr> {
    let mut addresses = Vec::new();
    for address in
        nix::ifaddrs::getifaddrs().into_iter().flatten().filter_map(|interface| interface.address)
    {
        if let Some(v4) = address.as_sockaddr_in() {
            addresses.push(IpAddr::from(v4.ip()));
        } else if let Some(v6) = address.as_sockaddr_in6()
            && !v6.ip().is_unicast_link_local()
        {
            addresses.push(IpAddr::from(v6.ip()));
        }
    }
    addresses.sort_by_key(IpAddr::is_ipv6);
    addresses
}

/// Where other machines are likeliest to reach this one: the address of its default route.
pub fn outward_address() -> Option<IpAddr> {
    let routed = ROUTE_PROBES.into_iter().filter_map(|probe| address_toward(probe.parse().ok()?));
    routed.chain(addresses()).find(|ip| !ip.is_loopback())
}

/// On `[::]`, takes both IPv6 and IPv4, or only IPv4 on a machine that has IPv6 turned off.
pub async fn listen(address: SocketAddr) -> std::io::Result<TcpListener> {
    match TcpListener::bind(address).await {
        Err(error)
            if address.ip() == Ipv6Addr::UNSPECIFIED && error.kind() != ErrorKind::AddrInUse =>
        {
            TcpListener::bind((Ipv4Addr::UNSPECIFIED, address.port())).await
        }
        bound => bound,
    }
}
