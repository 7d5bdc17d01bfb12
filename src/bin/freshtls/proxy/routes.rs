//! A route's settings, the same as flags and in a TOML file.

use std::path::{Path, PathBuf};

use clap::Args;
use freshtls::config::{ClientSettings, Settings};
use freshtls::proxy::Route;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize};
use toml::Spanned;

use crate::args::{VaultPki, positive_duration};
use crate::process::{Failure, read_input};

#[derive(Args, Clone, Default, Deserialize, Serialize)]
#[command(next_help_heading = "Route")]
#[serde(default, deny_unknown_fields)]
pub(super) struct RouteSettings {
    /// The name of the route and its identity, in logs and metrics [default: default]
    #[arg(long, requires = "listen")]
    pub(super) name: Option<String>,
    /// Where local clients connect
    #[arg(long, value_name = "unix:PATH|HOST:PORT", requires = "to")]
    #[serde(deserialize_with = "local_address")]
    pub(super) listen: Option<String>,
    /// https://HOST:PORT for requests, or tls://HOST:PORT for a byte tunnel (repeatable, for failover)
    #[arg(long, value_name = "URL", requires = "listen")]
    #[serde(deserialize_with = "upstreams")]
    pub(super) to: Vec<String>,
    /// A protocol that a tunnel offers, such as h2 for gRPC (repeatable)
    #[arg(long, value_name = "PROTOCOL", value_delimiter = ',')]
    #[serde(deserialize_with = "one_or_many", skip_serializing_if = "Vec::is_empty")]
    alpn: Vec<String>,
    /// Do not use HTTP/2 to the upstream, so that no two requests share a connection
    #[arg(long)]
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    http1_only: bool,
    /// Cut each tunnel at this age, so that it cannot keep an old certificate for longer
    #[arg(long, value_name = "DURATION")]
    max_age: Option<Checked<Span>>,
    /// The Unix socket's permissions [default: 0600]
    #[arg(long, value_name = "OCTAL")]
    socket_mode: Option<Checked<Mode>>,
    /// The Unix socket's owner
    #[arg(long, value_name = "USER|UID")]
    socket_owner: Option<Checked<User>>,
    /// The Unix socket's group
    #[arg(long, value_name = "GROUP|GID")]
    socket_group: Option<Checked<Group>>,
    /// Listen on an address that is not loopback, lending the identity to that network
    #[arg(long)]
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    allow_remote: bool,
    /// On TCP, allow this Host besides localhost (repeatable)
    #[arg(long, value_name = "NAME")]
    #[serde(deserialize_with = "one_or_many", skip_serializing_if = "Vec::is_empty")]
    allow_host: Vec<String>,
    /// On TCP, allow web pages of this Origin (repeatable)
    #[arg(long, value_name = "URL")]
    #[serde(deserialize_with = "one_or_many", skip_serializing_if = "Vec::is_empty")]
    allow_origin: Vec<String>,
    /// Follow a Vault standby's redirect, with the client's token, to this origin (repeatable)
    #[arg(long, value_name = "URL")]
    #[serde(deserialize_with = "one_or_many", skip_serializing_if = "Vec::is_empty")]
    allow_redirect: Vec<String>,
    /// How many local connections may be open [default: 10000]
    #[arg(long, value_name = "N")]
    max_connections: Option<std::num::NonZeroU32>,
    /// How long a local client may take over a request's head [default: 10s]
    #[arg(long, value_name = "DURATION")]
    header_timeout: Option<Checked<Span>>,
    /// How long to wait for the head of a response [default: 11m, for blocking queries]
    #[arg(long, value_name = "DURATION")]
    timeout: Option<Checked<Span>>,

    // As flags, these are shared with the other commands.
    #[arg(skip)]
    cert: Option<PathBuf>,
    #[arg(skip)]
    key: Option<PathBuf>,
    #[arg(skip)]
    key_password_file: Option<PathBuf>,
    #[arg(skip)]
    ca: Option<PathBuf>,
    #[arg(skip)]
    ca_pem: Option<String>,
    #[arg(skip)]
    #[serde(deserialize_with = "one_or_many", skip_serializing_if = "Vec::is_empty")]
    crl: Vec<PathBuf>,
    #[arg(skip)]
    server_name: Option<String>,
    #[arg(skip)]
    #[serde(skip_serializing_if = "VaultPki::is_unused")]
    pub(super) vault_pki: VaultPki,
    /// The file and line that it comes from.
    #[arg(skip)]
    #[serde(skip)]
    pub(super) place: Option<String>,
}

impl RouteSettings {
    pub(super) fn with(self, identity: ClientSettings) -> Self {
        let ClientSettings {
            cert, key, key_password_file, ca, ca_pem, crls: crl, server_name, ..
        } = identity;
        Self { cert, key, key_password_file, ca, ca_pem, crl, server_name, ..self }
    }

    pub(super) fn name(&self) -> &str {
        self.name.as_deref().unwrap_or("default")
    }

    pub(super) async fn start(&self, settings: &Settings) -> Result<Route, Failure> {
        let (Some(listen), [first, others @ ..]) = (&self.listen, &self.to[..]) else {
            return Err(Failure::usage("a route needs `listen` and `to`"));
        };
        let mut identity = ClientSettings::default();
        (identity.cert, identity.key, identity.ca) =
            (self.cert.clone(), self.key.clone(), self.ca.clone());
        identity.key_password_file.clone_from(&self.key_password_file);
        if self.ca.is_some() && self.ca_pem.is_some() {
            return Err(Failure::usage("a route takes `ca` or `ca_pem`, not both"));
        }
        identity.ca_pem.clone_from(&self.ca_pem);
        identity.crls.clone_from(&self.crl);
        identity.vault_pki = self.vault_pki.settings()?;
        let keys = settings.keyloader(self.name(), &identity).await?;

        let options = self
            .timeout
            .iter()
            .fold(freshtls::Options::new(), |options, limit| options.timeout(limit.value.0));
        let mut route = Route::new(self.name(), &keys, listen, first).options(options);
        route = others.iter().fold(route, Route::upstream);
        route = self.server_name.iter().fold(route, Route::server_name);
        route = self.alpn.iter().fold(route, Route::alpn);
        route = self.allow_host.iter().fold(route, Route::allow_host);
        route = self.allow_origin.iter().fold(route, Route::allow_origin);
        route = self.allow_redirect.iter().fold(route, Route::allow_redirect);
        route = self.max_age.iter().map(|age| age.value.0).fold(route, Route::max_age);
        route = self
            .header_timeout
            .iter()
            .map(|limit| limit.value.0)
            .fold(route, Route::header_timeout);
        route = self.socket_mode.iter().map(|mode| mode.value.0).fold(route, Route::socket_mode);
        route = self.socket_owner.iter().map(|user| user.value.0).fold(route, Route::socket_owner);
        route =
            self.socket_group.iter().map(|group| group.value.0).fold(route, Route::socket_group);
        route = self
            .max_connections
            .iter()
            .map(|limit| limit.get())
            .fold(route, Route::max_connections);
        if self.http1_only {
            route = route.http1_only();
        }
        Ok(if self.allow_remote { route.allow_remote() } else { route })
    }
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
struct File<R> {
    route: Vec<R>,
}

pub(super) fn read(path: &Path) -> Result<Vec<RouteSettings>, Failure> {
    let bytes = read_input(path)?;
    let text = String::from_utf8_lossy(&bytes);
    let place = |offset: usize| {
        format!(
            "{path:?}, line {}",
            1 + text.bytes().take(offset).filter(|byte| *byte == b'\n').count()
        )
    };
    let file: File<Spanned<RouteSettings>> = toml::from_str(&text).map_err(|error| {
        Failure::usage(freshtls::redact_value(error.message()).escape_debug())
            .within(Some(&place(error.span().unwrap_or_default().start)))
    })?;
    let mut routes: Vec<RouteSettings> = Vec::new();
    for route in file.route {
        let mut route =
            RouteSettings { place: Some(place(route.span().start)), ..route.into_inner() };
        if routes.iter().any(|other| other.name() == route.name()) {
            return Err(Failure::usage("each route needs a `name` of its own")
                .within(route.place.as_deref()));
        }
        // Relative to the file, since a service's working directory is seldom what one expects.
        for file in [&mut route.cert, &mut route.key, &mut route.key_password_file, &mut route.ca]
            .into_iter()
            .flatten()
            .chain(&mut route.crl)
            .chain(&mut route.vault_pki.vault_token_file)
        {
            *file = path.parent().unwrap_or(path).join(&file);
        }
        routes.push(route);
    }
    if routes.is_empty() {
        Err(Failure::usage("there is no [[route]]").within(Some(&place(0))))
    } else {
        Ok(routes)
    }
}

pub(super) fn to_toml(route: Vec<RouteSettings>) -> Result<String, Failure> {
    toml::to_string(&File { route }).map_err(Failure::new)
}

fn one_or_many<'de, D: Deserializer<'de>, T: From<String> + Deserialize<'de>>(
    deserializer: D,
) -> Result<Vec<T>, D::Error> {
    match toml::Value::deserialize(deserializer)? {
        toml::Value::String(one) => Ok(vec![one.into()]),
        many => {
            many.try_into().map_err(|_| D::Error::custom("expected a string or a list of strings"))
        }
    }
}

/// Only the form is checked here, while the line is still known.
fn local_address<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<String>, D::Error> {
    let text = String::deserialize(deserializer)?;
    let has_port = text.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok());
    let valid = has_port || text.starts_with("unix:");
    valid.then_some(Some(text)).ok_or_else(|| D::Error::custom("expected unix:PATH or HOST:PORT"))
}

fn upstreams<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    let urls: Vec<String> = one_or_many(deserializer)?;
    let valid = urls.iter().all(|url| url.starts_with("https://") || url.starts_with("tls://"));
    valid
        .then_some(urls)
        .ok_or_else(|| D::Error::custom("an upstream begins with https:// or tls://"))
}

/// A value that is checked as it is read, so that a mistake has its line, and kept as written.
#[derive(Clone, Serialize)]
#[serde(transparent, bound = "")]
struct Checked<T> {
    text: String,
    #[serde(skip)]
    value: T,
}

trait Parse: Sized {
    /// Whether TOML may give it as a bare number.
    const NUMERIC: bool = false;

    fn parse(text: &str) -> Result<Self, String>;
}

impl<T: Parse> std::str::FromStr for Checked<T> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Ok(Self { text: text.into(), value: T::parse(text)? })
    }
}

impl<'de, T: Parse> Deserialize<'de> for Checked<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match toml::Value::deserialize(deserializer)? {
            toml::Value::String(text) => text.parse(),
            toml::Value::Integer(number) if T::NUMERIC => number.to_string().parse(),
            _ => Err("expected a string in quotes".into()),
        }
        .map_err(D::Error::custom)
    }
}

#[derive(Clone)]
struct Span(std::time::Duration);
#[derive(Clone)]
struct Mode(u32);
#[derive(Clone)]
struct User(u32);
#[derive(Clone)]
struct Group(u32);

impl Parse for Span {
    fn parse(text: &str) -> Result<Self, String> {
        positive_duration(text).map(Self)
    }
}

impl Parse for Mode {
    fn parse(text: &str) -> Result<Self, String> {
        u32::from_str_radix(text, 8)
            .ok()
            .filter(|mode| *mode <= 0o777)
            .map(Self)
            .ok_or("a mode is octal, such as 0660".into())
    }
}

impl Parse for User {
    const NUMERIC: bool = true;

    fn parse(text: &str) -> Result<Self, String> {
        let by_name = || Some(nix::unistd::User::from_name(text).ok()??.uid.as_raw());
        text.parse().ok().or_else(by_name).map(Self).ok_or("there is no such user".into())
    }
}

impl Parse for Group {
    const NUMERIC: bool = true;

    fn parse(text: &str) -> Result<Self, String> {
        let by_name = || Some(nix::unistd::Group::from_name(text).ok()??.gid.as_raw());
        text.parse().ok().or_else(by_name).map(Self).ok_or("there is no such group".into())
    }
}
