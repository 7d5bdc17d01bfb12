//! The calls to Vault's PKI engine.

use std::net::IpAddr;
use std::time::Duration;

use hyper::Method;
use rcgen::{CertificateParams, DistinguishedName, DnType, KeyPair, RsaKeySize};
use serde_json::json;
use zeroize::Zeroizing;

use super::client::Vault;
use super::dialect::{Complaint, KeyType, is_about_unused_names};
use super::grant::CALL_TIMEOUT;
use super::secret::log_warnings;
use crate::error::call::Error;
use crate::error::kind::ErrorKind;
use crate::error::printable::printable;
use crate::hashicorp::api::escape_name;
use crate::hashicorp::wire::record;
use crate::identity::certificate::Certificate;
use crate::identity::chain::certificates_in;
use crate::util::named_bytes::NamedBytes;
use crate::util::task::blocking;

/// A role of a PKI mount, and the certificate to ask it for.
#[derive(Clone, Debug)]
pub(crate) struct PkiRole {
    pub(super) vault: Vault,
    pub(super) mount: String,
    pub(super) role: String,
    pub(super) common_name: String,
    pub(super) alt_names: Vec<String>,
    pub(super) ttl: Option<Duration>,
}

pub(crate) struct Signed {
    /// In PEM.
    pub(crate) key: Zeroizing<String>,
    /// The leaf, and then its issuers as far as Vault knows them.
    pub(crate) chain: Vec<Certificate>,
}

impl PkiRole {
    /// Begins with `key_type`, and leaves there the type that the role has taken.
    pub(crate) async fn sign_as_role_wants(&self, key_type: &mut KeyType) -> Result<Signed, Error> {
        let mut tried = Vec::new();
        loop {
            tried.push(*key_type);
            let outcome = self.sign(*key_type).await;
            // Reading the role would need another right, but its refusal says what it wants.
            match outcome.as_ref().err().and_then(Complaint::of) {
                Some(Complaint::WantsKey(wanted)) if !tried.contains(&wanted) => *key_type = wanted,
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
        let (key, csr) = made
            .map_err(|error| Error::invalid(format!("cannot make a signing request: {error}")))?;
        // A role takes the names from the request or from these fields, by its `use_csr_sans`.
        let mut body = json!({"csr": csr, "common_name": self.common_name});
        for field in ["alt_names", "ip_sans", "uri_sans"] {
            body[field] = self
                .alt_names
                .iter()
                .filter(|name| kind(name) == field)
                .cloned()
                .collect::<Vec<_>>()
                .join(",")
                .into();
        }
        if let Some(ttl) = self.ttl {
            body["ttl"] = format!("{}s", ttl.as_secs().max(1)).into();
        }
        let request = self
            .vault
            .escaped(Method::POST, escape_name(&format!("{}/sign/{}", self.mount, self.role)));
        let Reply { data, mut warnings } =
            request.json(&body).repeatable().timeout(CALL_TIMEOUT).send().await?.json()?;
        warnings.retain(|warning| !is_about_unused_names(warning));
        log_warnings(&warnings);
        let issuers = if data.ca_chain.is_empty() { vec![data.issuing_ca] } else { data.ca_chain };
        let chain = parse(&[vec![data.certificate], issuers].concat());
        if chain.is_empty() {
            return Err(Error::new(
                ErrorKind::InvalidReply,
                "Vault's reply holds no certificate. Fix: check the mount's type",
            ));
        }
        Ok(Signed { key, chain })
    }

    /// The roots of all the mount's issuers, since peers may be under another, before us or after
    /// us. Vault before 1.11 has no such list, and gives none.
    pub(crate) async fn roots(&self) -> Result<Vec<Certificate>, Error> {
        let ids = match self
            .vault
            .with_optional_token(None)
            .list(&format!("{}/issuers", self.mount))
            .await
        {
            Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
            listed => listed?,
        };
        if ids.len() > MAX_ISSUERS {
            tracing::warn!(
                "{} has over {MAX_ISSUERS} issuers, and the rest are not trusted. Fix: tidy it",
                printable(&self.mount)
            );
        }
        let mut roots = Vec::new();
        for id in ids.iter().take(MAX_ISSUERS) {
            roots.extend(tops(&self.issuer_chain(id).await?));
        }
        Ok(roots)
    }

    /// It is empty if there is no such issuer.
    pub(crate) async fn issuer_chain(&self, name: &str) -> Result<Vec<Certificate>, Error> {
        let path = format!("{}/issuer/{name}/json", self.mount);
        let issuer = self.vault.with_optional_token(None).read::<Issuance>(&path).await?;
        Ok(issuer.map(|issuer| parse(&issuer.data.ca_chain)).unwrap_or_default())
    }

    /// The role's settings, or null if the token may not read them.
    #[cfg(feature = "commands")]
    pub(crate) async fn role_settings(&self) -> Result<serde_json::Value, Error> {
        match self.vault.read(&format!("{}/roles/{}", self.mount, self.role)).await {
            Err(error) if error.kind() == ErrorKind::TokenTooWeak => Ok(serde_json::Value::Null),
            role => Ok(role?.map(|role| role.data).unwrap_or_default()),
        }
    }
}

fn parse(chain: &[String]) -> Vec<Certificate> {
    certificates_in(&NamedBytes::new("", chain.join("\n")), None).unwrap_or_default()
}

/// The certificates of a chain that no other in it has issued: its roots, or else its top.
pub(crate) fn tops(all: &[Certificate]) -> Vec<Certificate> {
    let is_top = |each: &&Certificate| {
        each.is_self_signed() || !all.iter().any(|issuer| each.is_issued_by(issuer))
    };
    all.iter().filter(is_top).cloned().collect()
}

fn signing_request(
    key_type: KeyType,
    common_name: &str,
    names: Vec<String>,
) -> Result<(Zeroizing<String>, String), rcgen::Error> {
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
    Ok((Zeroizing::new(key.serialize_pem()), params.serialize_request(&*key)?.pem()?))
}

record! {
    struct Reply {
        "data" data: Issuance,
        "warnings" warnings: Vec<String>,
    }

    struct Issuance {
        "certificate" certificate: String,
        "issuing_ca" issuing_ca: String,
        "ca_chain" ca_chain: Vec<String>,
    }
}

const MAX_ISSUERS: usize = 32;
