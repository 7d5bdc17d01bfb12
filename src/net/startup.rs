//! The wait, at a program's start, for a server that is not up yet.

use std::time::Duration;

use tokio::time::{sleep_until, timeout_at};

use crate::error::call::Error;
use crate::error::kind::ErrorKind;
use crate::util::backoff::Backoff;
use crate::util::time::after;

/// Repeats `attempt` while its error [is transient](Error::is_transient), for `limit` at most.
///
/// It is for whatever needs a server at a program's start: a login, a lease, a certificate, a
/// registration or a plain call. The pauses grow to 2 s, unless the server asks for more. Each kind
/// of failure is logged once.
///
/// An attempt is repeated even if the server may have acted on it, and one that is under way at the
/// limit is dropped. So give it only work that is safe to repeat. Cancel safe, if `attempt` is.
///
/// ```no_run
/// # #[cfg(feature = "vault")]
/// # async fn run(vault: freshtls::Vault) -> Result<(), freshtls::Error> {
/// let limit = std::time::Duration::from_secs(60);
/// let token = freshtls::wait_for_server(limit, || vault.cert_login().start()).await?;
/// # Ok(()) }
/// ```
///
/// # Errors
/// The first error that is not transient, at once. At the limit, the latest error, or
/// [`TimedOut`](ErrorKind::TimedOut) if no attempt has ended.
pub async fn wait_for_server<T, F: IntoFuture<Output = Result<T, Error>>>(
    limit: Duration,
    mut attempt: impl FnMut() -> F,
) -> Result<T, Error> {
    let deadline = after(limit);
    let mut backoff = Backoff::between(Duration::from_millis(100), Duration::from_secs(1));
    let mut logged = Vec::new();
    let mut latest = Error::new(ErrorKind::TimedOut, "no server has answered");
    while let Ok(outcome) = timeout_at(deadline, attempt()).await {
        latest = match outcome {
            Err(error) if error.is_transient() => error,
            settled => return settled,
        };
        if !logged.contains(&latest.fault_kind()) {
            logged.push(latest.fault_kind());
            tracing::warn!("waiting for a server: {latest}");
        }
        let next = after(backoff.next_pause().max(latest.retry_after().unwrap_or_default()));
        sleep_until(next.min(deadline)).await;
        if next >= deadline {
            break;
        }
    }
    // An attempt that was dropped may have had its effect, and so may an earlier one.
    let waited = humantime::format_duration(limit);
    Err(latest.processed(true).adding(&format!(" (gave up after {waited})")))
}

#[cfg(test)]
mod tests {
    use std::future::{pending, ready};

    use tokio::time::Instant;

    use super::*;

    const LIMIT: Duration = Duration::from_secs(60);

    fn failure(kind: ErrorKind) -> Result<(), Error> {
        Err(Error::new(kind, "the cause"))
    }

    #[tokio::test(start_paused = true)]
    async fn ends_with_the_first_outcome_that_is_not_transient() {
        for last in [Ok(()), failure(ErrorKind::TokenTooWeak)] {
            let expected = last.clone().map_err(|error| error.kind());
            let mut outcomes =
                [failure(ErrorKind::Unreachable), failure(ErrorKind::Sealed), last].into_iter();
            let outcome = wait_for_server(LIMIT, || ready(outcomes.next().unwrap())).await;
            assert_eq!(outcome.map_err(|error| error.kind()), expected);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn gives_the_latest_error_at_the_limit_and_floods_nobody() {
        let began = Instant::now();
        let mut attempts = 0;
        let outcome = wait_for_server(LIMIT, || {
            attempts += 1;
            ready(failure(ErrorKind::Sealed))
        });
        let error = outcome.await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Sealed);
        assert_eq!(error.to_string(), "the cause (gave up after 1m)");
        assert_eq!(began.elapsed(), LIMIT);
        assert!((30..=65).contains(&attempts), "{attempts}");
    }

    #[tokio::test(start_paused = true)]
    async fn an_attempt_that_hangs_ends_at_the_limit() {
        let began = Instant::now();
        let error = wait_for_server(LIMIT, pending::<Result<(), Error>>).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::TimedOut);
        assert_eq!(began.elapsed(), LIMIT);
    }
}
