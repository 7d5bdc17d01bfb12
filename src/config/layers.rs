//! What the agent's config and the environment say of each client, and which of them wins.

use std::path::PathBuf;

use super::agent::go_bool;
use super::client_settings::{ClientSettings, Product, setting};
use super::settings::{HomeToken, Settings};
use crate::error::finding::{Finding, LoadError};

impl Settings {
    /// What the three sources come to for one client.
    ///
    /// # Errors
    /// When a setting is wrong.
    pub fn resolve(&self, product: Product) -> Result<ClientSettings, LoadError> {
        self.merge(product)
            .map_err(|finding| LoadError::new(format!("the settings for {product}"), finding))
    }

    pub(crate) fn has_consul_ssl(&self) -> bool {
        let by_variable = || go_bool(&self.var("CONSUL_HTTP_SSL")?);
        self.agent.flag("consul.ssl").or_else(by_variable).unwrap_or(false)
    }

    fn merge(&self, product: Product) -> Result<ClientSettings, Finding> {
        let explicit = self.explicit[product as usize].clone();
        match product {
            Product::Nomad => self.merge_nomad(explicit),
            Product::Consul => self.merge_consul(explicit),
            Product::Vault => self.merge_vault(explicit),
        }
    }

    fn merge_nomad(&self, explicit: ClientSettings) -> Result<ClientSettings, Finding> {
        if self.var("NOMAD_SKIP_VERIFY").and_then(|text| go_bool(&text)) == Some(true) {
            return Err(setting(format!("NOMAD_SKIP_VERIFY {SKIPS}"), INSTEAD));
        }
        let mut addresses = [&self.agent.servers[..], &self.agent.retry_join].concat();
        addresses.retain(|address| {
            // Cloud lookups hold credentials, so they are not quoted.
            let is_address = !address.contains('=') && !address.contains("{{");
            if !is_address {
                tracing::warn!(
                    "a cloud lookup, command or template among Nomad's servers is left out"
                );
            }
            is_address
        });
        let agent =
            ClientSettings { addresses, region: self.agent.text("region"), ..self.block("tls")? };
        let merged = explicit.or(agent);
        let mut environment = self.environment("NOMAD", "NOMAD_TOKEN", &merged)?;
        environment.region = self.var("NOMAD_REGION");
        // The variable is for the HTTP API, where it is often `localhost` or a client's name.
        environment
            .server_name
            .take_if(|name| !(name.starts_with("server.") && name.ends_with(".nomad")));
        Ok(merged.or(environment))
    }

    fn merge_consul(&self, explicit: ClientSettings) -> Result<ClientSettings, Finding> {
        match (self.agent.flag("consul.verify_ssl"), self.var("CONSUL_HTTP_SSL_VERIFY")) {
            (Some(false), _) => {
                return Err(self.agent.complain("consul.verify_ssl", SKIPS, INSTEAD));
            }
            // Consul takes any value that it cannot parse, even "yes", as false.
            (None, Some(text)) if go_bool(&text) != Some(true) => {
                return Err(setting(format!("CONSUL_HTTP_SSL_VERIFY {SKIPS}"), INSTEAD));
            }
            _ => {}
        }
        let ssl = self.has_consul_ssl();
        if ssl {
            explicit.refuse_exposed_address("`ssl` or CONSUL_HTTP_SSL is set")?;
        }
        let wants_tls = ssl || explicit.names_tls_files();
        let mut agent = self.block("consul")?;
        // As in Nomad: the block's files count only with `ssl`, and then the pair is the block's alone.
        if !ssl {
            (agent.cert, agent.key, agent.ca) = (None, None, None);
        }
        let block_owns_pair = ssl && self.agent.has("consul");
        let mut merged = explicit.or(agent);
        let mut environment = self.environment("CONSUL", "CONSUL_HTTP_TOKEN", &merged)?;
        if block_owns_pair {
            (environment.cert, environment.key) = (None, None);
        }
        match self.var("CONSUL_HTTP_TOKEN_default").filter(|_| self.agent.has("consul")) {
            Some(token) => environment.token = Some(token.into()),
            None => environment.token_file = self.var("CONSUL_HTTP_TOKEN_FILE").map(PathBuf::from),
        }
        environment.server_name = environment.server_name.map(|name| match name.split_once(':') {
            Some((host, port)) if port.parse::<u16>().is_ok() => host.into(),
            _ => name,
        });
        if merged.addresses.is_empty() {
            let default = if wants_tls && !ssl { "127.0.0.1:8501" } else { "127.0.0.1:8500" };
            let address = self
                .agent
                .text("consul.address")
                .or_else(|| self.var("CONSUL_HTTP_ADDR"))
                .unwrap_or(default.into());
            if address.contains("{{") {
                return Err(self.agent.complain(
                    "consul.address",
                    "is a go-sockaddr template",
                    "write the address itself in its place",
                ));
            }
            merged.addresses.push(match address.split_once("://") {
                Some((scheme, rest)) if ssl && scheme.eq_ignore_ascii_case("http") => {
                    format!("https://{rest}")
                }
                Some(_) => address,
                None => format!("{}://{address}", if wants_tls { "https" } else { "http" }),
            });
        }
        Ok(merged.or(environment))
    }

    fn merge_vault(&self, explicit: ClientSettings) -> Result<ClientSettings, Finding> {
        match (self.agent.flag("vault.tls_skip_verify"), self.var("VAULT_SKIP_VERIFY")) {
            (Some(true), _) => {
                return Err(self.agent.complain("vault.tls_skip_verify", SKIPS, INSTEAD));
            }
            (None, Some(text)) if go_bool(&text) != Some(false) => {
                return Err(setting(format!("VAULT_SKIP_VERIFY {SKIPS}"), INSTEAD));
            }
            _ => {}
        }
        if self.var("VAULT_PROXY_ADDR").or_else(|| self.var("VAULT_HTTP_PROXY")).is_some() {
            tracing::warn!(
                "VAULT_PROXY_ADDR and VAULT_HTTP_PROXY are not supported, so connections go to Vault directly"
            );
        }
        // Nomad's `vault` block never looks at VAULT_ADDR.
        let address = if self.agent.has("vault") {
            self.agent.text("vault.address").unwrap_or("https://vault.service.consul:8200".into())
        } else {
            self.var("VAULT_AGENT_ADDR")
                .or_else(|| self.var("VAULT_ADDR"))
                .unwrap_or("https://127.0.0.1:8200".into())
        };
        let merged =
            explicit.or(ClientSettings { addresses: vec![address], ..self.block("vault")? });
        let mut environment = self.environment("VAULT", "VAULT_TOKEN", &merged)?;
        if let (None, Some(pem)) = (self.var("VAULT_CACERT"), self.var("VAULT_CACERT_BYTES")) {
            (environment.ca, environment.ca_pem) = (None, Some(pem));
        }
        let mut merged = merged.or(environment);
        let has_login = merged.token.is_some() || merged.token_file.is_some() || merged.logs_in();
        if let Some(HomeToken { file, yields_to_certificate }) = &self.home_token
            && !has_login
            && !self.agent.has("vault")
            && !(*yields_to_certificate && merged.cert.is_some())
        {
            merged.token_file = Some(file.clone());
        }
        Ok(merged)
    }

    fn block(&self, block: &str) -> Result<ClientSettings, Finding> {
        let text = |key: &str| self.agent.text(&format!("{block}.{key}"));
        let cert = text("cert_file");
        let key = text("key_file");
        if cert.is_some() != key.is_some() {
            let (set, missing) =
                if cert.is_some() { ("cert_file", "key_file") } else { ("key_file", "cert_file") };
            return Err(self.agent.complain(
                &format!("{block}.{set}"),
                &format!("is set without {missing}"),
                "set both",
            ));
        }
        Ok(ClientSettings {
            cert: cert.map(PathBuf::from),
            key: key.map(PathBuf::from),
            ca: text("ca_file").or_else(|| text("ca_path")).map(PathBuf::from),
            server_name: text("tls_server_name"),
            token: text("token").map(Into::into),
            namespace: text("namespace"),
            ..ClientSettings::default()
        })
    }

    /// The variables that the three products name alike.
    fn environment(
        &self,
        prefix: &str,
        token: &str,
        higher: &ClientSettings,
    ) -> Result<ClientSettings, Finding> {
        let var = |name: &str| self.var(&format!("{prefix}_{name}"));
        let cert = var("CLIENT_CERT");
        let key = var("CLIENT_KEY");
        if cert.is_some() != key.is_some() && higher.cert.is_none() {
            let fix = "set both; they may name the same file";
            return Err(setting(
                format!("only one of {prefix}_CLIENT_CERT and {prefix}_CLIENT_KEY is set"),
                fix,
            ));
        }
        Ok(ClientSettings {
            cert: cert.map(PathBuf::from),
            key: key.map(PathBuf::from),
            ca: var("CACERT").or_else(|| var("CAPATH")).map(PathBuf::from),
            server_name: var("TLS_SERVER_NAME"),
            token: self.var(token).map(Into::into),
            namespace: var("NAMESPACE"),
            ..ClientSettings::default()
        })
    }
}

const SKIPS: &str = "asks to skip verification, which freshtls never does";
const INSTEAD: &str = "remove it, name the server's CA (`ca`), and if its certificate is for another name, give that (`server_name`)";
