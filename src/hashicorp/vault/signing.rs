//! Has a role of Vault's PKI engine sign a new key.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::{Duration, SystemTime};

use hyper::Method;
use hyper::header::DATE;
use rcgen::{CertificateParams, DistinguishedName, DnType, KeyPair, SanType};
use zeroize::Zeroizing;

use super::client::Vault;
use super::dialect::{Complaint, KeyType, is_about_unused_names};
use super::grant::{CALL_TIMEOUT, Term};
use super::secret::log_warnings;
use crate::error::call::Error;
use crate::error::kind::ErrorKind;
use crate::error::printable::printable;
use crate::hashicorp::api::escape_name;
use crate::hashicorp::reply::ApiReply;
use crate::hashicorp::wire::record;
use crate::identity::certificate::Certificate;
use crate::identity::chain::certificates_in;
use crate::util::named_bytes::NamedBytes;
use crate::util::task::blocking;
use crate::util::time::Timestamp;

/// A role of a PKI mount, and the certificate to ask it for.
#[derive(Clone, Debug)]
pub(crate) struct PkiRole {
    pub(super) vault: Vault,
    pub(crate) mount: String,
    pub(crate) role: String,
    /// The issuer to sign with, in place of the role's.
    pub(crate) issuer: Option<String>,
    pub(super) common_name: String,
    pub(super) alt_names: Vec<String>,
    pub(super) ttl: Option<Duration>,
}

pub(crate) struct Signed {
    /// In PEM.
    pub(crate) key: Zeroizing<String>,
    /// The leaf, and then its issuers as far as Vault knows them.
    pub(crate) chain: Vec<Certificate>,
    /// When Vault will revoke it, if the role has tied it to a lease.
    pub(crate) lease_end: Option<Timestamp>,
    /// By how many seconds our clock is behind Vault's. The leaf ends that much sooner than it seems.
    pub(crate) clock_lag: u32,
}

impl PkiRole {
    /// Begins with `key_type`, and leaves there the type that the role has taken. `allow` may object
    /// to a type that the role asks for.
    pub(crate) async fn sign_as_role_wants(
        &self,
        key_type: &mut KeyType,
        allow: impl Fn(KeyType) -> Result<(), Error>,
    ) -> Result<Signed, Error> {
        let mut tried = Vec::new();
        loop {
            tried.push(*key_type);
            let outcome = self.sign(*key_type).await;
            // Reading the role would need another right, but its refusal says what it wants.
            match outcome.as_ref().err().and_then(Complaint::of) {
                Some(Complaint::WantsKey(wanted)) if !tried.contains(&wanted) => {
                    allow(wanted)?;
                    *key_type = wanted;
                }
                _ => return outcome,
            }
        }
    }

    /// Has a new key of this type signed.
    pub(crate) async fn sign(&self, key_type: KeyType) -> Result<Signed, Error> {
        let common_name = self.common_name.clone();
        let kind = |name: &str| {
            if name.contains("://") {
                "uri_sans"
            } else if name.parse::<IpAddr>().is_ok() {
                "ip_sans"
            } else {
                "alt_names"
            }
        };
        let names = self.alt_names.clone();
        let made = blocking(move || signing_request(key_type, &common_name, names)).await;
        let (key, csr) = made.map_err(|error| match error {
            rcgen::Error::KeyGenerationUnavailable => Error::invalid(format!(
                "the role {}/roles/{} wants an RSA or P-521 key, which ring cannot make",
                self.mount, self.role
            ))
            .with_fix(
                "set key_type=ec on the role, or build freshtls with the feature `aws-lc-rs`",
            ),
            other => Error::invalid(format!("cannot make a signing request: {other}")),
        })?;
        // A role takes the names from the request or from these fields, by its `use_csr_sans`.
        let mut body = BTreeMap::from([("csr", csr), ("common_name", self.common_name.clone())]);
        for field in ["alt_names", "ip_sans", "uri_sans"] {
            let names = self.alt_names.iter().filter(|name| kind(name) == field);
            body.insert(field, names.cloned().collect::<Vec<_>>().join(","));
        }
        if let Some(ttl) = self.ttl {
            body.insert("ttl", format!("{}s", ttl.as_secs().max(1)));
        }
        let mut reply = self.send(&body).await;
        if let Some(Complaint::IssuerEnds(end)) = reply.as_ref().err().and_then(Complaint::of) {
            let fix = "give the mount a new issuer, and make that its default";
            let mount = printable(&self.mount);
            if end <= Timestamp::now() {
                let why = format!("the issuer of {mount} has expired at {end}");
                return Err(Error::new(ErrorKind::Rejected, why).with_fix(fix).unprocessed());
            }
            tracing::warn!(
                "the issuer of {mount} ends at {end}, and so will the certificate. Fix: {fix}"
            );
            body.remove("ttl");
            body.insert("not_after", end.to_string());
            reply = self.send(&body).await;
        }
        let reply = reply.map_err(|error| self.explain(error))?;
        let date = reply.headers().get(DATE).and_then(|date| date.to_str().ok());
        let lag = date.and_then(|date| httpdate::parse_http_date(date).ok());
        let lag = lag.and_then(|date| date.duration_since(SystemTime::now()).ok());
        let clock_lag = lag.map_or(0, |lag| u32::try_from(lag.as_secs()).unwrap_or(u32::MAX));
        let Reply { data, mut warnings, lease_id } = reply.json()?;
        warnings.retain(|warning| !is_about_unused_names(warning));
        log_warnings(&warnings);
        let issuers = if data.ca_chain.is_empty() { vec![data.issuing_ca] } else { data.ca_chain };
        let chain = parse_certificates(&[vec![data.certificate], issuers].concat());
        if chain.is_empty() {
            return Err(Error::new(
                ErrorKind::InvalidReply,
                "Vault's reply holds no certificate. Fix: check the mount's type",
            ));
        }
        let lease_end = if lease_id.is_empty() { None } else { self.end_of_lease().await };
        Ok(Signed { key, chain, lease_end, clock_lag })
    }

    /// It is not repeated once Vault may have it, since each repeat could be another certificate.
    async fn send(&self, body: &BTreeMap<&str, String>) -> Result<ApiReply, Error> {
        let request = self.vault.escaped(Method::POST, escape_name(&self.sign_path()));
        request.json(body).timeout(CALL_TIMEOUT).send().await
    }

    /// The path that a policy must allow.
    pub(crate) fn sign_path(&self) -> String {
        match &self.issuer {
            Some(issuer) => format!("{}/issuer/{issuer}/sign/{}", self.mount, self.role),
            None => format!("{}/sign/{}", self.mount, self.role),
        }
    }

    /// A lease ends with the token that fetched it.
    async fn end_of_lease(&self) -> Option<Timestamp> {
        tracing::warn!(
            "the role {} has generate_lease=true, so Vault revokes each certificate when our token \
             ends, and it is renewed before that. Fix: set generate_lease=false",
            printable(format_args!("{}/roles/{}", self.mount, self.role))
        );
        if let Some(end) = self.vault.token().and_then(|token| token.health().expires_at()) {
            return Some(end);
        }
        match self.vault.look_up_own_token().await {
            Ok(token) => Term::new(token.ttl, false).end(),
            Err(error) => {
                tracing::warn!("the end of that token is not known: {error}");
                None
            }
        }
    }

    fn explain(&self, error: Error) -> Error {
        let path = self.sign_path();
        if error.kind() != ErrorKind::TokenTooWeak {
            return if error.is_transient() { error } else { error.within(path) };
        }
        let fix = match (self.vault.token(), &self.issuer) {
            (None, _) => "log in, or give a token (`vault_login`, `vault_token_file`)".into(),
            (Some(_), Some(_)) => format!(
                "give the token's policy `update` on {}/issuer/+/sign/{}",
                self.mount, self.role
            ),
            (Some(_), None) => format!(
                "check the mount's name, and give the token's policy `update` on {path}. A right on \
                 {}/issue/{} is not enough, since the key is made on this host",
                self.mount, self.role
            ),
        };
        error.with_message(format!("Vault denies {path}. Fix: {fix}"))
    }
}

pub(super) fn parse_certificates(chain: &[String]) -> Vec<Certificate> {
    certificates_in(&NamedBytes::new("", chain.join("\n")), None).unwrap_or_default()
}

fn signing_request(
    key_type: KeyType,
    common_name: &str,
    names: Vec<String>,
) -> Result<(Zeroizing<String>, String), rcgen::Error> {
    let mut params = CertificateParams::default();
    for name in names {
        params.subject_alt_names.push(match name.parse() {
            Ok(address) => SanType::IpAddress(address),
            Err(_) if name.contains("://") => SanType::URI(name.try_into()?),
            Err(_) if name.contains('@') => SanType::Rfc822Name(name.try_into()?),
            Err(_) => SanType::DnsName(name.try_into()?),
        });
    }
    params.distinguished_name = DistinguishedName::new();
    if !common_name.is_empty() {
        params.distinguished_name.push(DnType::CommonName, common_name);
    }
    let key = Zeroizing::new(generate(key_type)?);
    Ok((Zeroizing::new(key.serialize_pem()), params.serialize_request(&*key)?.pem()?))
}

fn generate(key_type: KeyType) -> Result<KeyPair, rcgen::Error> {
    #[cfg(feature = "aws-lc-rs")]
    let rsa = |size| KeyPair::generate_rsa_for(&rcgen::PKCS_RSA_SHA256, size);
    match key_type {
        KeyType::P256 => KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256),
        KeyType::P384 => KeyPair::generate_for(&rcgen::PKCS_ECDSA_P384_SHA384),
        KeyType::Ed25519 => KeyPair::generate_for(&rcgen::PKCS_ED25519),
        #[cfg(feature = "aws-lc-rs")]
        KeyType::P521 => KeyPair::generate_for(&rcgen::PKCS_ECDSA_P521_SHA512),
        #[cfg(feature = "aws-lc-rs")]
        KeyType::Rsa2048 => rsa(rcgen::RsaKeySize::_2048),
        #[cfg(feature = "aws-lc-rs")]
        KeyType::Rsa3072 => rsa(rcgen::RsaKeySize::_3072),
        #[cfg(feature = "aws-lc-rs")]
        KeyType::Rsa4096 => rsa(rcgen::RsaKeySize::_4096),
        #[cfg(not(feature = "aws-lc-rs"))]
        KeyType::P521 | KeyType::Rsa2048 | KeyType::Rsa3072 | KeyType::Rsa4096 => {
            Err(rcgen::Error::KeyGenerationUnavailable)
        }
    }
}

record! {
    struct Reply {
        "data" data: Issuance,
        "warnings" warnings: Vec<String>,
        "lease_id" lease_id: String,
    }

    struct Issuance {
        "certificate" certificate: String,
        "issuing_ca" issuing_ca: String,
        "ca_chain" ca_chain: Vec<String>,
    }
}

/// How long a run waits for a certificate that a slow clock does not call valid yet.
pub(crate) const LONGEST_CLOCK_WAIT: Duration = Duration::from_secs(300);
