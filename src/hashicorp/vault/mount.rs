//! What a PKI mount tells anybody. These calls send no token, so they use none up.

use std::collections::BTreeMap;

use super::signing::{PkiRole, parse_certificates};
use crate::error::call::Error;
use crate::error::kind::ErrorKind;
use crate::hashicorp::wire::record;
use crate::identity::certificate::Certificate;

/// One of the mount's issuers.
#[derive(Clone)]
pub(crate) struct ListedIssuer {
    /// Vault's ID for it.
    pub(crate) reference: String,
    #[cfg_attr(not(feature = "commands"), expect(dead_code, reason = "only `renew` picks one"))]
    name: String,
    #[cfg_attr(not(feature = "commands"), expect(dead_code, reason = "only `renew` picks one"))]
    is_default: bool,
    /// Itself first. It is never empty.
    pub(crate) chain: Vec<Certificate>,
    /// False if Vault is too old to say.
    pub(crate) has_key: bool,
}

/// The issuers that could be read, and why the others could not.
#[derive(Clone, Default)]
pub(crate) struct IssuerList {
    pub(crate) issuers: Vec<ListedIssuer>,
    pub(crate) error: Option<Error>,
}

impl IssuerList {
    /// `reference` is an issuer's ID or name, or `default`.
    #[cfg(feature = "commands")]
    pub(crate) fn find(&self, reference: &str) -> Option<&Certificate> {
        let is_it = |it: &&ListedIssuer| match reference {
            "default" => it.is_default,
            _ => it.reference == reference || it.name == reference,
        };
        self.issuers.iter().find(is_it)?.chain.first()
    }
}

impl PkiRole {
    /// Peers may be under any of these, before us or after us. Vault before 1.11 has no such list.
    ///
    /// While the mount has the same issuers as are `known`, their chains are not read again.
    pub(crate) async fn issuers(&self, known: &[ListedIssuer]) -> IssuerList {
        let mut list = IssuerList::default();
        let listing = match self.listing().await {
            Ok(listing) => listing,
            Err(error) => return IssuerList { error: Some(error), ..list },
        };
        if listing.keys.len() > MAX_ISSUERS {
            let why = format!(
                "{} has over {MAX_ISSUERS} issuers, and the rest are not trusted. Fix: tidy it",
                self.mount
            );
            list.error = Some(Error::new(ErrorKind::ReplyTooLarge, why));
        }
        // A root that is imported changes the chains of the others.
        let is_same = listing.keys.len() == known.len()
            && known.iter().all(|it| listing.keys.contains(&it.reference));
        for reference in listing.keys.into_iter().take(MAX_ISSUERS) {
            let info = listing.key_info.get(&reference);
            let has_key = info.is_some_and(|it| !it.key_id.is_empty());
            let is_default = info.is_some_and(|it| it.is_default);
            let name = info.map(|it| it.issuer_name.clone()).unwrap_or_default();
            let chain = match known.iter().find(|it| is_same && it.reference == reference) {
                Some(known) => Ok(known.chain.clone()),
                None => self.issuer_chain(&reference).await,
            };
            match chain {
                Ok(chain) => {
                    list.issuers.push(ListedIssuer { reference, name, is_default, chain, has_key })
                }
                Err(error) if error.is_transient() => {
                    return IssuerList { error: Some(error), ..list };
                }
                Err(error) => list.error = Some(error),
            }
        }
        list
    }

    /// `reference` is an issuer's ID or name, or `default`. The chain is never empty.
    pub(crate) async fn issuer_chain(&self, reference: &str) -> Result<Vec<Certificate>, Error> {
        let path = format!("{}/issuer/{reference}/json", self.mount);
        let failed = |error: Error| error.within(format!("cannot read {path}"));
        let found = self.vault.with_optional_token(None).read::<Chain>(&path).await;
        let chain = found.map_err(failed)?.map(|found| parse_certificates(&found.data.ca_chain));
        match chain {
            Some(chain) if !chain.is_empty() => Ok(chain),
            Some(_) | None => {
                Err(failed(Error::new(ErrorKind::InvalidReply, "it holds no certificate")))
            }
        }
    }

    /// False if the mount does not know it, as when its role stores nothing.
    #[cfg(feature = "commands")]
    pub(crate) async fn lists_as_revoked(&self, leaf: &Certificate) -> Result<bool, Error> {
        let path = format!("{}/cert/{}", self.mount, leaf.serial());
        let found = self.vault.with_optional_token(None).read::<Stored>(&path).await;
        let found = found.map_err(|error| error.within(format!("cannot read {path}")))?;
        Ok(found.is_some_and(|found| found.data.revocation_time > 0))
    }

    async fn listing(&self) -> Result<Listing, Error> {
        let path = format!("{}/issuers", self.mount);
        match self.vault.with_optional_token(None).listing::<Listing>(&path).await {
            Ok(listing) => Ok(listing),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Listing::default()),
            Err(error) if matches!(error.status(), Some(400 | 403)) => {
                let why = format!(
                    "Vault will not list {path} ({}). Fix: check the mount's name. Vault before \
                     1.11 has no such list, so a new CA is then seen only in a new certificate",
                    error.server_message().unwrap_or_default()
                );
                Err(error.with_message(why))
            }
            Err(error) => Err(error),
        }
    }
}

record! {
    struct Listing {
        "keys" keys: Vec<String>,
        "key_info" key_info: BTreeMap<String, KeyInfo>,
    }

    struct KeyInfo {
        "key_id" key_id: String,
        "issuer_name" issuer_name: String,
        "is_default" is_default: bool,
    }

    struct Chain {
        "ca_chain" ca_chain: Vec<String>,
    }
}

#[cfg(feature = "commands")]
record! {
    struct Stored {
        "revocation_time" revocation_time: i64,
    }
}

const MAX_ISSUERS: usize = 32;
