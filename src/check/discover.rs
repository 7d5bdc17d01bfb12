//! Asks Nomad and Consul for the ports of their cluster.

use futures_util::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};

use super::target::Target;
use crate::config::client_settings::Product;
use crate::error::call::Error;
use crate::error::kind::ErrorKind;
use crate::hashicorp::consul::client::Consul;
use crate::hashicorp::nomad::client::Nomad;

/// The servers' RPC ports and the clients' HTTP ports. Gossip does not tell a server's HTTP port,
/// so it is taken to be `http_port`, if that is known.
pub(super) async fn from_nomad(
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
pub(super) async fn from_consul(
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
