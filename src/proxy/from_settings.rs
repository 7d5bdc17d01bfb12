//! Makes a route from its settings.

use super::route::Route;
use crate::config::route::RouteSettings;
use crate::config::settings::Settings;
use crate::error::call::Error;
use crate::error::redact::Redacted;
use crate::identity::keyloader::Keyloader;
use crate::net::address::Unparsed;
use crate::net::options::Options;

impl Route {
    /// Loads the route's identity, which is then reloaded as `sources` say. Their options apply
    /// where the route sets none.
    ///
    /// # Errors
    /// When a setting is missing, or the identity is not usable. For a route from a file, the
    /// message names its line.
    pub async fn from_settings(
        settings: &RouteSettings,
        sources: &Settings,
    ) -> Result<Self, Error> {
        Self::with_keys(settings, &settings.load_identity(sources).await?, sources)
    }

    pub(super) fn with_keys(
        settings: &RouteSettings,
        keys: &Keyloader,
        sources: &Settings,
    ) -> Result<Self, Error> {
        let (listen, first) = settings.ends()?;
        let defaults =
            Self::new(settings.name(), keys, listen, first).options(sources.options.clone());
        let settings = settings.clone();
        Ok(Self {
            origin: settings.origin,
            upstreams: Unparsed(settings.to),
            server_name: Redacted(settings.identity.server_name),
            alpn: settings.alpn,
            http1_only: settings.http1_only,
            max_age: settings.max_age,
            socket_mode: settings.socket_mode.map(|mode| mode.value.0),
            socket_owner: settings.socket_owner.map(|user| user.value.0),
            socket_group: settings.socket_group.map(|group| group.value.0),
            allow_remote: settings.allow_remote,
            hosts: settings.allow_host,
            origins: settings.allow_origin,
            redirects: Unparsed(settings.allow_redirect),
            peers: settings.allow_peer,
            requests: settings.allow_request,
            access_log: settings.access_log,
            header_timeout: settings.header_timeout.unwrap_or(defaults.header_timeout),
            options: Options {
                timeout: settings.timeout.or(sources.options.timeout),
                fall_back: settings.fall_back.unwrap_or(sources.options.fall_back),
                ..defaults.options
            },
            ..defaults
        }
        .max_connections(settings.max_connections.map_or(defaults.max_connections, Into::into)))
    }
}
