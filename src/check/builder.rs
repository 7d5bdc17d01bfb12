use std::time::Duration;

use crate::error::redact::Redacted;
use crate::identity::expiry::LATE_FRACTION;
use crate::source::files::paths::Files;

/// What to diagnose.
#[derive(Clone, Debug)]
#[must_use = "a check does nothing until it is run"]
pub struct Check {
    pub(super) files: Files,
    pub(super) margin: Margin,
    pub(super) nomad_region: Option<String>,
    pub(super) address: Option<String>,
    pub(super) server_name: Redacted<Option<String>>,
    pub(super) timeout: Duration,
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
            address: None,
            server_name: Redacted(None),
            timeout,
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

    /// Also makes a real request, with no token, to `https://host:port` or `nomad://host:port`.
    pub fn connect(self, address: impl Into<String>) -> Self {
        Self { address: Some(address.into()), ..self }
    }

    /// The name to verify the server as. Default: its host, or `server.<region>.nomad`.
    pub fn server_name(self, name: impl Into<String>) -> Self {
        Self { server_name: Redacted(Some(name.into())), ..self }
    }

    /// The limit for reaching the server. Default: 10 s.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }
}
