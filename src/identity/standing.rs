//! Whether the CAs and revocation lists of now vouch for a peer's chain. Names play no part here.

use std::cell::Cell;

use rustls::CertificateError;
use rustls::pki_types::{CertificateDer, UnixTime};
use webpki::{EndEntityCert, KeyUsage, VerifiedPath};

use super::certificate::Certificate;
use super::crl::Revocation;
use super::roots::Purpose;
use super::trust::Trust;
use super::validity::Validity;
use crate::util::time::Timestamp;

/// What has become of a peer since its handshake.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Standing {
    /// At least up to and including this second.
    TrustedUntil(Timestamp),
    /// Only a date in its chain speaks against it.
    Expired,
    /// It is revoked, or its CA is gone.
    Distrusted,
}

/// The certificates that a peer has presented.
#[derive(Clone, Copy)]
pub(crate) struct Presented<'a> {
    pub(crate) leaf: &'a CertificateDer<'a>,
    pub(crate) intermediates: &'a [CertificateDer<'a>],
    pub(crate) purpose: Purpose,
}

impl Trust {
    /// The second half of a handshake's verdict, for a chain that rustls has passed.
    pub(crate) fn check_revocation(
        &self,
        chain: Presented<'_>,
        now: UnixTime,
    ) -> Result<(), CertificateError> {
        if self.crls.is_empty() {
            return Ok(());
        }
        self.vouch_for(chain, now, |root| root.contains(Timestamp::from_rustls(now))).map(drop)
    }

    /// A second up to which no date can speak against a chain that has passed since `began`. It
    /// verifies nothing, and so may be too early.
    pub(crate) fn first_expiry(&self, chain: Presented<'_>, began: Timestamp) -> Timestamp {
        let issuers = chain.intermediates.iter().filter_map(|der| Certificate::expiry_of(der));
        let issuers = issuers.chain(self.certificates().map(Certificate::not_after));
        // An issuer that had expired before has played no part.
        let leaf = Certificate::expiry_of(chain.leaf).unwrap_or(began);
        issuers.filter(|end| *end >= began).fold(leaf, Ord::min)
    }

    /// Of a chain that passed at `verified_at`.
    pub(crate) fn standing_of(
        &self,
        chain: Presented<'_>,
        verified_at: UnixTime,
        now: UnixTime,
    ) -> Standing {
        let now = now.max(verified_at);
        let second = Timestamp::from_rustls(now);
        if let Some(pinned) = self.pinned(chain.leaf).filter(|_| chain.purpose == Purpose::Servers)
        {
            return match pinned.not_after() {
                _ if self.revokes(pinned, &[]) => Standing::Distrusted,
                end if end < second => Standing::Expired,
                end => Standing::TrustedUntil(end),
            };
        }
        // A root that was issued again with a later start still has the key that vouched for it.
        match self.vouch_for(chain, now, |root| second <= root.not_after()) {
            Ok(end) => Standing::TrustedUntil(end),
            Err(_) if self.vouch_for(chain, verified_at, |_| true).is_ok() => Standing::Expired,
            Err(_) => Standing::Distrusted,
        }
    }

    /// Has webpki find a path on which nothing is revoked, and returns when that path expires.
    fn vouch_for(
        &self,
        chain: Presented<'_>,
        time: UnixTime,
        is_wanted_root: impl Fn(Validity) -> bool,
    ) -> Result<Timestamp, CertificateError> {
        let leaf =
            EndEntityCert::try_from(chain.leaf).map_err(|_| CertificateError::BadEncoding)?;
        let intermediates = self.without_rejected(chain.intermediates, chain.purpose);
        let roots = self.store(chain.purpose, &is_wanted_root);
        let usage = match chain.purpose {
            Purpose::Servers => KeyUsage::server_auth(),
            Purpose::Clients => KeyUsage::client_auth(),
        };
        let verdict = Cell::new(Err(CertificateError::UnknownIssuer));
        let judge = |path: &VerifiedPath<'_>| {
            let judged = self.judge_path(path, &is_wanted_root);
            let go_on = if judged.is_ok() { Ok(()) } else { Err(webpki::Error::CertRevoked) };
            verdict.set(judged);
            go_on
        };
        let algorithms = self.provider.signature_verification_algorithms.all;
        let found = leaf.verify_for_usage(
            algorithms,
            &roots.roots,
            &intermediates,
            time,
            usage,
            None,
            Some(&judge),
        );
        match (found, verdict.into_inner()) {
            (Ok(_), verdict) | (Err(_), verdict @ Err(_)) => verdict,
            (Err(_), Ok(_)) => Err(CertificateError::UnknownIssuer),
        }
    }

    fn judge_path(
        &self,
        path: &VerifiedPath<'_>,
        is_wanted_root: impl Fn(Validity) -> bool,
    ) -> Result<Timestamp, CertificateError> {
        let mut links = Vec::new();
        for link in [&**path.end_entity()].into_iter().chain(path.intermediate_certificates()) {
            links.push(Certificate::parse(&link.der()).ok_or(CertificateError::BadEncoding)?.0);
        }
        let roots = self.roots().filter(|root| root.anchor.as_ref() == Some(path.anchor()));
        let roots = roots.map(|root| &root.certificate).filter(|it| is_wanted_root(it.validity()));
        let root =
            roots.max_by_key(|root| root.not_after()).ok_or(CertificateError::UnknownIssuer)?;
        links.push(root.clone());
        for (link, issuer) in links.iter().zip(&links[1..]) {
            match self.crls.status(link, Some(issuer), &self.provider) {
                Revocation::NotListed => {}
                Revocation::Revoked => return Err(CertificateError::Revoked),
                Revocation::Unverifiable => return Err(CertificateError::UnknownRevocationStatus),
            }
        }
        Ok(links.iter().map(Certificate::not_after).fold(Timestamp::MAX, Ord::min))
    }
}
