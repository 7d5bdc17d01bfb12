//! What the kernel knows of a connection's peer.

use std::io;
use std::time::Duration;

use tokio::net::TcpStream;

pub(super) struct TcpInfo {
    /// The shortest so far.
    #[cfg_attr(not(feature = "http"), expect(dead_code, reason = "only HTTP/2 has a window"))]
    pub(super) round_trip: Duration,
    pub(super) silent_for: Duration,
    pub(super) has_unacknowledged_data: bool,
    /// The peer has said that it has no room.
    pub(super) is_window_closed: bool,
}

impl TcpInfo {
    #[cfg(target_os = "linux")]
    pub(super) fn of(socket: &TcpStream) -> io::Result<Self> {
        use netlink_packet_sock_diag::inet::ExtensionFlags;
        use netlink_packet_sock_diag::inet::nlas::Nla;

        let (local, remote) = (socket.local_addr()?, socket.peer_addr()?);
        let found =
            super::sock_diag::SockDiag::open()?.find(local, remote, ExtensionFlags::INFO)?;
        for attribute in &found.nlas {
            if let Nla::TcpInfo(info) = attribute {
                let silent_ms = info.last_ack_recv.min(info.last_data_recv);
                return Ok(Self {
                    round_trip: Duration::from_micros(info.min_rtt.into()),
                    silent_for: Duration::from_millis(silent_ms.into()),
                    has_unacknowledged_data: info.unacked > 0 || info.notsent_bytes > 0,
                    is_window_closed: info.snd_wnd == 0,
                });
            }
        }
        Err(io::Error::other("the kernel's answer has no times"))
    }

    #[cfg(not(target_os = "linux"))]
    pub(super) fn of(_socket: &TcpStream) -> io::Result<Self> {
        Err(io::Error::other("only Linux tells"))
    }
}
