//! The roots that peers are verified against, and the revocation lists that go with them.

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use arc_swap::ArcSwapOption;
use rustls::RootCertStore;
use rustls::client::WebPkiServerVerifier;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, TrustAnchor};
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::ClientCertVerifier;
use x509_parser::asn1_rs::{Any, Class, FromDer, Oid, Tag, oid};

use super::certificate::Certificate;
use super::crl::{self, Crl};
use super::material::Material;
use super::parse::item::{Item, Kind};
use super::validity::Validity;
use crate::error::finding::{Fault, Finding};
use crate::util::named_bytes::NamedBytes;
use crate::util::time::Timestamp;

/// The side of a connection that a root may vouch for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    Servers,
    Clients,
}

impl Purpose {
    /// As an extended key usage.
    pub(crate) fn usage_name(self) -> &'static str {
        match self {
            Self::Servers => "serverAuth",
            Self::Clients => "clientAuth",
        }
    }
}

/// A generation's trust half.
pub(crate) struct Trust {
    /// The CA file or directory.
    pub(super) path: Option<PathBuf>,
    pub(super) notes: Vec<Finding>,
    roots: Vec<Root>,
    crls: Vec<Arc<Crl>>,
    provider: Arc<CryptoProvider>,
    cached: ArcSwapOption<Verifiers>,
}

/// webpki ignores the dates of a root, so these hold only the roots that are valid in `span`.
struct Verifiers {
    span: Validity,
    /// `None` when no root is left for the purpose.
    servers: Option<Arc<WebPkiServerVerifier>>,
    server_roots: Arc<RootCertStore>,
    /// Built at first use, as most identities never listen.
    clients: OnceLock<Option<Arc<dyn ClientCertVerifier>>>,
}

#[derive(PartialEq)]
struct Root {
    certificate: Certificate,
    /// `None` for a leaf, which vouches only for itself.
    anchor: Option<TrustAnchor<'static>>,
    /// By [`Purpose`].
    settings: [TrustSetting; 2],
}

/// What a `TRUSTED CERTIFICATE` block says of one purpose. A plain certificate is trusted for all.
#[derive(Clone, Copy, PartialEq)]
enum TrustSetting {
    Trusted,
    Rejected,
}

impl Trust {
    pub(super) fn parse(
        material: &Material,
        provider: Arc<CryptoProvider>,
    ) -> Result<Self, Finding> {
        let mut notes = material.notes.clone();
        let mut roots = Vec::new();
        let mut first_fault = None;
        let password = material.key_password.as_ref();
        let ours =
            material.cert.as_ref().and_then(|cert| cert.items(password, &mut Vec::new()).ok());
        for source in &material.roots {
            let items = source.items(password, &mut notes)?;
            let before = roots.len();
            for item in &items {
                roots.extend(Root::new(
                    item,
                    source,
                    ours.as_deref().unwrap_or_default(),
                    &mut notes,
                )?);
            }
            if roots.len() == before {
                first_fault.get_or_insert_with(|| no_roots(source, &items));
            }
        }
        if let Some(fault) = first_fault.filter(|_| roots.is_empty()) {
            return Err(fault);
        }
        // Order and repeats mean nothing, so they must not make a new generation.
        roots.sort_by(|a, b| a.certificate.der().cmp(b.certificate.der()));
        roots.dedup();
        let crls = crl::load(&material.crls, &mut notes)?;
        let path = match material.roots.as_slice() {
            [first, others @ ..] if others.iter().all(|it| it.path == first.path) => {
                Some(&*first.path)
            }
            several => several.first().and_then(|first| first.path.parent()),
        };
        Ok(Self { path: path.map(Path::to_owned), notes, roots, crls, ..Self::empty(provider) })
    }

    pub(super) fn empty(provider: Arc<CryptoProvider>) -> Self {
        Self {
            path: None,
            notes: Vec::new(),
            roots: Vec::new(),
            crls: Vec::new(),
            provider,
            cached: ArcSwapOption::empty(),
        }
    }

    pub(crate) fn certificates(&self) -> impl Iterator<Item = &Certificate> {
        self.roots.iter().map(|root| &root.certificate)
    }

    /// Builds the verifiers that `previous` has needed. With large revocation lists that would
    /// otherwise stall the first handshake, and every task on its thread.
    pub(super) fn prepare(&self, previous: &Self) {
        if self.crls.is_empty() {
            return;
        }
        if self == previous {
            self.cached.store(previous.cached.load_full());
        }
        let now = Timestamp::now();
        self.at(now);
        if previous.cached.load().as_ref().is_some_and(|used| used.clients.get().is_some()) {
            self.client_verifier(now);
        }
    }

    /// They take many times the memory of their lists, and are built again if need be.
    pub(super) fn release_verifiers(&self) {
        self.cached.store(None);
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
        .with_crls(self.crls.iter().map(|crl| crl.der.clone()))
        .allow_unknown_revocation_status()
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

    pub(crate) fn revokes(&self, certificate: &Certificate) -> bool {
        let newest = self.crls.iter().find(|crl| crl.issuer == certificate.issuer());
        newest.is_some_and(|crl| crl.lists(certificate.der()))
    }

    pub(super) fn first_due_crl(&self) -> Option<&Crl> {
        crl::first_due(&self.crls)
    }

    /// `None` when no root is left for clients.
    pub(crate) fn client_verifier(&self, now: Timestamp) -> Option<Arc<dyn ClientCertVerifier>> {
        let build = || {
            WebPkiClientVerifier::builder_with_provider(
                self.store(Purpose::Clients, |dates| dates.contains(now)),
                self.provider.clone(),
            )
            .with_crls(self.crls.iter().map(|crl| crl.der.clone()))
            .allow_unknown_revocation_status()
            .build()
        };
        self.at(now).clients.get_or_init(|| build().ok()).clone()
    }

    /// With only the roots that are not valid `now`, and with no revocation list.
    #[cfg(feature = "server")]
    pub(crate) fn out_of_date_client_verifier(
        &self,
        now: Timestamp,
    ) -> Option<Arc<dyn ClientCertVerifier>> {
        let roots = self.store(Purpose::Clients, |dates| !dates.contains(now));
        WebPkiClientVerifier::builder_with_provider(roots, self.provider.clone()).build().ok()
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
        let rejected = self
            .roots
            .iter()
            .filter(move |root| root.settings[purpose as usize] == TrustSetting::Rejected);
        rejected.map(|root| root.certificate.raw_public_key())
    }

    fn store(&self, purpose: Purpose, is_wanted: impl Fn(Validity) -> bool) -> Arc<RootCertStore> {
        let rejected: Vec<_> = self.rejected(purpose).collect();
        let usable = |root: &&Root| {
            is_wanted(root.certificate.validity())
                && !rejected.contains(&root.certificate.raw_public_key())
        };
        Arc::new(self.roots.iter().filter(usable).filter_map(|root| root.anchor.clone()).collect())
    }
}

impl PartialEq for Trust {
    fn eq(&self, other: &Self) -> bool {
        self.roots == other.roots && self.crls == other.crls
    }
}

impl Root {
    fn new(
        item: &Item,
        source: &NamedBytes,
        ours: &[Item],
        notes: &mut Vec<Finding>,
    ) -> Result<Option<Self>, Finding> {
        if !item.kind.is_certificate() {
            notes.push(source.skipped(item, "only certificates are trust roots"));
            return Ok(None);
        }
        let (certificate, trailer) = Certificate::from_item(item, source)?;
        let may_issue = certificate.may_be_anchor();
        if !may_issue && ours.iter().any(|own| own.der == item.der) {
            notes.push(source.skipped(certificate.shown_subject(), "it is not a CA certificate"));
            return Ok(None);
        }
        let damaged = |part| {
            let cause = format!("holds {item} whose {part} cannot be read");
            source.fault(Fault::Malformed, cause, "copy it again from its source, or remove it")
        };
        let settings = match trailer {
            [] => [TrustSetting::Trusted; 2],
            _ if item.kind == Kind::TrustedCertificate => {
                trust_settings(trailer).ok_or_else(|| damaged("trust settings"))?
            }
            _ => return Err(damaged("end")),
        };
        if settings[Purpose::Servers as usize] == TrustSetting::Rejected {
            notes.push(source.skipped(
                certificate.shown_subject(),
                "its trust settings do not allow it for servers",
            ));
        }
        let mut store = RootCertStore::empty();
        let anchor = store.add(certificate.der().clone()).ok().and_then(|()| store.roots.pop());
        let anchor = Some(anchor.ok_or_else(|| damaged("fields"))?).filter(|_| may_issue);
        Ok(Some(Self { certificate, anchor, settings }))
    }
}

/// Reads OpenSSL's trust settings: a sequence of trusted purposes, then `[0]` rejected ones.
fn trust_settings(settings: &[u8]) -> Option<[TrustSetting; 2]> {
    let (mut trusted, mut rejected) = (None, Vec::new());
    let mut fields = Any::from_der(settings).ok()?.1.data;
    while !fields.is_empty() {
        let (rest, field) = Any::from_der(fields).ok()?;
        match (field.class(), field.tag()) {
            (Class::Universal, Tag::Sequence) => trusted = Some(purposes(field.data)?),
            (Class::ContextSpecific, Tag(0)) => rejected = purposes(field.data)?,
            _ => {}
        }
        fields = rest;
    }
    Some([oid!(1.3.6.1.5.5.7.3.1), oid!(1.3.6.1.5.5.7.3.2)].map(|purpose| {
        let covers =
            |list: &[Oid<'_>]| list.contains(&purpose) || list.contains(&oid!(2.5.29.37.0));
        if trusted.as_deref().is_none_or(covers) && !covers(&rejected) {
            TrustSetting::Trusted
        } else {
            TrustSetting::Rejected
        }
    }))
}

fn purposes(mut list: &[u8]) -> Option<Vec<Oid<'_>>> {
    let mut purposes = Vec::new();
    while !list.is_empty() {
        let (rest, purpose) = Oid::from_der(list).ok()?;
        purposes.push(purpose);
        list = rest;
    }
    Some(purposes)
}

fn no_roots(source: &NamedBytes, items: &[Item]) -> Finding {
    if !items.iter().any(|item| item.kind.is_certificate()) {
        return source.lacks("CA certificate", items);
    }
    let fix =
        "name the file with the certificate of the CA that issued it; the arguments may be swapped";
    source.fault(Fault::WrongContent, "holds a leaf certificate, but no CA certificate", fix)
}
