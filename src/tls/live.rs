use std::sync::Arc;

use rustls::{ClientConfig, ServerConfig};

use super::names::{Peers, server_name};
use super::verify::{ClientSide, Identity, ServerSide};
use crate::error::call::Error;
use crate::identity::keyloader::Keyloader;
use crate::identity::roots::Purpose;

/// A long-lived rustls configuration for a client, which takes the current certificate and CA at
/// each handshake.
///
/// **For a client that has a connection pool, use [`Keyloader::per_generation`].** A kept-alive
/// connection makes no new handshake, so with this config it keeps its old certificate.
///
/// Servers are verified as `server_name`, which may be a SPIFFE ID, or else as the name that the
/// library dials. Set `alpn_protocols` as that library needs, and leave `resumption` off.
///
/// # What it cannot do
/// - Take one snapshot. A reload in the middle of a handshake can pair the old certificate with
///   the new CA file, which is harmless while the old and the new CA overlap.
/// - Count connections and handshakes in the metrics, or explain a refusal.
///
/// # Errors
/// When `server_name` is not valid.
pub fn live_config(keys: &Keyloader, server_name: Option<&str>) -> Result<ClientConfig, Error> {
    keys.store().note_use(Purpose::Clients);
    ClientSide::new(Identity::Live(keys.clone()), server_name.map(self::server_name).transpose()?)
        .config()
}

/// A long-lived rustls configuration for a server, which takes the current certificate, client CAs
/// and revocation lists at each handshake. Every client must present a certificate that `peers` allows.
///
/// Set `alpn_protocols` as your server needs. Leave `session_storage` and `ticketer` as they are,
/// since a resumed session would let a revoked client back in.
///
/// It has the limits of [`live_config`], and sees only handshakes, so a client that is revoked keeps
/// a connection that it has. Where your server takes any stream, prefer an
/// [`Acceptor`](crate::tls::Acceptor).
///
/// ```no_run
/// # fn run(keys: freshtls::Keyloader) -> Result<(), freshtls::Error> {
/// use freshtls::tls::{Peers, live_server_config};
///
/// let config = live_server_config(&keys, Peers::named(["web.internal"]))?;
/// let acceptor = tokio_rustls::TlsAcceptor::from(std::sync::Arc::new(config));
/// # Ok(()) }
/// ```
///
/// # Errors
/// When the identity has no certificate.
pub fn live_server_config(keys: &Keyloader, peers: Peers) -> Result<ServerConfig, Error> {
    keys.store().note_use(Purpose::Servers);
    let side = ServerSide::new(Identity::Live(keys.clone()), Arc::new(peers));
    side.config().map_err(|error| error.of(keys.store().name()))
}
