//! Real servers on loopback, which are killed when they are dropped.

mod consul;
pub(crate) mod front;
mod load;
#[path = "../../common/namespace.rs"]
mod namespace;
mod nomad;
mod pki;
mod process;
mod running;
mod vault;

use std::fmt::Debug;
use std::time::Duration;

pub(crate) use consul::{Acl, ConsulAgent, ConsulConfig};
use freshtls::{Error, ErrorKind, Options, Token};
pub(crate) use load::Load;
pub(crate) use namespace::{Firewall, Hosts, assert_isolated, in_namespace, shell};
pub(crate) use nomad::{NomadConfig, NomadServer};
pub(crate) use pki::{Identity, Pki};
pub(crate) use process::{Process, Release, curl, free_port, freshtls, usual_port, with_files};
pub(crate) use running::Running;
use tokio::time::{Instant, sleep, timeout, timeout_at};
pub(crate) use vault::VaultServer;

/// Generous, since servers start slowly on a busy machine. Only a failing test waits this long.
const PATIENCE: Duration = Duration::from_secs(45);

/// Repeats `attempt` until it succeeds, or panics with its last error.
pub(crate) async fn eventually<T, E: Debug>(
    what: &str,
    mut attempt: impl AsyncFnMut() -> Result<T, E>,
) -> T {
    let (deadline, mut last) = (Instant::now() + PATIENCE, None);
    while Instant::now() < deadline {
        match timeout_at(deadline, attempt()).await {
            Ok(Ok(value)) => return value,
            Ok(Err(error)) => last = Some(error),
            Err(_) => break,
        }
        sleep(Duration::from_millis(50)).await;
    }
    panic!("gave up waiting until {what}; last: {last:?}");
}

/// Waits until `condition` holds.
pub(crate) async fn until(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    eventually(what, async || condition().await.then_some(()).ok_or("not yet")).await;
}

/// Awaits `future`, but not for ever.
pub(crate) async fn soon<T>(what: &str, future: impl Future<Output = T>) -> T {
    timeout(PATIENCE, future).await.unwrap_or_else(|_| panic!("gave up waiting for {what}"))
}

#[track_caller]
pub(crate) fn fails_with<T: Debug>(kind: ErrorKind, outcome: Result<T, Error>) -> Error {
    let error = outcome.unwrap_err();
    assert_eq!(error.kind(), kind, "{error}");
    error
}

#[track_caller]
pub(crate) fn assert_says(error: &Error, phrases: &[&str]) {
    for phrase in phrases {
        assert!(error.to_string().contains(phrase), "{phrase:?} is not in: {error}");
    }
}

pub(crate) fn token(secret: &str) -> Token {
    Token::fixed(secret.to_owned()).unwrap()
}

/// For calls that are meant to fail: each server is tried once.
pub(crate) fn no_retries() -> Options {
    Options::new().retry_window(Duration::ZERO)
}
