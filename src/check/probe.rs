//! One connection to a port, and all that it shows. A finished handshake proves nothing, since
//! under TLS 1.3 the server judges our certificate only afterwards.

use std::io;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use hyper::Request;
use hyper::client::conn::{http1, http2};
use hyper::header::{DATE, HOST};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::target::{Protocol, Target};
use crate::error::call::Error;
use crate::error::finding::{Fault, Finding};
use crate::error::kind::ErrorKind;
use crate::hashicorp::nomad::names::RpcRules;
use crate::identity::certificate::Certificate;
use crate::identity::generation::Generation;
use crate::identity::keyloader::Keyloader;
use crate::net::options::Options;
use crate::net::tcp::connect_tcp;
use crate::tls::connector::Connector;
use crate::tls::stream::{ClientStream, Observer};
use crate::tls::verify::ClientSide;
use crate::util::time::Timestamp;

pub(crate) struct Probe<'a> {
    pub(crate) keys: &'a Keyloader,
    /// Nomad's, for the name of its RPC port.
    pub(crate) region: &'a str,
    /// For each connection.
    pub(crate) timeout: Duration,
}

pub(crate) struct Observation {
    /// With the protocol and the name that it turned out to have.
    pub(crate) target: Target,
    /// What the server presented, whether or not it passed.
    pub(crate) chain: Vec<Certificate>,
    pub(crate) is_verified: bool,
    /// The subjects of the CAs that it accepts. `None` if it asked for no certificate.
    pub(crate) hints: Option<Vec<Vec<u8>>>,
    /// `Ok` if it has accepted us.
    pub(crate) outcome: Result<Reply, Error>,
}

#[derive(Default)]
pub(crate) struct Reply {
    pub(super) is_answer: bool,
    pub(super) date: Option<Timestamp>,
}

impl Probe<'_> {
    pub(crate) async fn observe(&self, target: &Target) -> Observation {
        let mut seen = self.attempt(target.clone()).await;
        // These ports hang up on a handshake that comes without their opening byte.
        for protocol in [Protocol::ConsulRpc, Protocol::NomadRpc] {
            if target.protocol == Protocol::Tls
                && seen.chain.is_empty()
                && seen.fault() == Some(Fault::Unreachable)
            {
                let other = self.attempt(Target { protocol, ..target.clone() }).await;
                if !other.chain.is_empty() {
                    seen = other;
                }
            }
        }
        if target.server_name.is_none()
            && seen.fault() == Some(Fault::NameMismatch)
            && let Some(name) = seen.role_name()
        {
            seen = self.attempt(Target { server_name: Some(name), ..seen.target }).await;
        }
        seen
    }

    async fn attempt(&self, mut target: Target) -> Observation {
        let default_name = match target.protocol {
            Protocol::NomadRpc => format!("server.{}.nomad", self.region),
            _ => target.address.host().into(),
        };
        let name = target.server_name.get_or_insert(default_name).clone();
        let recorder = Arc::new(Recorder::default());
        let outcome = timeout(self.timeout, self.converse(&target, &name, &recorder))
            .await
            .unwrap_or_else(|_| {
                Err(Error::new(
                    ErrorKind::TimedOut,
                    format!("no answer in {}", humantime::format_duration(self.timeout)),
                ))
            });
        let side = recorder.side.get();
        Observation {
            chain: side.map(|side| side.presented()).unwrap_or_default(),
            is_verified: side.is_some_and(|side| side.has_verified()),
            hints: side.and_then(|side| side.hints()).map(Vec::from),
            outcome: recorder
                .refusal
                .get()
                .cloned()
                .map_or(outcome, Err)
                .map_err(|error| error.at_server(&target.address)),
            target,
        }
    }

    async fn converse(
        &self,
        target: &Target,
        name: &str,
        recorder: &Arc<Recorder>,
    ) -> Result<Reply, Error> {
        let mut tcp =
            connect_tcp(&target.address, &Options::new().connect_timeout(self.timeout)).await?;
        tcp.write_all(target.protocol.opening()).await.map_err(broken)?;
        let connector = Connector::new(self.keys).handshake_timeout(self.timeout);
        let connector = match target.protocol {
            Protocol::Https => connector.alpn(["h2", "http/1.1"]),
            Protocol::NomadRpc => connector.with_rules(RpcRules { region: self.region.into() }),
            Protocol::Tls | Protocol::ConsulRpc => connector,
        };
        let observer = Arc::downgrade(recorder);
        let mut tls = connector.connect_as(self.keys.current(), Some(observer), name, tcp).await?;
        if let Some(ping) = target.protocol.ping() {
            tls.write_all(&ping).await.map_err(broken)?;
            tls.read_u8().await.map_err(broken)?;
            return Ok(Reply { is_answer: true, date: None });
        }
        if target.protocol == Protocol::Tls {
            return await_objection(tls, VERDICT_PATIENCE.min(self.timeout / 2))
                .await
                .map_err(broken);
        }
        let is_http2 = tls.alpn_protocol() == Some(b"h2");
        match get(tls, target, is_http2).await {
            // gRPC servers reset a plain GET after their greeting, and older ones agree on no ALPN.
            Err(error) if error.downcast_ref().is_some_and(hyper::Error::is_parse) => {
                Ok(Reply::default())
            }
            Err(_) if is_http2 && recorder.was_greeted.load(Relaxed) => Ok(Reply::default()),
            other => other.map_err(broken),
        }
    }

    /// An RPC port without TLS hangs up on our handshake without a word, but it answers a ping.
    pub(super) async fn answers_in_plaintext(&self, target: &Target) -> bool {
        const MAP_OF_THREE: u8 = 0x83;
        let first_byte = async {
            let ping = target.protocol.ping()?;
            let mut tcp = connect_tcp(&target.address, &Options::new()).await.ok()?;
            tcp.write_all(&ping).await.ok()?;
            tcp.read_u8().await.ok()
        };
        timeout(self.timeout.min(VERDICT_PATIENCE), first_byte).await == Ok(Some(MAP_OF_THREE))
    }
}

impl Observation {
    pub(super) fn fault(&self) -> Option<Fault> {
        self.outcome.as_ref().err()?.finding().map(Finding::fault)
    }

    /// Whether the server accepts our certificate, if it has said. Anybody can send an alert, so
    /// only a verified server's counts.
    pub(crate) fn accepts(&self) -> Option<bool> {
        match &self.outcome {
            Ok(_) => Some(true),
            Err(error) => {
                (self.is_verified && error.kind() == ErrorKind::CertificateRefused).then_some(false)
            }
        }
    }

    /// Such as `server.dc1.consul`.
    fn role_name(&self) -> Option<String> {
        let suffix = if self.target.protocol == Protocol::ConsulRpc {
            ".consul"
        } else {
            self.target.role_suffix?
        };
        let is_role = |name: &&String| {
            name.ends_with(suffix) && (name.starts_with("server.") || name.starts_with("client."))
        };
        self.chain.first()?.dns_names().iter().find(is_role).cloned()
    }
}

#[derive(Default)]
struct Recorder {
    side: OnceLock<Arc<ClientSide>>,
    was_greeted: AtomicBool,
    refusal: OnceLock<Error>,
}

impl Observer for Recorder {
    fn saw(&self, side: &Arc<ClientSide>) {
        self.side.get_or_init(|| side.clone());
    }

    fn accepted(&self, _: &Generation) {
        self.was_greeted.store(true, Relaxed);
    }

    fn refused(self: Arc<Self>, _: &Generation, error: &Error) {
        self.refusal.get_or_init(|| error.clone());
    }
}

/// With no protocol to speak, we close our half. A server that has accepted us closes too, greets
/// us, or at least does not object.
async fn await_objection(
    mut tls: ClientStream<TcpStream>,
    patience: Duration,
) -> io::Result<Reply> {
    let _ = tls.shutdown().await;
    match timeout(patience, tls.read_u8()).await {
        Ok(Err(error)) if error.kind() != io::ErrorKind::UnexpectedEof => Err(error),
        _ => Ok(Reply::default()),
    }
}

async fn get(
    tls: ClientStream<TcpStream>,
    target: &Target,
    is_http2: bool,
) -> Result<Reply, Box<dyn std::error::Error + Send + Sync>> {
    let (address, io) = (&target.address, TokioIo::new(tls));
    let path = if address.prefix.is_empty() { "/" } else { &address.prefix };
    let response = if is_http2 {
        let (mut sender, connection) = http2::handshake(TokioExecutor::new(), io).await?;
        tokio::spawn(connection);
        sender
            .send_request(Request::get(format!("https://{address}{path}")).body(String::new())?)
            .await?
    } else {
        let (mut sender, connection) = http1::handshake(io).await?;
        tokio::spawn(connection);
        sender
            .send_request(Request::get(path).header(HOST, address.to_string()).body(String::new())?)
            .await?
    };
    let date = response
        .headers()
        .get(DATE)
        .and_then(|date| httpdate::parse_http_date(date.to_str().ok()?).ok());
    Ok(Reply { is_answer: true, date: date.map(Into::into) })
}

fn broken(error: impl std::fmt::Display) -> Error {
    let fix =
        "check that this port speaks this protocol (tls:// suits any), and see the server's log";
    Error::diagnosed(
        ErrorKind::ConnectionLost,
        "the server gave no answer",
        Finding::critical(Fault::Unreachable, error, fix),
    )
}

const VERDICT_PATIENCE: Duration = Duration::from_secs(2);
