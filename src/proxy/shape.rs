//! What kind of route it is, and whether its settings fit that kind.

use std::net::IpAddr;

use super::route::Route;
use crate::error::call::Error;
use crate::net::address::Address;

#[derive(Clone, Copy)]
pub(crate) struct Shape {
    /// TLS comes in and goes out plain, and not the other way round.
    pub(crate) is_inbound: bool,
    /// It passes bytes, and sees no requests.
    pub(crate) is_tunnel: bool,
}

impl Shape {
    pub(crate) fn of(route: &Route) -> Result<Self, Error> {
        let all_begin = |schemes: &[&str]| {
            route
                .upstreams
                .iter()
                .all(|upstream| schemes.iter().any(|scheme| upstream.starts_with(scheme)))
        };
        let (is_inbound, is_tunnel) = match route.listen.split_once("://") {
            Some(("https", _)) if all_begin(&["http://", "unix:"]) => (true, false),
            Some(("https", _)) => {
                return Err(Error::invalid(
                    "an https:// listener leads to http://HOST:PORT or unix:PATH",
                ));
            }
            Some(("tls", _)) if all_begin(&["tcp://", "unix:"]) => (true, true),
            Some(("tls", _)) => {
                return Err(Error::invalid(
                    "a tls:// listener leads to tcp://HOST:PORT or unix:PATH",
                ));
            }
            _ if all_begin(&["https://"]) => (false, false),
            _ if all_begin(&["tls://"]) => (false, true),
            _ => {
                return Err(Error::invalid(
                    "its upstreams must all begin with https:// or all with tls://. For a plain backend, listen on \
                     https://HOST:PORT or tls://HOST:PORT",
                ));
            }
        };
        let shape = Self { is_inbound, is_tunnel };
        match shape.misfit(route) {
            Some(misfit) => Err(Error::invalid(misfit)),
            None => Ok(shape),
        }
    }

    fn misfit(self, route: &Route) -> Option<&'static str> {
        let Self { is_inbound, is_tunnel } = self;
        let for_local_clients =
            !(route.hosts.is_empty() && route.origins.is_empty() && route.redirects.is_empty());
        let rules = [
            (
                !is_tunnel && (route.max_age.is_some() || !route.alpn.is_empty()),
                "ALPN and a maximum age are for tls:// tunnels",
            ),
            (
                is_tunnel && (for_local_clients || !route.requests.is_empty()),
                "a tls:// tunnel sees no requests, so it cannot allow requests, hosts, origins or redirects",
            ),
            (
                is_tunnel && route.http1_only,
                "a tls:// tunnel passes on what its client speaks, so it cannot be HTTP/1.1 only",
            ),
            (
                is_inbound && (for_local_clients || route.server_name.0.is_some()),
                "hosts, origins, redirects and a server name are for outbound routes",
            ),
            (
                is_inbound && route.peers.is_empty(),
                "a valid certificate is not authorisation. Fix: name who may connect (--allow-peer NAME), or say \
                 `any` (--allow-peer any)",
            ),
            (
                is_inbound && route.keys.current().leaf().is_none(),
                "a TLS listener needs a certificate and its key (--cert and --key)",
            ),
            (
                !is_inbound && !route.peers.is_empty(),
                "only a route that listens on https:// or tls:// has peers to allow",
            ),
        ];
        rules.into_iter().find(|(is_broken, _)| *is_broken).map(|(_, rule)| rule)
    }

    /// The route's upstreams. A backend must be on this machine, since it is called in the clear.
    pub(crate) fn upstreams(self, route: &Route) -> Result<Vec<Address>, Error> {
        let mut all = Vec::new();
        for text in route.upstreams.iter() {
            let address = match (unix_path(text), text.split_once("://")) {
                (Some(path), _) => Address::url(&format!("unix://{path}"))?,
                // Port 0 is refused, so a tunnel must name its port.
                (_, Some((scheme @ ("tls" | "tcp"), rest))) => Address {
                    tls: scheme == "tls",
                    ..Address::host_port(rest.trim_end_matches('/'), 0)?
                },
                _ => Address::url(text)?,
            };
            let host = address.host();
            let is_local = host == "localhost"
                || host.parse().is_ok_and(|ip: IpAddr| ip.to_canonical().is_loopback());
            if self.is_inbound && !is_local && !route.allow_remote {
                return Err(Error::invalid(format!(
                    "{address} is not on this machine, and would be called without TLS. Fix: use a local backend, or \
                     allow that (--allow-remote)"
                )));
            }
            all.push(address);
        }
        Ok(all)
    }
}

pub(crate) fn unix_path(text: &str) -> Option<&str> {
    text.strip_prefix("unix://").or_else(|| text.strip_prefix("unix:"))
}
