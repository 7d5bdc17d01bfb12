//! One certificate's settings, the same as flags and in a file.

use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Deserialize;
use toml::Spanned;

use super::names::Names;
use super::plan::time::Turn;
use super::set::FILE_NAMES;
use crate::check::target::Target;
use crate::cli::host::variables::expand;
use crate::cli::routes::socket::{Checked, Group, Mode, Parse, User};
use crate::cli::toml_file::{Mistake, Table, keys_of, read_tables};
use crate::config::client_settings::ClientSettings;
use crate::config::command_line::CommandLine;
use crate::config::login::check_login;
use crate::config::pki::PkiSettings;
use crate::config::values::{one_or_many, positive_duration};
use crate::error::call::Error;
use crate::error::finding::LoadError;
use crate::hashicorp::vault::dialect::KeyType;
use crate::refresh::read::read_config;

/// One certificate of `renew`.
#[derive(Clone, Default, Deserialize, clap::Args)]
#[command(next_help_heading = "Certificate")]
#[serde(default, deny_unknown_fields)]
pub(crate) struct RenewSettings {
    /// Its name in logs and metrics. Default: the common name
    #[arg(long, value_name = "NAME")]
    pub(super) name: Option<String>,
    /// The directory for its files
    #[arg(long, value_name = "DIR")]
    pub(crate) out: Option<PathBuf>,
    /// The name there of the certificate with its chain. Default: cert.pem
    #[arg(long, value_name = "NAME", value_parser = expand)]
    pub(super) cert_name: Option<String>,
    /// That of the key. Default: key.pem
    #[arg(long, value_name = "NAME", value_parser = expand)]
    pub(super) key_name: Option<String>,
    /// That of the CA file. Default: ca.pem
    #[arg(long, value_name = "NAME", value_parser = expand)]
    pub(super) ca_name: Option<String>,
    /// Also write the key and the chain into one PEM file, as haproxy wants
    #[arg(long, value_name = "NAME", value_parser = expand)]
    pub(super) bundle_name: Option<String>,
    /// Also write them as a PKCS#12 keystore
    #[arg(long, value_name = "NAME", value_parser = expand)]
    pub(super) pkcs12_name: Option<String>,
    /// A file whose first line is that keystore's password
    #[arg(long, value_name = "FILE")]
    pub(super) pkcs12_password_file: Option<PathBuf>,
    /// An earlier table writes the CA file of that name.
    #[arg(skip)]
    #[serde(skip)]
    pub(super) shares_ca_file: bool,
    /// The kind of key. Default: that of the key that is there, or p256, or what the role demands
    #[arg(long, value_name = "TYPE")]
    pub(super) key_type: Option<KeyType>,
    /// The key's permissions. Default: those of the key that is there, or 0600
    #[arg(long, value_name = "OCTAL")]
    pub(super) key_mode: Option<Checked<Mode>>,
    /// The files' owner. Default: that of the key that is there
    #[arg(long, value_name = "USER[:GROUP]")]
    pub(super) owner: Option<Checked<Owner>>,
    /// The files' group. Default: that of the key that is there
    #[arg(long, value_name = "GROUP|GID")]
    pub(super) group: Option<Checked<Group>>,
    /// Renew when this share of the lifetime has passed, less some jitter. Default: 70%
    #[arg(long, value_name = "PERCENT%")]
    pub(super) renew_at: Option<Checked<Share>>,
    /// Where Vault is (repeatable, for failover). Default: VAULT_ADDR
    #[arg(long, value_name = "URL", value_delimiter = ',')]
    #[serde(deserialize_with = "one_or_many")]
    pub(super) vault_address: Vec<String>,
    /// Follow a Vault standby's redirect, with our token, to this origin (repeatable)
    #[arg(long, value_name = "URL")]
    #[serde(deserialize_with = "one_or_many")]
    pub(super) allow_redirect: Vec<String>,
    /// A peer that must not refuse a certificate before it is written (repeatable)
    #[arg(long, value_name = "URL", value_parser = expand)]
    #[serde(deserialize_with = "one_or_many")]
    pub(super) try_on: Vec<String>,
    /// The command that makes the process reload. It runs with no shell
    #[arg(long, value_name = "COMMAND")]
    pub(super) exec: Option<CommandLine>,
    /// How long that command may take. Default: 30s
    #[arg(long, value_name = "DURATION", value_parser = positive_duration)]
    #[serde(with = "crate::config::optional_duration")]
    pub(super) exec_timeout: Option<Duration>,
    /// Or else, send SIGHUP to the process in this file
    #[arg(long, value_name = "FILE")]
    pub(crate) pid_file: Option<PathBuf>,
    /// A listener of that process, which must then serve the certificate (repeatable)
    #[arg(long, value_name = "URL", value_parser = expand)]
    #[serde(deserialize_with = "one_or_many")]
    pub(super) verify: Vec<String>,
    /// How long it may take after each signal. Default: 10s
    #[arg(long, value_name = "DURATION", value_parser = positive_duration)]
    #[serde(with = "crate::config::optional_duration")]
    pub(super) verify_timeout: Option<Duration>,
    /// Of N servers that must not reload together, this is number I. Each gets its own time on the clock
    #[arg(long, value_name = "I/N")]
    pub(super) turn: Option<Checked<Turn>>,
    #[arg(skip)]
    #[serde(skip)]
    pub(crate) identity: ClientSettings,
}

impl RenewSettings {
    /// Sets what Vault is asked for, or else the files that another program writes.
    pub(crate) fn identity(self, identity: ClientSettings) -> Self {
        Self { identity, ..self }
    }

    pub(crate) fn name(&self) -> &str {
        let common_name = self.identity.vault_pki.as_ref().map(|pki| pki.common_name.as_str());
        let common_name = common_name.filter(|name| !name.is_empty());
        self.name.as_deref().or(common_name).or(self.cert_name.as_deref()).unwrap_or("default")
    }

    pub(super) fn file_names(&self) -> Names {
        let given = [&self.cert_name, &self.key_name, &self.ca_name];
        Names {
            files: [0, 1, 2].map(|index| given[index].clone().unwrap_or(FILE_NAMES[index].into())),
            bundle: self.bundle_name.clone(),
            keystore: self.pkcs12_name.clone(),
            keystore_password: self.pkcs12_password_file.clone(),
            shares_ca_file: self.shares_ca_file,
        }
    }

    pub(super) fn targets(&self, urls: &[String]) -> Result<Vec<Target>, Error> {
        let named = |target: Target| Target {
            server_name: target.server_name.clone().or(self.identity.server_name.clone()),
            ..target
        };
        let target = |url| Target::new(url).map_err(|error| error.within("`verify` or `try_on`"));
        urls.iter().map(|url| target(url).map(named)).collect()
    }

    pub(super) fn owner_and_group(&self) -> (Option<u32>, Option<u32>) {
        let owner = self.owner.as_ref().map(|owner| &owner.value);
        let group = self.group.as_ref().map(|group| &group.value);
        let group = group.or(owner.and_then(|owner| owner.1.as_ref()));
        (owner.map(|owner| owner.0.0), group.map(|group| group.0))
    }

    /// All that it says of who may read the files.
    pub(super) fn access(&self) -> impl PartialEq {
        (self.owner_and_group(), self.key_mode.as_ref().map(|mode| mode.value.0))
    }

    /// The one check of the settings, for flags and the file alike.
    pub(crate) fn validate(&self) -> Result<(), Error> {
        if let Some(rule) = self.broken_rule() {
            return Err(Error::invalid(rule));
        }
        if let Some(asked) = &self.identity.vault_pki {
            asked.validate()?;
        }
        check_login(&self.identity)?;
        self.file_names().validate()?;
        self.targets(&self.try_on)?;
        self.targets(&self.verify).map(drop)
    }

    fn broken_rule(&self) -> Option<&'static str> {
        let identity = &self.identity;
        let has_signal = self.exec.is_some() || self.pid_file.is_some();
        let out = self.out.as_ref().map(|out| out.to_string_lossy());
        let is_issued = identity.vault_pki.is_some();
        let is_for_writing = self.out.is_some()
            || [
                &self.cert_name,
                &self.key_name,
                &self.ca_name,
                &self.bundle_name,
                &self.pkcs12_name,
            ]
            .iter()
            .any(|name| name.is_some())
            || self.key_type.is_some()
            || self.key_mode.is_some()
            || self.owner.is_some()
            || self.group.is_some()
            || self.renew_at.is_some()
            || !self.vault_address.is_empty()
            || !self.allow_redirect.is_empty();
        let rules = [
            (
                is_issued == identity.cert.is_some(),
                "give either a role of Vault's PKI (--vault-pki), or the files that another program writes (--cert)",
            ),
            (
                identity.vault_pki.as_ref().is_some_and(|pki| pki.role.is_empty()),
                "Vault's PKI needs a role (--vault-pki)",
            ),
            (
                self.pkcs12_name.is_some() != self.pkcs12_password_file.is_some(),
                "a keystore needs a name and a password (--pkcs12-name, --pkcs12-password-file)",
            ),
            (
                is_issued && out.as_ref().is_none_or(|out| out.trim().is_empty()),
                "name the directory to write to (--out)",
            ),
            (
                self.out.as_deref().is_some_and(needs_expanding),
                "`~`, variables and templates are not expanded. Write the directory's path in full (--out)",
            ),
            (
                self.pid_file.as_deref().is_some_and(needs_expanding),
                "`~`, variables and templates are not expanded. Write the pid file's path in full (--pid-file)",
            ),
            (
                self.group.is_some() && self.owner.as_ref().is_some_and(|it| it.value.1.is_some()),
                "give the group once: after the owner, or by itself",
            ),
            (
                is_issued
                    && (identity.key_password_file.is_some()
                        || !identity.crls.is_empty()
                        || identity.ca_pem.is_some()),
                "a key password, revocation lists and a CA as text go only with files that another program writes",
            ),
            (
                !is_issued && (is_for_writing || !self.try_on.is_empty()),
                "only a certificate from Vault's PKI is tried and written (--vault-pki)",
            ),
            (
                !is_issued && !has_signal,
                "say how to make the process reload (--exec or --pid-file)",
            ),
            (
                self.exec.is_some() && self.pid_file.is_some(),
                "give a command or a pid file, not both",
            ),
        ];
        rules.into_iter().find(|(is_broken, _)| *is_broken).map(|(_, rule)| rule)
    }
}

/// Several certificates, and the address of their metrics.
pub(crate) struct RenewFile {
    /// Where to serve metrics, health and status.
    pub(crate) metrics: Option<String>,
    /// One for each `[[certificate]]`.
    pub(crate) certificates: Vec<RenewSettings>,
}

impl RenewFile {
    /// Blocks.
    pub(crate) fn read(path: &Path) -> Result<Self, Error> {
        let file = read_config(path);
        Self::parse(&file.map_err(|it| LoadError::new("the config file", it))?.bytes, path)
    }

    /// Reads `content`, which is that of the file at `path`. Relative names start at its directory.
    ///
    /// # Errors
    /// When there is a mistake. The message names the line.
    pub(crate) fn parse(content: &[u8], path: &Path) -> Result<Self, Error> {
        let mut certificates: Vec<RenewSettings> = Vec::new();
        let metrics = read_tables(content, path, "certificate", |mut table| {
            let mut next = parse_certificate(&mut table)?;
            if certificates.iter().any(|other| other.name() == next.name()) {
                return Err(table.mistake("each certificate needs a `name` of its own"));
            }
            let own = [&mut next.out, &mut next.pid_file, &mut next.pkcs12_password_file];
            for file in next.identity.paths_mut().chain(own.into_iter().flatten()) {
                *file = path.parent().unwrap_or(path).join(&file);
            }
            for other in &certificates {
                let (Some(ours), Some(theirs)) = (&next.out, &other.out) else { continue };
                let shared = next.file_names().share_with(ours, &other.file_names(), theirs);
                next.shares_ca_file |= shared.map_err(|problem| table.mistake(&problem))?;
            }
            certificates.push(next);
            Ok(())
        })?;
        Ok(Self { metrics, certificates })
    }
}

fn parse_certificate(table: &mut Table<'_>) -> Result<RenewSettings, Mistake> {
    let mut known =
        [keys_of::<RenewSettings>(), keys_of::<ClientSettings>(), keys_of::<PkiSettings>()]
            .concat();
    known.retain(|key| *key != "role");
    for (theirs, ours) in CONSUL_TEMPLATE_KEYS {
        if table.entries.contains_key(theirs) {
            return Err(table.mistake(&format!("unknown key `{theirs}`; here that is `{ours}`")));
        }
    }
    table.allow_only(&known)?;
    // As with the flag, `vault_pki` is the role.
    let role = table.entries.remove("vault_pki");
    let is_issued = role.is_some();
    table.entries.extend(role.map(|role| (Spanned::new(role.span(), "role".into()), role)));
    let identity =
        ClientSettings { vault_pki: is_issued.then(|| table.part()).transpose()?, ..table.part()? };
    let settings = table.part::<RenewSettings>()?.identity(identity);
    settings.validate().map_err(|error| table.mistake(error.message()))?;
    Ok(settings)
}

fn needs_expanding(path: &Path) -> bool {
    let text = path.to_string_lossy();
    text.starts_with(['~', '$']) || text.contains("{{")
}

/// `USER`, or `USER:GROUP` as `chown` takes it.
#[derive(Clone)]
pub(super) struct Owner(User, Option<Group>);

impl Parse for Owner {
    const NUMERIC: bool = true;

    fn parse(text: &str) -> Result<Self, String> {
        match text.split_once(':') {
            Some((user, group)) => Ok(Self(User::parse(user)?, Some(Group::parse(group)?))),
            None => Ok(Self(User::parse(text)?, None)),
        }
    }
}

/// A share of the lifetime, from 0 to 1.
#[derive(Clone)]
pub(super) struct Share(pub(super) f64);

impl Parse for Share {
    const NUMERIC: bool = true;

    fn parse(text: &str) -> Result<Self, String> {
        match text.strip_suffix('%').map(|number| number.trim().parse::<f64>()) {
            Some(Ok(percent)) if (1.0..=90.0).contains(&percent) => Ok(Self(percent / 100.0)),
            Some(_) | None => {
                Err("write the share of the lifetime that has passed, from 1% to 90%".into())
            }
        }
    }
}

impl Parse for Turn {
    fn parse(text: &str) -> Result<Self, String> {
        let numbers = text
            .split_once('/')
            .and_then(|(number, count)| number.parse::<u32>().ok().zip(count.parse().ok()));
        let valid =
            numbers.filter(|(number, count)| (1..=*count).contains(number) && *count <= 100);
        valid
            .map(|(number, count)| Self { index: number - 1, count })
            .ok_or("write it as 2/3, for the second of three servers; at most 100".into())
    }
}

const CONSUL_TEMPLATE_KEYS: [(&str, &str); 7] = [
    ("alt_names", "alt_name"),
    ("command", "exec"),
    ("destination", "out"),
    ("ip_sans", "alt_name"),
    ("perms", "key_mode"),
    ("uri_sans", "alt_name"),
    ("user", "owner"),
];
