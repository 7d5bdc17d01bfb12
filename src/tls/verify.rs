//! Our implementations of rustls's verifier and resolver traits, which 0.24 renames.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock};

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{ResolvesClientCert, Resumption, verify_server_cert_signed_by_trust_anchor};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::server::{ClientHello, NoServerSessionStorage, ParsedCertificate, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, DistinguishedName, Error, ServerConfig,
    SignatureScheme,
};

use super::names::{Peers, ServerId};
use crate::error::call::Error as CallError;
use crate::identity::certificate::Certificate;
use crate::identity::generation::Generation;
use crate::identity::keyloader::Keyloader;
use crate::identity::profile::Profile;
use crate::identity::roots::Purpose;
use crate::identity::standing::Presented;
use crate::identity::trust::Trust;
use crate::util::sync::lock;
use crate::util::time::Timestamp;

/// The client's side of a handshake.
#[derive(Debug)]
pub(crate) struct ClientSide {
    identity: Identity,
    /// `None` verifies whichever name rustls was asked to connect to.
    expected: Option<ServerId>,
    algorithms: WebPkiSupportedAlgorithms,
    /// The server's chain, whether or not we accept it.
    presented: OnceLock<Vec<CertificateDer<'static>>>,
    /// The subjects of the CAs that the server says it accepts, if it asks for a certificate.
    hints: OnceLock<Vec<Vec<u8>>>,
    verified: AtomicBool,
    /// For a pool: the last second in which every server that has passed is known to be valid.
    first_expiry: Mutex<Timestamp>,
}

#[derive(Debug)]
pub(super) enum Identity {
    Snapshot(Arc<Generation>),
    /// For all the handshakes of one of the program's pools.
    Pool(Arc<Generation>),
    /// For a config that another library keeps.
    Live(Keyloader),
}

impl Identity {
    fn generation(&self) -> Arc<Generation> {
        match self {
            Self::Snapshot(generation) | Self::Pool(generation) => generation.clone(),
            Self::Live(keys) => keys.current(),
        }
    }
}

impl ClientSide {
    pub(super) fn new(identity: Identity, expected: Option<ServerId>) -> Arc<Self> {
        let algorithms = identity.generation().provider().signature_verification_algorithms;
        Arc::new(Self {
            identity,
            expected,
            algorithms,
            presented: OnceLock::new(),
            hints: OnceLock::new(),
            verified: false.into(),
            first_expiry: Mutex::new(Timestamp::MAX),
        })
    }

    pub(super) fn config(self: &Arc<Self>) -> Result<ClientConfig, CallError> {
        let mut config =
            ClientConfig::builder_with_provider(self.identity.generation().provider().clone())
                .with_safe_default_protocol_versions()
                .map_err(unusable_provider)?
                .dangerous()
                .with_custom_certificate_verifier(self.clone())
                .with_client_cert_resolver(self.clone());
        config.resumption = Resumption::disabled();
        Ok(config)
    }

    /// Whether a server that has passed may have expired since.
    pub(super) fn has_expired_server(&self) -> bool {
        Timestamp::now() > *lock(&self.first_expiry)
    }

    /// Whether the server's certificate has passed.
    pub(crate) fn has_verified(&self) -> bool {
        self.verified.load(Relaxed)
    }

    pub(crate) fn presented(&self) -> Vec<Certificate> {
        let chain = self.presented.get().and_then(|chain| chain.split_first());
        chain.map(|(leaf, intermediates)| parse_chain(leaf, intermediates)).unwrap_or_default()
    }

    #[cfg_attr(not(feature = "check"), expect(dead_code, reason = "only it asks"))]
    pub(crate) fn hints(&self) -> Option<&[Vec<u8>]> {
        self.hints.get().map(Vec::as_slice)
    }
}

pub(crate) fn verify_server(
    generation: &Generation,
    leaf: &CertificateDer<'_>,
    intermediates: &[CertificateDer<'_>],
    expected: &ServerId,
    now: UnixTime,
) -> Result<ServerCertVerified, Error> {
    let trust = generation.trust();
    let time = Timestamp::from_rustls(now);
    if let Some(pinned) = trust.pinned(leaf) {
        return verify_pinned(pinned, trust, expected, time);
    }
    let verifier = trust.server_verifier(time).ok_or(CertificateError::UnknownIssuer)?;
    let intermediates = trust.without_rejected(intermediates, Purpose::Servers);
    let verdict = verifier.verify_server_cert(leaf, &intermediates, &expected.sni(), &[], now);
    let chain = Presented { leaf, intermediates: &intermediates, purpose: Purpose::Servers };
    let unless_revoked = |verified| Ok(trust.check_revocation(chain, now).map(|()| verified)?);
    let ServerId::Uri(_) = expected else { return unless_revoked(verdict?) };

    // The verifier comes to the name only after the chain. The chain is verified again, so that
    // trust does not rest on that order.
    use CertificateError::{NotValidForName, NotValidForNameContext};
    if !matches!(
        verdict,
        Ok(_) | Err(Error::InvalidCertificate(NotValidForName | NotValidForNameContext { .. }))
    ) {
        return verdict;
    }
    let parsed = ParsedCertificate::try_from(leaf)?;
    let roots = trust.server_roots(time);
    let algorithms = generation.provider().signature_verification_algorithms.all;
    verify_server_cert_signed_by_trust_anchor(&parsed, &roots, &intermediates, now, algorithms)?;
    let is_named = Certificate::parse(leaf).is_some_and(|(server, _)| expected.names(&server));
    unless_revoked(is_named.then(ServerCertVerified::assertion).ok_or(NotValidForName)?)
}

/// A certificate that is itself in the CA file needs no issuer, as in Go. All else still counts.
fn verify_pinned(
    server: &Certificate,
    trust: &Trust,
    expected: &ServerId,
    now: Timestamp,
) -> Result<ServerCertVerified, Error> {
    ParsedCertificate::try_from(server.der())?;
    let fault = if !server.validity().contains(now) {
        CertificateError::Expired
    } else if Profile::of(server).usage.is_some_and(|usage| !usage.server && !usage.any) {
        CertificateError::InvalidPurpose
    } else if trust.revokes(server, &[]) {
        CertificateError::Revoked
    } else if !expected.names(server) {
        CertificateError::NotValidForName
    } else {
        return Ok(ServerCertVerified::assertion());
    };
    Err(fault.into())
}

/// The three methods that both verifier traits have.
macro_rules! verify_signatures {
    () => {
        fn verify_tls12_signature(
            &self,
            message: &[u8],
            cert: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            verify_tls12_signature(message, cert, signature, &self.algorithms)
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            cert: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            verify_tls13_signature(message, cert, signature, &self.algorithms)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            self.algorithms.supported_schemes()
        }
    };
}

impl ServerCertVerifier for ClientSide {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let expected = self.expected.clone().unwrap_or_else(|| ServerId::Name(name.to_owned()));
        let verdict =
            verify_server(&self.identity.generation(), leaf, intermediates, &expected, now);
        self.verified.store(verdict.is_ok(), Relaxed);
        if let (Identity::Pool(generation), Ok(_)) = (&self.identity, &verdict) {
            let chain = Presented { leaf, intermediates, purpose: Purpose::Servers };
            let end = generation.trust().first_expiry(chain, Timestamp::from_rustls(now));
            let mut first = lock(&self.first_expiry);
            *first = end.min(*first);
        }
        self.presented.get_or_init(|| {
            [leaf].into_iter().chain(intermediates).map(|der| der.clone().into_owned()).collect()
        });
        verdict
    }

    verify_signatures!();
}

impl ResolvesClientCert for ClientSide {
    /// Offers the certificate whichever CAs the server hints at, so that its refusal is explicit.
    fn resolve(&self, hints: &[&[u8]], _schemes: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        self.hints.get_or_init(|| hints.iter().map(|subject| subject.to_vec()).collect());
        self.identity.generation().certified_key().cloned()
    }

    fn has_certs(&self) -> bool {
        self.identity.generation().certified_key().is_some()
    }
}

/// The server's side of a handshake.
#[derive(Debug)]
pub(super) struct ServerSide {
    identity: Identity,
    peers: Arc<Peers>,
    algorithms: WebPkiSupportedAlgorithms,
    presented: OnceLock<Vec<Certificate>>,
}

impl ServerSide {
    pub(super) fn new(identity: Identity, peers: Arc<Peers>) -> Arc<Self> {
        let algorithms = identity.generation().provider().signature_verification_algorithms;
        Arc::new(Self { identity, peers, algorithms, presented: OnceLock::new() })
    }

    pub(super) fn config(self: &Arc<Self>) -> Result<ServerConfig, CallError> {
        let generation = self.identity.generation();
        if generation.leaf().is_none() {
            let cause = "a server needs a certificate, and this identity has only roots";
            return Err(CallError::invalid(cause));
        }
        let mut config = ServerConfig::builder_with_provider(generation.provider().clone())
            .with_safe_default_protocol_versions()
            .map_err(unusable_provider)?
            .with_client_cert_verifier(self.clone())
            .with_cert_resolver(self.clone());
        // A resumed session would let a client back in after its CA was removed.
        config.session_storage = Arc::new(NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
        Ok(config)
    }

    /// The first client's chain, whether or not we accepted it.
    pub(super) fn presented(&self) -> &[Certificate] {
        self.presented.get().map_or(&[], Vec::as_slice)
    }
}

impl ClientCertVerifier for ServerSide {
    /// None, so that a client offers its certificate and a refusal can say what was wrong with
    /// it. This weakens no check.
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        let presented = parse_chain(leaf, intermediates);
        let allowed = presented.first().is_some_and(|client| self.peers.allow(client));
        let _ = self.presented.set(presented);
        let verified = verify_client(&self.identity.generation(), leaf, intermediates, now)?;
        allowed.then_some(verified).ok_or(CertificateError::ApplicationVerificationFailure.into())
    }

    verify_signatures!();
}

impl ResolvesServerCert for ServerSide {
    fn resolve(&self, _hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        self.identity.generation().certified_key().cloned()
    }
}

pub(super) fn verify_client(
    generation: &Generation,
    leaf: &CertificateDer<'_>,
    intermediates: &[CertificateDer<'_>],
    now: UnixTime,
) -> Result<ClientCertVerified, Error> {
    let trust = generation.trust();
    let verifier = trust
        .client_verifier(Timestamp::from_rustls(now))
        .ok_or(CertificateError::UnknownIssuer)?;
    let allowed = trust.without_rejected(intermediates, Purpose::Clients);
    let verified = verifier.verify_client_cert(leaf, &allowed, now)?;
    trust.check_revocation(Presented { leaf, intermediates, purpose: Purpose::Clients }, now)?;
    Ok(verified)
}

fn parse_chain(
    leaf: &CertificateDer<'_>,
    intermediates: &[CertificateDer<'_>],
) -> Vec<Certificate> {
    let chain = [leaf].into_iter().chain(intermediates).take(MAX_DESCRIBED_CHAIN);
    chain.map_while(|der| Some(Certificate::parse(der)?.0)).collect()
}

fn unusable_provider(error: Error) -> CallError {
    CallError::invalid(format!("the crypto provider cannot be used: {error}"))
}

const MAX_DESCRIBED_CHAIN: usize = 8;
