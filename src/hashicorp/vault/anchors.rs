//! Which CAs of a PKI mount to trust. Routes and `renew` share this rule.
//!
//! Who trusts a root also admits the holders of every other CA under it. So trust that was found to
//! end at an intermediate stays at that level.

use crate::identity::certificate::Certificate;
use crate::util::digest::Digest;
use crate::util::time::Timestamp;

/// How far up the chains of a PKI mount to trust.
///
/// If none is chosen, it is `Issuer` where the CAs that you trust already end at one of the mount's
/// intermediates, and otherwise `Root`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Deserialize, serde::Serialize)]
#[cfg_attr(feature = "commands", derive(clap::ValueEnum))]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum TrustLevel {
    /// The CAs that sign for this mount.
    Issuer,
    /// The roots above them, and so every other CA under those roots.
    Root,
}

/// What a decision needs to know of a CA's certificate.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Ca {
    pub(crate) id: Digest,
    pub(crate) subject: Digest,
    /// It is self-signed.
    pub(crate) is_root: bool,
    pub(crate) not_after: Timestamp,
}

/// One issuer of a mount.
#[derive(Clone, Debug)]
pub(crate) struct Issuer {
    /// Itself, and then its chain as Vault has it.
    pub(crate) chain: Vec<Ca>,
    /// The certificates at which that chain ends.
    pub(crate) tops: Vec<Ca>,
    /// Each known CA under which its leaves verify.
    pub(crate) anchors: Vec<Ca>,
    /// It is known to have a key. A root that came with an intermediate's chain has none.
    pub(crate) can_sign: bool,
    /// It was signed a moment ago, so its root may be imported in another moment.
    pub(crate) is_brand_new: bool,
    /// It signs for our role.
    pub(crate) is_in_use: bool,
}

/// The CAs to trust besides `held`. `ours` are the anchors of the leaf in use.
pub(crate) fn cas_to_add(
    level: Option<TrustLevel>,
    held: &[Ca],
    ours: &[Ca],
    issuers: &[&Issuer],
) -> Vec<Ca> {
    // The anchors of each chain whose trust ends at an intermediate.
    let mut confined = Vec::new();
    if ends_at_intermediate(ours, held) {
        confined.extend_from_slice(ours);
    }
    for issuer in issuers {
        if ends_at_intermediate(&issuer.anchors, held) {
            confined.extend_from_slice(&issuer.anchors);
        }
    }
    let found = if confined.is_empty() { TrustLevel::Root } else { TrustLevel::Issuer };
    let tops = issuers.iter().flat_map(|issuer| &issuer.tops);
    let offered: Vec<Ca> = tops.filter(|top| top.is_root).copied().collect();
    let mut added = Vec::new();
    for issuer in issuers {
        let is_trusted = has_any(held, &issuer.anchors);
        match level.unwrap_or(found) {
            TrustLevel::Root => {
                // Vault's chain may stop below a root that is kept offline. The intermediate then
                // stands in for its root, unless that root may come in a moment.
                let has_root = is_trusted || has_any(&offered, &issuer.anchors);
                let needs_stand_in = !has_root && (issuer.is_in_use || !issuer.is_brand_new);
                for top in &issuer.tops {
                    if top.is_root || needs_stand_in {
                        added.push(*top);
                    }
                }
            }
            TrustLevel::Issuer => {
                let Some(ca) = issuer.chain.first() else { continue };
                let signs = issuer.is_in_use || (issuer.can_sign && !ca.is_root);
                if signs && !is_trusted && !has(&confined, ca.id) {
                    added.push(*ca);
                }
            }
        }
    }
    added.retain(|ca| !has(held, ca.id));
    added.sort_by_key(|ca| ca.id);
    added.dedup();
    added
}

/// Whether a CA that was taken from the mount stays, beside `others`. `issuers` must be all that the
/// mount has, so deleting an issuer ends the trust in it.
pub(crate) fn mount_needs(ca: Digest, others: &[Ca], issuers: &[Issuer]) -> bool {
    for issuer in issuers {
        if has(&issuer.chain, ca) || is_only_anchor(ca, others, &issuer.anchors) {
            return true;
        }
    }
    false
}

/// Whether a chain with these `anchors` verifies under `ca`, and under none of `others`.
pub(crate) fn is_only_anchor(ca: Digest, others: &[Ca], anchors: &[Ca]) -> bool {
    has(anchors, ca) && !has_any(others, anchors)
}

pub(crate) fn has(cas: &[Ca], id: Digest) -> bool {
    for ca in cas {
        if ca.id == id {
            return true;
        }
    }
    false
}

pub(crate) fn has_any(cas: &[Ca], others: &[Ca]) -> bool {
    for other in others {
        if has(cas, other.id) {
            return true;
        }
    }
    false
}

fn ends_at_intermediate(anchors: &[Ca], held: &[Ca]) -> bool {
    let mut is_trusted = false;
    for anchor in anchors {
        if has(held, anchor.id) {
            if anchor.is_root {
                return false;
            }
            is_trusted = true;
        }
    }
    is_trusted
}

/// The CA certificates that are known, from which the facts above are worked out.
#[derive(Default)]
pub(crate) struct CaPool(Vec<(Ca, Certificate)>);

impl CaPool {
    pub(crate) fn add<'a>(&mut self, all: impl IntoIterator<Item = &'a Certificate>) -> Vec<Ca> {
        let mut added = Vec::new();
        for certificate in all {
            let known = self.0.iter().find(|(_, known)| known == certificate);
            let ca = known.map(|(ca, _)| *ca).unwrap_or_else(|| Ca {
                id: Digest::of(certificate.der()),
                subject: Digest::of(certificate.raw_subject()),
                is_root: certificate.is_self_signed(),
                not_after: certificate.not_after(),
            });
            if known.is_none() {
                self.0.push((ca, certificate.clone()));
            }
            added.push(ca);
        }
        added
    }

    pub(crate) fn certificate(&self, id: Digest) -> Option<&Certificate> {
        self.0.iter().find(|(ca, _)| ca.id == id).map(|(_, certificate)| certificate)
    }

    /// Each CA under which a peer that presents `chain` would verify.
    pub(crate) fn anchors_of(&self, chain: &[Certificate]) -> Vec<Ca> {
        let mut anchors = Vec::new();
        for (ca, certificate) in &self.0 {
            if chain.iter().any(|link| link == certificate || link.is_issued_by(certificate)) {
                anchors.push(*ca);
            }
        }
        anchors
    }

    /// `chain` begins with the issuer. Add all the other CAs first.
    pub(crate) fn issuer(&mut self, chain: &[Certificate], can_sign: bool) -> Issuer {
        let cas = self.add(chain);
        let mut anchors = self.anchors_of(chain);
        for (ca, other) in &self.0 {
            // A CA that was cross-signed or issued again has several certificates for one key.
            let is_twin = chain.first().is_some_and(|issuer| {
                issuer.raw_subject() == other.raw_subject()
                    && issuer.raw_public_key() == other.raw_public_key()
            });
            if is_twin && !has(&anchors, ca.id) {
                anchors.push(*ca);
            }
        }
        let mut tops = Vec::new();
        for (ca, link) in cas.iter().zip(chain) {
            if ca.is_root || !chain.iter().any(|above| link.is_issued_by(above)) {
                tops.push(*ca);
            }
        }
        let age = |issuer: &Certificate| Timestamp::now().unix() - issuer.not_before().unix();
        let is_brand_new = chain.first().is_some_and(|issuer| age(issuer) < BRAND_NEW_SECONDS);
        Issuer { chain: cas, tops, anchors, can_sign, is_brand_new, is_in_use: false }
    }
}

/// Vault dates a certificate 30 s back.
const BRAND_NEW_SECONDS: i64 = 45;
