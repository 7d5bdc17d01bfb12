//! One identity of a survey, and where it comes from.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use crate::check::target::Target;
use crate::cli::host::process::Process;
use crate::cli::routes::settings::RouteSettings;
use crate::config::client_settings::{ClientSettings, Product};
use crate::config::settings::Settings;
use crate::error::call::Error;
use crate::error::finding::{Fault, Finding, Severity};
use crate::proxy::spec::RouteSpec;
use crate::util::time::Timestamp;

pub(super) struct SurveyedIdentity {
    pub(super) name: String,
    /// The server that it is for.
    pub(super) product: Option<Product>,
    pub(super) kind: Kind,
    pub(super) holder: Holder,
    /// `None` if there are no files to check. The findings then say why.
    pub(super) settings: Option<ClientSettings>,
    /// It is the proxy that holds it, and that reloads it.
    pub(super) route: Option<RouteSettings>,
    /// The ports that should serve it.
    pub(super) own_ports: Vec<Result<Target, Finding>>,
    pub(super) targets: Vec<Target>,
    pub(super) findings: Vec<Finding>,
}

#[derive(Clone, PartialEq)]
pub(super) enum Kind {
    Client,
    /// What the official command would use. Its address is examined if a variable names one.
    Shell {
        has_address: bool,
    },
    /// A Nomad agent's own, or one that calls the RPC port as an agent does.
    Agent {
        suites: Option<String>,
    },
    /// What a listener of Consul or Vault serves. It need not be fit to call that listener.
    Listener,
}

/// The process that has loaded an identity.
#[derive(Clone)]
pub(super) enum Holder {
    None,
    /// Nomad answers on its port, but we cannot see its process.
    Unseen,
    Seen {
        program: &'static str,
        process: Arc<Process>,
        edited_config: Option<PathBuf>,
    },
}

impl Holder {
    pub(super) fn process(&self) -> Option<&Process> {
        match self {
            Self::Seen { process, .. } => Some(process),
            Self::None | Self::Unseen => None,
        }
    }

    /// Whether it runs, and reaches the same addresses as we do.
    pub(super) fn is_within_reach(&self) -> bool {
        match self {
            Self::Seen { process, .. } => process.shares_our_network(),
            Self::Unseen => true,
            Self::None => false,
        }
    }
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
            kind: Kind::Client,
            holder: Holder::None,
            settings: settings.ok(),
            route: None,
            own_ports: Vec::new(),
            targets: Vec::new(),
            findings,
        }
    }

    pub(super) fn resolved(
        name: &str,
        product: Product,
        sources: &Settings,
        flags: &ClientSettings,
    ) -> Self {
        let resolved = sources.clone().explicit(product, flags.clone()).resolve(product);
        Self::new(name, Some(product), resolved.map_err(|error| error.finding().clone()))
    }

    pub(super) fn is_nomad_rpc(&self) -> bool {
        matches!(self.kind, Kind::Agent { .. })
    }

    /// Set if the process that calls with these files, and reads them only once, may have older ones.
    pub(super) fn doubt_about_loaded_files(&self, grace: Duration) -> Option<Finding> {
        let is_direct = self.kind == Kind::Client && self.route.is_none();
        let settings = self.settings.as_ref().filter(|it| is_direct && it.uses_tls())?;
        let mut files = settings.cert.iter().chain(&settings.key).chain(&settings.ca);
        let (program, process) = match &self.holder {
            Holder::None => return None,
            Holder::Unseen => {
                return Some(unseen("which certificate it has loaded").at(files.next()?));
            }
            Holder::Seen { program, process, .. } => (program, process),
        };
        let (file, changed) =
            files.find_map(|file| Some((file, process.change_since_start(file)?)))?;
        let cause = format!(
            "{program} (process {}) started {}, and never reloads this file, which changed at {}. So it likely still uses the old one",
            process.id,
            Timestamp::from(process.started).relative_to(Timestamp::now()),
            Timestamp::from(changed),
        );
        let fix = format!(
            "restart {program} now, and cure it for good with `freshtls proxy` (docs/cure-nomad.md)"
        );
        let is_in_grace = changed.elapsed().unwrap_or_default() < grace;
        let severity = if is_in_grace { Severity::Note } else { Severity::Warning };
        Some(Finding::critical(Fault::LikelyStale, cause, fix).with_severity(severity).at(file))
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
            if self.is_nomad_rpc() {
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
                known.is_mutual |= target.is_mutual;
                known.role_suffix = known.role_suffix.or(target.role_suffix);
            }
            None => self.targets.push(target),
        }
    }
}

pub(super) fn unseen(what: &str) -> Finding {
    let cause = format!(
        "Nomad answers on its port, but its process cannot be seen from here, so {what} is not known"
    );
    Finding::warning(
        Fault::Unconfirmed,
        cause,
        "run `freshtls check` on the host itself, with sudo",
    )
}
