//! TLS over any stream, with the identity that is current at each handshake.
//!
//! Session resumption is off: a resumed session keeps the certificate it began with, even after
//! that has been rotated, distrusted or has expired.

mod acceptor;
mod connector;
mod diagnosis;
mod listener;
mod live;
mod names;
mod server_stream;
mod stream;
mod verify;

pub use acceptor::Acceptor;
pub use connector::Connector;
pub(crate) use diagnosis::{nomad_name_fault, own_chain_fault, usage_fault};
pub use listener::Listener;
pub use live::live_config;
pub use names::Peers;
pub(crate) use names::{ServerId, server_name};
pub use server_stream::{Peer, ServerStream};
pub use stream::ClientStream;
pub(crate) use stream::Refusal;

use crate::{Error, ErrorKind, HandshakeResult};

fn handshake_result(error: &Error) -> HandshakeResult {
    match error.kind() {
        ErrorKind::CertificateRefused => HandshakeResult::Refused,
        ErrorKind::ServerUntrusted | ErrorKind::ClientUntrusted => HandshakeResult::Untrusted,
        _ => HandshakeResult::Failed,
    }
}

/// rustls asserts on protocol names that TLS cannot carry.
fn alpn_list(protocols: impl IntoIterator<Item = impl Into<Vec<u8>>>) -> Vec<Vec<u8>> {
    protocols.into_iter().map(Into::into).filter(|name| (1..=255).contains(&name.len())).collect()
}

pub(crate) const HANDSHAKE_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(5);
