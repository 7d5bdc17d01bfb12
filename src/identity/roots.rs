//! The CA certificates of one source, with what OpenSSL's trust settings say of them.

use std::path::{Path, PathBuf};

use rustls::RootCertStore;
use rustls::pki_types::TrustAnchor;
use x509_parser::asn1_rs::{Any, Class, FromDer, Oid, Tag, oid};

use super::certificate::Certificate;
use super::material::Material;
use super::parse::item::{Item, Kind};
use crate::error::finding::{Fault, Finding};
use crate::util::named_bytes::NamedBytes;

#[derive(Default, PartialEq)]
pub(crate) struct Roots {
    /// The CA file or directory.
    pub(super) path: Option<PathBuf>,
    pub(super) notes: Vec<Finding>,
    pub(super) list: Vec<Root>,
}

#[derive(PartialEq)]
pub(super) struct Root {
    pub(super) certificate: Certificate,
    /// `None` for a leaf, which vouches only for itself.
    pub(super) anchor: Option<TrustAnchor<'static>>,
    /// By [`Purpose`].
    settings: [TrustSetting; 2],
}

/// What a `TRUSTED CERTIFICATE` block says of one purpose. A plain certificate is trusted for all.
#[derive(Clone, Copy, PartialEq)]
enum TrustSetting {
    Trusted,
    Rejected,
}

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

impl Roots {
    /// `material` has our own certificate and the password, for a file that holds everything.
    pub(super) fn parse(
        sources: &[NamedBytes],
        material: &Material,
        mut notes: Vec<Finding>,
    ) -> Result<Self, Finding> {
        let mut roots = Vec::new();
        let mut first_fault = None;
        let password = material.key_password.as_ref();
        let ours =
            material.cert.as_ref().and_then(|cert| cert.items(password, &mut Vec::new()).ok());
        for source in sources {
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
        let path = match sources {
            [first, others @ ..] if others.iter().all(|it| it.path == first.path) => {
                Some(&*first.path)
            }
            several => several.first().and_then(|first| first.path.parent()),
        };
        Ok(Self { path: path.map(Path::to_owned), notes, list: roots })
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

    pub(super) fn is_rejected_for(&self, purpose: Purpose) -> bool {
        self.settings[purpose as usize] == TrustSetting::Rejected
    }
}

/// Reads OpenSSL's trust settings: a sequence of trusted purposes, then `[0]` rejected ones.
fn trust_settings(settings: &[u8]) -> Option<[TrustSetting; 2]> {
    let mut trusted = None;
    let mut rejected = Vec::new();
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
