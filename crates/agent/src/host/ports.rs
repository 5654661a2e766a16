//! The ports at which the processes of a training job meet.

use std::io::ErrorKind;
use std::net::{Ipv4Addr, TcpListener};
use std::ops::Range;

/// For pods outside gangs. The ledger books gangs' ports, from the end of this range on.
const RENDEZVOUS_PORTS: Range<u16> = 28_500..29_500;

pub fn is_in_use(port: u16) -> bool {
    let bound = TcpListener::bind((Ipv4Addr::UNSPECIFIED, port));
    bound.is_err_and(|error| error.kind() == ErrorKind::AddrInUse)
}

/// `seed` says where the search begins, so that two agents on one machine seldom agree.
pub fn free_rendezvous_port(seed: u128, is_booked: impl Fn(u16) -> bool) -> Option<u16> {
    let count = RENDEZVOUS_PORTS.len();
    let mut ports = RENDEZVOUS_PORTS.cycle().skip((seed % count as u128) as usize).take(count);
    ports.find(|port| !is_booked(*port) && !is_in_use(*port))
}
