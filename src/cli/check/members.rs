//! The members of a cluster and their TLS ports, as Nomad and Consul list them.

use futures_util::{StreamExt, TryStreamExt, stream};
use hyper::{Method, Request};
use secrecy::ExposeSecret;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::check::target::Target;
use crate::config::client_settings::{ClientSettings, Product};
use crate::config::clients::http_client;
use crate::config::settings::Settings;
use crate::error::call::Error;
use crate::error::finding::{Fault, Finding};
use crate::error::kind::ErrorKind;
use crate::error::printable::printable;
use crate::hashicorp::api::{escape_name, sensitive};
use crate::hashicorp::consul::client::Consul;
use crate::hashicorp::consul::query::is_filtered;
use crate::hashicorp::consul::types::CatalogService;
use crate::hashicorp::nomad::client::Nomad;
use crate::http::client::Client;
use crate::net::address::Address;
use crate::token::value::Token;

#[derive(Default)]
pub(super) struct Found {
    pub(super) ports: Vec<Port>,
    /// Why listeners may be missing.
    pub(super) gaps: Vec<Finding>,
}

pub(super) struct Port {
    pub(super) product: Product,
    pub(super) node: String,
    pub(super) target: Target,
    /// Nomad lists it as down.
    pub(super) is_down: bool,
    /// Consul's gossip has lost it.
    pub(super) has_failed: bool,
}

/// An agent asks by RPC, and a person by HTTP.
pub(super) enum NomadApi {
    Rpc(Nomad),
    Http(Client, Option<Token>),
}

/// The servers' RPC ports and the clients' HTTP ports. Gossip does not tell a server's HTTP port,
/// so it is taken to be `http_port`, if that is known.
pub(super) async fn from_nomad(nomad: &NomadApi, http_port: Option<u16>) -> Result<Found, Error> {
    let mut found = Found::default();
    for member in nomad.members().await?.iter().filter(|member| member["Status"] != "left") {
        let [name, host, port, region] = [
            &member["Name"],
            &member["Tags"]["rpc_addr"],
            &member["Tags"]["port"],
            &member["Tags"]["region"],
        ]
        .map(text);
        if matches!(nomad, NomadApi::Rpc(_)) {
            found.add(
                Product::Nomad,
                name,
                "nomad",
                host,
                format!("{port}#server.{region}.nomad"),
            )?;
        }
        if let Some(port) = http_port {
            found.add(Product::Nomad, name, "https", host, port)?;
        }
    }
    let calls: Vec<_> = nomad.node_ids().await?.into_iter().map(|id| nomad.node(id)).collect();
    for node in stream::iter(calls).buffered(16).try_collect::<Vec<_>>().await? {
        if let Some((host, port)) = text(&node["HTTPAddr"]).rsplit_once(':') {
            let host = host.trim_matches(['[', ']']);
            found.add(Product::Nomad, text(&node["Name"]), "https", host, port)?.is_down =
                node["Status"] == "down";
        }
    }
    Ok(found)
}

/// Each agent's HTTPS port, which is taken to be that of `ours`, the servers' RPC and gRPC ports,
/// and the Nomad and Vault that are registered.
pub(super) async fn from_consul(consul: &Consul, ours: Option<Address>) -> Result<Found, Error> {
    let mut found = Found::default();
    let members: Vec<Value> = found.list(consul, "agent/members", "its agents").await?;
    if members.is_empty() {
        let why = "Consul lists no agent, so the token lacks node:read";
        return Err(Error::new(ErrorKind::TokenTooWeak, why));
    }
    let https_port = ours.as_ref().and_then(Address::port).map(|port| port.to_string());
    for member in members.iter().filter(|member| member["Status"] != HAS_LEFT) {
        let tags = &member["Tags"];
        for (scheme, is_grpc, port) in [
            ("consul", false, tags["port"].as_str().filter(|_| tags["role"] == "consul")),
            ("https", false, https_port.as_deref()),
            ("https", true, tags["grpc_tls_port"].as_str()),
        ] {
            if let Some(port) = port {
                let [name, host] = [&member["Name"], &member["Addr"]].map(text);
                let added = found.add(Product::Consul, name, scheme, host, port)?;
                added.has_failed = member["Status"] == HAS_FAILED;
                added.target.may_be_open = is_grpc;
            }
        }
    }
    if let Some(ours) = &ours {
        found.add_own_grpc_port(consul, ours).await?;
    }
    for (product, name) in
        [(Product::Nomad, "nomad"), (Product::Nomad, "nomad-client"), (Product::Vault, "vault")]
    {
        let path = format!("catalog/service/{name}");
        let what = format!("the service {name}");
        for service in found.list::<CatalogService>(consul, &path, &what).await? {
            if product == Product::Vault || service.tags.iter().any(|tag| tag == "http") {
                found.add(product, &service.node, "https", service.host(), service.port)?;
            }
        }
    }
    Ok(found)
}

impl NomadApi {
    pub(super) async fn http(sources: &Settings, settings: &ClientSettings) -> Result<Self, Error> {
        let keys = sources.keyloader("nomad-http", settings).await?;
        let client = http_client(settings, &keys, sources.options.clone())?.build()?;
        Ok(Self::Http(client, sources.token("nomad-http", settings).await?))
    }

    async fn members(&self) -> Result<Vec<Value>, Error> {
        let Self::Rpc(nomad) = self else {
            return Ok(self.get("agent/members").await?["Members"]
                .as_array()
                .cloned()
                .unwrap_or_default());
        };
        let members = nomad.members().await?.into_iter();
        Ok(members
            .map(|it| json!({"Name": it.name, "Status": it.status, "Tags": it.tags}))
            .collect())
    }

    async fn node_ids(&self) -> Result<Vec<String>, Error> {
        let Self::Rpc(nomad) = self else {
            let nodes = self.get("nodes").await?;
            return Ok(nodes
                .as_array()
                .into_iter()
                .flatten()
                .map(|it| text(&it["ID"]).into())
                .collect());
        };
        Ok(nomad.nodes().await?.into_iter().map(|node| node.id).collect())
    }

    async fn node(&self, id: String) -> Result<Value, Error> {
        let Self::Rpc(nomad) = self else {
            return self.get(&format!("node/{}", escape_name(&id)?)).await;
        };
        Ok(nomad.call_json("Node.GetNode", &json!({"NodeID": id})).await?["Node"].take())
    }

    /// It is null for a node that has just been removed.
    async fn get(&self, path: &str) -> Result<Value, Error> {
        let Self::Http(client, token) = self else { return Ok(Value::Null) };
        let mut request = Request::get(format!("/v1/{path}"));
        if let Some(token) = token {
            request = request.header("x-nomad-token", sensitive(token.secret().expose_secret())?);
        }
        let response = client.send(request.body(String::new()).map_err(Error::invalid)?).await?;
        let status = response.status();
        let body = response.into_body().bytes(MAX_REPLY).await?;
        match status.as_u16() {
            200 => {
                serde_json::from_slice(&body).map_err(|it| Error::new(ErrorKind::InvalidReply, it))
            }
            404 if path.starts_with("node/") => Ok(Value::Null),
            _ => Err(Error::new(
                ErrorKind::Rejected,
                format!("Nomad answered {status} for /v1/{path}"),
            )),
        }
    }
}

impl Found {
    fn add(
        &mut self,
        product: Product,
        node: &str,
        scheme: &str,
        host: &str,
        port: impl std::fmt::Display,
    ) -> Result<&mut Port, Error> {
        let host = if host.contains(':') { format!("[{host}]") } else { host.into() };
        let role_suffix = match product {
            Product::Nomad => Some(".nomad"),
            Product::Consul => Some(".consul"),
            Product::Vault => None,
        };
        let target = Target { role_suffix, ..Target::new(&format!("{scheme}://{host}:{port}"))? };
        let index = self.ports.len();
        self.ports.push(Port {
            product,
            node: printable(node),
            target,
            is_down: false,
            has_failed: false,
        });
        Ok(&mut self.ports[index])
    }

    /// Only servers announce their gRPC ports, and only from 1.14. Before that, the port has TLS
    /// whenever the HTTP API has.
    async fn add_own_grpc_port(&mut self, consul: &Consul, ours: &Address) -> Result<(), Error> {
        let own: Value = match consul.request(Method::GET, "agent/self").send().await {
            Ok(reply) => reply.json()?,
            // That takes agent:read, which a token for discovery need not have.
            Err(error) if error.status() == Some(403) => return Ok(()),
            Err(error) => return Err(error),
        };
        let config = &own["DebugConfig"];
        let addresses = config.get("GRPCTLSAddrs").unwrap_or(&config["GRPCAddrs"]);
        for address in addresses.as_array().into_iter().flatten() {
            let Some((host, port)) =
                text(address).strip_prefix("tcp://").and_then(|it| it.rsplit_once(':'))
            else {
                continue;
            };
            let host = host.trim_matches(['[', ']']);
            if ["0.0.0.0", "::", ours.host()].contains(&host) {
                let node = text(&own["Config"]["NodeName"]);
                self.add(Product::Consul, node, "https", ours.host(), port)?.target.may_be_open =
                    true;
            }
        }
        Ok(())
    }

    async fn list<T: DeserializeOwned>(
        &mut self,
        consul: &Consul,
        path: &str,
        what: &str,
    ) -> Result<Vec<T>, Error> {
        let reply = consul.request(Method::GET, path).send().await?;
        if is_filtered(&reply) {
            let cause =
                format!("Consul's ACLs have hidden a part of {what}, so listeners may be missing");
            let fix = "put a token that may read all nodes and services in CONSUL_HTTP_TOKEN";
            self.gaps.push(Finding::warning(Fault::Unconfirmed, cause, fix));
        }
        Ok(reply.json::<Option<_>>()?.unwrap_or_default())
    }
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// Serf's statuses of an agent that has said goodbye, and of one that has not.
const HAS_LEFT: u8 = 3;
const HAS_FAILED: u8 = 4;
const MAX_REPLY: usize = 64 << 20;
