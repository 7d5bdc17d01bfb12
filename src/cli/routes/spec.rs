//! Checks the settings of a route, as flags or the route file give them.

use std::sync::Arc;

use super::file::RouteFile;
use super::settings::RouteSettings;
use super::socket::AllowedUser;
use crate::error::call::Error;
use crate::error::redact::Redacted;
use crate::net::address::Unparsed;
use crate::net::options::Options;
use crate::proxy::route::{RouteConfig, SocketAccess};
use crate::proxy::spec::RouteSpec;

impl RouteFile {
    /// Finds each mistake that a start or a reload would find in the text. It reads no other file
    /// and looks at no socket, so a missing key or a port that is taken is not among them.
    ///
    /// # Errors
    /// With the first mistake. The message names its line.
    pub(crate) fn check(&self) -> Result<(), Error> {
        self.specs(&Options::new()).map(drop)
    }

    /// One for each route, in order.
    pub(crate) fn specs(&self, options: &Options) -> Result<Vec<Arc<RouteSpec>>, Error> {
        let mut specs = Vec::new();
        for route in &self.routes {
            specs.push(RouteSpec::of(route, options)?);
        }
        RouteSpec::check_together(specs.iter().map(|spec| &**spec))?;
        Ok(specs)
    }
}

impl RouteSpec {
    /// `options` apply where the route sets none.
    pub(crate) fn of(settings: &RouteSettings, options: &Options) -> Result<Arc<Self>, Error> {
        let identity = &settings.identity;
        let has_certificate = identity.cert.is_some() || identity.vault_pki.is_some();
        let config = config_of(settings, options)?;
        let spec = Self::check(config, settings.origin.clone(), has_certificate)?;
        let has_ca =
            identity.ca.is_some() || identity.ca_pem.is_some() || identity.vault_pki.is_some();
        // The system's roots would let in anybody with a public certificate.
        if spec.kind.is_inbound && !has_ca {
            return Err(
                spec.placed(Error::invalid("a TLS listener needs the CA of its clients (`ca`)"))
            );
        }
        identity.check_source().map_err(|error| spec.placed(error))?;
        Ok(spec)
    }
}

fn config_of(settings: &RouteSettings, options: &Options) -> Result<RouteConfig, Error> {
    let (listen, first) = settings.ends()?;
    let mut config = RouteConfig::new(settings.name(), listen.into(), first.into());
    config.set_options(Options {
        timeout: settings.timeout.or(options.timeout),
        fall_back: settings.fall_back.unwrap_or(options.fall_back),
        ..options.clone()
    });
    if let Some(limit) = settings.max_connections {
        config.set_max_connections(limit.get());
    }
    for user in &settings.allow_user {
        match user.value {
            AllowedUser::Any => config.allows_any_user = true,
            AllowedUser::Id(uid) => config.users.push(uid),
        }
    }
    let settings = settings.clone();
    Ok(RouteConfig {
        upstreams: Unparsed(settings.to),
        server_name: Redacted(settings.identity.server_name),
        alpn: settings.alpn,
        http1_only: settings.http1_only,
        max_age: settings.max_age,
        socket: SocketAccess {
            mode: settings.socket_mode.map(|mode| mode.value.0),
            owner: settings.socket_owner.map(|user| user.value.0),
            group: settings.socket_group.map(|group| group.value.0),
        },
        allow_remote: settings.allow_remote,
        hosts: settings.allow_host,
        origins: settings.allow_origin,
        redirects: Unparsed(settings.allow_redirect),
        peers: settings.allow_peer,
        requests: settings.allow_request,
        access_log: settings.access_log,
        header_timeout: settings.header_timeout.unwrap_or(config.header_timeout),
        ..config
    })
}
