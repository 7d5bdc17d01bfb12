//! Has Vault issue a leaf, and checks that it is the one that was asked for.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::SystemTime;

use super::job::{Issuing, Job};
use super::key_choice::KeyChoice;
use super::plan::time::Time;
use super::probes::TrialReport;
use super::set::{LeafMetadata, to_pem};
use crate::config::pki::PkiSettings;
use crate::error::call::Error;
use crate::error::finding::{Fault, LoadError};
use crate::error::kind::ErrorKind;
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
/// what was expected, and `in_use` is the leaf to replace. An error says whether a leaf was issued.
pub(super) async fn issue(
    job: &Job,
    issuing: &Issuing,
    issuer: Option<String>,
    in_use: Option<&Certificate>,
    mut metadata: LeafMetadata,
) -> Result<IssuedLeaf, Error> {
    let signed = sign(job, issuing, issuer, in_use).await?;
    let unusable = |finding| Error::from(LoadError::new("the new certificate", finding));
    let at = SystemTime::now();
    let Signed { key, chain, lease_end, clock_lag } = signed;
    let cert = to_pem(chain.iter().filter(|link| !link.is_self_signed()));
    let cert = NamedBytes::new(issuing.names.cert_in(&issuing.out), cert);
    let key = NamedBytes::new("the new key", key.as_bytes());
    let material = Material {
        cert: Some(cert.clone()),
        key: Some(key.clone()),
        roots: vec![NamedBytes::new("Vault's chain", to_pem(chain.last()))],
        ..Material::default()
    };
    let parsed =
        blocking(move || Generation::parse(&material, default_provider(), at.into())).await;
    let keys = parsed.map_err(|finding| unusable(finding).processed(true))?;
    // The planner waits for one that is not valid yet.
    let faults = keys.date_faults(at.into());
    if let Some(fault) = faults.into_iter().find(|it| it.fault() != Fault::NotYetValid) {
        return Err(unusable(fault).processed(true));
    }
    if !has_names(&chain[0], &issuing.asked) {
        let names = chain[0].names();
        let why = format!(
            "Vault has given other names than were asked for: {}. Fix: check the role",
            if names.is_empty() { "none".into() } else { format!("[{}]", names.join(", ")) }
        );
        return Err(Error::new(ErrorKind::Rejected, why));
    }
    metadata.fingerprint = Some(Digest::of(chain[0].der()));
    metadata.intermediates = keys.intermediates().len();
    metadata.issued_at = Some(Timestamp::from(at).unix());
    metadata.clock_lag = clock_lag;
    metadata.lease_ends_at = lease_end.map(Timestamp::unix);
    Ok(IssuedLeaf { at: at.into(), chain, keys: Arc::new(keys), cert, key, metadata, trial: None })
}

async fn sign(
    job: &Job,
    issuing: &Issuing,
    issuer: Option<String>,
    in_use: Option<&Certificate>,
) -> Result<Signed, Error> {
    let vault = issuing.session.for_issuing().await.map_err(Error::unprocessed)?;
    let mut pki = issuing.asked.request(&vault)?.role;
    pki.issuer = issuer.or(pki.issuer);
    let signed = match job.settings.key_type {
        Some(key_type) => pki.sign(key_type).await,
        None => {
            let choice = KeyChoice::new(issuing, in_use).await;
            pki.sign_as_role_wants(&mut choice.first(), |wanted| choice.allow(wanted)).await
        }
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
    let mut names = [leaf.names(), leaf.emails().to_vec()].concat();
    if !asked.common_name.is_ascii() {
        // It adds such a common name in punycode.
        let wanted = others(&asked.further_names());
        names.retain(|name| !name.contains("xn--") || wanted.contains(&plain(name)));
    }
    leaf.common_name().unwrap_or_default().eq_ignore_ascii_case(&asked.common_name)
        && others(&names) == others(&asked.further_names())
}
