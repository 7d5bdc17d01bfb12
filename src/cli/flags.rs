//! The flags for the library's settings. Each is named as its key is.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;

use crate::cli::host::variables::expand;
use crate::config::client_settings::{ClientSettings, LoginMethod};
use crate::config::command_line::CommandLine;
use crate::config::pki::{PkiSettings, lifetime};
use crate::hashicorp::vault::anchors::TrustLevel;

#[derive(Args, Clone)]
pub(crate) struct IdentityFlags {
    /// Our certificate, with its intermediates
    #[arg(long, value_name = "FILE")]
    cert: Option<PathBuf>,
    /// Its key, unless the certificate's file holds it
    #[arg(long, value_name = "FILE", requires = "cert")]
    key: Option<PathBuf>,
    /// A file whose first line is the key's password
    #[arg(long, value_name = "FILE")]
    key_password_file: Option<PathBuf>,
    /// The CA certificates to verify servers against. Default: the system's, except for Nomad
    #[arg(long, value_name = "FILE|DIR")]
    ca: Option<PathBuf>,
    /// Refuse servers that this revocation list names (repeatable)
    #[arg(long, value_name = "FILE")]
    crl: Vec<PathBuf>,
    /// The name or SPIFFE ID to verify the server as, where that is not its address
    #[arg(long, value_name = "NAME")]
    server_name: Option<String>,
    /// Log in to Vault by this method, and keep the token alive
    #[arg(long, value_name = "METHOD", help_heading = LOGIN)]
    vault_login: Option<LoginMethod>,
    /// Where that method is mounted, below `auth/`. Default: its name
    #[arg(long, value_name = "MOUNT", help_heading = LOGIN, requires = "vault_login")]
    vault_login_mount: Option<String>,
    /// The role, for `cert`, `jwt` and `kubernetes`
    #[arg(long, value_name = "ROLE", help_heading = LOGIN, requires = "vault_login")]
    vault_role: Option<String>,
    /// A file with AppRole's role ID
    #[arg(long, value_name = "FILE", help_heading = LOGIN, requires = "vault_login")]
    vault_role_id_file: Option<PathBuf>,
    /// A file with AppRole's secret ID
    #[arg(long, value_name = "FILE", help_heading = LOGIN, requires = "vault_login")]
    vault_secret_id_file: Option<PathBuf>,
    /// A file with the JWT. Default for `kubernetes`: the pod's service account token
    #[arg(long, value_name = "FILE", help_heading = LOGIN, requires = "vault_login")]
    vault_jwt_file: Option<PathBuf>,
    /// Or else, a command that prints a token, and runs again when that ends. It has no shell
    #[arg(long, value_name = "COMMAND", help_heading = LOGIN, conflicts_with = "vault_login")]
    vault_token_command: Option<CommandLine>,
}

impl IdentityFlags {
    /// Every field is named here, so that a new setting cannot be left without a flag by mistake.
    pub(crate) fn settings(&self, vault_pki: Option<&PkiFlags>) -> ClientSettings {
        let flags = self.clone();
        ClientSettings {
            cert: flags.cert,
            key: flags.key,
            key_password_file: flags.key_password_file,
            ca: flags.ca,
            crls: flags.crl,
            server_name: flags.server_name,
            vault_login: flags.vault_login,
            vault_login_mount: flags.vault_login_mount,
            vault_role: flags.vault_role,
            vault_role_id_file: flags.vault_role_id_file,
            vault_secret_id_file: flags.vault_secret_id_file,
            vault_jwt_file: flags.vault_jwt_file,
            vault_token_command: flags.vault_token_command,
            keeps_token: false,
            vault_pki: vault_pki.cloned().map(PkiFlags::settings),
            ca_pem: None,
            token: None,
            // The commands that take these have flags of their own for them.
            addresses: Vec::new(),
            token_file: None,
            namespace: None,
            region: None,
            allow_redirects: Vec::new(),
        }
    }
}

#[derive(Args, Clone)]
#[command(
    next_help_heading = "An identity from Vault's PKI engine (reached as VAULT_* or --nomad-config say)"
)]
pub(crate) struct PkiFlags {
    /// The mount and role that sign a key made in memory, such as `pki/nomad-client`
    #[arg(long, value_name = "MOUNT/ROLE", required = false)]
    #[arg(conflicts_with = "cert")]
    vault_pki: String,
    /// The certificate's common name. Names may hold ${HOSTNAME}, ${IP:eth0} and ${VARIABLE}
    #[arg(long, value_name = "NAME", requires = "vault_pki", value_parser = expand)]
    common_name: Option<String>,
    /// A further DNS name, IP address, URI or email address, or several with commas (repeatable)
    #[arg(long, value_name = "NAME", requires = "vault_pki", value_parser = expand)]
    alt_name: Vec<String>,
    /// The lifetime to ask for. Default: the role's
    #[arg(long, value_name = "DURATION", value_parser = lifetime, requires = "vault_pki")]
    ttl: Option<Duration>,
    /// A file with the token for Vault. Default: `VAULT_TOKEN`, or a login with `VAULT_CLIENT_CERT`
    #[arg(long, value_name = "FILE", requires = "vault_pki")]
    vault_token_file: Option<PathBuf>,
    /// How far up the mount's chains to trust. Default: as far as the CA file does, or else the root
    #[arg(long, value_name = "LEVEL", requires = "vault_pki")]
    trust: Option<TrustLevel>,
}

impl PkiFlags {
    fn settings(self) -> PkiSettings {
        PkiSettings {
            role: self.vault_pki,
            common_name: self.common_name.unwrap_or_default(),
            alt_names: self.alt_name,
            ttl: self.ttl,
            token_file: self.vault_token_file,
            trust: self.trust,
        }
    }
}

const LOGIN: &str = "Logging in to Vault";
