//! Finds the identities and the servers that `freshtls check` is asked about, and checks each.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use futures_util::future::try_join_all;
use tokio::sync::Semaphore;

use super::agent::{is_agents_name, key_fault, older_than, own_ports};
use super::describe::describe;
use super::discover::{Needs, add_discovered};
use super::flags::Survey;
use super::identity::{
    SurveyedIdentity, clash_among, no_route, read_routes, route_behind, try_socket,
};
use super::processes::{Process, running};
use crate::check::builder::{CONCURRENCY, Check};
use crate::check::report::{Report, Role};
use crate::check::target::{Protocol, Target};
use crate::config::client_settings::{ClientSettings, Product};
use crate::config::settings::Settings;
use crate::error::call::Error;
use crate::error::finding::{Fault, Severity};
use crate::error::printable::printable;
use crate::error::redact::Redacted;
use crate::net::address::Address;
use crate::source::files::paths::Files;
use crate::util::named_bytes::NamedBytes;

impl Survey {
    /// Describes the certificates in `content`, which has been read from `path`. Blocks.
    pub(crate) fn describe(
        &self,
        path: &Path,
        content: Vec<u8>,
        flags: &ClientSettings,
    ) -> (String, Report) {
        let report = describe(&NamedBytes::new(path, content), flags, self.warn_expiry);
        (printable(path.display()), report.unwrap_or_else(Report::from))
    }

    /// Whether it names anything beyond an identity.
    pub(crate) fn names_servers_or_routes(&self) -> bool {
        !self.connect.is_empty()
            || self.config.is_some()
            || self.discover
            || self.probe
            || self.asks_of_a_rotation()
    }

    /// A report for each identity, with its name. `sources` has read the `nomad_config` already.
    /// Reading configs and `/proc` blocks briefly.
    ///
    /// # Errors
    /// When there is nothing to check, or an address is not valid.
    pub(crate) async fn run(
        &self,
        sources: &Settings,
        flags: &ClientSettings,
        nomad_config: &[PathBuf],
    ) -> Result<Vec<(String, Report)>, Error> {
        let flags = ClientSettings { region: self.region.clone(), ..flags.clone() };
        let connect =
            self.connect.iter().map(|url| Target::new(url)).collect::<Result<Vec<_>, _>>()?;
        let nomad = running("nomad", "agent")
            .into_iter()
            .find(|it| nomad_config.iter().any(|config| it.uses(config)));
        let is_probing = self.probe
            || self.discover
            || nomad.is_some()
            || (self.asks_of_a_rotation() && connect.is_empty());
        let mut identities = self.identities(sources, &flags, !nomad_config.is_empty(), &connect);
        self.add_routes(&mut identities, sources, is_probing).await;
        if identities.is_empty() {
            return Err(Error::invalid(NOTHING_NAMED));
        }
        for target in connect {
            let index = caller_of(&target, &identities);
            let target = self.with_files(target, &flags);
            identities[index].add(target);
        }
        for surveyed in &mut identities {
            self.add_configured(surveyed, sources, is_probing, nomad.as_ref());
        }
        if self.discover {
            let needs = Needs { completeness: self.asks_of_a_rotation(), vault: !self.no_vault };
            add_discovered(&mut identities, sources, &flags, self.timeout, needs).await;
        }
        let is_silent = |surveyed: &SurveyedIdentity| {
            surveyed.findings.iter().all(|it| it.severity() == Severity::Note)
        };
        if self.asks_of_a_rotation()
            && identities.iter().all(|it| it.targets.is_empty() && is_silent(it))
        {
            return Err(Error::invalid(
                "there is no server to ask. Fix: give --connect or --discover",
            ));
        }
        let names: Vec<_> = identities.iter().map(|surveyed| printable(&surveyed.name)).collect();
        let turns = Arc::new(Semaphore::new(CONCURRENCY));
        // Files are read on threads, of which a large route file must not take one for each route.
        let loads = Semaphore::new(CONCURRENCY);
        let mut checks = Vec::new();
        for surveyed in identities {
            checks.push(async {
                let _turn = loads.acquire().await;
                self.check(surveyed, sources, &turns).await
            });
        }
        Ok(names.into_iter().zip(try_join_all(checks).await?).collect())
    }

    fn asks_of_a_rotation(&self) -> bool {
        [&self.trusts, &self.accepts, &self.chains_to, &self.refuses]
            .iter()
            .any(|file| file.is_some())
    }

    fn identities(
        &self,
        sources: &Settings,
        flags: &ClientSettings,
        has_config: bool,
        connect: &[Target],
    ) -> Vec<SurveyedIdentity> {
        let has_files =
            |settings: &ClientSettings| settings.cert.is_some() || settings.ca.is_some();
        let surveyed_as = |name, product| {
            let resolved = sources.clone().explicit(product, flags.clone()).resolve(product);
            SurveyedIdentity::new(
                name,
                Some(product),
                resolved.map_err(|error| error.finding().clone()),
            )
        };
        let from_flags = || vec![SurveyedIdentity::new("default", None, Ok(flags.clone()))];
        let is_rpc = |target: &Target| target.protocol == Protocol::NomadRpc;
        if !has_config && !connect.is_empty() && connect.iter().all(is_rpc) && !self.discover {
            return vec![surveyed_as("nomad", Product::Nomad)];
        } else if !has_config && has_files(flags) {
            return from_flags();
        } else if !has_config && self.config.is_some() {
            return Vec::new();
        }
        let mut found = Vec::new();
        for product in [Product::Nomad, Product::Consul, Product::Vault] {
            // The variables' Nomad certificate is for the HTTP API, so the RPC rule does not apply.
            let name = if product == Product::Nomad && !has_config {
                "nomad-http"
            } else {
                product.name()
            };
            let surveyed = surveyed_as(name, product);
            let is_wanted = |settings: &ClientSettings| {
                has_files(settings) || (has_config && product != Product::Nomad)
            };
            if (!has_config || sources.is_configured(product))
                && surveyed.settings.as_ref().is_none_or(is_wanted)
            {
                found.push(surveyed);
            }
        }
        if found.is_empty() && !connect.is_empty() { from_flags() } else { found }
    }

    /// Puts the proxy's routes in the place of the sockets that lead to them, and adds the others.
    async fn add_routes(
        &self,
        identities: &mut Vec<SurveyedIdentity>,
        sources: &Settings,
        is_probing: bool,
    ) {
        for surveyed in
            identities.iter_mut().filter(|surveyed| surveyed.product != Some(Product::Nomad))
        {
            let Some(settings) = surveyed.settings.as_ref().filter(|it| !it.uses_tls()) else {
                continue;
            };
            let address = settings.addresses[0].clone();
            let has_files = settings.names_tls_files();
            if let Some(route) = route_behind(&address, self.config.as_deref()) {
                *surveyed = SurveyedIdentity {
                    name: surveyed.name.clone(),
                    product: surveyed.product,
                    ..SurveyedIdentity::of_route(route, sources)
                };
                if is_probing {
                    surveyed.findings.extend(try_socket(&address, self.timeout).await);
                }
            } else if !has_files {
                surveyed.settings = None;
                surveyed.findings.extend(address.starts_with("unix:").then(|| no_route(&address)));
            }
        }
        identities.retain(|surveyed| surveyed.settings.is_some() || !surveyed.findings.is_empty());
        match self.config.as_deref().map(read_routes).unwrap_or(Ok(Vec::new())) {
            Ok(routes) => {
                let clash = clash_among(&routes, sources);
                identities.extend(
                    clash.map(|finding| SurveyedIdentity::new("routes", None, Err(finding))),
                );
                for route in routes {
                    if !identities
                        .iter()
                        .flat_map(|surveyed| &surveyed.route)
                        .any(|known| known.is_same_as(&route))
                    {
                        identities.push(SurveyedIdentity::of_route(route, sources));
                    }
                }
            }
            Err(finding) => identities.push(SurveyedIdentity::new("routes", None, Err(finding))),
        }
    }

    fn with_files(&self, target: Target, flags: &ClientSettings) -> Target {
        let own_ca = flags.ca.clone().filter(|ca| self.serves.is_some() && !ca.is_dir());
        Target {
            cert_file: self.serves.clone(),
            ca_file: self.serves_ca.clone().or(own_ca),
            ..target
        }
    }

    fn add_configured(
        &self,
        surveyed: &mut SurveyedIdentity,
        sources: &Settings,
        is_probing: bool,
        nomad: Option<&Process>,
    ) {
        let is_agents_own = surveyed.is_nomad_rpc();
        for port in own_ports(&sources.agent).into_iter().filter(|_| is_agents_own) {
            match port {
                Ok(port)
                    if is_probing
                        || surveyed
                            .targets
                            .iter()
                            .any(|it| it.address.is_same_port_as(&port.address)) =>
                {
                    surveyed.add(port)
                }
                Err(finding) if is_probing => surveyed.findings.push(finding),
                Ok(_) | Err(_) => {}
            }
        }
        if is_probing {
            surveyed.add_upstreams();
        }
        if let (Some(nomad), Some(settings), None, false) =
            (nomad, &surveyed.settings, &surveyed.route, is_agents_own)
        {
            let mut files =
                settings.cert.iter().chain(&settings.ca).filter(|_| settings.uses_tls());
            surveyed.findings.extend(files.find_map(|file| older_than(nomad, file, self.grace)));
        }
    }

    async fn check(
        &self,
        surveyed: SurveyedIdentity,
        sources: &Settings,
        turns: &Arc<Semaphore>,
    ) -> Result<Report, Error> {
        let is_agents_own = surveyed.is_nomad_rpc();
        let mut report = match surveyed
            .settings
            .as_ref()
            .map(|settings| (Files::try_from(settings), settings))
        {
            Some((Ok(files), settings)) => {
                let region = settings
                    .region
                    .clone()
                    .or_else(|| surveyed.is_nomad_rpc().then(|| "global".into()));
                let pair = |cert: &Option<PathBuf>, key: &Option<PathBuf>| {
                    cert.clone().map(|cert| (cert.clone(), key.clone().unwrap_or(cert)))
                };
                let check = Check {
                    nomad_region: region,
                    finds_open_servers: self.asks_of_a_rotation()
                        || self.discover
                        || self.connect.len() > 1,
                    targets: surveyed.targets,
                    new_ca: self.trusts.clone(),
                    bundle: self.chains_to.clone(),
                    candidate: pair(&self.accepts, &self.accepts_key),
                    retired: pair(&self.refuses, &self.refuses_key),
                    server_name: Redacted(settings.server_name.clone()),
                    turns: turns.clone(),
                    ..Check::new(files)
                };
                check.margin(self.warn_expiry).timeout(self.timeout).grace(self.grace).run().await?
            }
            Some((Err(error), _)) => error.finding().clone().into(),
            None => Report::default(),
        };
        if let Some((Role::Leaf, leaf)) = report.certificates.first()
            && surveyed.route.is_none()
            && leaf.dns_names().iter().any(|name| is_agents_name(name))
        {
            let suites = sources.agent.text("tls.tls_cipher_suites").filter(|_| is_agents_own);
            report.findings.extend(key_fault(leaf.key_type(), suites.as_deref()));
        }
        // An inbound route's certificate is a server's, and needs no clientAuth.
        if surveyed.route.is_some_and(|route| route.is_inbound()) {
            report
                .findings
                .retain(|finding| !matches!(finding.fault(), Fault::WrongUsage | Fault::NomadName));
        }
        report.findings.splice(..0, surveyed.findings);
        report.sort();
        Ok(report)
    }
}

/// The identity that is set up for this server, or else for its port, or else for its product.
fn caller_of(target: &Target, identities: &[SurveyedIdentity]) -> usize {
    let set_up_for = |is_it: &dyn Fn(&Address) -> bool| {
        identities.iter().position(|surveyed| {
            surveyed.upstreams().iter().any(|upstream| is_it(&upstream.address))
        })
    };
    let product = match (target.protocol, target.address.port()) {
        (Protocol::NomadRpc, _) => Product::Nomad,
        (Protocol::ConsulRpc, _) | (_, Some(8300 | 8500..=8503)) => Product::Consul,
        (_, Some(8200)) => Product::Vault,
        _ => Product::Nomad,
    };
    set_up_for(&|address| address.is_same_port_as(&target.address))
        .or_else(|| set_up_for(&|address| address.port() == target.address.port()))
        .or_else(|| {
            identities.iter().position(|surveyed| {
                surveyed.product == Some(product) && surveyed.settings.is_some()
            })
        })
        .or_else(|| identities.iter().position(|surveyed| surveyed.settings.is_some()))
        .unwrap_or(0)
}

const NOTHING_NAMED: &str = "no certificate or CA is named. Fix: give a FILE, or --cert, --key and --ca, or a --nomad-config with TLS files";
