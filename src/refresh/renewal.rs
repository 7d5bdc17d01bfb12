//! The one schedule and backoff of everything that renews itself against a server.

use std::time::Duration;

use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep_until, timeout_at};

use super::health::{FailedAttempt, HealthRecord};
use super::requests::{Outcome, Reload, Requests};
use super::task::{Refresh, Trigger, keep_fresh};
use crate::error::call::Error;
use crate::error::finding::{Fault, Finding, LoadError};
use crate::util::backoff::Backoff;
use crate::util::task::spawn_logged;
use crate::util::time::after;

pub(crate) trait Renewal: Send + 'static {
    /// Whether requests come from calls that a server refused, rather than from an operator.
    const IS_ASKED_BY_REFUSALS: bool = false;

    /// Whether `renew` shows its own failures in the record.
    const RECORDS_FAILURES: bool = false;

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
pub(crate) fn keep_renewing(
    renewal: impl Renewal,
    lifetime: Option<Duration>,
    requests: Requests,
) -> JoinHandle<()> {
    let now = Instant::now();
    let schedule = Schedule {
        renewal,
        lifetime,
        renewed_at: now,
        last_try: now,
        next_try: after(due(lifetime)),
        must_replace: false,
        backoff: Backoff::patient(),
        refusals: Refusals::default(),
    };
    spawn_logged(keep_fresh(schedule, requests))
}

struct Schedule<R> {
    renewal: R,
    lifetime: Option<Duration>,
    renewed_at: Instant,
    last_try: Instant,
    next_try: Instant,
    /// Somebody has asked for a new one, and has not got it yet.
    must_replace: bool,
    backoff: Backoff,
    refusals: Refusals,
}

impl<R: Renewal> Refresh for Schedule<R> {
    fn stopped(&self) {
        self.renewal.record().stopped();
    }

    /// Calls that were refused meanwhile complained of what has just been replaced.
    const SHARES_CHANGES: bool = R::IS_ASKED_BY_REFUSALS;

    async fn due(&mut self) {
        let _ = timeout_at(self.next_try, self.renewal.outdated()).await;
    }

    async fn refresh(&mut self, trigger: Trigger) -> Outcome {
        if trigger != Trigger::Due {
            let has_turn = !R::IS_ASKED_BY_REFUSALS
                || self.refusals.wait_for_turn(self.renewal.record()).await;
            if !has_turn && Instant::now() < self.next_try {
                return Ok(Reload::Unchanged);
            }
            self.must_replace |= has_turn;
        }
        sleep_until(self.last_try + MIN_GAP).await;
        let outcome = self.renewal.renew(self.must_replace).await;
        self.last_try = Instant::now();
        match outcome {
            Ok(renewed) => {
                self.backoff.reset();
                self.must_replace = false;
                (self.lifetime, self.renewed_at) = (renewed.lifetime, self.last_try);
                self.next_try = after(due(self.lifetime));
                Ok(renewed.outcome)
            }
            Err(error) => {
                let longest = longest_pause(self.lifetime, self.renewed_at.elapsed());
                self.next_try = self.last_try + self.backoff.next_pause().min(longest);
                let record = self.renewal.record();
                if !R::RECORDS_FAILURES {
                    record.failed(FailedAttempt::new(
                        format_args!("renew {}", record.subject()),
                        &error,
                    ));
                }
                let fix = "restore what issues it; retries go on";
                Err(LoadError::new(record.subject(), Finding::critical(Fault::Renewal, error, fix)))
            }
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
