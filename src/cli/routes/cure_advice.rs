//! What the cure tells the operator: the changes to Nomad's config, its sources, and its limits.

use std::path::PathBuf;

use secrecy::ExposeSecret;

use crate::config::client_settings::{ClientSettings, Product};
use crate::config::settings::Settings;
use crate::error::printable::printable;
use crate::net::address::Address;

impl Settings {
    /// The block as it should be afterwards.
    pub(super) fn change(
        &self,
        product: Product,
        identity: &ClientSettings,
        socket: &str,
    ) -> String {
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
        if product == Product::Consul {
            lines.extend(self.for_connect(identity));
        }
        format!("{product} {{\n  {}\n}}", lines.join("\n  "))
    }

    /// Nomad takes the host of Consul's gRPC port from `address`, which would become "unix".
    fn for_connect(&self, identity: &ClientSettings) -> Vec<String> {
        let mut lines = Vec::new();
        let address = identity.addresses.first().and_then(|address| Address::url(address).ok());
        if let Some(address) = address.filter(|_| !self.agent.has("consul.grpc_address")) {
            let host = address
                .to_string()
                .rsplit_once(':')
                .map(|(host, _)| host.to_owned())
                .unwrap_or_default();
            lines.push("# For Connect. Use the port in this node's consul.grpc attribute, if that is not 8502.".into());
            lines.push(format!("grpc_address = {}", quoted(&format!("{host}:8502"))));
        }
        if let Some(ca) = identity.ca.as_ref().filter(|_| !self.agent.has("consul.grpc_ca_file")) {
            lines.push("# If that port has TLS, with Consul 1.14 or later, also add:".into());
            lines.push(format!("# grpc_ca_file = {}", quoted(&ca.to_string_lossy())));
        }
        lines.push("# If you run Connect, read the part on it in docs/cure-nomad.md first.".into());
        lines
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
        if self.agent.flag("consul.share_ssl") == Some(false) {
            warnings.push(
                "share_ssl is off, but after the cure each Connect-native task in a bridge network reaches Consul \
                 through our socket, and so acts with the agent's certificate. Fix: do not cure Consul on such nodes"
                    .into(),
            );
        }
        if self.agent.has("keyring") {
            warnings.push(
                "a keyring \"transit\" block takes Vault's address from the vault block, so Nomad then needs the proxy \
                 to start. Its own tls_* files stay uncured"
                    .into(),
            );
        }
        warnings
    }
}

/// An HCL string.
fn quoted(text: &str) -> serde_json::Value {
    text.into()
}
