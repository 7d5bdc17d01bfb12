//! A CA's name constraints in words. Matching names against them is left to webpki.

use x509_parser::extensions::GeneralSubtree;
use x509_parser::prelude::{FromDer, GeneralName, X509Certificate};

use super::certificate::{Certificate, ip_address};

pub(crate) struct NameConstraints {
    /// Such as `permitted: DNS:a.test, DNS:b.test; excluded: DNS:c.a.test`.
    pub(crate) text: String,
    pub(crate) has_uris: bool,
    pub(crate) has_directory_names: bool,
}

impl NameConstraints {
    /// `None` if it has none that can be read.
    pub(crate) fn of(issuer: &Certificate) -> Option<Self> {
        let (_, x509) = X509Certificate::from_der(issuer.der()).ok()?;
        let extension = x509.name_constraints().ok()??.value;
        let lists = [
            ("permitted", extension.permitted_subtrees.as_deref().unwrap_or_default()),
            ("excluded", extension.excluded_subtrees.as_deref().unwrap_or_default()),
        ];
        let mut parts = Vec::new();
        let mut has_uris = false;
        let mut has_directory_names = false;
        for (kind, subtrees) in lists {
            for subtree in subtrees {
                has_uris |= matches!(subtree.base, GeneralName::URI(_));
                has_directory_names |= matches!(subtree.base, GeneralName::DirectoryName(_));
            }
            if !subtrees.is_empty() {
                let names: Vec<_> = subtrees.iter().map(in_words).collect();
                parts.push(format!("{kind}: {}", short_list(&names)));
            }
        }
        if parts.is_empty() {
            return None;
        }
        Some(Self { text: parts.join("; "), has_uris, has_directory_names })
    }
}

/// A peer chooses how many names there are, and a log line must stay readable.
pub(crate) fn short_list(names: &[String]) -> String {
    match names.split_at_checked(MAX_LISTED) {
        Some((first, rest)) if !rest.is_empty() => {
            format!("{} and {} more", first.join(", "), rest.len())
        }
        Some(_) | None => names.join(", "),
    }
}

fn in_words(subtree: &GeneralSubtree<'_>) -> String {
    match &subtree.base {
        GeneralName::DNSName("") => "every DNS name".into(),
        GeneralName::DNSName(name) => format!("DNS:{name}"),
        GeneralName::URI(host) => format!("URI:{host}"),
        GeneralName::RFC822Name(address) => format!("email:{address}"),
        GeneralName::DirectoryName(name) => format!("dirName:{name}"),
        GeneralName::IPAddress(octets) => {
            let (network, mask) = octets.split_at(octets.len() / 2);
            match ip_address(network).zip(ip_address(mask)) {
                Some((network, mask)) => format!("IP:{network}/{mask}"),
                None => "a malformed network".into(),
            }
        }
        _ => "another kind of name".into(),
    }
}

const MAX_LISTED: usize = 16;
