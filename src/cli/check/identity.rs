//! One identity of a survey, and where it comes from.

use std::path::{Path, PathBuf};
use std::time::Duration;

use super::processes::running;
use crate::check::target::Target;
use crate::cli::routes::file::RouteFile;
use crate::cli::routes::settings::RouteSettings;
use crate::config::client_settings::{ClientSettings, Product};
use crate::config::settings::Settings;
use crate::error::call::Error;
use crate::error::finding::{Fault, Finding, Severity};
use crate::http::client::Client;
use crate::identity::keyloader::Keyloader;
use crate::net::address::Address;
use crate::net::options::Options;
use crate::proxy::spec::{RouteSpec, unix_path};
use crate::refresh::read::read_config;

pub(super) struct SurveyedIdentity {
    pub(super) name: String,
    pub(super) product: Option<Product>,
    /// `None` if there are no files to check. The findings then say why.
    pub(super) settings: Option<ClientSettings>,
    /// It is the proxy that holds it, and that reloads it.
    pub(super) route: Option<RouteSettings>,
    pub(super) targets: Vec<Target>,
    pub(super) findings: Vec<Finding>,
}

impl SurveyedIdentity {
    pub(super) fn new(
        name: &str,
        product: Option<Product>,
        settings: Result<ClientSettings, Finding>,
    ) -> Self {
        let findings = Vec::from_iter(settings.as_ref().err().cloned());
        Self {
            name: name.into(),
            product,
            settings: settings.ok(),
            route: None,
            targets: Vec::new(),
            findings,
        }
    }

    /// Whether it is a Nomad agent's own identity, or one that calls the RPC port as an agent does.
    pub(super) fn is_nomad_rpc(&self) -> bool {
        self.name == Product::Nomad.name()
    }

    pub(super) fn of_route(route: RouteSettings, sources: &Settings) -> Self {
        let addresses = if route.is_inbound() { Vec::new() } else { route.to.clone() };
        let settings = match route.identity.vault_pki {
            Some(_) => Err(Finding::skipped(
                "Vault issues this identity, so it has no files to check",
                "see the proxy's /status",
            )),
            None => Ok(ClientSettings { addresses, ..route.identity.clone() }),
        };
        let mut surveyed = Self::new(&format!("route {}", route.name()), None, settings);
        if let Err(error) = RouteSpec::of(&route, &sources.options) {
            let fix =
                format!("correct the route at {}", route.origin.as_deref().unwrap_or("its place"));
            surveyed.findings.push(error.to_mistake(&fix));
        }
        Self { route: Some(route), ..surveyed }
    }

    /// The TLS servers that it is set up for.
    pub(super) fn upstreams(&self) -> Vec<Target> {
        self.parse_upstreams().into_iter().flatten().collect()
    }

    /// Adds those servers, and a finding for each address that is not valid.
    pub(super) fn add_upstreams(&mut self) {
        for upstream in self.parse_upstreams() {
            match upstream {
                Ok(target) => self.add(target),
                Err(error) => {
                    let cause = format!("a server of {} is not examined: {error}", self.name);
                    self.findings.push(Finding::warning(
                        Fault::Unconfirmed,
                        cause,
                        "correct its address",
                    ));
                }
            }
        }
    }

    fn parse_upstreams(&self) -> Vec<Result<Target, Error>> {
        let mut upstreams = Vec::new();
        for address in self.settings.iter().flat_map(|settings| &settings.addresses) {
            if self.product == Some(Product::Nomad) {
                upstreams.push(Target::new(&format!("nomad://{address}")));
            } else if ["http://", "unix:"].iter().any(|plain| address.starts_with(plain)) {
                continue;
            } else if address.contains("://") {
                upstreams.push(Target::new(address));
            } else {
                upstreams.push(Target::new(&format!("https://{address}")));
            }
        }
        upstreams
    }

    /// Adds a server, unless it is there.
    pub(super) fn add(&mut self, target: Target) {
        match self.targets.iter_mut().find(|known| known.address.is_same_port_as(&target.address)) {
            Some(known) => {
                known.cert_file = known.cert_file.take().or(target.cert_file);
                known.ca_file = known.ca_file.take().or(target.ca_file);
                known.role_suffix = known.role_suffix.or(target.role_suffix);
            }
            None => self.targets.push(target),
        }
    }
}

/// The routes in a file. Blocks.
pub(super) fn read_routes(path: &Path) -> Result<Vec<RouteSettings>, Finding> {
    let file = RouteFile::parse(&read_config(path)?.bytes, path);
    Ok(file.map_err(|error| error.to_mistake("correct that line"))?.routes)
}

/// What a start would find wrong between these routes. Each one's own mistake is its identity's.
pub(super) fn clash_among(routes: &[RouteSettings], sources: &Settings) -> Option<Finding> {
    let specs: Vec<_> =
        routes.iter().flat_map(|route| RouteSpec::of(route, &sources.options)).collect();
    let error = RouteSpec::check_together(specs.iter().map(|spec| &**spec)).err()?;
    Some(error.to_mistake("correct that route"))
}

/// The route that listens on `address`, in the file that is `given`, in that of a running proxy,
/// or in the usual one. Blocks.
pub(super) fn route_behind(address: &str, given: Option<&Path>) -> Option<RouteSettings> {
    let address = Address::url(address).ok()?;
    let mut files = Vec::from_iter(given.map(PathBuf::from));
    files.extend(running("freshtls", "proxy").into_iter().flat_map(|proxy| proxy.configs));
    files.push(USUAL_ROUTE_FILE.into());
    let listens = |route: &RouteSettings| {
        let listen = route.listen.as_deref().unwrap_or_default();
        let url =
            unix_path(listen).map_or(format!("http://{listen}"), |path| format!("unix://{path}"));
        Address::url(&url).is_ok_and(|own| own.is_same_port_as(&address))
    };
    files.iter().flat_map(|file| read_routes(file)).flatten().find(listens)
}

pub(super) fn no_route(address: &str) -> Finding {
    let cause = format!(
        "no route file that we can find names {address}, so no certificate behind it is checked"
    );
    let severity = if address.contains("freshtls") { Severity::Warning } else { Severity::Note };
    Finding::critical(
        Fault::Unconfirmed,
        cause,
        "if freshtls serves it, give its route file (--config)",
    )
    .with_severity(severity)
}

/// Set when a request through the proxy, as Nomad makes them, does not reach a server.
pub(super) async fn try_socket(address: &str, timeout: Duration) -> Option<Finding> {
    let attempt = async {
        let options = Options::new().timeout(timeout).retry_window(Duration::ZERO);
        let response = Client::builder(&Keyloader::without_tls(), address)
            .options(options)
            .build()?
            .get("/")
            .await?;
        let is_failure = [502, 504].contains(&response.status().as_u16());
        Ok::<_, Error>(if is_failure {
            Some(response.into_body().bytes(1 << 16).await?)
        } else {
            None
        })
    };
    let cause = match attempt.await {
        Ok(body) => format!("through {address}: {}", String::from_utf8_lossy(&body?).trim()),
        Err(error) => error.to_string(),
    };
    Some(Finding::critical(Fault::Unreachable, cause, "check that the proxy runs, and see its log"))
}

const USUAL_ROUTE_FILE: &str = "/etc/freshtls/routes.toml";
