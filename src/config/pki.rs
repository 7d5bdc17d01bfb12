//! An identity from Vault's PKI engine, in place of files.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::values::one_or_many;
use crate::error::redact::Redacted;

/// What to ask Vault's PKI engine for.
///
/// Vault is reached as the agent's config or `VAULT_*` say, never with the explicit settings,
/// which keeps the bootstrap identity apart. With no token, it logs in with that certificate.
#[derive(Clone, Deserialize, Serialize)]
#[cfg_attr(feature = "commands", derive(clap::Args))]
#[cfg_attr(
    feature = "commands",
    command(
        next_help_heading = "An identity from Vault's PKI engine (reached as VAULT_* or --nomad-config say)"
    )
)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct PkiSettings {
    /// The mount and role that sign a key made in memory, such as `pki/nomad-client`.
    #[cfg_attr(
        feature = "commands",
        arg(long = "vault-pki", value_name = "MOUNT/ROLE", required = false)
    )]
    #[cfg_attr(feature = "commands", arg(requires = "common_name", conflicts_with = "cert"))]
    #[serde(default)]
    pub role: String,
    /// The certificate's common name.
    #[cfg_attr(
        feature = "commands",
        arg(long, value_name = "NAME", required = false, requires = "role")
    )]
    #[serde(default)]
    pub common_name: String,
    /// A further DNS name, IP address or URI (repeatable).
    #[cfg_attr(
        feature = "commands",
        arg(long = "alt-name", value_name = "NAME", requires = "role")
    )]
    #[serde(default, rename = "alt_name", deserialize_with = "one_or_many")]
    pub alt_names: Vec<String>,
    /// The lifetime to ask for. Default: the role's.
    #[cfg_attr(feature = "commands", arg(long, value_name = "DURATION", requires = "role"))]
    #[cfg_attr(feature = "commands", arg(value_parser = super::values::positive_duration))]
    #[serde(default, with = "super::optional_duration")]
    pub ttl: Option<Duration>,
    /// A file with the token for Vault. Default: `VAULT_TOKEN`, or a login with `VAULT_CLIENT_CERT`.
    #[cfg_attr(feature = "commands", arg(id = "vault_token_file", long = "vault-token-file"))]
    #[cfg_attr(feature = "commands", arg(value_name = "FILE", requires = "role"))]
    #[serde(rename = "vault_token_file")]
    pub token_file: Option<PathBuf>,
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
        }
    }
}

impl fmt::Debug for PkiSettings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PkiSettings")
            .field("role", &self.role)
            .field("common_name", &self.common_name)
            .field("alt_names", &self.alt_names)
            .field("ttl", &self.ttl)
            .field("token_file", &Redacted(&self.token_file))
            .finish()
    }
}
