//! The one loop behind everything that keeps itself current.
//!
//! A source says when it is due and what to do then. Files are due by `follow`, and whatever a
//! server issues by `renewal`.

use super::requests::{Outcome, Reload, Request, Requests};

pub(crate) trait Refresh: Send + 'static {
    /// Whether a change also answers those who asked while it was being made.
    const SHARES_CHANGES: bool = false;

    /// Waits for a reason of the source's own. Cancel safe.
    fn due(&mut self) -> impl Future<Output = ()> + Send;

    fn refresh(&mut self, trigger: Trigger) -> impl Future<Output = Outcome> + Send;
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Trigger {
    Due,
    Hangup,
    /// The program has asked, and waits for the outcome.
    Reload,
}

/// Runs until the last reloader is dropped.
pub(crate) async fn keep_fresh<S: Refresh>(mut source: S, mut requests: Requests) {
    loop {
        let request = tokio::select! {
            biased;
            request = requests.next() => match request {
                Some(request) => Some(request),
                None => return,
            },
            () = source.due() => None,
        };
        let trigger = match request {
            None => Trigger::Due,
            Some(Request::Hangup) => Trigger::Hangup,
            Some(Request::Reload(_)) => Trigger::Reload,
        };
        let outcome = source.refresh(trigger).await;
        if S::SHARES_CHANGES
            && outcome == Ok(Reload::Changed)
            && let Some(meanwhile) = requests.try_next()
        {
            meanwhile.answer(outcome.clone());
        }
        if let Some(request) = request {
            request.answer(outcome);
        }
    }
}
