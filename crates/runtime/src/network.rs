//! This machine's own addresses.

use std::net::{IpAddr, SocketAddr, UdpSocket};

/// Of the ranges that are kept for documentation. Only their routes are looked up.
const FAR_AWAY: [&str; 2] = ["203.0.113.1:9", "[2001:db8::1]:9"];

/// This machine's address on the way to `destination`. Nothing is sent.
pub fn address_toward(destination: SocketAddr) -> Option<IpAddr> {
    let socket =
        UdpSocket::bind(if destination.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" }).ok()?;
    socket.connect(destination).ok()?;
    Some(socket.local_addr().ok()?.ip())
}

/// Those of every interface, IPv4 first, but for IPv6's link-local ones.
pub fn addresses() -> Vec<IpAddr> {
    let mut addresses = Vec::new();
    for address in nix::ifaddrs::getifaddrs().into_iter().flatten().filter_map(|one| one.address) {
        addresses.extend(address.as_sockaddr_in().map(|v4| IpAddr::from(v4.ip())));
        let v6 = address.as_sockaddr_in6().map(|v6| v6.ip());
        addresses.extend(v6.filter(|ip| !ip.is_unicast_link_local()).map(IpAddr::from));
    }
    addresses.sort_by_key(IpAddr::is_ipv6);
    addresses
}

/// Where other machines are likeliest to reach this one: the address of its default route.
pub fn outward_address() -> Option<IpAddr> {
    let routed = FAR_AWAY.into_iter().filter_map(|far| address_toward(far.parse().ok()?));
    routed.chain(addresses()).find(|ip| !ip.is_loopback())
}
