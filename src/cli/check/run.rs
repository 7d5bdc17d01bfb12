//! Finds the identities and the servers that `freshtls check` is asked about, and checks each.

use std::path::PathBuf;
use std::sync::Arc;

use futures_util::future::try_join_all;
use tokio::sync::Semaphore;

use super::agent::{agent_identities, is_listening, of_running};
use super::cause::expired_ca;
use super::discover::{Discovery, excuse_auto_encrypt};
use super::flags::CheckFlags;
use super::identity::{Holder, Kind, SurveyedIdentity};
use super::output::Outcome;
use super::routes::Routes;
use super::servers::{keep_what_is_served, server_identities};
use super::services::Service;
use super::shell::{dead_token, shell_identities};
use crate::check::builder::{CONCURRENCY, Check};
use crate::check::report::{Report, Role};
use crate::check::target::{Protocol, Target};
use crate::cli::host::nomad::{NomadAgent, is_agents_name, key_fault};
use crate::cli::host::process::is_among;
use crate::cli::host::servers::Server;
use crate::config::client_settings::{ClientSettings, Product};
use crate::config::settings::Settings;
use crate::error::call::Error;
use crate::error::finding::{Fault, Finding, Severity};
use crate::error::printable::printable;
use crate::error::redact::Redacted;
use crate::net::address::Address;
use crate::source::files::paths::Files;
use crate::util::time::Timestamp;

/// What there is to check.
struct Subjects {
    identities: Vec<SurveyedIdentity>,
    /// What `--discover` starts from.
    sources: Settings,
    /// The processes and variables that were found, unless the arguments have named everything.
    found: Vec<String>,
    /// A config was named whose agent does not run.
    is_nomad_down: bool,
    /// The proxies and `renew` belong to it too.
    is_whole_host: bool,
}

impl CheckFlags {
    /// Whether it names anything beyond an identity.
    pub(super) fn names_servers_or_routes(&self) -> bool {
        !self.connect.is_empty() || self.config.is_some() || self.asks_for_more()
    }

    /// Reading configs and `/proc` blocks briefly.
    ///
    /// # Errors
    /// When there is nothing to check, or an address or a config is not valid.
    pub(super) async fn run(
        &self,
        shell: &Settings,
        flags: ClientSettings,
        nomad_configs: &[PathBuf],
        server_configs: &[PathBuf],
    ) -> Result<Outcome, Error> {
        let flags = ClientSettings { region: self.region.clone(), ..flags };
        let connect =
            self.connect.iter().map(|url| Target::new(url)).collect::<Result<Vec<_>, _>>()?;
        let mut subjects =
            self.subjects(shell, &flags, &connect, nomad_configs, server_configs).await?;
        self.add_routes_and_services(&mut subjects, connect.is_empty()).await;
        let Subjects { mut identities, sources, found, is_nomad_down, .. } = subjects;
        if identities.is_empty() && found.is_empty() {
            return Err(Error::invalid(NOTHING_NAMED));
        }
        for target in connect {
            let index = caller_of(&target, &identities);
            let Some(caller) = identities.get_mut(index) else { break };
            // Whoever shows a certificate takes the server to demand one.
            let is_mutual = caller.settings.as_ref().is_some_and(|it| it.cert.is_some());
            caller.add(Target { is_mutual, ..self.with_files(target, &flags) });
        }
        for surveyed in &mut identities {
            self.add_configured(surveyed, shell).await;
        }
        let mut outcome = Outcome::default();
        if self.discover {
            let discovery = Discovery { survey: self, sources: &sources, flags: &flags };
            outcome.nodes = Some(discovery.add_to(&mut identities).await);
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
        outcome.reports = self.check_all(identities).await?;
        for (_, report) in &mut outcome.reports {
            if let Some(cause) = expired_ca(report, Timestamp::now()) {
                report.findings.insert(0, cause.clone());
                outcome.causes.push(cause);
            }
        }
        if is_nomad_down {
            outcome.scope = Some("Nomad is not running here".into());
        } else if !found.is_empty() {
            outcome.scope = Some(format!("Examined: {}", found.join(", ")));
        }
        Ok(outcome)
    }

    pub(super) fn asks_of_a_rotation(&self) -> bool {
        [&self.trusts, &self.accepts, &self.chains_to, &self.refuses]
            .iter()
            .any(|file| file.is_some())
    }

    fn asks_for_more(&self) -> bool {
        self.discover || self.probe || self.asks_of_a_rotation()
    }

    async fn subjects(
        &self,
        shell: &Settings,
        flags: &ClientSettings,
        connect: &[Target],
        nomad_configs: &[PathBuf],
        server_configs: &[PathBuf],
    ) -> Result<Subjects, Error> {
        let mut subjects = Subjects {
            identities: Vec::new(),
            sources: shell.clone(),
            found: Vec::new(),
            is_nomad_down: false,
            is_whole_host: false,
        };
        if !server_configs.is_empty() {
            subjects.add_servers(|server| {
                server_configs.iter().any(|it| is_among(it, &server.configs))
            });
        }
        let is_rpc = |target: &Target| target.protocol == Protocol::NomadRpc;
        let from_flags = || SurveyedIdentity::new("default", None, Ok(flags.clone()));
        if let Some(running) = NomadAgent::reading(nomad_configs) {
            subjects.add_nomad(running, shell, flags);
        } else if !nomad_configs.is_empty() {
            for config in nomad_configs {
                subjects.sources = subjects.sources.nomad_config(config)?;
            }
            subjects.is_nomad_down = !is_listening(&subjects.sources.agent, self.timeout).await;
            let holder = if subjects.is_nomad_down { Holder::None } else { Holder::Unseen };
            subjects.identities.extend(agent_identities(&subjects.sources, flags, &holder));
        } else if !connect.is_empty() && connect.iter().all(is_rpc) && !self.discover {
            let surveyed = SurveyedIdentity::resolved("nomad", Product::Nomad, shell, flags);
            subjects
                .identities
                .push(SurveyedIdentity { kind: Kind::Agent { suites: None }, ..surveyed });
        } else if flags.cert.is_some() || flags.ca.is_some() {
            subjects.identities.push(from_flags());
        } else if !connect.is_empty() && self.config.is_none() {
            let mut callers = shell_identities(shell, flags);
            callers.retain(|it| it.settings.as_ref().is_none_or(ClientSettings::names_tls_files));
            for caller in &mut callers {
                caller.kind = Kind::Shell { has_address: false };
            }
            subjects.identities.extend(if callers.is_empty() {
                vec![from_flags()]
            } else {
                callers
            });
        } else if self.config.is_none() && server_configs.is_empty() {
            subjects.add_host(shell, flags, self.asks_for_more());
        }
        Ok(subjects)
    }

    async fn add_routes_and_services(&self, subjects: &mut Subjects, asks_all: bool) {
        let Subjects { identities, sources, found, is_whole_host, .. } = subjects;
        let proxies = Service::all("proxy");
        let given = self.config.as_deref();
        let routes = Routes { given, proxies: &proxies, sources, timeout: self.timeout };
        for surveyed in identities.iter_mut() {
            let is_probing = self.is_probing(surveyed, asks_all);
            routes.follow(surveyed, is_probing).await;
        }
        identities.retain(|surveyed| surveyed.settings.is_some() || !surveyed.findings.is_empty());
        if let Some(file) = given {
            routes.add_others(file, &Holder::None, identities);
        }
        if !*is_whole_host {
            return;
        }
        for service in proxies.iter().chain(&Service::all("renew")) {
            found.push(format!("{} (process {})", service.command, service.process.id));
            if let Some(file) = service.config.as_ref().filter(|_| service.command == "proxy") {
                let process = service.process.clone();
                let holder = Holder::Seen { program: "the proxy", process, edited_config: None };
                routes.add_others(file, &holder, identities);
            }
            let surveyed = service.surveyed(self.timeout).await;
            identities.extend(
                Some(surveyed).filter(|it| it.settings.is_some() || !it.findings.is_empty()),
            );
        }
    }

    /// `asks_all` unless the servers to ask are named.
    fn is_probing(&self, surveyed: &SurveyedIdentity, asks_all: bool) -> bool {
        self.probe
            || self.discover
            || (self.asks_of_a_rotation() && asks_all)
            || surveyed.holder.is_within_reach()
            || surveyed.kind == Kind::Shell { has_address: true }
    }

    fn with_files(&self, target: Target, flags: &ClientSettings) -> Target {
        let own_ca = flags.ca.clone().filter(|ca| self.serves.is_some() && !ca.is_dir());
        Target {
            cert_file: self.serves.clone(),
            ca_file: self.serves_ca.clone().or(own_ca),
            ..target
        }
    }

    async fn add_configured(&self, surveyed: &mut SurveyedIdentity, shell: &Settings) {
        let is_probing = self.is_probing(surveyed, self.connect.is_empty());
        for port in std::mem::take(&mut surveyed.own_ports) {
            let is_named = |port: &Target| {
                surveyed.targets.iter().any(|it| it.address.is_same_port_as(&port.address))
            };
            match port {
                Ok(port) if is_probing || is_named(&port) => surveyed.add(port),
                Err(finding) if is_probing => surveyed.findings.push(finding),
                Ok(port) if surveyed.holder.process().is_some() => {
                    let cause = format!(
                        "{port} is in the network of a container, so what it serves is not known"
                    );
                    let fix = "run `freshtls check` in that container";
                    surveyed.findings.push(Finding::warning(Fault::Unconfirmed, cause, fix));
                }
                Ok(_) | Err(_) => {}
            }
        }
        if is_probing {
            surveyed.add_upstreams();
        }
        surveyed.findings.extend(surveyed.doubt_about_loaded_files(self.grace));
        if surveyed.product == Some(Product::Vault)
            && surveyed.kind == (Kind::Shell { has_address: true })
        {
            surveyed.findings.extend(dead_token(shell, self.timeout).await);
        }
    }

    async fn check_all(
        &self,
        identities: Vec<SurveyedIdentity>,
    ) -> Result<Vec<(String, Report)>, Error> {
        let mut names: Vec<String> = Vec::new();
        for (index, surveyed) in identities.iter().enumerate() {
            // Names are labels of the metrics, so each must be unique.
            let count = identities[..index].iter().filter(|it| it.name == surveyed.name).count();
            let suffix = if count == 0 { String::new() } else { format!("-{}", count + 1) };
            names.push(printable(&surveyed.name) + &suffix);
        }
        let turns = Arc::new(Semaphore::new(CONCURRENCY));
        // Files are read on threads, of which a large route file must not take one for each route.
        let loads = Semaphore::new(CONCURRENCY);
        let mut checks = Vec::new();
        for surveyed in identities {
            checks.push(async {
                let _turn = loads.acquire().await;
                self.check(surveyed, &turns).await
            });
        }
        Ok(names.into_iter().zip(try_join_all(checks).await?).collect())
    }

    async fn check(
        &self,
        surveyed: SurveyedIdentity,
        turns: &Arc<Semaphore>,
    ) -> Result<Report, Error> {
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
                    finds_open_servers: self.asks_of_a_rotation() || self.discover,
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
            match &surveyed.kind {
                Kind::Agent { suites } => {
                    report.findings.extend(key_fault(leaf.key_kind(), suites.as_deref()))
                }
                Kind::Client => report.findings.extend(key_fault(leaf.key_kind(), None)),
                Kind::Shell { .. } | Kind::Listener => {}
            }
        }
        match surveyed.kind {
            // A question about a rotation has no answer from a server that we do not verify.
            Kind::Listener if !self.asks_of_a_rotation() => keep_what_is_served(&mut report),
            // The HTTP API takes any name.
            Kind::Shell { .. } => report.findings.retain(|it| it.fault() != Fault::NomadName),
            Kind::Listener | Kind::Client | Kind::Agent { .. } => {}
        }
        if self.discover {
            excuse_auto_encrypt(&mut report);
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

impl Subjects {
    /// With a question that goes beyond this host, the variables say whom to ask, if they are set.
    fn add_host(&mut self, shell: &Settings, flags: &ClientSettings, asks_for_more: bool) {
        let of_shell = shell_identities(shell, flags);
        if of_shell.is_empty() || !asks_for_more {
            for running in NomadAgent::all() {
                self.found.push(format!("Nomad (process {})", running.process.id));
                self.add_nomad(running, shell, flags);
            }
            self.add_servers(|_| true);
        }
        self.is_whole_host = of_shell.is_empty() || !self.found.is_empty();
        for surveyed in &of_shell {
            let prefix = surveyed.product.map_or("", Product::name).to_uppercase();
            self.found.push(format!("this shell's {prefix}_*"));
        }
        self.identities.extend(of_shell);
    }

    fn add_nomad(&mut self, running: NomadAgent, shell: &Settings, flags: &ClientSettings) {
        let (identities, sources) = of_running(running, shell, flags);
        self.identities.extend(identities);
        if let Some(sources) = sources {
            self.sources = sources;
        }
    }

    fn add_servers(&mut self, is_wanted: impl Fn(&Server) -> bool) {
        for server in Server::all().into_iter().filter(is_wanted) {
            let program = if server.product == Product::Consul { "Consul" } else { "Vault" };
            self.found.push(format!("{program} (process {})", server.process.id));
            self.identities.extend(server_identities(server));
        }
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

const NOTHING_NAMED: &str = "no certificate or CA is named, and no agent is seen on this host. Fix: \
    give a FILE or a HOST:PORT, or --cert, --key and --ca, or a --nomad-config with TLS files";
