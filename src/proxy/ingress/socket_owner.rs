//! Asks Linux which user has the other end of a local TCP connection.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Mutex;

use netlink_packet_sock_diag::TCP_LISTEN;
use netlink_packet_sock_diag::inet::ExtensionFlags;

use crate::net::sock_diag::SockDiag;
use crate::util::sync::lock;

pub(super) struct SocketOwners(Mutex<SockDiag>);

impl SocketOwners {
    /// It proves itself by finding our own `listener`.
    pub(super) fn open(listener: SocketAddr) -> io::Result<Self> {
        let mut kernel = SockDiag::open()?;
        let nobody = match listener.ip().to_canonical().is_ipv4() {
            true => (Ipv4Addr::UNSPECIFIED, 0).into(),
            false => (Ipv6Addr::UNSPECIFIED, 0).into(),
        };
        kernel.find(listener, nobody, ExtensionFlags::empty())?;
        Ok(Self(Mutex::new(kernel)))
    }

    /// The user of the socket at `client` that is connected to `server`.
    pub(super) fn of(&self, client: SocketAddr, server: SocketAddr) -> io::Result<u32> {
        let found = lock(&self.0).find(client, server, ExtensionFlags::empty())?.header;
        // A socket that has been closed has no inode, and is said to be root's.
        if found.state == TCP_LISTEN || found.inode == 0 {
            return Err(io::Error::other("it has closed its socket"));
        }
        Ok(found.uid)
    }
}
