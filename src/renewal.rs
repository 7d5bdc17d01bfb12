//! The one schedule and backoff of everything that renews itself against a server.

use std::time::Duration;

use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};

use crate::health::Ledger;
use crate::identity::{ReloadRequest, Reloader};
use crate::net::Backoff;
use crate::{Error, Fault, Finding, LoadError, Reload};

pub(crate) trait Renewal: Send + 'static {
    fn ledger(&self) -> &Ledger;

    /// Renews and publishes. With `replace`, what is in use is known to be no good.
    fn renew(&mut self, replace: bool) -> impl Future<Output = Result<Renewed, Error>> + Send;

    /// Waits for a reason to renew early. Cancel safe.
    fn outdated(&mut self) -> impl Future<Output = ()> + Send;
}

pub(crate) struct Renewed {
    pub(crate) outcome: Reload,
    /// How long it is good for. `None` is for ever.
    pub(crate) lifetime: Option<Duration>,
}

/// Keeps renewing something that has `lifetime` left, until the reloader is dropped.
pub(crate) fn spawn(renewal: impl Renewal, lifetime: Option<Duration>) -> Reloader {
    let (reloader, requests) = Reloader::channel();
    crate::task::spawn_logged(run(renewal, lifetime, requests));
    reloader
}

pub(crate) async fn run(
    mut renewal: impl Renewal,
    mut lifetime: Option<Duration>,
    mut requests: mpsc::Receiver<ReloadRequest>,
) {
    let mut backoff = Backoff::patient();
    let (mut next, mut last, mut replace) = (crate::after(due(lifetime)), Instant::now(), false);
    let mut renewed_at = last;
    loop {
        let mut asked = Vec::new();
        tokio::select! {
            biased;
            count = requests.recv_many(&mut asked, usize::MAX) => if count == 0 { return },
            () = renewal.outdated() => {}
            () = sleep_until(next) => {}
        }
        // A server that calls every new token dead must not make us ask without pause.
        sleep_until(last + MIN_GAP).await;
        replace |= !asked.is_empty();
        let outcome = renewal.renew(replace).await;
        last = Instant::now();
        let outcome = match outcome {
            Ok(renewed) => {
                backoff.reset();
                (lifetime, replace, renewed_at) = (renewed.lifetime, false, last);
                next = crate::after(due(lifetime));
                Ok(renewed.outcome)
            }
            Err(error) => {
                let subject = renewal.ledger().subject();
                renewal.ledger().failed(&format_args!("cannot renew {subject}: {error}"));
                next = last + backoff.next_pause().min(longest_pause(lifetime, last - renewed_at));
                Err(LoadError::new(
                    subject,
                    Finding::critical(
                        Fault::Renewal,
                        error,
                        "restore what issues it; retries go on",
                    ),
                ))
            }
        };
        // Those who asked meanwhile complained of what has just been replaced.
        if matches!(outcome, Ok(Reload::Changed)) {
            asked.extend(std::iter::from_fn(|| requests.try_recv().ok()));
        }
        for request in asked {
            let _ = request.send(outcome.clone());
        }
    }
}

/// About two thirds, spread so that a fleet that started together does not renew together.
fn due(lifetime: Option<Duration>) -> Duration {
    lifetime.map_or(Duration::MAX, |lifetime| lifetime.mul_f64(0.6 + fastrand::f64() * 0.1))
}

/// Several more tries must fit into the last third of even a short life. Once it is over, a fault
/// may last for days, so the pace drops to about that of ordinary renewals.
fn longest_pause(lifetime: Option<Duration>, age: Duration) -> Duration {
    lifetime.map_or(Duration::MAX, |lifetime| lifetime / if age < lifetime { 15 } else { 2 })
}

const MIN_GAP: Duration = Duration::from_millis(200);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn renewal_is_due_at_about_two_thirds_with_jitter() {
        let times: Vec<_> =
            (0..100).map(|_| due(Some(Duration::from_secs(1000))).as_secs()).collect();
        assert!(
            times.iter().all(|time| (600..=700).contains(time))
                && times.iter().any(|time| *time != times[0])
        );
    }
}
