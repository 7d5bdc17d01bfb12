//! What the handshakes of both ends share.

use crate::error::call::Error;
use crate::error::kind::ErrorKind;
use crate::identity::traffic::HandshakeResult;

pub(super) fn handshake_result(error: &Error) -> HandshakeResult {
    match error.kind() {
        ErrorKind::CertificateRefused => HandshakeResult::Refused,
        ErrorKind::ServerUntrusted | ErrorKind::ClientUntrusted => HandshakeResult::Untrusted,
        _ => HandshakeResult::Failed,
    }
}

/// rustls asserts on protocol names that TLS cannot carry.
pub(super) fn alpn_list(protocols: impl IntoIterator<Item = impl Into<Vec<u8>>>) -> Vec<Vec<u8>> {
    protocols.into_iter().map(Into::into).filter(|name| (1..=255).contains(&name.len())).collect()
}

pub(crate) const HANDSHAKE_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(5);
