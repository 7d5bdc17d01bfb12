use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Semaphore;

use super::target::Target;
use crate::error::redact::Redacted;
use crate::identity::validity::LATE_FRACTION;
use crate::source::files::paths::Files;

/// What to diagnose.
#[derive(Clone, Debug)]
#[must_use = "a check does nothing until it is run"]
pub struct Check {
    pub(crate) files: Files,
    pub(crate) margin: Margin,
    pub(crate) nomad_region: Option<String>,
    pub(crate) server_name: Redacted<Option<String>>,
    pub(crate) timeout: Duration,
    pub(crate) targets: Vec<Target>,
    pub(crate) grace: Duration,
    pub(crate) finds_open_servers: bool,
    pub(crate) new_ca: Option<PathBuf>,
    pub(crate) bundle: Option<PathBuf>,
    /// A certificate and its key.
    pub(crate) candidate: Option<(PathBuf, PathBuf)>,
    pub(crate) retired: Option<(PathBuf, PathBuf)>,
    /// One for each server that is being examined. The checks of a survey share them.
    pub(crate) turns: Arc<Semaphore>,
}

/// How near an expiry must be to earn a warning.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Margin {
    /// This part of the certificate's lifetime, from 0 to 1.
    Fraction(f64),
    /// This much time.
    Time(Duration),
}

impl Check {
    /// Checks `files`, and connects to nothing.
    pub fn new(files: Files) -> Self {
        let timeout = Duration::from_secs(10);
        Self {
            files,
            margin: Margin::Fraction(LATE_FRACTION),
            nomad_region: None,
            server_name: Redacted(None),
            timeout,
            targets: Vec::new(),
            grace: Duration::ZERO,
            finds_open_servers: false,
            new_ca: None,
            bundle: None,
            candidate: None,
            retired: None,
            turns: Arc::new(Semaphore::new(CONCURRENCY)),
        }
    }

    /// When to warn of expiry. Default: 4% of the lifetime, as consul-template renews only when
    /// 5 to 14% is left.
    pub fn margin(self, margin: Margin) -> Self {
        Self { margin, ..self }
    }

    /// Also applies the rule of Nomad's RPC port for names, in this region.
    pub fn nomad_region(self, region: impl Into<String>) -> Self {
        Self { nomad_region: Some(region.into()), ..self }
    }

    /// The name to verify the server as. Default: its host, or `server.<region>.nomad`.
    pub fn server_name(self, name: impl Into<String>) -> Self {
        Self { server_name: Redacted(Some(name.into())), ..self }
    }

    /// The limit for each connection. Default: 10 s.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Adds a server to examine. Up to 128 are examined at a time.
    pub fn target(mut self, target: Target) -> Self {
        self.targets.push(target);
        self
    }

    /// How long after a change of its files a server may still use the old ones. Default: zero.
    pub fn grace(self, grace: Duration) -> Self {
        Self { grace, ..self }
    }

    /// Also connects with no certificate, and warns of a server that allows it.
    pub fn find_open_servers(self) -> Self {
        Self { finds_open_servers: true, ..self }
    }

    /// Each server must accept the CAs in this file, by its own word or by a leaf's trial.
    pub fn trusts(self, ca: impl Into<PathBuf>) -> Self {
        Self { new_ca: Some(ca.into()), ..self }.find_open_servers()
    }

    /// Each server must accept this certificate too.
    pub fn accepts(self, cert: impl Into<PathBuf>, key: impl Into<PathBuf>) -> Self {
        Self { candidate: Some((cert.into(), key.into())), ..self }.find_open_servers()
    }

    /// Each server's certificate must pass with only the roots in this file.
    pub fn chains_to(self, ca: impl Into<PathBuf>) -> Self {
        Self { bundle: Some(ca.into()), ..self }
    }

    /// Each server must refuse this certificate, which must not have expired.
    pub fn refuses(self, cert: impl Into<PathBuf>, key: impl Into<PathBuf>) -> Self {
        Self { retired: Some((cert.into(), key.into())), ..self }.find_open_servers()
    }
}

pub(crate) const CONCURRENCY: usize = 128;
