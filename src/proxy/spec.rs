//! The one check of a route's settings. It needs no keys, and does no I/O.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;

use socket2::SockAddr;

use super::ingress::allow_list::AllowList;
use super::route::RouteConfig;
use crate::error::call::Error;
use crate::error::kind::ErrorKind;
use crate::net::address::Address;
use crate::tls::names::{Peers, check_peer_name, server_name};

/// Settings that have passed. Whatever can still go wrong is up to files, sockets and servers.
#[derive(Debug)]
pub(crate) struct RouteSpec {
    pub(crate) config: RouteConfig,
    /// The file and line that it comes from.
    origin: Option<String>,
    pub(crate) kind: RouteKind,
    pub(crate) listen: Listen,
    pub(crate) upstreams: Vec<Address>,
    /// Only an inbound route has any.
    pub(crate) peers: Peers,
    /// Who may connect besides root and our own user. `None` asks nobody for a user.
    pub(crate) users: Option<Vec<u32>>,
    /// `None` passes every request.
    pub(crate) allowed: Option<AllowList>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct RouteKind {
    /// TLS comes in and goes out plain, and not the other way round.
    pub(crate) is_inbound: bool,
    /// It passes bytes, and sees no requests.
    pub(crate) is_tunnel: bool,
}

/// Where a route asks to listen, as it is spelled.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Listen {
    Unix(PathBuf),
    Tcp { host: String, port: u16 },
}

impl RouteSpec {
    /// `has_certificate` says whether its identity will have one.
    pub(crate) fn check(
        config: RouteConfig,
        origin: Option<String>,
        has_certificate: bool,
    ) -> Result<Arc<Self>, Error> {
        let context = context(&config, origin.as_deref());
        let check = || {
            let kind = RouteKind::of(&config)?;
            if let Some(mistake) = kind.broken_rule(&config, has_certificate) {
                return Err(mistake);
            }
            let listen = Listen::of(&config, kind)?;
            config.server_name.0.as_deref().map(server_name).transpose()?;
            for origin in config.redirects.iter() {
                Address::url(origin)?;
            }
            check_hosts_and_origins(&config)?;
            Ok(Self {
                users: users(&config, kind, &listen)?,
                upstreams: upstreams(&config, kind)?,
                peers: peers(&config.peers)?,
                allowed: AllowList::parse(&config.requests)?,
                config,
                origin,
                kind,
                listen,
            })
        };
        check().map(Arc::new).map_err(|error| error.within(context))
    }

    /// The rules between the routes of one proxy.
    pub(crate) fn check_together<'a>(
        specs: impl IntoIterator<Item = &'a Self>,
    ) -> Result<(), Error> {
        let mut names = BTreeMap::new();
        let mut addresses = BTreeMap::new();
        for spec in specs {
            if names.insert(spec.name(), spec).is_some() {
                return Err(spec.placed(Error::invalid("two routes have that name")));
            }
            let is_any_port = matches!(spec.listen, Listen::Tcp { port: 0, .. });
            if let Some(owner) = addresses.insert(&spec.listen, spec).filter(|_| !is_any_port) {
                return Err(spec.taken_by(owner.name()));
            }
        }
        Ok(())
    }

    pub(crate) fn name(&self) -> &str {
        &self.config.name
    }

    /// An outbound route lends its identity, so it stays on loopback unless it says otherwise.
    pub(crate) fn check_reach(&self, address: SocketAddr) -> Result<(), Error> {
        check_reach(&self.config, self.kind, address.ip()).map_err(|error| self.placed(error))
    }

    pub(crate) fn taken_by(&self, route: &str) -> Error {
        self.cannot_listen(&format!("route \"{route}\" listens there"))
            .with_fix("choose another address")
    }

    pub(crate) fn cannot_listen(&self, why: &str) -> Error {
        self.placed(cannot_listen(&self.config, why))
    }

    /// Names the route, and its place in the file.
    pub(crate) fn placed(&self, error: Error) -> Error {
        error.within(context(&self.config, self.origin.as_deref()))
    }
}

impl RouteKind {
    fn of(config: &RouteConfig) -> Result<Self, Error> {
        let all_begin = |schemes: &[&str]| {
            config
                .upstreams
                .iter()
                .all(|upstream| schemes.iter().any(|scheme| upstream.starts_with(scheme)))
        };
        let (is_inbound, is_tunnel) = match config.listen.split_once("://") {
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
        Ok(Self { is_inbound, is_tunnel })
    }

    fn broken_rule(self, config: &RouteConfig, has_certificate: bool) -> Option<Error> {
        let Self { is_inbound, is_tunnel } = self;
        let for_local_clients =
            !(config.hosts.is_empty() && config.origins.is_empty() && config.redirects.is_empty());
        let rules = [
            (
                !is_tunnel && (config.max_age.is_some() || !config.alpn.is_empty()),
                "ALPN and a maximum age are for tls:// tunnels",
            ),
            (
                config.alpn.iter().any(|protocol| {
                    !(1..=255).contains(&protocol.len()) || protocol.contains([',', ' '])
                }),
                "the name of an ALPN protocol has 1 to 255 bytes, and no comma or space",
            ),
            (
                is_tunnel && (for_local_clients || !config.requests.is_empty()),
                "a tls:// tunnel sees no requests, so it cannot allow requests, hosts, origins or redirects",
            ),
            (
                is_tunnel && config.http1_only,
                "a tls:// tunnel passes on what its client speaks, so it cannot be HTTP/1.1 only",
            ),
            (
                is_inbound && (for_local_clients || config.server_name.0.is_some()),
                "hosts, origins, redirects and a server name are for outbound routes",
            ),
            (
                is_inbound && !has_certificate,
                "a TLS listener needs a certificate and its key (`cert` and `key`)",
            ),
            (
                !is_inbound && !config.peers.is_empty(),
                "only a route that listens on https:// or tls:// has peers to allow",
            ),
        ];
        if let Some((_, rule)) = rules.into_iter().find(|(is_broken, _)| *is_broken) {
            return Some(Error::invalid(rule));
        }
        let fix = "name who may connect in `allow_peer`, or set that to `any`";
        (is_inbound && config.peers.is_empty())
            .then(|| Error::invalid("a valid certificate is not authorisation").with_fix(fix))
    }
}

impl Listen {
    fn of(config: &RouteConfig, kind: RouteKind) -> Result<Self, Error> {
        let access = config.socket;
        if let Some(path) = unix_path(&config.listen) {
            if access.mode > Some(0o777) || path.is_empty() {
                return Err(cannot_listen(
                    config,
                    "a Unix socket needs a path, and a mode of at most 0777",
                ));
            }
            SockAddr::unix(path).map_err(|error| {
                cannot_listen(config, &error.to_string()).with_fix("use a path of under 100 bytes")
            })?;
            return Ok(Self::Unix(path.into()));
        }
        if access.mode.or(access.owner).or(access.group).is_some() {
            let why = "a mode, owner or group protects only a Unix socket";
            return Err(cannot_listen(config, why).with_fix("listen on unix:PATH"));
        }
        let host_port = match config.listen.split_once("://") {
            Some((_, rest)) if kind.is_inbound => rest.trim_end_matches('/'),
            Some(_) | None => &config.listen,
        };
        let wrong = || {
            cannot_listen(config, "it is not an address").with_fix("give unix:PATH or HOST:PORT")
        };
        let (host, port) = host_port.rsplit_once(':').ok_or_else(wrong)?;
        let host = host.trim_matches(['[', ']']);
        if host.is_empty() || host.contains('/') {
            return Err(wrong());
        }
        if let Ok(ip) = host.parse() {
            check_reach(config, kind, ip)?;
        }
        Ok(Self::Tcp { host: host.into(), port: port.parse().map_err(|_| wrong())? })
    }
}

fn check_reach(config: &RouteConfig, kind: RouteKind, ip: IpAddr) -> Result<(), Error> {
    if ip.to_canonical().is_loopback() || config.allow_remote || kind.is_inbound {
        return Ok(());
    }
    let why = "it is not a loopback address, so anyone on the network could use our identity";
    let fix = "use unix:PATH or 127.0.0.1, or allow that (`allow_remote`)";
    Err(cannot_listen(config, why).with_fix(fix))
}

/// A backend must be on this machine, since it is called in the clear.
fn upstreams(config: &RouteConfig, kind: RouteKind) -> Result<Vec<Address>, Error> {
    let mut all = Vec::new();
    for text in config.upstreams.iter() {
        let address = match (unix_path(text), text.split_once("://")) {
            (Some(path), _) => Address::url(&format!("unix://{path}"))?,
            // Port 0 is refused, so a tunnel must name its port.
            (_, Some((scheme @ ("tls" | "tcp"), rest))) => Address {
                tls: scheme == "tls",
                ..Address::host_port(rest.trim_end_matches('/'), 0)?
            },
            _ => Address::url(text)?,
        };
        if kind.is_inbound && address.is_exposed() && !config.allow_remote {
            let why = format!("{address} is not on this machine, and would be called without TLS");
            let fix = "use a local backend, or allow that (`allow_remote`)";
            return Err(Error::invalid(why).with_fix(fix));
        }
        all.push(address);
    }
    Ok(all)
}

fn peers(names: &[String]) -> Result<Peers, Error> {
    let is_anybody = |name: &String| name == "*" || name == "any";
    if matches!(names, [only] if is_anybody(only)) {
        return Ok(Peers::any());
    }
    if names.iter().any(is_anybody) {
        return Err(Error::invalid("give the names of peers, or else `any` alone"));
    }
    for name in names {
        check_peer_name(name)?;
    }
    Ok(Peers::named(names))
}

/// The rule of a Unix socket holds on loopback too, unless the route has said what it shares.
fn users(
    config: &RouteConfig,
    kind: RouteKind,
    listen: &Listen,
) -> Result<Option<Vec<u32>>, Error> {
    let is_outbound_tcp = !kind.is_inbound && matches!(listen, Listen::Tcp { .. });
    let is_set = config.allows_any_user || !config.users.is_empty();
    if is_set && !is_outbound_tcp {
        let fix = "for a Unix socket set its mode and group, and for an inbound route `allow_peer`";
        return Err(Error::invalid("`allow_user` is for an outbound route on TCP").with_fix(fix));
    }
    if !is_outbound_tcp || config.allows_any_user {
        return Ok(None);
    }
    if is_set && config.allow_remote {
        let cause = "a client on another host has no user here";
        return Err(Error::invalid(cause).with_fix("set `allow_user` or `allow_remote`, not both"));
    }
    let is_shared = config.allow_remote || !config.requests.is_empty();
    Ok((is_set || !is_shared).then(|| config.users.clone()))
}

/// Refuses what no browser or client would ever send.
fn check_hosts_and_origins(config: &RouteConfig) -> Result<(), Error> {
    let is_authority = |text: &str| text.trim() == text && Address::host_port(text, 1).is_ok();
    if let Some(host) = config.hosts.iter().find(|host| !is_authority(host)) {
        let cause = format!("\"{host}\" in `allow_host` is not a host");
        return Err(Error::invalid(cause).with_fix("give NAME or NAME:PORT, one by one"));
    }
    let is_origin = |text: &str| match text.trim_end_matches('/').split_once("://") {
        Some(("http", rest)) => is_authority(rest) && !rest.ends_with(":80"),
        Some(("https", rest)) => is_authority(rest) && !rest.ends_with(":443"),
        Some((_, rest)) => is_authority(rest),
        None => text == "null",
    };
    if let Some(origin) = config.origins.iter().find(|it| !is_origin(&it.to_ascii_lowercase())) {
        let cause = format!("\"{origin}\" in `allow_origin` is not an origin as browsers send it");
        let fix =
            "give each as https://NAME or https://NAME:PORT, with no path and no default port";
        return Err(Error::invalid(cause).with_fix(fix));
    }
    Ok(())
}

pub(crate) fn unix_path(text: &str) -> Option<&str> {
    text.strip_prefix("unix://").or_else(|| text.strip_prefix("unix:"))
}

fn context(config: &RouteConfig, origin: Option<&str>) -> String {
    let origin = origin.map(|origin| format!("{origin}: ")).unwrap_or_default();
    format!("{origin}route \"{}\"", config.name)
}

fn cannot_listen(config: &RouteConfig, why: &str) -> Error {
    Error::new(ErrorKind::Io, format!("cannot listen on {}: {why}", config.listen))
}
