//! Our implementations of rustls's verifier and resolver traits, which 0.24 renames.

use std::sync::{Arc, OnceLock};

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{ResolvesClientCert, Resumption};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::sign::CertifiedKey;
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, Error, SignatureScheme};

use crate::identity::Purpose;
use crate::{Certificate, Generation, Timestamp};

/// The client's side of one handshake.
#[derive(Debug)]
pub(super) struct ClientSide {
    generation: Arc<Generation>,
    algorithms: WebPkiSupportedAlgorithms,
    /// The server's chain, if we refused it.
    refused: OnceLock<Vec<Certificate>>,
}

impl ClientSide {
    pub(super) fn new(generation: Arc<Generation>) -> Arc<Self> {
        let algorithms = generation.provider().signature_verification_algorithms;
        Arc::new(Self { generation, algorithms, refused: OnceLock::new() })
    }

    pub(super) fn config(self: &Arc<Self>) -> Result<ClientConfig, Error> {
        let mut config = ClientConfig::builder_with_provider(self.generation.provider().clone())
            .with_safe_default_protocol_versions()?
            .dangerous()
            .with_custom_certificate_verifier(self.clone())
            .with_client_cert_resolver(self.clone());
        config.resumption = Resumption::disabled();
        Ok(config)
    }

    pub(super) fn refused_chain(&self) -> &[Certificate] {
        self.refused.get().map_or(&[], Vec::as_slice)
    }

    fn verify(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let trust = self.generation.trust();
        let verifiers = trust.at(Timestamp::from_rustls(now));
        let verifier = verifiers.servers.as_ref().ok_or(CertificateError::UnknownIssuer)?;
        let allowed = |der: &&CertificateDer<'_>| !trust.rejects(der, Purpose::Servers);
        let intermediates: Vec<_> =
            intermediates.iter().filter(allowed).map(|der| der.as_ref().into()).collect();
        verifier.verify_server_cert(leaf, &intermediates, name, &[], now)
    }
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
        self.verify(leaf, intermediates, name, now).inspect_err(|_| {
            self.refused.get_or_init(|| parse_chain(leaf, intermediates));
        })
    }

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
}

impl ResolvesClientCert for ClientSide {
    /// Offers the certificate whichever CAs the server hints at, so that its refusal is explicit.
    fn resolve(&self, _hints: &[&[u8]], _schemes: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        self.generation.certified_key().cloned()
    }

    fn has_certs(&self) -> bool {
        self.generation.certified_key().is_some()
    }
}

fn parse_chain(
    leaf: &CertificateDer<'_>,
    intermediates: &[CertificateDer<'_>],
) -> Vec<Certificate> {
    [leaf]
        .into_iter()
        .chain(intermediates)
        .map_while(|der| Some(Certificate::parse(der)?.0))
        .collect()
}
