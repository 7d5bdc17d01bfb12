//! Asks Nomad and Consul for the ports of their cluster.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::flags::CheckFlags;
use super::identity::SurveyedIdentity;
use super::members::{Found, NomadApi, Port, from_consul, from_nomad};
use super::shell::for_nomads_http_api;
use crate::check::report::Report;
use crate::check::target::Protocol;
use crate::cli::host::nomad::own_ports;
use crate::config::client_settings::{ClientSettings, Product};
use crate::config::settings::Settings;
use crate::error::call::Error;
use crate::error::finding::{Fault, Finding, Severity};
use crate::net::address::Address;
use crate::net::options::Options;

pub(super) struct Discovery<'a> {
    pub(super) survey: &'a CheckFlags,
    pub(super) sources: &'a Settings,
    pub(super) flags: &'a ClientSettings,
}

impl Discovery<'_> {
    /// Adds each port of the cluster to its product's identity, or else to the first one. Returns
    /// the name of each port's node, by its URL.
    pub(super) async fn add_to(
        &self,
        identities: &mut Vec<SurveyedIdentity>,
    ) -> BTreeMap<String, String> {
        let mut all = Found::default();
        let mut findings = Vec::new();
        for outcome in self.ask(identities).await {
            match outcome {
                Ok(found) => {
                    all.ports.extend(found.ports);
                    all.gaps.extend(found.gaps);
                }
                Err(error) => {
                    let cause = format!("cannot discover the cluster: {error}");
                    findings.push(Finding::critical(Fault::Unconfirmed, cause, HOW_TO_DISCOVER));
                }
            }
        }
        // A question about a CA rotation is safe only if every listener is asked.
        let needs_all = self.survey.asks_of_a_rotation();
        let gap = if needs_all { Severity::Warning } else { Severity::Note };
        findings.extend(all.gaps.into_iter().map(|finding| finding.with_severity(gap)));
        let has_vault = count(&all.ports, Product::Vault) > 0 || names_vault(identities);
        if needs_all && !self.survey.no_vault && !has_vault {
            let cause = "no Vault was found, so none was asked";
            let fix = "let the token read the service vault in Consul, or name each Vault (--connect). \
                If there is none, or it is named on another port than 8200, say so (--no-vault)";
            findings.push(Finding::warning(Fault::Unconfirmed, cause, fix));
        }
        findings.extend(leave_out(&mut all.ports, &self.survey.skip));
        findings.push(summary(&all.ports));
        if identities.is_empty() {
            identities.push(SurveyedIdentity::new("default", None, Ok(self.flags.clone())));
        }
        identities[0].findings.extend(findings);
        let mut nodes = BTreeMap::new();
        for Port { product, node, target, .. } in all.ports {
            nodes.entry(target.to_string()).or_insert(node);
            let is_caller =
                |it: &SurveyedIdentity| it.product == Some(product) && it.settings.is_some();
            let index = identities.iter().position(is_caller).unwrap_or(0);
            identities[index].add(target);
        }
        nodes
    }

    /// One outcome for each product that was asked.
    async fn ask(&self, identities: &[SurveyedIdentity]) -> Vec<Result<Found, Error>> {
        let Self { sources, flags, .. } = *self;
        let seeds: Vec<_> = identities
            .iter()
            .flat_map(|surveyed| &surveyed.targets)
            .filter(|target| target.protocol == Protocol::NomadRpc)
            .map(|target| target.address.to_string())
            .collect();
        let calls_consul = |it: &SurveyedIdentity| it.product == Some(Product::Consul);
        let names_consul =
            sources.agent.has("consul.address") || sources.var("CONSUL_HTTP_ADDR").is_some();
        let has_consul = names_consul || identities.iter().any(calls_consul);
        let has_rpc = !seeds.is_empty() || (has_consul && sources.is_configured(Product::Nomad));
        let has_http = !has_rpc && sources.var("NOMAD_ADDR").is_some();
        if !has_consul && !has_rpc && !has_http {
            return vec![Err(Error::invalid("neither Nomad nor Consul is named"))];
        }
        let sources = sources
            .clone()
            .options(Options::new().timeout(self.survey.timeout).retry_window(Duration::ZERO))
            .explicit(Product::Nomad, ClientSettings { addresses: seeds, ..flags.clone() })
            .explicit(Product::Consul, flags.clone());
        let mut outcomes = Vec::new();
        let mut consul = None;
        if has_consul {
            outcomes.push(match sources.consul().await {
                Ok(client) => {
                    from_consul(consul.insert(client), consul_address(identities, &sources)).await
                }
                Err(error) => Err(error),
            });
        }
        let nomad = async {
            if has_http {
                let settings =
                    for_nomads_http_api(&sources, sources.resolve(Product::Nomad)?, flags);
                let port = Address::url(&settings.addresses[0])?.port();
                return from_nomad(&NomadApi::http(&sources, &settings).await?, port).await;
            }
            let nomad = NomadApi::Rpc(sources.nomad(consul.as_ref()).await?);
            from_nomad(&nomad, nomad_http_port(&sources)).await
        };
        if has_rpc || has_http {
            // Nomad's names for its nodes come first.
            outcomes.insert(0, nomad.await);
        }
        outcomes
    }
}

/// Such an agent gets its certificate from the mesh's CA, and renews it by itself.
pub(super) fn excuse_auto_encrypt(report: &mut Report) {
    for server in &mut report.servers {
        let is_agents =
            |uri: &String| uri.starts_with("spiffe://") && uri.contains(".consul/agent/client/");
        let is_unverified = server.findings.iter().any(|it| it.fault() == Fault::UnknownIssuer);
        if !is_unverified
            || !server.chain.first().is_some_and(|leaf| leaf.uris().iter().any(is_agents))
        {
            continue;
        }
        report.findings.retain(|finding| !server.findings.contains(finding));
        let cause =
            format!("{} has its certificate by auto_encrypt, so it is not judged", server.url);
        let note = Finding::skipped(cause, "check its CA file on its own host");
        report.findings.push(note.clone());
        server.findings = vec![note];
        server.answers.clear();
    }
}

/// Takes out the nodes that Nomad lists as down, and those that the operator has named.
fn leave_out(ports: &mut Vec<Port>, skipped: &[String]) -> Option<Finding> {
    let down: Vec<_> =
        ports.iter().filter(|it| it.is_down).map(|it| it.target.address.clone()).collect();
    let mut left_out = BTreeSet::new();
    ports.retain(|port| {
        let address = &port.target.address;
        let is_down = down.iter().any(|it| {
            it.is_same_port_as(address) || (port.has_failed && it.host() == address.host())
        });
        let names = [port.node.clone(), address.host().into(), address.to_string()];
        let without_region = port.node.rsplit_once('.').map(|(name, _)| name);
        let is_named =
            |name: &String| names.contains(name) || Some(name.as_str()) == without_region;
        let is_left_out = is_down || skipped.iter().any(is_named);
        if is_left_out {
            left_out.insert(format!(
                "{} ({})",
                port.node,
                if is_down { "down" } else { "skipped" }
            ));
        }
        !is_left_out
    });
    let cause =
        format!("these nodes were not asked: {}", Vec::from_iter(left_out.clone()).join(", "));
    (!left_out.is_empty()).then(|| Finding::skipped(cause, "check each one when it is back"))
}

fn count(ports: &[Port], product: Product) -> usize {
    let ports = ports.iter().filter(|port| port.product == product);
    BTreeSet::from_iter(ports.map(|port| port.target.address.to_string())).len()
}

fn summary(ports: &[Port]) -> Finding {
    let cause = format!(
        "the listeners that were discovered are {} of Nomad, {} of Consul and {} of Vault",
        count(ports, Product::Nomad),
        count(ports, Product::Consul),
        count(ports, Product::Vault)
    );
    let fix = "if you expect more, see what the tokens may read, or name them (--connect)";
    Finding::warning(Fault::Discovered, cause, fix).with_severity(Severity::Note)
}

/// Whether a config or `--connect` has named one.
fn names_vault(identities: &[SurveyedIdentity]) -> bool {
    identities.iter().any(|surveyed| {
        let is_vaults = surveyed.product == Some(Product::Vault);
        surveyed.targets.iter().any(|target| is_vaults || target.address.port() == Some(VAULT_PORT))
    })
}

/// The Consul agent that we call, if that is by TLS.
fn consul_address(identities: &[SurveyedIdentity], sources: &Settings) -> Option<Address> {
    let consuls = identities.iter().filter(|surveyed| surveyed.product == Some(Product::Consul));
    let address = match consuls.flat_map(SurveyedIdentity::upstreams).next() {
        Some(upstream) => upstream.address,
        None => Address::url(sources.resolve(Product::Consul).ok()?.addresses.first()?).ok()?,
    };
    address.tls.then_some(address)
}

fn nomad_http_port(sources: &Settings) -> Option<u16> {
    let mut ports = own_ports(&sources.agent, None).into_iter().flatten();
    ports.find(|port| port.protocol == Protocol::Https)?.address.port()
}

const VAULT_PORT: u16 = 8200;

const HOW_TO_DISCOVER: &str = "name them (NOMAD_ADDR, CONSUL_HTTP_ADDR, --nomad-config or --connect \
    nomad://HOST), and put tokens that may read nodes and services in NOMAD_TOKEN and CONSUL_HTTP_TOKEN";

#[cfg(test)]
mod tests {
    use super::*;
    use crate::check::target::Target;

    #[test]
    fn a_node_that_nomad_lists_as_down_is_left_out_wherever_it_shows() {
        let port = |node: &str, address: &str, is_down, has_failed| Port {
            product: Product::Nomad,
            node: node.into(),
            target: Target::new(&format!("https://{address}")).unwrap(),
            is_down,
            has_failed,
        };
        let mut ports = vec![
            port("gone", "10.0.0.1:4646", true, false),
            port("gone", "10.0.0.1:4646", false, false),
            port("gone", "10.0.0.1:8501", false, true),
            port("alive", "10.0.0.1:8200", false, false),
            port("failed", "10.0.0.2:8501", false, true),
            port("named.global", "10.0.0.3:4646", false, false),
        ];
        let note = leave_out(&mut ports, &["named".into()]).unwrap();
        assert_eq!(Vec::from_iter(ports.iter().map(|it| &it.node)), ["alive", "failed"]);
        assert!(note.cause().ends_with("gone (down), named.global (skipped)"), "{note}");
    }
}
