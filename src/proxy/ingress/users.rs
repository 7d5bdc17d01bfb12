//! Keeps other local users out of a route on loopback, as its mode does for a Unix socket.

use std::io;
use std::net::SocketAddr;

use tokio::net::TcpStream;

#[cfg(target_os = "linux")]
use super::socket_owner::SocketOwners;
use crate::error::call::Error;
use crate::proxy::spec::RouteSpec;
use crate::util::throttle::Throttle;

pub(crate) struct UserGate {
    owners: SocketOwners,
    allowed: Vec<u32>,
    route: String,
    warnings: Throttle,
}

impl UserGate {
    /// `None` if the route is open to every user. It fails where the system cannot tell a user.
    pub(crate) fn new(spec: &RouteSpec, listening_on: SocketAddr) -> Result<Option<Self>, Error> {
        let Some(listed) = &spec.users else { return Ok(None) };
        let owners = SocketOwners::open(listening_on).map_err(|error| {
            Error::invalid(format!("this system does not tell which user a client is ({error})"))
                .with_fix(
                    "under systemd, add AF_NETLINK to RestrictAddressFamilies. Or listen on \
                     unix:PATH, or lend the identity to all local users by setting `allow_user` to `any`",
                )
        })?;
        let allowed = [&[0, rustix::process::geteuid().as_raw()], &listed[..]].concat();
        Ok(Some(Self {
            owners,
            allowed,
            route: spec.name().into(),
            warnings: Throttle::seconds(5),
        }))
    }

    /// Why the client is refused, if it is.
    pub(crate) fn rejection(&self, client: &TcpStream) -> Option<String> {
        let owner =
            || -> io::Result<u32> { self.owners.of(client.peer_addr()?, client.local_addr()?) };
        let why = match owner() {
            Ok(uid) if self.allowed.contains(&uid) => return None,
            Ok(uid) => {
                format!("this route does not serve the user {uid}. Fix: list it in `allow_user`")
            }
            Err(error) => {
                // A port check has left by now, and has sent nothing.
                let has_sent =
                    socket2::SockRef::from(client).peek(&mut [std::mem::MaybeUninit::uninit()]);
                let why = format!(
                    "this route serves no client whose user is unknown ({error}). Fix: if the client is \
                     in another network namespace, set `allow_user` to `any`"
                );
                if !has_sent.is_ok_and(|length| length > 0) {
                    return Some(why);
                }
                why
            }
        };
        if self.warnings.allows() {
            tracing::warn!(route = self.route, "{why}");
        }
        Some(why)
    }
}

#[cfg(not(target_os = "linux"))]
enum SocketOwners {}

#[cfg(not(target_os = "linux"))]
impl SocketOwners {
    fn open(_listener: SocketAddr) -> io::Result<Self> {
        Err(io::Error::other("only Linux does"))
    }

    fn of(&self, _client: SocketAddr, _server: SocketAddr) -> io::Result<u32> {
        match *self {}
    }
}
