//! The part of a check that makes a real request. A finished handshake proves nothing, since
//! under TLS 1.3 the server judges our certificate only afterwards.

use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

use super::builder::Check;
use super::files::expiring;
use super::report::{Report, Role};
use crate::error::call::Error;
use crate::error::finding::{Fault, Finding};
use crate::error::kind::ErrorKind;
use crate::hashicorp::nomad::client::Nomad;
use crate::hashicorp::nomad::connection::{DEFAULT_PORT, TLS_FOLLOWS};
use crate::hashicorp::nomad::names::PORT_ADVICE;
use crate::http::client::Client;
use crate::identity::certificate::Certificate;
use crate::identity::keyloader::Keyloader;
use crate::net::address::Address;
use crate::net::options::Options;
use crate::net::tcp::connect_tcp;
use crate::tls::connector::Connector;
use crate::util::time::{Timestamp, rough_span};

pub(super) enum Target {
    Https(Address),
    Nomad(Address),
}

impl Target {
    pub(super) fn parse(text: &str) -> Result<Self, Error> {
        match text.split_once("://") {
            Some(("nomad", rest)) => {
                Address::host_port(rest.trim_end_matches('/'), DEFAULT_PORT).map(Self::Nomad)
            }
            Some(("https", _)) => Address::url(text).map(Self::Https),
            _ => Err(Error::invalid(
                "the address to connect to must be https://HOST:PORT or nomad://HOST:PORT",
            )),
        }
    }
}

pub(super) async fn examine_server(
    check: &Check,
    target: &Target,
    keys: &Keyloader,
    report: &mut Report,
) -> Result<(), Error> {
    let options = Options::new().timeout(check.timeout).retry_window(Duration::ZERO);
    let region = check.nomad_region.as_deref().unwrap_or("global");
    let (address, name, opening) = match target {
        Target::Https(address) => (address, address.host().to_owned(), &[][..]),
        Target::Nomad(address) => (address, format!("server.{region}.nomad"), &[TLS_FOLLOWS][..]),
    };
    let name = check.server_name.0.clone().unwrap_or(name);
    let outcome = match target {
        Target::Https(_) => {
            let client = Client::builder(keys, format!("https://{address}"))
                .server_name(&name)
                .options(options)
                .build()?;
            let response =
                client.get(if address.prefix.is_empty() { "/" } else { &address.prefix }).await;
            response.map(|response| {
                report.findings.extend(
                    response.headers().get("date").and_then(|date| clock_skew(date.to_str().ok()?)),
                )
            })
        }
        Target::Nomad(_) => {
            Nomad::builder(keys)
                .address(address.to_string())
                .region(region)
                .server_name(&name)
                .options(options)
                .build()?
                .ping()
                .await
        }
    };
    match &outcome {
        Ok(()) => report.answered = true,
        Err(error)
            if error.kind() == ErrorKind::Unreachable
                && !opening.is_empty()
                && answers_plain_rpc(address).await =>
        {
            let cause =
                format!("{address} answers Nomad RPC without TLS, so this is a plaintext port");
            report.findings.push(Finding::critical(
                Fault::Plaintext,
                cause,
                "set `rpc = true` in the server's tls block",
            ));
        }
        // Nomad's RPC port hangs up on a handshake that comes without its opening byte.
        Err(error) if error.finding().map(Finding::fault) == Some(Fault::Unreachable) => {
            report.findings.push(to_finding(error).with_fix(PORT_ADVICE));
        }
        Err(error) => report.findings.push(to_finding(error)),
    }
    if outcome.err().is_none_or(|error| error.kind() == ErrorKind::CertificateRefused)
        && let Ok(Some(server)) =
            timeout(check.timeout, certificate_of(address, opening, &name, keys)).await
    {
        report.findings.extend(expiring("the server's certificate", &server, check.margin));
        report.certificates.push((Role::Server, server));
    }
    Ok(())
}

/// A call's error as a finding.
fn to_finding(error: &Error) -> Finding {
    let server = error.server().unwrap_or("the server");
    let Some(finding) = error.finding() else {
        let fix = "check the address, that the server runs, and any firewall between";
        return Finding::critical(
            Fault::Unreachable,
            format!("{server}: {}", error.message()),
            fix,
        );
    };
    let headline = error.message().strip_suffix(&finding.to_string()).unwrap_or_default();
    let fault = if error.kind() == ErrorKind::CertificateRefused {
        Fault::Refused
    } else {
        finding.fault()
    };
    let told =
        Finding::critical(fault, format!("{server}: {headline}{}", finding.cause()), finding.fix());
    told.at_any(finding.path())
}

async fn open(address: &Address, opening: &[u8]) -> Option<tokio::net::TcpStream> {
    let mut tcp = connect_tcp(address, &Options::new()).await.ok()?;
    tcp.write_all(opening).await.ok().map(|()| tcp)
}

async fn certificate_of(
    address: &Address,
    opening: &[u8],
    name: &str,
    keys: &Keyloader,
) -> Option<Certificate> {
    Connector::new(keys).connect(name, open(address, opening).await?).await.ok()?.peer()
}

/// A Nomad server without TLS hangs up on our handshake without a word, but it answers a ping.
async fn answers_plain_rpc(address: &Address) -> bool {
    const PLAIN_PING: &[u8] = b"\x01\x82\xadServiceMethod\xabStatus.Ping\xa3Seq\x01\x80";
    const MAP_OF_THREE: u8 = 0x83;
    let first_byte = async { open(address, PLAIN_PING).await?.read_u8().await.ok() };
    timeout(Duration::from_secs(1), first_byte).await == Ok(Some(MAP_OF_THREE))
}

fn clock_skew(date: &str) -> Option<Finding> {
    let (theirs, ours) = (Timestamp::from(httpdate::parse_http_date(date).ok()?), Timestamp::now());
    let gap = Some(theirs.unix().abs_diff(ours.unix())).filter(|gap| *gap > MAX_SKEW_SECONDS)?;
    let cause =
        format!("the server's clock says {theirs} and ours {ours}, {} apart", rough_span(gap));
    Some(Finding::warning(
        Fault::ClockSkew,
        cause,
        "synchronise both clocks, or new certificates will be refused",
    ))
}

/// As far as Vault backdates a certificate.
const MAX_SKEW_SECONDS: u64 = 30;
