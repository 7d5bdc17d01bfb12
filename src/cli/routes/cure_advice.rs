//! What the cure tells the operator: the changes to Nomad's config, its sources, and its limits.

use std::fmt;
use std::path::PathBuf;

use secrecy::ExposeSecret;

use crate::cli::host::nomad::flag_for;
use crate::cli::host::servers::Server;
use crate::config::client_settings::{ClientSettings, Product};
use crate::config::settings::Settings;
use crate::error::printable::printable;
use crate::net::address::Address;

/// A block of Nomad's config as it should be afterwards.
#[derive(Clone, Debug)]
pub(super) struct Change {
    product: Product,
    lines: Vec<String>,
    for_connect: Vec<String>,
    /// The lines of each `keyring "transit"` that has to change with the `vault` block.
    keyrings: Vec<Vec<String>>,
}

impl Change {
    pub(super) fn tunnel_grpc(&mut self, socket: &str) {
        self.for_connect = vec![
            "# For Connect. Add this socket to freshtls-proxy.socket too, and do not set grpc_ca_file.".into(),
            format!("grpc_address = {}", quoted(socket)),
        ];
    }
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lines = [&self.lines[..], &self.for_connect].concat();
        write!(f, "{} {{\n  {}\n}}", self.product, lines.join("\n  "))?;
        for lines in &self.keyrings {
            write!(f, "\n\nkeyring \"transit\" {{\n  {}\n}}", lines.join("\n  "))?;
        }
        Ok(())
    }
}

impl Settings {
    pub(super) fn change(
        &self,
        product: Product,
        identity: &ClientSettings,
        socket: &str,
    ) -> Change {
        let mut lines = vec![format!("address = {}", quoted(socket))];
        let (remove, variables) = match product {
            Product::Consul => {
                ("ssl, verify_ssl, ca_file", ["CONSUL_HTTP_SSL", "CONSUL_HTTP_ADDR"])
            }
            _ => ("tls_server_name, ca_path, ca_file", ["VAULT_AGENT_ADDR", "VAULT_PROXY_ADDR"]),
        };
        lines.push(format!("# Remove {remove}, cert_file and key_file. Keep the rest."));
        for name in variables.into_iter().filter(|name| self.var(name).is_some()) {
            lines.push(format!("# Remove {name} from Nomad's environment."));
        }
        for name in self.agent.set_by_flags() {
            let key = name.strip_prefix(&format!("{product}."));
            if key.is_some_and(|key| !["enabled", "token", "auth", "namespace"].contains(&key)) {
                lines.extend(
                    flag_for(name)
                        .map(|flag| format!("# Remove {flag} from Nomad's command line.")),
                );
            }
        }
        let mut change = Change { product, lines, for_connect: Vec::new(), keyrings: Vec::new() };
        if product == Product::Consul {
            change.for_connect = self.for_connect(identity);
        } else {
            change.keyrings = self.for_keyrings();
        }
        change
    }

    /// Where Nomad's tasks reach Consul's gRPC port now. `None` if the cure changes nothing in how
    /// they speak to it.
    pub(super) fn grpc_address(&self, identity: &ClientSettings) -> Option<String> {
        if self.runs_no_tasks() || self.agent.has("consul.grpc_ca_file") {
            return None;
        }
        match self.agent.text("consul.grpc_address") {
            Some(address) if address.starts_with("unix:") => None,
            Some(address) => address.rsplit("://").next().map(Into::into),
            None => usual_grpc_address(identity),
        }
    }

    /// Nomad takes the host of Consul's gRPC port from `address`, which would become "unix".
    fn for_connect(&self, identity: &ClientSettings) -> Vec<String> {
        let mut lines = Vec::new();
        if let Some(address) =
            usual_grpc_address(identity).filter(|_| !self.agent.has("consul.grpc_address"))
        {
            lines.push(
                "# For Connect. This must be Consul's ports.grpc, which was not seen to have TLS."
                    .into(),
            );
            lines.push(format!("grpc_address = {}", quoted(&address)));
        }
        if let Some(ca) = identity
            .ca
            .as_ref()
            .filter(|_| !lines.is_empty() && !self.agent.has("consul.grpc_ca_file"))
        {
            lines.push("# With Consul 1.13 or earlier it has, so run this again while Nomad and Consul run.".into());
            lines.push("# From 1.14 you may name ports.grpc_tls instead. Then keep ports.grpc open on loopback, and add:".into());
            lines.push(format!("# grpc_ca_file = {}", quoted(&ca.to_string_lossy())));
        }
        lines.push("# If you run Connect, read the part on it in docs/cure-nomad.md first.".into());
        lines
    }

    /// A keyring takes each setting that it lacks from the `vault` block, one by one. With no
    /// address of its own it follows that block to the socket, and needs no TLS.
    fn for_keyrings(&self) -> Vec<Vec<String>> {
        let vault = |key: &str| self.agent.text(&format!("vault.{key}"));
        let mut all = Vec::new();
        for keyring in &self.agent.transit_keyrings {
            let Some(address) = keyring.get("address") else { continue };
            let mut lines = Vec::new();
            for (key, inherited) in [
                ("tls_ca_cert", vault("ca_file").or(vault("ca_path"))),
                ("tls_client_cert", vault("cert_file")),
                ("tls_client_key", vault("key_file")),
                ("tls_server_name", vault("tls_server_name")),
            ] {
                if let Some(value) = inherited.filter(|_| !keyring.contains_key(key)) {
                    lines.push(format!("{key} = {}", quoted(&value)));
                }
            }
            if keyring.len() == 1 && Some(address) == vault("address").as_ref() {
                all.push(vec![
                    "# Remove address, so that it uses the socket too. Keep the rest.".into(),
                ]);
            } else if !lines.is_empty() {
                lines.insert(0, format!(
                    "# Add these to the keyring at {}, or Nomad cannot decrypt its root key. It had them from the vault block.",
                    quoted(address)
                ));
                all.push(lines);
            }
        }
        all
    }

    /// A line for each of the route's values, which says where it came from.
    pub(super) fn origins(
        &self,
        product: Product,
        found: &ClientSettings,
        flags: &ClientSettings,
    ) -> String {
        let text =
            |path: &Option<PathBuf>| path.as_ref().map(|path| path.to_string_lossy().into_owned());
        let values = [
            ("to", found.addresses.first().cloned(), false),
            ("cert", text(&found.cert), flags.cert.is_some()),
            ("key", text(&found.key), flags.key.is_some()),
            ("ca", text(&found.ca).or_else(|| found.ca_pem.clone()), flags.ca.is_some()),
            ("server_name", found.server_name.clone(), flags.server_name.is_some()),
        ];
        let mut lines = String::new();
        for (key, value, is_flag) in values {
            let origin = match value {
                Some(_) if is_flag => "a flag".into(),
                Some(value) => self.origin_of(product, &value).unwrap_or("Nomad's default".into()),
                None if key == "ca" => "nowhere, so the system's roots are trusted".into(),
                None if key == "cert" && found.vault_pki.is_none() => {
                    "nowhere, so no certificate is shown".into()
                }
                None => continue,
            };
            lines += &format!("`{key}` is from {origin}\n");
        }
        if found.vault_pki.is_some() {
            lines += "For vault_pki, the proxy's own environment needs VAULT_ADDR and the other VAULT_* settings\n";
        }
        lines
    }

    fn origin_of(&self, product: Product, value: &str) -> Option<String> {
        // An address may have been given its scheme since, and a name may have lost its port.
        let bare = |text: &str| text.rsplit("://").next().unwrap_or(text).to_owned();
        let is_it =
            |text: &str| bare(text) == bare(value) || text.starts_with(&format!("{value}:"));
        self.agent.origin_of(product.name(), is_it).or_else(|| {
            let mut ours = self
                .variables
                .iter()
                .filter(|(name, _)| name.starts_with(&product.name().to_uppercase()));
            ours.find(|(_, text)| is_it(text.expose_secret()))
                .map(|(name, _)| format!("the variable {name}"))
        })
    }

    pub(super) fn limits_of_the_cure(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        for block in &self.agent.named_blocks {
            warnings.push(printable(format!(
                "the {block} gets no route, and stays uncured. Fix: write one for it by hand"
            )));
        }
        for keyring in &self.agent.transit_keyrings {
            let is_same = keyring.len() == 1
                && keyring.get("address") == self.agent.text("vault.address").as_ref();
            warnings.push(if is_same || !keyring.contains_key("address") {
                "a keyring \"transit\" block takes Vault's address from the vault block, so Nomad then needs the proxy to start".into()
            } else {
                "a keyring \"transit\" block has an address of its own, so its certificate stays uncured".into()
            });
        }
        warnings
    }
}

/// The host of Consul's API, with the gRPC port of a Consul that runs here on that API's port.
fn usual_grpc_address(identity: &ClientSettings) -> Option<String> {
    let address = Address::url(identity.addresses.first()?).ok()?;
    let mut configs = Server::all().into_iter().flat_map(|server| server.config());
    let port = configs.find(|it| it.https_port == address.port()).and_then(|it| it.grpc_port);
    let address = address.to_string();
    let (host, _) = address.rsplit_once(':')?;
    Some(format!("{host}:{}", port.unwrap_or(8502)))
}

/// An HCL string.
fn quoted(text: &str) -> serde_json::Value {
    text.into()
}
