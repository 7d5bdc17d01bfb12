//! TLS over any stream, with the identity that is current at each handshake.
//!
//! Session resumption is off: a resumed session keeps the certificate it began with, even after
//! that has been rotated, distrusted or has expired.

pub(crate) mod acceptor;
pub(crate) mod connector;
pub(crate) mod diagnosis;
pub(crate) mod distrust;
pub(crate) mod go_rules;
#[cfg(feature = "server")]
pub(crate) mod guarded_body;
pub(crate) mod handshake;
#[cfg(feature = "server")]
pub(crate) mod http_activity;
#[cfg(feature = "server")]
pub(crate) mod http_policy;
pub(crate) mod listener;
pub(crate) mod live;
pub(crate) mod names;
pub(crate) mod nonconforming;
pub(crate) mod peer_trust;
pub(crate) mod per_generation;
pub(crate) mod predicted_refusal;
#[cfg(feature = "server")]
pub(crate) mod serve_http;
pub(crate) mod server_stream;
pub(crate) mod stream;
#[cfg(any(feature = "http", feature = "nomad"))]
pub(crate) mod verdict;
pub(crate) mod verify;

pub use acceptor::Acceptor;
pub use connector::Connector;
pub use listener::Listener;
pub use live::{live_config, live_server_config};
pub use names::Peers;
pub use server_stream::{Peer, ServerStream};
pub use stream::ClientStream;
