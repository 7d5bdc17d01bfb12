//! Asks Nomad and Consul for the ports of their cluster.

use std::collections::BTreeSet;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use hyper::Method;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::agent::own_ports;
use super::identity::SurveyedIdentity;
use crate::check::target::{Protocol, Target};
use crate::config::client_settings::{ClientSettings, Product};
use crate::config::settings::Settings;
use crate::error::call::Error;
use crate::error::finding::{Fault, Finding, Severity};
use crate::error::kind::ErrorKind;
use crate::hashicorp::consul::client::Consul;
use crate::hashicorp::consul::types::CatalogService;
use crate::hashicorp::nomad::client::Nomad;
use crate::net::address::Address;
use crate::net::options::Options;

/// What makes a gap in the discovery worth a warning.
#[derive(Clone, Copy)]
pub(super) struct Needs {
    /// A question about a CA rotation is safe only if every listener is asked.
    pub(super) completeness: bool,
    pub(super) vault: bool,
}

#[derive(Default)]
struct Found {
    ports: Vec<(Product, Target)>,
    /// The lists that Consul says it has cut for lack of rights.
    filtered: Vec<String>,
}

/// Adds each port of the cluster to its product's identity, or else to the first one.
pub(super) async fn add_discovered(
    identities: &mut [SurveyedIdentity],
    sources: &Settings,
    flags: &ClientSettings,
    timeout: Duration,
    needs: Needs,
) {
    let mut all = Found::default();
    let mut findings = Vec::new();
    for outcome in discover(identities, sources, flags, timeout).await {
        match outcome {
            Ok(found) => {
                all.ports.extend(found.ports);
                all.filtered.extend(found.filtered);
            }
            Err(error) => {
                let cause = format!("cannot discover the cluster: {error}");
                findings.push(Finding::critical(Fault::Unconfirmed, cause, HOW_TO_DISCOVER));
            }
        }
    }
    let gap = if needs.completeness { Severity::Warning } else { Severity::Note };
    for list in &all.filtered {
        let cause =
            format!("Consul's ACLs have hidden a part of {list}, so listeners may be missing");
        let fix = "put a token that may read all nodes and services in CONSUL_HTTP_TOKEN";
        findings.push(Finding::warning(Fault::Unconfirmed, cause, fix).with_severity(gap));
    }
    if needs.completeness
        && needs.vault
        && all.count(Product::Vault) == 0
        && !names_vault(identities)
    {
        let cause = "no Vault was found, so none was asked";
        let fix = "let the token read the service vault in Consul, or name each Vault (--connect). \
            If there is none, or it is named on another port than 8200, say so (--no-vault)";
        findings.push(Finding::warning(Fault::Unconfirmed, cause, fix));
    }
    findings.push(all.summary());
    identities[0].findings.extend(findings);
    for (product, target) in all.ports {
        let is_caller =
            |it: &SurveyedIdentity| it.product == Some(product) && it.settings.is_some();
        identities[identities.iter().position(is_caller).unwrap_or(0)].add(target);
    }
}

impl Found {
    fn count(&self, wanted: Product) -> usize {
        let ports = self.ports.iter().filter(|(product, _)| *product == wanted);
        BTreeSet::from_iter(ports.map(|(_, target)| target.address.to_string())).len()
    }

    fn summary(&self) -> Finding {
        let cause = format!(
            "the listeners that were discovered are {} of Nomad, {} of Consul and {} of Vault",
            self.count(Product::Nomad),
            self.count(Product::Consul),
            self.count(Product::Vault)
        );
        let fix = "if you expect more, see what the tokens may read, or name them (--connect)";
        Finding::warning(Fault::Discovered, cause, fix).with_severity(Severity::Note)
    }

    async fn list<T: DeserializeOwned>(
        &mut self,
        consul: &Consul,
        path: &str,
        what: &str,
    ) -> Result<Vec<T>, Error> {
        let reply = consul.request(Method::GET, path).send().await?;
        if reply.headers().get("x-consul-results-filtered-by-acls").is_some_and(|it| it == "true") {
            self.filtered.push(what.into());
        }
        Ok(reply.json::<Option<_>>()?.unwrap_or_default())
    }
}

/// Whether a config or `--connect` has named one.
fn names_vault(identities: &[SurveyedIdentity]) -> bool {
    identities.iter().any(|surveyed| {
        let is_vaults = surveyed.product == Some(Product::Vault);
        surveyed.targets.iter().any(|target| is_vaults || target.address.port() == Some(VAULT_PORT))
    })
}

/// One outcome for each product that was asked.
async fn discover(
    identities: &[SurveyedIdentity],
    sources: &Settings,
    flags: &ClientSettings,
    timeout: Duration,
) -> Vec<Result<Found, Error>> {
    let seeds: Vec<_> = identities
        .iter()
        .flat_map(|surveyed| &surveyed.targets)
        .filter(|target| target.protocol == Protocol::NomadRpc)
        .map(|target| target.address.to_string())
        .collect();
    let has_consul =
        sources.is_configured(Product::Consul) || sources.var("CONSUL_HTTP_ADDR").is_some();
    let has_nomad = !seeds.is_empty() || (has_consul && sources.is_configured(Product::Nomad));
    if !has_consul && !has_nomad {
        return vec![Err(Error::invalid("neither Nomad nor Consul is named"))];
    }
    let sources = sources
        .clone()
        .options(Options::new().timeout(timeout).retry_window(Duration::ZERO))
        .explicit(Product::Nomad, ClientSettings { addresses: seeds, ..flags.clone() })
        .explicit(Product::Consul, flags.clone());
    let mut outcomes = Vec::new();
    let mut consul = None;
    if has_consul {
        outcomes.push(match sources.consul().await {
            Ok(client) => {
                from_consul(consul.insert(client), consul_port(identities, &sources)).await
            }
            Err(error) => Err(error),
        });
    }
    if has_nomad {
        outcomes.push(match sources.nomad(consul.as_ref()).await {
            Ok(nomad) => from_nomad(&nomad, nomad_http_port(&sources)).await,
            Err(error) => Err(error),
        });
    }
    outcomes
}

/// The HTTPS port of the Consul agent that we call.
fn consul_port(identities: &[SurveyedIdentity], sources: &Settings) -> Option<u16> {
    let consuls = identities.iter().filter(|surveyed| surveyed.product == Some(Product::Consul));
    let address = match consuls.flat_map(SurveyedIdentity::upstreams).next() {
        Some(upstream) => upstream.address,
        None => Address::url(sources.resolve(Product::Consul).ok()?.addresses.first()?).ok()?,
    };
    address.port().filter(|_| address.tls)
}

fn nomad_http_port(sources: &Settings) -> Option<u16> {
    let mut ports = own_ports(&sources.agent).into_iter().flatten();
    ports.find(|port| port.protocol == Protocol::Https)?.address.port()
}

/// The servers' RPC ports and the clients' HTTP ports. Gossip does not tell a server's HTTP port,
/// so it is taken to be `http_port`, if that is known.
async fn from_nomad(nomad: &Nomad, http_port: Option<u16>) -> Result<Found, Error> {
    let mut found = Vec::new();
    for member in nomad.members().await?.iter().filter(|member| member.status != "left") {
        let tag = |name| member.tags.get(name).map_or("", String::as_str);
        let name = format!("server.{}.nomad", tag("region"));
        found.push(target(
            Product::Nomad,
            "nomad",
            tag("rpc_addr"),
            format!("{}#{name}", tag("port")),
        )?);
        if let Some(port) = http_port {
            found.push(target(Product::Nomad, "https", tag("rpc_addr"), port)?);
        }
    }
    let calls: Vec<_> =
        nomad.nodes().await?.into_iter().map(|node| details(nomad, node.id)).collect();
    for node in stream::iter(calls).buffered(16).try_collect::<Vec<_>>().await? {
        let url = format!("https://{}", node["Node"]["HTTPAddr"].as_str().unwrap_or_default());
        if !node["Node"].is_null() {
            found.push((
                Product::Nomad,
                Target { role_suffix: Some(".nomad"), ..Target::new(&url)? },
            ));
        }
    }
    Ok(Found { ports: found, filtered: Vec::new() })
}

async fn details(nomad: &Nomad, id: String) -> Result<Value, Error> {
    nomad.call_json("Node.GetNode", &json!({"NodeID": id})).await
}

/// Each agent's HTTPS port, which is taken to be `https_port`, the servers' RPC ports, and the
/// Nomad and Vault that are registered.
async fn from_consul(consul: &Consul, https_port: Option<u16>) -> Result<Found, Error> {
    let mut found = Found::default();
    let members: Vec<Value> = found.list(consul, "agent/members", "its agents").await?;
    if members.is_empty() {
        return Err(Error::new(
            ErrorKind::TokenTooWeak,
            "Consul lists no agent, so the token lacks node:read",
        ));
    }
    for member in members.iter().filter(|member| member["Status"] != HAS_LEFT) {
        let host = member["Addr"].as_str().unwrap_or_default();
        let tags = &member["Tags"];
        if let Some(port) = tags["port"].as_str().filter(|_| tags["role"] == "consul") {
            found.ports.push(target(Product::Consul, "consul", host, port)?);
        }
        if let Some(port) = https_port {
            found.ports.push(target(Product::Consul, "https", host, port)?);
        }
    }
    for (product, name) in
        [(Product::Nomad, "nomad"), (Product::Nomad, "nomad-client"), (Product::Vault, "vault")]
    {
        let path = format!("catalog/service/{name}");
        let what = format!("the service {name}");
        for service in found.list::<CatalogService>(consul, &path, &what).await? {
            if product == Product::Vault || service.tags.iter().any(|tag| tag == "http") {
                found.ports.push(target(product, "https", service.host(), service.port)?);
            }
        }
    }
    Ok(found)
}

fn target(
    product: Product,
    scheme: &str,
    host: &str,
    port: impl std::fmt::Display,
) -> Result<(Product, Target), Error> {
    let url = if host.contains(':') {
        format!("{scheme}://[{host}]:{port}")
    } else {
        format!("{scheme}://{host}:{port}")
    };
    let role_suffix = match product {
        Product::Nomad => Some(".nomad"),
        Product::Consul => Some(".consul"),
        Product::Vault => None,
    };
    Ok((product, Target { role_suffix, ..Target::new(&url)? }))
}

const VAULT_PORT: u16 = 8200;
/// Serf's status of an agent that has said goodbye.
const HAS_LEFT: u8 = 3;

const HOW_TO_DISCOVER: &str = "name them (--nomad-config, --connect nomad://HOST or CONSUL_HTTP_ADDR), \
    and put tokens that may read nodes and services in NOMAD_TOKEN and CONSUL_HTTP_TOKEN";
