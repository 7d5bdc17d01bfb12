//! Follows an agent's socket to the proxy's route, and looks for proof that the agent uses it.

use std::path::{Path, PathBuf};
use std::time::Duration;

use super::identity::{Holder, Kind, SurveyedIdentity, unseen};
use super::services::{Service, get};
use crate::cli::routes::file::RouteFile;
use crate::cli::routes::settings::RouteSettings;
use crate::config::settings::Settings;
use crate::error::finding::{Fault, Finding, Severity};
use crate::net::address::Address;
use crate::proxy::spec::{RouteSpec, unix_path};
use crate::refresh::read::read_config;

pub(super) struct Routes<'a> {
    /// The file of `--config`.
    pub(super) given: Option<&'a Path>,
    pub(super) proxies: &'a [Service],
    pub(super) sources: &'a Settings,
    pub(super) timeout: Duration,
}

impl Routes<'_> {
    /// Puts a route in the place of the plain address that leads to it.
    pub(super) async fn follow(&self, surveyed: &mut SurveyedIdentity, is_probing: bool) {
        let settings = surveyed.settings.as_ref().filter(|_| !surveyed.is_nomad_rpc());
        let Some(settings) = settings.filter(|it| !it.uses_tls()) else { return };
        let address = settings.addresses[0].clone();
        let has_files = settings.names_tls_files();
        if let Some(route) = self.behind(&address) {
            let of_route = SurveyedIdentity::of_route(route, self.sources);
            surveyed.findings.extend(of_route.findings);
            (surveyed.settings, surveyed.route) = (of_route.settings, of_route.route);
        } else if !has_files {
            surveyed.settings = None;
            surveyed.findings.extend(address.starts_with("unix:").then(|| no_route(&address)));
        }
        let is_shells = surveyed.kind == Kind::Shell { has_address: true };
        if is_probing && (surveyed.route.is_some() || is_shells) {
            surveyed.findings.extend(self.try_plain(&address, surveyed.route.is_some()).await);
        }
        if surveyed.route.is_some() {
            surveyed.findings.extend(self.doubt_about_use(&surveyed.holder, &address).await);
        }
    }

    /// Adds the routes of `file` that no socket has led to.
    pub(super) fn add_others(&self, file: &Path, holder: &Holder, all: &mut Vec<SurveyedIdentity>) {
        let routes = match read_routes(file) {
            Ok(routes) => routes,
            Err(finding) => return all.push(SurveyedIdentity::new("routes", None, Err(finding))),
        };
        let clash = clash_among(&routes, self.sources);
        all.extend(clash.map(|finding| SurveyedIdentity::new("routes", None, Err(finding))));
        for route in routes {
            if !all.iter().flat_map(|it| &it.route).any(|known| known.is_same_as(&route)) {
                let holder = holder.clone();
                all.push(SurveyedIdentity {
                    holder,
                    ..SurveyedIdentity::of_route(route, self.sources)
                });
            }
        }
    }

    /// The route that listens on `address`, in the file that is given, in that of a running proxy,
    /// or in the usual one.
    fn behind(&self, address: &str) -> Option<RouteSettings> {
        let mut files = Vec::from_iter(self.given.map(PathBuf::from));
        files.extend(self.proxies.iter().filter_map(|proxy| proxy.config.clone()));
        files.push(USUAL_ROUTE_FILE.into());
        let listens =
            |route: &RouteSettings| is_at(route.listen.as_deref().unwrap_or_default(), address);
        files.iter().flat_map(|file| read_routes(file)).flatten().find(listens)
    }

    /// An agent has read its addresses at its start. If its config has changed since, only its
    /// requests show that it has this one.
    async fn doubt_about_use(&self, holder: &Holder, address: &str) -> Option<Finding> {
        let (program, process, config) = match holder {
            Holder::None | Holder::Seen { edited_config: None, .. } => return None,
            Holder::Unseen => return Some(unseen("whether it uses the proxy")),
            Holder::Seen { program, process, edited_config: Some(config) } => {
                (program, process, config)
            }
        };
        let mut evidence = "no proxy tells who calls it, as one with a metrics address would";
        for proxy in self.proxies {
            let Some(Ok(status)) = proxy.status(self.timeout).await else { continue };
            for route in status["routes"].as_array().into_iter().flatten() {
                if !is_at(route["listen"].as_str().unwrap_or_default(), address) {
                    continue;
                } else if route["callers"]
                    .as_array()
                    .is_some_and(|it| it.contains(&process.id.into()))
                {
                    return None;
                }
                evidence = "the proxy has had no request from it";
            }
        }
        let cause = format!(
            "{program} (process {}) started before its config was changed, and {evidence}. So it may not use {address} yet",
            process.id
        );
        let fix = format!("restart {program}, since a reload does not change that address");
        Some(Finding::warning(Fault::Unconfirmed, cause, fix).at(config))
    }

    /// Set when a request with no TLS does not reach a server.
    async fn try_plain(&self, address: &str, is_route: bool) -> Option<Finding> {
        let (cause, fix) = match get(address, "/", self.timeout).await {
            Ok((502 | 504, body)) => (format!("through {address}: {}", body.trim()), None),
            Ok((400, body)) if body.contains("HTTP request to an HTTPS server") => {
                (format!("{address} speaks only TLS"), Some("write the address with https://"))
            }
            Ok(_) => return None,
            Err(error) => (error.to_string(), None),
        };
        let usual = if is_route {
            "check that the proxy runs, and see its log"
        } else {
            "check the address, and that the server runs"
        };
        Some(Finding::critical(Fault::Unreachable, cause, fix.unwrap_or(usual)))
    }
}

/// Whether a route that listens on `listen` is at `address`.
fn is_at(listen: &str, address: &str) -> bool {
    let url = unix_path(listen).map_or(format!("http://{listen}"), |path| format!("unix://{path}"));
    match (Address::url(&url), Address::url(address)) {
        (Ok(own), Ok(address)) => own.is_same_port_as(&address),
        (Err(_), _) | (_, Err(_)) => false,
    }
}

/// The routes in a file. Blocks.
fn read_routes(path: &Path) -> Result<Vec<RouteSettings>, Finding> {
    let file = RouteFile::parse(&read_config(path)?.bytes, path);
    Ok(file.map_err(|error| error.to_mistake("correct that line"))?.routes)
}

/// What a start would find wrong between these routes. Each one's own mistake is its identity's.
fn clash_among(routes: &[RouteSettings], sources: &Settings) -> Option<Finding> {
    let specs: Vec<_> =
        routes.iter().flat_map(|route| RouteSpec::of(route, &sources.options)).collect();
    let error = RouteSpec::check_together(specs.iter().map(|spec| &**spec)).err()?;
    Some(error.to_mistake("correct that route"))
}

fn no_route(address: &str) -> Finding {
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

const USUAL_ROUTE_FILE: &str = "/etc/freshtls/routes.toml";
