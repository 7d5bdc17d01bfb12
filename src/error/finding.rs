//! One diagnosis, shared by loading errors, call errors and `check`.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::printable::printable;
use super::redact::{holds_secret, redact_value};

/// Something that is wrong with an identity or a server, with its cause and what to do.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Finding {
    severity: Severity,
    fault: Fault,
    path: Option<PathBuf>,
    cause: String,
    fix: String,
}

impl Finding {
    pub(crate) fn critical(fault: Fault, cause: impl fmt::Display, fix: impl fmt::Display) -> Self {
        Self {
            severity: Severity::Critical,
            fault,
            path: None,
            cause: printable(cause),
            fix: printable(fix),
        }
    }

    pub(crate) fn warning(fault: Fault, cause: impl fmt::Display, fix: impl fmt::Display) -> Self {
        Self::critical(fault, cause, fix).with_severity(Severity::Warning)
    }

    pub(crate) fn skipped(cause: impl fmt::Display, fix: &str) -> Self {
        Self::critical(Fault::Skipped, cause, fix).with_severity(Severity::Note)
    }

    pub(crate) fn with_severity(self, severity: Severity) -> Self {
        Self { severity, ..self }
    }

    /// Adds a clause to the cause.
    #[cfg(feature = "check")]
    pub(crate) fn adding(self, clause: &str) -> Self {
        Self { cause: format!("{}; {clause}", self.cause), ..self }
    }

    pub(crate) fn at(self, path: &Path) -> Self {
        let name = path.to_string_lossy();
        let is_unfound = matches!(self.fault, Fault::Missing | Fault::Unreadable);
        if holds_secret(&name) || (self.fault == Fault::Missing && redact_value(&name) != name) {
            let fix = "put the secret into a file, and give the name of that file";
            let cause = "what was given as a file's name looks like a key, a token or PEM text";
            let finding = if is_unfound { Self::critical(self.fault, cause, fix) } else { self };
            return Self { path: Some(redact_value(&name).into()), ..finding };
        }
        Self { path: Some(path.to_owned()), ..self }
    }

    pub(crate) fn at_any(self, path: Option<&Path>) -> Self {
        match path {
            Some(path) => self.at(path),
            None => self,
        }
    }

    pub(crate) fn with_fix(self, fix: impl fmt::Display) -> Self {
        Self { fix: printable(fix), ..self }
    }

    fn placed_cause(&self) -> String {
        match &self.path {
            Some(path) => format!("{}: {}", printable(path.display()), self.cause),
            None => self.cause.clone(),
        }
    }

    /// How much it matters.
    pub fn severity(&self) -> Severity {
        self.severity
    }

    /// What kind of fault it is.
    pub fn fault(&self) -> Fault {
        self.fault
    }

    /// The file that it concerns, if any.
    pub fn path(&self) -> Option<&Path> {
        self.path.as_deref()
    }

    /// What is wrong. The wording may change between releases; match on [`fault`](Self::fault).
    pub fn cause(&self) -> &str {
        &self.cause
    }

    /// What to do about it.
    pub fn fix(&self) -> &str {
        &self.fix
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}. Fix: {}", self.placed_cause(), self.fix)
    }
}

/// How much a [`Finding`] matters. Later variants are worse.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Severity {
    /// Harmless, but worth knowing.
    Note,
    /// Calls work now, but may stop or are less safe than they should be.
    Warning,
    /// Calls fail.
    Critical,
}

macro_rules! faults {
    ($($(#[$doc:meta])* $variant:ident = $name:literal,)*) => {
        /// The kind of a [`Finding`].
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Fault {
            $($(#[$doc])* $variant,)*
        }

        impl Fault {
            /// A name for scripts, which does not change between releases.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }
        }
    };
}

faults! {
    /// The file does not exist, or is a link to nothing.
    Missing = "missing",
    /// This process may not read the file, or enter a directory above it.
    PermissionDenied = "permission_denied",
    /// The file is a device, a pipe or too large, or reading it failed.
    Unreadable = "unreadable",
    /// The file holds nothing.
    Empty = "empty",
    /// The file ends in the middle of its content.
    Truncated = "truncated",
    /// The content is damaged.
    Malformed = "malformed",
    /// The file holds something else, such as a key where a certificate belongs.
    WrongContent = "wrong_content",
    /// The format or algorithm is not supported.
    Unsupported = "unsupported",
    /// The key is encrypted, and the password is missing or wrong.
    KeyPassword = "key_password",
    /// The key is too weak.
    WeakKey = "weak_key",
    /// The key does not belong to the certificate.
    KeyMismatch = "key_mismatch",
    /// A certificate or revocation list has expired.
    Expired = "expired",
    /// A certificate is not valid yet.
    NotYetValid = "not_yet_valid",
    /// The certificate comes without the intermediate that links it to a root.
    MissingIntermediate = "missing_intermediate",
    /// A part of the file was left out.
    Skipped = "skipped",
    /// The certificate may not be used for this purpose.
    WrongUsage = "wrong_usage",
    /// Nomad's RPC port does not accept the certificate's names.
    NomadName = "nomad_name",
    /// The server refused our certificate.
    Refused = "refused",
    /// The certificate's issuer is not among the trusted roots.
    UnknownIssuer = "unknown_issuer",
    /// The server's certificate is not valid for the name that was asked for.
    NameMismatch = "name_mismatch",
    /// The certificate is revoked.
    Revoked = "revoked",
    /// The certificate breaks a rule of the verifier, though Go programs may accept it.
    Nonconforming = "nonconforming",
    /// The port does not speak TLS.
    Plaintext = "plaintext",
    /// The server cannot be reached, or breaks off.
    Unreachable = "unreachable",
    /// A certificate expires soon.
    ExpiresSoon = "expires_soon",
    /// A CA expires before the certificate that it issued.
    CaExpiresFirst = "ca_expires_first",
    /// Other users can read the key.
    KeyExposed = "key_exposed",
    /// The file is mounted by itself, and so never sees a rotation.
    BindMount = "bind_mount",
    /// The server's clock differs from ours.
    ClockSkew = "clock_skew",
    /// The server that issues it did not renew it.
    Renewal = "renewal",
    /// A setting is wrong.
    Setting = "setting",
    /// A server still uses an older certificate or CA list than its file holds.
    Stale = "stale",
    /// A process that cannot reload a file is older than that file.
    LikelyStale = "likely_stale",
    /// A server does not accept a CA yet.
    CaNotTrusted = "ca_not_trusted",
    /// A server accepts a certificate that it should refuse.
    StillAccepted = "still_accepted",
    /// A server accepts clients that have no certificate.
    AcceptsAnybody = "accepts_anybody",
    /// Something that was asked could not be found out.
    Unconfirmed = "unconfirmed",
    /// No fault: a count of the listeners that discovery has found.
    Discovered = "discovered",
}

/// Why an identity or a token could not be loaded.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LoadError(Arc<LoadFault>);

#[derive(Debug, PartialEq, Eq)]
struct LoadFault {
    subject: String,
    finding: Finding,
}

impl LoadError {
    /// `subject` completes "cannot load ...".
    pub(crate) fn new(subject: impl fmt::Display, finding: Finding) -> Self {
        Self(Arc::new(LoadFault { subject: printable(subject), finding }))
    }

    pub(super) fn without_fix(&self) -> String {
        format!("cannot load {}: {}", self.0.subject, self.0.finding.placed_cause())
    }

    /// The kind of fault.
    pub fn fault(&self) -> Fault {
        self.0.finding.fault
    }

    /// The file, the cause and the fix.
    pub fn finding(&self) -> &Finding {
        &self.0.finding
    }
}

impl fmt::Display for LoadError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}. Fix: {}", self.without_fix(), self.0.finding.fix)
    }
}

impl std::error::Error for LoadError {}
