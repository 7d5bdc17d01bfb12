//! One certificate's settings, checked and ready for use.

use std::path::PathBuf;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use super::names::Names;
use super::plan::facts::Spec;
use super::session::{Session, Sessions};
use super::settings::RenewSettings;
use super::signal::Signal;
use crate::check::target::Target;
use crate::config::pki::PkiSettings;
use crate::config::settings::Settings;
use crate::error::call::Error;
use crate::error::printable::printable;
use crate::util::digest::Digest;

/// How the command was started.
#[derive(Clone, Copy, Default)]
pub(crate) struct RenewMode {
    /// It exits when nothing can be done now.
    pub(crate) once: bool,
    /// Each certificate is issued anew once.
    pub(crate) force: bool,
    /// No process is signalled or looked at.
    pub(crate) write_only: bool,
    /// Nothing is changed.
    pub(crate) dry_run: bool,
}

pub(super) struct Job {
    pub(super) name: String,
    pub(super) settings: RenewSettings,
    pub(super) sources: Settings,
    pub(super) mode: RenewMode,
    pub(super) spec: Spec,
    pub(super) listeners: Vec<Target>,
    pub(super) signal: Option<Signal>,
    /// `None` for files that another program writes.
    pub(super) issuing: Option<Issuing>,
}

pub(super) struct Issuing {
    pub(super) out: PathBuf,
    pub(super) names: Names,
    pub(super) asked: PkiSettings,
    pub(super) peers: Vec<Target>,
    pub(super) session: Arc<Session>,
}

impl Job {
    /// Reads no file and calls no server.
    pub(super) fn new(
        settings: &RenewSettings,
        sources: &Settings,
        mode: RenewMode,
        sessions: &mut Sessions,
    ) -> Result<Self, Error> {
        settings.validate()?;
        let mut issuing = None;
        if let (Some(asked), Some(out)) = (&settings.identity.vault_pki, &settings.out) {
            issuing = Some(Issuing {
                out: out.clone(),
                names: settings.file_names(),
                asked: asked.clone(),
                peers: settings.targets(&settings.try_on)?,
                session: Session::find_or_add(sessions, settings, sources, mode.once)?,
            });
        }
        let signal = Signal::of(settings);
        let spec = Spec {
            writes: issuing.is_some(),
            delivers: !mode.write_only,
            signals: signal.is_some(),
            is_once: mode.once,
            listeners: settings.verify.iter().map(|url| Digest::of(url.as_bytes())).collect(),
            has_named_peers: !settings.try_on.is_empty(),
            verify_timeout: settings.verify_timeout.unwrap_or(Duration::from_secs(10)),
            turn: settings.turn.as_ref().map(|turn| turn.value).filter(|_| !mode.dry_run),
            renew_at: settings.renew_at.as_ref().map(|share| share.value.0),
            trust: issuing.as_ref().and_then(|issuing| issuing.asked.trust),
            spread: *SPREAD,
        };
        Ok(Self {
            name: printable(settings.name()),
            listeners: settings.targets(&settings.verify)?,
            settings: settings.clone(),
            sources: sources.clone(),
            mode,
            spec,
            signal,
            issuing,
        })
    }

    /// Whether both are about the same files.
    pub(super) fn has_same_files_as(&self, other: &Self) -> bool {
        match (&self.issuing, &other.issuing) {
            (Some(ours), Some(theirs)) => ours.out == theirs.out && ours.names == theirs.names,
            (None, None) => self.settings.identity.files() == other.settings.identity.files(),
            (Some(_), None) | (None, Some(_)) => false,
        }
    }

    /// Whether both ask the same Vault for the same certificate, and try it on the same peers.
    pub(super) fn asks_same_as(&self, other: &Self) -> bool {
        let (Some(ours), Some(theirs)) = (&self.issuing, &other.issuing) else { return true };
        ours.asked == theirs.asked
            && Arc::ptr_eq(&ours.session, &theirs.session)
            && self.settings.key_type == other.settings.key_type
            && self.settings.try_on == other.settings.try_on
    }
}

/// The same for all certificates, so that their polls come together and one answer serves all.
static SPREAD: LazyLock<f64> = LazyLock::new(fastrand::f64);
