//! A raw HTTP/1.1 client that keeps its connection alive. It does what the manual asks of a
//! client and no more, so it hides nothing that the proxy drops.

use std::sync::Arc;

use freshtls::testing::Issued;
use futures_util::FutureExt;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;

use super::request::{Failure, Reply, Request, Way};
use super::run::{Bug, SENT_AGAIN_HTTP1};
use super::site::{OUTBOUND, Site};
use crate::oracle::clock_ms;

pub(super) struct Http1Client {
    way: Way,
    kept: Option<Connection>,
}

struct Connection {
    stream: BufReader<Box<dyn Socket>>,
    credentials: Arc<Issued>,
    /// The proxy cannot have seen it idle before this time, by `clock_ms`.
    busy_until: u64,
}

trait Socket: AsyncRead + AsyncWrite + Unpin + Send {}

impl<S: AsyncRead + AsyncWrite + Unpin + Send> Socket for S {}

impl Http1Client {
    pub(super) fn new(way: Way) -> Self {
        Self { way, kept: None }
    }

    pub(super) async fn send(
        &mut self,
        site: &Site,
        credentials: &Arc<Issued>,
        request: &Request,
    ) -> Result<Reply, Failure> {
        for _ in 0..ATTEMPTS {
            let mut connection = self.connection(site, credentials).await?;
            let began = clock_ms();
            // A server that refuses a head may close before all of it is written.
            let written = connection.write(request).await;
            let idle_ms = clock_ms().saturating_sub(connection.busy_until);
            let silence = match connection.stream.fill_buf().await {
                Ok([]) => Some("the proxy closed the connection".to_owned()),
                Ok(_) => None,
                Err(error) => Some(error.to_string()),
            };
            match silence {
                // No server can rule out that a request crosses the close of an idle connection.
                // If this one was passed on all the same, the oracle sees it twice.
                Some(_) if idle_ms >= DRAIN_GRACE_MS => site.count(SENT_AGAIN_HTTP1),
                Some(why) => {
                    return Err(format!("{why}, idle for {idle_ms} ms, write {written:?}").into());
                }
                None => {
                    let (reply, is_last) = connection.read_reply().await?;
                    connection.busy_until = began.max(request.answer_at);
                    if is_last {
                        site.count("responses that closed their connection");
                    }
                    if !is_last || site.plan.bug == Some(Bug::IgnoresConnectionClose) {
                        self.kept = Some(connection);
                    }
                    return Ok(reply);
                }
            }
        }
        Err("the proxy closed one connection after another".into())
    }

    /// Sends the request and reads nothing, until it is dropped.
    pub(super) async fn stall(&mut self, site: &Site, request: &Request) -> Result<(), Failure> {
        let mut connection = self.connection(site, &site.credentials()).await?;
        connection.write(request).await?;
        std::future::pending().await
    }

    async fn connection(
        &mut self,
        site: &Site,
        credentials: &Arc<Issued>,
    ) -> Result<Connection, Failure> {
        // Taken, so that a cancelled call closes it.
        if let Some(mut kept) = self.kept.take() {
            let was_idle = clock_ms() >= kept.busy_until + DRAIN_GRACE_MS;
            if was_idle && kept.stream.fill_buf().now_or_never().is_some() {
                site.count("idle connections found closed");
            } else if self.way == Way::Outbound || Arc::ptr_eq(&kept.credentials, credentials) {
                return Ok(kept);
            }
        }
        let busy_until = clock_ms();
        let socket: Box<dyn Socket> = match (self.way, &site.layout.socket) {
            (Way::Outbound, Some(path)) => Box::new(UnixStream::connect(path).await?),
            (Way::Outbound, None) => Box::new(site.layout.dial(OUTBOUND).await?),
            _ => Box::new(site.dial_inbound(credentials, "http/1.1").await?),
        };
        let stream = BufReader::new(socket);
        Ok(Connection { stream, credentials: credentials.clone(), busy_until })
    }
}

impl Connection {
    async fn write(&mut self, request: &Request) -> std::io::Result<()> {
        let line = format!("{} {} HTTP/1.1\r\n", request.method(), request.path);
        let mut bytes = line.into_bytes();
        if request.length > 0 {
            bytes.extend(format!("content-length: {}\r\n", request.length).bytes());
        }
        bytes.extend(b"host: localhost\r\ncookie: ");
        bytes.extend(&request.cookie);
        bytes.extend(b"\r\n\r\n");
        bytes.extend_from_slice(&vec![b'x'; request.sent]);
        self.stream.write_all(&bytes).await?;
        self.stream.flush().await
    }

    /// Also says whether it is the connection's last.
    async fn read_reply(&mut self) -> Result<(Reply, bool), Failure> {
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            if self.stream.read_line(&mut head).await? == 0 {
                return Err(format!("the head broke off: {head}").into());
            }
        }
        head.make_ascii_lowercase();
        let status = head.split(' ').nth(1).ok_or("no status")?.parse()?;
        let length = head.lines().find_map(|line| line.strip_prefix("content-length: "));
        let mut body = vec![0; length.ok_or_else(|| format!("no length in {head}"))?.parse()?];
        self.stream.read_exact(&mut body).await?;
        let reply = Reply { status, body: String::from_utf8(body)? };
        Ok((reply, head.contains("connection: close")))
    }
}

/// The manual's 0.3 s, less the rounding of the clock.
const DRAIN_GRACE_MS: u64 = 299;
const ATTEMPTS: usize = 3;
