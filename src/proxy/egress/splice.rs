//! Copies bytes both ways between a local client and its upstream.

use std::io;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

/// The side that ended with an error. The other side is not closed in good order then.
pub(crate) enum Broken {
    Client,
    Upstream {
        error: io::Error,
        /// It had sent something before.
        answered: bool,
    },
}

/// Copies until both directions have ended. A clean end of one is passed on as a half-close.
pub(crate) async fn splice(
    local: impl AsyncRead + AsyncWrite,
    upstream: impl AsyncRead + AsyncWrite,
) -> Result<(), Broken> {
    let (from_local, to_local) = tokio::io::split(local);
    let (from_upstream, to_upstream) = tokio::io::split(upstream);
    let up = async { pump(from_local, to_upstream, &mut false).await.map_err(|_| Broken::Client) };
    let down = async {
        let mut answered = false;
        let outcome = pump(from_upstream, to_local, &mut answered).await;
        outcome.map_err(|error| Broken::Upstream { error, answered })
    };
    tokio::try_join!(up, down).map(drop)
}

/// Fails only if a read does. Tokio's own copy drops the bytes that it holds at that moment.
async fn pump(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    has_read: &mut bool,
) -> io::Result<()> {
    let mut buffer = Vec::with_capacity(16 << 10);
    loop {
        buffer.clear();
        if from.read_buf(&mut buffer).await? == 0 {
            return to.shutdown().await.or(Ok(()));
        }
        *has_read = true;
        // A peer that has stopped reading may still have an answer for the other direction.
        if to.write_all(&buffer).await.and(to.flush().await).is_err() {
            return Ok(());
        }
    }
}
