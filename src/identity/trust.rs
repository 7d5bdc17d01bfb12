//! The roots that peers are verified against, and the revocation lists that go with them.

use std::path::Path;
use std::sync::{Arc, OnceLock};

use arc_swap::ArcSwapOption;
use rustls::RootCertStore;
use rustls::client::WebPkiServerVerifier;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::CertificateDer;
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::ClientCertVerifier;

use super::certificate::Certificate;
use super::crl::{Crls, Revocation};
use super::revocation_list::Crl;
use super::roots::{Purpose, Root, Roots};
use super::update::{Update, newer};
use super::validity::Validity;
use crate::error::finding::Finding;
use crate::util::time::Timestamp;

/// What a generation verifies its peers with.
pub(crate) struct Trust {
    given: Arc<Roots>,
    /// Those that came with our certificate from its issuer.
    issuers: Arc<Roots>,
    pub(super) crls: Arc<Crls>,
    pub(super) provider: Arc<CryptoProvider>,
    cached: ArcSwapOption<Verifiers>,
}

/// webpki ignores the dates of a root, so these hold only the roots that are valid in `span`. It
/// matches a revocation list to its issuer by name alone, so they have none: see `standing.rs`.
struct Verifiers {
    span: Validity,
    /// `None` when no root is left for the purpose.
    servers: Option<Arc<WebPkiServerVerifier>>,
    server_roots: Arc<RootCertStore>,
    /// Built at first use, as most identities never listen.
    clients: OnceLock<Option<Arc<dyn ClientCertVerifier>>>,
}

impl Trust {
    pub(super) fn empty(provider: Arc<CryptoProvider>) -> Self {
        Self {
            given: Arc::default(),
            issuers: Arc::default(),
            crls: Arc::default(),
            provider,
            cached: ArcSwapOption::empty(),
        }
    }

    /// If `update` changes nothing of it, it keeps its verifiers.
    pub(super) fn with(self: &Arc<Self>, update: &Update) -> Arc<Self> {
        let next = Self {
            given: newer(&self.given, update.roots.as_ref()),
            issuers: newer(&self.issuers, update.issuers.as_ref()),
            crls: newer(&self.crls, update.crls.as_ref()),
            provider: self.provider.clone(),
            cached: ArcSwapOption::empty(),
        };
        let is_same = Arc::ptr_eq(&next.given, &self.given)
            && Arc::ptr_eq(&next.issuers, &self.issuers)
            && Arc::ptr_eq(&next.crls, &self.crls);
        if is_same { self.clone() } else { Arc::new(next) }
    }

    pub(crate) fn certificates(&self) -> impl Iterator<Item = &Certificate> {
        self.roots().map(|root| &root.certificate)
    }

    /// Without those that came from our issuer.
    #[cfg(feature = "vault-pki")]
    pub(crate) fn given_certificates(&self) -> Vec<Certificate> {
        self.given.list.iter().map(|root| root.certificate.clone()).collect()
    }

    /// The CA file or directory.
    pub(super) fn path(&self) -> Option<&Path> {
        self.given.path.as_deref().or(self.issuers.path.as_deref())
    }

    pub(super) fn notes(&self) -> impl Iterator<Item = &Finding> {
        self.given.notes.iter().chain(&self.issuers.notes).chain(&self.crls.notes)
    }

    pub(super) fn roots(&self) -> impl Iterator<Item = &Root> {
        let is_new = |root: &&Root| !self.given.list.contains(root);
        self.given.list.iter().chain(self.issuers.list.iter().filter(is_new))
    }

    /// The verifiers for this moment. They are built anew only when a root begins or expires.
    fn at(&self, now: Timestamp) -> Arc<Verifiers> {
        if let Some(cached) = self.cached.load_full().filter(|cached| cached.span.contains(now)) {
            return cached;
        }
        // Each edge is the first second in which a root is valid, or is no longer so.
        let edges = self
            .certificates()
            .flat_map(|root| [root.not_before().unix(), root.not_after().unix() + 1]);
        let (past, future): (Vec<_>, Vec<_>) = edges.partition(|edge| *edge <= now.unix());
        let span = Validity::new(
            past.into_iter().max().map_or(Timestamp::MIN, Timestamp::from_unix),
            future.into_iter().min().map_or(Timestamp::MAX, |edge| Timestamp::from_unix(edge - 1)),
        );
        let server_roots = self.store(Purpose::Servers, |dates| dates.contains(now));
        let servers = WebPkiServerVerifier::builder_with_provider(
            server_roots.clone(),
            self.provider.clone(),
        )
        .build();
        let verifiers = Arc::new(Verifiers {
            span,
            servers: servers.ok(),
            server_roots,
            clients: OnceLock::new(),
        });
        self.cached.store(Some(verifiers.clone()));
        verifiers
    }

    pub(crate) fn server_verifier(&self, now: Timestamp) -> Option<Arc<WebPkiServerVerifier>> {
        self.at(now).servers.clone()
    }

    pub(crate) fn server_roots(&self, now: Timestamp) -> Arc<RootCertStore> {
        self.at(now).server_roots.clone()
    }

    /// The certificate of the CA file that a server has presented as its own.
    pub(crate) fn pinned(&self, leaf: &CertificateDer<'_>) -> Option<&Certificate> {
        let found = self.certificates().find(|root| root.der() == leaf)?;
        (!self.rejects(found, Purpose::Servers)).then_some(found)
    }

    /// Whether trust settings forbid the key of `certificate` for `purpose`.
    pub(crate) fn rejects(&self, certificate: &Certificate, purpose: Purpose) -> bool {
        self.rejected(purpose).any(|key| key == certificate.raw_public_key())
    }

    /// For a chain that no verifier has put in order. `pool` may hold its issuer.
    pub(crate) fn revokes(&self, certificate: &Certificate, pool: &[Certificate]) -> bool {
        if self.crls.is_empty() {
            return false;
        }
        let issuer = pool.iter().chain(self.certificates()).find(|it| certificate.is_issued_by(it));
        self.crls.status(certificate, issuer, &self.provider) != Revocation::NotListed
    }

    pub(super) fn first_due_crl(&self) -> Option<&Crl> {
        self.crls.first_due()
    }

    /// `None` when no root is left for clients.
    pub(crate) fn client_verifier(&self, now: Timestamp) -> Option<Arc<dyn ClientCertVerifier>> {
        let build = || {
            WebPkiClientVerifier::builder_with_provider(
                self.store(Purpose::Clients, |dates| dates.contains(now)),
                self.provider.clone(),
            )
            .build()
        };
        self.at(now).clients.get_or_init(|| build().ok()).clone()
    }

    /// A peer's intermediates, less those whose key a `TRUSTED CERTIFICATE` block forbids for the
    /// purpose. That bars them even where their own root is trusted.
    pub(crate) fn without_rejected<'a>(
        &self,
        chain: &'a [CertificateDer<'_>],
        purpose: Purpose,
    ) -> Vec<CertificateDer<'a>> {
        let rejected: Vec<_> = self.rejected(purpose).collect();
        let allowed = |der: &&CertificateDer<'_>| {
            rejected.is_empty()
                || Certificate::parse(der)
                    .is_some_and(|(issuer, _)| !rejected.contains(&issuer.raw_public_key()))
        };
        chain.iter().filter(allowed).map(|der| der.as_ref().into()).collect()
    }

    fn rejected(&self, purpose: Purpose) -> impl Iterator<Item = &[u8]> {
        let rejected = self.roots().filter(move |root| root.is_rejected_for(purpose));
        rejected.map(|root| root.certificate.raw_public_key())
    }

    pub(super) fn store(
        &self,
        purpose: Purpose,
        is_wanted: impl Fn(Validity) -> bool,
    ) -> Arc<RootCertStore> {
        let rejected: Vec<_> = self.rejected(purpose).collect();
        let usable = |root: &&Root| {
            is_wanted(root.certificate.validity())
                && !rejected.contains(&root.certificate.raw_public_key())
        };
        Arc::new(self.roots().filter(usable).filter_map(|root| root.anchor.clone()).collect())
    }
}

/// Paths and notes do not count.
impl PartialEq for Trust {
    fn eq(&self, other: &Self) -> bool {
        self.given.list == other.given.list
            && self.issuers.list == other.issuers.list
            && self.crls.lists == other.crls.lists
            && self.crls.kept == other.crls.kept
    }
}
