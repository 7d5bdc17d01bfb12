//! Copies bytes both ways between a local client and its upstream.

use std::io;

use futures_util::TryFutureExt;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio_util::either::Either;

/// The side that ended with an error. The other side is not closed in good order then.
pub(crate) enum Broken {
    Client,
    Upstream {
        error: io::Error,
        /// It had sent something before.
        answered: bool,
        /// The client had ended its side before.
        client_left: bool,
    },
}

/// Copies until both directions have ended. A clean end of one is passed on as a half-close.
pub(crate) async fn splice(
    local: impl AsyncRead + AsyncWrite,
    upstream: impl AsyncRead + AsyncWrite,
) -> Result<(), Broken> {
    let (from_local, to_local) = tokio::io::split(local);
    let (from_upstream, to_upstream) = tokio::io::split(upstream);
    let mut sent = Progress::default();
    let mut received = Progress::default();
    let up = pump(from_local, to_upstream, &mut sent).map_err(Either::Left);
    let down = pump(from_upstream, to_local, &mut received).map_err(Either::Right);
    match tokio::try_join!(up, down) {
        Ok(_) => Ok(()),
        Err(Either::Left(_)) => Err(Broken::Client),
        Err(Either::Right(error)) => Err(Broken::Upstream {
            error,
            answered: received.has_begun,
            client_left: sent.has_ended,
        }),
    }
}

/// How far one direction has come.
#[derive(Default)]
struct Progress {
    has_begun: bool,
    has_ended: bool,
}

/// Fails only if a read does. Tokio's own copy drops the bytes that it holds at that moment.
async fn pump(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    progress: &mut Progress,
) -> io::Result<()> {
    let mut buffer = Vec::with_capacity(16 << 10);
    loop {
        buffer.clear();
        if from.read_buf(&mut buffer).await? == 0 {
            progress.has_ended = true;
            return to.shutdown().await.or(Ok(()));
        }
        progress.has_begun = true;
        // A peer that has stopped reading may still have an answer for the other direction.
        if to.write_all(&buffer).await.and(to.flush().await).is_err() {
            return Ok(());
        }
    }
}
