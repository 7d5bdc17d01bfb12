//! One connection to a port, and all that it shows. A finished handshake proves nothing, since
//! under TLS 1.3 the server judges our certificate only afterwards.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

use super::http_reply::{HttpReply, get};
use super::target::{Protocol, Target};
use crate::error::call::Error;
use crate::error::finding::{Fault, Finding, Severity};
use crate::error::kind::ErrorKind;
use crate::hashicorp::nomad::names::RpcRules;
use crate::identity::certificate::Certificate;
use crate::identity::generation::Generation;
use crate::identity::keyloader::Keyloader;
use crate::net::options::Options;
use crate::net::silence::WatchedTcp;
use crate::net::tcp::connect_tcp;
use crate::tls::connector::Connector;
use crate::tls::predicted_refusal::predicted_refusal;
use crate::tls::stream::{ClientStream, Observer};
use crate::tls::verdict::Verdict;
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
    /// What to make of an HTTP reply that is not clear, should the certificate prove not to be its cause.
    unclear_reply: Option<Reply>,
    /// It has refused us in TLS itself.
    is_alert: bool,
}

#[derive(Clone, Copy, Default)]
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
        if let Some(reply) = seen.unclear_reply
            && seen.hints.is_some()
            && self.judges_in_the_handshake(&seen.target).await
        {
            seen.outcome = Ok(reply);
        }
        seen
    }

    /// Whoever gets past the handshake of such a server has been accepted.
    async fn judges_in_the_handshake(&self, target: &Target) -> bool {
        let keys = Keyloader::fixed("check", self.keys.current().anonymous());
        let seen = Probe { keys: &keys, ..*self }.attempt(target.clone()).await;
        seen.is_alert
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
            unclear_reply: recorder.unclear_reply.get().copied(),
            is_alert: recorder.refusal.get().is_some(),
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
        if target.protocol == Protocol::Https {
            return self.request(tls, target, recorder).await;
        }
        match tls.close_and_wait(VERDICT_PATIENCE.min(self.timeout / 2)).await {
            Verdict::Accepted => Ok(Reply::default()),
            Verdict::Refused(error) => Err(error),
            Verdict::Inconclusive => Err(no_verdict(
                "it has sent nothing, and has not closed in good order",
                "if it speaks HTTP, give it as https://; otherwise see its log",
            )),
        }
    }

    async fn request(
        &self,
        tls: ClientStream<WatchedTcp>,
        target: &Target,
        recorder: &Recorder,
    ) -> Result<Reply, Error> {
        let is_http2 = tls.alpn_protocol() == Some(b"h2");
        let was_asked = recorder.side.get().is_some_and(|side| side.hints().is_some());
        match get(tls, &target.address).await {
            Ok(HttpReply::Accepts(date)) => Ok(Reply { is_answer: true, date }),
            Ok(HttpReply::Refuses(words)) => Err(refused_in_http(&words, &self.keys.current())),
            Ok(HttpReply::Unclear(status, date)) => {
                recorder.unclear_reply.get_or_init(|| Reply { is_answer: true, date });
                let fix =
                    "add a path to the URL that answers a client with no token, or see its log";
                Err(no_verdict(&format!("its reply is {status}, which may be about it"), fix))
            }
            // Older gRPC servers agree on no ALPN, and greet us in HTTP/2 all the same.
            Err(error) if error.downcast_ref().is_some_and(hyper::Error::is_parse) => {
                Ok(Reply::default())
            }
            // gRPC servers reset a plain GET after their greeting. So can one that dislikes our certificate.
            Err(_) if is_http2 && recorder.was_greeted.load(Relaxed) => {
                if !was_asked {
                    return Ok(Reply::default());
                }
                recorder.unclear_reply.get_or_init(Reply::default);
                Err(no_verdict("it has broken off our request", "see its log"))
            }
            Err(error) => Err(broken(error)),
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
    unclear_reply: OnceLock<Reply>,
}

impl Observer for Recorder {
    fn saw(&self, side: &Arc<ClientSide>) {
        self.side.get_or_init(|| side.clone());
    }

    fn accepted(self: Arc<Self>, _: &Generation) {
        self.was_greeted.store(true, Relaxed);
    }

    fn refused(self: Arc<Self>, _: &Generation, error: &Error) {
        self.refusal.get_or_init(|| error.clone());
    }
}

fn no_verdict(why: &str, fix: &str) -> Error {
    let headline = "the server has neither accepted nor refused our certificate";
    Error::diagnosed(
        ErrorKind::ConnectionLost,
        headline,
        Finding::warning(Fault::Unconfirmed, why, fix),
    )
}

fn refused_in_http(words: &str, ours: &Generation) -> Error {
    let Some(leaf) = ours.leaf() else {
        let fix = "name a certificate and its key (`cert` and `key`)";
        let finding =
            Finding::critical(Fault::Refused, "this identity has no client certificate", fix);
        let headline = format!("the server requires a client certificate ({words})");
        return Error::diagnosed(ErrorKind::CertificateRefused, &headline, finding);
    };
    let mut own_faults =
        ours.date_faults(Timestamp::now()).into_iter().chain(predicted_refusal(ours));
    let finding = own_faults.find(|it| it.severity() == Severity::Critical).unwrap_or_else(|| {
        let fix = "see its log. Check that it has our CA, and that this file has the intermediates";
        ours.in_cert(Finding::critical(Fault::Refused, "the server gives no reason", fix))
    });
    let subject = leaf.shown_subject();
    let serial = leaf.serial();
    let issuer = leaf.shown_issuer();
    let headline = format!(
        "our certificate was refused ({words}; {subject}, serial {serial}, issued by {issuer})"
    );
    Error::diagnosed(ErrorKind::CertificateRefused, &headline, finding)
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
