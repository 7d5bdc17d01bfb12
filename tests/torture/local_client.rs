//! A raw client of the proxy. It never retries, so it hides nothing that the proxy drops.

use std::error::Error;
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

use crate::oracle::Tag;
use crate::world::{Client, Lane};

pub(crate) type Outcome = Result<String, Box<dyn Error + Send + Sync>>;

pub(crate) struct LocalClient {
    address: String,
    is_tunnel: bool,
    /// With the certificate that was current at its latest call.
    kept: Option<(BufReader<TcpStream>, u64)>,
}

impl LocalClient {
    pub(crate) fn new(lane: &Lane, client: Client) -> Self {
        let is_tunnel = client == Client::Tunnel;
        let address = lane.proxy.routes().remove(usize::from(is_tunnel)).listen;
        Self { address, is_tunnel, kept: None }
    }

    pub(crate) async fn send(&mut self, tag: Tag) -> Outcome {
        // Taken, so that a cancelled call closes it.
        let mut stream = match self.kept.take() {
            // A tunnel keeps its certificate, so a rotation calls for a new one.
            Some((stream, certificate)) if !self.is_tunnel || certificate == tag.certificate => {
                stream
            }
            _ => BufReader::new(TcpStream::connect(&self.address).await?),
        };
        let rest = if tag.write { "content-length: 2\r\n\r\n{}" } else { "\r\n" };
        stream.write_all(request(tag, rest).as_bytes()).await?;
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            if stream.read_line(&mut head).await? == 0 {
                return Err("the proxy closed the connection".into());
            }
        }
        head.make_ascii_lowercase();
        let length = head.lines().find_map(|line| line.strip_prefix("content-length: "));
        let mut body = vec![0; length.ok_or_else(|| format!("no length in {head}"))?.parse()?];
        stream.read_exact(&mut body).await?;
        self.kept = (!head.contains("connection: close")).then_some((stream, tag.certificate));
        if !head.starts_with("http/1.1 200") {
            return Err(format!("{head}{}", String::from_utf8_lossy(&body)).into());
        }
        Ok(serde_json::from_slice(&body)?)
    }

    pub(crate) async fn abandon_upload(&self, tag: Tag) {
        let mut stream = TcpStream::connect(&self.address).await.unwrap();
        let begun = request(tag, "transfer-encoding: chunked\r\n\r\n4\r\nhalf\r\n");
        stream.write_all(begun.as_bytes()).await.unwrap();
        tokio::time::sleep(Duration::from_millis(tag.id % 10)).await;
    }
}

fn request(tag: Tag, rest: &str) -> String {
    let (method, token) = (if tag.write { "PUT" } else { "GET" }, tag.token);
    format!(
        "{method} /{tag} HTTP/1.1\r\nhost: localhost\r\nx-consul-token: token-{token}\r\n{rest}"
    )
}
