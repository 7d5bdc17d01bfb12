//! Asks Nomad and Consul for the ports of their cluster.

use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};

use super::agent::own_ports;
use super::subject::Subject;
use super::target::{Protocol, Target};
use crate::config::client_settings::{ClientSettings, Product};
use crate::config::settings::Settings;
use crate::error::call::Error;
use crate::error::finding::{Fault, Finding};
use crate::error::kind::ErrorKind;
use crate::hashicorp::consul::client::Consul;
use crate::hashicorp::nomad::client::Nomad;
use crate::net::address::Address;
use crate::net::options::Options;

/// Adds each port of the cluster to its product's subject, or else to the first one.
pub(super) async fn add_discovered(
    subjects: &mut [Subject],
    sources: &Settings,
    flags: &ClientSettings,
    timeout: Duration,
) {
    for outcome in discover(subjects, sources, flags, timeout).await {
        let found = outcome.unwrap_or_else(|error| {
            let cause = format!("cannot discover the cluster: {error}");
            subjects[0].findings.push(Finding::critical(
                Fault::Unconfirmed,
                cause,
                HOW_TO_DISCOVER,
            ));
            Vec::new()
        });
        for (product, target) in found {
            let is_caller = |it: &Subject| it.product == Some(product) && it.settings.is_some();
            subjects[subjects.iter().position(is_caller).unwrap_or(0)].add(target);
        }
    }
}

/// One outcome for each product that was asked.
async fn discover(
    subjects: &[Subject],
    sources: &Settings,
    flags: &ClientSettings,
    timeout: Duration,
) -> Vec<Result<Vec<(Product, Target)>, Error>> {
    let seeds: Vec<_> = subjects
        .iter()
        .flat_map(|subject| &subject.targets)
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
    let (mut outcomes, mut consul) = (Vec::new(), None);
    if has_consul {
        outcomes.push(match sources.consul().await {
            Ok(client) => from_consul(consul.insert(client), consul_port(subjects, &sources)).await,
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
fn consul_port(subjects: &[Subject], sources: &Settings) -> Option<u16> {
    let consuls = subjects.iter().filter(|subject| subject.product == Some(Product::Consul));
    let address = match consuls.flat_map(Subject::upstreams).next() {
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
async fn from_nomad(
    nomad: &Nomad,
    http_port: Option<u16>,
) -> Result<Vec<(Product, Target)>, Error> {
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
    Ok(found)
}

async fn details(nomad: &Nomad, id: String) -> Result<Value, Error> {
    nomad.call_json("Node.GetNode", &json!({"NodeID": id})).await
}

/// Each agent's HTTPS port, which is taken to be `https_port`, the servers' RPC ports, and the
/// Nomad and Vault that are registered.
async fn from_consul(
    consul: &Consul,
    https_port: Option<u16>,
) -> Result<Vec<(Product, Target)>, Error> {
    let members: Vec<Value> = consul.get("agent/members").await?;
    if members.is_empty() {
        return Err(Error::new(
            ErrorKind::TokenTooWeak,
            "Consul lists no agent, so the token lacks node:read",
        ));
    }
    let mut found = Vec::new();
    for member in members.iter().filter(|member| member["Status"] != HAS_LEFT) {
        let (host, tags) = (member["Addr"].as_str().unwrap_or_default(), &member["Tags"]);
        if let Some(port) = tags["port"].as_str().filter(|_| tags["role"] == "consul") {
            found.push(target(Product::Consul, "consul", host, port)?);
        }
        if let Some(port) = https_port {
            found.push(target(Product::Consul, "https", host, port)?);
        }
    }
    for (product, name) in
        [(Product::Nomad, "nomad"), (Product::Nomad, "nomad-client"), (Product::Vault, "vault")]
    {
        for service in consul.catalog_service(name).await? {
            if product == Product::Vault || service.tags.iter().any(|tag| tag == "http") {
                found.push(target(product, "https", service.host(), service.port)?);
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

/// Serf's status of an agent that has said goodbye.
const HAS_LEFT: u8 = 3;

const HOW_TO_DISCOVER: &str = "name them (--nomad-config, --connect nomad://HOST or CONSUL_HTTP_ADDR), \
    and put tokens that may read nodes and services in NOMAD_TOKEN and CONSUL_HTTP_TOKEN";
