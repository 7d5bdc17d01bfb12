//! Vault's PKI engine as the source of a keyloader.

use std::path::PathBuf;
use std::time::Duration;

use super::anchors::{CaPool, TrustLevel, cas_to_add, mount_needs};
use super::client::Vault;
use super::dialect::KeyType;
use super::mount::{IssuerList, ListedIssuer};
use super::signing::{LONGEST_CLOCK_WAIT, PkiRole, Signed};
use crate::error::call::{Error, FaultKind};
use crate::error::finding::{Finding, LoadError};
use crate::error::kind::ErrorKind;
use crate::error::printable::printable;
use crate::identity::certificate::Certificate;
use crate::identity::generation::Generation;
use crate::identity::keyloader::Keyloader;
use crate::identity::material::Material;
use crate::identity::provider::default_provider;
use crate::identity::store::Store;
use crate::refresh::deadline::ReadDeadline;
use crate::refresh::follow::FollowOptions;
use crate::source::credentials::Credentials;
use crate::source::files::paths::{Files, Roots};
use crate::source::issued::{Issuer, keep_issued};
use crate::util::time::Timestamp;

impl Vault {
    /// Begins an identity that this client has signed at `<mount>/sign/<role>`.
    ///
    /// This client keeps its own identity and token, so an expired certificate can never block
    /// its own renewal.
    ///
    /// ```no_run
    /// # async fn run(bootstrap: freshtls::Vault) -> Result<(), freshtls::Error> {
    /// let keys = bootstrap.pki("pki", "nomad-client", "client.global.nomad").start().await?;
    /// # Ok(()) }
    /// ```
    pub fn pki(&self, mount: &str, role: &str, common_name: &str) -> Pki {
        let role = PkiRole {
            vault: self.clone(),
            mount: mount.trim_matches('/').into(),
            role: role.into(),
            issuer: None,
            common_name: common_name.into(),
            alt_names: Vec::new(),
            ttl: None,
        };
        Pki {
            role,
            files: Files::beside_an_issuer(),
            following: FollowOptions::default(),
            trust: None,
            name: "vault-pki".into(),
        }
    }
}

/// Sets up a [`Keyloader`] whose key is made in memory and signed by Vault.
///
/// It trusts all the mount's issuers, up to the [level](Self::trust) that you choose. A CA stays until it
/// expires, or until the first renewal after its issuer was deleted from the mount.
#[derive(Clone, Debug)]
#[must_use]
pub struct Pki {
    pub(crate) role: PkiRole,
    /// Further CAs, and revocation lists.
    files: Files,
    pub(crate) following: FollowOptions,
    trust: Option<TrustLevel>,
    name: String,
}

impl Pki {
    /// Adds a DNS name, an IP address, a URI or an email address.
    pub fn alt_name(mut self, name: impl Into<String>) -> Self {
        self.role.alt_names.push(name.into());
        self
    }

    /// The lifetime to ask for. Default: the role's.
    pub fn ttl(mut self, ttl: Duration) -> Self {
        self.role.ttl = Some(ttl);
        self
    }

    /// Also trusts a CA file or directory, which is followed as a keyloader's files are.
    pub fn also_trust(self, ca: impl Into<PathBuf>) -> Self {
        Self { files: self.files.with_roots(Roots::Path(ca.into())), ..self }
    }

    /// Adds a file of revocation lists, as [`Files::crl`] does.
    pub fn crl(self, path: impl Into<PathBuf>) -> Self {
        Self { files: self.files.crl(path), ..self }
    }

    /// How far up the mount's chains to trust. Default: up to their roots, unless
    /// [`also_trust`](Self::also_trust) names one of its intermediates and no root above that.
    pub fn trust(self, level: TrustLevel) -> Self {
        Self { trust: Some(level), ..self }
    }

    /// The name in logs and metrics. Default: `vault-pki`.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: name.into(), ..self }
    }

    /// Also gets a new certificate on SIGHUP. See
    /// [`KeyloaderBuilder::reload_on_sighup`](crate::KeyloaderBuilder::reload_on_sighup).
    pub fn reload_on_sighup(mut self) -> Self {
        self.role.vault.refused_logins.heed_sighup();
        self.following.sighup = true;
        self
    }

    /// Gets the first certificate, and a new one with a new key at about two thirds of each
    /// lifetime, or on [`Keyloader::reload`]. Through an outage the current one stays in use.
    /// The key is P-256 unless the role demands another type.
    ///
    /// # Errors
    /// When the first certificate cannot be had, or a file is not usable.
    pub async fn start(self) -> Result<Keyloader, Error> {
        let Self { role, files, following, trust, name } = self;
        // First, so that a bad file does not have Vault issue a certificate at each try.
        let read = read_once(files.clone()).await;
        let (material, given) = read.map_err(|it| LoadError::new(Store::subject(&name), it))?;
        let mut requester = Requester {
            role,
            trust,
            key_type: KeyType::P256,
            roots: Vec::new(),
            end: None,
            list_fault: None,
        };
        let first = requester.fetch(&given).await?.adding(material);
        let keys = keep_issued(&name, first, requester, following.sighup).await?;
        if files.paths().is_empty() {
            return Ok(keys);
        }
        Ok(keys.also_following(files, following).await?)
    }
}

/// Another certificate would be no better.
async fn await_validity(not_before: Timestamp) {
    if let Some(wait) = not_before.remaining().filter(|wait| *wait <= LONGEST_CLOCK_WAIT) {
        tracing::warn!(
            "this host's clock is behind Vault's, so the new certificate waits until {not_before}. \
             Fix: correct the clock"
        );
        tokio::time::sleep(wait).await;
    }
}

async fn read_once(files: Files) -> Result<(Material, Generation), Finding> {
    let paths = files.paths();
    let read = move || {
        let material = files.read()?;
        let parsed = Generation::parse(&material, default_provider(), Timestamp::now())?;
        Ok((material, parsed))
    };
    ReadDeadline::default().run(&paths, read).await.flatten()
}

struct Requester {
    role: PkiRole,
    trust: Option<TrustLevel>,
    key_type: KeyType,
    roots: Vec<Certificate>,
    /// When the latest leaf stops working, by our clock.
    end: Option<Timestamp>,
    /// Why the issuers could not all be read the last time.
    list_fault: Option<FaultKind>,
}

impl Issuer for Requester {
    async fn fetch(&mut self, current: &Generation) -> Result<Credentials, Error> {
        let Signed { key, chain, lease_end, clock_lag } =
            self.role.sign_as_role_wants(&mut self.key_type, |_| Ok(())).await?;
        if let Some(leaf) = chain.first() {
            let end = Timestamp::from_unix(leaf.not_after().unix() - i64::from(clock_lag));
            self.end = Some(lease_end.map_or(end, |lease_end| lease_end.min(end)));
            await_validity(leaf.not_before()).await;
        }
        let listed = self.listed_issuers().await;
        let mut given = current.trust().given_certificates();
        let ours = chain.get(1..).unwrap_or_default();
        self.update_roots(ours, &listed, &given);
        // Those that are Vault's own must stay if the CA file drops them.
        let of_vault: Vec<_> = listed.iter().flat_map(|it| &it.chain).chain(ours).collect();
        given.retain(|ca| of_vault.iter().any(|it| *it == ca || it.is_issued_by(ca)));

        let role = &self.role;
        let origin = format!("vault:{}", role.sign_path());
        let mut credentials = Credentials::new()
            .certificate(
                chain.iter().flat_map(|link| link.der().to_vec()).collect::<Vec<_>>(),
                key.as_bytes(),
            )
            .crypto_provider(role.vault.keyloader().current().provider().clone());
        for root in self.roots.iter().chain(&given) {
            credentials = credentials.ca(root.der().as_ref());
        }
        Ok(credentials.origin(&origin).beside_ca_file())
    }

    async fn outdated(&mut self) {
        std::future::pending().await
    }

    fn revoked_at(&self) -> Option<Timestamp> {
        self.end
    }
}

impl Requester {
    /// The certificate is good without them, and the next renewal asks for them again.
    async fn listed_issuers(&mut self) -> Vec<ListedIssuer> {
        let list = tokio::time::timeout(ISSUERS_TIMEOUT, self.role.issuers(&[])).await;
        let list = list.unwrap_or_else(|_| IssuerList {
            issuers: Vec::new(),
            error: Some(Error::new(ErrorKind::TimedOut, "Vault has not listed them in 3 s")),
        });
        let fault = list.error.as_ref().map(Error::fault_kind);
        if let Some(error) = list.error.filter(|_| fault != self.list_fault) {
            let mount = printable(&self.role.mount);
            tracing::warn!("some issuers of {mount} may not be trusted yet: {error}");
        }
        self.list_fault = fault;
        list.issuers
    }

    fn update_roots(
        &mut self,
        ours: &[Certificate],
        listed: &[ListedIssuer],
        extra: &[Certificate],
    ) {
        let mut pool = CaPool::default();
        let mut held = pool.add(&self.roots);
        // Beside a root of the mount's, an intermediate only stands in until its own root is there.
        if held.iter().any(|ca| ca.is_root) {
            held.retain(|ca| ca.is_root);
        }
        held.extend(pool.add(extra));
        let mut own_issuer = pool.issuer(ours, true);
        own_issuer.is_in_use = true;
        let mut issuers = vec![own_issuer];
        for issuer in listed {
            issuers.push(pool.issuer(&issuer.chain, issuer.has_key));
        }
        for ca in cas_to_add(self.trust, &held, &[], &Vec::from_iter(&issuers)) {
            let new = pool.certificate(ca.id).filter(|ca| !self.roots.contains(ca));
            self.roots.extend(new.cloned());
        }
        let now = Timestamp::now();
        self.roots.retain(|root| root.not_after() > now);
        // Vault before 1.11 lists nothing, and a partial list says nothing of the rest.
        if self.list_fault.is_some() || listed.is_empty() {
            return;
        }
        for ca in pool.add(&self.roots) {
            let mut others = pool.add(&self.roots);
            others.retain(|other| other.id != ca.id);
            if !mount_needs(ca.id, &others, &issuers) {
                self.roots.retain(|root| Some(root) != pool.certificate(ca.id));
            }
        }
    }
}

const ISSUERS_TIMEOUT: Duration = Duration::from_secs(3);
