//! What the files should be, by the settings and by Vault, and how a set differs from that.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::SystemTime;

use serde_json::Value;

use super::set::Set;
use crate::config::pki::PkiSettings;
use crate::error::call::Error;
use crate::hashicorp::vault::dialect::KeyType;
use crate::hashicorp::vault::signing::PkiRole;
use crate::identity::certificate::Certificate;
use crate::util::time::Timestamp;

/// What Vault says now. Whatever it does not tell is left empty.
#[derive(Default)]
pub(super) struct Wanted {
    /// Those of the mount's issuers, and those that the settings add.
    pub(super) roots: Vec<Certificate>,
    /// Whether Vault has listed its issuers, so that a root which is not among them is gone.
    pub(super) has_all_roots: bool,
    pub(super) issuer: Option<Certificate>,
    role: Value,
}

impl Wanted {
    pub(super) async fn ask(pki: &PkiRole) -> Result<Self, Error> {
        let (roots, role) = (pki.roots().await?, pki.role_settings().await?);
        let issuer = match roots.is_empty() {
            true => None,
            false => pki
                .issuer_chain(role["issuer_ref"].as_str().unwrap_or("default"))
                .await?
                .into_iter()
                .next(),
        };
        Ok(Self { has_all_roots: !roots.is_empty(), roots, issuer, role })
    }

    /// The roots that a set should have after `set`, for a leaf with these `issuers`, and the
    /// fingerprints of those that are ours to take out later. Roots that were there before us stay
    /// until they expire, as peers may need them.
    pub(super) fn roots_after(
        &self,
        set: Option<&Set>,
        issuers: &[Certificate],
    ) -> (Vec<Certificate>, Vec<String>) {
        let mut own: BTreeSet<_> =
            set.iter().flat_map(|set| set.record.own_roots.clone()).collect();
        let in_use = set.and_then(|set| set.keys.current().anchor().cloned());
        let stays = |root: &Certificate| {
            !self.has_all_roots
                || !own.contains(&root.fingerprint())
                || Some(root) == in_use.as_ref()
        };
        let mut roots: Vec<_> =
            set.map(Set::roots).unwrap_or_default().into_iter().filter(stays).collect();
        for root in self.roots.iter().chain(issuers) {
            own.insert(root.fingerprint());
            roots.push(root.clone());
        }
        roots.retain(|root| root.not_after() > Timestamp::now());
        roots.sort_by(|a, b| a.der().cmp(b.der()));
        roots.dedup();
        let own =
            roots.iter().map(Certificate::fingerprint).filter(|it| own.contains(it)).collect();
        (roots, own)
    }

    /// Why `set` must be issued anew.
    pub(super) fn objection(
        &self,
        set: &Set,
        asked: &PkiSettings,
        key_type: Option<KeyType>,
    ) -> Option<&'static str> {
        let has_other_issuer = self.issuer.as_ref().is_some_and(|issuer| {
            // A role that we may not read can have another issuer than the mount's default.
            !set.leaf.is_issued_by(issuer)
                && set.record.expected_issuer != Some(issuer.fingerprint())
        });
        let reasons = [
            (!set.is_valid(), "the certificate is not valid now"),
            (!has_names(&set.leaf, asked), "other names are wanted"),
            (!self.allows_key(&set.leaf, key_type), "another type of key is wanted"),
            (has_other_issuer, "the issuer has changed"),
            (set.due() <= SystemTime::now(), "it is due"),
        ];
        reasons.into_iter().find(|(holds, _)| *holds).map(|(_, reason)| reason)
    }

    fn allows_key(&self, leaf: &Certificate, asked: Option<KeyType>) -> bool {
        let has = leaf.key_type();
        if let Some(asked) = asked {
            return has == name_of(asked);
        }
        let bits: Option<u64> = has.rsplit([' ', '-']).next().and_then(|bits| bits.parse().ok());
        match self.role["key_type"].as_str() {
            Some("rsa") => has.starts_with("RSA ") && bits >= self.role["key_bits"].as_u64(),
            Some("ec") => has.starts_with("ECDSA ") && bits >= self.role["key_bits"].as_u64(),
            Some("ed25519") => has == "Ed25519",
            _ => true,
        }
    }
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
        && others(&leaf.names()) == others(&asked.alt_names)
}

/// As [`Certificate::key_type`] has it.
fn name_of(key_type: KeyType) -> &'static str {
    match key_type {
        KeyType::P256 => "ECDSA P-256",
        KeyType::P384 => "ECDSA P-384",
        KeyType::P521 => "ECDSA P-521",
        KeyType::Ed25519 => "Ed25519",
        KeyType::Rsa2048 => "RSA 2048",
        KeyType::Rsa3072 => "RSA 3072",
        KeyType::Rsa4096 => "RSA 4096",
    }
}
