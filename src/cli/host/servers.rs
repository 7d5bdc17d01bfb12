//! A running Consul or Vault. Of its config, only the TLS files and the listeners are read.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use super::process::{Process, running};
use crate::config::agent::{config_files, go_bool};
use crate::config::client_settings::{ClientSettings, Product, setting};
use crate::config::settings::Settings;
use crate::error::finding::Finding;
use crate::refresh::read::read_config;
use crate::util::encoding::to_utf8;
use crate::util::hcl::{self, Entry, Mistake, Value};

pub(crate) struct Server {
    pub(crate) product: Product,
    pub(crate) process: Process,
    pub(crate) configs: Vec<PathBuf>,
}

#[derive(Default)]
pub(crate) struct ServerConfig {
    pub(crate) listeners: Vec<Listener>,
    /// How Vault calls Consul, for its storage or to register.
    pub(crate) consul_clients: Vec<Result<ClientSettings, Finding>>,
    /// Consul's `ports.https` and `ports.grpc`.
    pub(crate) https_port: Option<u16>,
    pub(crate) grpc_port: Option<u16>,
}

pub(crate) struct Listener {
    /// `None` for the files that a Consul client only calls its servers with.
    pub(crate) url: Option<String>,
    pub(crate) cert: PathBuf,
    pub(crate) key: PathBuf,
    /// The CAs of its clients.
    pub(crate) ca: Option<PathBuf>,
    /// It is set up to refuse a client that has no certificate.
    pub(crate) is_mutual: bool,
}

/// By names such as `tls.defaults.cert_file`. A later value wins.
type Values = BTreeMap<String, String>;

impl Server {
    pub(crate) fn all() -> Vec<Self> {
        let mut all = Vec::new();
        for (product, program, command, flags) in [
            (Product::Consul, "consul", "agent", &["config-file", "config-dir"][..]),
            (Product::Vault, "vault", "server", &["config"]),
            (Product::Vault, "bao", "server", &["config"]),
        ] {
            for process in running(program, command) {
                all.push(Self { product, configs: process.paths(flags), process });
            }
        }
        all
    }

    pub(crate) fn config(&self) -> Result<ServerConfig, Finding> {
        let mut entries = Vec::new();
        for config in &self.configs {
            for file in config_files(config)? {
                let bytes = read_config(&file)?.bytes;
                entries.extend(parse(&String::from_utf8_lossy(&to_utf8(&bytes)), &file)?);
            }
        }
        for text in self.process.values(&["hcl"]) {
            entries.extend(parse(text, &self.process.entry("cmdline"))?);
        }
        Ok(if self.product == Product::Consul {
            self.consul(&entries)
        } else {
            self.vault(&entries)
        })
    }

    fn consul(&self, entries: &[Entry]) -> ServerConfig {
        let mut values = flat(entries);
        for (flag, name) in CONSUL_FLAGS {
            values.extend(self.process.value(flag).map(|value| (name.into(), value.into())));
        }
        let text = |name: &str| values.get(name).filter(|text| !text.is_empty());
        let port = |name: &str| text(&format!("ports.{name}"))?.parse().ok().filter(|it| *it > 0);
        let is_server = self.process.switch("server").unwrap_or(is_on(text("server")));
        let rpc_port = port("server").or(Some(8300)).filter(|_| is_server);
        let client_host = |name: &str| {
            text(&format!("addresses.{name}")).or(text("client_addr")).map_or("127.0.0.1", |it| it)
        };
        let mut listeners = Vec::new();
        for (section, old_suffix, scheme, host, port) in [
            ("https", "https", "https", client_host("https"), port("https")),
            ("grpc", "grpc", "https", client_host("grpc_tls"), port("grpc_tls")),
            (
                "internal_rpc",
                "rpc",
                "consul",
                text("bind_addr").map_or("0.0.0.0", |it| it),
                rpc_port,
            ),
        ] {
            let tls = |key: &str| {
                let names =
                    [format!("tls.{section}.{key}"), format!("tls.defaults.{key}"), key.into()];
                names.iter().find_map(|name| text(name))
            };
            let (Some(cert), Some(key)) = (tls("cert_file"), tls("key_file")) else { continue };
            if port.is_none() && section != "internal_rpc" {
                continue;
            }
            listeners.push(Listener {
                url: port.map(|port| url(scheme, host, port, Some(&self.process))),
                cert: self.process.path(cert),
                key: self.process.path(key),
                ca: tls("ca_file").or(tls("ca_path")).map(|ca| self.process.path(ca)),
                is_mutual: is_on(tls("verify_incoming"))
                    || is_on(text(&format!("verify_incoming_{old_suffix}"))),
            });
        }
        let consul_clients = Vec::new();
        ServerConfig {
            listeners,
            consul_clients,
            https_port: port("https"),
            grpc_port: port("grpc"),
        }
    }

    fn vault(&self, entries: &[Entry]) -> ServerConfig {
        let mut config = ServerConfig::default();
        for values in labelled(entries, "listener", "tcp") {
            let file = |name| values.get(name).map(|path| self.process.path(path));
            let address = values.get("address").map_or("127.0.0.1:8200", |it| it);
            let (host, port) = address.rsplit_once(':').unwrap_or((address, ""));
            if let (Some(cert), Some(key), Ok(port), false) = (
                file("tls_cert_file"),
                file("tls_key_file"),
                port.parse(),
                is_on(values.get("tls_disable")),
            ) {
                config.listeners.push(Listener {
                    url: Some(url("https", host, port, Some(&self.process))),
                    cert,
                    key,
                    ca: file("tls_client_ca_file"),
                    is_mutual: is_on(values.get("tls_require_and_verify_client_cert")),
                });
            }
        }
        for block in ["storage", "backend", "ha_storage", "service_registration"] {
            for values in labelled(entries, block, "consul") {
                config.consul_clients.push(self.consul_client(&values));
            }
        }
        config
    }

    /// Consul's own variables fill in what the block leaves out.
    fn consul_client(&self, block: &Values) -> Result<ClientSettings, Finding> {
        let mut variables = self.process.variables().unwrap_or_default();
        let is_https = block.get("scheme").map(|scheme| (scheme == "https").to_string());
        variables.extend(is_https.map(|value| ("CONSUL_HTTP_SSL".into(), value)));
        variables.extend(block.get("address").map(|it| ("CONSUL_HTTP_ADDR".into(), it.clone())));
        for (key, name) in [
            ("tls_ca_file", "CONSUL_CACERT"),
            ("tls_cert_file", "CONSUL_CLIENT_CERT"),
            ("tls_key_file", "CONSUL_CLIENT_KEY"),
        ] {
            let path = block.get(key).map(|path| self.process.path(path));
            variables.extend(path.map(|path| (name.into(), path.to_string_lossy().into())));
        }
        let settings = Settings::from_vars(variables).resolve(Product::Consul);
        settings.map_err(|error| error.finding().clone())
    }
}

/// The URL of an agent's own port. `hosts` is as its config has it, and may be a template.
pub(crate) fn url(scheme: &str, hosts: &str, port: u16, process: Option<&Process>) -> String {
    let first = hosts.split_whitespace().find(|it| !it.starts_with("unix:")).unwrap_or_default();
    let named = first.trim_matches(['[', ']']).parse::<IpAddr>().ok();
    let is_template = hosts.contains("{{") || first.is_empty();
    let host =
        match named.or(process.filter(|_| is_template).and_then(|it| it.address_of_port(port))) {
            Some(ip) if ip.is_unspecified() => "127.0.0.1".into(),
            Some(IpAddr::V6(ip)) => format!("[{ip}]"),
            Some(IpAddr::V4(ip)) => ip.to_string(),
            None => first.to_owned(),
        };
    format!("{scheme}://{host}:{port}")
}

fn parse(text: &str, file: &Path) -> Result<Vec<Entry>, Finding> {
    hcl::parse(text).map_err(|Mistake { line, problem }| {
        setting(format!("line {line}: {problem}"), "correct that line").at(file)
    })
}

fn flat(entries: &[Entry]) -> Values {
    let mut values = Values::new();
    for Entry { key, value, .. } in entries {
        if let Value::Text(text) | Value::Word(text) = value {
            values.insert(key.to_ascii_lowercase(), text.clone());
        }
        for block in blocks_of(value) {
            values.extend(
                flat(block).into_iter().map(|(name, text)| (format!("{key}.{name}"), text)),
            );
        }
    }
    values
}

/// Each block such as `listener "tcp"`.
fn labelled(entries: &[Entry], key: &str, label: &str) -> Vec<Values> {
    let mut found = Vec::new();
    for outer in entries.iter().filter(|it| it.key == key).flat_map(|it| blocks_of(&it.value)) {
        let inner = outer.iter().filter(|it| it.key == label).flat_map(|it| blocks_of(&it.value));
        found.extend(inner.map(flat));
    }
    found
}

/// In JSON, a block may be an object or a list of objects.
fn blocks_of(value: &Value) -> Vec<&[Entry]> {
    match value {
        Value::Block(block) => vec![block],
        Value::List(items) => items.iter().flat_map(blocks_of).collect(),
        Value::Null | Value::Text(_) | Value::Word(_) => Vec::new(),
    }
}

fn is_on(text: Option<&String>) -> bool {
    text.and_then(|text| go_bool(text)) == Some(true)
}

const CONSUL_FLAGS: [(&str, &str); 6] = [
    ("bind", "bind_addr"),
    ("client", "client_addr"),
    ("https-port", "ports.https"),
    ("server-port", "ports.server"),
    ("grpc-port", "ports.grpc"),
    ("grpc-tls-port", "ports.grpc_tls"),
];
