use rustls::ClientConfig;

use super::names::server_name;
use super::verify::{ClientSide, Identity};
use crate::error::call::Error;
use crate::identity::keyloader::Keyloader;

/// A long-lived rustls configuration for any other library, which takes the current certificate
/// and CA at each handshake.
///
/// Servers are verified as `server_name`, which may be a SPIFFE ID, or else as the name that the
/// library dials. Set `alpn_protocols` as that library needs, and leave `resumption` off.
///
/// # What it cannot do
/// - Retire connections. One that the library keeps alive keeps its certificate, so give its
///   pool a maximum age, or make the pool anew on [`Keyloader::subscribe`].
/// - Take one snapshot. A reload in the middle of a handshake can pair the old certificate with
///   the new CA file, which is harmless while the old and the new CA overlap.
/// - Count connections and handshakes in the metrics, or explain a refusal.
///
/// # Errors
/// When `server_name` is not valid.
pub fn live_config(keys: &Keyloader, server_name: Option<&str>) -> Result<ClientConfig, Error> {
    ClientSide::new(Identity::Live(keys.clone()), server_name.map(self::server_name).transpose()?)
        .config()
}
