//! The identities of a running Consul or Vault.

use std::sync::Arc;

use super::describe::foreign;
use super::identity::{Holder, Kind, SurveyedIdentity};
use crate::check::report::{Question, Report};
use crate::check::stale::CertFile;
use crate::check::target::Target;
use crate::cli::host::servers::{Listener, Server};
use crate::config::agent::config_files;
use crate::config::client_settings::{ClientSettings, Product};
use crate::error::finding::{Fault, Finding};

/// Blocks.
pub(super) fn server_identities(server: Server) -> Vec<SurveyedIdentity> {
    let (program, name) = match server.product {
        Product::Consul => ("Consul", "consul-agent"),
        Product::Vault | Product::Nomad => ("Vault", "vault-server"),
    };
    let config = match server.config() {
        Ok(config) => config,
        Err(finding) => return vec![SurveyedIdentity::new(name, None, Err(finding))],
    };
    let mut files = server.configs.iter().flat_map(|config| config_files(config)).flatten();
    let edited_config = files.find(|file| server.process.change_since_start(file).is_some());
    let holder = Holder::Seen { program, process: Arc::new(server.process), edited_config };
    let mut found: Vec<SurveyedIdentity> = Vec::new();
    for listener in config.listeners {
        let (settings, port) = examine(listener);
        let has_files =
            |it: &SurveyedIdentity| it.settings.iter().any(|it| it.has_same_source_as(&settings));
        if !found.iter().any(has_files) {
            let surveyed = SurveyedIdentity::new(name, None, Ok(settings.clone()));
            found.push(SurveyedIdentity {
                kind: Kind::Listener,
                holder: holder.clone(),
                ..surveyed
            });
        }
        if let Some(surveyed) = found.iter_mut().find(|it| has_files(it)) {
            surveyed.own_ports.extend(port);
        }
    }
    for settings in config.consul_clients {
        let is_known = |it: &SurveyedIdentity| {
            it.settings.iter().zip(&settings).any(|(known, new)| {
                known.addresses == new.addresses && known.has_same_source_as(new)
            })
        };
        if !found.iter().any(is_known) {
            let surveyed = SurveyedIdentity::new("vault-to-consul", None, settings);
            found.push(SurveyedIdentity { holder: holder.clone(), ..surveyed });
        }
    }
    found
}

/// A listener's clients may have other CAs, names and certificates than the ones that we can try.
/// So all that counts is whether its files are good, and whether it serves them.
pub(super) fn keep_what_is_served(report: &mut Report) {
    let is_about_us = |finding: &Finding| {
        use Fault::*;
        matches!(
            finding.fault(),
            UnknownIssuer | NameMismatch | Refused | WrongUsage | MissingIntermediate | NomadName
        )
    };
    report.findings.retain(|finding| !is_about_us(finding));
    for server in &mut report.servers {
        // A server that has shown its chain has told us all that we asked.
        let is_idle = |it: &Finding| it.fault() == Fault::Unconfirmed && !server.chain.is_empty();
        report.findings.retain(|it| !(is_idle(it) && server.findings.contains(it)));
        server.findings.retain(|it| !is_about_us(it) && !is_idle(it));
        let is_idle_question =
            |it: &Question| matches!(it, Question::Verifies | Question::AcceptsUs);
        server.answers.retain(|(asked, answer)| *answer == Some(true) || !is_idle_question(asked));
    }
}

/// The settings to call it with, and its port.
fn examine(listener: Listener) -> (ClientSettings, Option<Result<Target, Finding>>) {
    let Listener { url, cert, key, ca, is_mutual } = listener;
    // A file that cannot be read is reported when the identity is loaded.
    let file = CertFile::read(&cert).ok();
    let is_foreign =
        |ca| file.as_ref().is_some_and(|it| matches!(foreign(&it.certificates, ca), Ok(Some(_))));
    let trusted = ca.as_deref().filter(|ca| !is_foreign(ca)).map(Into::into);
    let leaf = file.as_ref().map(CertFile::leaf);
    let name = leaf.and_then(|leaf| leaf.dns_names().first()).map(|name| name.replace('*', "any"));
    let port = url.map(|url| match Target::new(&url) {
        Ok(target) => Ok(Target {
            server_name: name,
            cert_file: Some(cert.clone()),
            ca_file: ca.filter(|ca| is_mutual && !ca.is_dir()),
            is_mutual,
            ..target
        }),
        Err(error) => Err(Finding::warning(
            Fault::Unconfirmed,
            format!("a listener is not examined: {error}"),
            "give its address (--connect), and its certificate (--serves)",
        )),
    });
    let settings = ClientSettings {
        cert: Some(cert),
        key: Some(key),
        ca: trusted,
        ..ClientSettings::default()
    };
    (settings, port)
}
