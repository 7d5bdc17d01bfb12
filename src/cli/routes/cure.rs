//! Routes for the Consul and Vault of a Nomad agent's config.

use std::fs::{Metadata, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::cure_advice::Change;
use super::file::{RouteFile, to_toml};
use super::settings::RouteSettings;
use crate::check::files::load_once;
use crate::check::probe::Probe;
use crate::check::target::Target;
use crate::config::agent::go_bool;
use crate::config::client_settings::{ClientSettings, Product};
use crate::config::settings::Settings;
use crate::config::values::positive_duration;
use crate::error::call::Error;
use crate::error::finding::{Fault, LoadError};
use crate::error::kind::ErrorKind;
use crate::error::printable::printable;
use crate::refresh::read::read_config;
use crate::util::encoding::to_utf8;
use crate::util::replacement::Replacement;

/// What puts the proxy between a Nomad agent and its Consul and Vault.
#[derive(Clone, Debug)]
pub(crate) struct Cure {
    steps: Vec<Step>,
    /// The products that Nomad reaches through their socket already.
    cured: Vec<Product>,
    /// What the operator should know first, such as why a product gets no route.
    remarks: Vec<String>,
    /// Where Nomad's Connect tasks reach Consul's gRPC port now, if that may have TLS.
    grpc: Option<String>,
}

#[derive(Clone, Debug)]
struct Step {
    route: RouteSettings,
    /// What to change in Nomad's config, if anything.
    change: Option<Change>,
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
        let sources = self.clone().without_what_nomad_ignores();
        let mut cure =
            Cure { steps: Vec::new(), cured: Vec::new(), remarks: Vec::new(), grpc: None };
        let mut errors = Vec::new();
        let by_variables =
            self.var("CONSUL_HTTP_ADDR").or_else(|| self.var("CONSUL_HTTP_SSL")).is_some();
        for product in [Product::Consul, Product::Vault] {
            let is_used =
                self.is_configured(product) || (product == Product::Consul && by_variables);
            if !is_used {
                continue;
            }
            let socket = absolute(&socket_dir.join(format!("{product}.sock")))?;
            let socket = format!("unix://{}", socket.display());
            if let Err(error) = sources.add_step(&mut cure, product, template, &socket) {
                cure.remarks.push(format!("{product} gets no route, and stays uncured: {error}"));
                errors.push(error);
            }
        }
        if cure.steps.is_empty() && cure.cured.is_empty() {
            cure.remarks.iter().skip(1).for_each(|remark| tracing::error!("{remark}"));
            return Err(errors.into_iter().next().unwrap_or(Error::invalid(
                "the Nomad config has no consul or vault block that uses TLS. Fix: if Nomad's environment sets that \
                 up, give its file (--nomad-env)",
            )));
        }
        for warning in cure.remarks.iter().chain(&self.limits_of_the_cure()) {
            tracing::warn!("{warning}");
        }
        Ok(cure)
    }

    fn add_step(
        &self,
        cure: &mut Cure,
        product: Product,
        template: &RouteSettings,
        socket: &str,
    ) -> Result<(), Error> {
        let sources = self.verifying(product, &template.identity);
        let mut flags = template.identity.clone();
        // A CA that is given for a block that has skipped verification is not meant for the other.
        let skips = |product| self.is_configured(product) && self.skips_verification(product);
        let has_own_ca = sources.resolve(product).is_ok_and(|own| own.ca.is_some());
        if has_own_ca && !skips(product) && [Product::Consul, Product::Vault].into_iter().any(skips)
        {
            (flags.ca, flags.server_name) = (None, None);
        }
        let identity = sources.clone().explicit(product, flags.clone()).resolve(product)?;
        // A flag that names a file would turn a plain address into a TLS one.
        let nomads_own =
            sources.resolve(product).map_or(identity.addresses.clone(), |own| own.addresses);
        if nomads_own.iter().any(|address| address == socket) {
            cure.cured.push(product);
        } else if nomads_own.iter().all(|address| address.starts_with("https://")) {
            self.refuse_to_share(product)?;
            if product == Product::Consul {
                cure.grpc = self.grpc_address(&identity);
            }
            let template = RouteSettings { identity: flags, ..template.clone() };
            cure.steps.push(self.step(product, &template, identity, socket)?);
        } else {
            tracing::warn!("Nomad's {product} address is not https://, so it gets no route");
        }
        Ok(())
    }

    fn skips_verification(&self, product: Product) -> bool {
        let (key, variable, skipping) = skip_setting(product);
        self.agent.flag(key).or_else(|| go_bool(&self.var(variable)?)) == Some(skipping)
    }

    /// The route verifies the server even where Nomad did not, if a CA is named for that.
    fn verifying(&self, product: Product, flags: &ClientSettings) -> Self {
        let (key, variable, _) = skip_setting(product);
        let mut verifying = self.clone();
        verifying.agent.unset(key);
        verifying.variables.remove(variable);
        let has_ca =
            flags.ca.is_some() || verifying.resolve(product).is_ok_and(|it| it.ca.is_some());
        if !self.skips_verification(product) || !has_ca {
            return self.clone();
        }
        tracing::warn!(
            "Nomad does not verify {product}, but its route will. Try the route before you restart Nomad"
        );
        verifying
    }

    /// Nomad relays the calls of Connect-native tasks to the address that it has for Consul.
    fn refuse_to_share(&self, product: Product) -> Result<(), Error> {
        if product != Product::Consul
            || self.agent.flag("consul.share_ssl") != Some(false)
            || self.runs_no_tasks()
        {
            return Ok(());
        }
        Err(Error::invalid(
            "share_ssl is off, but through our socket each Connect-native task in a bridge network would act \
             with the agent's certificate",
        )
        .with_fix("if this node runs no such task, remove share_ssl"))
    }

    pub(super) fn runs_no_tasks(&self) -> bool {
        self.agent.flag("server.enabled") == Some(true)
            && self.agent.flag("client.enabled") != Some(true)
    }

    fn step(
        &self,
        product: Product,
        template: &RouteSettings,
        mut identity: ClientSettings,
        socket: &str,
    ) -> Result<Step, Error> {
        let change = Some(self.change(product, &identity, socket));
        let origins = self.origins(product, &identity, &template.identity);
        let mut of_flags = template.identity.clone();
        let of_flags: Vec<_> = of_flags.paths_mut().map(|file| file.clone()).collect();
        for file in identity.paths_mut() {
            if !of_flags.contains(file) {
                refuse_unplaced(file)?;
            }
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
    /// Consul before 1.14 has TLS on its gRPC port, and the cure takes from Envoy the files for
    /// that. So a port that has TLS gets a route too.
    pub(crate) async fn add_grpc_route(&mut self) {
        let is_consuls = |step: &&mut Step| step.route.name() == Product::Consul.name();
        let (Some(address), Some(consul)) = (&self.grpc, self.steps.iter_mut().find(is_consuls))
        else {
            return;
        };
        let url = format!("tls://{address}");
        let files = consul.route.identity.files().and_then(|files| load_once(&files));
        let (Ok(keys), Ok(target)) = (files, Target::new(&format!("https://{address}"))) else {
            return;
        };
        let probe = Probe { keys: &keys, region: "", timeout: GRPC_PROBE_TIMEOUT };
        if probe.observe(&target).await.chain.is_empty() {
            return;
        }
        let listen = consul
            .route
            .listen
            .as_deref()
            .unwrap_or_default()
            .replace("consul.sock", "consul-grpc.sock");
        if let Some(change) = &mut consul.change {
            change.tunnel_grpc(&listen.replacen("unix:", "unix://", 1));
        }
        let route = RouteSettings {
            name: Some("consul-grpc".into()),
            listen: Some(listen),
            to: vec![url],
            alpn: vec!["h2".into()],
            identity: consul.route.identity.clone(),
            socket_mode: consul.route.socket_mode.clone(),
            socket_owner: consul.route.socket_owner.clone(),
            socket_group: consul.route.socket_group.clone(),
            ..RouteSettings::default()
        };
        let origins =
            "Consul's gRPC port has TLS, and this route carries Envoy's connections to it\n".into();
        self.steps.push(Step { route, change: None, origins });
    }

    pub(crate) fn remark(&mut self, text: &str) {
        self.remarks.push(text.into());
    }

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
        let mut parts: Vec<_> =
            self.remarks.iter().map(|remark| as_comment(remark).trim_end().into()).collect();
        if self.steps.is_empty() {
            parts
                .push("# Nomad points at the proxy already, so there is nothing to change.".into());
        } else {
            parts.push(INTRODUCTION.into());
            parts.extend(self.steps.iter().flat_map(|step| &step.change).map(Change::to_string));
        }
        parts.join("\n\n")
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

/// The setting and the variable that turn verification off, and the value with which they do.
fn skip_setting(product: Product) -> (&'static str, &'static str, bool) {
    match product {
        Product::Consul => ("consul.verify_ssl", "CONSUL_HTTP_SSL_VERIFY", false),
        Product::Vault | Product::Nomad => ("vault.tls_skip_verify", "VAULT_SKIP_VERIFY", true),
    }
}

/// A running Nomad's files have been placed by its own directory and mounts.
fn refuse_unplaced(file: &Path) -> Result<(), Error> {
    if file.is_relative() {
        let why = format!(
            "{file:?} starts at Nomad's working directory, which is known only while Nomad runs"
        );
        return Err(
            Error::invalid(why).with_fix("start Nomad and use sudo, or write that path in full")
        );
    } else if file.starts_with("/proc") {
        let why = format!("{file:?} is in Nomad's own container, or may not be read by this user");
        return Err(Error::invalid(why)
            .with_fix("name the host's copies (--cert, --key and --ca), and use sudo"));
    }
    Ok(())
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
    let new = Replacement::of(&path)?;
    let old = path.metadata().ok();
    new.file().set_permissions(
        old.as_ref().map_or(Permissions::from_mode(0o644), Metadata::permissions),
    )?;
    if let Some(old) = old {
        fchown(new.file(), Some(old.uid()), Some(old.gid()))?;
    }
    new.commit(text.as_bytes())
}

fn absolute(path: &Path) -> Result<PathBuf, Error> {
    std::path::absolute(path)
        .map_err(|error| Error::new(ErrorKind::Io, format!("cannot place {path:?}: {error}")))
}

/// Long enough for a night. The old certificate's own expiry usually comes first.
const FALL_BACK: Duration = Duration::from_secs(12 * 3600);
/// Nomad's default for `consul.timeout`.
const CONSUL_TIMEOUT: Duration = Duration::from_secs(5);
const GRPC_PROBE_TIMEOUT: Duration = Duration::from_secs(2);
const INTRODUCTION: &str = "\
# Change these blocks in Nomad's config, and restart Nomad once. The config then no longer names the
# real servers, so first save the routes with --print-config --output FILE, for use with --config.";
