//! Routes for the Consul and Vault of a Nomad agent's config, and what to put there instead.

use std::path::{Path, PathBuf};
use std::time::Duration;

use super::client_settings::Product;
use super::route::RouteSettings;
use super::route_file::to_toml;
use super::settings::Settings;
use crate::error::call::Error;
use crate::error::kind::ErrorKind;

/// What puts the proxy between a Nomad agent and its Consul and Vault.
#[derive(Clone, Debug)]
pub struct Cure {
    routes: Vec<RouteSettings>,
    instructions: String,
}

impl Settings {
    /// A route for each of Consul and Vault that the agent's config reaches by TLS. Each is a copy
    /// of `template`, whose identity beats the config's, and listens in `socket_dir`.
    ///
    /// # Errors
    /// When a setting is wrong, or there is nothing to cure.
    pub fn cure(&self, template: &RouteSettings, socket_dir: &Path) -> Result<Cure, Error> {
        let mut cure = Cure { routes: Vec::new(), instructions: INTRODUCTION.into() };
        for product in [Product::Consul, Product::Vault] {
            if !self.is_configured(product) {
                continue;
            }
            let mut identity =
                self.clone().explicit(product, template.identity.clone()).resolve(product)?;
            // A flag that names a file would turn a plain address into a TLS one.
            let nomads_own = self.resolve(product).unwrap_or_else(|_| identity.clone());
            if !nomads_own.addresses.iter().all(|address| address.starts_with("https://")) {
                tracing::warn!("Nomad's {product} address is not https://, so it gets no route");
                continue;
            }
            for file in identity.paths_mut() {
                *file = absolute(file)?;
            }
            let socket =
                absolute(&socket_dir.join(format!("{product}.sock")))?.display().to_string();
            cure.instructions += &stanza(product, &socket);
            cure.routes.push(RouteSettings {
                name: Some(product.name().into()),
                listen: Some(format!("unix:{socket}")),
                to: identity.addresses.clone(),
                identity,
                fall_back: template
                    .fall_back
                    .or(Some(self.options.fall_back).filter(|it| !it.is_zero())),
                ..template.clone()
            });
        }
        if cure.routes.is_empty() {
            return Err(Error::invalid(
                "the Nomad config has no consul or vault block that uses TLS. Fix: if it points at this proxy already, \
                 give a copy from before that change, or use --config with what --print-config wrote from it",
            ));
        }
        Ok(cure)
    }
}

impl Cure {
    /// The proxy's routes.
    pub fn routes(&self) -> &[RouteSettings] {
        &self.routes
    }

    /// The blocks to change in Nomad's config.
    pub fn instructions(&self) -> &str {
        &self.instructions
    }

    /// A route file, with the instructions as comments. It holds no token. Its routes ask for a
    /// fall-back of 12 h, unless another was set.
    ///
    /// # Errors
    /// When a file's name is not UTF-8.
    pub fn to_toml(&self) -> Result<String, Error> {
        let mut text = String::new();
        for line in self.instructions.lines() {
            text += format!("# {}", line.trim_start_matches("# ")).trim_end();
            text += "\n";
        }
        let mut routes = self.routes.clone();
        for route in &mut routes {
            route.fall_back.get_or_insert(FALL_BACK);
        }
        Ok(text + "\n" + &to_toml(&routes)?)
    }
}

fn stanza(product: Product, socket: &str) -> String {
    let remove = match product {
        Product::Consul => "ssl, verify_ssl, ca_file",
        _ => "tls_server_name, ca_path, ca_file",
    };
    let address = serde_json::Value::from(format!("unix://{socket}"));
    format!(
        "\n\n{product} {{\n  address = {address}\n  # Remove {remove}, cert_file and key_file. Keep the rest.\n}}"
    )
}

fn absolute(path: &Path) -> Result<PathBuf, Error> {
    std::path::absolute(path)
        .map_err(|error| Error::new(ErrorKind::Io, format!("cannot place {path:?}: {error}")))
}

/// Long enough for a night. The old certificate's own expiry usually comes first.
const FALL_BACK: Duration = Duration::from_secs(12 * 3600);
const INTRODUCTION: &str = "\
# Change these blocks in Nomad's config, and restart Nomad once. The config then no longer
# names the real servers, so first save the routes with --print-config, for use with --config.";
