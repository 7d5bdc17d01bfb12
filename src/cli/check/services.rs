//! A running `freshtls proxy` or `freshtls renew`, and what it reports of itself.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;

use super::identity::SurveyedIdentity;
use crate::cli::host::process::{Process, running};
use crate::cli::host::servers::url;
use crate::cli::renew::settings::RenewFile;
use crate::cli::routes::file::RouteFile;
use crate::config::client_settings::ClientSettings;
use crate::error::call::Error;
use crate::error::finding::{Fault, Finding, Severity};
use crate::error::kind::ErrorKind;
use crate::http::client::Client;
use crate::identity::keyloader::Keyloader;
use crate::net::options::Options;

pub(super) struct Service {
    /// `proxy` or `renew`.
    pub(super) command: &'static str,
    pub(super) process: Arc<Process>,
    pub(super) config: Option<PathBuf>,
    /// The URL of its metrics.
    admin: Option<String>,
}

impl Service {
    /// Blocks.
    pub(super) fn all(command: &'static str) -> Vec<Self> {
        let mut all = Vec::new();
        for process in running("freshtls", command) {
            if ENDS_SOON.iter().any(|flag| process.switch(flag).is_some()) {
                continue;
            }
            // A pipe has been read already.
            let config =
                process.paths(&["config"]).pop().filter(|file| !file.exists() || file.is_file());
            let in_file = config.as_deref().and_then(|file| match command {
                "proxy" => RouteFile::read(file).ok()?.metrics().map(String::from),
                _ => RenewFile::read(file).ok()?.metrics,
            });
            let address = in_file.or(process.value("metrics").map(String::from));
            let admin = address.filter(|_| process.shares_our_network()).and_then(|address| {
                let (host, port) = address.rsplit_once(':')?;
                Some(url("http", host, port.parse().ok().filter(|port| *port > 0)?, Some(&process)))
            });
            all.push(Self { command, process: process.into(), config, admin });
        }
        all
    }

    /// `None` if it has no address to ask.
    pub(super) async fn status(&self, timeout: Duration) -> Option<Result<Value, Error>> {
        let answer = get(self.admin.as_ref()?, "/status", timeout).await;
        let invalid = |error| Error::new(ErrorKind::InvalidReply, error);
        Some(answer.and_then(|(_, body)| serde_json::from_str(&body).map_err(invalid)))
    }

    /// What it reports, with the identity of its flags if it has one.
    pub(super) async fn surveyed(&self, timeout: Duration) -> SurveyedIdentity {
        let Self { command, process, .. } = self;
        let mut surveyed = SurveyedIdentity::new(command, None, Ok(ClientSettings::default()));
        let file = |flag| process.paths(&[flag]).pop();
        surveyed.settings =
            file("cert").filter(|_| *command == "proxy").map(|cert| ClientSettings {
                cert: Some(cert),
                key: file("key"),
                key_password_file: file("key-password-file"),
                ca: file("ca"),
                ..ClientSettings::default()
            });
        let who = format!("{command} (process {})", process.id);
        let status = match self.status(timeout).await {
            Some(Ok(status)) => status,
            Some(Err(error)) => {
                let cause = format!("{who} does not tell how it is doing: {error}");
                surveyed.findings.push(Finding::warning(Fault::Unconfirmed, cause, SEE_LOG));
                return surveyed;
            }
            None => {
                let cause =
                    format!("{who} has no metrics address, at which it would tell how it is doing");
                let finding =
                    Finding::warning(Fault::Unconfirmed, cause, "give it one (`metrics`)");
                surveyed.findings.push(finding.with_severity(Severity::Note));
                return surveyed;
            }
        };
        let mut report = |severity, what: &Value, text: &Value| {
            if let Some(text) = text.as_str() {
                let about = what.as_str().map(|name| format!(" of {name}")).unwrap_or_default();
                let (text, fix) = text.rsplit_once(". Fix: ").unwrap_or((text, SEE_LOG));
                let finding =
                    Finding::warning(Fault::Renewal, format!("{who} reports{about}: {text}"), fix);
                surveyed.findings.push(finding.with_severity(severity));
            }
        };
        let each = |name: &str| status[name].as_array().into_iter().flatten();
        report(Severity::Warning, &Value::Null, &status["file_error"]);
        for route in each("waiting") {
            report(Severity::Critical, &route["name"], &route["error"]);
        }
        for route in each("routes") {
            report(Severity::Warning, &route["name"], &route["identity"]["reload_error"]);
            report(Severity::Warning, &route["name"], &route["upstream_error"]);
        }
        for certificate in each("certificates") {
            let name = &certificate["name"];
            for step in certificate["steps"].as_object().into_iter().flat_map(|it| it.values()) {
                report(Severity::Warning, name, &step["error"]);
            }
            report(Severity::Warning, name, &certificate["warning"]);
            let (severity, state) = progress(certificate);
            report(severity, name, &state.into());
        }
        surveyed
    }
}

/// A request with no TLS and no token. Returns the status and the start of the body.
pub(super) async fn get(
    address: &str,
    path: &str,
    timeout: Duration,
) -> Result<(u16, String), Error> {
    let options = Options::new().timeout(timeout).retry_window(Duration::ZERO);
    let client = Client::builder(&Keyloader::without_tls(), address).options(options).build()?;
    let response = client.get(path).await?;
    let status = response.status().as_u16();
    let body = response.into_body().bytes(MAX_BODY).await?;
    Ok((status, String::from_utf8_lossy(&body).into()))
}

fn progress(certificate: &Value) -> (Severity, String) {
    let Some(serial) = certificate["certificate"]["serial"].as_str() else {
        return (Severity::Critical, "there is no usable certificate".into());
    };
    let state =
        if certificate["confirmed"] == true { "is confirmed" } else { "is not confirmed yet" };
    let due = certificate["due"].as_str().map(|due| format!(", and is due at {due}"));
    (
        Severity::Note,
        format!("serial {serial} {state}{}. Fix: none is needed", due.unwrap_or_default()),
    )
}

const ENDS_SOON: [&str; 4] = ["once", "write-only", "dry-run", "print-config"];
const SEE_LOG: &str = "see its log";
/// The status of the largest route file fits.
const MAX_BODY: usize = 32 << 20;
