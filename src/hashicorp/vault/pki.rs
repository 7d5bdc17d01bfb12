//! Vault's PKI engine as the source of a keyloader.

use std::path::PathBuf;
use std::time::Duration;

use super::anchors::{CaPool, TrustLevel, cas_to_add};
use super::client::Vault;
use super::dialect::KeyType;
use super::mount::ListedIssuer;
use super::signing::{PkiRole, Signed};
use crate::error::call::Error;
use crate::error::finding::{Finding, LoadError};
use crate::identity::certificate::Certificate;
use crate::identity::generation::Generation;
use crate::identity::keyloader::Keyloader;
use crate::identity::material::Material;
use crate::identity::provider::default_provider;
use crate::identity::store::Store;
use crate::refresh::deadline::ReadDeadline;
use crate::source::credentials::Credentials;
use crate::source::files::paths::Files;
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
        Pki { role, extra_ca: None, trust: None, name: "vault-pki".into(), sighup: false }
    }
}

/// Sets up a [`Keyloader`] whose key is made in memory and signed by Vault.
///
/// It trusts all the mount's issuers, up to the [level](Self::trust) that you choose. It keeps each
/// CA until it expires, so a new issuer never drops one that peers still use.
#[derive(Clone, Debug)]
#[must_use]
pub struct Pki {
    pub(crate) role: PkiRole,
    extra_ca: Option<Files>,
    trust: Option<TrustLevel>,
    name: String,
    sighup: bool,
}

impl Pki {
    /// Adds a DNS name, an IP address or a URI.
    pub fn alt_name(mut self, name: impl Into<String>) -> Self {
        self.role.alt_names.push(name.into());
        self
    }

    /// The lifetime to ask for. Default: the role's.
    pub fn ttl(mut self, ttl: Duration) -> Self {
        self.role.ttl = Some(ttl);
        self
    }

    /// Also trusts a CA file or directory, which is read again at each renewal.
    pub fn also_trust(self, ca: impl Into<PathBuf>) -> Self {
        Self { extra_ca: Some(Files::trust_only(ca)), ..self }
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
    pub fn reload_on_sighup(self) -> Self {
        self.role.vault.refused_logins.heed_sighup();
        Self { sighup: true, ..self }
    }

    /// Gets the first certificate, and a new one with a new key at about two thirds of each
    /// lifetime, or on [`Keyloader::reload`]. Through an outage the current one stays in use.
    /// The key is P-256 unless the role demands another type.
    ///
    /// # Errors
    /// When the first certificate cannot be had.
    pub async fn start(self) -> Result<Keyloader, Error> {
        let (name, sighup) = (self.name.clone(), self.sighup);
        let mut requester = Requester {
            pki: self,
            key_type: KeyType::P256,
            roots: Vec::new(),
            lease_end: None,
            deadline: ReadDeadline::default(),
        };
        Ok(keep_issued(&name, requester.fetch().await?, requester, sighup).await?)
    }
}

struct Requester {
    pki: Pki,
    key_type: KeyType,
    roots: Vec<Certificate>,
    lease_end: Option<Timestamp>,
    deadline: ReadDeadline,
}

impl Issuer for Requester {
    async fn fetch(&mut self) -> Result<Credentials, Error> {
        let subject = Store::subject(&self.pki.name);
        let failed = |finding| LoadError::new(&subject, finding);
        // First, so that a fault here does not have Vault issue a certificate at each retry.
        let (extra_ca, extra_roots) = self.read_extra_ca().await.map_err(failed)?;
        let Signed { key, chain, lease_end } =
            self.pki.role.sign_as_role_wants(&mut self.key_type).await?;
        self.lease_end = lease_end;
        // The certificate is good without the list, which the next renewal asks for again.
        let list = tokio::time::timeout(ISSUERS_TIMEOUT, self.pki.role.issuers()).await;
        let ours = chain.get(1..).unwrap_or_default();
        self.update_roots(ours, &list.unwrap_or_default().issuers, &extra_roots);

        let role = &self.pki.role;
        let origin = format!("vault:{}", role.sign_path());
        let mut credentials = Credentials::new()
            .certificate(
                chain.iter().flat_map(|link| link.der().to_vec()).collect::<Vec<_>>(),
                key.as_bytes(),
            )
            .crypto_provider(role.vault.keyloader().current().provider().clone());
        for root in &self.roots {
            credentials = credentials.ca(root.der().as_ref());
        }
        Ok(credentials.origin(&origin).also_trusting(extra_ca))
    }

    async fn outdated(&mut self) {
        std::future::pending().await
    }

    fn revoked_at(&self) -> Option<Timestamp> {
        self.lease_end
    }
}

impl Requester {
    fn update_roots(
        &mut self,
        ours: &[Certificate],
        listed: &[ListedIssuer],
        extra: &[Certificate],
    ) {
        let mut pool = CaPool::default();
        let mut held = pool.add(&self.roots);
        held.extend(pool.add(extra));
        let mut own_issuer = pool.issuer(ours, true);
        own_issuer.is_in_use = true;
        let mut issuers = vec![own_issuer];
        for issuer in listed {
            issuers.push(pool.issuer(&issuer.chain, issuer.has_key));
        }
        for ca in cas_to_add(self.pki.trust, &held, &[], &Vec::from_iter(&issuers)) {
            self.roots.extend(pool.certificate(ca.id).cloned());
        }
        let now = Timestamp::now();
        self.roots.retain(|root| root.not_after() > now);
    }

    async fn read_extra_ca(&mut self) -> Result<(Material, Vec<Certificate>), Finding> {
        let Some(files) = self.pki.extra_ca.clone() else { return Ok(Default::default()) };
        let paths = files.paths();
        let read = move || {
            let material = files.read()?;
            let parsed = Generation::parse(&material, default_provider(), Timestamp::now())?;
            Ok((material, parsed.roots().cloned().collect()))
        };
        self.deadline.run(&paths, read).await.flatten()
    }
}

const ISSUERS_TIMEOUT: Duration = Duration::from_secs(3);
