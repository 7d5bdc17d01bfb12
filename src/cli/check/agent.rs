//! The identities of a Nomad agent, and what can be learnt of the process that holds them.

use std::net::UdpSocket;
use std::time::Duration;

use super::identity::{Holder, Kind, SurveyedIdentity};
use crate::cli::host::nomad::{NomadAgent, own_port, own_ports};
use crate::config::agent::Agent;
use crate::config::client_settings::{ClientSettings, Product};
use crate::config::settings::Settings;
use crate::error::finding::{Finding, Severity};
use crate::net::options::Options;
use crate::net::tcp::connect_tcp;

/// The agent's own identity, and those that it calls Consul and Vault with.
pub(super) fn agent_identities(
    sources: &Settings,
    flags: &ClientSettings,
    holder: &Holder,
) -> Vec<SurveyedIdentity> {
    let mut found = Vec::new();
    for product in [Product::Nomad, Product::Consul, Product::Vault] {
        if !sources.is_configured(product) {
            continue;
        }
        let mut surveyed = SurveyedIdentity::resolved(product.name(), product, sources, flags);
        surveyed.holder = holder.clone();
        if product == Product::Nomad {
            if surveyed.settings.as_ref().is_some_and(|it| !it.names_tls_files()) {
                continue;
            }
            surveyed.kind = Kind::Agent { suites: sources.agent.text("tls.tls_cipher_suites") };
            surveyed.own_ports = own_ports(&sources.agent, holder.process());
        } else if product == Product::Consul {
            surveyed.findings.extend(ignored_files(sources));
        }
        found.push(surveyed);
    }
    found
}

/// The same for an agent that we can see. The operator's tokens are for `--discover`.
pub(super) fn of_running(
    agent: NomadAgent,
    shell: &Settings,
    flags: &ClientSettings,
) -> (Vec<SurveyedIdentity>, Option<Settings>) {
    let hidden = agent.hidden_variables();
    let mut sources = match agent.settings() {
        Ok(sources) => sources,
        Err(error) => {
            return (
                vec![SurveyedIdentity::new("nomad", None, Err(error.finding().clone()))],
                None,
            );
        }
    };
    for name in ["NOMAD_TOKEN", "CONSUL_HTTP_TOKEN", "CONSUL_HTTP_TOKEN_FILE"] {
        sources.variables.extend(shell.variables.get(name).map(|it| (name.into(), it.clone())));
    }
    let edited_config = agent.edited_config();
    let holder = Holder::Seen { program: "Nomad", process: agent.process.into(), edited_config };
    let mut found = agent_identities(&sources, flags, &holder);
    if let Some(first) = found.first_mut() {
        first.findings.extend(hidden);
    }
    (found, Some(sources))
}

/// Whether something listens on the agent's HTTP port, where that is on this host.
pub(super) async fn is_listening(agent: &Agent, timeout: Duration) -> bool {
    let Ok(port) = own_port(agent, None, "http") else { return false };
    let host = port.address.host();
    // Only an address of our own can be bound.
    let is_local = host == "localhost"
        || host.parse::<std::net::IpAddr>().is_ok_and(|ip| UdpSocket::bind((ip, 0)).is_ok());
    is_local && connect_tcp(&port.address, &Options::new().connect_timeout(timeout)).await.is_ok()
}

fn ignored_files(sources: &Settings) -> Option<Finding> {
    let agent = &sources.agent;
    let name = ["consul.cert_file", "consul.ca_file"].into_iter().find(|name| agent.has(name))?;
    if sources.has_consul_ssl() {
        return None;
    }
    let problem = "is ignored by Nomad, since the block has no `ssl = true`";
    let finding = agent.complain(name, problem, "set that, or remove the block's TLS files");
    let is_on_socket = agent.text("consul.address").is_some_and(|it| it.starts_with("unix:"));
    Some(finding.with_severity(if is_on_socket { Severity::Note } else { Severity::Warning }))
}
