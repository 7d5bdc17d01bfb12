//! TCP's probes of a peer that has gone quiet.

use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};

/// Probes the peer after `idle`. Returns how long it may be silent in all.
pub(crate) fn set_keepalive(socket: &impl AsFd, idle: Duration) -> io::Result<Duration> {
    // The kernel counts in whole seconds.
    let idle = idle.max(Duration::from_secs(1));
    let interval = (idle / PROBES).max(Duration::from_secs(1));
    let probes = TcpKeepalive::new().with_time(idle).with_interval(interval).with_retries(PROBES);
    SockRef::from(socket).set_tcp_keepalive(&probes)?;
    Ok(idle + interval * PROBES)
}

/// For the connections that we accept. A client that vanishes only holds resources, so it has
/// more time than a server.
pub(crate) const CLIENT_KEEPALIVE: Duration = Duration::from_secs(30);
const PROBES: u32 = 3;
