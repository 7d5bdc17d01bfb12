use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite};

use super::diagnosis;
use super::distrust::distrust;
use super::handshake::{HANDSHAKE_TIMEOUT, alpn_list, handshake_result};
use super::names::Peers;
use super::peer_trust::PeerTrust;
use super::server_stream::ServerStream;
use super::verify::{Identity, ServerSide};
use crate::error::call::Error;
use crate::error::kind::ErrorKind;
use crate::identity::generation::Generation;
use crate::identity::keyloader::Keyloader;
use crate::identity::roots::Purpose;
use crate::identity::traffic::HandshakeResult;
use crate::util::time::Timestamp;

/// Starts TLS as a server over any stream, with the keyloader's current certificate and client
/// CAs. Every client must present a certificate. For TCP, see [`Listener`](crate::tls::Listener).
#[derive(Clone, Debug)]
#[must_use]
pub struct Acceptor {
    keys: Keyloader,
    peers: Arc<Peers>,
    alpn: Vec<Vec<u8>>,
    timeout: Duration,
    pub(crate) drain_deadline: Option<Duration>,
}

impl Acceptor {
    /// An acceptor that lets `peers` in, and offers no ALPN protocol.
    pub fn new(keys: &Keyloader, peers: Peers) -> Self {
        keys.store().note_use(Purpose::Servers);
        Self {
            keys: keys.clone(),
            peers: Arc::new(peers),
            alpn: Vec::new(),
            timeout: HANDSHAKE_TIMEOUT,
            drain_deadline: None,
        }
    }

    /// The ALPN protocols to accept, best first, such as `["h2", "http/1.1"]`. gRPC needs `h2`.
    pub fn alpn(self, protocols: impl IntoIterator<Item = impl Into<Vec<u8>>>) -> Self {
        Self { alpn: alpn_list(protocols), ..self }
    }

    /// How long a handshake may take. Default: 5 s.
    pub fn handshake_timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Fails a connection's reads and writes this long after it was
    /// [retired](ServerStream::retired). Default: never, so that a rotation cuts no stream.
    pub fn drain_deadline(self, deadline: Duration) -> Self {
        Self { drain_deadline: Some(deadline), ..self }
    }

    /// Shakes hands. Run each call in a task of its own, or one silent peer holds up the rest.
    ///
    /// Cancelling drops `stream`.
    ///
    /// # Errors
    /// When either side refuses the other, the stream fails, or the time is up.
    pub async fn accept<S: AsyncRead + AsyncWrite + Unpin>(
        &self,
        stream: S,
    ) -> Result<ServerStream<S>, Error> {
        let store = self.keys.store();
        let generation = store.current();
        let side = ServerSide::new(Identity::Snapshot(generation.clone()), self.peers.clone());
        let mut config = side.config().map_err(|error| error.of(store.name()))?;
        config.alpn_protocols.clone_from(&self.alpn);
        let began = Timestamp::now();
        let mut open = store.open_connection(&generation);
        let handshake = tokio_rustls::TlsAcceptor::from(Arc::new(config)).accept(stream);
        let error =
            match (tokio::time::timeout(self.timeout, handshake).await, side.presented().first()) {
                (Ok(Ok(tls)), Some(client)) => {
                    open.count(HandshakeResult::Ok);
                    let chain = tls.get_ref().1.peer_certificates();
                    let trust = PeerTrust::new(store, &generation, chain, Purpose::Clients, began);
                    return Ok(ServerStream::new(
                        tls,
                        client.clone(),
                        trust,
                        open,
                        store.clone(),
                        &generation,
                        self.drain_deadline,
                    ));
                }
                (Ok(Ok(_)), None) => Error::new(ErrorKind::ClientUntrusted, NO_CERTIFICATE),
                (Ok(Err(error)), _) => explain(error, &side, &generation),
                (Err(_), _) => Error::new(
                    ErrorKind::TimedOut,
                    "the client did not finish the TLS handshake in time",
                ),
            };
        open.count(handshake_result(&error));
        Err(error.of(store.name()))
    }
}

fn explain(error: io::Error, side: &ServerSide, generation: &Generation) -> Error {
    let explained = match error.get_ref().and_then(|inner| inner.downcast_ref()) {
        Some(rustls::Error::InvalidCertificate(why)) => {
            let whose = side
                .presented()
                .first()
                .map(|client| format!(" ({}, serial {})", client.shown_subject(), client.serial()));
            let headline =
                format!("we refused the client's certificate{}", whose.unwrap_or_default());
            Some(Error::diagnosed(
                ErrorKind::ClientUntrusted,
                &headline,
                distrust(why, side.presented(), "", generation),
            ))
        }
        Some(rustls::Error::NoCertificatesPresented) => {
            Some(Error::new(ErrorKind::ClientUntrusted, NO_CERTIFICATE))
        }
        Some(rustls::Error::AlertReceived(alert)) => {
            diagnosis::refusal(*alert, generation, diagnosis::Side::Server)
        }
        _ => None,
    };
    explained
        .unwrap_or_else(|| {
            Error::new(ErrorKind::ConnectionLost, format!("the TLS handshake failed: {error}"))
        })
        .caused_by(error)
}

const NO_CERTIFICATE: &str = "the client presented no certificate";
