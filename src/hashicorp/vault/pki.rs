//! Vault's PKI engine as the source of a keyloader.

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use hyper::Method;
use rcgen::{CertificateParams, DistinguishedName, DnType, KeyPair, RsaKeySize};
use serde_json::json;
use zeroize::Zeroizing;

use super::client::Vault;
use super::dialect::{Complaint, KeyType};
use super::grant::CALL_TIMEOUT;
use super::secret::log_warnings;
use crate::error::call::Error;
use crate::error::finding::{Finding, LoadError};
use crate::error::kind::ErrorKind;
use crate::hashicorp::api::escape_name;
use crate::hashicorp::wire::record;
use crate::identity::certificate::Certificate;
use crate::identity::chain::certificates_in;
use crate::identity::keyloader::Keyloader;
use crate::identity::material::Material;
use crate::identity::store::Store;
use crate::refresh::deadline::ReadDeadline;
use crate::source::credentials::Credentials;
use crate::source::files::paths::Files;
use crate::source::issued::{Issuer, keep_issued};
use crate::util::named_bytes::NamedBytes;
use crate::util::task::blocking;
use crate::util::time::Timestamp;

impl Vault {
    /// Begins an identity that this client has signed at `<mount>/sign/<role>`.
    ///
    /// This client keeps its own identity and token, so an expired certificate can never block
    /// its own renewal.
    ///
    /// ```no_run
    /// # async fn run(bootstrap: freshtls::Vault) -> Result<(), freshtls::Error> {
    /// let keys = bootstrap.pki("pki", "nomad-client", "client.global.nomad").start().await?;
    /// # Ok(()) }
    /// ```
    pub fn pki(&self, mount: &str, role: &str, common_name: &str) -> Pki {
        Pki {
            vault: self.clone(),
            mount: mount.trim_matches('/').into(),
            role: role.into(),
            common_name: common_name.into(),
            alt_names: Vec::new(),
            ttl: None,
            extra_ca: None,
            name: "vault-pki".into(),
            sighup: false,
        }
    }
}

/// Sets up a [`Keyloader`] whose key is made in memory and signed by Vault.
///
/// It trusts the roots of all the mount's issuers, and keeps each until it expires, so a new
/// issuer never drops a root that peers still use.
#[derive(Clone, Debug)]
#[must_use]
pub struct Pki {
    vault: Vault,
    mount: String,
    role: String,
    common_name: String,
    alt_names: Vec<String>,
    ttl: Option<Duration>,
    extra_ca: Option<Files>,
    name: String,
    sighup: bool,
}

impl Pki {
    /// Adds a DNS name, an IP address or a URI.
    pub fn alt_name(mut self, name: impl Into<String>) -> Self {
        self.alt_names.push(name.into());
        self
    }

    /// The lifetime to ask for. Default: the role's.
    pub fn ttl(self, ttl: Duration) -> Self {
        Self { ttl: Some(ttl), ..self }
    }

    /// Also trusts a CA file or directory, which is read again at each renewal.
    pub fn also_trust(self, ca: impl Into<PathBuf>) -> Self {
        Self { extra_ca: Some(Files::trust_only(ca)), ..self }
    }

    /// The name in logs and metrics. Default: `vault-pki`.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: name.into(), ..self }
    }

    /// Also gets a new certificate on SIGHUP. See
    /// [`KeyloaderBuilder::reload_on_sighup`](crate::KeyloaderBuilder::reload_on_sighup).
    pub fn reload_on_sighup(self) -> Self {
        Self { sighup: true, ..self }
    }

    /// Gets the first certificate, and a new one with a new key at about two thirds of each
    /// lifetime, or on [`Keyloader::reload`]. Through an outage the current one stays in use.
    /// The key is P-256 unless the role demands another type.
    ///
    /// # Errors
    /// When the first certificate cannot be had.
    pub async fn start(self) -> Result<Keyloader, Error> {
        let (name, sighup) = (self.name.clone(), self.sighup);
        let mut requester = Requester {
            pki: self,
            key_type: KeyType::P256,
            roots: Vec::new(),
            deadline: ReadDeadline::default(),
        };
        Ok(keep_issued(&name, requester.fetch().await?, requester, sighup).await?)
    }
}

struct Requester {
    pki: Pki,
    key_type: KeyType,
    roots: Vec<Certificate>,
    deadline: ReadDeadline,
}

impl Issuer for Requester {
    async fn fetch(&mut self) -> Result<Credentials, Error> {
        let subject = Store::subject(&self.pki.name);
        let failed = |finding| LoadError::new(&subject, finding);
        // First, so that a fault here does not have Vault issue a certificate at each retry.
        let extra_ca = self.read_extra_ca().await.map_err(failed)?;
        let mut tried = Vec::new();
        let (key, signed) = loop {
            tried.push(self.key_type);
            match self.sign().await {
                Ok(signed) => break signed,
                // Reading the role would need another right, but its refusal says what it wants.
                Err(error) => match Complaint::of(&error) {
                    Some(Complaint::WantsKey(wanted)) if !tried.contains(&wanted) => {
                        self.key_type = wanted
                    }
                    _ => return Err(error),
                },
            }
        };
        let chain =
            if signed.ca_chain.is_empty() { vec![signed.issuing_ca] } else { signed.ca_chain };
        let others =
            tokio::time::timeout(ISSUERS_TIMEOUT, self.issuer_chains()).await.unwrap_or_default();
        let now = Timestamp::now();
        self.roots.retain(|root| root.not_after() > now);
        for root in others.iter().chain([&chain]).flat_map(|chain| tops(chain)) {
            if !self.roots.contains(&root) {
                self.roots.push(root);
            }
        }

        let origin = format!("vault:{}/sign/{}", self.pki.mount, self.pki.role);
        let mut credentials = Credentials::new()
            .certificate([vec![signed.certificate], chain].concat().join("\n"), key.as_slice())
            .crypto_provider(self.pki.vault.keyloader().current().provider().clone());
        for root in &self.roots {
            credentials = credentials.ca(root.der().as_ref());
        }
        Ok(credentials.origin(&origin).also_trusting(extra_ca))
    }

    async fn outdated(&mut self) {
        std::future::pending().await
    }
}

impl Requester {
    async fn read_extra_ca(&mut self) -> Result<Material, Finding> {
        let Some(files) = self.pki.extra_ca.clone() else { return Ok(Material::default()) };
        self.deadline.run(&files.paths(), move || files.read()).await.flatten()
    }

    async fn sign(&self) -> Result<(Zeroizing<Vec<u8>>, Signed), Error> {
        let (pki, key_type, common_name) = (&self.pki, self.key_type, self.pki.common_name.clone());
        let kind = |name: &str| {
            if name.contains("://") {
                "uri_sans"
            } else if name.parse::<IpAddr>().is_ok() {
                "ip_sans"
            } else {
                "alt_names"
            }
        };
        let names = pki.alt_names.clone();
        let made = blocking(move || signing_request(key_type, &common_name, names)).await;
        let (key, csr) = made
            .map_err(|error| Error::invalid(format!("cannot make a signing request: {error}")))?;
        // A role takes the names from the request or from these fields, by its `use_csr_sans`.
        let mut body = json!({"csr": csr, "common_name": pki.common_name});
        for field in ["alt_names", "ip_sans", "uri_sans"] {
            body[field] = pki
                .alt_names
                .iter()
                .filter(|name| kind(name) == field)
                .cloned()
                .collect::<Vec<_>>()
                .join(",")
                .into();
        }
        if let Some(ttl) = pki.ttl {
            body["ttl"] = format!("{}s", ttl.as_secs().max(1)).into();
        }
        let request = pki
            .vault
            .escaped(Method::POST, escape_name(&format!("{}/sign/{}", pki.mount, pki.role)));
        let Reply { data, warnings } =
            request.json(&body).repeatable().timeout(CALL_TIMEOUT).send().await?.json()?;
        log_warnings(&warnings);
        if data.certificate.is_empty() {
            return Err(Error::new(
                ErrorKind::InvalidReply,
                "Vault's reply holds no certificate. Fix: check the mount's type",
            ));
        }
        Ok((key, data))
    }

    /// Peers may be under another issuer of the mount, before us or after us. Vault before 1.11
    /// has no such list, and then the roots that we have met must do.
    async fn issuer_chains(&self) -> Vec<Vec<String>> {
        let (vault, mount) = (self.pki.vault.with_optional_token(None), &self.pki.mount);
        let mut chains = Vec::new();
        for id in vault
            .list(&format!("{mount}/issuers"))
            .await
            .unwrap_or_default()
            .iter()
            .take(MAX_ISSUERS)
        {
            let issuer = vault.read::<Signed>(&format!("{mount}/issuer/{id}/json")).await;
            chains.extend(issuer.ok().flatten().map(|issuer| issuer.data.ca_chain));
        }
        chains
    }
}

/// The certificates of a chain that no other in it has issued: its roots, or else its top.
fn tops(chain: &[String]) -> Vec<Certificate> {
    let all = certificates_in(&NamedBytes::new("", chain.join("\n")), None).unwrap_or_default();
    let is_top = |each: &&Certificate| {
        each.is_self_signed() || !all.iter().any(|issuer| each.is_issued_by(issuer))
    };
    all.iter().filter(is_top).cloned().collect()
}

fn signing_request(
    key_type: KeyType,
    common_name: &str,
    names: Vec<String>,
) -> Result<(Zeroizing<Vec<u8>>, String), rcgen::Error> {
    let (uris, names): (Vec<_>, Vec<_>) = names.into_iter().partition(|name| name.contains("://"));
    let mut params = CertificateParams::new(names)?;
    for uri in uris {
        params.subject_alt_names.push(rcgen::SanType::URI(uri.try_into()?));
    }
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, common_name);
    let rsa = |size| KeyPair::generate_rsa_for(&rcgen::PKCS_RSA_SHA256, size);
    let key = Zeroizing::new(match key_type {
        KeyType::P256 => KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256),
        KeyType::P384 => KeyPair::generate_for(&rcgen::PKCS_ECDSA_P384_SHA384),
        KeyType::P521 => KeyPair::generate_for(&rcgen::PKCS_ECDSA_P521_SHA512),
        KeyType::Ed25519 => KeyPair::generate_for(&rcgen::PKCS_ED25519),
        KeyType::Rsa2048 => rsa(RsaKeySize::_2048),
        KeyType::Rsa3072 => rsa(RsaKeySize::_3072),
        KeyType::Rsa4096 => rsa(RsaKeySize::_4096),
    }?);
    Ok((Zeroizing::new(key.serialize_der()), params.serialize_request(&*key)?.pem()?))
}

record! {
    struct Reply {
        "data" data: Signed,
        "warnings" warnings: Vec<String>,
    }

    struct Signed {
        "certificate" certificate: String,
        "issuing_ca" issuing_ca: String,
        "ca_chain" ca_chain: Vec<String>,
    }
}

const MAX_ISSUERS: usize = 32;
const ISSUERS_TIMEOUT: Duration = Duration::from_secs(3);
