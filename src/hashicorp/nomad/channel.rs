//! Msgpack values in and out of one stream.

use std::io;

use futures_util::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, FutureExt};
use serde::de::DeserializeOwned;

use super::scanner::Scanner;
use crate::error::call::Error;
use crate::error::kind::ErrorKind;
use crate::hashicorp::wire::undecodable;

pub(crate) struct Channel<S> {
    stream: S,
    buffer: Vec<u8>,
    /// The part of `buffer` that has been read and not yet decoded.
    unread: std::ops::Range<usize>,
    scanner: Scanner,
}

impl<S: AsyncRead + AsyncWrite + Unpin> Channel<S> {
    pub(crate) fn new(stream: S) -> Self {
        Self { stream, buffer: Vec::new(), unread: 0..0, scanner: Scanner::default() }
    }

    pub(crate) async fn send(&mut self, bytes: &[u8]) -> Result<(), Error> {
        self.stream.write_all(bytes).await.map_err(lost)?;
        self.stream.flush().await.map_err(lost)
    }

    /// The next value, of at most `limit` bytes. Cancel safe.
    #[expect(clippy::indexing_slicing, reason = "the ranges count bytes that are in the buffer")]
    pub(crate) async fn receive<T: DeserializeOwned>(&mut self, limit: usize) -> Result<T, Error> {
        loop {
            let unread = &self.buffer[self.unread.clone()];
            if let Some(length) = self.scanner.scan(unread, limit)? {
                self.unread.start += length;
                return rmp_serde::from_slice(&unread[..length]).map_err(undecodable);
            }
            if self.unread.start > 0 {
                self.buffer.copy_within(self.unread.clone(), 0);
                self.unread = 0..self.unread.len();
            }
            if self.unread.end == self.buffer.len() {
                self.buffer
                    .resize(self.buffer.len() + self.buffer.len().clamp(MIN_GROWTH, MAX_GROWTH), 0);
            }
            match self.stream.read(&mut self.buffer[self.unread.end..]).await.map_err(lost)? {
                0 => {
                    return Err(Error::new(
                        ErrorKind::ConnectionLost,
                        "the connection was lost: the server closed it",
                    ));
                }
                count => self.unread.end += count,
            }
        }
    }

    /// Ends a stream that awaits no reply. A mere drop resets it, which Nomad logs as an error.
    pub(super) fn finish(mut self) {
        // This only queues a frame. If the queue is full, the reset will do.
        let _ = self.stream.close().now_or_never();
    }

    /// Whether it is clean, and small enough to keep for another call.
    pub(super) fn is_reusable(&self) -> bool {
        self.unread.is_empty() && self.buffer.len() <= MAX_KEPT_BUFFER
    }
}

pub(super) fn lost(error: io::Error) -> Error {
    let refusal = error.get_ref().and_then(|inner| inner.downcast_ref::<Error>()).cloned();
    refusal.unwrap_or_else(|| {
        Error::new(ErrorKind::ConnectionLost, format!("the connection was lost: {error}"))
            .caused_by(error)
    })
}

const MIN_GROWTH: usize = 2 << 10;
const MAX_GROWTH: usize = 1 << 20;
const MAX_KEPT_BUFFER: usize = 64 << 10;
