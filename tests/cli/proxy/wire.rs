//! HTTP/1.1 by hand, so that no client library retries, reconnects or tidies a request.

use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::{TcpStream, UnixStream};

use crate::support::PATIENCE;

pub(super) trait Io: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

/// Either end of one connection.
pub(super) struct Wire(pub(super) BufReader<Box<dyn Io>>);

#[derive(Debug, Default)]
pub(super) struct Message {
    pub(super) first_line: String,
    headers: Vec<String>,
    pub(super) body: String,
    pub(super) trailers: Vec<String>,
}

impl Message {
    pub(super) fn status(&self) -> u16 {
        self.first_line.split(' ').nth(1).expect("there is a response").parse().unwrap()
    }

    pub(super) fn header(&self, name: &str) -> Option<&str> {
        self.headers(name).first().copied()
    }

    pub(super) fn headers(&self, name: &str) -> Vec<&str> {
        let pairs = self.headers.iter().filter_map(|line| line.split_once(':'));
        pairs.filter(|pair| pair.0.eq_ignore_ascii_case(name)).map(|pair| pair.1.trim()).collect()
    }

    #[track_caller]
    pub(super) fn is(&self, status: u16, phrase: &str) {
        assert!(self.status() == status && self.body.contains(phrase), "{phrase:?}: {self:?}");
    }
}

impl Wire {
    pub(super) fn new(stream: impl Io + 'static) -> Self {
        Self(BufReader::new(Box::new(stream)))
    }

    pub(super) async fn connect(address: &str) -> Self {
        match address.strip_prefix("unix:") {
            Some(path) => Self::new(UnixStream::connect(path).await.unwrap()),
            None => Self::new(TcpStream::connect(address).await.unwrap()),
        }
    }

    pub(super) async fn send(&mut self, bytes: impl AsRef<[u8]>) {
        soon(self.0.write_all(bytes.as_ref())).await.unwrap();
        soon(self.0.flush()).await.unwrap();
    }

    pub(super) async fn get(&mut self, target: &str) -> Message {
        self.ask(&get(target)).await
    }

    pub(super) async fn ask(&mut self, request: &str) -> Message {
        self.send(request).await;
        self.message().await
    }

    pub(super) async fn head(&mut self) -> Message {
        let first_line = self.line().await;
        assert!(!first_line.is_empty(), "the connection was closed");
        Message { first_line, headers: self.fields().await, ..Message::default() }
    }

    pub(super) async fn message(&mut self) -> Message {
        let mut message = self.head().await;
        if let Some(length) = message.header("content-length") {
            message.body = self.exactly(length.parse().unwrap()).await;
        } else if message.header("transfer-encoding").is_some() {
            while let Some(chunk) = self.chunk().await {
                message.body += &chunk;
            }
            message.trailers = self.fields().await;
        }
        message
    }

    pub(super) async fn chunk(&mut self) -> Option<String> {
        let length = usize::from_str_radix(&self.line().await, 16).unwrap();
        if length == 0 {
            return None;
        }
        let chunk = self.exactly(length).await;
        assert_eq!(self.line().await, "");
        Some(chunk)
    }

    pub(super) async fn exactly(&mut self, length: usize) -> String {
        let mut bytes = vec![0; length];
        soon(self.0.read_exact(&mut bytes)).await.unwrap();
        String::from_utf8(bytes).unwrap()
    }

    /// Waits for the peer to send something, or to close.
    pub(super) async fn is_spoken_to(&mut self) -> bool {
        self.0.fill_buf().await.is_ok_and(|bytes| !bytes.is_empty())
    }

    /// All that comes before the peer closes or resets the connection.
    pub(super) async fn rest(&mut self) -> String {
        let mut bytes = Vec::new();
        let _ = soon(self.0.read_to_end(&mut bytes)).await;
        String::from_utf8(bytes).unwrap()
    }

    /// Whether the connection ends with an error, and not in good order.
    pub(super) async fn breaks(&mut self) -> bool {
        soon(self.0.read_to_end(&mut Vec::new())).await.is_err()
    }

    async fn fields(&mut self) -> Vec<String> {
        let mut fields = Vec::new();
        loop {
            match self.line().await {
                line if line.is_empty() => return fields,
                line => fields.push(line),
            }
        }
    }

    async fn line(&mut self) -> String {
        let mut line = String::new();
        soon(self.0.read_line(&mut line)).await.unwrap();
        line.trim_end().into()
    }
}

pub(super) fn get(target: &str) -> String {
    format!("GET {target} HTTP/1.1\r\nHost: localhost\r\n\r\n")
}

pub(super) fn post(target: &str, body: &str) -> String {
    let length = body.len();
    format!("POST {target} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n{body}")
}

pub(super) async fn soon<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(PATIENCE, future).await.expect("it happens in time")
}
