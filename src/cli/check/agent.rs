//! What can be learnt of a Nomad agent on this host: its own ports, and the age of its process.

use std::net::IpAddr;
use std::path::Path;
use std::time::Duration;

use super::processes::Process;
use crate::check::target::Target;
use crate::config::agent::Agent;
use crate::error::finding::{Fault, Finding, Severity};
use crate::util::time::Timestamp;

/// The agent's TLS ports, each with the files that it should serve.
pub(super) fn own_ports(agent: &Agent) -> Vec<Result<Target, Finding>> {
    let mut ports = Vec::new();
    if agent.flag("tls.http") == Some(true) {
        ports.push(own_port(agent, "http", "https", "4646"));
    }
    if agent.flag("tls.rpc") == Some(true) && agent.flag("server.enabled") == Some(true) {
        ports.push(own_port(agent, "rpc", "nomad", "4647"));
    }
    ports
}

fn own_port(
    agent: &Agent,
    kind: &str,
    scheme: &str,
    default_port: &str,
) -> Result<Target, Finding> {
    let hosts = agent
        .text(&format!("addresses.{kind}"))
        .or_else(|| agent.text("bind_addr"))
        .unwrap_or("0.0.0.0".into());
    let first = hosts.split_whitespace().next().unwrap_or_default();
    let host = match first.trim_matches(['[', ']']).parse() {
        Ok(ip) if IpAddr::is_unspecified(&ip) => "127.0.0.1".into(),
        Ok(IpAddr::V6(ip)) => format!("[{ip}]"),
        _ => first.to_owned(),
    };
    let port = agent.text(&format!("ports.{kind}")).unwrap_or(default_port.into());
    let mut target = Target::new(&format!("{scheme}://{host}:{port}")).map_err(|_| {
        let cause = format!(
            "the agent's {kind} address is a template or is not valid, so that port is not examined"
        );
        Finding::warning(
            Fault::Unconfirmed,
            cause,
            "give its address (--connect), and its certificate (--serves)",
        )
    })?;
    target.role_suffix = Some(".nomad");
    target.cert_file = agent.text("tls.cert_file").map(Into::into);
    target.ca_file = agent.text("tls.ca_file").map(Into::into);
    Ok(target)
}

/// Set when Nomad has started before `file`, which it reads only once, last changed. Blocks.
pub(super) fn older_than(nomad: &Process, file: &Path, grace: Duration) -> Option<Finding> {
    let changed = file.metadata().ok()?.modified().ok()?;
    // The kernel tells a start only to a hundredth of a second.
    changed.duration_since(nomad.started).ok().filter(|gap| *gap > Duration::from_millis(50))?;
    let now = Timestamp::now();
    let cause = format!(
        "Nomad (process {}) started {}, and never reloads this file, which changed at {}. So it likely still uses the old one",
        nomad.id,
        Timestamp::from(nomad.started).relative_to(now),
        Timestamp::from(changed),
    );
    let fix = "restart Nomad now, and cure it for good with `freshtls proxy --nomad-config` (docs/cure-nomad.md)";
    let severity = if changed.elapsed().unwrap_or_default() < grace {
        Severity::Note
    } else {
        Severity::Warning
    };
    Some(Finding::critical(Fault::LikelyStale, cause, fix).with_severity(severity).at(file))
}

pub(crate) fn is_agents_name(name: &str) -> bool {
    name.ends_with(".nomad") && (name.starts_with("server.") || name.starts_with("client."))
}

/// Set if an agent with these `tls_cipher_suites` cannot load a key of this type.
pub(crate) fn key_fault(key_type: &str, suites: Option<&str>) -> Option<Finding> {
    let family = key_type.split(' ').next().unwrap_or_default();
    let suites = suites.filter(|suites| !suites.trim().is_empty());
    let (cause, fix) = if !["RSA", "ECDSA"].contains(&family) {
        ("Nomad loads only RSA and ECDSA keys".into(), "issue the certificate for one of those")
    } else if suites.is_some_and(|suites| !suites.contains(&format!("_{family}_"))) {
        let cause = format!("Nomad's tls_cipher_suites has no suite for an {family} key");
        (cause, "add such a suite, or issue the certificate for the other type of key")
    } else {
        return None;
    };
    let cause = format!("{cause}, so it would stop at its next reload or start");
    Some(Finding::critical(Fault::Unsupported, cause, fix))
}
