//! A route's settings, the same as flags and in the route file.

use std::fmt;
use std::time::Duration;

use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize};

use super::socket::{AllowedUser, Checked, Group, Mode, User};
use crate::config::client_settings::ClientSettings;
use crate::config::values::one_or_many;
use crate::error::call::Error;
use crate::error::redact::Redacted;
use crate::net::address::Unparsed;

/// One route of the proxy, as flags or a route file give it.
#[derive(Clone, Default, PartialEq, Deserialize, Serialize, clap::Args)]
#[command(next_help_heading = "Route")]
#[serde(default, deny_unknown_fields)]
#[must_use]
pub(crate) struct RouteSettings {
    /// The name of the route and its identity, in logs and metrics. Default: default
    #[arg(long, requires = "listen")]
    pub(crate) name: Option<String>,
    /// Where local clients connect. For an inbound route, `https://HOST:PORT` or `tls://HOST:PORT`
    #[arg(long, value_name = "unix:PATH|HOST:PORT", requires = "to")]
    #[serde(deserialize_with = "local_address")]
    pub(crate) listen: Option<String>,
    /// `https://HOST:PORT` for requests, or `tls://HOST:PORT` for a byte tunnel. On an inbound route, an `http://`, `tcp://` or `unix:` backend (repeatable, for failover)
    #[arg(long, value_name = "URL", requires = "listen")]
    #[serde(deserialize_with = "upstreams")]
    pub(crate) to: Vec<String>,
    /// A protocol that a tunnel offers, such as h2 for gRPC (repeatable)
    #[arg(long, value_name = "PROTOCOL", value_delimiter = ',')]
    #[serde(deserialize_with = "one_or_many", skip_serializing_if = "Vec::is_empty")]
    pub(crate) alpn: Vec<String>,
    /// Do not use HTTP/2 to the upstream, so that no two requests share a connection
    #[arg(long)]
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(crate) http1_only: bool,
    /// Cut each tunnel at this age, so that it cannot keep an old certificate for longer
    #[arg(long, value_name = "DURATION")]
    #[arg(value_parser = crate::config::values::positive_duration)]
    #[serde(with = "crate::config::optional_duration")]
    pub(crate) max_age: Option<Duration>,
    /// The Unix socket's permissions. Default: 0600
    #[arg(long, value_name = "OCTAL")]
    pub(crate) socket_mode: Option<Checked<Mode>>,
    /// The Unix socket's owner
    #[arg(long, value_name = "USER|UID")]
    pub(crate) socket_owner: Option<Checked<User>>,
    /// The Unix socket's group
    #[arg(long, value_name = "GROUP|GID")]
    pub(crate) socket_group: Option<Checked<Group>>,
    /// Listen on an address that is not loopback, lending the identity to that network. On an inbound route, allow a backend on another machine
    #[arg(long)]
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(crate) allow_remote: bool,
    /// On loopback TCP, let in this user besides root and our own, or `any` (repeatable)
    #[arg(long, value_name = "NAME|UID|any")]
    #[serde(deserialize_with = "users", skip_serializing_if = "Vec::is_empty")]
    pub(crate) allow_user: Vec<Checked<AllowedUser>>,
    /// On TCP, allow this Host besides localhost (repeatable)
    #[arg(long, value_name = "NAME")]
    #[serde(deserialize_with = "one_or_many", skip_serializing_if = "Vec::is_empty")]
    pub(crate) allow_host: Vec<String>,
    /// On TCP, allow web pages of this Origin (repeatable)
    #[arg(long, value_name = "URL")]
    #[serde(deserialize_with = "one_or_many", skip_serializing_if = "Vec::is_empty")]
    pub(crate) allow_origin: Vec<String>,
    /// Follow a Vault standby's redirect, with the client's token, to this origin (repeatable)
    #[arg(long, value_name = "URL")]
    #[serde(deserialize_with = "one_or_many", skip_serializing_if = "Vec::is_empty")]
    pub(crate) allow_redirect: Vec<String>,
    /// On an inbound route, let in clients with this DNS name or SPIFFE ID, or `any` with a valid chain (repeatable)
    #[arg(long, value_name = "NAME")]
    #[serde(deserialize_with = "one_or_many", skip_serializing_if = "Vec::is_empty")]
    pub(crate) allow_peer: Vec<String>,
    /// Pass only such requests, as in 'GET /v1/status' or 'GET /v1/kv/*'. End one in `?*` to pass any query (repeatable)
    #[arg(long, value_name = "METHOD PATH")]
    #[serde(deserialize_with = "one_or_many", skip_serializing_if = "Vec::is_empty")]
    pub(crate) allow_request: Vec<String>,
    /// How many local connections may be open. Default: 10000
    #[arg(long, value_name = "N")]
    pub(crate) max_connections: Option<std::num::NonZeroU32>,
    /// How long a local client may take over a request's head. Default: 10s
    #[arg(long, value_name = "DURATION")]
    #[arg(value_parser = crate::config::values::positive_duration)]
    #[serde(with = "crate::config::optional_duration")]
    pub(crate) header_timeout: Option<Duration>,
    /// How long to wait for the head of a response, on top of a blocking query's wait. Default: 11m in all
    #[arg(long, value_name = "DURATION")]
    #[arg(value_parser = crate::config::values::positive_duration)]
    #[serde(with = "crate::config::optional_duration")]
    pub(crate) timeout: Option<Duration>,
    /// As a flag, it is for every route.
    #[arg(skip)]
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(crate) access_log: bool,
    /// As a flag, it is shared with the other commands.
    #[arg(skip)]
    #[serde(with = "crate::config::optional_duration")]
    pub(crate) fall_back: Option<Duration>,
    /// Its keys stand beside the route's own.
    #[arg(skip)]
    #[serde(skip)]
    pub(crate) identity: ClientSettings,
    /// The file and line that it comes from.
    #[arg(skip)]
    #[serde(skip)]
    pub(crate) origin: Option<String>,
}

impl RouteSettings {
    /// The name of the route and of its identity.
    pub(crate) fn name(&self) -> &str {
        self.name.as_deref().unwrap_or("default")
    }

    /// Sets the identity, and the name that upstreams are verified as.
    pub(crate) fn identity(self, identity: ClientSettings) -> Self {
        Self { identity, ..self }
    }

    /// Where it listens, and its first upstream.
    pub(crate) fn ends(&self) -> Result<(&str, &str), Error> {
        match (&self.listen, self.to.first()) {
            (Some(listen), Some(first)) => Ok((listen, first)),
            _ => Err(self.placed(Error::invalid("a route needs `listen` and `to`"))),
        }
    }

    pub(crate) fn is_inbound(&self) -> bool {
        self.listen
            .as_ref()
            .is_some_and(|listen| listen.starts_with("https://") || listen.starts_with("tls://"))
    }

    /// Whether both say the same, on whichever line.
    pub(crate) fn is_same_as(&self, other: &Self) -> bool {
        *self == Self { origin: self.origin.clone(), ..other.clone() }
    }

    pub(crate) fn has_same_identity_as(&self, other: &Self) -> bool {
        self.identity.has_same_source_as(&other.identity)
            && self.identity.server_name == other.identity.server_name
    }

    fn placed(&self, error: Error) -> Error {
        match &self.origin {
            Some(origin) => error.within(origin),
            None => error,
        }
    }
}

impl fmt::Debug for RouteSettings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RouteSettings")
            .field("name", &Redacted(&self.name))
            .field("listen", &Redacted(&self.listen))
            .field("to", &Unparsed(self.to.clone()))
            .field("identity", &self.identity)
            .finish_non_exhaustive()
    }
}

/// Only the form is checked here, while the line is still known.
fn local_address<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<String>, D::Error> {
    let text = String::deserialize(deserializer)?;
    let has_port = text
        .trim_end_matches('/')
        .rsplit_once(':')
        .is_some_and(|(_, port)| port.parse::<u16>().is_ok());
    let valid = has_port || text.starts_with("unix:");
    valid.then_some(Some(text)).ok_or_else(|| D::Error::custom("expected unix:PATH or HOST:PORT"))
}

fn upstreams<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    let urls: Vec<String> = one_or_many(deserializer)?;
    let valid = urls.iter().all(|url| {
        ["https://", "tls://", "http://", "tcp://", "unix:"].iter().any(|it| url.starts_with(it))
    });
    valid
        .then_some(urls)
        .ok_or_else(|| D::Error::custom("an upstream begins with https:// or tls://, and a backend with http://, tcp:// or unix:"))
}

fn users<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<Checked<AllowedUser>>, D::Error> {
    let all = match toml::Value::deserialize(input)? {
        toml::Value::Array(many) => many,
        one => vec![one],
    };
    let user = |value| {
        Checked::deserialize(value)
            .map_err(|error: toml::de::Error| D::Error::custom(error.message()))
    };
    all.into_iter().map(user).collect()
}
