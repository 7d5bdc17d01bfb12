//! Routes for the Consul and Vault of a Nomad agent's config.

use std::fs::{Metadata, Permissions};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};
use std::time::Duration;

use tempfile::NamedTempFile;

use super::file::{RouteFile, to_toml};
use super::settings::RouteSettings;
use crate::config::client_settings::{ClientSettings, Product};
use crate::config::settings::Settings;
use crate::config::values::positive_duration;
use crate::error::call::Error;
use crate::error::finding::{Fault, LoadError};
use crate::error::kind::ErrorKind;
use crate::error::printable::printable;
use crate::refresh::read::read_config;
use crate::util::encoding::to_utf8;

/// What puts the proxy between a Nomad agent and its Consul and Vault.
#[derive(Clone, Debug)]
pub(crate) struct Cure {
    steps: Vec<Step>,
    /// The products that Nomad reaches through their socket already.
    cured: Vec<Product>,
}

#[derive(Clone, Debug)]
struct Step {
    route: RouteSettings,
    /// What to change in Nomad's config.
    change: String,
    /// Where each of the route's values came from.
    origins: String,
}

impl Settings {
    /// A route for each of Consul and Vault that the agent reaches by TLS. Each is a copy of
    /// `template`, whose identity beats the config's, and listens in `socket_dir`. The variables of
    /// these settings should be Nomad's own. What stays uncured is logged.
    ///
    /// # Errors
    /// When a setting is wrong, or there is nothing to cure.
    pub(crate) fn cure(&self, template: &RouteSettings, socket_dir: &Path) -> Result<Cure, Error> {
        let sources = self.as_nomad_reads_them();
        let mut cure = Cure { steps: Vec::new(), cured: Vec::new() };
        let by_variables =
            self.var("CONSUL_HTTP_ADDR").or_else(|| self.var("CONSUL_HTTP_SSL")).is_some();
        for product in [Product::Consul, Product::Vault] {
            let is_used =
                self.is_configured(product) || (product == Product::Consul && by_variables);
            if !is_used {
                continue;
            }
            let socket = format!(
                "unix://{}",
                absolute(&socket_dir.join(format!("{product}.sock")))?.display()
            );
            let identity =
                sources.clone().explicit(product, template.identity.clone()).resolve(product)?;
            // A flag that names a file would turn a plain address into a TLS one.
            let nomads_own =
                sources.resolve(product).map_or(identity.addresses.clone(), |own| own.addresses);
            if nomads_own.contains(&socket) {
                cure.cured.push(product);
            } else if nomads_own.iter().all(|address| address.starts_with("https://")) {
                cure.steps.push(sources.step(product, template, identity, &socket)?);
            } else {
                tracing::warn!("Nomad's {product} address is not https://, so it gets no route");
            }
        }
        if cure.steps.is_empty() && cure.cured.is_empty() {
            return Err(Error::invalid(
                "the Nomad config has no consul or vault block that uses TLS. Fix: if Nomad's environment sets that \
                 up, give its file (--nomad-env)",
            ));
        }
        for warning in self.limits_of_the_cure() {
            tracing::warn!("{warning}");
        }
        Ok(cure)
    }

    /// Nomad ignores these two, where `consul` has `ssl`.
    fn as_nomad_reads_them(&self) -> Self {
        let mut sources = self.clone();
        if self.agent.flag("consul.ssl") == Some(true) {
            sources
                .variables
                .retain(|name, _| name != "CONSUL_TLS_SERVER_NAME" && name != "CONSUL_CAPATH");
        }
        sources
    }

    fn step(
        &self,
        product: Product,
        template: &RouteSettings,
        mut identity: ClientSettings,
        socket: &str,
    ) -> Result<Step, Error> {
        let change = self.change(product, &identity, socket);
        let origins = self.origins(product, &identity, &template.identity);
        for file in identity.paths_mut() {
            *file = absolute(file)?;
        }
        // On a socket, Nomad drops its own limit for Consul.
        let nomads_timeout =
            self.agent.text("consul.timeout").and_then(|text| positive_duration(&text).ok());
        let timeout =
            (product == Product::Consul).then(|| nomads_timeout.unwrap_or(CONSUL_TIMEOUT));
        let route = RouteSettings {
            name: Some(product.name().into()),
            listen: Some(socket.replacen("unix://", "unix:", 1)),
            to: identity.addresses.clone(),
            identity,
            timeout: template.timeout.or(timeout),
            fall_back: template
                .fall_back
                .or(Some(self.options.fall_back).filter(|it| !it.is_zero())),
            ..template.clone()
        };
        Ok(Step { route, change, origins })
    }
}

impl Cure {
    /// The routes for what is not cured yet.
    ///
    /// # Errors
    /// When Nomad points at a socket already, since its config then no longer names that server.
    pub(crate) fn routes(&self) -> Result<RouteFile, Error> {
        match self.cured.first() {
            Some(product) => Err(already_cured(*product)),
            None => Ok(self.steps.iter().map(|step| step.route.clone()).collect()),
        }
    }

    /// What to change in Nomad's config.
    pub(crate) fn instructions(&self) -> String {
        if self.steps.is_empty() {
            return "# Nomad points at the proxy already, so there is nothing to change.".into();
        }
        let changes: Vec<_> = self.steps.iter().map(|step| step.change.as_str()).collect();
        format!("{INTRODUCTION}\n\n{}", changes.join("\n\n"))
    }

    /// A route file, with the instructions as comments. It holds no token. Its routes ask for a
    /// fall-back of 12 h, unless another was set.
    ///
    /// # Errors
    /// As for [`routes`](Self::routes), or when a file's name is not UTF-8.
    pub(crate) fn to_toml(&self) -> Result<String, Error> {
        self.routes()?;
        self.added_to(String::new(), &RouteFile::default())
    }

    /// Adds the routes that the file at `path` lacks, and leaves the rest as it is, so this is safe
    /// to repeat. Returns whether the file has changed. It blocks.
    ///
    /// # Errors
    /// When the file has a mistake or cannot be written, or lacks a route that Nomad points at.
    pub(crate) fn save(&self, path: &Path) -> Result<bool, Error> {
        let old = match read_config(path) {
            Ok(content) => String::from_utf8_lossy(&to_utf8(&content.bytes)).into_owned(),
            Err(finding) if finding.fault() == Fault::Missing => String::new(),
            Err(finding) => return Err(LoadError::new("the route file", finding).into()),
        };
        let existing = if old.trim().is_empty() {
            RouteFile::default()
        } else {
            RouteFile::parse(old.as_bytes(), path)?
        };
        let has =
            |product: &&Product| existing.routes.iter().any(|route| route.name() == product.name());
        if let Some(lost) = self.cured.iter().find(|product| !has(product)) {
            return Err(already_cured(*lost));
        }
        let new = self.added_to(old.clone(), &existing)?;
        if new != old {
            replace_file(path, &new).map_err(|error| {
                Error::new(ErrorKind::Io, format!("cannot write {path:?}: {error}. Fix: make its directory, writable by this user"))
            })?;
        }
        Ok(new != old)
    }

    fn added_to(&self, mut text: String, existing: &RouteFile) -> Result<String, Error> {
        if text.trim().is_empty() {
            text = as_comment(&self.instructions());
        }
        for Step { route, origins, .. } in &self.steps {
            match existing.routes.iter().find(|known| known.name() == route.name()) {
                Some(known)
                    if known.has_same_identity_as(route)
                        && route.to.iter().all(|to| known.to.contains(to)) => {}
                Some(_) => tracing::warn!(
                    "the saved route {} differs from Nomad's config, and is kept. Fix: remove it, to have it made anew",
                    route.name()
                ),
                None => {
                    let route = RouteSettings {
                        fall_back: route.fall_back.or(Some(FALL_BACK)),
                        ..route.clone()
                    };
                    text += &format!("\n{}{}", as_comment(origins), to_toml(&[route])?);
                }
            }
        }
        Ok(text)
    }
}

fn already_cured(product: Product) -> Error {
    Error::invalid(format!(
        "Nomad's {product} block points at the proxy already, so it no longer names the server. Fix: keep the route \
         file that has this route (--print-config --output FILE does), or give a copy of Nomad's config from before"
    ))
}

fn as_comment(text: &str) -> String {
    let commented =
        |line: &str| printable(format!("# {}", line.trim_start_matches("# ")).trim_end()) + "\n";
    text.lines().map(commented).collect()
}

/// By rename, so that a proxy never reads a part of it.
fn replace_file(path: &Path, text: &str) -> std::io::Result<()> {
    let path = path.canonicalize().or_else(|_| std::path::absolute(path))?;
    let mut temporary = NamedTempFile::new_in(path.parent().unwrap_or(&path))?;
    let old = path.metadata().ok();
    temporary.as_file().set_permissions(
        old.as_ref().map_or(Permissions::from_mode(0o644), Metadata::permissions),
    )?;
    if let Some(old) = old {
        fchown(temporary.as_file(), Some(old.uid()), Some(old.gid()))?;
    }
    temporary.write_all(text.as_bytes())?;
    temporary.as_file().sync_all()?;
    Ok(temporary.persist(path).map(drop)?)
}

fn absolute(path: &Path) -> Result<PathBuf, Error> {
    std::path::absolute(path)
        .map_err(|error| Error::new(ErrorKind::Io, format!("cannot place {path:?}: {error}")))
}

/// Long enough for a night. The old certificate's own expiry usually comes first.
const FALL_BACK: Duration = Duration::from_secs(12 * 3600);
/// Nomad's default for `consul.timeout`.
const CONSUL_TIMEOUT: Duration = Duration::from_secs(5);
const INTRODUCTION: &str = "\
# Change these blocks in Nomad's config, and restart Nomad once. The config then no longer names the
# real servers, so first save the routes with --print-config --output FILE, for use with --config.";
