//! The one accept loop.

use std::io;
use std::time::Duration;

use tokio::time::sleep;

use super::throttle::Throttle;

/// Calls `accept` until it gives a connection. A failure most likely means that the descriptors
/// have run out, so `make_room` is called, and clients wait in the backlog meanwhile. Cancel safe.
pub(crate) async fn next_connection<T, F: Future<Output = io::Result<T>>>(
    accept: impl Fn() -> F,
    warnings: &Throttle,
    mut make_room: impl FnMut(),
) -> T {
    loop {
        let error = match accept().await {
            Ok(connection) => return connection,
            Err(error) => error,
        };
        // That peer has left before its turn.
        if matches!(error.kind(), io::ErrorKind::ConnectionAborted | io::ErrorKind::ConnectionReset)
        {
            continue;
        }
        if warnings.allows() {
            tracing::warn!(
                "cannot accept a connection: {error}. Fix: raise the limit on open files"
            );
        }
        make_room();
        sleep(Duration::from_millis(20)).await;
    }
}
