//! Asks Linux which user has the other end of a local TCP connection.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::sync::Mutex;

use netlink_packet_core::{NLM_F_REQUEST, NetlinkHeader, NetlinkMessage, NetlinkPayload};
use netlink_packet_sock_diag::inet::{
    ExtensionFlags, InetRequest, InetResponseHeader, SocketId, StateFlags,
};
use netlink_packet_sock_diag::{AF_INET, AF_INET6, IPPROTO_TCP, SockDiagMessage, TCP_LISTEN};
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};

use crate::util::sync::lock;

/// A `sock_diag` socket. The kernel answers within the call that asks, so nothing here waits.
pub(super) struct SocketOwners(Mutex<OwnedFd>);

impl SocketOwners {
    /// It proves itself by finding our own `listener`.
    pub(super) fn open(listener: SocketAddr) -> io::Result<Self> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let protocol = Some(netlink::SOCK_DIAG);
        let socket =
            rustix::net::socket_with(AddressFamily::NETLINK, SocketType::DGRAM, flags, protocol)?;
        let owners = Self(Mutex::new(socket));
        let nobody = match listener.ip().to_canonical().is_ipv4() {
            true => (Ipv4Addr::UNSPECIFIED, 0).into(),
            false => (Ipv6Addr::UNSPECIFIED, 0).into(),
        };
        owners.find(listener, nobody)?;
        Ok(owners)
    }

    /// The user of the socket at `client` that is connected to `server`.
    pub(super) fn of(&self, client: SocketAddr, server: SocketAddr) -> io::Result<u32> {
        let found = self.find(client, server)?;
        // With no such connection the kernel takes a listener on that port. A socket that has been
        // closed has no inode, and is said to be root's.
        if found.state == TCP_LISTEN || found.inode == 0 {
            return Err(io::Error::other("it has closed its socket"));
        }
        Ok(found.uid)
    }

    fn find(&self, local: SocketAddr, remote: SocketAddr) -> io::Result<InetResponseHeader> {
        let source_address = local.ip().to_canonical();
        let request = InetRequest {
            family: if source_address.is_ipv4() { AF_INET } else { AF_INET6 },
            protocol: IPPROTO_TCP,
            extensions: ExtensionFlags::empty(),
            states: StateFlags::all(),
            socket_id: SocketId {
                source_address,
                source_port: local.port(),
                destination_address: remote.ip().to_canonical(),
                destination_port: remote.port(),
                interface_id: LOOPBACK_INTERFACE,
                cookie: ANY_COOKIE,
            },
        };
        let mut header = NetlinkHeader::default();
        header.flags = NLM_F_REQUEST;
        let mut message = NetlinkMessage::new(header, SockDiagMessage::InetRequest(request).into());
        message.finalize();
        let mut buffer = [0; 1024];
        let question = &mut buffer[..message.buffer_len()];
        message.serialize(question);

        let socket = lock(&self.0);
        rustix::net::send(&*socket, question, SendFlags::empty())?;
        let (length, _) = rustix::net::recv(&*socket, &mut buffer, RecvFlags::empty())?;
        match NetlinkMessage::deserialize(&buffer[..length]).map_err(io::Error::other)?.payload {
            NetlinkPayload::InnerMessage(SockDiagMessage::InetResponse(found)) => Ok(found.header),
            NetlinkPayload::Error(error) => Err(error.into()),
            _ => Err(io::Error::other("the kernel's answer is not about a socket")),
        }
    }
}

/// It finds sockets that are bound to that interface, and those that are bound to none.
const LOOPBACK_INTERFACE: u32 = 1;
const ANY_COOKIE: [u8; 8] = [0xff; 8];
