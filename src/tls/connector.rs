use std::io;
use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite};

use super::diagnosis;
use super::diagnosis::ServerRules;
use super::distrust::distrust;
use super::handshake::{HANDSHAKE_TIMEOUT, alpn_list, handshake_result};
use super::peer_trust::PeerTrust;
use super::stream::{ClientStream, Observer};
use super::verify::{ClientSide, Identity};
use crate::error::call::Error;
use crate::error::finding::{Fault, Finding};
use crate::error::kind::ErrorKind;
use crate::identity::generation::Generation;
use crate::identity::keyloader::Keyloader;
use crate::identity::roots::Purpose;
use crate::util::time::Timestamp;

/// Starts TLS as a client over any stream, with the keyloader's current generation.
///
/// ```no_run
/// # async fn run(keys: freshtls::Keyloader) -> Result<(), Box<dyn std::error::Error>> {
/// let tcp = tokio::net::TcpStream::connect("127.0.0.1:5432").await?;
/// let tls = freshtls::tls::Connector::new(&keys).connect("db.internal", tcp).await?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Connector {
    keys: Keyloader,
    alpn: Vec<Vec<u8>>,
    timeout: Duration,
    rules: Option<Arc<dyn ServerRules>>,
}

impl Connector {
    /// A connector that offers no ALPN protocol.
    pub fn new(keys: &Keyloader) -> Self {
        Self { keys: keys.clone(), alpn: Vec::new(), timeout: HANDSHAKE_TIMEOUT, rules: None }
    }

    /// The ALPN protocols to offer, best first. Each is 1 to 255 bytes; others are left out.
    pub fn alpn(self, protocols: impl IntoIterator<Item = impl Into<Vec<u8>>>) -> Self {
        Self { alpn: alpn_list(protocols), ..self }
    }

    /// How long a handshake may take. Default: 5 s.
    pub fn handshake_timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Shakes hands, verifying the server as `server_name`, a DNS name, an IP address or a SPIFFE
    /// ID. Every `server_name` in this crate takes those three.
    ///
    /// Under TLS 1.3 the server judges our certificate after this returns. Its refusal is then
    /// the error of the first read: an [`io::Error`] that wraps an [`Error`].
    ///
    /// Cancelling drops `stream`.
    ///
    /// # Errors
    /// When either side refuses the other, the stream fails, or the time is up.
    pub async fn connect<S>(&self, server_name: &str, stream: S) -> Result<ClientStream<S>, Error>
    where
        S: AsyncRead + AsyncWrite + Unpin,
    {
        self.connect_as(self.keys.current(), None, server_name, stream).await
    }

    /// The same with this `generation`, telling `observer` what the server says of it.
    pub(crate) async fn connect_as<S: AsyncRead + AsyncWrite + Unpin>(
        &self,
        generation: Arc<Generation>,
        observer: Option<Weak<dyn Observer>>,
        server_name: &str,
        stream: S,
    ) -> Result<ClientStream<S>, Error> {
        let store = self.keys.store();
        let name = crate::tls::names::server_name(server_name)?;
        let sni = name.sni();
        let side = ClientSide::new(Identity::Snapshot(generation.clone()), Some(name));
        let mut config = side.config()?;
        config.alpn_protocols.clone_from(&self.alpn);

        store.note_use(Purpose::Clients);
        let began = Timestamp::now();
        let mut open = store.open_connection(&generation);
        let handshake = tokio_rustls::TlsConnector::from(Arc::new(config)).connect(sni, stream);
        let outcome = tokio::time::timeout(self.timeout, handshake).await;
        if let Some(observer) = observer.as_ref().and_then(Weak::upgrade) {
            observer.saw(&side);
        }
        let error = match outcome {
            Ok(Ok(stream)) => {
                let chain = stream.get_ref().1.peer_certificates();
                let trust = PeerTrust::new(store, &generation, chain, Purpose::Servers, began);
                return Ok(ClientStream::new(
                    stream,
                    open,
                    generation,
                    trust,
                    store.name().clone(),
                    self.rules.clone(),
                    observer,
                ));
            }
            Ok(Err(error)) => self.explain(error, &side, server_name, &generation),
            Err(_) => Error::new(
                ErrorKind::TimedOut,
                format!("no answer to the TLS handshake in {:?}", self.timeout),
            )
            .unprocessed(),
        };
        open.count(handshake_result(&error));
        let error = error.of(store.name());
        // Anybody can send an alert.
        if error.kind() == ErrorKind::CertificateRefused
            && side.has_verified()
            && let Some(observer) = observer.as_ref().and_then(Weak::upgrade)
        {
            observer.refused(&generation, &error);
        }
        Err(error)
    }

    #[cfg(feature = "nomad")]
    pub(crate) fn with_rules(self, rules: impl ServerRules + 'static) -> Self {
        Self { rules: Some(Arc::new(rules)), ..self }
    }

    fn explain(
        &self,
        error: io::Error,
        side: &ClientSide,
        name: &str,
        generation: &Generation,
    ) -> Error {
        let chain = side.presented();
        let advised = |finding: Finding| {
            let rules = self.rules.as_ref();
            let theirs = chain.first();
            match rules.and_then(|rules| rules.better_fix(finding.fault(), theirs, name)) {
                Some(fix) => finding.with_fix(fix),
                None => finding,
            }
        };
        let unreachable = |fault, cause: String, fix| {
            Error::diagnosed(
                ErrorKind::Unreachable,
                "the TLS handshake failed",
                Finding::critical(fault, cause, fix),
            )
        };
        let explained = match error.get_ref().and_then(|inner| inner.downcast_ref()) {
            Some(rustls::Error::InvalidCertificate(why)) => {
                let finding = distrust(why, &chain, name, generation);
                Error::diagnosed(
                    ErrorKind::ServerUntrusted,
                    "we refused the server's certificate",
                    advised(finding),
                )
            }
            Some(rustls::Error::AlertReceived(alert)) => diagnosis::refusal(
                *alert,
                generation,
                diagnosis::Side::Client {
                    rules: self.rules.as_deref(),
                    verified: side.has_verified(),
                },
            )
            .unwrap_or_else(|| {
                let (cause, fix) = diagnosis::disagreement(*alert);
                unreachable(Fault::Unreachable, cause, fix)
            }),
            Some(rustls::Error::PeerIncompatible(_) | rustls::Error::PeerMisbehaved(_)) => unreachable(
                Fault::Unreachable,
                "the server answered with a version of TLS, or a feature of it, that rustls does not allow".into(),
                diagnosis::MODERN_TLS,
            ),
            Some(rustls::Error::InvalidMessage(_)) => unreachable(
                Fault::Plaintext,
                "the answer is not TLS, so this is probably a plaintext port".into(),
                "use the server's TLS port, or turn TLS on there",
            ),
            _ => {
                let fix = "check that this port speaks this protocol over TLS, and that the server \
                    is not at its connection limit";
                let cause = format!("the server broke it off ({error})");
                let finding = advised(Finding::critical(Fault::Unreachable, cause, fix));
                Error::diagnosed(ErrorKind::Unreachable, "the TLS handshake failed", finding)
            }
        };
        explained.caused_by(error)
    }
}
