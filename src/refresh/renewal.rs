//! The one schedule and backoff of everything that renews itself against a server.

use std::time::Duration;

use tokio::time::{Instant, sleep_until};

use super::health::HealthRecord;
use super::requests::{Reload, Reloader, Requests};
use crate::error::call::Error;
use crate::error::finding::{Fault, Finding, LoadError};
use crate::util::backoff::Backoff;
use crate::util::task::spawn_logged;
use crate::util::time::after;

pub(crate) trait Renewal: Send + 'static {
    /// Whether requests come from calls that a server refused, rather than from an operator.
    const IS_ASKED_BY_REFUSALS: bool = false;

    fn record(&self) -> &HealthRecord;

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
    spawn_logged(run(renewal, lifetime, requests));
    reloader
}

pub(crate) async fn run<R: Renewal>(
    mut renewal: R,
    mut lifetime: Option<Duration>,
    mut requests: Requests,
) {
    let (mut backoff, mut refusals) = (Backoff::patient(), Refusals::default());
    let (mut next, mut last, mut replace) = (after(due(lifetime)), Instant::now(), false);
    let mut renewed_at = last;
    loop {
        let mut request = tokio::select! {
            biased;
            request = requests.next() => match request {
                Some(request) => Some(request),
                None => return,
            },
            () = renewal.outdated() => None,
            () = sleep_until(next) => None,
        };
        if R::IS_ASKED_BY_REFUSALS
            && request.is_some()
            && !refusals.wait_for_turn(renewal.record()).await
            && let Some(refused) = request.take()
        {
            refused.answer(Ok(Reload::Unchanged));
            if Instant::now() < next {
                continue;
            }
        }
        sleep_until(last + MIN_GAP).await;
        replace |= request.is_some();
        let outcome = renewal.renew(replace).await;
        last = Instant::now();
        let outcome = match outcome {
            Ok(renewed) => {
                backoff.reset();
                (lifetime, replace, renewed_at) = (renewed.lifetime, false, last);
                next = after(due(lifetime));
                Ok(renewed.outcome)
            }
            Err(error) => {
                let subject = renewal.record().subject();
                renewal.record().failed(&format_args!("cannot renew {subject}: {error}"));
                next = last + backoff.next_pause().min(longest_pause(lifetime, last - renewed_at));
                let fix = "restore what issues it; retries go on";
                Err(LoadError::new(subject, Finding::critical(Fault::Renewal, error, fix)))
            }
        };
        // Those who asked meanwhile complained of what has just been replaced.
        let meanwhile = if outcome == Ok(Reload::Changed) { requests.try_next() } else { None };
        for request in request.into_iter().chain(meanwhile) {
            request.answer(outcome.clone());
        }
    }
}

/// Spaces out the replacements of a token, so that a server which refuses each new one cannot
/// make us flood its issuer.
#[derive(Default)]
struct Refusals {
    /// When the next replacement may be fetched. `None` before the first.
    next_turn: Option<Instant>,
    gap: Duration,
    warned: bool,
}

impl Refusals {
    /// Returns false at once if the turn is too far off for a call to wait for.
    async fn wait_for_turn(&mut self, record: &HealthRecord) -> bool {
        let now = Instant::now();
        let turn = self.next_turn.unwrap_or(now);
        if now > turn + MAX_REFUSAL_GAP {
            *self = Self::default();
        }
        if turn > now + MAX_TURN_WAIT {
            if !std::mem::replace(&mut self.warned, true) {
                tracing::warn!(
                    "{} is refused again after each replacement, so it is replaced less often. \
                     Fix: check that its issuer and the server belong to the same cluster",
                    record.subject()
                );
            }
            return false;
        }
        sleep_until(turn).await;
        self.gap = (self.gap * 2).clamp(MIN_GAP, MAX_REFUSAL_GAP);
        self.next_turn = Some(Instant::now() + self.gap);
        true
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
const MAX_REFUSAL_GAP: Duration = Duration::from_secs(60);
const MAX_TURN_WAIT: Duration = Duration::from_secs(1);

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
