//! `freshtls check`.

use std::fmt::Write;
use std::process::ExitCode;
use std::time::Duration;

use clap::Args;
use freshtls::check::{Check, Margin, Report, Role};
use freshtls::config::{ClientSettings, Product};
use freshtls::for_commands::positive_duration;
use freshtls::{Certificate, Files, Finding, LoadError, Severity, Timestamp};
use serde_json::{Value, json};

use crate::args::Identity;
use crate::process::{Failure, print_line};

/// For usage and other errors, as Nagios has it.
pub(crate) const UNKNOWN: u8 = 3;

#[derive(Args)]
#[command(after_help = "Exit status: 0 fine, 1 warning, 2 critical, 3 usage or unknown.")]
pub(crate) struct Arguments {
    /// Also make a request to https://HOST:PORT or nomad://HOST:PORT
    #[arg(long, value_name = "URL")]
    connect: Option<String>,
    /// Check the names as Nomad's RPC port in this region would
    #[arg(long)]
    region: Option<String>,
    /// Warn when less than this is left: a part of the lifetime, or a duration such as 6h
    #[arg(long, value_name = "PERCENT|DURATION", value_parser = margin, default_value = "4%")]
    warn_expiry: Margin,
    /// The limit for reaching the server
    #[arg(long, value_name = "DURATION", value_parser = positive_duration, default_value = "10s")]
    timeout: Duration,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    identity: Identity,
}

fn margin(text: &str) -> Result<Margin, String> {
    let Some(percent) = text.strip_suffix('%') else {
        return positive_duration(text).map(Margin::Time);
    };
    let percent = percent.parse::<f64>().ok().filter(|percent| (0.0..=100.0).contains(percent));
    percent
        .map(|percent| Margin::Fraction(percent / 100.0))
        .ok_or_else(|| "it must be from 0% to 100%".into())
}

pub(crate) async fn run(arguments: Arguments) -> Result<ExitCode, Failure> {
    let identities = identities(&arguments)?;
    let host = |url: &str| url.split('/').nth(2).map(str::to_owned);
    // The server is tried with the identity that is set up for it, or else with the first.
    let target = arguments.connect.as_deref().and_then(host);
    let serves = |(_, settings): &(_, Result<ClientSettings, _>)| {
        settings
            .iter()
            .flat_map(|settings| &settings.addresses)
            .any(|address| host(address) == target)
    };
    let caller = identities.iter().position(serves).unwrap_or(0);
    let mut reports = Vec::new();
    for (index, (name, settings)) in identities.into_iter().enumerate() {
        let report = match settings.and_then(|settings| Ok((Files::try_from(&settings)?, settings)))
        {
            Ok((files, settings)) => {
                let mut check =
                    Check::new(files).margin(arguments.warn_expiry).timeout(arguments.timeout);
                let region = settings.region.or_else(|| (name == "nomad").then(|| "global".into()));
                if let Some(region) = region {
                    check = check.nomad_region(region);
                }
                if let Some(name) = settings.server_name {
                    check = check.server_name(name);
                }
                if let Some(address) = arguments.connect.as_ref().filter(|_| index == caller) {
                    check = check.connect(address);
                }
                check.run().await?
            }
            Err(error) => {
                let mut report = Report::default();
                report.findings.push(error.finding().clone());
                report
            }
        };
        reports.push((name, report));
    }
    let (code, verdict) = match reports.iter().filter_map(|(_, report)| report.worst()).max() {
        Some(Severity::Critical) => (2, "critical"),
        Some(Severity::Warning) => (1, "warning"),
        _ => (0, "ok"),
    };
    print_line(if arguments.json {
        as_json(verdict, &reports).to_string()
    } else {
        as_text(verdict, &reports)
    })?;
    Ok(ExitCode::from(code))
}

type Named = (&'static str, Result<ClientSettings, LoadError>);

fn identities(arguments: &Arguments) -> Result<Vec<Named>, Failure> {
    let mut flags = arguments.identity.flags.clone();
    flags.region.clone_from(&arguments.region);
    let settings = arguments.identity.settings()?;
    let has_files = |settings: &ClientSettings| settings.cert.is_some() || settings.ca.is_some();
    let resolve = |product| settings.clone().explicit(product, flags.clone()).resolve(product);
    if arguments.connect.as_ref().is_some_and(|address| address.starts_with("nomad://"))
        && arguments.identity.nomad_config.is_empty()
    {
        return Ok(vec![("nomad", resolve(Product::Nomad))]);
    }
    let from_config = !arguments.identity.nomad_config.is_empty();
    if !from_config && has_files(&flags) {
        return Ok(vec![("default", Ok(flags))]);
    }
    let mut found = Vec::new();
    for product in [Product::Nomad, Product::Consul, Product::Vault] {
        let resolved = resolve(product);
        // The variables' Nomad certificate is for the HTTP API, so the RPC rule does not apply.
        let name =
            if product == Product::Nomad && !from_config { "nomad-http" } else { product.name() };
        if (!from_config || settings.is_configured(product))
            && resolved.as_ref().map_or(true, has_files)
        {
            found.push((name, resolved));
        }
    }
    if found.is_empty() && arguments.connect.is_none() {
        return Err(Failure::usage(
            "no certificate or CA is named. Fix: give --cert, --key and --ca, or a --nomad-config with TLS files",
        ));
    }
    Ok(if found.is_empty() { vec![("default", Ok(flags))] } else { found })
}

fn severity(finding: &Finding) -> String {
    format!("{:?}", finding.severity()).to_lowercase()
}

fn as_json(verdict: &str, reports: &[(&str, Report)]) -> Value {
    let finding = |finding: &Finding| {
        json!({
            "severity": severity(finding), "fault": finding.fault().name(), "path": finding.path().map(|path| path.to_string_lossy()),
            "cause": finding.cause(), "fix": finding.fix(),
        })
    };
    let identities = reports.iter().map(|(name, report)| {
        json!({
            "name": name,
            "certificates": report.certificates.iter().map(|(role, each)| certificate_json(role.name(), each)).collect::<Value>(),
            "findings": report.findings.iter().map(finding).collect::<Value>(),
            "server_answered": report.answered,
        })
    });
    json!({"status": verdict, "identities": identities.collect::<Value>()})
}

fn certificate_json(role: &str, certificate: &Certificate) -> Value {
    let mut fields = certificate.to_json();
    fields["role"] = role.into();
    fields
}

fn as_text(verdict: &str, reports: &[(&str, Report)]) -> String {
    // Nagios and Consul show the first line.
    let findings = reports.iter().flat_map(|(_, report)| &report.findings);
    let worst = findings
        .filter(|finding| finding.severity() > Severity::Note)
        .min_by_key(|finding| std::cmp::Reverse(finding.severity()));
    let mut text =
        format!("{}: {}\n", verdict.to_uppercase(), worst.map_or("no fault found", Finding::cause));
    for (name, report) in reports {
        let _ = writeln!(text, "\nidentity {name}");
        let roots = report.certificates.iter().filter(|(role, _)| *role == Role::Ca).count();
        for (role, each) in report
            .certificates
            .iter()
            .filter(|(role, _)| *role != Role::Ca || roots <= MAX_ROOTS_SHOWN)
        {
            let _ = writeln!(text, "  {:<7} {}", role.name(), each.subject());
            if !each.names().is_empty() {
                let _ = writeln!(text, "          names   {}", each.names().join(", "));
            }
            let _ = writeln!(
                text,
                "          issuer  {}\n          serial  {}, key {}",
                each.issuer(),
                each.serial(),
                each.key_type()
            );
            let _ = writeln!(
                text,
                "          expiry  {} ({})",
                each.not_after(),
                each.not_after().relative_to(Timestamp::now())
            );
        }
        if roots > MAX_ROOTS_SHOWN {
            let _ = writeln!(text, "  ca      {roots} roots (--json lists them)");
        }
        if report.answered {
            text += "\n  The server accepted our handshake and answered a request.\n";
        }
        for finding in &report.findings {
            let path = finding
                .path()
                .map(|path| format!(" in {}", path.to_string_lossy().escape_debug()))
                .unwrap_or_default();
            let _ = writeln!(
                text,
                "\n  {} [{}]{path}",
                severity(finding).to_uppercase(),
                finding.fault().name()
            );
            let _ = writeln!(text, "    cause: {}\n    fix:   {}", finding.cause(), finding.fix());
        }
    }
    text.trim_end().into()
}

const MAX_ROOTS_SHOWN: usize = 10;
