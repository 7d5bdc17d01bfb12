//! Has Vault issue a leaf, and checks that it is the one that was asked for.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::SystemTime;

use super::job::{Issuing, Job};
use super::plan::time::Time;
use super::probes::TrialReport;
use super::set::{FILE_NAMES, LeafMetadata, to_pem};
use crate::config::pki::PkiSettings;
use crate::error::call::Error;
use crate::error::finding::LoadError;
use crate::error::kind::ErrorKind;
use crate::hashicorp::vault::dialect::KeyType;
use crate::hashicorp::vault::signing::Signed;
use crate::identity::certificate::Certificate;
use crate::identity::generation::Generation;
use crate::identity::material::Material;
use crate::identity::provider::default_provider;
use crate::util::digest::Digest;
use crate::util::named_bytes::NamedBytes;
use crate::util::task::blocking;
use crate::util::time::Timestamp;

/// Issued and not yet written. It is kept, so that a retry does not ask Vault for another.
pub(super) struct IssuedLeaf {
    pub(super) at: Time,
    /// The leaf, and then its issuers as Vault gave them.
    pub(super) chain: Vec<Certificate>,
    /// Trusts the top of that chain.
    pub(super) keys: Arc<Generation>,
    pub(super) cert: NamedBytes,
    pub(super) key: NamedBytes,
    pub(super) metadata: LeafMetadata,
    pub(super) trial: Option<TrialReport>,
}

/// `issuer` is Vault's name for the one to sign with, if that is not the role's. `metadata` has
/// what was expected, and the type of key to begin with. An error says whether a leaf was issued.
pub(super) async fn issue(
    job: &Job,
    issuing: &Issuing,
    issuer: Option<String>,
    mut metadata: LeafMetadata,
) -> Result<IssuedLeaf, Error> {
    let signed = sign(job, issuing, issuer, &mut metadata).await.map_err(Error::unprocessed)?;
    let unusable = |finding| Error::from(LoadError::new("the new certificate", finding));
    let at = SystemTime::now();
    let Signed { key, chain, lease_end } = signed;
    let cert = to_pem(chain.iter().filter(|link| !link.is_self_signed()));
    let cert = NamedBytes::new(issuing.out.join(FILE_NAMES[0]), cert);
    let key = NamedBytes::new(issuing.out.join(FILE_NAMES[1]), key.as_bytes());
    let material = Material {
        cert: Some(cert.clone()),
        key: Some(key.clone()),
        roots: vec![NamedBytes::new("Vault's chain", to_pem(chain.last()))],
        ..Material::default()
    };
    let parsed =
        blocking(move || Generation::parse(&material, default_provider(), at.into())).await;
    let keys = parsed.map_err(|finding| unusable(finding).processed(true))?;
    if let Some(fault) = keys.date_faults(at.into()).into_iter().next() {
        return Err(unusable(fault).processed(true));
    }
    if !has_names(&chain[0], &issuing.asked) {
        let why = format!(
            "Vault has given other names than were asked for: [{}]. Fix: check the role",
            chain[0].names().join(", ")
        );
        return Err(Error::new(ErrorKind::Rejected, why));
    }
    metadata.fingerprint = Some(Digest::of(chain[0].der()));
    metadata.intermediates = keys.intermediates().len();
    metadata.issued_at = Some(Timestamp::from(at).unix());
    metadata.lease_ends_at = lease_end.map(Timestamp::unix);
    Ok(IssuedLeaf { at: at.into(), chain, keys: Arc::new(keys), cert, key, metadata, trial: None })
}

async fn sign(
    job: &Job,
    issuing: &Issuing,
    issuer: Option<String>,
    metadata: &mut LeafMetadata,
) -> Result<Signed, Error> {
    let mut pki = issuing.asked.request(&issuing.session.for_issuing().await?)?.role;
    pki.issuer = issuer.or(pki.issuer);
    let signed = match job.settings.key_type {
        Some(key_type) => pki.sign(key_type).await,
        None => pki.sign_as_role_wants(metadata.key_type.get_or_insert(KeyType::P256)).await,
    };
    if signed.as_ref().is_err_and(|error| error.kind() == ErrorKind::TokenDead) {
        issuing.session.drop_dead_token().await;
    }
    signed
}

/// Vault adds the common name to the others only if it has the form of one.
pub(super) fn has_names(leaf: &Certificate, asked: &PkiSettings) -> bool {
    let plain = |name: &String| {
        name.parse::<IpAddr>().map_or(name.to_ascii_lowercase(), |ip| ip.to_canonical().to_string())
    };
    let others = |names: &[String]| {
        BTreeSet::from_iter(
            names.iter().map(plain).filter(|name| *name != plain(&asked.common_name)),
        )
    };
    leaf.common_name().is_some_and(|name| name.eq_ignore_ascii_case(&asked.common_name))
        && others(&leaf.names()) == others(&asked.further_names())
}

pub(super) fn has_key_type(leaf: &Certificate, asked: KeyType) -> bool {
    let name = match asked {
        KeyType::P256 => "ECDSA P-256",
        KeyType::P384 => "ECDSA P-384",
        KeyType::P521 => "ECDSA P-521",
        KeyType::Ed25519 => "Ed25519",
        KeyType::Rsa2048 => "RSA 2048",
        KeyType::Rsa3072 => "RSA 3072",
        KeyType::Rsa4096 => "RSA 4096",
    };
    leaf.key_type() == name
}
