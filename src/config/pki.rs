//! An identity from Vault's PKI engine, in place of files.

use std::fmt;
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize};

use super::values::{one_or_many, positive_duration};
use crate::error::call::Error;
use crate::error::redact::Redacted;
use crate::hashicorp::vault::anchors::TrustLevel;
use crate::hashicorp::vault::client::Vault;
use crate::hashicorp::vault::pki::Pki;

/// What to ask Vault's PKI engine for.
///
/// Vault is reached as the agent's config or `VAULT_*` say, never with the explicit settings,
/// which keeps the bootstrap identity apart. With no token, it logs in with that certificate.
#[derive(Clone, PartialEq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct PkiSettings {
    /// The mount and role that sign a key made in memory, such as `pki/nomad-client`.
    #[serde(default)]
    pub role: String,
    /// The certificate's common name. It may be empty, if the role has `require_cn=false`.
    #[serde(default)]
    pub common_name: String,
    /// Further DNS names, IP addresses, URIs or email addresses. One entry may list several with commas.
    #[serde(default, rename = "alt_name", deserialize_with = "one_or_many")]
    pub alt_names: Vec<String>,
    /// The lifetime to ask for. Default: the role's.
    #[serde(default, deserialize_with = "optional_lifetime")]
    #[serde(serialize_with = "super::optional_duration::serialize")]
    pub ttl: Option<Duration>,
    /// A file with the token for Vault. Default: `VAULT_TOKEN`, or a login with `VAULT_CLIENT_CERT`.
    #[serde(rename = "vault_token_file")]
    pub token_file: Option<PathBuf>,
    /// How far up the mount's chains to trust. Default: as far as the CA file does, or else the root.
    pub trust: Option<TrustLevel>,
}

impl PkiSettings {
    /// With the role's lifetime, and no further names.
    pub fn new(role: impl Into<String>, common_name: impl Into<String>) -> Self {
        Self {
            role: role.into(),
            common_name: common_name.into(),
            alt_names: Vec::new(),
            ttl: None,
            token_file: None,
            trust: None,
        }
    }

    /// Finds the mistakes that need no Vault to be seen.
    pub(crate) fn validate(&self) -> Result<(), Error> {
        self.path()?;
        if self.common_name.contains("{{") || self.alt_names.iter().any(|it| it.contains("{{")) {
            return Err(
                Error::invalid("templates are not expanded").with_fix("give the name itself")
            );
        }
        for name in self.further_names() {
            if !name.is_ascii() {
                let why = format!("{name:?} has letters that a certificate's names cannot hold");
                return Err(Error::invalid(why).with_fix("write it in punycode, with xn--"));
            } else if !is_name(&name) {
                let why = format!("{name:?} is not a DNS name, an IP address or a URI");
                let fix = "give each name by itself, with nothing before or after it (`alt_name`)";
                return Err(Error::invalid(why).with_fix(fix));
            }
        }
        let name = &self.common_name;
        let is_network = name.split_once('/').is_some_and(|(ip, _)| ip.parse::<IpAddr>().is_ok());
        if is_network || name.contains(['%', '$']) {
            let why = format!("{name:?} is not a name, and would be issued as it is written");
            return Err(Error::invalid(why).with_fix("give the name itself (`common_name`)"));
        }
        Ok(())
    }

    /// The role may also be written as a template has it, such as `pki/issue/web`.
    fn path(&self) -> Result<RolePath<'_>, Error> {
        let wrong = || Error::invalid("the PKI role must be MOUNT/ROLE, such as pki/nomad-client");
        let (mount, role) = self.role.trim_matches('/').rsplit_once('/').ok_or_else(wrong)?;
        let Some((mount, "issue" | "sign" | "roles")) = mount.rsplit_once('/') else {
            return Ok(RolePath { mount, issuer: None, role });
        };
        Ok(match mount.rsplit_once("/issuer/") {
            Some((mount, issuer)) => RolePath { mount, issuer: Some(issuer), role },
            None => RolePath { mount, issuer: None, role },
        })
    }

    /// The further names one by one. Vault's own parameters list them with commas.
    pub(crate) fn further_names(&self) -> Vec<String> {
        let mut names = Vec::new();
        for list in &self.alt_names {
            names.extend(list.split(',').map(|name| name.trim().to_owned()));
        }
        names.retain(|name| !name.is_empty());
        names
    }

    /// What these settings ask of `vault`.
    pub(crate) fn request(&self, vault: &Vault) -> Result<Pki, Error> {
        let path = self.path()?;
        let mut pki = vault.pki(path.mount, path.role, &self.common_name);
        pki.role.issuer = path.issuer.map(Into::into);
        for name in self.further_names() {
            pki = pki.alt_name(name);
        }
        if let Some(ttl) = self.ttl {
            pki = pki.ttl(ttl);
        }
        if let Some(level) = self.trust {
            pki = pki.trust(level);
        }
        Ok(pki)
    }
}

fn is_name(name: &str) -> bool {
    let is_made_of = |text: &str, signs: &str| {
        text.chars().all(|sign| sign.is_ascii_alphanumeric() || signs.contains(sign))
    };
    match (name.split_once("://"), name.rsplit_once('@')) {
        (Some((scheme, rest)), _) => {
            is_made_of(scheme, "+-.")
                && !rest.contains(|it: char| it.is_whitespace() || "\"${".contains(it))
        }
        (None, Some((user, domain))) => is_made_of(user, "+-._'") && is_made_of(domain, "-."),
        (None, None) => name.parse::<IpAddr>().is_ok() || is_made_of(name, "*-._"),
    }
}

struct RolePath<'a> {
    mount: &'a str,
    issuer: Option<&'a str>,
    role: &'a str,
}

impl fmt::Debug for PkiSettings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PkiSettings")
            .field("role", &self.role)
            .field("common_name", &self.common_name)
            .field("alt_names", &self.alt_names)
            .field("ttl", &self.ttl)
            .field("token_file", &Redacted(&self.token_file))
            .field("trust", &self.trust)
            .finish()
    }
}

/// A duration, or a number of seconds as Vault takes it.
pub(crate) fn lifetime(text: &str) -> Result<Duration, String> {
    let is_number = !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit());
    positive_duration(&if is_number { format!("{text}s") } else { text.into() })
}

fn optional_lifetime<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Duration>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected a duration in quotes, or a number of seconds")]
    enum Form {
        Seconds(u64),
        Text(String),
    }
    let text = match Form::deserialize(input)? {
        Form::Seconds(seconds) => seconds.to_string(),
        Form::Text(text) => text,
    };
    lifetime(&text).map(Some).map_err(D::Error::custom)
}
