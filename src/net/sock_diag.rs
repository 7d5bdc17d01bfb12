//! Asks Linux about one TCP socket. This is the only way to do that with no `unsafe`.

use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;

use netlink_packet_core::{NLM_F_REQUEST, NetlinkHeader, NetlinkMessage, NetlinkPayload};
use netlink_packet_sock_diag::inet::{
    ExtensionFlags, InetRequest, InetResponse, SocketId, StateFlags,
};
use netlink_packet_sock_diag::{AF_INET, AF_INET6, IPPROTO_TCP, SockDiagMessage};
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};

/// The kernel answers within the call that asks, so nothing here waits.
pub(crate) struct SockDiag(OwnedFd);

impl SockDiag {
    pub(crate) fn open() -> io::Result<Self> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let protocol = Some(netlink::SOCK_DIAG);
        let socket =
            rustix::net::socket_with(AddressFamily::NETLINK, SocketType::DGRAM, flags, protocol)?;
        Ok(Self(socket))
    }

    /// With no such connection, the kernel takes a listener at `local`.
    pub(crate) fn find(
        &mut self,
        local: SocketAddr,
        remote: SocketAddr,
        extensions: ExtensionFlags,
    ) -> io::Result<Box<InetResponse>> {
        let source_address = local.ip().to_canonical();
        let request = InetRequest {
            family: if source_address.is_ipv4() { AF_INET } else { AF_INET6 },
            protocol: IPPROTO_TCP,
            extensions,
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

        rustix::net::send(&self.0, question, SendFlags::empty())?;
        let (length, _) = rustix::net::recv(&self.0, &mut buffer, RecvFlags::empty())?;
        match NetlinkMessage::deserialize(&buffer[..length]).map_err(io::Error::other)?.payload {
            NetlinkPayload::InnerMessage(SockDiagMessage::InetResponse(found)) => Ok(found),
            NetlinkPayload::Error(error) => Err(error.into()),
            _ => Err(io::Error::other("the kernel's answer is not about a socket")),
        }
    }
}

/// It finds sockets that are bound to that interface, and those that are bound to none.
const LOOPBACK_INTERFACE: u32 = 1;
const ANY_COOKIE: [u8; 8] = [0xff; 8];
