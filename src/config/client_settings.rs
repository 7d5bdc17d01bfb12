use std::fmt;
use std::path::PathBuf;

use secrecy::SecretString;
use serde::{Deserialize, Serialize};

use super::values::one_or_many;
use crate::error::finding::{Fault, Finding, LoadError};
use crate::error::redact::{Redacted, WITHHELD};
use crate::net::address::{Address, Unparsed};
use crate::source::files::paths::{Files, Roots};

/// One of the three servers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Product {
    /// Nomad's RPC port.
    Nomad,
    /// Consul's HTTP API.
    Consul,
    /// Vault's HTTP API.
    Vault,
}

impl Product {
    /// In lower case. It is also the name of the product's keyloader.
    pub fn name(self) -> &'static str {
        match self {
            Self::Nomad => "nomad",
            Self::Consul => "consul",
            Self::Vault => "vault",
        }
    }
}

impl fmt::Display for Product {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// What one source says of one client. Begin with `default()`, and set the fields that you have;
/// the next source fills the rest.
///
/// Through serde, the identity's fields are also the keys of a route.
#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct ClientSettings {
    /// The servers.
    #[serde(skip)]
    pub addresses: Vec<String>,
    /// Our certificate, with its intermediates.
    pub cert: Option<PathBuf>,
    /// Its key, unless the certificate's file holds it.
    pub key: Option<PathBuf>,
    /// A file whose first line is the key's password.
    pub key_password_file: Option<PathBuf>,
    /// The CA certificates to verify servers against. Default: the system's, except for Nomad.
    pub ca: Option<PathBuf>,
    /// CA certificates as PEM text, where `ca` is not set.
    pub ca_pem: Option<String>,
    /// Refuse servers that these revocation lists name.
    #[serde(
        rename = "crl",
        deserialize_with = "one_or_many",
        skip_serializing_if = "Vec::is_empty"
    )]
    pub crls: Vec<PathBuf>,
    /// The name or SPIFFE ID to verify the server as, where that is not its address.
    pub server_name: Option<String>,
    /// A file with the token, which is followed.
    #[serde(skip)]
    pub token_file: Option<PathBuf>,
    /// A fixed token, where the same source names no file.
    #[serde(skip)]
    pub token: Option<SecretString>,
    /// The namespace of calls.
    #[serde(skip)]
    pub namespace: Option<String>,
    /// Nomad's region.
    #[serde(skip)]
    pub region: Option<String>,
    /// Where a Vault standby may send us.
    #[serde(skip)]
    pub allow_redirects: Vec<String>,
    /// Log in to Vault by this method, and keep the token alive.
    pub vault_login: Option<LoginMethod>,
    /// Where that method is mounted, below `auth/`. Default: its name.
    pub vault_login_mount: Option<String>,
    /// The role, for `cert`, `jwt` and `kubernetes`.
    pub vault_role: Option<String>,
    /// A file with AppRole's role ID.
    pub vault_role_id_file: Option<PathBuf>,
    /// A file with AppRole's secret ID.
    pub vault_secret_id_file: Option<PathBuf>,
    /// A file with the JWT. Default for `kubernetes`: the pod's service account token.
    pub vault_jwt_file: Option<PathBuf>,
    #[cfg(feature = "commands")]
    pub(crate) vault_token_command: Option<super::command_line::CommandLine>,
    /// The token of an AppRole login is kept beside its secret ID, for the next run.
    #[serde(skip)]
    pub(crate) keeps_token: bool,
    /// Has Vault issue the identity. `cert` and `key` are then unused, and `ca` is trusted besides
    /// the roots that Vault has.
    #[cfg(feature = "vault-pki")]
    pub vault_pki: Option<crate::config::pki::PkiSettings>,
}

impl PartialEq for ClientSettings {
    fn eq(&self, other: &Self) -> bool {
        fn rest(it: &ClientSettings) -> impl PartialEq {
            let token = it.token.as_ref().map(secrecy::ExposeSecret::expose_secret);
            let names = [&it.server_name, &it.namespace, &it.region];
            (token, names, [&it.addresses, &it.allow_redirects], it.keeps_token)
        }
        self.has_same_source_as(other) && rest(self) == rest(other)
    }
}

/// How to get a Vault token.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[cfg_attr(feature = "commands", derive(clap::ValueEnum))]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum LoginMethod {
    /// With the certificate that Vault is called with.
    Cert,
    /// With a role ID and a secret ID.
    Approle,
    /// With a JWT, such as Nomad's workload identity.
    Jwt,
    /// With a pod's service account.
    Kubernetes,
    /// No login, but the given token is kept renewed.
    Token,
}

impl TryFrom<&ClientSettings> for Files {
    type Error = LoadError;

    fn try_from(settings: &ClientSettings) -> Result<Self, LoadError> {
        settings.files().map_err(|finding| LoadError::new("the identity", finding))
    }
}

impl fmt::Debug for ClientSettings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("ClientSettings");
        fields
            .field("addresses", &Unparsed(self.addresses.clone()))
            .field("cert", &Redacted(&self.cert))
            .field("key", &Redacted(&self.key))
            .field("key_password_file", &self.key_password_file.as_ref().map(|_| WITHHELD))
            .field("ca", &Redacted(&self.ca))
            .field("crls", &Redacted(&self.crls))
            .field("server_name", &Redacted(&self.server_name))
            .field("token_file", &Redacted(&self.token_file))
            .field("token", &self.token)
            .field("namespace", &Redacted(&self.namespace))
            .field("region", &Redacted(&self.region))
            .field("vault_login", &self.vault_login)
            .field("allow_redirects", &Unparsed(self.allow_redirects.clone()));
        #[cfg(feature = "vault-pki")]
        fields.field("vault_pki", &self.vault_pki);
        fields.finish_non_exhaustive()
    }
}

impl ClientSettings {
    /// The identity's files.
    pub(crate) fn files(&self) -> Result<Files, Finding> {
        let system = || openssl_probe::probe().cert_file.map(Roots::Path);
        let inline = || self.ca_pem.clone().map(|pem| Roots::Inline(INLINE_CA, pem));
        let roots = self.ca.clone().map(Roots::Path).or_else(inline).or_else(system);
        let roots = roots.ok_or_else(|| {
            setting("no CA is named, and the system has no CA bundle", "name a CA file (`ca`)")
        })?;
        let mut files = self.pair()?.with_roots(roots);
        for crl in &self.crls {
            files = files.crl(crl);
        }
        if let Some(file) = &self.key_password_file {
            files = files.key_password_file(file);
        }
        Ok(files)
    }

    /// The certificate and its key, with no roots yet.
    pub(super) fn pair(&self) -> Result<Files, Finding> {
        match (&self.cert, &self.key) {
            (Some(cert), key) => Ok(Files::new(cert, key.as_ref().unwrap_or(cert), "")),
            (None, None) => Ok(Files::trust_only("")),
            (None, Some(key)) => {
                Err(setting("a key is named, but no certificate", "name it too (`cert`)").at(key))
            }
        }
    }

    /// Whether both get their identity from the same files, or the same request to Vault.
    pub(crate) fn has_same_source_as(&self, other: &Self) -> bool {
        fn source(it: &ClientSettings) -> impl PartialEq {
            (
                [&it.cert, &it.key, &it.key_password_file, &it.ca, &it.token_file],
                (&it.ca_pem, &it.crls),
                (it.vault_login, &it.vault_login_mount, &it.vault_role),
                [&it.vault_role_id_file, &it.vault_secret_id_file, &it.vault_jwt_file],
                #[cfg(feature = "vault-pki")]
                &it.vault_pki,
                #[cfg(feature = "commands")]
                &it.vault_token_command,
            )
        }
        source(self) == source(other)
    }

    /// A host that has no token and no login, but a certificate, logs in with that to be issued one.
    #[cfg(feature = "vault-pki")]
    pub(crate) fn or_cert_login(mut self) -> Self {
        let has_token = self.token.is_some() || self.token_file.is_some();
        if !has_token && !self.logs_in() && self.cert.is_some() && self.uses_tls() {
            self.vault_login = Some(LoginMethod::Cert);
        }
        self
    }

    /// Every file that is named.
    #[cfg(feature = "commands")]
    pub(crate) fn paths_mut(&mut self) -> impl Iterator<Item = &mut PathBuf> {
        let bootstrap_token = self.vault_pki.as_mut().and_then(|pki| pki.token_file.as_mut());
        let single = [
            &mut self.cert,
            &mut self.key,
            &mut self.key_password_file,
            &mut self.ca,
            &mut self.token_file,
            &mut self.vault_role_id_file,
            &mut self.vault_secret_id_file,
            &mut self.vault_jwt_file,
        ];
        single.into_iter().flatten().chain(&mut self.crls).chain(bootstrap_token)
    }

    /// The part that says how to log in to the Vault that issues this identity.
    #[cfg(feature = "vault-pki")]
    pub(crate) fn bootstrap(&self) -> Self {
        Self {
            token_file: self.vault_pki.as_ref().and_then(|pki| pki.token_file.clone()),
            vault_login: self.vault_login,
            vault_login_mount: self.vault_login_mount.clone(),
            vault_role: self.vault_role.clone(),
            vault_role_id_file: self.vault_role_id_file.clone(),
            vault_secret_id_file: self.vault_secret_id_file.clone(),
            vault_jwt_file: self.vault_jwt_file.clone(),
            #[cfg(feature = "commands")]
            vault_token_command: self.vault_token_command.clone(),
            ..Self::default()
        }
    }

    /// Whether it gets its token by a login, or from a command.
    pub(crate) fn logs_in(&self) -> bool {
        #[cfg(feature = "commands")]
        if self.vault_token_command.is_some() {
            return true;
        }
        self.vault_login.is_some()
    }

    /// Whether the identity comes from Vault rather than from files.
    pub(super) fn is_issued(&self) -> bool {
        #[cfg(feature = "vault-pki")]
        return self.vault_pki.is_some();
        #[cfg(not(feature = "vault-pki"))]
        false
    }

    pub(crate) fn names_tls_files(&self) -> bool {
        self.is_issued()
            || self.cert.is_some()
            || self.key.is_some()
            || self.ca.is_some()
            || self.ca_pem.is_some()
    }

    /// Whether any address needs TLS.
    pub(crate) fn uses_tls(&self) -> bool {
        self.addresses.is_empty()
            || !self
                .addresses
                .iter()
                .all(|address| Address::url(address).is_ok_and(|address| !address.tls))
    }

    /// For settings that ask for TLS, as `asks` says: refuses a plain address on another host.
    pub(super) fn refuse_exposed_address(&self, asks: &str) -> Result<(), Finding> {
        let mut addresses = self.addresses.iter().flat_map(|text| Address::url(text));
        let Some(plain) = addresses.find(Address::is_exposed) else { return Ok(()) };
        let cause = format!(
            "{asks}, but the address is not https://, so {plain} would get tokens in the clear"
        );
        let fix = format!(
            "use https://{plain} or that server's TLS port; if it has no TLS, remove those settings"
        );
        Err(setting(cause, fix))
    }

    /// Fills what is unset from `lower`. Things that belong together come from one source.
    pub(super) fn or(mut self, lower: Self) -> Self {
        if self.addresses.is_empty() {
            self.addresses = lower.addresses;
        }
        if self.cert.is_none() && self.key.is_none() {
            (self.cert, self.key) = (lower.cert, lower.key);
        }
        if self.ca.is_none() && self.ca_pem.is_none() {
            (self.ca, self.ca_pem) = (lower.ca, lower.ca_pem);
        }
        if self.token_file.is_none() && self.token.is_none() {
            (self.token_file, self.token) = (lower.token_file, lower.token);
        }
        self.server_name = self.server_name.or(lower.server_name);
        self.namespace = self.namespace.or(lower.namespace);
        self.region = self.region.or(lower.region);
        self
    }
}

pub(crate) fn setting(cause: impl fmt::Display, fix: impl fmt::Display) -> Finding {
    Finding::critical(Fault::Setting, cause, fix)
}

const INLINE_CA: &str = "VAULT_CACERT_BYTES or ca_pem";
