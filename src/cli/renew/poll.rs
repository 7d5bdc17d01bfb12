//! Asks Vault and `--ca` what the files should be. No part's failure costs another its answer.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use super::job::{Issuing, Job};
use super::mounts::in_time;
use super::plan::facts::{RoleAccess, RoleState};
use super::plan::time::Time;
use super::storage::Sets;
use crate::check::files::load_once;
use crate::error::call::Error;
use crate::error::finding::LoadError;
use crate::error::kind::ErrorKind;
use crate::hashicorp::vault::client::Vault;
use crate::hashicorp::vault::mount::IssuerList;
use crate::hashicorp::vault::signing::PkiRole;
use crate::hashicorp::wire::record;
use crate::identity::certificate::Certificate;
use crate::identity::key_kind::KeyKind;
use crate::identity::profile::Profile;
use crate::refresh::deadline::ReadDeadline;
use crate::source::files::paths::Files;
use crate::util::digest::Digest;

#[derive(Default)]
pub(super) struct PollReport {
    pub(super) at: Time,
    pub(super) list: IssuerList,
    pub(super) role: Option<Role>,
    pub(super) was_role_asked: bool,
    /// When Vault was last asked about the role and the leaves.
    details_at: Time,
    /// The issuer that signs for the role, or else the mount's default.
    pub(super) signer: Option<Certificate>,
    pub(super) default_issuer: Option<Certificate>,
    /// The one that was on disk.
    pub(super) leaf: Option<Certificate>,
    /// Of that one, and of those that could be put back.
    pub(super) revoked: Vec<Digest>,
    /// `None` if `--ca` could not be loaded.
    pub(super) extra_roots: Option<Vec<Certificate>>,
    pub(super) errors: Vec<Error>,
}

record! {
    pub(super) struct Role {
        "issuer_ref" issuer_ref: String,
        "key_type" key_type: String,
        "key_bits" key_bits: u64,
        "client_flag" client_flag: bool,
        "server_flag" server_flag: bool,
    }
}

/// What makes a poll a routine one.
#[derive(Clone, Copy)]
pub(super) struct Routine<'a> {
    pub(super) earlier: &'a PollReport,
    pub(super) max_age: Duration,
}

impl PollReport {
    pub(super) async fn take(
        job: &Job,
        issuing: &Issuing,
        sets: &Sets,
        access: RoleAccess,
        routine: Option<Routine<'_>>,
        deadline: &mut ReadDeadline,
    ) -> Self {
        let mut report = Self { leaf: sets.current.leaf().cloned(), ..Self::default() };
        report.was_role_asked = access == RoleAccess::LogIn;
        let leaves = sets.leaves_in_reach();
        let ask_vault = report.ask_vault(job, issuing, &leaves, access, routine);
        let (extra_roots, ()) = tokio::join!(read_extra_roots(job, deadline), ask_vault);
        report.extra_roots = report.note(extra_roots);
        report.at = SystemTime::now().into();
        report
    }

    pub(super) fn role_state(&self) -> RoleState {
        match (&self.role, self.was_role_asked) {
            (Some(_), _) => RoleState::Read,
            (None, true) => RoleState::Unknown,
            (None, false) => RoleState::NotAsked,
        }
    }

    async fn ask_vault(
        &mut self,
        job: &Job,
        issuing: &Issuing,
        leaves: &[&Certificate],
        access: RoleAccess,
        routine: Option<Routine<'_>>,
    ) {
        let client = issuing.session.anonymous().await;
        let pki = client.and_then(|vault| issuing.asked.request(vault));
        let Some(pki) = self.note(pki).map(|pki| pki.role) else { return };
        self.list = issuing.session.mounts.issuers(&pki, routine.map(|it| it.max_age)).await;
        self.errors.extend(self.list.error.clone());
        // Each further call would only wait for the same server.
        if self.errors.iter().any(Error::is_transient) {
            return issuing.session.pause_failing_token().await;
        }
        // The certificates of a login take turns, so that the load does not grow with their number.
        let sharers = u32::try_from(Arc::strong_count(&issuing.session)).unwrap_or(u32::MAX);
        let now = SystemTime::now().into();
        let is_current = |Routine { earlier, max_age }: &Routine<'_>| {
            earlier.errors.is_empty()
                && earlier.leaf == self.leaf
                && earlier.details_at.is_within(max_age.saturating_mul(sharers), now)
        };
        match routine.filter(is_current) {
            Some(Routine { earlier, .. }) => {
                self.role.clone_from(&earlier.role);
                self.was_role_asked |= earlier.was_role_asked;
                self.details_at = earlier.details_at;
            }
            None => {
                self.details_at = now;
                self.ask_details(job, issuing, &pki, leaves, access).await;
            }
        }
        if !self.list.issuers.is_empty() {
            self.find_signer(&pki).await;
        }
    }

    async fn ask_details(
        &mut self,
        job: &Job,
        issuing: &Issuing,
        pki: &PkiRole,
        leaves: &[&Certificate],
        access: RoleAccess,
    ) {
        for leaf in if self.list.issuers.is_empty() { &[] } else { leaves } {
            let is_revoked = in_time(pki.lists_as_revoked(leaf)).await;
            if self.note(is_revoked) == Some(true) {
                self.revoked.push(Digest::of(leaf.der()));
            }
        }
        match issuing.session.for_polling(access, job.mode.once).await {
            Ok(Some(vault)) => {
                self.was_role_asked = true;
                let role = in_time(read_role(&vault, pki)).await;
                self.role = self.note(role).flatten();
            }
            Ok(None) => {}
            // A failed login is reported as that.
            Err(_) if issuing.session.view().error.is_some() => {}
            Err(error) => self.errors.push(error),
        }
    }

    async fn find_signer(&mut self, pki: &PkiRole) {
        let list = &self.list;
        let issuer = async |name: &str| match list.find(name) {
            Some(issuer) => Ok(issuer.clone()),
            None => Ok(in_time(pki.issuer_chain(name)).await?.swap_remove(0)),
        };
        let default = issuer("default").await;
        self.default_issuer = default.iter().next().cloned();
        let signer = match pki.issuer.as_deref().or(self.role.as_ref().map(|it| &*it.issuer_ref)) {
            None | Some("" | "default") => default,
            Some(name) => issuer(name).await,
        };
        self.signer = self.note(signer);
    }

    /// `None` stands for an answer that is not known, whose cause is then reported.
    fn note<T>(&mut self, outcome: Result<T, Error>) -> Option<T> {
        outcome.map_err(|error| self.errors.push(error)).ok()
    }
}

impl Role {
    pub(super) fn gives_more_usages_than(&self, leaf: &Certificate) -> bool {
        let Some(usage) = Profile::of(leaf).usage.filter(|usage| !usage.any) else { return false };
        (self.client_flag && !usage.client) || (self.server_flag && !usage.server)
    }

    pub(super) fn allows_key_of(&self, leaf: &Certificate) -> bool {
        match (self.key_type.as_str(), leaf.key_kind()) {
            ("rsa", KeyKind::Rsa(bits)) | ("ec", KeyKind::Ecdsa(bits)) => {
                u64::from(bits) >= self.key_bits
            }
            ("ed25519", KeyKind::Ed25519) => true,
            ("rsa" | "ec" | "ed25519", _) => false,
            // "any", or a type that we do not know. Vault judges the key when it signs.
            _ => true,
        }
    }
}

/// `None` if the token may not read it.
async fn read_role(vault: &Vault, pki: &PkiRole) -> Result<Option<Role>, Error> {
    let path = format!("{}/roles/{}", pki.mount, pki.role);
    match vault.read(&path).await {
        Ok(Some(role)) => Ok(Some(role.data)),
        Ok(None) => {
            let why = format!("Vault has no {path}. Fix: correct the role's name, or create it");
            Err(Error::new(ErrorKind::NotFound, why))
        }
        Err(error) if error.kind() == ErrorKind::TokenTooWeak => Ok(None),
        Err(error) => Err(error.within(format!("cannot read {path}"))),
    }
}

async fn read_extra_roots(
    job: &Job,
    deadline: &mut ReadDeadline,
) -> Result<Vec<Certificate>, Error> {
    let Some(ca) = job.settings.identity.ca.clone() else { return Ok(Vec::new()) };
    let paths = [ca.clone()];
    let loaded = deadline.run(&paths, || load_once(&Files::trust_only(ca))).await.flatten();
    let keys = loaded.map_err(|finding| LoadError::new("the further CAs", finding))?;
    Ok(keys.current().roots().cloned().collect())
}
