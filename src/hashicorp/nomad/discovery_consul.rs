//! Finds Nomad servers in Consul's catalog.
//!
//! The catalog's addresses are used as they are. Asking a server for its peers would need a
//! Nomad token or an anonymous policy, which an agent that is only joining does not have.

use super::discovery::MAX_SERVERS;
use crate::error::call::Error;
use crate::error::kind::ErrorKind;
use crate::hashicorp::consul::client::Consul;
use crate::hashicorp::consul::types::CatalogService;
use crate::net::address::Address;
use crate::net::servers::Finder;

pub(super) fn in_consul(consul: Consul, service: String) -> Finder {
    Finder::new(move || find(consul.clone(), service.clone()))
}

async fn find(consul: Consul, service: String) -> Result<Vec<Address>, Error> {
    let nothing = |tried: String| {
        Error::new(
            ErrorKind::NoServers,
            format!(
                "found no Nomad server in Consul (service \"{service}\", tag \"rpc\"): {tried}"
            ),
        )
    };
    let mut tried = Vec::new();
    match servers(&consul, &service).await {
        Ok(found) if !found.is_empty() => return Ok(found),
        Ok(_) => tried.push("the local datacenter lists none".to_owned()),
        Err(error) if error.status().is_none() => {
            return Err(nothing(error.to_string()).caused_by(error));
        }
        Err(error) => tried.push(format!("the local datacenter failed ({error})")),
    }
    let datacenters = consul.datacenters().await.unwrap_or_else(|error| {
        tried.push(format!("listing datacenters failed ({error})"));
        Vec::new()
    });
    // Consul lists the nearest first, and so its own.
    for datacenter in datacenters.iter().skip(1).take(MAX_OTHER_DATACENTERS) {
        match servers(&consul.in_datacenter(datacenter), &service).await {
            Ok(found) if !found.is_empty() => return Ok(found),
            Ok(_) => tried.push(format!("{datacenter} lists none")),
            Err(error) => tried.push(format!("{datacenter} failed ({error})")),
        }
    }
    Err(nothing(format!(
        "{}. Consul also answers with an empty list when its token lacks service:read or node:read. \
         Fix: check that token, and that the servers register under this name",
        tried.join("; ")
    )))
}

async fn servers(consul: &Consul, service: &str) -> Result<Vec<Address>, Error> {
    let mut instances = consul.catalog_service(service).tag("rpc").stale().await?;
    // A fleet of agents must not all pick the first.
    fastrand::shuffle(&mut instances);
    let address = |instance: &CatalogService| {
        let usable = Address::host_port(instance.host(), instance.port);
        usable
            .inspect_err(|error| {
                tracing::warn!("a Nomad server in Consul's catalog is left out: {error}")
            })
            .ok()
    };
    Ok(instances.iter().filter_map(address).take(MAX_SERVERS).collect())
}

const MAX_OTHER_DATACENTERS: usize = 8;
