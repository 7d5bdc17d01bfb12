use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType,
    ExtendedKeyUsagePurpose as Usage, IsCa, Issuer, KeyPair, KeyUsagePurpose, SanType,
};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore};

use crate::identity::certificate::Certificate;
use crate::identity::provider::default_provider;
use crate::util::time::Timestamp;

/// A certificate authority with a P-256 key: a root, or an intermediate below one.
#[derive(Clone)]
pub struct Authority {
    issuer: Arc<Issuer<'static, KeyPair>>,
    /// This authority first and the root last.
    chain: Vec<String>,
}

impl Authority {
    /// A root that is valid for a year.
    pub fn new(name: &str) -> Self {
        Self::expiring(name, from_now(YEAR))
    }

    /// A root that expires at `not_after`.
    pub fn expiring(name: &str, not_after: Timestamp) -> Self {
        Self::make(name, not_after, None)
    }

    /// An intermediate below this authority, valid for half a year.
    pub fn intermediate(&self, name: &str) -> Self {
        self.expiring_intermediate(name, from_now(YEAR / 2))
    }

    /// An intermediate below this authority that expires at `not_after`.
    pub fn expiring_intermediate(&self, name: &str, not_after: Timestamp) -> Self {
        Self::make(name, not_after, Some(self))
    }

    /// The root's certificate, for a CA file.
    pub fn root_pem(&self) -> String {
        self.chain[self.chain.len() - 1].clone()
    }

    /// This authority's own certificate.
    pub fn pem(&self) -> &str {
        &self.chain[0]
    }

    /// A certificate with a new key and a random serial.
    pub fn issue(&self, leaf: Leaf) -> Issued {
        let (uris, names): (Vec<_>, Vec<_>) =
            leaf.names.iter().cloned().partition(|name| name.contains("://"));
        let mut params = params(&leaf.names[0], names, leaf.not_before, leaf.not_after);
        params.subject_alt_names.extend(
            uris.into_iter().map(|uri| SanType::URI(uri.try_into().expect("a URI is ASCII"))),
        );
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![Usage::ServerAuth];
        params.extended_key_usages.extend(leaf.client_auth.then_some(Usage::ClientAuth));
        params.use_authority_key_identifier_extension = true;
        let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).expect("a key can be made");
        let signed = params.signed_by(&key, &self.issuer).expect("the certificate can be signed");
        Issued {
            certificate: Certificate::parse(signed.der()).expect("rcgen writes X.509").0,
            leaf_pem: signed.pem(),
            intermediates_pem: self.chain[..self.chain.len() - 1].concat(),
            key_pem: key.serialize_pem(),
        }
    }

    /// A revocation list in PEM that names `revoked`, issued a day before `next_update` or now,
    /// whichever is earlier. Each list has a higher number than the last.
    pub fn crl(&self, revoked: &[&Issued], next_update: Timestamp) -> String {
        static NUMBER: AtomicU64 = AtomicU64::new(1);
        let issued = Timestamp::from_unix(next_update.min(Timestamp::now()).unix() - 86_400);
        let this_update = std::time::SystemTime::from(issued).into();
        let entry = |issued: &&Issued| {
            let parsed = x509_parser::parse_x509_certificate(issued.certificate.der());
            rcgen::RevokedCertParams {
                serial_number: parsed.expect("rcgen writes X.509").1.raw_serial().to_vec().into(),
                revocation_time: this_update,
                reason_code: None,
                invalidity_date: None,
            }
        };
        let params = rcgen::CertificateRevocationListParams {
            this_update,
            next_update: std::time::SystemTime::from(next_update).into(),
            crl_number: NUMBER.fetch_add(1, Ordering::Relaxed).into(),
            issuing_distribution_point: None,
            revoked_certs: revoked.iter().map(entry).collect(),
            key_identifier_method: rcgen::KeyIdMethod::Sha256,
        };
        params.signed_by(&self.issuer).and_then(|list| list.pem()).expect("the list can be signed")
    }

    fn make(name: &str, not_after: Timestamp, parent: Option<&Self>) -> Self {
        let begins = Timestamp::from_unix(not_after.min(Timestamp::now()).unix() - 86_400);
        let mut params = params(name, Vec::new(), begins, not_after);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).expect("a key can be made");
        let signed = parent.map_or_else(
            || params.self_signed(&key),
            |parent| params.signed_by(&key, &parent.issuer),
        );
        let mut chain = vec![signed.expect("the certificate can be signed").pem()];
        chain.extend(parent.iter().flat_map(|parent| parent.chain.clone()));
        Self { issuer: Arc::new(Issuer::new(params, key)), chain }
    }
}

impl fmt::Debug for Authority {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Authority").finish_non_exhaustive()
    }
}

/// What to issue. By default it is valid from 30 s ago, as Vault does it, for an hour, and for
/// both servers and clients.
#[derive(Clone, Debug)]
#[must_use]
pub struct Leaf {
    names: Vec<String>,
    not_before: Timestamp,
    not_after: Timestamp,
    client_auth: bool,
}

impl Leaf {
    /// A certificate for one name, which is also its common name.
    pub fn new(name: &str) -> Self {
        Self {
            names: vec![name.into()],
            not_before: from_now(-30),
            not_after: from_now(3600),
            client_auth: true,
        }
    }

    /// For `client.global.nomad`, which all three servers accept.
    pub fn client() -> Self {
        Self::new("client.global.nomad")
    }

    /// For loopback, `server.global.nomad` and `server.dc1.consul`.
    pub fn server() -> Self {
        ["server.dc1.consul", "localhost", "127.0.0.1", "::1"]
            .into_iter()
            .fold(Self::new("server.global.nomad"), Self::name)
    }

    /// Adds a DNS name, an IP address or a URI.
    pub fn name(mut self, name: &str) -> Self {
        self.names.push(name.into());
        self
    }

    /// Expires this long from now, rounded down to a second.
    pub fn lifetime(self, lifetime: Duration) -> Self {
        Self { not_after: (std::time::SystemTime::now() + lifetime).into(), ..self }
    }

    /// Is valid between these times.
    pub fn valid(self, not_before: Timestamp, not_after: Timestamp) -> Self {
        Self { not_before, not_after, ..self }
    }

    /// May not be used by a client.
    pub fn server_only(self) -> Self {
        Self { client_auth: false, ..self }
    }
}

/// A certificate with its key.
#[derive(Clone)]
pub struct Issued {
    certificate: Certificate,
    leaf_pem: String,
    intermediates_pem: String,
    key_pem: String,
}

impl Issued {
    /// The certificate, parsed.
    pub fn certificate(&self) -> &Certificate {
        &self.certificate
    }

    /// Its serial, as [`Certificate::serial`] writes it.
    pub fn serial(&self) -> &str {
        self.certificate.serial()
    }

    /// The certificate alone.
    pub fn leaf_pem(&self) -> &str {
        &self.leaf_pem
    }

    /// The certificate and its intermediates.
    pub fn chain_pem(&self) -> String {
        format!("{}{}", self.leaf_pem, self.intermediates_pem)
    }

    /// The key, as PKCS#8.
    pub fn key_pem(&self) -> &str {
        &self.key_pem
    }

    /// A plain rustls client configuration that is fixed to this certificate and trusts `ca_pem`.
    pub fn client_config(&self, ca_pem: &str) -> ClientConfig {
        let (chain, key) = self.der();
        let builder = ClientConfig::builder_with_provider(default_provider())
            .with_safe_default_protocol_versions();
        let builder =
            builder.expect("the provider is complete").with_root_certificates(roots(ca_pem));
        builder.with_client_auth_cert(chain, key).expect("the key matches")
    }

    pub(super) fn der(&self) -> (Vec<CertificateDer<'static>>, PrivateKeyDer<'static>) {
        (
            certificates(&self.chain_pem()),
            PrivateKeyDer::from_pem_slice(self.key_pem.as_bytes()).expect("rcgen writes PEM"),
        )
    }
}

impl fmt::Debug for Issued {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Issued").field(&self.certificate).finish()
    }
}

pub(crate) fn roots(pem: &str) -> Arc<RootCertStore> {
    let mut store = RootCertStore::empty();
    store.add_parsable_certificates(certificates(pem));
    Arc::new(store)
}

pub(crate) fn certificates(pem: &str) -> Vec<CertificateDer<'static>> {
    CertificateDer::pem_slice_iter(pem.as_bytes())
        .collect::<Result<_, _>>()
        .expect("the text is PEM")
}

fn params(
    common_name: &str,
    names: Vec<String>,
    not_before: Timestamp,
    not_after: Timestamp,
) -> CertificateParams {
    let mut params = CertificateParams::new(names).expect("the names are ASCII");
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, common_name);
    params.serial_number = Some(fastrand::u64(1 << 60..1 << 63).into());
    params.not_before = std::time::SystemTime::from(not_before).into();
    params.not_after = std::time::SystemTime::from(not_after).into();
    params
}

fn from_now(seconds: i64) -> Timestamp {
    Timestamp::from_unix(Timestamp::now().unix() + seconds)
}

const YEAR: i64 = 365 * 86_400;
