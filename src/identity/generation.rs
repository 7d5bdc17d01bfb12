use std::fmt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use rustls::crypto::CryptoProvider;
use rustls::sign::CertifiedKey;
#[cfg(any(feature = "http", feature = "nomad"))]
use tokio::time::Instant;
#[cfg(any(feature = "http", feature = "nomad"))]
use tokio_util::sync::CancellationToken;

use super::certificate::Certificate;
use super::chain::Chain;
use super::material::Material;
use super::path::path_to_root;
use super::profile::Profile;
use super::roots::Purpose;
use super::trust::Trust;
use super::update::Update;
use super::validity::Validity;
use crate::error::finding::{Fault, Finding};
use crate::util::time::Timestamp;

/// One validated, immutable version of an identity: chain, key and trust roots.
///
/// Every handshake takes the generation that is current at that moment, whole.
pub struct Generation {
    pub(super) number: u64,
    /// The number of the generation that brought this chain.
    pub(super) chain_number: u64,
    /// Only a fall-back has it.
    #[cfg(any(feature = "http", feature = "nomad"))]
    pub(super) term: Option<FallBackTerm>,
    pub(super) chain: Option<Arc<Chain>>,
    pub(super) trust: Arc<Trust>,
    /// The issuers between the leaf and `anchor`, without cross-signed alternatives.
    path: Vec<Certificate>,
    /// The root that our own chain ends in.
    anchor: Option<Certificate>,
    provider: Arc<CryptoProvider>,
    notes: Vec<Finding>,
    /// Connections that were made with this generation and are still open.
    pub(super) connections: Arc<AtomicU64>,
}

/// How long a fall-back may be used.
#[cfg(any(feature = "http", feature = "nomad"))]
pub(super) struct FallBackTerm {
    pub(super) end: Instant,
    /// Cancelled if it ends sooner.
    pub(super) withdrawn: CancellationToken,
}

impl Generation {
    /// Parses a candidate. Its dates are left to the store, so that `check` can describe an
    /// expired identity. Blocks.
    #[cfg_attr(
        not(any(feature = "check", feature = "vault-pki")),
        expect(dead_code, reason = "only they read once")
    )]
    pub(crate) fn parse(
        material: &Material,
        provider: Arc<CryptoProvider>,
        now: Timestamp,
    ) -> Result<Self, Finding> {
        let update = Update::parse(material, &provider, now).whole()?;
        Ok(Self::empty(provider).with(&update, now))
    }

    /// No certificate, and trusts nobody.
    pub(crate) fn empty(provider: Arc<CryptoProvider>) -> Self {
        Self::combine(None, Arc::new(Trust::empty(provider.clone())), provider, Timestamp::MIN)
    }

    /// A candidate that has the values of `update`, and otherwise ours.
    pub(crate) fn with(&self, update: &Update, now: Timestamp) -> Self {
        let chain = update.chain.clone().or_else(|| self.chain.clone());
        Self::combine(chain, self.trust.with(update), self.provider.clone(), now)
    }

    /// The same content, for another store.
    #[cfg(feature = "commands")]
    pub(crate) fn copy(&self) -> Self {
        self.with(&Update::default(), Timestamp::now())
    }

    /// Our trust, with the certificate of `other`.
    #[cfg(feature = "commands")]
    pub(crate) fn with_chain_of(&self, other: &Self) -> Self {
        self.with(&Update { chain: other.chain.clone(), ..Update::default() }, Timestamp::now())
    }

    /// Our trust, with no certificate.
    #[cfg(feature = "check")]
    pub(crate) fn anonymous(&self) -> Self {
        Self::combine(None, self.trust.clone(), self.provider.clone(), Timestamp::now())
    }

    fn combine(
        chain: Option<Arc<Chain>>,
        trust: Arc<Trust>,
        provider: Arc<CryptoProvider>,
        now: Timestamp,
    ) -> Self {
        let (path, anchor) = chain
            .as_ref()
            .map(|chain| own_path(&chain.leaf, &chain.intermediates, &trust, now))
            .unwrap_or_default();
        let mut notes = Vec::from_iter(trust.first_due_crl().and_then(|crl| crl.overdue(now)));
        notes.extend(chain.iter().flat_map(|chain| &chain.notes).chain(trust.notes()).cloned());
        if notes.len() > MAX_NOTES {
            let cause = format!("left out {} more items", notes.split_off(MAX_NOTES).len());
            notes.push(Finding::skipped(cause, "tidy the files"));
        }
        Self {
            number: 1,
            chain_number: 1,
            #[cfg(any(feature = "http", feature = "nomad"))]
            term: None,
            chain,
            trust,
            path,
            anchor,
            provider,
            notes,
            connections: Arc::default(),
        }
    }

    /// Counts from 1, and goes up with every change.
    pub fn number(&self) -> u64 {
        self.number
    }

    /// Our certificate, or `None` for an identity that has only trust roots.
    pub fn leaf(&self) -> Option<&Certificate> {
        self.chain.as_ref().map(|chain| &chain.leaf)
    }

    /// The intermediates that are sent with the leaf, nearest first.
    pub fn intermediates(&self) -> &[Certificate] {
        self.chain.as_ref().map_or(&[], |chain| &chain.intermediates)
    }

    /// The roots that peers are verified against.
    pub fn roots(&self) -> impl Iterator<Item = &Certificate> {
        self.trust.certificates()
    }

    /// When the identity stops working: the earliest expiry of leaf, chain and CA.
    pub fn not_after(&self) -> Timestamp {
        let parts =
            [self.leaf().map(Certificate::validity), self.chain_validity(), self.ca_validity()];
        parts.into_iter().flatten().map(Validity::not_after).min().unwrap_or(Timestamp::MAX)
    }

    /// When all the intermediates on our path are valid, or `None` if there are none.
    pub fn chain_validity(&self) -> Option<Validity> {
        self.path.iter().map(Certificate::validity).reduce(Validity::overlap)
    }

    /// The validity of the root that our chain ends in, or else of the root that lasts longest.
    /// A retired root that is still in the bundle therefore raises no alarm.
    pub fn ca_validity(&self) -> Option<Validity> {
        self.ca().map(Certificate::validity)
    }

    /// When the first of the revocation lists is due for an update. It stays in force after that.
    pub fn crl_next_update(&self) -> Option<Timestamp> {
        self.trust.first_due_crl().map(|crl| crl.next_update)
    }

    /// What did not stop the load: parts of files that were left out, and overdue revocation lists.
    pub fn notes(&self) -> &[Finding] {
        &self.notes
    }

    pub(crate) fn ca(&self) -> Option<&Certificate> {
        self.anchor.as_ref().or_else(|| self.roots().max_by_key(|root| root.not_after()))
    }

    /// The root that our own chain ends in.
    pub(crate) fn anchor(&self) -> Option<&Certificate> {
        self.anchor.as_ref()
    }

    pub(crate) fn path(&self) -> &[Certificate] {
        &self.path
    }

    /// The certificates that vouch for a peer that has presented `chain`, from its leaf to our root.
    #[cfg(feature = "check")]
    pub(crate) fn path_of(&self, chain: &[Certificate]) -> Vec<Certificate> {
        let Some((leaf, intermediates)) = chain.split_first() else { return Vec::new() };
        let (path, root) = own_path(leaf, intermediates, &self.trust, Timestamp::now());
        [leaf.clone()].into_iter().chain(path).chain(root.filter(|root| root != leaf)).collect()
    }

    pub(crate) fn certified_key(&self) -> Option<&Arc<CertifiedKey>> {
        self.chain.as_ref().map(|chain| &chain.certified)
    }

    pub(crate) fn trust(&self) -> &Arc<Trust> {
        &self.trust
    }

    pub(crate) fn provider(&self) -> &Arc<CryptoProvider> {
        &self.provider
    }

    pub(crate) fn cert_path(&self) -> Option<&Path> {
        self.chain.as_ref().map(|chain| &*chain.path)
    }

    pub(crate) fn ca_path(&self) -> Option<&Path> {
        self.trust.path()
    }

    /// Places a finding in the certificate's file.
    pub(crate) fn in_cert(&self, finding: Finding) -> Finding {
        finding.at_any(self.cert_path())
    }

    /// Places a finding in the CA file.
    pub(crate) fn in_ca(&self, finding: Finding) -> Finding {
        finding.at_any(self.ca_path())
    }

    /// The certificates that have expired or are not valid yet, as far as they stop the identity.
    pub(crate) fn date_faults(&self, now: Timestamp) -> Vec<Finding> {
        let mut faults = self.chain_date_faults(now);
        faults.extend(self.ca_date_fault(now));
        faults
    }

    pub(super) fn chain_date_faults(&self, now: Timestamp) -> Vec<Finding> {
        let leaf = self.leaf().and_then(|leaf| date_fault("the certificate", leaf, now));
        let path =
            self.path.iter().filter_map(|issuer| date_fault("the intermediate", issuer, now));
        leaf.into_iter().chain(path).map(|fault| self.in_cert(fault)).collect()
    }

    /// Set when no root at all is valid.
    pub(super) fn ca_date_fault(&self, now: Timestamp) -> Option<Finding> {
        if self.roots().any(|root| root.validity().contains(now)) {
            return None;
        }
        Some(self.in_ca(date_fault("the CA", self.ca()?, now)?))
    }

    /// Set when our chain does not reach one of our roots. That is fine if the servers trust
    /// another CA than the one they are issued by, so it is never an error by itself.
    pub(crate) fn unanchored(&self) -> Option<Finding> {
        let top = self.path.last().or(self.leaf()).filter(|_| self.anchor.is_none())?;
        if let Some(expired) = self
            .intermediates()
            .iter()
            .find(|issuer| top.is_issued_by(issuer) && !self.path.contains(issuer))
        {
            let cause = format!(
                "this file's copy of the issuer ({}) has expired, so only servers that have that CA as a root accept the chain",
                expired.shown_subject()
            );
            let fix = "if it is a cross-signed root, remove it from this file; if it is an intermediate, renew it";
            return Some(self.in_cert(Finding::warning(Fault::MissingIntermediate, cause, fix)));
        }
        let cause = format!(
            "the issuer ({}) is neither in this file nor among our CA certificates",
            top.shown_issuer()
        );
        let fix =
            "if that is an intermediate, append it to this file (Vault returns it as ca_chain)";
        Some(self.in_cert(Finding::warning(Fault::MissingIntermediate, cause, fix)))
    }

    /// Set when this is `previous`'s kind of chain with the end cut off, which parses but which
    /// no server would accept.
    pub(crate) fn lost_intermediate(&self, previous: &Self) -> Option<Finding> {
        let top = self.path.last().or(self.leaf()).filter(|_| self.anchor.is_none())?;
        let lost = previous.path.iter().find(|issuer| top.is_issued_by(issuer))?;
        let cause =
            format!("the chain no longer holds its intermediate ({})", lost.shown_subject());
        Some(self.in_cert(Finding::critical(
            Fault::MissingIntermediate,
            cause,
            "append the intermediate to this file",
        )))
    }

    /// Set when `previous` could be used for `purpose`, and this cannot.
    pub(super) fn lost_usage(&self, previous: &Self, purpose: Purpose) -> Option<Finding> {
        let unfit = |generation: &Self| {
            let forbids = |link: &&Certificate| {
                Profile::of(link).usage.is_some_and(|usage| !usage.any && !usage.lists(purpose))
            };
            generation.leaf().into_iter().chain(&generation.path).find(forbids).cloned()
        };
        let link =
            unfit(self).filter(|_| previous.leaf().is_some() && unfit(previous).is_none())?;
        let (usage, flag) = match purpose {
            Purpose::Clients => ("clientAuth", "client_flag"),
            Purpose::Servers => ("serverAuth", "server_flag"),
        };
        let cause = format!(
            "the new certificate ({}) lacks the extended key usage {usage}, which this identity needs",
            link.shown_subject()
        );
        let fix = format!("issue it with {usage} (`{flag}=true` on a Vault PKI role)");
        Some(self.in_cert(Finding::critical(Fault::WrongUsage, cause, fix)))
    }

    pub(crate) fn same_content(&self, other: &Self) -> bool {
        self.chain == other.chain && self.trust == other.trust
    }
}

#[cfg(any(feature = "http", feature = "nomad"))]
impl Generation {
    /// An earlier chain with our trust, until `end` or until just before it expires. `None` if it has
    /// expired, or our lists revoke it. Blocks.
    pub(crate) fn with_earlier(
        &self,
        chain: Arc<Chain>,
        chain_number: u64,
        end: Instant,
    ) -> Option<Self> {
        let now = Timestamp::now();
        let earlier = Self::combine(Some(chain), self.trust.clone(), self.provider.clone(), now);
        let is_revoked = earlier
            .leaf()
            .into_iter()
            .chain(&earlier.path)
            .any(|it| self.trust.revokes(it, &earlier.path));
        if is_revoked || !earlier.date_faults(now).is_empty() {
            return None;
        }
        let end = end.min(crate::util::time::after(earlier.time_left()));
        let term = Some(FallBackTerm { end, withdrawn: CancellationToken::new() });
        let connections = self.connections.clone();
        Some(Self { number: self.number, chain_number, term, connections, ..earlier })
    }

    pub(crate) fn chain_number(&self) -> u64 {
        self.chain_number
    }

    pub(crate) fn fall_back_end(&self) -> Option<Instant> {
        self.term.as_ref().map(|term| term.end)
    }

    pub(crate) fn withdraw(&self) {
        self.term.as_ref().inspect(|term| term.withdrawn.cancel());
    }

    /// Whether it is a fall-back that may no longer be used.
    pub(crate) fn is_withdrawn(&self) -> bool {
        self.term.as_ref().is_some_and(|it| it.withdrawn.is_cancelled() || Instant::now() >= it.end)
    }

    /// With a second to spare, so that no handshake meets the expiry.
    fn time_left(&self) -> std::time::Duration {
        self.not_after()
            .remaining()
            .unwrap_or_default()
            .saturating_sub(std::time::Duration::from_secs(1))
    }
}

impl fmt::Debug for Generation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Generation")
            .field("number", &self.number)
            .field("leaf", &self.leaf())
            .field("roots", &self.roots().count())
            .finish_non_exhaustive()
    }
}

/// Follows the longest-lived issuers from the leaf up to the first trusted root.
fn own_path(
    leaf: &Certificate,
    intermediates: &[Certificate],
    trust: &Trust,
    now: Timestamp,
) -> (Vec<Certificate>, Option<Certificate>) {
    let (mut path, root) = path_to_root(leaf, intermediates, trust);
    if root.is_some() {
        return (path, root);
    }
    // The servers trust a root that we do not know. It may well have replaced one that an expired
    // certificate further up has cross-signed.
    let expired = path.iter().skip(1).position(|issuer| issuer.not_after() < now);
    path.truncate(expired.map_or(path.len(), |index| index + 1));
    (path, None)
}

/// Set when `certificate`, which the message calls `what`, is not valid `now`.
pub(crate) fn date_fault(what: &str, certificate: &Certificate, now: Timestamp) -> Option<Finding> {
    let from = certificate.not_before();
    let until = certificate.not_after();
    let (fault, state, fix) = if now > until {
        (
            Fault::Expired,
            "has expired",
            "renew it, and find out why its writer has stopped; or correct this machine's clock",
        )
    } else if now < from {
        (
            Fault::NotYetValid,
            "is not valid yet",
            "wait until then, or correct this machine's or the issuer's clock",
        )
    } else {
        return None;
    };
    let subject = certificate.shown_subject();
    let serial = certificate.serial();
    let cause = format!(
        "{what} ({subject}, serial {serial}) {state}: it is valid from {from} to {until}, and it is now {now}"
    );
    Some(Finding::critical(fault, cause, fix))
}

const MAX_NOTES: usize = 20;
